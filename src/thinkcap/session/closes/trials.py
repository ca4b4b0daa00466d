"""Trial answers as side calls. The core's `TrialRule` judges them; this makes them, and keeps their cost down."""

import logging
from collections.abc import Iterator
from dataclasses import replace

from thinkcap.chat.generation import Chunk, GenerateRequest
from thinkcap.core import (
    DEFAULT_TRIAL_EVERY,
    DEFAULT_TRIAL_TEXT,
    TRIAL_TOKENS,
    Machine,
    Report,
    State,
    Token,
    TrialPoints,
    TrialRule,
    TrialToken,
)
from thinkcap.session.closes.early import EarlyClose, SideCall

log = logging.getLogger("thinkcap")

_MOST_FAILURES = 2
_UNKNOWN = -100.0  # A log-probability that no threshold accepts, and that JSON can hold.
_CACHE_BLOCK = 64  # Servers cache whole blocks, so even a warm cache may lack this many tokens.


class Forks:
    """Where one thought may be forked for a trial, and the tokens that are appended there."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.every = machine.policy.trial_every or DEFAULT_TRIAL_EVERY
        self._points = TrialPoints(self.every)
        self._first: State | None = None  # Points are counted from here, so a prefilled thought brings on no trial.
        text = machine.policy.trial_text or DEFAULT_TRIAL_TEXT
        self.suffix = machine.vocabulary.encode((text if text[0].isspace() else f"\n{text}").encode(errors="replace"))

    def reached(self, state: State, token: int) -> bool:
        """Whether there is a point before `token`. There is none where the thought is about to end anyway."""
        machine = self._machine
        if self._first is None:
            self._first = state
        if not machine.at_boundary(state) or token == machine.end_first_id or token in machine.eos_token_ids:
            return False
        if not machine.vocabulary.piece(token).strip():
            return False  # The line's end is a better place, and may be the start of the close.
        goes_on = machine.in_block(machine.advance(state, token)) and machine.tokens_left(state) > len(self.suffix)
        return goes_on and self._points.reached(self._first.cursor.budget_left - state.cursor.budget_left)


def trial_tokens(machine: Machine, chunk: Chunk) -> Iterator[TrialToken]:
    """A chunk as the rule reads it. A token that came with no log-probability counts as unlikely."""
    for token in chunk.tokens:
        is_eos = token.id in machine.eos_token_ids
        text = machine.markers.end if is_eos else machine.vocabulary.piece(token.id).decode(errors="backslashreplace")
        yield TrialToken(text, _UNKNOWN if token.logprob is None else max(token.logprob, _UNKNOWN))
    if chunk.end == "stop" and not (chunk.tokens and chunk.tokens[-1].id in machine.eos_token_ids):
        yield TrialToken(machine.markers.end, (chunk.eos and chunk.eos.logprob) or 0)


class Trials(EarlyClose, SideCall):
    """The trials of one response. They stop for good once the upstream shows that they are dear or of no use."""

    cause, max_tokens = "trial", TRIAL_TOKENS

    def __init__(self, machine: Machine, threshold: float) -> None:
        self._machine = machine
        self._forks, self._rule = Forks(machine), TrialRule(threshold, machine.markers.end)
        self.suffix = self._forks.suffix
        self._trials = self._tokens = self._unanswered = 0
        self._stopped = False
        self._verdict: bool | None = None
        # Some servers count cached tokens only in a call's last event, so a trial is read to its end to hear that.
        self._counts_at_end = True

    def judge(self, state: State, token: Token, now: float) -> bool | SideCall:
        if self._stopped or not self._forks.reached(state, token.id) or not self._rule.begin():
            return False
        if self._unanswered == _MOST_FAILURES:
            self._stop(f"{_MOST_FAILURES} in a row have failed")
            return False
        self._trials += 1
        self._unanswered += 1
        self._tokens += len(self.suffix)
        self._verdict = None
        return self

    def receive(self, chunk: Chunk) -> bool | None:
        self._tokens += len(chunk.tokens)
        for token in trial_tokens(self._machine, chunk):
            if self._verdict is None:
                self._verdict = self._rule.read(token)
        if self._verdict is None and chunk.end:
            self._verdict = self._rule.end()
        if self._verdict:
            return True
        if chunk.tokens and all(token.logprob is None for token in chunk.tokens):
            self._stop("the upstream gives no log-probabilities")
        if chunk.end or chunk.cached_tokens is not None:
            self._counts_at_end = bool(chunk.end) and chunk.cached_tokens is not None
        if self._verdict is None or (self._counts_at_end and not chunk.end and not self._stopped):
            return None
        self._unanswered = 0
        return False

    def observe(self, call: GenerateRequest, chunk: Chunk) -> None:
        """A cache that cannot rewind may serve a trial, and then fail the thought that resumes after it."""
        resumes = call.steering and self._machine.in_block(call.steering.state)
        if self._trials and chunk.cached_tokens is not None and (call.greedy or resumes):
            seen = call.prompt.tokens + len(call.generated) - (len(self.suffix) if call.greedy else 0)
            if (again := seen - chunk.cached_tokens) > max(self._forks.every, _CACHE_BLOCK):
                self._stop(f"the upstream read {again} tokens again for one; it needs a prefix cache that can rewind")

    def amend(self, report: Report) -> Report:
        return replace(report, trials=self._trials, trial_tokens=self._tokens)

    def _stop(self, why: str) -> None:
        if not self._stopped:
            log.warning("no more trials for this request: %s", why)
        self._stopped = True


def trials_for(machine: Machine) -> list[Trials]:
    threshold = machine.policy.trial_threshold
    return [Trials(machine, threshold)] if threshold else []
