"""A prompt's token ids, kept as the JSON that they came in and go out as.

A list of them takes eight times the memory, and would be written out again for each call.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

_WIDEST = 10  # Digits in an id.
_SLICE = 1 << 18  # Bytes that one call works on, so that other threads get their turns.
_OUTLINE = bytes(ord("0") if byte in b"0123456789" else byte for byte in range(256))


class PackedIds(Sequence[int]):
    """No dataclass, or msgspec would write its fields and never ask for `as_json`."""

    def __init__(self, text: bytes, count: int, appended: tuple[int, ...] = ()) -> None:
        self._text = text  # As in b"5,17,3".
        self._count, self._appended = count, appended

    @classmethod
    def of(cls, ids: list[int]) -> "PackedIds":
        return cls(msgspec.json.encode(ids)[1:-1], len(ids))

    @classmethod
    def read(cls, array: bytes | msgspec.Raw) -> "PackedIds":
        """From valid JSON. Raises ValueError unless that is a list of ids."""
        view, pieces, commas, outline = memoryview(array), [], 0, b""
        if view[0] != ord("["):
            raise ValueError("not a list")
        for start in range(1, len(view) - 1, _SLICE):
            pieces.append(bytes(view[start : min(start + _SLICE, len(view) - 1)]).translate(None, b" \t\r\n"))
            outline = outline[-_WIDEST:] + pieces[-1].translate(_OUTLINE)
            if outline.translate(None, b"0,") or b"0" * (_WIDEST + 1) in outline:
                raise ValueError("not a list of token ids")
            commas += pieces[-1].count(b",")
        text = b"".join(pieces)
        return cls(text, commas + bool(text))

    def as_json(self) -> msgspec.Raw:
        comma = b"," if self._text and self._appended else b""
        return msgspec.Raw(b"".join((b"[", self._text, comma, msgspec.json.encode(self._appended)[1:])))

    def __len__(self) -> int:
        return self._count + len(self._appended)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | PackedIds) and [*self] == [*other]

    def __add__(self, more: list[int]) -> "PackedIds":
        return PackedIds(self._text, self._count, (*self._appended, *more))

    def __iter__(self) -> Iterator[int]:
        return self._from(0)

    def __getitem__(self, index: Any) -> Any:
        """The end, which is all that is usually read, costs nothing for what comes before it."""
        is_end = isinstance(index, slice) and (index.start or 0) < 0 and index.stop is None and index.step is None
        reach = max(len(self._text) + index.start * (_WIDEST + 1), 0) if is_end else 0
        return [*self._from(self._text.rfind(b",", 0, reach) + 1)][index]

    def _from(self, start: int) -> Iterator[int]:
        while start < len(self._text):
            end = self._text.find(b",", start + _SLICE) % (len(self._text) + 1)  # Its end, if there is no comma.
            yield from msgspec.json.decode(b"[%s]" % self._text[start:end])
            start = end + 1
        yield from self._appended
