"""What thinkcap says about a response."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from msgspec import Struct

ClosedBy = Literal[
    "model", "tool_call", "eos", "budget", "answer_reserve", "loop", "confidence", "deadline", "request", "trial"
]
# With these the model had finished thinking, though it may have needed help to close. The others are cuts.
OWN_ENDINGS = ("model", "tool_call", "eos")
FinishReason = Literal["stop", "length", "tool_calls", "content_filter"]
Mode = Literal["steer", "delegate", "chat", "reask"]


class Candidate(NamedTuple):
    """One of a step's most likely tokens."""

    id: int | None  # None if the server gave only its text.
    piece: bytes
    logprob: float


class Token(Struct, gc=False):
    """One generated token. The same record goes from the engine to the reply."""

    id: int
    logprob: float | None = None  # None if it was forced, or if the engine was not asked or did not say.
    forced: bool = False  # thinkcap chose it, not the model.
    thinking: bool = False  # It counts against the budget.
    top_logprobs: tuple[Candidate, ...] = ()  # Best first.


@dataclass(frozen=True)
class Report:
    """What was asked for and what was done."""

    requested_budget: int | None
    budget: int | None
    reasoning_tokens: int
    forced_tokens: int | None  # None unless the request was steered.
    eos_token_id: int | None
    closed_by: ClosedBy | None
    mode: Mode | Literal["none"] | None = None  # With "none", no budget was kept. None from an adapter.
    trials: int = 0
    trial_tokens: int = 0  # Their text and what the model wrote after it. They are no part of the response.
    resumes: int = 0  # Times that it went on after an upstream's fault.
    estimated: bool = False  # Whether a count here or in the usage is thinkcap's estimate.


@dataclass(frozen=True)
class Response:
    """One generated sequence, split into its thought and its answer."""

    reasoning: str
    content: str
    finish_reason: FinishReason
    report: Report
    prompt_ids: list[int] = field(default_factory=list, compare=False, repr=False)
    tokens: list[Token] = field(default_factory=list, compare=False, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The text and the report, without the tokens."""
        texts = {"reasoning": self.reasoning, "content": self.content}
        return {**texts, "finish_reason": self.finish_reason, "report": asdict(self.report)}
