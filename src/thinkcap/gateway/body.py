"""A request's body, within the limits. Nothing here holds the event loop for long, whatever a client sends."""

import asyncio
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from thinkcap.gateway.errors import HttpError
from thinkcap.session.request import Json

LARGEST_BODY = 32 << 20
DEEPEST_NESTING = 128
MOST_CONTAINERS = 200_000
MOST_VALUES = 1_500_000
SLOWEST_UPLOAD = 1 << 14  # Bytes a second, on average, after the first `client_seconds`.
MOST_ARRIVING = 256 << 20  # In all the large bodies that are still being read.

_LARGE = 1 << 16  # Work on more bytes than this leaves the event loop.
_SLICE = 1 << 20
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_OBJECT = msgspec.json.Decoder(dict)

Result = TypeVar("Result")


class Bodies:
    def __init__(self, client_seconds: float) -> None:
        self._patience = client_seconds
        self._arriving = 0
        # Decoding holds the interpreter, and a body grows as it is decoded. More at once would only add up both.
        self._thread = ThreadPoolExecutor(1, "bodies")

    async def read(self, http: web.Request) -> bytes:
        """As it was sent."""
        if (http.content_length or 0) > LARGEST_BODY:
            raise _too_large()
        try:
            data = http.content.read_nowait()
            return data if http.content.at_eof() else await self._read_rest(http, bytearray(data))
        except web.RequestPayloadError:
            raise HttpError("the body could not be read; check its length") from None

    async def open(self, http: web.Request, data: bytes, use: Callable[[bytes], Result]) -> Result:
        """Decompress it and `use` it, in a thread if that may take long."""
        encoding = http.headers.get("Content-Encoding", "identity").lower()
        if encoding == "identity" and len(data) <= _LARGE:
            return use(data)
        return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: use(_inflate(data, encoding)))

    async def _read_rest(self, http: web.Request, data: bytearray) -> bytes:
        began, counted = time.monotonic(), 0
        try:
            while not http.content.at_eof():
                left = began + self._patience + len(data) / SLOWEST_UPLOAD - time.monotonic()
                data += http.content.read_nowait() or await asyncio.wait_for(
                    http.content.readany(), min(left, self._patience)
                )
                if len(data) > LARGEST_BODY:
                    raise _too_large()
                if len(data) > _SLICE:
                    self._arriving, counted = self._arriving + len(data) - counted, len(data)
                    if self._arriving > MOST_ARRIVING:
                        raise HttpError("the gateway is reading too many large bodies at once", 429, retry_after="1")
            return bytes(data)
        except asyncio.TimeoutError:
            raise HttpError(f"the body came too slowly, or not at all for {self._patience:g} seconds", 408) from None
        finally:
            self._arriving -= counted


def decode(data: bytes) -> Json:
    data = data.removeprefix(b"\xef\xbb\xbf")
    _check_shape(data)
    try:
        body: Json = _OBJECT.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise HttpError(f"the body must be a JSON object in UTF-8: {error}") from None
    return body


def _check_shape(data: bytes) -> None:
    """Judged on the bytes, since decoding is one call that cannot be interrupted, and 3 bytes can become 70."""
    if len(data) <= _LARGE and data.count(b"[") + data.count(b"{") <= DEEPEST_NESTING:
        return
    containers = values = depth = 0
    in_string, escaped = False, b""
    for start in range(0, len(data), _SLICE):
        # Once the escapes are gone, each quote opens or closes a string.
        text = (escaped + data[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
        escaped = b"\\" if text.endswith(b"\\") else b""
        marks = np.frombuffer(text.translate(None, _NOT_MARKS), np.uint8)
        if not len(marks):
            continue
        inside = np.logical_xor.accumulate(marks == ord('"')) ^ in_string
        marks, in_string = marks[~inside], bool(inside[-1])
        steps = _DEPTH_STEPS[marks]
        containers += int(np.count_nonzero(steps > 0))
        values += int(np.count_nonzero(marks == ord(",")))
        if depth + steps.cumsum().max(initial=0) > DEEPEST_NESTING:
            raise HttpError(f"the body is nested over the limit of {DEEPEST_NESTING} levels")
        depth += int(steps.sum())
        if containers > MOST_CONTAINERS or values > MOST_VALUES:
            raise HttpError(
                f"the body may hold {MOST_CONTAINERS:,} arrays and objects, and {MOST_VALUES:,} values", 413
            )


_NOT_MARKS = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS: Any = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def _inflate(data: bytes, encoding: str) -> bytes:
    """It stops at the limit, however much the data holds."""
    if encoding == "identity":
        return data
    if encoding not in _WINDOW_BITS:
        raise HttpError("the body's Content-Encoding must be gzip or deflate, or be left out", 415)
    bare = encoding == "deflate" and data[:1] and data[0] & 0xF != zlib.DEFLATED  # Some clients omit zlib's header.
    stream = zlib.decompressobj(-zlib.MAX_WBITS if bare else _WINDOW_BITS[encoding])
    try:
        data = stream.decompress(data, LARGEST_BODY + 1)
    except zlib.error:
        raise HttpError("the body could not be read; check its Content-Encoding") from None
    if len(data) > LARGEST_BODY:
        raise _too_large()
    return data


def _too_large() -> HttpError:
    return HttpError(f"the body is over the limit of {LARGEST_BODY >> 20} MiB", 413)
