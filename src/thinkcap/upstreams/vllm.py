"""vLLM's server, and its production-stack router."""

from dataclasses import replace
from typing import ClassVar

from thinkcap.session.call import Call, Chunk
from thinkcap.session.model import Model
from thinkcap.session.request import Json, Request
from thinkcap.upstreams.base import Capabilities, Job, Receive
from thinkcap.upstreams.text import decode
from thinkcap.upstreams.token_server import TokenServer

_HARMONY_EFFORTS = ("low", "medium", "high")
_LEAST_CAP = 16  # A call that ends sooner has not met a cap that anyone would set.
_PROMPT_TAIL = 16  # Tokens in which a template's own empty thought is looked for.


class Vllm(TokenServer):
    name, _tokenize_route, _plugin_section = "vLLM", "/tokenize", "vllm_xargs"
    can = Capabilities(chat_token_ids=True)
    _logprobs_fields: ClassVar[Json] = {"return_tokens_as_token_ids": True}

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        return await super().generate(job, await self._after_a_thought(job, call), receive)

    async def _send(self, job: Job, call: Call, receive: Receive) -> bool:
        """It refuses a call that overflows the context, so one that runs out early has met the operator's cap."""
        received = 0

        async def receive_counted(chunk: Chunk) -> bool:
            nonlocal received
            received += len(chunk.tokens)
            if chunk.end == "length" and self._returns_ids and _LEAST_CAP <= received < call.max_tokens:
                self._limits.output_tokens = received
            return await receive(chunk)

        return await super()._send(job, call, receive_counted)

    async def _after_a_thought(self, job: Job, call: Call) -> Call:
        """Under a reasoning parser a grammar waits for an end marker, which a turn with no thought may lack."""
        model, markers = job.model, job.model.format.table.markers
        if not call.constrained or markers.end in decode(model, call.prompt.ids[-_PROMPT_TAIL:] + call.generated):
            return call
        if await self._applies_schemas(call.prompt):
            return call
        thought = markers.start + markers.close
        ids = call.prompt.ids + model.format.files.vocabulary.encode(thought.encode())
        text = call.prompt.text and call.prompt.text + thought
        return replace(call, prompt=replace(call.prompt, ids=ids, tokens=len(ids), text=text))

    def _chat_fields(self, model: Model, request: Request) -> Json:
        """It renders gpt-oss with Harmony and not the template, and Harmony reads only the top-level effort."""
        effort = request.template_options.get("reasoning_effort")
        return super()._chat_fields(model, request) | (
            {"reasoning_effort": effort} if effort in _HARMONY_EFFORTS else {}
        )

    def _constraint(self, job: Job) -> Json:
        """Newer versions ignore guided_json and its kin, and older ones structured_outputs, so both are sent."""
        given = job.request.constraint
        guided = {name.removeprefix("guided_"): value for name, value in given.items() if name.startswith("guided_")}
        return ({"structured_outputs": guided} if guided else {}) | given
