"""Encodes JSON of any size in short steps.

One call to msgspec holds the interpreter until it is done, so a thread alone would not keep other requests going.
"""

import asyncio
from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from thinkcap.session.packed_ids import PackedIds

_STEP = 1 << 20  # Characters that one call encodes, which takes a few milliseconds at worst.
_VALUE = 64  # A value costs about as much as this many characters.
_RUN = 4096  # The most members of a large array or object that are tried together.
_encode = msgspec.json.Encoder(enc_hook=PackedIds.as_json).encode


def encode(value: object) -> bytes:
    return b"".join(_pieces(value))


async def encode_aside(value: object) -> bytes:
    """In a thread, if it takes more than one step."""
    return _encode(value) if _fits_a_step(value) else await asyncio.to_thread(encode, value)


def _fits_a_step(value: object) -> bool:
    room, values = _STEP, [value]
    for each in values:
        if isinstance(each, str):
            room -= len(each)
        elif isinstance(each, (dict, list)) and (room := room - _VALUE * len(each)) >= 0:
            values += [*each, *each.values()] if isinstance(each, dict) else each
        if room < 0:
            return False
    return True


def _pieces(value: Any) -> Iterator[bytes]:
    if _fits_a_step(value):
        yield _encode(value)
    elif isinstance(value, str):
        yield b'"'
        yield from (_encode(value[start : start + _STEP])[1:-1] for start in range(0, len(value), _STEP))
        yield b'"'
    else:
        is_object = isinstance(value, dict)
        yield b"{" if is_object else b"["
        yield from _members(value, min(_RUN, len(value) // 2) or 1)
        yield b"}" if is_object else b"]"


def _members(container: Any, at_once: int) -> Iterator[bytes]:
    """Without the brackets. A run of members that is too large for a step is halved."""
    is_object = isinstance(container, dict)
    members = iter(container.items() if is_object else container)
    for start in range(0, len(container), at_once):
        run: Any = (dict if is_object else list)(islice(members, at_once))
        if start:
            yield b","
        if _fits_a_step(run):
            yield _encode(run)[1:-1]
        elif len(run) > 1:
            yield from _members(run, (len(run) + 1) // 2)
        elif is_object:
            [(key, value)] = run.items()
            yield from _pieces(str(key))
            yield b":"
            yield from _pieces(value)
        else:
            yield from _pieces(run[0])
