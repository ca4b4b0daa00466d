"""vLLM, SGLang and trtllm-serve, which all take and return token ids on OpenAI's Completions route."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import ClassVar

from thinkcap.core import ModelError
from thinkcap.formats.hub import load_tokenizer, sampling_defaults
from thinkcap.formats.load import read_model
from thinkcap.gateway.errors import HttpError, refusal
from thinkcap.gateway.model import Model
from thinkcap.gateway.plan import Plan
from thinkcap.gateway.request import Json, Request
from thinkcap.gateway.session import Call, Chunk, Prompt
from thinkcap.gateway.upstreams.base import LABELS, TOP_LOGPROBS, Job, combine, compile_model, gap_in
from thinkcap.gateway.upstreams.local_prompt import render
from thinkcap.gateway.upstreams.server import Server, budget_in_force, chat_fields

_BANNED = -100  # The strongest bias that OpenAI's API allows.
_MARKERS_TOKENS = 12  # Enough to open a thought and close it.


class _CompletionsServer(Server):
    _ids_fields: ClassVar[Json] = {"return_token_ids": True}
    _tokenize_route: ClassVar[str]
    _plugin_section: ClassVar[str]

    async def load(self) -> None:
        self._trials: dict[str, Json | HttpError] = {}
        self._source = self._hints.tokenizer or await self._tokenizer_name()
        try:
            files = await asyncio.to_thread(read_model, self._source)
        except ModelError as error:
            cure = "" if self._hints.tokenizer else f". {self.name} does not send its vocabulary, so give --tokenizer"
            raise ModelError(f"{error}{cure}") from error
        first = self._listing[0]
        # SGLang keeps back the context's last positions.
        context_tokens = first["max_model_len"] - 2 if first.get("max_model_len") else files.context_tokens
        self._model = await compile_model(first["id"], files, self._hints.markers, context_tokens)

    async def model(self, name: str | None) -> Model:
        """Other names are adapters on the same model, or errors that the upstream will report."""
        return replace(self._model, name=name) if name else self._model

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        return await self._tokenized(chat_fields(model.name, request))

    async def encode(self, model: Model, text: str) -> Prompt:
        return await self._tokenized({"model": model.name, "prompt": text})

    async def generate(self, job: Job, call: Call, receive: Callable[[Chunk], Awaitable[bool]]) -> bool:
        passed = self._passed(job)
        own = {
            "model": job.model.name,
            "prompt": call.prompt.ids + call.generated,
            "max_tokens": call.max_tokens,
            "stream": True,
            **self._ids_fields,
            **(job.request.constraint if call.constrained else {}),
        }
        if call.ban:
            if not isinstance(biases := passed.pop("logit_bias", {}), dict):
                raise refusal("logit_bias", "must map token ids to numbers")
            own["logit_bias"] = biases | dict.fromkeys(map(str, call.ban), _BANNED)
        watched = None
        if call.watched is not None:
            own |= self._logprobs_fields()
            watched = job.model.format.files.vocabulary.pieces[call.watched].decode(errors="replace")
        return await self._generate(job, "/v1/completions", combine(own, passed), partial(_read, watched), receive)

    def _logprobs_fields(self) -> Json:
        return {"logprobs": TOP_LOGPROBS}

    async def cap_fields(self, plan: Plan) -> Json:
        budget, policy = budget_in_force(plan), plan.machine.policy
        shown = {} if await self.parses_reasoning(plan.model) else {"skip_special_tokens": False}
        if await self._has_plugin():
            options = {"answer_tokens": policy.answer_tokens, "thinking_window": policy.window}
            fields = {name: value for name, value in options.items() if value is not None}
            fields |= {"thinking_budget": -1 if budget is None else budget, "thinking_tools": int(bool(policy.tools))}
            fields |= {} if policy.loop_rescue else {"loop_rescue": 0}
            return {self._plugin_section: fields, **shown}
        return shown if budget is None else shown | await self._native_cap(budget)

    async def _native_cap(self, budget: int) -> Json:
        return {"thinking_token_budget": budget}  # Without a reasoning parser, the server refuses it and says so.

    async def _has_plugin(self) -> bool:
        outcome = await self._trial("plug-in", {self._plugin_section: {"thinking_budget": "probe"}, "max_tokens": 1})
        return isinstance(outcome, HttpError) and "thinkcap" in str(outcome)

    async def _trial(self, question: str, fields: Json) -> Json | HttpError:
        """The reply to a short chat with these fields, or its refusal. Each question is asked once."""
        if question not in self._trials:
            body = {"model": self._model.name, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
            try:
                self._trials[question] = await self.client.json("/v1/chat/completions", body | fields)
            except HttpError as error:
                if error.status != 400:
                    raise
                self._trials[question] = error
        return self._trials[question]

    async def _tokenizer_name(self) -> str:
        return str(self._listing[0].get("root") or self._listing[0]["id"])

    async def _tokenized(self, body: Json) -> Prompt:
        ids = (await self.client.json(self._tokenize_route, body))["tokens"]
        return Prompt(ids, len(ids))

    def _passed(self, job: Job) -> Json:
        return dict(job.passed)


class Vllm(_CompletionsServer):
    name, _tokenize_route, _plugin_section = "vLLM", "/tokenize", "vllm_xargs"

    async def parses_reasoning(self, model: Model) -> bool:
        """Its cap needs a parser or only --reasoning-config. With just that, the end marker stays in the content."""
        template, end = model.format.template, model.format.table.markers.end
        fields = {"thinking_token_budget": 0, "max_tokens": _MARKERS_TOKENS, "skip_special_tokens": False}
        outcome = await self._trial("parser", fields | {"chat_template_kwargs": template.switch.on if template else {}})
        return not isinstance(outcome, HttpError) and end not in (outcome["choices"][0]["message"].get("content") or "")


class Sglang(_CompletionsServer):
    name, _tokenize_route, _plugin_section = "SGLang", "/v1/tokenize", "custom_params"

    async def load(self) -> None:
        self._info = await self.client.json("/server_info")
        await super().load()
        wanted = self._info.get("sampling_defaults", "model") == "model"
        self._defaults = await asyncio.to_thread(sampling_defaults, self._source) if wanted else {}

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        """It continues a message by writing it after a generation prompt, and refuses to be told to add none."""
        fields = chat_fields(model.name, request)
        if fields.get("continue_final_message"):
            fields.pop("add_generation_prompt", None)
        return await self._tokenized(fields)

    async def parses_reasoning(self, model: Model) -> bool:
        return bool(self._info.get("reasoning_parser"))

    async def _native_cap(self, budget: int) -> Json:
        if not self._info.get("enable_strict_thinking"):
            raise HttpError(
                "this SGLang server cannot keep a budget on its chat route, which this request needs; "
                "start it with thinkcap's plug-in or with --enable-strict-thinking"
            )
        return {"custom_params": {"thinking_budget": budget}}

    async def _tokenizer_name(self) -> str:
        return str(self._info.get("tokenizer_path") or await super()._tokenizer_name())

    def _passed(self, job: Job) -> Json:
        """Only its chat route falls back on the model's own sampling settings."""
        return (self._defaults if job.request.messages else {}) | job.passed


class TrtllmServe(_CompletionsServer):
    """It has no route that tokenises, and refuses any field that it does not know."""

    name = "trtllm-serve"
    _ids_fields: ClassVar[Json] = {"detokenize": False}

    async def load(self) -> None:
        await super().load()
        self._tokenizer = await asyncio.to_thread(load_tokenizer, self._source)

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        return await asyncio.to_thread(lambda: self._encode(render(model, request), add_special_tokens=False))

    async def encode(self, model: Model, text: str) -> Prompt:
        return await asyncio.to_thread(self._encode, text, add_special_tokens=True)

    async def cap_fields(self, plan: Plan) -> Json:
        budget = budget_in_force(plan)
        return {} if budget is None else await self._native_cap(budget)

    def _logprobs_fields(self) -> Json:
        raise refusal("confidence_margin", "needs top log-probabilities, which trtllm-serve does not stream; drop it")

    def _encode(self, text: str, add_special_tokens: bool) -> Prompt:
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return Prompt(ids, len(ids))

    def _passed(self, job: Job) -> Json:
        return {name: value for name, value in job.passed.items() if name not in LABELS}


def _read(watched: str | None, event: Json) -> Chunk:
    if not event.get("choices"):
        return Chunk([])
    choice = event["choices"][0]
    tokens, reason = choice.get("token_ids") or [], choice.get("finish_reason")
    if choice.get("text") and not tokens and not reason:
        raise HttpError("the upstream streams no token ids; upgrade it, or start the gateway with --mode delegate", 502)
    if reason not in (None, "stop", "length"):
        raise HttpError(f"the upstream gave up on the request: {reason}", 502)
    stopped_at = choice.get("stop_reason", choice.get("matched_stop"))
    if reason == "stop" and isinstance(stopped_at, int):
        return Chunk(tokens[:-1] if tokens[-1:] == [stopped_at] else tokens, reason, stopped_at)
    tops = (choice.get("logprobs") or {}).get("top_logprobs") or []
    return Chunk(tokens, reason, gaps=[gap_in(top, watched) for top in tops] if len(tops) == len(tokens) else ())
