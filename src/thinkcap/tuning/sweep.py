"""Asks each question once with no budget, and then under each setting by the gateway's own rule."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from itertools import chain, islice, repeat
from math import inf, isfinite

from thinkcap.core import BudgetError, FormatError, Machine, Markers, Policy, Transcript, fit_context
from thinkcap.gateway.config import Config
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.events import Event, add_up
from thinkcap.gateway.model import Model
from thinkcap.gateway.plan import make_plan
from thinkcap.gateway.relay import Relay
from thinkcap.gateway.request import Request, Thinking
from thinkcap.gateway.session import Call, Chunk, Prompt
from thinkcap.gateway.upstreams.base import Job, Upstream
from thinkcap.gateway.upstreams.client import Client
from thinkcap.gateway.upstreams.probe import connect
from thinkcap.gateway.upstreams.server import Hints
from thinkcap.tuning.branching import Branching
from thinkcap.tuning.errors import TuneError
from thinkcap.tuning.questions import Question
from thinkcap.tuning.results import Outcome, Results, Setup, Thought
from thinkcap.tuning.settings import Setting

_STALL_SECONDS = 1800


async def open_model(
    url: str | None, key: str | None, name: str | None, hints: Hints, resources: AsyncExitStack
) -> tuple[Upstream, Model]:
    """The model `name` on the server at `url`, or else in this process."""
    upstream: Upstream
    if url:
        client = Client(url, key, _STALL_SECONDS)
        resources.push_async_callback(client.close)
        upstream = await connect(client, hints)
    else:
        from thinkcap.gateway.upstreams.embedded import Embedded

        upstream = Embedded.load(str(name), hints.markers)
    model = await upstream.model(name)
    if not model.reasons:
        raise FormatError(f"{model.name} shows no reasoning markers; if it does reason, give --start and --end")
    return upstream, model


@dataclass(frozen=True)
class Sweep:
    upstream: Upstream
    model: Model
    setup: Setup
    settings: Sequence[Setting]
    results: Results

    def missing(self, question: Question) -> list[Setting]:
        return [setting for setting in self.settings if (question.key, setting) not in self.results.outcomes]

    def outcomes(self, questions: Sequence[Question], setting: Setting) -> list[Outcome]:
        return [self.results.outcomes[question.key, setting] for question in questions]

    async def run(self, questions: Sequence[Question], parallel: int, advance: Callable[[], object]) -> None:
        """`advance` is called after each new outcome."""
        waiting = iter({question.key: question for question in questions if self.missing(question)}.values())

        async def work() -> None:
            for question in waiting:
                try:
                    await self._ask(question, advance)
                except (BudgetError, HttpError) as error:
                    raise TuneError(f"the question on line {question.line} failed: {error}") from None

        workers = [asyncio.create_task(work()) for _ in range(parallel)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)

    def request(self, question: Question, setting: Setting) -> Request:
        system = [{"role": "system", "content": self.setup.system}] if self.setup.system else []
        sampling = {"temperature": self.setup.temperature, "seed": self.setup.seed}
        thinking = Thinking(setting.budget, enabled=True, message=setting.message, confidence_margin=setting.margin)
        return Request(
            self.model.name,
            thinking,
            messages=[*system, {"role": "user", "content": question.text}],
            max_tokens=self.setup.max_tokens,
            passed={name: value for name, value in sampling.items() if value is not None},
        )

    async def _ask(self, question: Question, advance: Callable[[], object]) -> None:
        config = Config()
        request = make_plan(self.model, config.rules(self.model.name), self.request(question, Setting())).request
        prompt = await self.upstream.chat_prompt(self.model, request)
        if question.key not in self.results.thoughts:
            self.results.add(await self._think(question, request, prompt))
        thought = self.results.thoughts[question.key]
        relay = Relay(Branching(self.upstream, prompt, thought), config)
        for setting in self.missing(question):
            unsteered = setting.budget is None
            self.results.add(self._read(prompt, thought) if unsteered else await self._steer(relay, question, setting))
            advance()

    async def _think(self, question: Question, request: Request, prompt: Prompt) -> Thought:
        machine, chunks = self._reader(), []
        room = fit_context(self.setup.max_tokens, prompt.tokens, self.model.context_tokens) or self.setup.max_tokens
        watched = machine.table.end_first_id if any(setting.margin for setting in self.settings) else None
        # An embedded engine leaves a constrained call alone, and this one has no constraint.
        call = Call(prompt, [], room, (), True, machine.start(prompt.ids), room, watched)

        async def receive(chunk: Chunk) -> bool:
            chunks.append(chunk)
            return True

        await self.upstream.generate(Job(self.model, request, 0, question.key, machine), call, receive)
        if not chunks or not chunks[-1].end:
            raise HttpError("the upstream's reply broke off", 502)
        tokens = [token for chunk in chunks for token in chunk.tokens]
        padded = (gap for chunk in chunks for gap in islice(chain(chunk.gaps, repeat(inf)), len(chunk.tokens)))
        gaps = None if watched is None else [gap if isfinite(gap) else None for gap in padded]
        return Thought(question.key, tokens, chunks[-1].end, chunks[-1].eos, gaps)

    def _read(self, prompt: Prompt, thought: Thought) -> Outcome:
        machine = self._reader()
        transcript = Transcript(machine, machine.start(prompt.ids))
        for token in thought.tokens:
            transcript.append(token)
        transcript.finish()
        response, tokens = transcript.response(), len(thought.tokens) + (thought.eos is not None)
        report, stray = response.report, has_stray_marker(machine.table.markers, response.content)
        return Outcome(
            thought.question, Setting(), response.content, tokens, report.reasoning_tokens, report.closed_by, stray
        )

    async def _steer(self, relay: Relay, question: Question, setting: Setting) -> Outcome:
        events: list[Event] = []

        async def collect(more: list[Event]) -> None:
            events.extend(more)

        await relay.run(self.model, self.request(question, setting), question.key, collect)
        [choice] = add_up(events)
        report, tokens = choice.finish.report, choice.finish.completion_tokens
        stray = has_stray_marker(self.model.format.table.markers, choice.content)
        return Outcome(
            question.key, setting, choice.content, tokens, report["reasoning_tokens"], report["closed_by"], stray
        )

    def _reader(self) -> Machine:
        return Machine(self.model.format.table, Policy(loop_rescue=False))


def has_stray_marker(markers: Markers, content: str) -> bool:
    return any(text and text in content for text in (markers.start, markers.end, markers.user_header, *markers.headers))
