"""vLLM, SGLang and trtllm-serve, which all take and return token ids on OpenAI's Completions route."""

import asyncio
import re
from dataclasses import replace
from functools import partial
from itertools import starmap
from typing import ClassVar

from thinkcap.core import BudgetError, Candidate, ModelError, Token, UpstreamError, Vocabulary, refusal
from thinkcap.engines._shared.plugin import PLUGIN_FEATURES, request_fields
from thinkcap.formats.hub import load_tokenizer, sampling_defaults
from thinkcap.formats.load import read_model
from thinkcap.session.call import Call, Chunk, Prompt
from thinkcap.session.logprobs import best_first
from thinkcap.session.model import Model
from thinkcap.session.plan import Plan
from thinkcap.session.request import Json, Request
from thinkcap.upstreams.base import LABELS, Cap, Capabilities, Job, Receive, combine, compile_model
from thinkcap.upstreams.local_prompt import render
from thinkcap.upstreams.server import Server, chat_fields

_BANNED = -100  # The strongest bias that OpenAI's API allows.
_TOKEN_ID = re.compile(r"token_id:(\d+)")
_MARKERS_TOKENS = 12  # Enough to open a thought and close it.


class _CompletionsServer(Server):
    _ids_fields: ClassVar[Json] = {"return_token_ids": True}
    _logprobs_fields: ClassVar[Json] = {}
    _tokenize_route: ClassVar[str]
    _plugin_section: ClassVar[str]

    async def load(self) -> None:
        self._probes: dict[str, Json | UpstreamError] = {}
        self._source = self._hints.tokenizer or await self._tokenizer_name()
        try:
            files = await asyncio.to_thread(read_model, self._source)
        except ModelError as error:
            cure = "" if self._hints.tokenizer else f". {self.name} does not send its vocabulary, so name its tokenizer"
            raise ModelError(f"{error}{cure}", settings=("tokenizer",)) from error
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

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        passed = self._passed(job.passed(call.greedy), job)
        own = {
            "model": job.model.name,
            "prompt": call.prompt.ids + call.generated,
            "max_tokens": call.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._ids_fields,
            **(job.request.constraint if call.constrained else {}),
        }
        if call.ban:
            if not isinstance(biases := passed.pop("logit_bias", {}), dict):
                raise refusal("logit_bias", "must map token ids to numbers")
            own["logit_bias"] = biases | dict.fromkeys(map(str, call.ban), _BANNED)
        if call.logprobs is not None:
            own |= {"logprobs": call.logprobs, **self._logprobs_fields}
        read = partial(_read, job.model.format.files.vocabulary)
        return await self._generate(job, "/v1/completions", combine(own, passed), read, receive)

    async def cap(self, plan: Plan) -> Cap:
        budget = plan.delegated_budget
        shown = {} if await self.parses_reasoning(plan.model) else {"skip_special_tokens": False}
        if await self._has_plugin():
            return Cap({self._plugin_section: request_fields(plan.machine.policy, budget), **shown}, PLUGIN_FEATURES)
        return Cap(shown if budget is None else shown | await self._native_cap(budget))

    async def _native_cap(self, budget: int) -> Json:
        return {"thinking_token_budget": budget}  # Without a reasoning parser, the server refuses it and says so.

    async def _has_plugin(self) -> bool:
        outcome = await self._probe("plug-in", {self._plugin_section: {"thinking_budget": "probe"}, "max_tokens": 1})
        return isinstance(outcome, UpstreamError) and "thinkcap" in str(outcome)

    async def _probe(self, question: str, fields: Json) -> Json | UpstreamError:
        """The reply to a short chat with these fields, or its refusal. Each question is asked once."""
        if question not in self._probes:
            body = {"model": self._model.name, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
            try:
                self._probes[question] = await self.http.json("/v1/chat/completions", body | fields)
            except UpstreamError as error:
                if error.status != 400:
                    raise
                self._probes[question] = error
        return self._probes[question]

    async def _tokenizer_name(self) -> str:
        return str(self._listing[0].get("root") or self._listing[0]["id"])

    async def _tokenized(self, body: Json) -> Prompt:
        ids = (await self.http.json(self._tokenize_route, body))["tokens"]
        return Prompt(ids, len(ids))

    def _passed(self, passed: Json, job: Job) -> Json:
        return passed


class Vllm(_CompletionsServer):
    name, _tokenize_route, _plugin_section = "vLLM", "/tokenize", "vllm_xargs"
    can = Capabilities(chat_token_ids=True)
    _logprobs_fields: ClassVar[Json] = {"return_tokens_as_token_ids": True}

    async def parses_reasoning(self, model: Model) -> bool:
        """Its cap needs a parser or only --reasoning-config. With just that, the end marker stays in the content."""
        template, end = model.format.template, model.format.table.markers.end
        fields = {"thinking_token_budget": 0, "max_tokens": _MARKERS_TOKENS, "skip_special_tokens": False}
        outcome = await self._probe("parser", fields | {"chat_template_kwargs": template.switch.on if template else {}})
        return not isinstance(outcome, UpstreamError) and end not in (
            outcome["choices"][0]["message"].get("content") or ""
        )


class Sglang(_CompletionsServer):
    name, _tokenize_route, _plugin_section = "SGLang", "/v1/tokenize", "custom_params"

    async def load(self) -> None:
        self._info = await self.http.json("/server_info")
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
            raise BudgetError(
                "this SGLang server cannot keep a budget on its chat route, which this request needs; "
                "start it with thinkcap's plug-in or with --enable-strict-thinking"
            )
        return {"custom_params": {"thinking_budget": budget}}

    async def _tokenizer_name(self) -> str:
        return str(self._info.get("tokenizer_path") or await super()._tokenizer_name())

    def _passed(self, passed: Json, job: Job) -> Json:
        """Only its chat route falls back on the model's own sampling settings."""
        return (self._defaults if job.request.messages else {}) | passed


class TrtllmServe(_CompletionsServer):
    """It has no route that tokenises, and refuses any field that it does not know."""

    name, can = "trtllm-serve", Capabilities(logprobs=False)
    _ids_fields: ClassVar[Json] = {"detokenize": False}

    async def load(self) -> None:
        await super().load()
        self._tokenizer = await asyncio.to_thread(load_tokenizer, self._source)

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        return await asyncio.to_thread(lambda: self._encode(render(model, request), add_special_tokens=False))

    async def encode(self, model: Model, text: str) -> Prompt:
        return await asyncio.to_thread(self._encode, text, add_special_tokens=True)

    async def cap(self, plan: Plan) -> Cap:
        budget = plan.delegated_budget
        return Cap({} if budget is None else await self._native_cap(budget))

    def _encode(self, text: str, add_special_tokens: bool) -> Prompt:
        ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return Prompt(ids, len(ids))

    def _passed(self, passed: Json, job: Job) -> Json:
        return {name: value for name, value in passed.items() if name not in LABELS}


def _read(vocabulary: Vocabulary, event: Json) -> Chunk:
    if not event.get("choices"):
        details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
        return Chunk([], cached_tokens=details.get("cached_tokens"))
    choice = event["choices"][0]
    tokens, reason = [*map(Token, choice.get("token_ids") or ())], choice.get("finish_reason")
    if choice.get("text") and not tokens and not reason:
        raise UpstreamError("the upstream streams no token ids; upgrade it, or use delegate mode", settings=("mode",))
    if reason not in (None, "stop", "length"):
        raise UpstreamError(f"the upstream gave up on the request: {reason}")
    if logprobs := choice.get("logprobs"):
        _add_logprobs(tokens, logprobs, vocabulary)
    stopped_at = choice.get("stop_reason", choice.get("matched_stop"))
    if reason == "stop" and isinstance(stopped_at, int):
        eos = tokens.pop() if tokens and tokens[-1].id == stopped_at else Token(stopped_at)
        return Chunk(tokens, reason, eos)
    return Chunk(tokens, reason)


def _add_logprobs(tokens: list[Token], logprobs: Json, vocabulary: Vocabulary) -> None:
    def candidate(name: str, logprob: float) -> Candidate:
        if by_id := _TOKEN_ID.fullmatch(name):
            return Candidate(int(by_id[1]), vocabulary.piece(int(by_id[1])), logprob)
        return Candidate(None, name.encode(), logprob)

    for token, logprob in zip(tokens, logprobs.get("token_logprobs") or (), strict=False):
        token.logprob = logprob
    for token, top in zip(tokens, logprobs.get("top_logprobs") or (), strict=False):
        token.top_logprobs = best_first(starmap(candidate, (top or {}).items()))
