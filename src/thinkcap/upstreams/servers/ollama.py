"""Ollama, which takes and returns only text."""

import asyncio
import re
from ast import literal_eval
from dataclasses import replace
from math import inf
from typing import Any, TypedDict

from thinkcap.chat.form import CONTINUE
from thinkcap.chat.generation import Chunk, End, GenerateRequest, NativeBudget, Prompt, TextPrompt
from thinkcap.chat.images import escaped, inline_images, with_markers, without_markers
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

# The second is from models that Ollama leaves to llama-server to render.
IMAGE_MARKER = re.compile(r"\[img-(\d+)\]|<__ollama_media_\d+_\d+__>")
# A Modelfile's parameters, as Go prints them. Python reads its quoted strings and its numbers alike.
_STOP = re.compile(r'^stop +(".*")$', re.MULTILINE)
_NUM_PREDICT = re.compile(r"^num_predict +(\d[\d.e+]*)$", re.MULTILINE)
_RECURRENT_LAYER = re.compile(r"\.(?:ssm|shortconv|wkv)\.")  # In the keys of a GGUF file.
_MOST_REPEATS = 30  # It gives up on a model that writes one token more often in a row.
_FIELDS = {"keep_alive", "truncate", "shift", "runner"}  # Its own, beside the options.
_OPTIONS = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "seed", "num_ctx"),
    *("presence_penalty", "frequency_penalty", "repeat_penalty", "repeat_last_n"),
}


class _Text(TypedDict):
    rendered_template: str


class _Debug(_Text, total=False):
    image_count: Count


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
    parameters: str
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
    name, assumed = "Ollama", Learned(token_ids=False, takes_bans=False, checks_text=False, images=True)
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
        self._sees_images = "vision" in (shown.get("capabilities") or [])
        parameters, vocabulary = shown.get("parameters", ""), files.vocabulary
        stops = [literal_eval(quoted) for quoted in _STOP.findall(parameters)]
        # One with an added token ends the turn. Plain words are looked for in the answer alone, as a request's are.
        self._stop_tokens = [text for text in stops if vocabulary.added.keys() & vocabulary.split(text.encode())]
        return replace(
            await self._compile(files, None),
            is_recurrent=any(map(_RECURRENT_LAYER.search, shown.get("model_info") or {})),
            default_stop=tuple(text for text in stops if text not in self._stop_tokens),
            default_tokens=next((int(float(number)) for number in _NUM_PREDICT.findall(parameters)), None),
        )

    async def _files(self, metadata: Json) -> ModelFiles:
        if self._hints.tokenizer:
            return await asyncio.to_thread(read_model, self._hints.tokenizer)
        if not shaped(metadata, _Tokenizer, "/api/show").get("tokenizer.ggml.tokens"):
            why = f"Ollama shows no vocabulary for {self.card['id']}, as for all its MLX models; name its tokenizer"
            raise ModelError(why, settings=("tokenizer",))
        return await asyncio.to_thread(from_metadata, self.card["id"], metadata)

    async def _probe_steering(self) -> None:
        # Raw mode adds a BOS even to a prompt that has one.
        bos, prompt = _bos(self.model), await self._sample_prompt()
        if bos and isinstance(prompt, TextPrompt) and prompt.text.startswith(bos):
            read = await self._probe(GenerateRequest(text_prompt(self.model, bos), [], 1))
            self._learn(adds_bos=read.prompt_tokens == 2)
        await self._look_for_markers(can_force=False)

    async def _identify(self) -> object:
        tags = await self.http.if_served("/api/tags", None, _Tags)
        return [tag["digest"] for tag in tags["models"] if tag["name"] == self.card["id"]] if tags else None

    async def _chat_prompt(self, model: Model, request: Request) -> Prompt:
        refuse_unknown(request.prompt_fields, {*CONTINUE}, "is unknown to Ollama; leave it out")
        known, why = {"enable_thinking", "reasoning_effort"}, "cannot reach Ollama's templates; leave it out"
        refuse_unknown(request.template_options, known, why, prefix="chat_template_kwargs.")
        options = {**request.template_options, "tools": request.tools}
        if not (images := inline_images(request.messages)):
            return text_prompt(model, await self._render(request.messages, options, request.upstream_fields))
        self._refuse_unless_it_sees()
        messages, options = escaped(request.messages, IMAGE_MARKER), escaped(options, IMAGE_MARKER)
        debug = await self._debug_render(messages, options, request.upstream_fields)
        kept = images[len(images) - debug.get("image_count", 0) :]  # It drops the first messages to fit the context.
        return text_prompt(model, *without_markers(debug["rendered_template"], IMAGE_MARKER, kept))

    def _refuse_unless_it_sees(self) -> None:
        """Some versions would drop the images, and answer as if there were none."""
        if not self._sees_images:
            raise refusal("model", f"{self.card['id']} does not take images; leave them out, or use a vision model")

    def _prompt_fields(self, model: Model, call: GenerateRequest, own_images: list[str] | None) -> Json:
        """`own_images` are those of a request to /api/generate, whose prompt has its markers already."""
        prompt = call.prompt
        assert isinstance(prompt, TextPrompt)
        text = prompt.text + decode(model, call.generated)
        if prompt.images:
            text = with_markers(text, prompt.images, IMAGE_MARKER, "[img-{}]".format)
        if images := [image.base64 for image in prompt.images] or own_images:
            self._refuse_unless_it_sees()
        return {"prompt": text.removeprefix(_bos(model)) if self.learned.adds_bos else text, "images": images}

    async def encode(self, model: Model, text: str) -> Prompt:
        return text_prompt(model, text)

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        refuse_unknown(job.request.constraint, {"response_format"}, "is unknown to Ollama; use response_format")
        passed = job.upstream_fields(call.greedy)
        body = {
            "model": job.model.name,
            **self._prompt_fields(job.model, call, passed.pop("images", None) if job.request.prompts else None),
            "raw": True,
            "think": False,  # Or it would take the markers out of the text.
            "format": job.schema() if call.constrained else None,
            **_fields(job.request.upstream_fields),
            "options": combine({"num_predict": call.max_tokens, "stop": self._stop_tokens}, _options(passed)),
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
        return (await self._debug_render(messages, options, passed or {}))["rendered_template"]

    async def _debug_render(self, messages: list[Json], options: Json, passed: Json) -> _Debug:
        body = {
            "model": self.card["id"],
            "messages": [*map(_message, messages)],
            "tools": options.get("tools") or None,
            "think": options.get("reasoning_effort", options.get("enable_thinking")),
            **_fields(passed),
            "options": _options(passed),  # The same as for generating, or the model would be loaded twice.
            "stream": False,
            "_debug_render_only": True,
        }
        if not (debug := (await self.http.json("/api/chat", body, _Rendered)).get("_debug_info")):
            raise ModelError("this Ollama cannot show the prompt that it makes of a chat; upgrade it")
        return debug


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
    thought, images = message.get("reasoning_content") or message.get("reasoning") or "", inline_images([message])
    return template_form(message) | {"thinking": thought} | ({"images": images} if images else {})


def _bos(model: Model) -> str:
    return model.format.files.special_tokens.get("bos_token", "")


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
