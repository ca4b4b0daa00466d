"""A request's body, within the limits. Work on a large one is done off the event loop."""

import asyncio
import time
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from aiohttp import web

from thinkcap.gateway.errors import HttpError

LARGEST_BODY = 32 << 20
SLOWEST_UPLOAD = 1 << 14  # Bytes a second, on average, after the first `client_seconds`.
MOST_ARRIVING = 256 << 20  # In all the large bodies that are still being read.

LARGE = 1 << 16  # Work on more bytes than this leaves the event loop.
_NEVER_TURNED_AWAY = 1 << 20  # A smaller body does not count towards `MOST_ARRIVING`.
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "x-gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}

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
            return data if http.content.at_eof() else await self._read_rest(http, data)
        except web.RequestPayloadError:
            raise HttpError("the body could not be read; check its length") from None

    async def open(self, http: web.Request, data: bytes, use: Callable[[bytes], Result]) -> Result:
        """Decompress it and `use` it, in a thread if that may take long."""
        encoding = http.headers.get("Content-Encoding", "identity").lower()
        if encoding == "identity" and len(data) <= LARGE:
            return use(data)
        return await asyncio.get_running_loop().run_in_executor(self._thread, lambda: use(_inflate(data, encoding)))

    async def _read_rest(self, http: web.Request, first: bytes) -> bytes:
        began, pieces, size, counted = time.monotonic(), [first], len(first), 0
        try:
            while not http.content.at_eof():
                seconds = min(began + size / SLOWEST_UPLOAD - time.monotonic(), 0) + self._patience
                pieces.append(http.content.read_nowait() or await asyncio.wait_for(http.content.readany(), seconds))
                if (size := size + len(pieces[-1])) > LARGEST_BODY:
                    raise _too_large()
                if size > _NEVER_TURNED_AWAY:
                    self._arriving, counted = self._arriving + size - counted, size
                    if self._arriving > MOST_ARRIVING:
                        raise HttpError("the gateway is reading too many large bodies at once", 429, retry_after="1")
            return b"".join(pieces)
        except asyncio.TimeoutError:
            raise HttpError(f"the body came too slowly, or not at all for {self._patience:g} seconds", 408) from None
        finally:
            self._arriving -= counted


def _inflate(data: bytes, encoding: str) -> bytes:
    """It stops at the limit, however much the data holds."""
    if encoding == "identity":
        return data
    if encoding not in _WINDOW_BITS:
        raise HttpError("the body's Content-Encoding must be gzip or deflate, or be left out", 415)
    bare = encoding == "deflate" and data[:1] and data[0] & 0xF != zlib.DEFLATED  # Some clients omit zlib's header.
    stream = zlib.decompressobj(-zlib.MAX_WBITS if bare else _WINDOW_BITS[encoding])
    try:
        inflated = stream.decompress(data, LARGEST_BODY + 1)
    except zlib.error:
        raise HttpError("the body could not be read; check its Content-Encoding") from None
    if len(inflated) > LARGEST_BODY:
        raise _too_large()
    return inflated


def _too_large() -> HttpError:
    return HttpError(f"the body is over the limit of {LARGEST_BODY >> 20} MiB", 413)
