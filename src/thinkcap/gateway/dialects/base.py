"""What a dialect must do."""

import secrets
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, TypeVar

import msgspec

from thinkcap.chat.events import Begin, Choice, Event, Finish
from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json, Request
from thinkcap.gateway.errors import HttpError

Fields = TypeVar("Fields", bound=msgspec.Struct)


class Dialect(ABC):
    """One request and its reply. The constructor takes the decoded body."""

    request: Request
    # For the dialects that upstreams speak too: the body without its thinking fields, to pass on to a plain model.
    plain_body: Json | None = None
    first_token_at: float | None = None  # By the monotonic clock.
    content_type: ClassVar[str] = "text/event-stream"  # Of a stream.
    id_prefix: ClassVar[str]
    ends_stream: ClassVar[bytes] = b""

    @abstractmethod
    def __init__(self, body: Json) -> None: ...

    @cached_property
    def id(self) -> str:
        """The response's id, as its client sees it."""
        return self.id_prefix + secrets.token_hex(12)

    @abstractmethod
    def stream(self, event: Event) -> bytes:
        """What a stream sends for one of our events."""

    @abstractmethod
    def keep_alive(self) -> bytes:
        """An event that adds nothing. A comment will not do, since clients' idle timers do not see one."""

    @abstractmethod
    def whole(self, begin: Begin, choices: list[Choice]) -> Json: ...

    @staticmethod
    @abstractmethod
    def error(error: HttpError) -> Json: ...

    @abstractmethod
    def stream_error(self, error: HttpError) -> bytes:
        """The last thing that a broken stream says."""


class CountTokens(Dialect):
    """A request of which only the prompt's length is wanted."""

    @abstractmethod
    def count(self, tokens: int) -> Json: ...


def sse(data: Json, event: str | None = None) -> bytes:
    return b"%sdata: %s\n\n" % (b"event: %s\n" % event.encode() if event else b"", msgspec.json.encode(data))


def own_fields(finish: Finish, positions: bool = False) -> Json:
    """What a reply has beyond its API: the report, and llama.cpp's timings.

    `positions` adds those of the forced tokens, for a reply that lists its tokens.
    """
    report = vars(finish.report)
    if positions:
        forced = [position for position, token in enumerate(finish.tokens) if token.forced]
        report = report | {"forced_positions": None if finish.report.forced_tokens is None else forced}
    return {"thinkcap": report} | ({"timings": finish.timings} if finish.timings else {})


def thought_tokens(finish: Finish) -> int:
    """Those of the completion. The report also counts a thought that came in the prompt."""
    if finish.report.mode != "steer":  # A chat route shows no tokens.
        return min(finish.report.reasoning_tokens, finish.completion_tokens)
    return sum(token.thinking for token in finish.tokens)


def choice_among(tools: list[Json], choice: str | Json | None) -> str | Json | None:
    """Some clients require a call in every request, and llama-server answers in text if there is no tool."""
    return None if choice == "required" and not tools else choice


def split_fields(body: Json, kind: type[Fields]) -> tuple[Fields, Json]:
    """The fields that `kind` declares, checked, and the others. Servers take 100.0 or "100" for a whole number."""
    rest = {name: value for name, value in body.items() if name not in kind.__struct_fields__}
    return read_as(body, kind, strict=False), rest
