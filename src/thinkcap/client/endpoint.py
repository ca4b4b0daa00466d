"""One place that generates: a server, or an engine in this process."""

import asyncio
import os
import re
import time
from functools import cached_property
from typing import TypedDict, get_args

from thinkcap.chat.request import Json
from thinkcap.client.handle import RequestHandle
from thinkcap.client.keywords import refuse_broken_text
from thinkcap.client.slots import Lease, LocalQueues, Queues, Ticket
from thinkcap.core import Fault, Mode, UpstreamError, amount, refusal, whole_number
from thinkcap.formats.detect import override
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Hints, Upstream
from thinkcap.upstreams.http import Http, base_url
from thinkcap.upstreams.servers.server import connect

_URL = re.compile(r"\w+://.*|(?:[\w.-]+|\[[\w:]+\]):\d+(?:/.*)?")


def is_url(source: str) -> bool:
    return bool(_URL.fullmatch(source))


class EndpointKeywords(TypedDict, total=False):
    model: str | None  # Its name on a server that has several.
    api_key: str | None
    tokenizer: str | None  # The server's model, if it cannot be found.
    start: str | None
    end: str | None
    close: str | None
    mode: Mode
    timeout: float  # The seconds for which a server may be silent.
    slots: int | None  # The requests that the server runs at once.
    context: int | None  # The tokens that its context holds, in place of what the server or the model says.


class Endpoint:
    """Nothing is reached or loaded until `connect`."""

    def __init__(self, source: str | os.PathLike[str], keywords: EndpointKeywords) -> None:
        refuse_broken_text({name: value for name, value in keywords.items() if name not in ("api_key", "tokenizer")})
        self._source, self._is_url = os.fspath(source), isinstance(source, str) and is_url(source)
        self.model, self._api_key = keywords.get("model"), keywords.get("api_key")
        self.mode = keywords.get("mode", "steer")
        self.timeout = amount("timeout", keywords.get("timeout")) or 600
        slots = whole_number("slots", keywords.get("slots"), least=1)
        markers = override(keywords.get("start"), keywords.get("end"), keywords.get("close"))
        self._hints = Hints(keywords.get("tokenizer"), markers, whole_number("context", keywords.get("context"), 1))
        if self.mode not in get_args(Mode):
            raise refusal("mode", f"must be one of {', '.join(get_args(Mode))}; got {self.mode!r}")
        for_servers = [name for name in ("model", "api_key", "tokenizer", "slots", "context") if keywords.get(name)]
        if for_servers and not self._is_url:
            raise refusal(for_servers[0], f"is for a server, and {self._source!r} is not a URL")

        self.cards: list[Json] = []  # As it last listed them, so that a dead server's models still lead to it.
        self.fault: str | None = None  # Why it is taken to be down.
        self.may_not_generate = False  # A hung or broken engine can still list its models.
        self.cut_seconds = 0.1  # A running mean of the pause at a cut.
        self.queues: Queues = LocalQueues(slots, lambda: self.http)  # Workers replace it, to share the slots.
        self._upstream: Upstream | None = None
        self._http: Http | None = None
        self._connecting = asyncio.Lock()

    @classmethod
    def around(cls, upstream: Upstream) -> "Endpoint":
        endpoint = cls(upstream.name, {})
        endpoint._upstream = upstream
        return endpoint

    @cached_property
    def name(self) -> str:
        """Without any password."""
        return str(base_url(self._source).with_user(None)).rstrip("/") if self._is_url else self._source

    @property
    def http(self) -> Http | None:
        """None for an engine in this process."""
        if self._is_url and self._http is None:
            self._http = Http(self._source, self._api_key, self.timeout)
        return self._http

    @property
    def upstream(self) -> Upstream:
        assert self._upstream, "it has not been connected"
        return self._upstream

    async def connect(self) -> Upstream:
        """Find the server, or read the model's files."""
        async with self._connecting:
            if self._upstream is None and (http := self.http):
                self._upstream = await connect(http, self._hints, self.model)
            elif self._upstream is None:
                from thinkcap.upstreams.embedded.upstream import Embedded

                self._upstream = await asyncio.to_thread(Embedded, self._source, self._hints.markers)
            return self._upstream

    async def lease(self, handle: RequestHandle, model: Model | None, closes_by: float | None = None) -> Lease:
        """Wait for a slot. The caller releases it. If the server has gone down meanwhile, another is tried first."""
        ticket, began, was_answering = Ticket(handle.arrived), time.monotonic(), self.fault is None
        if model:
            known, apart = self.upstream.capabilities(model), self.upstream.loads_on_demand
            order = known.priority_sign * handle.priority_in_force
            ticket = Ticket(handle.arrived, model.id, apart, known.slots, known.ranks, closes_by, order)
        handle.leases.append(lease := await self.queues.acquire(ticket))
        handle.queued = max(handle.queued, lease.granted_at - began)
        if self.fault and was_answering and not handle.has_output and handle.any_is_answering():
            lease.release()
            raise UpstreamError(self.fault, kind=Fault.UNREACHABLE)
        return lease

    def note_fault(self, error: UpstreamError) -> None:
        if error.kind in (Fault.UNREACHABLE, Fault.STALLED):
            self.fault = str(error).partition(":")[0]  # The rest is a router's words, which may quote the request.
        self.may_not_generate |= error.kind in (Fault.STALLED, Fault.FAILED)

    async def aclose(self) -> None:
        http, upstream, self._http, self._upstream = self._http, self._upstream, None, None
        await self.queues.aclose()
        if upstream:
            await upstream.aclose()
        if http:
            await http.close()
