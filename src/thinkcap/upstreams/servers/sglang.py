"""SGLang's server."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import TypedDict

from thinkcap.chat.generation import NativeBudget
from thinkcap.chat.request import Json, Request
from thinkcap.formats.hub import sampling_defaults
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Cutting, Job
from thinkcap.upstreams.servers.token_server import TokenServer


class _Scheduler(TypedDict, total=False):
    effective_max_running_requests_per_dp: int | None


class _Info(TypedDict, total=False):
    model_path: str | None
    tokenizer_path: str | None
    sampling_defaults: str | None
    reasoning_parser: str | None
    enable_strict_thinking: bool | None
    max_req_input_len: int | None
    max_running_requests: int | None
    dp_size: int | None
    enable_priority_scheduling: bool | None
    schedule_low_priority_values_first: bool | None
    internal_states: list[_Scheduler] | None  # One for each rank.


class Sglang(TokenServer):
    name, _tokenize_route, _plugin_section = "SGLang", "/v1/tokenize", "custom_params"

    async def _read_info(self) -> None:
        self._info: _Info = (
            await self.http.if_served("/server_info", None, _Info)
            or await self.http.if_served("/get_server_info", None, _Info)  # Its name in older versions and the router.
            or {}
        )

    async def _read_model(self) -> Model:
        await self._read_info()
        model = await super()._read_model()
        wanted = self._info.get("sampling_defaults", "model") == "model"
        self._defaults = await asyncio.to_thread(self._sampling_defaults) if wanted else {}
        return model

    def _sampling_defaults(self) -> Json:
        """It reads those beside the weights. Where we cannot see them, the tokenizer's folder stands in."""
        weights = self._info.get("model_path") or self._source
        return sampling_defaults(weights) or ({} if Path(weights).is_dir() else sampling_defaults(self._source))

    async def _read_slots(self) -> None:
        await self._read_info()
        each = (rank.get("effective_max_running_requests_per_dp") for rank in self._info.get("internal_states") or ())
        slots = sum(filter(None, each)) or self._info.get("max_running_requests")
        self._learn(slots=slots, ranks=self._info.get("dp_size") or 1)
        if self._info.get("enable_priority_scheduling"):
            self._learn(priority_sign=1 if self._info.get("schedule_low_priority_values_first") else -1)

    def _tokenizer_name(self) -> str:
        return self._info.get("tokenizer_path") or super()._tokenizer_name()

    async def _context_tokens(self) -> int | None:
        """The card shows neither the size of the KV pool nor the tokens kept back for drafts."""
        limits = await super()._context_tokens(), self._info.get("max_req_input_len")
        return min(filter(None, limits), default=None)

    def _chat_fields(self, model: Model, request: Request) -> Json:
        """Of a message that it continues it reads only the content, so the thought is written there."""
        fields, template, last = super()._chat_fields(model, request), model.format.template, request.messages[-1]
        thought, answer = last.get("reasoning_content"), last.get("content") or ""
        if not (fields.get("continue_final_message") and thought and isinstance(answer, str)):
            return fields
        if not (template and (markers := model.format.markers)) or model.format.files.renderer:
            return fields  # A template that the server renders cannot be tried from the event loop.
        opened = template.sample(**request.template_options).rstrip().endswith(markers.start)
        start = "" if opened else markers.opening
        content = start + thought + (answer and markers.close + answer)
        return fields | {"messages": [*request.messages[:-1], {"role": "assistant", "content": content}]}

    def _prompt_fields(self, model: Model, request: Request) -> Json:
        """It continues a message by writing it after a generation prompt, and refuses to be told to add none."""
        fields = super()._prompt_fields(model, request)
        if fields.get("continue_final_message"):
            fields.pop("add_generation_prompt", None)
        return fields

    def _passed(self, passed: Json, job: Job) -> Json:
        """Only its chat route falls back on the model's own sampling settings."""
        return (self._defaults if job.request.messages else {}) | passed

    async def parses_reasoning(self) -> bool:
        return (
            bool(self._info["reasoning_parser"])
            if "reasoning_parser" in self._info
            else await super().parses_reasoning()
        )

    async def cutting(self) -> Cutting:
        """Strict thinking takes the answer after a prefill for thought, and bans its EOS and its tool calls."""
        can = await super().cutting()
        if not (can.prefills and self._info.get("enable_strict_thinking")):
            return can
        why_not = None if can.turns_off else "strict thinking lets no answer follow a prefill"
        return replace(can, prefills=False, why_not=why_not)

    def _own_cap(self, budget: int, message: str | None) -> NativeBudget:
        return NativeBudget({"custom_params": {"thinking_budget": budget}}, holds=True)
