"""The queue for one server's slots.

A cut takes a second call, which a full server would put at the back of its queue. So requests wait here instead, and
no more go to the server than it can run. Each then finds its slot free for every call that it makes.
"""

import asyncio
import time
from bisect import insort
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from enum import Enum
from math import inf
from typing import NamedTuple, Protocol

from msgspec import Struct

from thinkcap.client.capacity import Capacity
from thinkcap.upstreams.http import Http

_SHARE_SECONDS = 0.05  # How often the time that waiting requests have left is shared out again.


class Ticket(Struct, frozen=True):
    """One choice's request for a slot. Times are by the monotonic clock, which all workers share."""

    arrived: float
    model: str | None = None
    runs_apart: bool = False  # The model has slots of its own.
    declared_slots: int | None = None
    ranks: int = 1
    closes_by: float | None = None  # When its thought must end, for its answer to be on time.
    order: int = 0  # The lowest goes first, as it would at a server that schedules by priority.


class Step(bytes, Enum):
    """What a lease's holder reports."""

    CALL_SENT, CALL_ENDED, THOUGHT_ENDED, RELEASED = b"s", b"e", b"t", b"r"


class Lease:
    """A slot, held over all of a choice's calls."""

    def __init__(self, report: Callable[[Step], None], rank: int | None = None, think_seconds: float = inf) -> None:
        self.rank, self.granted_at = rank, time.monotonic()
        self.think_seconds = think_seconds
        """How long its thought may last, if those in the queue are to be on time too."""
        self.on_share: Callable[[], None] | None = None  # Called when that changes.
        self._report: Callable[[Step], None] | None = report

    def report(self, step: Step) -> None:
        if self._report:
            self._report(step)

    def release(self) -> None:
        self.report(Step.RELEASED)
        self._report = None


class Usage(NamedTuple):
    slots: int | None  # None until it is known.
    held: int
    waiting: int


@dataclass(eq=False)
class _Place:
    ticket: Ticket
    granted: "asyncio.Future[Lease]"
    called_at: float = inf  # While a call is open.
    thought_ended_at: float | None = None


class Slots:
    """`told` is the operator's count. With no `http`, there is only that, or what the upstream declares."""

    def __init__(self, told: int | None, http: Http | None) -> None:
        self._capacity = Capacity(told, http)
        self._waiting: list[_Place] = []  # By arrival, so a request that comes back after a fault keeps its place.
        self._held: dict[_Place, Lease] = {}
        self._think_seconds = inf
        self._answer_seconds = 0.0  # A running mean of how long a slot is held after the thought.
        self._tasks: dict[object, asyncio.Task[None]] = {}

    @property
    def usage(self) -> Usage:
        return Usage(self._capacity.slots, len(self._held), len(self._waiting))

    async def acquire(self, ticket: Ticket) -> Lease:
        place = _Place(ticket, asyncio.get_running_loop().create_future())
        self._capacity.note(ticket.model, ticket.declared_slots)
        insort(self._waiting, place, key=lambda each: (each.ticket.order, each.ticket.arrived))
        self._admit()
        if self._is_shared:
            self._start(self._watch_server)
        if self._waiting and ticket.closes_by is not None:
            self._start(self._share_time)
        try:
            return await place.granted
        except asyncio.CancelledError:
            if place in self._held:
                self._held[place].release()
            elif place in self._waiting:
                self._waiting.remove(place)
            raise

    async def aclose(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        await asyncio.gather(*self._tasks.values(), return_exceptions=True)

    @property
    def _is_shared(self) -> bool:
        return len(self._held) + len(self._waiting) > 1

    def _admit(self) -> None:
        while self._waiting and len(self._held) < self._capacity.limit:
            if not (place := self._waiting.pop(0)).granted.cancelled():
                place.granted.set_result(self._grant(place))

    def _grant(self, place: _Place) -> Lease:
        def report(step: Step) -> None:
            now = time.monotonic()
            if step is Step.THOUGHT_ENDED:
                place.thought_ended_at = now
            elif step is Step.RELEASED:
                self._release(place, now)
            else:
                place.called_at = now if step is Step.CALL_SENT else inf

        rank = None
        if place.ticket.ranks > 1:
            busy = Counter(lease.rank for lease in self._held.values())
            rank = min(range(place.ticket.ranks), key=busy.__getitem__)
        lease = self._held[place] = Lease(report, rank, self._think_seconds)
        return lease

    def _release(self, place: _Place, now: float) -> None:
        del self._held[place]
        if place.thought_ended_at is not None:
            seconds = now - place.thought_ended_at
            self._answer_seconds += (seconds - self._answer_seconds) / 4 if self._answer_seconds else seconds
        self._admit()

    def _start(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        if work not in self._tasks or self._tasks[work].done():
            self._tasks[work] = asyncio.create_task(work())

    async def _watch_server(self) -> None:
        while self._is_shared:
            await self._capacity.measure(lambda: self.usage[1:], self._calls_before)
            self._admit()
        self._capacity.forget_others()

    def _calls_before(self, moment: float) -> int:
        return sum(place.called_at < moment for place in self._held)

    async def _share_time(self) -> None:
        while True:
            self._think_seconds = self._equal_share()
            for lease in self._held.values():
                lease.think_seconds = self._think_seconds
                if lease.on_share:
                    lease.on_share()
            if self._think_seconds == inf:
                return
            await asyncio.sleep(_SHARE_SECONDS)

    def _equal_share(self) -> float:
        """The thought that each round of the queue could have, if the running thoughts ended now.

        A thought that has lasted this long ends, so the time is shared equally between it and those behind it.
        """
        now, share = time.monotonic(), inf
        for position, place in enumerate(self._waiting):
            if (closes_by := place.ticket.closes_by or 0) > now:  # One that is late already gains nothing.
                rounds = position // self._capacity.limit + 1
                share = min(share, (closes_by - now) / rounds - self._answer_seconds)
        return share


class Queues(Protocol):
    """Those of one endpoint."""

    async def acquire(self, ticket: Ticket) -> Lease: ...

    async def usage(self) -> Usage: ...

    async def aclose(self) -> None: ...


class LocalQueues:
    def __init__(self, told: int | None, http: Callable[[], Http | None]) -> None:
        self._told, self._http = told, http
        self._by_model: dict[str | None, Slots] = {}

    async def acquire(self, ticket: Ticket) -> Lease:
        if (model := ticket.model if ticket.runs_apart else None) not in self._by_model:
            self._by_model[model] = Slots(self._told, self._http())
        return await self._by_model[model].acquire(ticket)

    async def usage(self) -> Usage:
        all_ = [slots.usage for slots in self._by_model.values()]
        known = sum(each.slots or 0 for each in all_) or self._told
        return Usage(known, sum(each.held for each in all_), sum(each.waiting for each in all_))

    async def aclose(self) -> None:
        while self._by_model:
            await self._by_model.popitem()[1].aclose()
