"""An engine in this process. It is masked step by step, so it keeps every promise in one call."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Event
from typing import Any

from thinkcap.core import LEAVE_ALONE, Directive
from thinkcap.engines._shared.runner import Runner
from thinkcap.engines.runners import load_runner
from thinkcap.formats.detect import detect
from thinkcap.formats.known import BLOCKS
from thinkcap.formats.load import read_model
from thinkcap.formats.probing import Block
from thinkcap.gateway.model import Model
from thinkcap.gateway.request import Request
from thinkcap.gateway.session import Call, Chunk, Prompt
from thinkcap.gateway.upstreams.base import Job, Upstream
from thinkcap.gateway.upstreams.embedded_options import Shaper
from thinkcap.gateway.upstreams.local_prompt import render


class Embedded(Upstream):
    name, has_chat = "the embedded engine", False

    def __init__(self, model: Model, runner: Runner) -> None:
        self._model = model
        self._runner = runner
        self._engine = ThreadPoolExecutor(max_workers=1)  # Requests take turns.

    @classmethod
    def load(cls, name: str, markers: Block | None) -> "Embedded":
        files = read_model(name)
        detected = detect(files, markers)
        # Nothing is counted before a start marker, so any will do for a model that writes none.
        steerable = detected if detected.markers else detect(files, BLOCKS[0])
        model = Model.compiled(name, steerable, files.context_tokens)
        return cls(replace(model, reasons=detected.markers is not None), load_runner(name))

    async def model(self, name: str | None) -> Model:
        return self._model

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        return await self.encode(model, await asyncio.to_thread(render, model, request))

    async def encode(self, model: Model, text: str) -> Prompt:
        ids = await asyncio.to_thread(self._runner.encode, text)
        return Prompt(ids, len(ids))

    async def generate(self, job: Job, call: Call, receive: Callable[[Chunk], Awaitable[bool]]) -> bool:
        # The engine never waits for a slow reader, since others wait for the engine. A call's room bounds the queue.
        chunks: asyncio.Queue[Chunk | None] = asyncio.Queue()
        loop, cancelled = asyncio.get_running_loop(), Event()
        work = loop.run_in_executor(
            self._engine,
            self._run,
            job,
            call,
            cancelled,
            lambda chunk: loop.call_soon_threadsafe(chunks.put_nowait, chunk),
        )
        work.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await chunks.get():
                if not await receive(chunk):
                    return False
            await work
            return True
        finally:
            cancelled.set()
            work.cancel()

    def _run(self, job: Job, call: Call, cancelled: Event, send: Callable[[Chunk], object]) -> None:
        assert job.machine
        machine, state, shaper = job.machine, call.state, Shaper(job, call)
        tokens: list[int] = []
        gaps: list[float] = []

        def directive() -> Directive:
            return LEAVE_ALONE if call.constrained else machine.directive(state)

        def observe(scores: Any) -> None:
            gaps[:] = [float(scores.max() - scores[call.watched])]

        def accept(token: int, hint: int) -> bool:
            nonlocal state
            if cancelled.is_set():
                return False
            state = machine.advance(state, token, hint)
            shaper.accept(token)
            tokens.append(token)
            send(Chunk([token], hint=hint, gaps=tuple(gaps)))
            return state.eos_token_id is None

        sampling = shaper.sampling if call.watched is None else replace(shaper.sampling, observe=observe)
        self._runner.generate(call.prompt.ids + call.generated, call.room, sampling, directive, accept)
        if not cancelled.is_set():
            send(Chunk([], "length" if len(tokens) == call.room else "stop"))
