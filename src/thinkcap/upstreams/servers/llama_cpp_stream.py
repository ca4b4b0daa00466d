"""Reads the stream of llama.cpp's /completion route."""

from collections.abc import Sequence
from typing import TypedDict

from msgspec import structs

from thinkcap.chat.generation import Chunk
from thinkcap.chat.logprobs import read_step
from thinkcap.core import Token, Vocabulary
from thinkcap.upstreams.servers.shapes import Count, Step, Timings


class Event(TypedDict, total=False):
    content: str
    tokens: list[Count] | None
    tokens_predicted: Count
    completion_probabilities: list[Step] | None
    stop: bool
    stop_type: str
    timings: Timings | None


class Reader:
    """The stream leaves out the ids inside a character, and says only afterwards that a token was the EOS."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._count = 0
        self._silent: list[Token] = []

    def read(self, event: Event) -> Chunk:
        timings = {name: value for name, value in (event.get("timings") or {}).items() if value is not None}
        cached = int(timings["cache_n"]) if "cache_n" in timings else None
        return structs.replace(
            self._tokens_of(event), text=event.get("content", ""), timings=timings, cached_tokens=cached
        )

    def _tokens_of(self, event: Event) -> Chunk:
        earlier, self._silent = self._silent, []
        if event.get("stop"):
            if event.get("stop_type") == "limit":
                return Chunk(earlier, "length")
            return Chunk([], "stop", earlier[0] if earlier else None)
        ids, count = event.get("tokens") or [], event.get("tokens_predicted", self._count)
        if ids and count - self._count > len(ids):
            ids = self._restored(event.get("content", "").encode(), count - self._count, ids[-1])
        self._count, tokens = count, [*map(Token, ids)]
        if tokens and (steps := event.get("completion_probabilities")):
            tokens[-1:] = read_step({**steps[-1], "id": ids[-1]}, self._vocabulary)
        if len(tokens) == 1 and not event.get("content"):
            self._silent, tokens = tokens, []
        return Chunk(earlier + tokens)

    def _restored(self, text: bytes, count: int, last: int) -> list[int]:
        head = text.removesuffix(self._vocabulary.piece(last))
        # Bytes that were not UTF-8 arrive as U+FFFD, and no spelling has the right count.
        return [*(self._spelled(head, count - 1) or self._vocabulary.encode(head)), last]

    def _spelled(self, text: bytes, count: int) -> Sequence[int] | None:
        """`text` in exactly `count` tokens. Each state is kept once, since a run of characters has many spellings."""
        if count > len(text):  # Each token has a byte at least, so the server's count is wrong.
            return None
        ways: dict[int, tuple[int, ...]] = {0: ()}
        for _ in range(count):
            ways = {
                at + size: (*tokens, token)
                for at, tokens in ways.items()
                for size, token in self._vocabulary.prefixes(text[at:])
            }
        return ways.get(len(text))
