"""What a session asks of an upstream, and what it gets back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from thinkcap.chat.request import Json
from thinkcap.core import NO_HINT, Machine, State, Token

End = Literal["stop", "length", "loop"]  # With "loop", the upstream gave up on a model that repeats itself.
Timings = dict[str, float]  # As llama.cpp writes them: prompt_n, prompt_ms, predicted_n and so on.


@dataclass(frozen=True)
class Prompt:
    """An upstream that takes only text has the text, and ids for its end alone."""

    ids: list[int]
    tokens: int
    text: str = ""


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
