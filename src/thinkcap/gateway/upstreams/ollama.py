"""Ollama, which takes and returns only text. Its text is spelled back into tokens, so counts can be a little off."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

from thinkcap.core import FormatError
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.gguf import from_metadata
from thinkcap.formats.load import read_model
from thinkcap.gateway.errors import HttpError, refusal
from thinkcap.gateway.model import Model
from thinkcap.gateway.plan import Plan, names_a_limit
from thinkcap.gateway.request import Json, Request
from thinkcap.gateway.session import Call, Chunk, Prompt
from thinkcap.gateway.upstreams.base import LABELS, TOP_LOGPROBS, Job, combine, compile_model, gap_in
from thinkcap.gateway.upstreams.local_prompt import template_form
from thinkcap.gateway.upstreams.server import Server

_PROMPT_TAIL = 16384  # Characters in which the current turn is looked for.
_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
}


class Ollama(Server):
    name = "Ollama"

    async def load(self) -> None:
        self._models: dict[str, Model] = {}
        self._loading = asyncio.Lock()

    async def model(self, name: str | None) -> Model:
        if not name:
            raise refusal("model", "is needed, since Ollama serves several")
        key = name.lower().removesuffix(":latest")
        if key not in self._models:
            async with self._loading:
                if key not in self._models:
                    self._models[key] = await compile_model(name, await self._files(name), self._hints.markers, None)
        return self._models[key]

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        for name in request.prompt_fields.keys() - {"continue_final_message", "add_generation_prompt"}:
            raise refusal(name, "is unknown to Ollama; leave it out")
        for name in request.template_options.keys() - {"enable_thinking", "reasoning_effort"}:
            raise refusal(f"chat_template_kwargs.{name}", "cannot reach Ollama's templates; leave it out")
        options = {**request.template_options, "tools": request.tools}
        return await self.encode(model, await self._render(model.name, request.messages, options, _options(request)))

    async def encode(self, model: Model, text: str) -> Prompt:
        tail = text[-_PROMPT_TAIL:]
        ids = model.format.files.vocabulary.encode(tail.encode())
        return Prompt(ids, len(ids) * len(text) // max(len(tail), 1), text)

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        return await self.encode(model, prompt if isinstance(prompt, str) else _decode(model, prompt))

    async def generate(self, job: Job, call: Call, receive: Callable[[Chunk], Awaitable[bool]]) -> bool:
        for name in job.request.constraint.keys() - {"response_format"}:
            raise refusal(name, "is unknown to Ollama; use response_format")
        body = {
            "model": job.model.name,
            "prompt": call.prompt.text + _decode(job.model, call.generated),
            "raw": True,
            "think": False,  # Or it would take the markers out of the text.
            "format": job.schema() if call.constrained else None,
            "keep_alive": job.passed.get("keep_alive"),
            "options": combine({"num_predict": call.max_tokens}, _options(replace(job.request, passed=job.passed))),
        }
        encode, watched = job.model.format.files.vocabulary.encode, None
        if call.watched is not None:
            body |= {"logprobs": True, "top_logprobs": TOP_LOGPROBS}
            watched = _decode(job.model, [call.watched])

        def read(event: Json) -> Chunk:
            tokens = encode(event.get("response", "").encode())
            if tokens and (steps := event.get("logprobs")) and not event.get("done"):
                top = {each["token"]: each["logprob"] for each in steps[0].get("top_logprobs", [])}
                return Chunk(tokens, gaps=[gap_in(top, watched)] + [inf] * (len(tokens) - 1))
            if not event.get("done"):
                return Chunk(tokens)
            end = "length" if event.get("done_reason") == "length" else "stop"
            return Chunk(tokens, end, prompt_tokens=event.get("prompt_eval_count"))  # type: ignore[arg-type]

        return await self._generate(job, "/api/generate", body, read, receive)

    async def cap_fields(self, plan: Plan) -> Json:
        if plan.machine.policy.budget == 0:
            return {"reasoning_effort": "none"}
        if names_a_limit(plan.request) or plan.machine.report(plan.machine.start([])).budget is not None:
            raise HttpError(
                "Ollama has no thinking cap of its own, which this request needs; turn thinking off, "
                "or send thinking_budget -1 to go without a budget"
            )
        return {}

    async def _files(self, name: str) -> ModelFiles:
        shown = await self.client.json("/api/show", {"model": name, "verbose": True})
        if self._hints.tokenizer:
            files = await asyncio.to_thread(read_model, self._hints.tokenizer)
        else:
            files = await asyncio.to_thread(from_metadata, name, shown.get("model_info") or {})
        loop = asyncio.get_running_loop()

        def render(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
            """Its templates are Go's, so detection probes them through the server, from the compiling thread."""
            try:
                return asyncio.run_coroutine_threadsafe(self._render(name, messages, options, {}), loop).result()
            except HttpError as error:
                if error.status == 400:
                    raise FormatError(str(error)) from None
                raise

        # Detection tries only the switches that a template's source mentions.
        switches = " enable_thinking" if "thinking" in shown.get("capabilities", []) else ""
        levels = " reasoning_effort 'low' 'medium' 'high'" if ".ThinkLevel" in shown.get("template", "") else ""
        return replace(files, chat_template=f"{shown.get('template', '')} {switches}{levels}", renderer=render)

    async def _render(
        self, name: str, messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any], runner_options: Json
    ) -> str:
        body = {
            "model": name,
            "messages": [_message(template_form(dict(message))) for message in messages],
            "tools": options.get("tools") or None,
            "think": options.get("reasoning_effort", options.get("enable_thinking")),
            "options": runner_options,  # The same as for generating, or the model would be loaded twice.
            "stream": False,
            "_debug_render_only": True,
        }
        return str((await self.client.json("/api/chat", body))["_debug_info"]["rendered_template"])


def _message(message: Json) -> Json:
    return message | {"thinking": message.get("reasoning_content") or message.get("reasoning") or ""}


def _options(request: Request) -> Json:
    """Ollama ignores an option that it does not know, so we refuse it."""
    passed = {name.replace("repetition_", "repeat_"): value for name, value in request.passed.items()}
    native = passed.pop("options", {})
    for name in passed.keys() - _OPTIONS - LABELS - {"keep_alive"}:
        raise refusal(name, "is unknown to Ollama; leave it out")
    if not isinstance(native, dict) or "stop" in native:
        raise refusal("options", "must be an object, with any stop strings in the request's own stop field")
    return native | {name: value for name, value in passed.items() if name in _OPTIONS}


def _decode(model: Model, tokens: list[int]) -> str:
    pieces = model.format.files.vocabulary.pieces
    return b"".join(pieces[token] for token in tokens).decode(errors="replace")
