"""Ollama, which takes and returns only text. Its text is spelled back into tokens, so counts can be a little off."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from thinkcap.core import BudgetError, FormatError, Token, UpstreamError, Vocabulary, refusal
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.gguf import from_metadata
from thinkcap.formats.load import read_model
from thinkcap.session.call import Call, Chunk, Prompt
from thinkcap.session.chat_form import CONTINUE
from thinkcap.session.logprobs import read_step
from thinkcap.session.model import Model
from thinkcap.session.plan import Plan
from thinkcap.session.request import Json, Request
from thinkcap.upstreams.base import LABELS, Cap, Capabilities, Job, Receive, combine, compile_model, refuse_unknown
from thinkcap.upstreams.local_prompt import template_form
from thinkcap.upstreams.server import Server

_PROMPT_TAIL = 16384  # Characters in which the current turn is looked for.
_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
}


class Ollama(Server):
    name, can = "Ollama", Capabilities(token_ids=False)

    async def load(self) -> None:
        self._models: dict[str, Model] = {}
        self._loading = asyncio.Lock()

    async def model(self, name: str | None) -> Model:
        if not name:
            if len(cards := await self.cards()) != 1:
                raise refusal("model", "is needed, since Ollama serves several")
            name = str(cards[0]["id"])
        key = name.lower().removesuffix(":latest")
        if key not in self._models:
            async with self._loading:
                if key not in self._models:
                    self._models[key] = await compile_model(key, await self._files(name), self._hints.markers, None)
        return replace(self._models[key], name=name)

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        refuse_unknown(request.prompt_fields, {*CONTINUE}, "is unknown to Ollama; leave it out")
        known, why = {"enable_thinking", "reasoning_effort"}, "cannot reach Ollama's templates; leave it out"
        refuse_unknown(request.template_options, known, why, prefix="chat_template_kwargs.")
        options = {**request.template_options, "tools": request.tools}
        return await self.encode(
            model, await self._render(model.name, request.messages, options, _options(request.passed))
        )

    async def encode(self, model: Model, text: str) -> Prompt:
        tail = text[-_PROMPT_TAIL:]
        ids = model.format.files.vocabulary.encode(tail.encode())
        return Prompt(ids, len(ids) * len(text) // max(len(tail), 1), text)

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        return await self.encode(model, prompt if isinstance(prompt, str) else _decode(model, prompt))

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        refuse_unknown(job.request.constraint, {"response_format"}, "is unknown to Ollama; use response_format")
        body = {
            "model": job.model.name,
            "prompt": call.prompt.text + _decode(job.model, call.generated),
            "raw": True,
            "think": False,  # Or it would take the markers out of the text.
            "format": job.schema() if call.constrained else None,
            "keep_alive": job.request.passed.get("keep_alive"),
            "options": combine({"num_predict": call.max_tokens}, _options(job.passed(call.greedy))),
        }
        if call.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": call.logprobs}
        read = partial(_read, job.model.format.files.vocabulary)
        return await self._generate(job, "/api/generate", body, read, receive)

    async def cap(self, plan: Plan) -> Cap:
        if plan.machine.policy.ceiling == 0:
            return Cap({"reasoning_effort": "none"})
        if plan.request.thinking.names_a_limit or plan.machine.report(plan.machine.start([])).budget is not None:
            raise BudgetError(
                "Ollama has no thinking cap of its own, which this request needs; turn thinking off, "
                "or send thinking_budget -1 to go without a budget"
            )
        return Cap()

    async def _files(self, name: str) -> ModelFiles:
        shown = await self.http.json("/api/show", {"model": name, "verbose": True})
        if self._hints.tokenizer:
            files = await asyncio.to_thread(read_model, self._hints.tokenizer)
        else:
            files = await asyncio.to_thread(from_metadata, name, shown.get("model_info") or {})
        loop = asyncio.get_running_loop()

        def render(messages: Sequence[Mapping[str, Any]], options: Mapping[str, Any]) -> str:
            """Its templates are Go's, so detection probes them through the server, from the compiling thread."""
            try:
                return asyncio.run_coroutine_threadsafe(self._render(name, messages, options, {}), loop).result()
            except UpstreamError as error:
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
        return str((await self.http.json("/api/chat", body))["_debug_info"]["rendered_template"])


def _read(vocabulary: Vocabulary, event: Json) -> Chunk:
    text = event.get("response", "").encode()
    tokens = [token for step in event.get("logprobs") or () for token in read_step(step, vocabulary)]
    if b"".join(vocabulary.piece(token.id) for token in tokens) != text:  # None were asked for, or some were held back.
        tokens = [*map(Token, vocabulary.encode(text))]
    if not event.get("done"):
        return Chunk(tokens)
    cut_short = event.get("done_reason") == "length"
    return Chunk(tokens, "length" if cut_short else "stop", prompt_tokens=event.get("prompt_eval_count"))


def _message(message: Json) -> Json:
    return message | {"thinking": message.get("reasoning_content") or message.get("reasoning") or ""}


def _options(given: Json) -> Json:
    """Ollama ignores an option that it does not know, so we refuse it."""
    passed = {name.replace("repetition_", "repeat_"): value for name, value in given.items()}
    native = passed.pop("options", {})
    refuse_unknown(passed, {*_OPTIONS, *LABELS, "keep_alive"}, "is unknown to Ollama; leave it out")
    if not isinstance(native, dict) or "stop" in native:
        raise refusal("options", "must be an object, with any stop strings in the request's own stop field")
    return native | {name: value for name, value in passed.items() if name in _OPTIONS}


def _decode(model: Model, tokens: list[int]) -> str:
    pieces = model.format.files.vocabulary.pieces
    return b"".join(pieces[token] for token in tokens).decode(errors="replace")
