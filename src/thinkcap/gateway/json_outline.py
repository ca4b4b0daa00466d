"""Finds the structure of JSON without decoding it, and then decodes it in short steps.

One call to msgspec holds the interpreter until it is done, so a thread alone would not keep other requests going.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from thinkcap.gateway.errors import HttpError

LONGEST_TEXT = 8_000_000  # One wide character has all those before it copied. Only images are longer, in base64.

_SLICE = 1 << 17  # Bytes that one step works on.
_LONGEST_ESCAPE = len(rb"\ud83d\ude00")
_QUOTE, _COLON, _COMMA = b'":,'
_IS_MARK = bytes(byte in b'"[]{}:,' for byte in range(256))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


class Marks(NamedTuple):
    """Brackets, colons and commas that lie outside strings."""

    places: NDArray[np.int32]
    symbols: NDArray[np.uint8]
    depths: NDArray[np.int32]  # The brackets that are open after each.


def find_marks(data: bytes) -> Iterator[Marks]:
    """A slice at a time."""
    in_string, depth, escaped = False, 0, b""
    for start in range(0, len(data), _SLICE):
        # Once the escapes are blanked, each quote opens or closes a string.
        text = (escaped + data[start : start + _SLICE]).replace(b"\\\\", b"  ").replace(b'\\"', b"  ")[len(escaped) :]
        escaped = b"\\" if text.endswith(b"\\") else b""
        if in_string and b'"' not in text:
            continue
        places = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), bool))
        symbols = np.frombuffer(text, np.uint8)[places]
        quotes = symbols == _QUOTE
        outside = ~quotes & (np.logical_xor.accumulate(quotes) == in_string)
        in_string ^= bool(quotes.sum() % 2)
        if outside.any():
            depths = _DEPTH_STEPS[symbols[outside]].cumsum(dtype=np.int32) + np.int32(depth)
            depth = int(depths[-1])
            yield Marks((places[outside] + start).astype(np.int32), symbols[outside], depths)


class SteppedDecoder:
    """Cuts a document at its commas, and a long string between its characters. msgspec judges every byte."""

    def __init__(self, data: bytes, marks: Sequence[Marks]) -> None:
        self._data = memoryview(data)
        self._places, self._symbols, self._depths = map(np.concatenate, zip(*marks, strict=True))

    def decode(self) -> Any:
        return self._value(0, len(self._data))

    def _value(self, start: int, end: int) -> Any:
        if end - start <= _SLICE:
            return msgspec.json.decode(self._data[start:end])
        first, stop = map(int, self._places.searchsorted(np.array([start, end], np.int32)))
        if first == stop:
            return self._string(start, end)
        if stop - first == 1:
            raise msgspec.DecodeError("JSON is malformed: a bracket, colon or comma is out of place")
        opening, closing = int(self._places[first]), int(self._places[stop - 1])
        container = self._decode(self._data[start : opening + 1], self._data[closing:end])  # As yet empty.
        is_own = (self._symbols[first:stop] == _COMMA) & (self._depths[first:stop] == self._depths[first])
        if not is_own.any() and self._after_blanks(opening + 1, closing) == closing:
            return container
        self._fill(container, np.concatenate([[opening], self._places[first:stop][is_own], [closing]]))
        return container

    def _fill(self, container: Any, bounds: NDArray[np.int64]) -> None:
        """Each member lies between two of `bounds`."""
        add, brackets = (container.update, b"{}") if isinstance(container, dict) else (container.extend, b"[]")
        done = 0
        while done < len(bounds) - 1:
            start = int(bounds[done]) + 1
            done = max(int(bounds.searchsorted(start + _SLICE, "right")) - 1, done + 1)
            end = int(bounds[done])
            if end - start > _SLICE:
                add(self._pair(start, end) if isinstance(container, dict) else [self._value(start, end)])
            elif members := self._decode(brackets[:1], self._data[start:end], brackets[1:]):
                add(members)
            else:
                raise msgspec.DecodeError("JSON is malformed: a comma is out of place")

    def _pair(self, start: int, end: int) -> dict[str, Any]:
        mark = self._places.searchsorted(np.int32(start))
        colon = int(self._places[mark])
        if self._symbols[mark] != _COLON or not isinstance(key := self._value(start, colon), str):
            raise msgspec.DecodeError("JSON is malformed: expected a key and a colon")
        return {key: self._value(colon + 1, end)}

    def _string(self, start: int, end: int) -> Any:
        start = self._after_blanks(start, end)
        if start == end or self._data[start] != _QUOTE:
            return msgspec.json.decode(self._data[start:end])  # A number, or blanks around a word such as null.
        text = ""
        for piece in self._pieces(start + 1, end):
            if len(text) + len(piece) > LONGEST_TEXT and not (text.isascii() and piece.isascii()):
                raise HttpError(f"a string that is not all ASCII may hold {LONGEST_TEXT:,} characters", 413)
            text += piece  # It grows in place, where a join would copy it all in one step.
        return text

    def _pieces(self, start: int, end: int) -> Iterator[str]:
        """Of a string, from after its first quote. A cut fails to decode inside a character, or past the last quote."""
        cut = start + _SLICE
        while cut < min(start + _SLICE + _LONGEST_ESCAPE, end):
            try:
                yield self._decode(b'"', self._data[start:cut], b'"')
                start, cut = cut, cut + _SLICE
            except (msgspec.DecodeError, UnicodeDecodeError):
                cut += 1
        yield self._decode(b'"', self._data[start:end])

    def _after_blanks(self, start: int, end: int) -> int:
        while start < end and (text := bytes(self._data[start : min(start + _SLICE, end)]))[0] in b" \t\r\n":
            start += len(text) - len(text.lstrip(b" \t\r\n"))
        return start

    @staticmethod
    def _decode(*parts: bytes | memoryview) -> Any:
        return msgspec.json.decode(b"".join(parts))
