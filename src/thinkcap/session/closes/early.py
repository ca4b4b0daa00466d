"""Reasons to close a thought that its tokens alone do not show. Each is one object behind `EarlyClose`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import inf
from typing import ClassVar

from thinkcap.chat.generation import Chunk, GenerateRequest
from thinkcap.core import ClosedBy, Machine, Report, State, Token, is_confident

TOP_LOGPROBS = 20  # The most that servers allow by default.


class SideCall(ABC):
    """A greedy continuation of the thought and `suffix`, with log-probabilities. Nothing of it is kept."""

    suffix: list[int]
    max_tokens: int

    @abstractmethod
    def receive(self, chunk: Chunk) -> bool | None:
        """Whether to close the thought, or None to read on. A call that ends or fails before then closes nothing."""


class EarlyClose:
    cause: ClassVar[ClosedBy]
    logprobs: ClassVar[int | None] = None  # What it needs with each token, as in a request.

    def judge(self, state: State, token: Token, now: float) -> bool | SideCall:
        """Whether to close the thought at `state`, in place of `token`; or a side call that will tell."""
        return self.closes_at_token(now)

    def closes_at_token(self, now: float) -> bool:
        """The same on a chat route, which shows neither the state nor the token."""
        return self.is_due(now)

    def is_due(self, now: float) -> bool:
        """Whether to close an open thought before a call, without waiting for its next token."""
        return False

    def observe(self, call: GenerateRequest, chunk: Chunk) -> None:
        """Shown each chunk of every call, before it is judged."""

    def amend(self, report: Report) -> Report:
        """The report, with whatever this close has spent."""
        return report


class AnswerNow(EarlyClose):
    """A user's request. It may be set from another thread or a signal handler."""

    cause = "request"
    requested = False

    def is_due(self, now: float) -> bool:
        return self.requested


class AnswerWithin(EarlyClose):
    """Closes in time for the answer's first token. `closes_at` gives that time, which others' arrival can move."""

    cause = "deadline"

    def __init__(self, closes_at: Callable[[], float]) -> None:
        self._closes_at = closes_at

    def is_due(self, now: float) -> bool:
        return now >= self._closes_at()


class Deadline(EarlyClose):
    """The clock starts with the thought's first token, so time in a queue or on the prompt does not count."""

    cause = "deadline"

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = inf

    def closes_at_token(self, now: float) -> bool:
        passed = now >= self._deadline
        self._deadline = min(self._deadline, now + self._seconds)
        return passed


class ConfidenceExit(EarlyClose):
    """The core's exit, judged from the step's best candidates in place of all its scores."""

    cause, logprobs = "confidence", TOP_LOGPROBS

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def judge(self, state: State, token: Token, now: float) -> bool:
        exit_ = self._machine.directive(state).exit
        return bool(exit_ and is_confident(end_marker_gap(self._machine, token), exit_.margin))


def end_marker_gap(machine: Machine, token: Token) -> float:
    """How far the end marker was behind the best candidate. One that is not listed is out of reach."""
    piece = machine.vocabulary.piece(machine.end_first_id)
    return next(
        (token.top_logprobs[0].logprob - each.logprob for each in token.top_logprobs if each.piece == piece), inf
    )


def early_closes(machine: Machine) -> list[EarlyClose]:
    """Those that the policy asks for."""
    policy, closes = machine.policy, list[EarlyClose]()
    if policy.confidence_margin:
        closes.append(ConfidenceExit(machine))
    if policy.think_seconds is not None:
        closes.append(Deadline(policy.think_seconds))
    return closes
