"""Lets workers share each upstream's slots. The supervisor keeps the queues, and a lease is a connection to it.

So a worker that dies gives its slots back. It sends one line, and hears one when the slot is granted and whenever its
share of the time changes. After that it sends one byte for each `Step`.
"""

import asyncio
import hmac
import secrets
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from math import inf
from threading import Thread

import msgspec
from msgspec import Struct

from thinkcap.client.endpoint import Endpoint
from thinkcap.client.slots import Lease, Queues, Step, Ticket, Usage
from thinkcap.gateway.policy.config import Source


class _Ask(Struct):
    secret: str
    endpoint: int
    ticket: Ticket | None  # With none, it asks for the usage.


class _Grant(Struct):
    rank: int | None
    think_seconds: float | None


@dataclass(frozen=True)
class SlotServer:
    """Where the supervisor listens, on loopback."""

    port: int
    secret: str

    @classmethod
    def start(cls, sources: Sequence[Source]) -> "SlotServer":
        listener = socket.create_server(("127.0.0.1", 0))
        server = cls(listener.getsockname()[1], secrets.token_hex(16))
        endpoints = [Endpoint(source.location, source.keywords) for source in sources]
        Thread(target=asyncio.run, args=[server._serve(listener, endpoints)], daemon=True).start()
        return server

    async def _serve(self, listener: socket.socket, endpoints: list[Endpoint]) -> None:
        server = await asyncio.start_server(partial(self._answer, endpoints), sock=listener, backlog=socket.SOMAXCONN)
        await server.serve_forever()

    async def _answer(
        self, endpoints: list[Endpoint], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with suppress(ConnectionError, ValueError, msgspec.DecodeError):
            ask = msgspec.json.decode(await reader.readline(), type=_Ask)
            if hmac.compare_digest(ask.secret.encode(), self.secret.encode()):
                queues = endpoints[ask.endpoint].queues
                await _lend(queues, ask.ticket, reader, writer) if ask.ticket else _send(writer, await queues.usage())
        writer.close()


async def _lend(queues: Queues, ticket: Ticket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    lease: Lease | None = None

    async def hold() -> None:
        nonlocal lease
        granted = lease = await queues.acquire(ticket)
        granted.on_share = lambda: _send(writer, _Grant(granted.rank, granted.think_seconds))  # JSON's inf is null.
        granted.on_share()

    waiting = asyncio.create_task(hold())
    try:
        while (step := await reader.read(1)) and lease:
            lease.report(Step(step))
    finally:
        waiting.cancel()
        if lease:
            lease.release()


@dataclass(frozen=True)
class SharedQueues:
    """A worker's side, for the endpoint with this number. Without its supervisor it holds nothing back."""

    server: SlotServer
    endpoint: int

    async def acquire(self, ticket: Ticket) -> Lease:
        try:
            reader, writer, line = await self._ask(ticket)
        except OSError:
            return Lease(lambda _: None)

        async def follow_share() -> None:
            with suppress(ConnectionError):
                while line := await reader.readline():
                    lease.think_seconds = _read_grant(line)[1]

        def report(step: Step) -> None:
            if step is Step.RELEASED:
                following.cancel()
                writer.close()
            elif not writer.is_closing():
                writer.write(step.value)

        lease, following = Lease(report, *_read_grant(line)), asyncio.create_task(follow_share())
        return lease

    async def usage(self) -> Usage:
        _, writer, line = await self._ask(None)
        writer.close()
        return msgspec.json.decode(line, type=Usage)

    async def aclose(self) -> None:
        """Each lease closes its own connection."""

    async def _ask(self, ticket: Ticket | None) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, bytes]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port)
        try:
            _send(writer, _Ask(self.server.secret, self.endpoint, ticket))
            if not (line := await reader.readline()):
                raise ConnectionResetError
        except BaseException:
            writer.close()
            raise
        return reader, writer, line


def _send(writer: asyncio.StreamWriter, message: object) -> None:
    writer.write(msgspec.json.encode(message) + b"\n")


def _read_grant(line: bytes) -> tuple[int | None, float]:
    grant = msgspec.json.decode(line, type=_Grant)
    return grant.rank, inf if grant.think_seconds is None else grant.think_seconds
