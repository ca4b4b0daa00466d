"""Judges JSON before it is decoded, since 3 bytes can become 70 in memory."""

from collections.abc import Sequence

import msgspec
import numpy as np

from thinkcap.chat.request import Json
from thinkcap.gateway.errors import HttpError

DEEPEST_NESTING = 128
MOST_CONTAINERS = 200_000
MOST_KEYS = 300_000
MOST_VALUES = 1_100_000  # A prompt of a million token ids fits.
LARGEST_ARGUMENTS = 4 << 20  # Bytes in one past call.
MOST_IN_ARGUMENTS = 200_000  # Keys and values in all past calls.

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}:,'))
_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # As signed bytes.


def decode(data: bytes) -> Json:
    data = data.removeprefix(b"\xef\xbb\xbf")
    if len(data) > MOST_KEYS or _containers(data) > DEEPEST_NESTING:  # No smaller body can pass a limit.
        _check_size(_structure(data))
    try:
        return msgspec.json.decode(data, type=dict)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(f"the body must be a JSON object in UTF-8: {error}") from None


def check_arguments(messages: Sequence[Json]) -> None:
    """Past calls hold JSON inside strings. A template decodes each whole, so their limits are tighter."""
    functions = (call.get("function") for message in messages for call in message.get("tool_calls") or ())
    count = 0
    for given in (each.get("arguments") for each in functions if isinstance(each, dict)):
        text = given.encode() if isinstance(given, str) else msgspec.json.encode(given)
        if len(text) > LARGEST_ARGUMENTS:
            raise HttpError(f"the arguments of one tool call may take {LARGEST_ARGUMENTS >> 20} MiB", 413)
        if (count := count + len(_structure(text).translate(None, b"]}"))) > MOST_IN_ARGUMENTS:
            raise HttpError(f"the arguments of all tool calls may hold {MOST_IN_ARGUMENTS:,} keys and values", 413)


def _structure(data: bytes) -> bytes:
    """The brackets, colons and commas that lie outside strings."""
    # Once the escapes are gone, each quote opens or closes a string.
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = marks == ord('"')
    return bytes(marks[~(quotes | np.logical_xor.accumulate(quotes))])


def _check_size(structure: bytes) -> None:
    containers, keys, values = _containers(structure), structure.count(b":"), structure.count(b",")
    if containers > MOST_CONTAINERS or keys > MOST_KEYS or values > MOST_VALUES:
        limits = f"{MOST_CONTAINERS:,} arrays and objects, {MOST_KEYS:,} keys and {MOST_VALUES:,} values"
        raise HttpError(f"the body may hold {limits}", 413)
    steps = np.frombuffer(structure.translate(_DEPTH_STEPS, b":,")[: 2 * containers], np.int8)
    if steps.cumsum().max(initial=0) > DEEPEST_NESTING:
        raise HttpError(f"the body is nested over the limit of {DEEPEST_NESTING} levels")


def _containers(data: bytes) -> int:
    return data.count(b"[") + data.count(b"{")
