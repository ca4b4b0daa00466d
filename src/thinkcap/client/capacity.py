"""How many of our requests a server can run now. Too many makes some wait twice, and too few leaves it idle."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from thinkcap.upstreams.http import Http
from thinkcap.upstreams.load import Load, probe_room, read_load

POLL_SECONDS = 0.25
_READ_SECONDS = 2
_SHOWN_SECONDS = 10  # A reading can miss a call that has just begun or ended.
_WITHOUT_LOAD_SECONDS = 10  # Until a server that showed no load is asked again.
# Between probes that find no room. A count that was only seen may change at any time, as when the KV cache sets it.
_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_IF_DECLARED = 2.0, 4.0, 30.0


class Capacity:
    """The operator's count stands. Any other is lowered when the server has a queue, and raised when it has room."""

    def __init__(self, told: int | None, http: Http | None) -> None:
        self.slots = told  # None until the server says, or has been seen full.
        self._is_told, self._http = told is not None, http
        self._model: str | None = None
        self._declared: int | None = None
        self._others = 0  # Requests at the server that did not come through here.
        self._last: tuple[Load, int] | None = None  # The previous reading, and the others in it.
        self._shown_at = -inf  # When a reading last held all our calls.
        self._next_read = self._next_probe = 0.0
        self._pause, self._probes = _FIRST_PAUSE, 0

    @property
    def limit(self) -> float:
        """Others' requests take slots from ours, but never leave ours fewer than they have themselves."""
        return inf if self.slots is None else max(self.slots - self._others, self._others)

    def note(self, model: str | None, declared: int | None) -> None:
        self._model = model or self._model
        if declared and declared != self._declared and not self._is_told:
            self.slots = self._declared = declared

    def forget_others(self) -> None:
        self._others, self._last = 0, None

    async def measure(self, ours: Callable[[], tuple[int, int]], calls_before: Callable[[float], int]) -> None:
        """One round. `ours` gives the requests that hold a slot and that wait, and `calls_before` their open calls."""
        await asyncio.sleep(POLL_SECONDS)
        if self._http is None:
            return
        held, _ = ours()
        load = await self._read_load(self._http)
        held_now, waiting = ours()
        # Behind a load balancer, the figures are those of one server among several.
        if load and 4 * (load.running + load.waiting) >= 3 * calls_before(time.monotonic() - POLL_SECONDS):
            self._observe(load, others=max(load.running + load.waiting - max(held, held_now), 0))
            self._shown_at = time.monotonic()
        else:
            self.forget_others()
        # A server that runs all our calls and states its slots has no more. A probe would only evict a cached prompt.
        runs_all = time.monotonic() < self._shown_at + _SHOWN_SECONDS
        is_full = (self._last and self._last[0].waiting) or (runs_all and self.slots == self._declared)
        may_have_room = waiting and not (self._is_told or is_full)
        if may_have_room and self._model and time.monotonic() > self._next_probe:
            began = time.monotonic()
            await self._probe(self._http, self._model, lambda: calls_before(began))

    async def _read_load(self, http: Http) -> Load | None:
        if time.monotonic() < self._next_read:
            return None
        with suppress(asyncio.TimeoutError):
            if load := await asyncio.wait_for(read_load(http), _READ_SECONDS):
                return load
        self._next_read = time.monotonic() + _WITHOUT_LOAD_SECONDS
        return None

    def _observe(self, load: Load, others: int) -> None:
        """Only what two readings in a row show is believed, since a queue also forms while prompts are being read."""
        before, others_before = self._last or (Load(0, 0), 0)
        self._last, self._others = (load, others), min(others, others_before)
        if self._is_told:
            return
        if load.waiting and before.waiting and 0 < load.running <= before.running:
            is_lower, self.slots = before.running < (self.slots or inf), before.running
            if is_lower:
                self._probe_later()
        elif self.slots:
            self.slots = max(self.slots, load.running)

    async def _probe(self, http: Http, model: str, calls: Callable[[], int]) -> None:
        """While probes find room, each is twice the size of the last."""
        assert self.slots
        self._probes = 2 * self._probes or max(2, self.slots // 4)
        if (running := await probe_room(http, model, self._probes, calls) + self._others) > self.slots:
            self.slots = running
        else:
            self._probe_later()

    def _probe_later(self) -> None:
        self._pause = min(self._pause, _LONGEST_PAUSE_IF_DECLARED if self.slots == self._declared else _LONGEST_PAUSE)
        self._next_probe, self._probes, self._pause = time.monotonic() + self._pause, 0, 2 * self._pause
