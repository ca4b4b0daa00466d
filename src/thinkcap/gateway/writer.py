"""Writes a request's events to its client, streamed or whole."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from aiohttp import web

from thinkcap.chat.events import Begin, Content, Event, Finish, Reasoning, ToolCallDelta, add_up
from thinkcap.chat.request import Json
from thinkcap.client.handle import RequestHandle
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.errors import HttpError

_STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
LONGEST_SILENCE = 3  # Seconds. A queue, a held call or a hidden thought shows nothing, and clients hang up on silence.
_LONG_REPLY = 2048  # Tokens. A whole reply with more is put together off the event loop.


class ClientGoneError(Exception):
    """Kept apart from aiohttp's connection errors, which would be blamed on the upstream."""


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def error_response(dialect: type[Dialect], error: HttpError) -> web.Response:
    headers = {"Retry-After": error.retry_after} if error.retry_after else None
    return json_response(dialect.error(error), error.status, headers)


async def write_to(http: web.Request, stream: web.StreamResponse, data: bytes, handle: RequestHandle) -> None:
    """Waits while the client is slow, which holds back the upstream in turn. Its slot then goes to another."""
    if (transport := http.transport) and transport.get_write_buffer_size():
        handle.release_slots()  # Even the system's buffers are full.
    try:
        await stream.write(data)
    except ConnectionError:
        raise ClientGoneError from None


class ResponseWriter:
    def __init__(self, http: web.Request, dialect: Dialect, handle: RequestHandle) -> None:
        self.finishes: list[Finish] = []
        self.answered: set[int] = set()  # The choices that have any text or call.
        self.began: float | None = None  # When the first generating call was about to be made.
        self.thought_began = self.thought_ended = self.answer_began = 0.0  # Over all the choices.
        self._http, self._dialect, self._handle = http, dialect, handle
        self._events: list[Event] = []  # All of a whole reply, or what a stream has not yet sent.
        self._stream: web.StreamResponse | None = None
        self._written_at = time.monotonic()
        self._keeping_alive: asyncio.TimerHandle | asyncio.Task[None] | None = None
        self._streams, self._shows_reasoning = dialect.request.stream, dialect.request.thinking.shown

    async def emit(self, events: list[Event]) -> None:
        if events and self.began and not self._dialect.first_token_at:
            self._dialect.first_token_at = time.monotonic()
        for event in events:
            if isinstance(event, Reasoning):
                self.thought_ended = time.monotonic()
                self.thought_began = self.thought_began or self.thought_ended
                if not self._shows_reasoning:
                    continue
            elif isinstance(event, (Content, ToolCallDelta)):
                self.answered.add(event.choice)
                self.answer_began = self.answer_began or time.monotonic()
            elif isinstance(event, Begin):
                self._begin, self.began, self._events = event, time.monotonic(), []
                if self._stream is not None:
                    continue  # The request has begun again after a keep-alive.
                if self._streams and not self._keeping_alive:
                    self._keeping_alive = asyncio.get_running_loop().call_later(LONGEST_SILENCE, self._keep_alive)
            elif isinstance(event, Finish):
                self.finishes.append(event)
            self._events.append(event)
        # The status waits for the upstream's first token, so that its refusal can still be an HTTP error.
        if self._streams and events and not isinstance(events[0], Begin):
            await self._write(self._take_unsent())

    async def end(self) -> web.StreamResponse:
        self.close()
        if self._stream is None:
            return await asyncio.to_thread(self._whole) if self._is_long() else self._whole()
        await self._write(self._dialect.ends_stream)
        return self._stream

    async def fail(self, error: HttpError) -> web.StreamResponse:
        self.close()
        if self._stream is None:
            return error_response(type(self._dialect), error)
        await self._write(self._dialect.stream_error(error))
        return self._stream

    def close(self) -> None:
        """No keep-alive follows."""
        if self._keeping_alive:
            self._keeping_alive.cancel()

    def _take_unsent(self) -> bytes:
        unsent, self._events = self._events, []
        return b"".join(map(self._dialect.stream, unsent))

    def _whole(self) -> web.Response:
        return json_response(self._dialect.whole(self._begin, add_up(self._events)))

    def _is_long(self) -> bool:
        entries_per_token = 1 + (self._dialect.request.logprobs or 0)
        return sum(finish.completion_tokens for finish in self.finishes) * entries_per_token > _LONG_REPLY

    async def _write(self, data: bytes) -> None:
        if self._stream is None:
            self._stream = web.StreamResponse(headers={"Content-Type": self._dialect.content_type, **_STREAM_HEADERS})
            try:
                await self._stream.prepare(self._http)
            except ConnectionError:
                raise ClientGoneError from None
        if data:
            self._written_at = time.monotonic()
            await write_to(self._http, self._stream, data, self._handle)

    def _keep_alive(self) -> None:
        """Most replies end before this is called, so they are spared a task."""

        async def until_the_end() -> None:
            with suppress(ClientGoneError):
                while True:
                    if (seconds := self._written_at + LONGEST_SILENCE - time.monotonic()) > 0:
                        await asyncio.sleep(seconds)
                    else:
                        await self._write(self._take_unsent() or self._dialect.keep_alive())

        self._keeping_alive = asyncio.create_task(until_the_end())
