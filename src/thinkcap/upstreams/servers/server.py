"""A server at one URL, with one model or many. Each is loaded at its first use, and again if it has been swapped."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeVar

from cachetools import LRUCache, TTLCache

from thinkcap.chat.generation import Call, NativeBudget, Prompt
from thinkcap.chat.request import Json, Request
from thinkcap.core import ContextError, Fault, Policy, ThinkcapError, UpstreamError, refusal
from thinkcap.formats.prompt_limit import prompt_limit
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Capabilities, Cutting, Hints, Job, Receive, Upstream, log
from thinkcap.upstreams.faults import SwappedError
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.backend import Backend
from thinkcap.upstreams.servers.completions import Completions
from thinkcap.upstreams.servers.gateway import Gateway
from thinkcap.upstreams.servers.listing import Entry, Listing, is_same_model
from thinkcap.upstreams.servers.lm_studio import LmStudio
from thinkcap.upstreams.servers.probe import UNLISTED, Kind, load_backend, recognise

MOST_LOADED = 32
_LONGEST_NAME = 256
TRUSTED_SECONDS = 2  # After so long, a request first makes sure that its model is still the one served.

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Served(Model):
    """A request holds on to its backend, which the cache may drop while the request runs."""

    backend: Backend = field(kw_only=True)


@dataclass(eq=False)
class _Loaded:
    task: "asyncio.Task[Backend]"
    backend: Backend | None = None  # Once the task is done.
    checked_at: float = 0


async def connect(http: Http, hints: Hints, own_model: str | None) -> "Server":
    """`own_model` is the name that this process's user gave, as opposed to one that came in a request."""
    return Server(http, hints, own_model, *await recognise(http))


class Server(Upstream):
    def __init__(self, http: Http, hints: Hints, own_model: str | None, kind: Kind, listing: Listing) -> None:
        self.http, self.name, self.loads_on_demand = http, kind.name, kind.loads_on_demand
        self._hints, self._own_model, self._kind, self._listing = hints, own_model, kind, listing
        self._loaded: LRUCache[str, _Loaded] = LRUCache(MOST_LOADED)
        self._unlisted: TTLCache[str, None] = TTLCache(MOST_LOADED, TRUSTED_SECONDS)
        self._tasks: dict[object, asyncio.Task[None]] = {}

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    async def cards(self) -> list[Json]:
        self._listing = Listing(await self.http.json("/v1/models"))
        return self._listing.cards

    async def warm_up(self) -> None:
        if len(self._listing.bases) == 1 and not self.loads_on_demand:
            await self.model(None)

    async def model(self, name: str | None) -> Model:
        if name and not self._listing.find(name) and name not in self._unlisted:
            await self.cards()  # It may be new.
            if len(self._listing.bases) == 1 and len(name) < _LONGEST_NAME:  # Such as "default", sent every time.
                self._unlisted[name] = None
        entry, spelled = self._find(name)
        loaded = self._loaded.get(entry.card["id"])
        if loaded and loaded.backend:
            # A check fetches the whole list, so a host with thousands of models is checked seldom.
            age = (time.monotonic() - loaded.checked_at) / max(len(self._listing.cards) // MOST_LOADED, 1)
            if age > TRUSTED_SECONDS:
                await self._check(loaded)
                entry, spelled = self._find(name)
            elif age > TRUSTED_SECONDS / 2 and not self.loads_on_demand:  # There it could load one for another.
                self._in_background(self._check_soon, loaded)
            if time.monotonic() > loaded.backend.expires_at:
                self._in_background(self._renew, loaded)
        backend = await self._backend(entry.card)
        sent = spelled or (name if name and backend.forwards_unlisted_names else entry.id)
        fields: Json = vars(backend.model) | {"name": sent, "id": entry.id, "aliases": entry.aliases}
        fields |= {"context_tokens": backend.learned.context_tokens, "output_tokens": backend.learned.output_tokens}
        return _Served(**fields, backend=backend)

    def capabilities(self, model: Model) -> Capabilities:
        return _backend_of(model).learned

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        with prompt_limit(model.context_tokens):
            return await self._watched(model, _backend_of(model).chat_prompt(model, request))

    async def encode(self, model: Model, text: str) -> Prompt:
        return await self.raw_prompt(model, text)

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        with prompt_limit(model.context_tokens):
            return await self._watched(model, _backend_of(model).raw_prompt(model, prompt))

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        return await self._watched(job.model, _backend_of(job.model).generate(job, call, receive))

    async def takes_biases(self, model: Model) -> bool:
        return await self._watched(model, _backend_of(model).takes_biases())

    async def wait_after_cancel(self, model: Model, seconds_per_token: float) -> None:
        await _backend_of(model).wait_after_cancel(seconds_per_token)

    async def native_budget(self, model: Model, policy: Policy, budget: int | None) -> NativeBudget:
        backend = _backend_of(model)
        parses_reasoning = await self._watched(model, backend.parses_reasoning())
        native = await self._watched(model, backend.native_budget(policy, budget))
        return replace(native, parses_reasoning=parses_reasoning)

    async def cutting(self, model: Model) -> Cutting:
        return await self._watched(model, _backend_of(model).cutting())

    def _find(self, name: str | None) -> tuple[Entry, str | None]:
        """With the name as the server spells it, if it lists it."""
        bases = self._listing.bases
        if name and (found := self._listing.find(name)):
            return found
        if len(bases) == 1 and not (name and self.loads_on_demand):
            return bases[0], None
        if self.name == Gateway.name and name:  # It reads an effort in a name, and knows what a key may use.
            return Entry(name, (), {"id": name, UNLISTED: False}), name
        if not name:
            raise refusal("model", f"is needed, since {self.name} lists {len(bases)} models")
        if (
            self._kind.name in (Completions.name, LmStudio.name) and len(name) < _LONGEST_NAME
        ):  # It may serve more than it lists.
            # A tokenizer is not looked for under a name that a client chose, as a folder or on the Hub.
            is_known = not bases and (name == self._own_model or self._hints.tokenizer)
            return Entry(name, (), {"id": name, UNLISTED: not is_known}), name
        why = f"the upstream has no model {name[:200]!r}; /v1/models lists those that it has"
        raise UpstreamError(why, 404, kind=Fault.MISSING)

    async def _backend(self, card: Json) -> Backend:
        """Requests share one load, which outlives any of them. One that fails is not remembered."""
        key = card["id"]
        if (loaded := self._loaded.get(key)) is None:
            task = asyncio.create_task(load_backend(self._kind, self.http, self._hints, card))
            loaded = self._loaded[key] = _Loaded(task)

            def settle(_: object) -> None:
                if not task.cancelled() and not task.exception():
                    loaded.backend, loaded.checked_at = task.result(), time.monotonic()
                elif self._loaded.get(key) is loaded:
                    del self._loaded[key]

            task.add_done_callback(settle)
        return loaded.backend or await asyncio.shield(loaded.task)

    async def _check(self, loaded: _Loaded) -> None:
        assert loaded.backend
        loaded.checked_at = time.monotonic()
        await self._is_current(loaded.backend)

    async def _check_soon(self, loaded: _Loaded) -> None:
        """So that in steady traffic no request waits for it."""
        await asyncio.sleep(TRUSTED_SECONDS / 4)
        await self._check(loaded)

    async def _renew(self, loaded: _Loaded) -> None:
        """If the server cannot answer, what was learned holds until a later request tries again."""
        assert loaded.backend
        try:
            loaded.backend = await loaded.backend.renewed()
        except ThinkcapError:
            await asyncio.sleep(TRUSTED_SECONDS)

    def _in_background(self, work: Callable[[_Loaded], Coroutine[None, None, None]], loaded: _Loaded) -> None:
        """Unless the same work is under way."""
        if (key := (work, loaded)) not in self._tasks:
            self._tasks[key] = asyncio.create_task(work(loaded))
            self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))

    async def _is_current(self, backend: Backend) -> bool:
        """Drops the backend if not. A server that cannot say is left for the request itself to meet."""
        with suppress(UpstreamError):
            await self.cards()
            found = self._listing.find(backend.listed_as["id"])
            is_listed = is_same_model(found[0].card, backend.listed_as) if found else UNLISTED in backend.listed_as
            if not (is_listed and await backend.is_current()):
                self._drop(backend)
                return False
        return True

    def _drop(self, backend: Backend) -> None:
        key = backend.listed_as["id"]
        if (loaded := self._loaded.get(key)) and loaded.backend is backend:
            log.info("%s at %s is no longer the model that it was", key, self.http.url)
            del self._loaded[key]

    async def _watched(self, model: Model, work: Awaitable[Result]) -> Result:
        """A refusal may be the first sign of a swap, since another model has another name and other ids."""
        backend = _backend_of(model)
        try:
            return await work
        except SwappedError:
            self._drop(backend)
            await self.cards()
            raise
        except UpstreamError as error:
            if error.kind in (Fault.REFUSED, Fault.MISSING, Fault.OVERFLOW) and not await self._is_current(backend):
                raise SwappedError from error
            if error.kind is Fault.OVERFLOW:  # Agents compact their history when they read these first words.
                raise ContextError(f"prompt is too long: {error}") from None
            raise


def _backend_of(model: Model) -> Backend:
    assert isinstance(model, _Served), "the model came from another upstream"
    return model.backend
