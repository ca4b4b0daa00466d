"""What a session asks of an upstream, and what it gets back."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from msgspec import Raw, Struct, json

from thinkcap.chat.images import Image
from thinkcap.chat.request import Json
from thinkcap.core import NO_HINT, Feature, FinishReason, Machine, Penalty, Report, State, Token

End = Literal["stop", "length", "loop"]  # With "loop", the upstream gave up on a model that repeats itself.
Timings = dict[str, float]  # As llama.cpp writes them: prompt_n, prompt_ms, predicted_n and so on.


@dataclass
class TokenPrompt:
    ids: "array[int]"  # A list would take ten times the memory, for as long as the request is open.

    def __init__(self, ids: Iterable[int]) -> None:
        self.ids = self.last_ids = array("I", ids)
        self.tokens = len(self.ids)

    def extended(self, ids: list[int], text: str) -> "TokenPrompt":
        return TokenPrompt([*self.ids, *ids])

    def json_with(self, generated: list[int]) -> Raw:
        return Raw(json.encode(self.ids.tolist() + generated))


@dataclass(frozen=True)
class TextPrompt:
    """For an upstream that takes only text, or takes images only beside text."""

    text: str
    last_ids: list[int]  # Of enough of its end to hold the current turn.
    tokens: int  # An estimate, unless the upstream has counted them.
    images: tuple[Image, ...] = ()

    def extended(self, ids: list[int], text: str) -> "TextPrompt":
        return TextPrompt(self.text + text, self.last_ids + ids, self.tokens + len(ids), self.images)


Prompt = TokenPrompt | TextPrompt


class Steering(NamedTuple):
    """With this, an engine in this process applies the rule at each step, and need not stop at the cut."""

    machine: Machine
    state: State
    max_tokens: int


@dataclass(frozen=True)
class GenerateRequest:
    """Go on from the prompt and `generated`."""

    prompt: Prompt
    generated: list[int]
    max_tokens: int
    ban: tuple[int, ...] = ()
    constrained: bool = False  # Apply the request's schema or grammar.
    schema: Json | None = None  # Apply this one instead: a tool call's.
    logprobs: int | None = None  # As in a request.
    greedy: bool = False  # Leave out the request's sampling options, and take the best token.
    steering: Steering | None = None
    penalty: Penalty | None = None  # For the whole call. An engine that takes `steering` gets it from there.


@dataclass(frozen=True)
class NativeBudget:
    """How an upstream's own chat route keeps a budget: the fields to send, and what it does beyond the ceiling."""

    fields: Json = field(default_factory=dict)
    features: Feature = Feature.NONE
    holds: bool = False  # Whether a budget is among the fields.
    why_not: str | None = None  # Why one that was asked for is not.
    parses_reasoning: bool = True  # Otherwise the thought comes in the content, with its markers.


@dataclass(frozen=True)
class ChatWay:
    """How a request is served on the upstream's own chat route."""

    mode: Literal["delegate", "chat", "reask", "none"]
    budget: NativeBudget
    can_reask: bool = False
    opens_thought: bool = False  # The prompt does, and the upstream sends the thought as if it were the answer.
    is_billed: bool = False  # Each call may be paid for, even after it is cancelled.

    @property
    def cuts(self) -> bool:
        return self.mode in ("chat", "reask")

    @property
    def adds_up(self) -> bool:
        """Whether the usage is that of every call, and not of the one turn that they make."""
        return self.mode == "reask" or self.is_billed


@dataclass(frozen=True)
class ChatRequest:
    """Answer the request's messages on the upstream's own chat route, going on from `thought` and `answer`."""

    budget: NativeBudget
    max_tokens: int | None
    thought: str = ""
    answer: str = ""
    thinks: bool = True  # Otherwise the thought is closed.
    prefills: bool = False  # The turn so far is sent as the assistant's own, and otherwise as notes.

    @property
    def goes_on(self) -> bool:
        return bool(self.thought or self.answer or self.prefills)


Call = GenerateRequest | ChatRequest


class CallPiece(NamedTuple):
    number: int
    arguments: str
    id: str | None
    name: str | None


class Parsed(Struct, frozen=True):
    """What a chat route says beside the answer's text."""

    reasoning: str
    calls: list[CallPiece]
    finish_reason: FinishReason | None
    completion_tokens: int | None
    reasoning_tokens: int | None
    prompt_ids: list[int] | None
    report: Report | None = None  # From thinkcap's own gateway.


class Chunk(Struct, frozen=True):
    """Tokens from the upstream. With `end`, the call is over; `eos` is the token that ended it, if known."""

    tokens: list[Token]
    end: End | None = None
    eos: Token | None = None
    hint: int = NO_HINT
    unsteered: bool = False  # The engine forced none of these, so they show what the model wanted.
    text: str = ""  # The tokens as a server spelled them.
    prompt_tokens: int | None = None  # This call's, from an upstream that counts better than we can.
    cached_tokens: int | None = None  # How many of this call's prompt the upstream did not have to compute.
    timings: Timings | None = None  # This call's, so far.
    parsed: Parsed | None = None  # In reply to a `ChatRequest`.
