"""For dialects whose reply is a list of blocks, each streamed from its opening to its close."""

from abc import abstractmethod
from dataclasses import dataclass, field

from thinkcap.chat.events import Begin, Choice, Content, Event, Finish, Reasoning, Sampled, ToolCallDelta
from thinkcap.chat.request import Json
from thinkcap.gateway.dialects.base import Dialect

Piece = Reasoning | Content | ToolCallDelta


@dataclass
class Block:
    """A run of thought, a run of text, or one call."""

    number: int
    first: Piece
    texts: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def takes(self, piece: Piece) -> bool:
        if isinstance(piece, ToolCallDelta):
            return isinstance(self.first, ToolCallDelta) and piece.index == self.first.index
        return type(piece) is type(self.first)


class BlockDialect(Dialect):
    _open: Block | None = None

    def stream(self, event: Event) -> bytes:
        if isinstance(event, Begin):
            return self._stream_begin(event)
        assert not isinstance(event, Sampled), "a dialect that asks for tokens takes them itself"
        block, before = self._open, b""
        if isinstance(event, Finish):
            return (self._stream_close(block, event) if block else b"") + self._stream_finish(event)
        if block is None or not block.takes(event):
            before = self._stream_close(block, None) if block else b""
            block = self._open = Block(block.number + 1 if block else 0, event)
            before += self._stream_open(block)
        block.texts.append(text := _text_of(event))
        return before + self._stream_text(block, text) if text else before

    def whole(self, begin: Begin, choices: list[Choice]) -> Json:
        [choice] = choices
        runs: list[Piece] = [Reasoning(0, choice.reasoning), Content(0, choice.content)]
        pieces = [*filter(_text_of, runs), *choice.tool_calls]
        return self._whole(begin, [Block(n, each, [_text_of(each)]) for n, each in enumerate(pieces)], choice.finish)

    @abstractmethod
    def _whole(self, begin: Begin, blocks: list[Block], finish: Finish) -> Json: ...

    @abstractmethod
    def _stream_begin(self, begin: Begin) -> bytes: ...

    @abstractmethod
    def _stream_open(self, block: Block) -> bytes: ...

    @abstractmethod
    def _stream_text(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def _stream_close(self, block: Block, finish: Finish | None) -> bytes:
        """`finish` is given for the last block."""

    @abstractmethod
    def _stream_finish(self, finish: Finish) -> bytes: ...


def _text_of(piece: Piece) -> str:
    return piece.arguments if isinstance(piece, ToolCallDelta) else piece.text
