"""The one stream of events that every dialect is written from."""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from thinkcap.chat.generation import Prompt, Timings, TokenPrompt
from thinkcap.core import FinishReason, Report, Token, Vocabulary


@dataclass(slots=True)
class Begin:
    """First, and again if the request begins anew. There are no prompts where only the upstream sees them."""

    model: str
    vocabulary: Vocabulary
    prompts: Sequence[Prompt] = ()

    @property
    def prompt_tokens(self) -> int:
        return sum(prompt.tokens for prompt in self.prompts)

    def prompt_ids(self, number: int) -> list[int]:
        prompt = self.prompts[number] if self.prompts else None
        return [*prompt.ids] if isinstance(prompt, TokenPrompt) else []


class Sampled(Struct):
    """A token, just before its text. Only a stream that asks for tokens gets these."""

    choice: int
    token: Token


class Reasoning(Struct):
    choice: int
    text: str


class Content(Struct):
    choice: int
    text: str


@dataclass(slots=True)
class ToolCallDelta:
    """A piece of a choice's call number `index`. Only its first piece has the id and the name."""

    choice: int
    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


@dataclass(slots=True)
class Finish:
    """The last event of each choice."""

    choice: int
    reason: FinishReason
    stop_sequence: str | None
    prompt_tokens: int
    completion_tokens: int
    report: Report
    tokens: list[Token]
    cached_tokens: int | None = None  # Of the prompt, if the upstream says.
    timings: Timings | None = None  # Over all the calls.
    shares_prompt: bool = True  # The prompt counts once for all its choices, unless each has paid for it.


Event = Begin | Sampled | Reasoning | Content | ToolCallDelta | Finish
Emit = Callable[[list[Event]], Awaitable[None]]


@dataclass
class Choice:
    """A choice's events, added up."""

    finish: Finish
    reasoning: str
    content: str
    tool_calls: list[ToolCallDelta] = field(default_factory=list)


def add_up(events: Iterable[Event]) -> list[Choice]:
    events_of = defaultdict(list)
    for event in events:
        if not isinstance(event, Begin):
            events_of[event.choice].append(event)
    return [_choice(events_of[choice]) for choice in sorted(events_of)]


def _choice(events: Sequence[Event]) -> Choice:
    pieces_of = defaultdict(list)
    for event in events:
        if isinstance(event, ToolCallDelta):
            pieces_of[event.index].append(event)
    return Choice(
        finish=next(event for event in reversed(events) if isinstance(event, Finish)),
        reasoning="".join(event.text for event in events if isinstance(event, Reasoning)),
        content="".join(event.text for event in events if isinstance(event, Content)),
        tool_calls=[
            ToolCallDelta(
                first.choice, index, "".join(piece.arguments for piece in (first, *rest)), first.id, first.name
            )
            for index, (first, *rest) in pieces_of.items()
        ],
    )
