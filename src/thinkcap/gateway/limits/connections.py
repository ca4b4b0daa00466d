"""Hangs up on clients that never finish their headers, or stop reading. One sweep costs less than a timer for each."""

import asyncio
import time
from dataclasses import dataclass

from aiohttp import web

KEEP_ALIVE_SECONDS = 75  # Longer than load balancers' usual 60, so that they are the ones to hang up.


@dataclass
class _Watched:
    transport: asyncio.Transport
    since: float  # When it was first seen, or last changed.
    has_asked: bool = False  # From then on, aiohttp's keep-alive limits the wait for headers.
    unsent: int = 0


class Connections:
    def __init__(self, client_seconds: float) -> None:
        self._patience = client_seconds
        self._watched: dict[object, _Watched] = {}

    def saw_request(self, http: web.Request) -> None:
        if http.transport and (http.protocol not in self._watched or not self._watched[http.protocol].has_asked):
            self._watched[http.protocol] = _Watched(http.transport, time.monotonic(), has_asked=True)

    async def watch(self, server: web.Server) -> None:
        while True:
            await asyncio.sleep(min(self._patience / 4, 1))
            now, before, self._watched = time.monotonic(), self._watched, {}
            for connection in server.connections:
                if watched := before.get(connection) or (connection.transport and _Watched(connection.transport, now)):
                    self._watched[connection] = watched
                    self._judge(watched, now)

    def _judge(self, watched: _Watched, now: float) -> None:
        unsent = watched.transport.get_write_buffer_size()
        if watched.has_asked and (not unsent or unsent != watched.unsent):
            watched.since, watched.unsent = now, unsent
        elif now - watched.since > self._patience:
            watched.transport.abort()
