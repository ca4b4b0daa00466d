"""An engine in this process. It is masked step by step, so it keeps every promise in one call."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from threading import Event
from typing import Any

import numpy

from thinkcap.chat.generation import Call, Chunk, GenerateRequest, Prompt, TokenPrompt
from thinkcap.chat.logprobs import best_first
from thinkcap.chat.request import Request
from thinkcap.core import LEAVE_ALONE, Candidate, Directive, Token, fit_context
from thinkcap.formats.detect import detect
from thinkcap.formats.known import BLOCKS
from thinkcap.formats.load import read_model
from thinkcap.formats.long_text import encode_in_slices
from thinkcap.formats.probing import Block
from thinkcap.formats.prompt_limit import prompt_limit
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Capabilities, Job, Receive, Upstream
from thinkcap.upstreams.embedded.runner import Runner, load_runner
from thinkcap.upstreams.embedded.sampler import Sampler
from thinkcap.upstreams.local_prompt import render


class Embedded(Upstream):
    """The weights are loaded at the first need, so that a request can be refused before they are fetched."""

    name = "the embedded engine"
    _capabilities = Capabilities(steers_itself=True, chat=False, slots=1, schemas=find_spec("llguidance") is not None)

    def __init__(self, name: str, markers: Block | None) -> None:
        files = read_model(name)
        detected = detect(files, markers)
        # Nothing is counted before a start marker, so any will do for a model that writes none.
        steerable = detected if detected.markers else detect(files, BLOCKS[0])
        self._model = replace(Model.compiled(name, steerable, files.context_tokens), reasons=bool(detected.markers))
        self._engine = ThreadPoolExecutor(max_workers=1)  # Requests take turns.

    @cached_property
    def _runner(self) -> Runner:
        return load_runner(self._model.name)

    async def warm_up(self) -> None:
        if "_runner" not in vars(self):
            await asyncio.get_running_loop().run_in_executor(self._engine, lambda: self._runner)

    async def model(self, name: str | None) -> Model:
        return self._model

    def capabilities(self, model: Model) -> Capabilities:
        return self._capabilities

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        with prompt_limit(model.context_tokens):
            return await self.encode(model, await asyncio.to_thread(render, model, request))

    async def encode(self, model: Model, text: str) -> Prompt:
        with prompt_limit(model.context_tokens):
            if "_runner" not in vars(self):
                fewest = await asyncio.to_thread(model.format.files.vocabulary.fewest_tokens, text)
                fit_context(None, fewest, model.context_tokens)
            await self.warm_up()
            ids = await asyncio.to_thread(encode_in_slices, self._runner.encode, text)
        return TokenPrompt(ids)

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        assert isinstance(call, GenerateRequest), "it has no chat route"
        # The engine never waits for a slow reader, since others wait for the engine. `max_tokens` bounds the queue.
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

    def _run(self, job: Job, call: GenerateRequest, cancelled: Event, send: Callable[[Chunk], object]) -> None:
        sampler, steering = Sampler(job, call), call.steering
        max_tokens = steering.max_tokens if steering else call.max_tokens
        steps: list[Any] = []  # The latest step's scores.
        sent = 0

        def directive() -> Directive:
            return steering.machine.directive(steering.state) if steering else LEAVE_ALONE

        def accept(token: int, hint: int) -> bool:
            nonlocal steering, sent
            if cancelled.is_set():
                return False
            if steering:
                steering = steering._replace(state=steering.machine.advance(steering.state, token, hint))
            sampler.accept(token)
            sent += 1
            scored = self._scored(token, steps.pop(), call.logprobs) if steps else Token(token)
            send(Chunk([scored], hint=hint, cached_tokens=self._runner.cached_tokens))
            return token not in job.model.format.eos_token_ids

        sampling = replace(
            sampler.sampling, observe=None if call.logprobs is None else steps.append, resume=bool(call.generated)
        )
        self._runner.generate([*call.prompt.last_ids, *call.generated], max_tokens, sampling, directive, accept)
        if not cancelled.is_set():
            send(Chunk([], "length" if sent == max_tokens else "stop"))

    def _scored(self, token: int, scores: Any, candidates: int | None) -> Token:
        """The end marker is always listed, so that a confidence margin is judged as on all the scores."""
        shifted = scores.astype(numpy.float64) - scores.max()
        logprobs = shifted - numpy.log(numpy.exp(shifted).sum())
        if not candidates:
            return Token(token, float(logprobs[token]))
        found = self._model.format
        listed = {*numpy.argpartition(logprobs, -candidates)[-candidates:].tolist(), found.table.end_first_id}
        top = (Candidate(each, found.files.vocabulary.piece(each), float(logprobs[each])) for each in listed)
        return Token(token, float(logprobs[token]), top_logprobs=best_first(top))
