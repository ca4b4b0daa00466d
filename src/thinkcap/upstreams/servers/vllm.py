"""vLLM's server, and its production-stack router."""

import re
from dataclasses import replace
from typing import ClassVar

from thinkcap.chat.generation import Call, GenerateRequest
from thinkcap.chat.request import Json, Request
from thinkcap.models.model import Model
from thinkcap.upstreams.base import PROBE_HEADERS, Job, Receive
from thinkcap.upstreams.load import read_load
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.limits import stated_in_refusal, stop_at_once
from thinkcap.upstreams.servers.text import decode
from thinkcap.upstreams.servers.token_server import TokenServer

_HARMONY_EFFORTS = ("low", "medium", "high")
_STATED_MAX_TOKENS = re.compile(r"min_tokens\b.*\bmax_tokens=(\d+)")
_PROMPT_TAIL = 16  # Tokens in which a template's own empty thought is looked for.


class Vllm(TokenServer):
    name, _tokenize_route, _plugin_section = "vLLM", "/tokenize", "vllm_xargs"
    assumed = Learned(token_ids=False, chat_token_ids=True, priority_sign=1)
    _logprobs_fields: ClassVar[Json] = {"return_tokens_as_token_ids": True}

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        if isinstance(call, GenerateRequest) and call.constrained:
            call = await self._after_a_thought(job, call)
        return await super().generate(job, call, receive)

    async def _read_slots(self) -> None:
        """Its metrics show its ranks. The slots show only once it is full."""
        if load := await read_load(self.http):
            self._learn(ranks=load.ranks)

    async def _probe_steering(self) -> None:
        await super()._probe_steering()
        await self._probe_max_tokens()

    async def _probe_max_tokens(self) -> None:
        """No route shows its cap on `max_tokens` or its default, but it names them to refuse a larger `min_tokens`."""
        prompt = await self._sample_prompt()
        if (room := (self.model.context_tokens or 0) - prompt.tokens) <= 0:
            return
        too_many = {"min_tokens": room + prompt.tokens + 2}
        chat = self._chat_fields(self.model, self._probe_request()) | too_many | {"stream": True}
        capped = self._send_probe(GenerateRequest(prompt, [], room), stop_at_once, None, **too_many)
        cap = await stated_in_refusal(capped, _STATED_MAX_TOKENS)
        unbounded = self.http.stream("/v1/chat/completions", chat, dict, PROBE_HEADERS, stop_at_once)
        default = await stated_in_refusal(unbounded, _STATED_MAX_TOKENS)
        self._learn(output_tokens=cap if 0 < cap < room else None)
        self.model = replace(self.model, default_tokens=default if 0 < default < room else None)

    async def _after_a_thought(self, job: Job, call: GenerateRequest) -> GenerateRequest:
        """Under a reasoning parser a grammar waits for an end marker, which a turn with no thought may lack."""
        model, markers = job.model, job.model.format.table.markers
        tail = decode(model, [*call.prompt.last_ids[-_PROMPT_TAIL:], *call.generated])
        if markers.end in tail or await self._applies_schemas():
            return call
        thought = markers.start + markers.close
        return replace(
            call, prompt=call.prompt.extended(model.format.files.vocabulary.encode(thought.encode()), thought)
        )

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
