"""llama.cpp's server."""

import asyncio
import re
import string
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, Any, TypedDict, TypeVar
from urllib.parse import quote

from msgspec import Meta

from thinkcap.chat.generation import GenerateRequest, NativeBudget, Prompt, TextPrompt, TokenPrompt
from thinkcap.chat.images import escaped, inline_images, with_markers, without_markers
from thinkcap.chat.request import Json, Request
from thinkcap.core import Fault, Feature, ModelError, UpstreamError, Vocabulary, refusal
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.load import read_model
from thinkcap.formats.text import Splitter
from thinkcap.models.model import Model
from thinkcap.upstreams.base import PROBE_HEADERS, Job, Receive, combine
from thinkcap.upstreams.servers.backend import PROBE_TOKENS, SENTENCE, Backend
from thinkcap.upstreams.servers.llama_cpp_stream import Event, Reader
from thinkcap.upstreams.servers.shapes import Byte, Count, Tokenized
from thinkcap.upstreams.servers.text import decode, text_prompt

_LONGEST_WAIT = 1.0
_ANY_TEXT = [*string.printable]  # As stop strings, they end a reply at once.
# With a recurrent model, older builds abort on a prompt that is exactly what they hold, as after a call for one token.
_UNCACHED = {"cache_prompt": False}

Reply = TypeVar("Reply")


class _Settings(TypedDict):
    n_ctx: Count


class _Required(TypedDict):
    chat_template: str
    default_generation_settings: _Settings


class _Rendered(TypedDict):
    prompt: str


class _Detokenized(TypedDict):
    content: str


class _Piece(TypedDict):
    id: Count
    bytes: list[Byte]


class _Pieces(TypedDict, total=False):
    top_logprobs: list[_Piece]


class _Bias(TypedDict):
    token: Count
    bias: float | None


class _Applied(TypedDict, total=False):
    logit_bias: list[_Bias]
    n_predict: int
    stop: list[str]


class _Props(_Required, total=False):
    model_path: str
    total_slots: Count
    bos_token: str
    eos_token: str


class _Media(TypedDict):
    media_marker: Annotated[str, Meta(min_length=2)]


class _Counted(TypedDict):
    input_tokens: Count


class _Evaluated(TypedDict):
    tokens_evaluated: Count


class _Vocabulary(TypedDict, total=False):
    completion_probabilities: list[_Pieces]
    generation_settings: _Applied


class _Ended(TypedDict):
    generation_settings: _Applied


_Verbose = TypedDict("_Verbose", {"__verbose": _Ended})


class LlamaCpp(Backend):
    """Every request names its model, which the router needs and a lone server passes over."""

    name = "llama.cpp"
    _operators_biases: Sequence[list[int | float]] = ()

    async def answers(self) -> bool:
        return await self.http.if_served(self._props_route, None, _Props) is not None

    @property
    def _props_route(self) -> str:
        return f"/props?model={quote(self.card['id'], safe='')}"

    async def _read_model(self) -> Model:
        props = await self.http.json(self._props_route, None, _Props)
        if self._hints.tokenizer:
            files = await asyncio.to_thread(read_model, self._hints.tokenizer)
        else:
            files = await self._read_files(props)
        # The last position of a slot is never generated into.
        self.model = await self._compile(files, props["default_generation_settings"]["n_ctx"] - 1)
        if SENTENCE not in decode(self.model, (await self.encode(self.model, SENTENCE)).last_ids):
            raise self._wrong_tokenizer()
        return replace(self.model, default_budget=_operators_budget(self.card))

    async def _read_slots(self) -> None:
        self._learn(slots=(await self.http.json(self._props_route, None, _Props)).get("total_slots"))

    async def _probe_steering(self) -> None:
        self._learn(images=await self.http.if_served(self._props_route, None, _Media) is not None)
        await self._read_chat_defaults()
        self.model = replace(self.model, is_recurrent=await self._returns_to_checkpoints())

    async def _read_chat_defaults(self) -> None:
        """Only a reply shows `-n`, `--logit-bias`, and the stop strings that the chat route adds."""
        applied, brief = _Applied(), {"model": self.card["id"], "stop": _ANY_TEXT, **_UNCACHED}
        chat = brief | {"messages": [{"role": "user", "content": SENTENCE}], "verbose": True}
        if verbose := await self._unless_refused("/v1/chat/completions", chat, _Verbose, PROBE_HEADERS):
            applied = verbose["__verbose"]["generation_settings"]
        elif plain := await self._unless_refused("/completion", brief | {"prompt": SENTENCE}, _Ended, PROBE_HEADERS):
            applied = plain["generation_settings"]  # Older builds are verbose only if the operator says so.
        self._operators_biases = [
            [each["token"], False if each["bias"] is None else each["bias"]] for each in applied.get("logit_bias", ())
        ]
        self.model = replace(
            self.model,
            default_tokens=max(applied.get("n_predict", 0), 0) or None,
            turn_ends=tuple(text for text in applied.get("stop", ()) if text not in _ANY_TEXT),
        )

    async def _returns_to_checkpoints(self) -> bool:
        """Whether it loses more of its cache than it must, when it goes on from the middle of what it wrote."""
        # Some builds make no checkpoint in the first 64 tokens.
        prompt = await self.encode(self.model, f"{SENTENCE} " * 6)
        written = await self._probe(GenerateRequest(prompt, [], 3 * PROBE_TOKENS), ignore_eos=True)
        kept = [token.id for token in written.tokens[:PROBE_TOKENS]]
        cached = (await self._probe(GenerateRequest(prompt, kept, PROBE_TOKENS), ignore_eos=True)).cached_tokens
        return bool(cached and cached < prompt.tokens)

    async def _identify(self) -> object:
        props = self.http.json(self._props_route, None, _Props)
        return await asyncio.gather(props, self.encode(self.model, self._sample_text(self.model)))

    async def _chat_prompt(self, model: Model, request: Request) -> Prompt:
        chat = self._chat_fields(model, request)
        if not (images := inline_images(request.messages)):
            return await self.encode(model, (await self.http.json("/apply-template", chat, _Rendered))["prompt"])
        marker = re.compile(re.escape(await self._media_marker()))
        chat = escaped(chat, marker)
        rendered = (await self.http.json("/apply-template", chat, _Rendered))["prompt"]
        prompt = text_prompt(model, *without_markers(rendered, marker, images))
        if len(prompt.images) < len(images):
            raise refusal("messages", "hold an image where the model's template shows none; put it in a user's message")
        return replace(prompt, tokens=await self._count(model, chat, prompt))

    async def _media_marker(self) -> str:
        """It is drawn at random whenever the server starts."""
        return (await self.http.json(self._props_route, None, _Media))["media_marker"]

    async def _count(self, model: Model, chat: Json, prompt: TextPrompt) -> int:
        if counted := await self._unless_refused("/v1/chat/completions/input_tokens", chat, _Counted):
            return counted["input_tokens"]
        # Older builds lack that route, and it fails on a broken image without saying why.
        # This one reads the prompt into the cache, where the first call finds it.
        body = {"model": model.name, "prompt": await self._prompt_field(model, prompt, []), "n_predict": 0}
        return (await self.http.json("/completion", body, _Evaluated))["tokens_evaluated"]

    async def _unless_refused(
        self, path: str, body: Json, shape: type[Reply], *headers: dict[str, str]
    ) -> Reply | None:
        """This server gives a 500 for much that it will not do."""
        try:
            return await self.http.json(path, body, shape, *headers)
        except UpstreamError as error:
            if error.kind not in (Fault.MISSING, Fault.REFUSED, Fault.FAILED):
                raise
            return None

    async def _prompt_field(self, model: Model, prompt: Prompt, generated: list[int]) -> object:
        """It takes images only beside text."""
        if isinstance(prompt, TokenPrompt):
            return prompt.json_with(generated)
        marker, text = await self._media_marker(), prompt.text + decode(model, generated)
        return {
            "prompt_string": with_markers(text, prompt.images, re.compile(re.escape(marker)), lambda _: marker),
            "multimodal_data": [image.base64 for image in prompt.images],
        }

    async def encode(self, model: Model, text: str) -> Prompt:
        body = {"model": model.name, "content": text, "add_special": True}
        ids = (await self.http.json("/tokenize", body, Tokenized))["tokens"]
        return TokenPrompt(ids)

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        passed = job.upstream_fields(call.greedy)
        if "repetition_penalty" in passed:
            passed["repeat_penalty"] = passed.pop("repetition_penalty")
        if call.ban or call.penalty or "logit_bias" in passed:  # Any biases in a request replace the operator's.
            biases = _bias_pairs(passed.get("logit_bias", [*self._operators_biases]))
            # It adds up the biases of one token.
            lowered = [[token, -call.penalty.amount] for token in call.penalty.ids] if call.penalty else []
            passed["logit_bias"] = biases + lowered + [[token, False] for token in call.ban]
        own = {
            "model": job.model.name,
            "prompt": await self._prompt_field(job.model, call.prompt, call.generated),
            "n_predict": call.max_tokens,
            "stream": True,
            "return_tokens": True,
            "timings_per_token": True,  # A call that is cancelled never sees the last event.
        }
        passed.pop("timings_per_token", None)
        if (constraint := _constraint(job)) and call.constrained:
            own |= constraint
        if call.logprobs is not None:
            own["n_probs"] = max(call.logprobs, 1)
        reader = Reader(job.model.format.files.vocabulary)
        return await self._stream(job, "/completion", combine(own, passed), Event, reader.read, receive)

    async def wait_after_cancel(self, seconds_per_token: float) -> None:
        """The server notices a closed connection a token or two later. Till then the slot with our cache is busy."""
        await asyncio.sleep(min(3 * seconds_per_token, _LONGEST_WAIT))

    def _own_cap(self, budget: int, message: str | None) -> NativeBudget:
        markers = self.model.format.table.markers
        # Its cap writes the bare end marker, after which models tend to make up a turn.
        message = (message or "") + markers.lead
        fields = {"reasoning_budget_tokens": budget, "thinking_budget_tokens": budget}
        return NativeBudget(fields | {"reasoning_budget_message": message}, Feature.MESSAGE, holds=True)

    async def _read_files(self, props: _Props) -> ModelFiles:
        """No route lists the vocabulary, but one token's probabilities do, each with its bytes."""
        everything = {"prompt": ".", "n_predict": 1, "n_probs": 1 << 24, "temperature": 0, "ignore_eos": True}
        own = {
            "model": self.card["id"],
            "logit_bias": [],
            **_UNCACHED,
        }  # Or the operator's bans would pass for the EOS set.
        reply = await self.http.json("/completion", everything | own, _Vocabulary, PROBE_HEADERS)
        steps = reply.get("completion_probabilities") or [{}]
        piece_of = {entry["id"]: bytes(entry["bytes"]) for entry in steps[0].get("top_logprobs", [])}
        if not piece_of or len(piece_of) <= max(piece_of) or b"\n" not in piece_of.values():
            raise ModelError(
                "this llama.cpp server does not show its vocabulary; name its GGUF file", settings=("tokenizer",)
            )
        special = [token for token, piece in piece_of.items() if not piece]
        piece_of |= await self._control_pieces(special, newline=next(n for n, p in piece_of.items() if p == b"\n"))

        pieces, is_tag = [piece_of[token] for token in range(len(piece_of))], Splitter([]).is_tag
        texts = {token: piece.decode(errors="replace") for token, piece in piece_of.items()}
        # Added tokens that show their text cannot be told from others, except that they look like tags.
        added = {text: token for token, text in texts.items() if is_tag(text)} | {texts[n]: n for n in special}
        # To ignore the EOS, it gives every id that it would stop at a bias of minus infinity, which is null in JSON.
        biases = reply.get("generation_settings", {}).get("logit_bias", [])
        stops_at = {each["token"] for each in biases if each["bias"] is None}.intersection(special)
        return ModelFiles(
            self.card["id"],
            Vocabulary(pieces, added, special),
            props["chat_template"],
            special_tokens={"bos_token": props.get("bos_token", ""), "eos_token": props.get("eos_token", "")},
            eos_token_ids=frozenset(
                stops_at | {token for text, token in added.items() if text == props.get("eos_token")}
            ),
        )

    async def _control_pieces(self, tokens: list[int], newline: int) -> dict[int, bytes]:
        """Control tokens show their text only when detokenised."""
        apart = [each for token in tokens for each in (token, newline)]
        texts = (await self._detokenize(apart)).split("\n")[:-1]
        if len(texts) != len(tokens):  # One of them holds a newline itself.
            texts = [await self._detokenize([token]) for token in tokens]
        return {token: text.encode() for token, text in zip(tokens, texts, strict=True)}

    async def _detokenize(self, tokens: list[int]) -> str:
        body = {"model": self.card["id"], "tokens": tokens}
        return (await self.http.json("/detokenize", body, _Detokenized))["content"]


def _operators_budget(card: Json) -> int | None:
    """Only the router shows the flags that a model was started with."""
    status = card.get("status")
    flags: Any = status.get("args") if isinstance(status, dict) else None
    given = [
        str(value) for flag, value in pairwise(flags if isinstance(flags, list) else ()) if flag == "--reasoning-budget"
    ]
    return int(given[-1]) if given and given[-1].isdecimal() else None


def _bias_pairs(biases: object) -> list[Any]:
    if isinstance(biases, dict):
        named = zip(map(str, biases), biases.values(), strict=True)
        return [[int(token) if token.isdecimal() and len(token) < 10 else token, bias] for token, bias in named]
    if not isinstance(biases, list):
        raise refusal("logit_bias", "must map token ids to numbers")
    return biases


def _constraint(job: Job) -> Json:
    fields = {name: value for name, value in job.request.constraint.items() if name != "response_format"}
    return fields if (schema := job.schema()) is None else fields | {"json_schema": schema}
