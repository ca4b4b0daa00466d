"""An upstream that remembers one question, so that each setting pays only for what it alone makes the model write."""

from thinkcap.chat.generation import Call, Chunk, GenerateRequest, Prompt
from thinkcap.chat.request import Request
from thinkcap.core import WANTED_EOS, Candidate, Token
from thinkcap.models.model import Model
from thinkcap.tuning.results import Thought
from thinkcap.upstreams.base import Capabilities, Job, Receive, Upstream


class Branching(Upstream):
    """A call that lies along `thought` is answered from it, and a call that was made before is not made again."""

    name = "the sweep"

    def __init__(self, upstream: Upstream, prompt: Prompt, thought: Thought | None) -> None:
        self._upstream, self._prompt, self._thought = upstream, prompt, thought
        self._answers: dict[tuple[object, ...], list[Chunk]] = {}
        self.written: list[int] = []  # The response, up to the latest chunk.
        self._unforced = self.written, 0, Chunk([])  # The same, its length and that chunk, before any forced close.

    def as_thought(self, key: str) -> Thought:
        """What the model wrote by itself in the latest response, for other settings to branch from."""
        written, count, last = self._unforced
        eos = last.eos.id if last.eos else None
        return Thought(key, written[:count], "stop" if last.end == "stop" else "length", eos, None)

    async def model(self, name: str | None) -> Model:
        return await self._upstream.model(name)

    def capabilities(self, model: Model) -> Capabilities:
        return self._upstream.capabilities(model)

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        # A template may print the time, and every branch must grow from the same prompt.
        switched = request.thinking.options.get("budget") == 0
        return await self._upstream.chat_prompt(model, request) if switched else self._prompt

    async def encode(self, model: Model, text: str) -> Prompt:
        return await self._upstream.encode(model, text)

    async def takes_biases(self, model: Model) -> bool:
        return await self._upstream.takes_biases(model)

    async def wait_after_cancel(self, model: Model, seconds_per_token: float) -> None:
        await self._upstream.wait_after_cancel(model, seconds_per_token)

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        assert isinstance(call, GenerateRequest), "a sweep is steered"
        key = (
            tuple(call.prompt.last_ids),
            tuple(call.generated),
            call.ban,
            call.max_tokens,
            call.logprobs,
            call.constrained,
        )
        self.written = [*call.generated]
        steering = call.steering
        closed = steering and steering.machine.close_forced(steering.state)
        is_own = not (closed or call.constrained)

        async def pass_on(chunk: Chunk) -> bool:
            nonlocal steering, is_own
            ids = [token.id for token in chunk.tokens]
            if is_own and steering and self.capabilities(job.model).steers_itself:  # It may force a close in this call.
                machine, state, _ = steering
                if chunk.hint == WANTED_EOS:
                    self._unforced = self.written, len(self.written), Chunk([], "stop")
                is_own = not (chunk.hint or machine.is_cutting(state))
                steering = steering._replace(state=machine.replay(state, ids))
            self.written += ids
            if is_own:
                self._unforced = self.written, len(self.written), chunk
            return await receive(chunk)

        if known := self._along_thought(job.model, call) or self._answers.get(key):
            for chunk in known:
                if not await pass_on(chunk):
                    break
            return True
        chunks: list[Chunk] = []

        async def record(chunk: Chunk) -> bool:
            chunks.append(chunk)
            return await pass_on(chunk)

        ran_to_its_end = await self._upstream.generate(job, call, record)
        # Inside a thought, an embedded engine steers itself by this setting, so its tokens would not serve another.
        if chunks and chunks[-1].end and (closed or call.constrained):
            self._answers[key] = chunks
        return ran_to_its_end

    def _along_thought(self, model: Model, call: GenerateRequest) -> list[Chunk]:
        if (thought := self._thought) is None:
            return []
        at = len(call.generated)
        rest = thought.tokens[at : at + call.max_tokens]
        ends = len(rest) < call.max_tokens
        if call.constrained or call.prompt != self._prompt or call.generated != thought.tokens[:at]:
            return []
        if set(call.ban).intersection([*rest, thought.eos] if ends else rest):
            return []
        if call.logprobs is not None and thought.gaps is None:
            return []
        steers_itself = self.capabilities(model).steers_itself
        if steers_itself and call.steering and thought.end == "stop" and at + len(rest) == len(thought.tokens):
            machine, state, _ = call.steering
            before_eos = (token for token in rest if token not in machine.eos_token_ids)
            if machine.in_block(machine.replay(state, before_eos)):  # The engine would have banned that EOS.
                return []
        tokens, end_marker = [*map(Token, rest)], model.format.table.end_first_id
        for token, gap in zip(tokens, (thought.gaps or [])[at:], strict=False):
            if gap is not None:  # Only the gap was stored, and it is all that a margin reads.
                piece = model.format.files.vocabulary.piece(end_marker)
                token.top_logprobs = Candidate(None, b"", 0), Candidate(end_marker, piece, -gap)
        if not ends:
            return [Chunk(tokens, "length", unsteered=not steers_itself)]
        eos = None if thought.eos is None else Token(thought.eos)
        return [Chunk(tokens, thought.end, eos, unsteered=not steers_itself)]
