"""An upstream that remembers one question, so that each setting pays only for what it alone makes the model write."""

from collections.abc import Awaitable, Callable
from math import inf

from thinkcap.gateway.model import Model
from thinkcap.gateway.request import Request
from thinkcap.gateway.session import Call, Chunk, Prompt
from thinkcap.gateway.upstreams.base import Job, Upstream
from thinkcap.tuning.results import Thought


class Branching(Upstream):
    """A call that lies along `thought` is answered from it, and a call that was made before is not made again."""

    name = "the sweep"

    def __init__(self, upstream: Upstream, prompt: Prompt, thought: Thought) -> None:
        self._upstream, self._prompt, self._thought = upstream, prompt, thought
        self._answers: dict[tuple[object, ...], list[Chunk]] = {}

    async def model(self, name: str | None) -> Model:
        return await self._upstream.model(name)

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        # A template may print the time, and every branch must grow from the same prompt.
        switched = request.thinking.budget == 0
        return await self._upstream.chat_prompt(model, request) if switched else self._prompt

    async def encode(self, model: Model, text: str) -> Prompt:
        return await self._upstream.encode(model, text)

    async def wait_after_cancel(self, seconds_per_token: float) -> None:
        await self._upstream.wait_after_cancel(seconds_per_token)

    async def generate(self, job: Job, call: Call, receive: Callable[[Chunk], Awaitable[bool]]) -> bool:
        key = tuple(call.prompt.ids), tuple(call.generated), call.ban, call.max_tokens, call.watched
        if known := self._along_thought(call) or self._answers.get(key):
            for chunk in known:
                if not await receive(chunk):
                    break
            return True
        chunks: list[Chunk] = []

        async def record(chunk: Chunk) -> bool:
            chunks.append(chunk)
            return await receive(chunk)

        ran_to_its_end = await self._upstream.generate(job, call, record)
        assert job.machine
        # Inside a thought, an embedded engine steers itself by this setting, so its tokens would not serve another.
        if chunks and chunks[-1].end and job.machine.parse_state(call.state).close_forced:
            self._answers[key] = chunks
        return ran_to_its_end

    def _along_thought(self, call: Call) -> list[Chunk]:
        thought, at = self._thought, len(call.generated)
        rest = thought.tokens[at : at + call.max_tokens]
        ends = len(rest) < call.max_tokens
        if call.prompt != self._prompt or call.generated != thought.tokens[:at]:
            return []
        if set(call.ban).intersection([*rest, thought.eos] if ends else rest):
            return []
        if call.watched is not None and thought.gaps is None:
            return []
        gaps = [inf if gap is None else gap for gap in (thought.gaps or [])[at : at + len(rest)]]
        return [Chunk(rest, thought.end if ends else "length", thought.eos if ends else None, gaps=gaps)]
