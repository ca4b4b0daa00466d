"""A chat reply from any server, read as a thought and an answer."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from thinkcap.core import UpstreamError
from thinkcap.formats.known import BLOCKS

_STARTS = "|".join(re.escape(block.start) for block in BLOCKS)
_ENDS = "|".join(
    re.escape(text) for block in BLOCKS for text in (block.close and block.close.strip(), block.end) if text
)
MARKER = re.compile(f"{_STARTS}|{_ENDS}")
_RAW = re.compile(rf"\s*(?:{_STARTS})?(?P<thought>.*?)(?:(?:{_ENDS})(?P<answer>.*))?", re.DOTALL)


class _Message(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]
    thinkcap: Any = None


@dataclass(frozen=True)
class ChatReply:
    thought: str
    answer: str
    ran_out: bool  # The reply reached max_tokens.
    from_gateway: bool

    @classmethod
    def read(cls, body: object) -> "ChatReply":
        try:
            completion = msgspec.convert(body, _Completion)
        except msgspec.ValidationError:
            raise UpstreamError("the upstream's reply is not a chat completion") from None
        message, finish_reason = completion.choices[0].message, completion.choices[0].finish_reason
        thought, answer = message.reasoning_content or message.reasoning or "", message.content or ""
        return cls(thought.strip(), answer.strip(), finish_reason == "length", completion.thinkcap is not None)

    @property
    def begins_unparsed(self) -> bool:
        """llama.cpp's parser gives up on a thought that has no word in it, and sends the start marker as content."""
        return not self.thought and self.answer.startswith(tuple(block.start for block in BLOCKS))

    def split_at_markers(self) -> "ChatReply":
        """Splits what a server with no reasoning parser sent. The start marker may have been in the prompt."""
        parts = _RAW.fullmatch(self.answer)
        assert parts  # Every part of the pattern is optional.
        return replace(self, thought=parts["thought"].strip(), answer=(parts["answer"] or "").strip())


def leave_markers_in(replies: list[ChatReply]) -> bool:
    """Whether these come from a server that sends the thought as part of the content."""
    return not any(reply.thought for reply in replies) and any(MARKER.search(reply.answer) for reply in replies)
