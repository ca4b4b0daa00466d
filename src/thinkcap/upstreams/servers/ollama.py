"""Ollama, which takes and returns only text."""

import asyncio
from math import inf
from typing import Any, TypedDict

from thinkcap.chat.form import CONTINUE
from thinkcap.chat.generation import Chunk, End, GenerateRequest, NativeBudget, Prompt, TextPrompt
from thinkcap.chat.logprobs import read_step
from thinkcap.chat.request import Json, Request
from thinkcap.core import ModelError, Policy, Token, UpstreamError, Vocabulary, refusal
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.gguf import from_metadata
from thinkcap.formats.load import read_model
from thinkcap.models.model import Model
from thinkcap.upstreams.base import LABELS, Job, Receive, combine, refuse_unknown
from thinkcap.upstreams.http import shaped
from thinkcap.upstreams.local_prompt import server_rendered, template_form
from thinkcap.upstreams.servers.backend import Backend
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.shapes import Count, Step
from thinkcap.upstreams.servers.text import decode, text_prompt

_MOST_REPEATS = 30  # It gives up on a model that writes one token more often in a row.
_FIELDS = {"keep_alive", "truncate", "shift", "runner"}  # Its own, beside the options.
_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
}


class _Debug(TypedDict):
    rendered_template: str


class _Rendered(TypedDict, total=False):
    _debug_info: _Debug


_Tokenizer = TypedDict(
    "_Tokenizer",
    {"tokenizer.ggml.tokens": list[str] | None, "tokenizer.ggml.token_type": list[int] | None},
    total=False,
)


class _Tag(TypedDict):
    name: str
    digest: str


class _Tags(TypedDict):
    models: list[_Tag]


class _Shown(TypedDict, total=False):
    template: str
    capabilities: list[str] | None
    remote_host: str
    model_info: dict[str, Any] | None


class _Event(TypedDict, total=False):
    response: str
    logprobs: list[Step] | None
    done: bool
    done_reason: str
    prompt_eval_count: Count
    prompt_eval_cached_count: Count


class Ollama(Backend):
    name, assumed = "Ollama", Learned(token_ids=False, takes_bans=False, checks_text=False)
    lifetime = inf  # A probe without a client's `num_ctx` would make it load the model again.

    async def answers(self) -> bool:
        """Others serve /api/version too."""
        return await self.http.if_served("/api/show", {"model": self.card["id"]}, dict) is not None

    async def _read_model(self) -> Model:
        shown = await self.http.json("/api/show", {"model": self.card["id"], "verbose": True}, _Shown)
        if shown.get("remote_host"):
            raise ModelError(
                f"{self.card['id']} runs in Ollama's cloud, where no thought can be cut; pull a local model"
            )
        switches = " enable_thinking" if "thinking" in (shown.get("capabilities") or []) else ""
        levels = " reasoning_effort 'low' 'medium' 'high'" if ".ThinkLevel" in shown.get("template", "") else ""
        mentions = f"{shown.get('template', '')} {switches}{levels}"
        files = server_rendered(await self._files(shown.get("model_info") or {}), mentions, self._render)
        return await self._compile(files, None)

    async def _files(self, metadata: Json) -> ModelFiles:
        if self._hints.tokenizer:
            return await asyncio.to_thread(read_model, self._hints.tokenizer)
        if not shaped(metadata, _Tokenizer, "/api/show").get("tokenizer.ggml.tokens"):
            why = f"Ollama shows no vocabulary for {self.card['id']}, as for all its MLX models; name its tokenizer"
            raise ModelError(why, settings=("tokenizer",))
        return await asyncio.to_thread(from_metadata, self.card["id"], metadata)

    async def _probe_steering(self) -> None:
        await self._look_for_markers(can_force=False)

    async def _identify(self) -> object:
        tags = await self.http.if_served("/api/tags", None, _Tags)
        return [tag["digest"] for tag in tags["models"] if tag["name"] == self.card["id"]] if tags else None

    async def _chat_prompt(self, model: Model, request: Request) -> Prompt:
        refuse_unknown(request.prompt_fields, {*CONTINUE}, "is unknown to Ollama; leave it out")
        known, why = {"enable_thinking", "reasoning_effort"}, "cannot reach Ollama's templates; leave it out"
        refuse_unknown(request.template_options, known, why, prefix="chat_template_kwargs.")
        options = {**request.template_options, "tools": request.tools}
        return text_prompt(model, await self._render(request.messages, options, request.upstream_fields))

    async def encode(self, model: Model, text: str) -> Prompt:
        return text_prompt(model, text)

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        assert isinstance(call.prompt, TextPrompt)
        refuse_unknown(job.request.constraint, {"response_format"}, "is unknown to Ollama; use response_format")
        body = {
            "model": job.model.name,
            "prompt": call.prompt.text + decode(job.model, call.generated),
            "raw": True,
            "think": False,  # Or it would take the markers out of the text.
            "format": job.schema() if call.constrained else None,
            **_fields(job.request.upstream_fields),
            "options": combine({"num_predict": call.max_tokens}, _options(job.upstream_fields(call.greedy))),
        }
        if call.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": call.logprobs}
        reader, wanted = _Reader(job.model.format.files.vocabulary), True

        async def receive_noting(chunk: Chunk) -> bool:
            nonlocal wanted
            return (wanted := await receive(chunk))

        try:
            ended = await self._stream(job, "/api/generate", body, _Event, reader.read, receive_noting)
        except UpstreamError as error:
            if "token repeat limit" not in str(error):  # Newer versions say so, where older ones only stop.
                raise
        else:
            if ended or not wanted or reader.repeats < _MOST_REPEATS:
                return ended
        await receive(Chunk([], "loop"))
        return True

    def _own_cap(self, budget: int, message: str | None) -> NativeBudget:
        return NativeBudget({"reasoning_effort": "none"}, holds=True)

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        template = self.model.format.template
        if policy.ceiling == 0 and template and template.switch.off:
            return self._own_cap(0, None)
        return NativeBudget(why_not="it can only turn thinking on or off")

    async def parses_reasoning(self) -> bool:
        return True

    async def _render(self, messages: list[Json], options: Json, passed: Json | None = None) -> str:
        body = {
            "model": self.card["id"],
            "messages": [_message(template_form(message)) for message in messages],
            "tools": options.get("tools") or None,
            "think": options.get("reasoning_effort", options.get("enable_thinking")),
            **_fields(passed or {}),
            "options": _options(passed or {}),  # The same as for generating, or the model would be loaded twice.
            "stream": False,
            "_debug_render_only": True,
        }
        if not (debug := (await self.http.json("/api/chat", body, _Rendered)).get("_debug_info")):
            raise ModelError("this Ollama cannot show the prompt that it makes of a chat; upgrade it")
        return debug["rendered_template"]


class _Reader:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.repeats = 0
        self._vocabulary, self._last = vocabulary, ""

    def read(self, event: _Event) -> Chunk:
        text, vocabulary = event.get("response", ""), self._vocabulary
        self.repeats, self._last = (self.repeats + 1 if text.strip() == self._last else 0), text.strip()
        tokens = [token for step in event.get("logprobs") or () for token in read_step(step, vocabulary)]
        if (
            b"".join(vocabulary.piece(token.id) for token in tokens) != text.encode()
        ):  # None were asked for, or held back.
            tokens = [*map(Token, vocabulary.encode(text.encode()))]
        if not event.get("done"):
            return Chunk(tokens, text=text)
        counted, cached = event.get("prompt_eval_count"), event.get("prompt_eval_cached_count")
        end: End = "length" if event.get("done_reason") == "length" else "stop"
        return Chunk(tokens, end, text=text, prompt_tokens=counted, cached_tokens=cached)


def _message(message: Json) -> Json:
    return message | {"thinking": message.get("reasoning_content") or message.get("reasoning") or ""}


def _fields(passed: Json) -> Json:
    return {name: value for name, value in passed.items() if name in _FIELDS}


def _options(given: Json) -> Json:
    """Ollama ignores an option that it does not know, so we refuse it."""
    passed = {name.replace("repetition_", "repeat_"): value for name, value in given.items()}
    native = passed.pop("options", {})
    refuse_unknown(passed, {*_OPTIONS, *LABELS, *_FIELDS}, "is unknown to Ollama; leave it out")
    if not isinstance(native, dict) or "stop" in native:
        raise refusal("options", "must be an object, with any stop strings in the request's own stop field")
    return native | {name: value for name, value in passed.items() if name in _OPTIONS}
