"""Judges JSON before it is decoded, since decoding is one call that cannot be interrupted and 3 bytes can become 70."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from thinkcap.gateway.errors import HttpError
from thinkcap.session.request import Json

DEEPEST_NESTING = 128
MOST_CONTAINERS = 200_000
MOST_KEYS = 300_000
MOST_VALUES = 1_100_000  # A prompt of a million token ids fits.

_SLICE = 1 << 17
_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{}:,'))
_DEPTH_STEPS = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)
_OBJECT = msgspec.json.Decoder(dict)


class _Size(NamedTuple):
    containers: int = 0
    keys: int = 0
    values: int = 0  # Commas, strictly.

    def plus(self, marks: bytes) -> "_Size":
        containers = self.containers + marks.count(b"[") + marks.count(b"{")
        return _Size(containers, self.keys + marks.count(b":"), self.values + marks.count(b","))

    def refuse_if_over(self, what: str) -> None:
        if self.containers > MOST_CONTAINERS or self.keys > MOST_KEYS or self.values > MOST_VALUES:
            limits = f"{MOST_CONTAINERS:,} arrays and objects, {MOST_KEYS:,} keys and {MOST_VALUES:,} values"
            raise HttpError(f"{what} may hold {limits}", 413)


def decode(data: bytes) -> Json:
    data = data.removeprefix(b"\xef\xbb\xbf")
    if len(data) > min(MOST_KEYS, MOST_VALUES) or _Size().plus(data).containers > min(DEEPEST_NESTING, MOST_CONTAINERS):
        _check(data)
    try:
        body: Json = _OBJECT.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(f"the body must be a JSON object in UTF-8: {error}") from None
    return body


def check_arguments(messages: Sequence[Json]) -> None:
    """Past calls hold JSON inside strings, which is decoded in its turn."""
    size = _Size()
    for call in (call for message in messages for call in message.get("tool_calls") or ()):
        function = call.get("function")
        if isinstance(function, dict) and isinstance(arguments := function.get("arguments"), str):
            for marks in _structure(arguments.encode()):
                size = size.plus(marks)
                size.refuse_if_over("the arguments of all tool calls")


def _check(data: bytes) -> None:
    size, depth = _Size(), 0
    for marks in _structure(data):
        depths = depth + _DEPTH_STEPS[np.frombuffer(marks, np.uint8)].cumsum()
        if depths.max() > DEEPEST_NESTING:
            raise HttpError(f"the body is nested over the limit of {DEEPEST_NESTING} levels")
        size, depth = size.plus(marks), int(depths[-1])
        size.refuse_if_over("the body")


def _structure(data: bytes) -> Iterator[bytes]:
    """The brackets, colons and commas that lie outside strings, a slice at a time."""
    in_string, escaped = False, b""
    for start in range(0, len(data), _SLICE):
        # Once the escapes are gone, each quote opens or closes a string.
        text = (escaped + data[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = b"\\" if text.endswith(b"\\") else b""
        parts = text.translate(None, _NOT_MARKS).split(b'"')
        if outside := b"".join(parts[in_string::2]):
            yield outside
        in_string ^= len(parts) % 2 == 0
