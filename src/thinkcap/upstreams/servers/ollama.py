"""Ollama, which takes and returns only text."""

import asyncio
import re
from ast import literal_eval
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any, TypedDict

from thinkcap.chat.generation import Chunk, End, GenerateRequest, NativeBudget, Prompt, TextPrompt
from thinkcap.chat.images import escaped, inline_images, with_markers, without_markers
from thinkcap.chat.logprobs import read_step
from thinkcap.chat.request import Json, Request
from thinkcap.core import ModelError, Policy, Token, UpstreamError, Vocabulary, refusal
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.gguf import from_metadata
from thinkcap.formats.load import read_model
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Job, Receive, combine
from thinkcap.upstreams.http import shaped
from thinkcap.upstreams.local_prompt import server_rendered
from thinkcap.upstreams.servers.backend import Backend
from thinkcap.upstreams.servers.chat_route import ReceiveEvents
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.ollama_chat import Event, as_chat_event, chat_body, options, own_fields
from thinkcap.upstreams.servers.shapes import Count
from thinkcap.upstreams.servers.text import decode, text_prompt

# The second is from models that Ollama leaves to llama-server to render.
IMAGE_MARKER = re.compile(r"\[img-(\d+)\]|<__ollama_media_\d+_\d+__>")
# A Modelfile's parameters, as Go prints them. Python reads its quoted strings and its numbers alike.
_STOP = re.compile(r'^stop +(".*")$', re.MULTILINE)
_NUM_PREDICT = re.compile(r"^num_predict +(\d[\d.e+]*)$", re.MULTILINE)
_RECURRENT_LAYER = re.compile(r"\.(?:ssm|shortconv|wkv)\.")  # In the keys of a GGUF file.
_MOST_REPEATS = 30  # It gives up on a model that writes one token more often in a row.
# A client that leaves at a call's last token can hang Ollama 0.24 for good. So near the end, a call is read out.
_TOKENS_READ_OUT = 8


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


class Ollama(Backend):
    name, assumed = "Ollama", Learned(token_ids=False, takes_bans=False, checks_text=False, images=True)
    lifetime = inf  # A probe without a client's `num_ctx` would make it load the model again.

    async def answers(self) -> bool:
        """Others serve /api/version too."""
        return await self.http.if_served("/api/show", {"model": self.card["id"]}, dict) is not None

    async def _read_model(self) -> Model:
        shown = await self.http.json("/api/show", {"model": self.card["id"], "verbose": True}, _Shown)
        self._thinks = "thinking" in (shown.get("capabilities") or [])
        has_vocabulary = shaped(shown.get("model_info") or {}, _Tokenizer, "/api/show").get("tokenizer.ggml.tokens")
        if (is_remote := bool(shown.get("remote_host"))) or not (has_vocabulary or self._hints.tokenizer):
            why = "it runs in Ollama's cloud" if is_remote else "Ollama shows no vocabulary for it (see --tokenizer)"
            self.assumed = replace(self.assumed, images=False, is_billed=is_remote, unsteerable_reason=why)
            return Model.unknown(self.card["id"], self._hints.markers)
        switches = " enable_thinking" if self._thinks else ""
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
        variables = {**request.template_options, "tools": request.tools}
        if not (images := inline_images(request.messages)):
            return text_prompt(model, await self._render(request.messages, variables, request.upstream_fields))
        self._refuse_unless_it_sees()
        messages, variables = escaped(request.messages, IMAGE_MARKER), escaped(variables, IMAGE_MARKER)
        debug = await self._debug_render(messages, variables, request.upstream_fields)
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
        passed = job.upstream_fields(call.greedy)
        body = {
            "model": job.model.name,
            **self._prompt_fields(job.model, call, passed.pop("images", None) if job.request.prompts else None),
            "raw": True,
            "think": False,  # Or it would take the markers out of the text.
            "format": job.schema() if call.constrained else None,
            **own_fields(job.request.upstream_fields),
            "options": combine({"num_predict": call.max_tokens, "stop": self._stop_tokens}, options(passed)),
        }
        if call.logprobs is not None:
            body |= {"logprobs": True, "top_logprobs": call.logprobs}
        reader, wanted, left = _Reader(job.model.format.files.vocabulary), True, call.max_tokens

        async def receive_noting(chunk: Chunk) -> bool:
            nonlocal wanted, left
            wanted, left = wanted and await receive(chunk), left - len(chunk.tokens)
            return wanted or left <= _TOKENS_READ_OUT

        try:
            ended = await self._stream(job, "/api/generate", body, Event, reader.read, receive_noting)
        except UpstreamError as error:
            if "token repeat limit" not in str(error):  # Newer versions say so, where older ones only stop.
                raise
        else:
            if ended or not wanted or reader.repeats < _MOST_REPEATS:
                return ended
        await receive(Chunk([], "loop"))
        return True

    async def _look_for_thought(self) -> None:
        if self._thinks:  # Any other model is not loaded just to be asked.
            await super()._look_for_thought()

    async def _post_chat(self, body: Json, headers: Mapping[str, str], receive: ReceiveEvents) -> bool:
        numbers = count()

        async def translate(events: list[Event]) -> bool:
            return await receive([as_chat_event(event, numbers) for event in events])

        return await self.http.stream("/api/chat", chat_body(body), Event, headers, translate)

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        return NativeBudget(why_not="it can only turn thinking on or off")

    async def parses_reasoning(self) -> bool:
        return True

    async def _render(self, messages: list[Json], variables: Json, passed: Json | None = None) -> str:
        return (await self._debug_render(messages, variables, passed or {}))["rendered_template"]

    async def _debug_render(self, messages: list[Json], variables: Json, passed: Json) -> _Debug:
        # The options are the same as for generating, or the model would be loaded twice.
        chat = {"model": self.card["id"], "messages": messages, "tools": variables.get("tools")}
        body = chat_body(passed | chat | {"chat_template_kwargs": variables})
        body |= {"stream": False, "_debug_render_only": True}
        if not (debug := (await self.http.json("/api/chat", body, _Rendered)).get("_debug_info")):
            raise ModelError("this Ollama cannot show the prompt that it makes of a chat; upgrade it")
        return debug


class _Reader:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.repeats = 0
        self._vocabulary, self._last = vocabulary, ""

    def read(self, event: Event) -> Chunk:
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


def _bos(model: Model) -> str:
    return model.format.files.special_tokens.get("bos_token", "")
