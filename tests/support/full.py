"""A stand-in with few slots and one queue, first come, first served."""

import asyncio
from contextlib import asynccontextmanager, contextmanager, suppress

from aiohttp import web

from .cases import ENDLESS
from .gateway import in_thread, listen, site
from .standin import StandIn, is_probe
from .toy import toy_tokenizer


class Full(StandIn):
    """`order` has the session id of each call as it gets its slot, and `queued` of each that had to wait for one."""

    def __init__(self, kind, slots, declares=None, has_metrics=True, ranks=1, tokenizer=None, shows_slots=False):
        super().__init__(kind, tokenizer or toy_tokenizer("pre_opened"))
        self.say(ENDLESS)
        self.slots, self.declares, self.has_metrics, self.ranks = slots, declares, has_metrics, ranks
        self.order, self.queued, self.running, self.waiting = [], [], 0, 0
        self.shows_slots = shows_slots
        self._free = asyncio.Semaphore(slots)

    def _routes(self):
        metrics = {"/metrics": self._metrics} if self.has_metrics else {}
        slots = {"/slots": self._slots} if self.shows_slots else {}
        return {"/v1/completions": self._completions} | super()._routes() | metrics | slots

    async def _slots(self, request, body):
        return web.json_response([{"is_processing": number < self.running} for number in range(self.slots)])

    async def _completions(self, request, body):
        """A probe for room gets its tokens apart, and keeps its slot until it is cancelled."""
        if not (is_probe(request) and isinstance(body["prompt"], str)):
            return await super()._completions(request, body)
        async with self._slot(None):
            await (response := web.StreamResponse()).prepare(request)
            with suppress(ConnectionError):
                while True:
                    await response.write(b'data: {"choices": []}\n\n')
                    await asyncio.sleep(0.05)
            return response

    async def _metrics(self, request, body):
        counts = [(self.running, self.waiting), *[(0, 0)] * (self.ranks - 1)]
        lines = (
            f'vllm:num_requests_{name}{{engine="{rank}",model_name="toy"}} {count:.1f}\n'
            for rank, pair in enumerate(counts)
            for name, count in zip(("running", "waiting"), pair, strict=True)
        )
        return web.Response(text="".join(lines) + "vllm:num_requests_waiting_by_reason 9.0\n")

    async def _props(self, request, body):
        return await super()._props(request, body) | ({"total_slots": self.declares} if self.declares else {})

    async def _stream(self, request, body, events, framing="data: {}\n\n"):
        async with self._slot(None if is_probe(request) else request.headers.get("X-Session-Id")):
            return await super()._stream(request, body, events, framing)

    @asynccontextmanager
    async def _slot(self, name):
        self.queued += [name] * (self._free.locked() and bool(name))
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self.order += [name] * bool(name)
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._free.release()


@contextmanager
def full_server(*arguments, **keywords):
    server = Full(*arguments, **keywords)
    listener, server.url = listen()
    with in_thread(site(server.application(), listener)):
        yield server
