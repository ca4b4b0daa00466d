"""What thinkcap says about a response."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

ClosedBy = Literal["model", "tool_call", "eos", "budget", "answer_reserve", "loop", "confidence", "deadline", "request"]


@dataclass(frozen=True)
class Report:
    """What was asked for and what was done."""

    requested_budget: int | None
    budget: int | None
    reasoning_tokens: int
    forced_tokens: int
    eos_token_id: int | None
    closed_by: ClosedBy | None


@dataclass(frozen=True)
class Response:
    """One generated sequence, split into its thought and its answer."""

    reasoning: str
    content: str
    finish_reason: Literal["stop", "length"]
    report: Report

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
