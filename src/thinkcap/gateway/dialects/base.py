"""What a dialect must do."""

import secrets
from abc import ABC, abstractmethod
from functools import cached_property
from typing import ClassVar, TypeVar

import msgspec

from thinkcap.gateway.errors import HttpError
from thinkcap.session.chat_form import read_as
from thinkcap.session.events import Begin, Choice, Event, Finish
from thinkcap.session.request import Json, Request

Fields = TypeVar("Fields", bound=msgspec.Struct)


class Dialect(ABC):
    """One request and its reply. The constructor takes the decoded body."""

    request: Request
    # For the dialects that upstreams speak too: the body without its thinking fields, to pass on to a plain model.
    plain_body: Json | None = None
    id_prefix: ClassVar[str]
    ends_stream: ClassVar[bytes] = b""
    keep_alive: ClassVar[bytes] = b": keep-alive\n\n"

    @abstractmethod
    def __init__(self, body: Json) -> None: ...

    @cached_property
    def id(self) -> str:
        """The response's id, as its client sees it."""
        return self.id_prefix + secrets.token_hex(12)

    @abstractmethod
    def stream(self, event: Event) -> bytes:
        """The server-sent events for one of ours."""

    @abstractmethod
    def whole(self, begin: Begin, choices: list[Choice]) -> Json: ...

    @staticmethod
    @abstractmethod
    def error(error: HttpError) -> Json: ...

    @abstractmethod
    def stream_error(self, error: HttpError) -> bytes:
        """The last thing that a broken stream says."""


def sse(data: Json, event: str | None = None) -> bytes:
    return b"%sdata: %s\n\n" % (b"event: %s\n" % event.encode() if event else b"", msgspec.json.encode(data))


def report_json(finish: Finish, positions: bool = False) -> Json:
    """`positions` are those of the forced tokens, for a reply that lists its tokens."""
    if not positions:
        return vars(finish.report)
    known = finish.report.forced_tokens is not None
    forced = [position for position, token in enumerate(finish.tokens) if token.forced]
    return vars(finish.report) | {"forced_positions": forced if known else None}


def split_fields(body: Json, kind: type[Fields]) -> tuple[Fields, Json]:
    """The fields that `kind` declares, checked, and the others."""
    return read_as(body, kind), {name: value for name, value in body.items() if name not in kind.__struct_fields__}
