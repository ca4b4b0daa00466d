"""The gateway's upstreams: whether each is answering, and which one serves a model."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from math import inf

from thinkcap.chat.request import Json
from thinkcap.client.async_client import AsyncClient
from thinkcap.client.driver import Driver
from thinkcap.core import ThinkcapError, UpstreamError
from thinkcap.gateway.errors import HttpError, with_flags
from thinkcap.gateway.ops.logs import describe, log
from thinkcap.gateway.policy.config import Source
from thinkcap.models.names import ByName
from thinkcap.upstreams.http import Http, base_url
from thinkcap.upstreams.servers.server import Server

PROBE_SECONDS = 2  # The longest that a request waits for a question put to every upstream.
_RETRY_SECONDS = 0.5
_SLOW_RETRY_SECONDS = 10  # After a fault that needs the operator.
_LISTING_SECONDS = 5  # A list of models that is older is fetched again, behind the request that noticed.
_SPREAD_SECONDS = 0.25  # That round is spread out, so that no request finds the gateway busy with all of it.
_FRESH_SECONDS = 0.5  # However many requests want a fresh list, one that is this young will do.


class Target:
    """One upstream. `driver` is None until it has been reached once."""

    def __init__(self, source: Source) -> None:
        is_url = "://" in source.location
        self.name = str(base_url(source.location).with_user(None)).rstrip("/") if is_url else source.location
        self.client = AsyncClient(source.location, **source.keywords)
        self.driver: Driver | None = None
        self.cards: list[Json] = []  # As it last listed them, so that a dead upstream's models still lead to it.
        self.fault: str | None = "it has not answered yet"
        self.tried = asyncio.Event()

    @property
    def http(self) -> Http | None:
        return self.driver.upstream.http if self.driver and isinstance(self.driver.upstream, Server) else None

    def status(self) -> Json:
        models = [card["id"] for card in self.cards]
        return {"ready": self.fault is None, "upstream": self.name, "models": models, "error": self.fault}

    async def connect(self, alone: bool) -> None:
        """Until it works. With other upstreams to serve, no fault of this one is fatal."""
        while True:
            try:
                driver = await self.client.connect()
                self.cards = await driver.upstream.cards()
                await self._warm_up(driver, alone)
                self.driver, self.fault = driver, None
                return
            except Exception as error:
                if alone and not _may_pass(error):
                    raise
                self._note(_cause(error))
                pause = _RETRY_SECONDS if _may_pass(error) else _SLOW_RETRY_SECONDS
            finally:
                self.tried.set()
            await asyncio.sleep(pause)

    async def refresh(self) -> None:
        if self.driver is None:
            return
        try:
            self.cards = await asyncio.wait_for(self.driver.upstream.cards(), PROBE_SECONDS)
            self._note(None)
        except asyncio.TimeoutError:
            self._note(f"it did not list its models within {PROBE_SECONDS} seconds")
        except Exception as error:
            self._note(_cause(error))

    async def _warm_up(self, driver: Driver, alone: bool) -> None:
        try:
            await driver.upstream.warm_up()
        except ThinkcapError as error:
            if alone:
                raise
            # It may be there for embeddings alone.
            log.warning("%s cannot take chats yet: %s", self.name, with_flags(error))

    def _note(self, fault: str | None) -> None:
        if fault and fault != self.fault:
            log.warning("waiting for the upstream %s: %s", self.name, fault)
        elif self.fault and not fault:
            log.info("the upstream %s is answering again", self.name)
        self.fault = fault


def _cause(error: Exception) -> str:
    return with_flags(error) if isinstance(error, ThinkcapError) else describe(error)


def _may_pass(error: Exception) -> bool:
    """Whether waiting may mend it."""
    return isinstance(error, UpstreamError) and error.status >= 429 and not error.settings


class Targets:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.all = [*map(Target, sources)]
        self.connected: list[Target] = []  # In the operator's order.
        self._owners = ByName[Target]({})
        self._connecting: list[asyncio.Task[None]] = []
        self._refreshing: asyncio.Task[None] | None = None
        self._refreshed_at = -inf

    @asynccontextmanager
    async def connecting(self) -> AsyncIterator[None]:
        """Each upstream is sought in the background, at its own pace."""
        async with AsyncExitStack() as clients:
            for target in self.all:
                await clients.enter_async_context(target.client)
            self._connecting = [asyncio.create_task(self._connect(target)) for target in self.all]
            try:
                yield
            finally:
                tasks = [*self._connecting, *filter(None, [self._refreshing])]
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def until_one_is_connected(self) -> None:
        done, _ = await asyncio.wait(self._connecting, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()

    async def until_all_were_tried(self, seconds: float) -> None:
        waits = [asyncio.create_task(target.tried.wait()) for target in self.all]
        await asyncio.wait(waits, timeout=seconds)
        for wait in waits:
            wait.cancel()

    async def refresh(self) -> None:
        """Ask every upstream for its models. Callers share one round, which outlives any of them."""
        if refreshing := self._start_refresh(older_than=_FRESH_SECONDS):
            await asyncio.shield(refreshing)

    def cards(self) -> list[Json]:
        return [card for each in self.connected for card in each.cards if self._owners.get(card["id"]) is each]

    def model_names(self) -> list[str]:
        return [name for target in self.connected for card in target.cards for name in _names(card)]

    async def serving(self, model: str | None) -> Target:
        """A lone upstream gets every name, and the first gets requests that name no model."""
        if len(self.all) == 1 or not model:
            return self.all[0]
        self._start_refresh(older_than=_LISTING_SECONDS, spread=_SPREAD_SECONDS)
        if not self._owners.get(model):
            await self.refresh()
        if owner := self._owners.get(model):
            return owner
        if any(target.fault for target in self.all):
            why = "no upstream that is answering serves it, and /ready shows one that is not"
            raise HttpError(f"the model {model[:200]!r} cannot be reached: {why}", 503, retry_after="1")
        error = HttpError(f"no upstream serves the model {model[:200]!r}; /v1/models lists those that they do", 404)
        error.param, error.code = "model", "model_not_found"
        raise error

    async def _connect(self, target: Target) -> None:
        await target.connect(alone=len(self.all) == 1)
        for card in target.cards:
            if (other := self._owners.get(card["id"])) and card["id"] in (each["id"] for each in other.cards):
                first = min(other, target, key=self.all.index).name
                log.warning("%s is on %s and on %s; it all goes to %s", card["id"], other.name, target.name, first)
        self.connected = [each for each in self.all if each.driver]
        self._index()
        assert target.driver
        log.info("serving %s from %s", target.driver.upstream.name, target.name)

    def _start_refresh(self, older_than: float, spread: float = 0) -> "asyncio.Task[None] | None":
        if self._refreshing is None and time.monotonic() - self._refreshed_at > older_than:
            self._refreshing = asyncio.create_task(self._refresh_all(spread))
        return self._refreshing

    async def _refresh_all(self, spread: float) -> None:
        async def refresh(target: Target, turn: int) -> None:
            await asyncio.sleep(spread * turn / len(self.all))
            await target.refresh()

        try:
            await asyncio.gather(*(refresh(target, turn) for turn, target in enumerate(self.connected, 1)))
            self._index()
        finally:
            self._refreshing, self._refreshed_at = None, time.monotonic()

    def _index(self) -> None:
        owners: dict[str, Target] = {}
        for target in self.connected:
            for name in (name for card in target.cards for name in _names(card)):
                owners.setdefault(name, target)
        self._owners = ByName(owners)


def _names(card: Json) -> list[str]:
    aliases = card.get("aliases")
    return [card["id"], *(map(str, aliases) if isinstance(aliases, list) else ())]
