"""Several endpoints: whether each is answering, and which of them serve a model."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from math import inf

from thinkcap.chat.request import Json
from thinkcap.client.endpoint import Endpoint
from thinkcap.core import Fault, ThinkcapError, UnknownModelError, UpstreamError
from thinkcap.models.names import ByName, names_on
from thinkcap.upstreams.load import generate_a_token

log = logging.getLogger("thinkcap")

PROBE_SECONDS = 2  # The longest that a request waits for a question put to every upstream.
_RETRY_SECONDS = 0.5
_SLOW_RETRY_SECONDS = 10  # After a fault that needs the operator.
_LISTING_SECONDS = 5  # A list of models that is older is fetched again, behind the request that noticed.
_SPREAD_SECONDS = 0.25  # That round is spread out, so that no request finds the gateway busy with all of it.
_FRESH_SECONDS = 0.5  # However many requests want a fresh list, one that is this young will do.
_LASTING = (Fault.REFUSED, Fault.MISSING, Fault.OVERFLOW, Fault.UNAUTHORISED)


class Pool:
    def __init__(self, endpoints: Sequence[Endpoint]) -> None:
        self.all = endpoints
        self.connected: list[Endpoint] = []  # Those that have been reached once, in the operator's order.
        self._by_name = ByName[list[Endpoint]]({})
        self._tried = {endpoint: asyncio.Event() for endpoint in endpoints}
        self._logged: dict[Endpoint, str | None] = {}
        self._connecting: list[asyncio.Task[None]] = []
        self._refreshing: asyncio.Task[None] | None = None
        self._refreshed_at = -inf
        for endpoint in endpoints:
            endpoint.fault = "it has not answered yet"

    @asynccontextmanager
    async def connecting(self) -> AsyncIterator[None]:
        """Each endpoint is sought in the background, at its own pace."""
        self._connecting = [asyncio.create_task(self._connect(endpoint)) for endpoint in self.all]
        try:
            yield
        finally:
            tasks = [*self._connecting, *filter(None, [self._refreshing])]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for endpoint in self.all:
                await endpoint.aclose()

    async def until_one_is_connected(self) -> None:
        done, _ = await asyncio.wait(self._connecting, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def until_all_were_tried(self, seconds: float | None) -> None:
        waits = [asyncio.create_task(tried.wait()) for tried in self._tried.values()]
        await asyncio.wait(waits, timeout=seconds)
        for wait in waits:
            wait.cancel()

    async def refresh(self) -> None:
        """Ask every endpoint for its models. Callers share one round, which outlives any of them."""
        if refreshing := self._start_refresh(older_than=_FRESH_SECONDS):
            await asyncio.shield(refreshing)

    def cards(self) -> list[Json]:
        cards: dict[str, Json] = {}
        for card in (card for endpoint in self.connected for card in endpoint.cards):
            cards.setdefault(card["id"], card)
        return [*cards.values()]

    async def lists(self, model: str) -> bool:
        """Whether any endpoint does. An old list is fetched again first, unless one that is down would hold that up."""
        refreshing = not self._by_name.get(model) and self._start_refresh(older_than=_LISTING_SECONDS)
        if refreshing and not any(endpoint.fault for endpoint in self.all):
            await asyncio.shield(refreshing)
        return bool(self._by_name.get(model))

    async def serving(self, model: str | None) -> Sequence[Endpoint]:
        """Those that list this name, in order. A lone endpoint gets every name, and no name means the first's model."""
        first = self.all[0]
        if len(self.all) > 1:
            self._start_refresh(older_than=_LISTING_SECONDS, spread=_SPREAD_SECONDS)
            model = model or next((card["id"] for card in first.cards), None)
        if len(self.all) == 1 or not model:
            if first not in self.connected:
                raise UpstreamError("the gateway is waiting for its upstream", 503, "1", kind=Fault.UNREACHABLE)
            return [first]
        if not self._by_name.get(model):
            await self.refresh()
        if endpoints := self._by_name.get(model):
            return endpoints
        if any(endpoint.fault for endpoint in self.all):
            why = "no upstream that is answering serves it, and /ready shows one that is not"
            raise UpstreamError(f"the model {model[:200]!r} cannot be reached: {why}", 503, "1", kind=Fault.UNREACHABLE)
        raise UnknownModelError(model)

    async def _connect(self, endpoint: Endpoint) -> None:
        """Connects, and retries until the upstream answers. With others to serve, no fault of this one is fatal."""
        while True:
            try:
                endpoint.cards = await (await endpoint.connect()).cards()
                await self._warm_up(endpoint)
                break
            except Exception as error:
                may_pass = isinstance(error, UpstreamError) and error.kind not in _LASTING
                if len(self.all) == 1 and not may_pass:
                    raise
                self._note(endpoint, _cause(error))
            finally:
                self._tried[endpoint].set()
            await asyncio.sleep(_RETRY_SECONDS if may_pass else _SLOW_RETRY_SECONDS)
        endpoint.fault = self._logged[endpoint] = None
        self.connected = [each for each in self.all if each is endpoint or each in self.connected]
        self._index()
        log.info("serving %s from %s", endpoint.upstream.name, endpoint.name)

    async def _warm_up(self, endpoint: Endpoint) -> None:
        try:
            await endpoint.upstream.warm_up()
        except ThinkcapError as error:
            if len(self.all) == 1:
                raise
            log.warning("%s cannot take chats yet: %s", endpoint.name, error.with_flags())  # It may be for embeddings.

    def _start_refresh(self, older_than: float, spread: float = 0) -> "asyncio.Task[None] | None":
        if self._refreshing is None and time.monotonic() - self._refreshed_at > older_than:
            self._refreshing = asyncio.create_task(self._refresh_all(spread))
        return self._refreshing

    async def _refresh_all(self, spread: float) -> None:
        delays = (spread * turn / len(self.all) for turn in range(1, len(self.all) + 1))
        try:
            await asyncio.gather(*map(self._refresh, self.connected, delays))
            self._index()
        finally:
            self._refreshing, self._refreshed_at = None, time.monotonic()

    async def _refresh(self, endpoint: Endpoint, delay: float) -> None:
        await asyncio.sleep(delay)
        try:
            endpoint.cards = await asyncio.wait_for(endpoint.upstream.cards(), PROBE_SECONDS)
            self._note(endpoint, await _why_it_cannot_generate(endpoint))
        except asyncio.TimeoutError:
            self._note(endpoint, f"it did not list its models within {PROBE_SECONDS} seconds")
        except Exception as error:
            self._note(endpoint, _cause(error))

    def _note(self, endpoint: Endpoint, fault: str | None) -> None:
        if fault and fault != self._logged.get(endpoint):
            log.warning("waiting for the upstream %s: %s", endpoint.name, fault)
        elif endpoint.fault and not fault:
            log.info("the upstream %s is answering again", endpoint.name)
        endpoint.fault = self._logged[endpoint] = fault

    def _index(self) -> None:
        by_name = defaultdict(list)
        for endpoint in self.connected:
            for name in {name for card in endpoint.cards for name in names_on(card)}:
                by_name[name].append(endpoint)
        self._by_name = ByName(dict(by_name))


async def _why_it_cannot_generate(endpoint: Endpoint) -> str | None:
    """After a stall or a failure, it is asked for one token. Silence changes nothing, since it may only be full."""
    if endpoint.may_not_generate and endpoint.http and endpoint.cards and not endpoint.upstream.loads_on_demand:
        try:
            await asyncio.wait_for(generate_a_token(endpoint.http, endpoint.cards[0]["id"]), PROBE_SECONDS)
        except asyncio.TimeoutError:
            return endpoint.fault
        except UpstreamError as error:
            if error.kind not in (*_LASTING, Fault.BUSY):
                return "it lists its models, but fails to generate"
    endpoint.may_not_generate = False
    return None


def _cause(error: Exception) -> str:
    """A library's own message may quote a header."""
    return error.with_flags() if isinstance(error, ThinkcapError) else type(error).__name__
