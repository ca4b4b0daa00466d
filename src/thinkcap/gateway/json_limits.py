"""Judges JSON before it is decoded, since 3 bytes can become 70 in memory."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.json_outline import Marks, SteppedDecoder, find_marks
from thinkcap.session import large_json
from thinkcap.session.request import Json

DEEPEST_NESTING = 128
MOST_CONTAINERS = 200_000
MOST_KEYS = 300_000
MOST_VALUES = 1_100_000  # A prompt of a million token ids fits.
LARGEST_ARGUMENTS = 4 << 20  # Bytes in one past call.
MOST_IN_ARGUMENTS = 200_000  # Keys and values in all past calls.

_ONE_STEP = 1 << 18  # Bytes. A smaller body is decoded at once.


class _Size(NamedTuple):
    containers: int = 0
    keys: int = 0
    values: int = 0  # Commas, strictly.

    def plus(self, symbols: bytes) -> "_Size":
        containers = self.containers + symbols.count(b"[") + symbols.count(b"{")
        return _Size(containers, self.keys + symbols.count(b":"), self.values + symbols.count(b","))

    def refuse_if_over(self) -> None:
        if self.containers > MOST_CONTAINERS or self.keys > MOST_KEYS or self.values > MOST_VALUES:
            limits = f"{MOST_CONTAINERS:,} arrays and objects, {MOST_KEYS:,} keys and {MOST_VALUES:,} values"
            raise HttpError(f"the body may hold {limits}", 413)


def decode(data: bytes) -> Json:
    data = data.removeprefix(b"\xef\xbb\xbf")
    try:
        if len(data) > _ONE_STEP and (marks := _checked_marks(data)):
            body = SteppedDecoder(data, marks).decode()
        else:
            if _Size().plus(data).containers > DEEPEST_NESTING:
                _checked_marks(data)
            body = msgspec.json.decode(data, type=dict)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        cause = str(error).partition(" (byte")[0] if len(data) > _ONE_STEP else error  # It counts from a step's start.
        raise HttpError(f"the body must be a JSON object in UTF-8: {cause}") from None
    if not isinstance(body, dict):
        raise HttpError("the body must be a JSON object")
    return body


def check_arguments(messages: Sequence[Json]) -> None:
    """Past calls hold JSON inside strings. A template decodes each whole, so their limits are tighter."""
    functions = (call.get("function") for message in messages for call in message.get("tool_calls") or ())
    texts = [_argument_text(each.get("arguments")) for each in functions if isinstance(each, dict)]
    if sum(sum(_Size().plus(text)) for text in texts) <= MOST_IN_ARGUMENTS:  # Even with what lies inside strings.
        return
    count = 0
    for marks in (marks for text in texts for marks in find_marks(text)):
        if (count := count + sum(_Size().plus(marks.symbols.tobytes()))) > MOST_IN_ARGUMENTS:
            raise HttpError(f"the arguments of all tool calls may hold {MOST_IN_ARGUMENTS:,} keys and values", 413)


def _argument_text(given: object) -> bytes:
    text = given[: LARGEST_ARGUMENTS + 1].encode() if isinstance(given, str) else large_json.encode(given)
    if len(text) > LARGEST_ARGUMENTS:
        raise HttpError(f"the arguments of one tool call may take {LARGEST_ARGUMENTS >> 20} MiB", 413)
    return text


def _checked_marks(data: bytes) -> list[Marks]:
    size, found = _Size(), []
    for marks in find_marks(data):
        if marks.depths.max() > DEEPEST_NESTING:
            raise HttpError(f"the body is nested over the limit of {DEEPEST_NESTING} levels")
        if marks.depths.min() < 0:
            raise msgspec.DecodeError("JSON is malformed: a bracket closes nothing")
        size = size.plus(marks.symbols.tobytes())
        size.refuse_if_over()
        found.append(marks)
    return found
