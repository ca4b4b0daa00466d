"""Any server with OpenAI's Completions route: on token ids if it takes and returns them, and otherwise on text."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Raw

from thinkcap.chat.form import schema_constraint
from thinkcap.chat.generation import Chunk, End, GenerateRequest, Prompt, TextPrompt, TokenPrompt
from thinkcap.chat.logprobs import best_first
from thinkcap.chat.request import Json, Request
from thinkcap.core import Candidate, Fault, ModelError, Token, UpstreamError, Vocabulary, refusal
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.hub import load_tokenizer
from thinkcap.formats.load import read_model
from thinkcap.formats.long_text import encode_in_slices
from thinkcap.models.efforts import UNSEEN_SOURCE
from thinkcap.models.model import Model
from thinkcap.upstreams.base import PROBE_HEADERS, PROBE_QUESTION, Job, Receive, combine
from thinkcap.upstreams.local_prompt import render, server_rendered
from thinkcap.upstreams.servers.backend import PROBE_TOKENS, SENTENCE, Backend
from thinkcap.upstreams.servers.chat_stream import finish_reason
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.shapes import CompletionEvent, CompletionLogprobs, Tokenized
from thinkcap.upstreams.servers.text import decode, text_prompt
from thinkcap.upstreams.servers.token_text import roughly_agrees

_BANNED = -100  # The strongest bias that OpenAI's API allows.
_MOST_BIASES = 1024  # More end vLLM's worker, and with it everyone's requests.
_TOKEN_ID = re.compile(r"token_id:(\d+)")
_SPECIAL_TOKENS_SHOWN = {"skip_special_tokens": False, "spaces_between_special_tokens": False}
_ROUTE = "/v1/completions"
_TEMPLATE_TOKENS = 3  # A chat template adds more than this to a prompt, and a tokenizer fewer.


class Completions(Backend):
    name, assumed = "an OpenAI-compatible server", Learned(token_ids=False)
    _ids_fields: ClassVar[Json] = {"return_token_ids": True}
    _logprobs_fields: ClassVar[Json] = {}
    _tokenize_route: str | None = None  # None too once it is found not to take a chat.
    _expects_ids: ClassVar[bool] = False  # Ids are tried first only where they cannot upset the server.
    _tokenizer: Any = None

    # Meeting the model.

    async def _read_model(self) -> Model:
        if not self._expects_ids:  # Before the tokenizer, so that nobody looks for one in vain.
            with self._needing_route():
                body = {"model": self.card["id"], "prompt": SENTENCE, "max_tokens": 1}
                await self.http.json(_ROUTE, body, dict, PROBE_HEADERS)
        self._source = self._hints.tokenizer or self._tokenizer_name()
        try:
            files = await asyncio.to_thread(read_model, self._source)
        except ModelError as error:
            cure = "" if self._hints.tokenizer else ". The server does not send its vocabulary, so name its tokenizer"
            raise ModelError(f"{error}{cure}", settings=("tokenizer",)) from error
        if self._tokenize_route and not await self._tokenizes(self._tokenize_route):
            self._tokenize_route = None
        if self._tokenize_route and not files.chat_template:  # The server has its own code for this model.
            files = server_rendered(files, UNSEEN_SOURCE, partial(self._render_there, files))
        self.model = await self._compile(files, await self._context_tokens() or files.context_tokens)
        if self._tokenize_route and SENTENCE not in decode(self.model, await self._sample_ids()):
            raise self._wrong_tokenizer()
        return self.model

    async def _tokenizes(self, route: str) -> bool:
        bodies: list[Json] = [{"messages": PROBE_QUESTION}, {"prompt": SENTENCE}]
        replies = [await self.http.if_served(route, {"model": self.card["id"], **body}, Tokenized) for body in bodies]
        return all(reply and reply["tokens"] for reply in replies)

    def _tokenizer_name(self) -> str:
        return str(self.card.get("root") or self.card["id"])

    async def _context_tokens(self) -> int | None:
        declared = self.card.get("max_model_len")
        return declared - 2 if isinstance(declared, int) and declared > 2 else None  # SGLang keeps back two.

    async def _identify(self) -> object:
        return self._tokenize_route and await self._sample_ids()

    async def _sample_ids(self) -> list[int]:
        return await self._tokenized({"model": self.card["id"], "prompt": self._sample_text(self.model)})

    @contextmanager
    def _needing_route(self) -> Iterator[None]:
        try:
            yield
        except UpstreamError as error:
            if error.kind is not Fault.MISSING:
                raise
            raise ModelError(f"it is not served on {_ROUTE}") from None

    async def _probe_steering(self) -> None:
        with self._needing_route():
            sample = (self._expects_ids and await self._sample_on_ids()) or await self._sample_on_text()
        returns_ids, vocabulary = self.learned.returns_ids, self.model.format.files.vocabulary
        self._learn(checks_text=returns_ids and bool(sample.text or self._tokenize_route))
        if returns_ids and not self._tokenize_route and not roughly_agrees(vocabulary, sample):
            raise self._wrong_tokenizer()
        if self.learned.token_ids:
            return
        prompt = await self._sample_prompt()
        if (sample.prompt_tokens or 0) > len(prompt.last_ids) + _TEMPLATE_TOKENS:  # As OpenRouter does.
            raise ModelError(f"{_ROUTE} puts a prompt into a chat template")
        self._learn(adds_bos=sample.prompt_tokens == len(prompt.last_ids) + 1)
        self._learn(logprobs=self.learned.logprobs and await self._has_logprobs(prompt))
        if not returns_ids:
            await self._look_for_markers(can_force=True)

    async def _sample_on_ids(self) -> Chunk | None:
        """None unless ids go in and come out."""
        if not (self._tokenize_route or self._tokenizer):
            if Path(self._source).is_file():  # A GGUF file holds a vocabulary, but nothing that tokenises exactly.
                return None
            self._tokenizer = await asyncio.to_thread(load_tokenizer, self._source)
        self._learn(token_ids=True)
        sample = await self._unless_refused(GenerateRequest(await self._sample_prompt(), [], PROBE_TOKENS))
        return sample if sample and _has_ids(sample) else None

    async def _sample_on_text(self) -> Chunk:
        """Each attempt asks less of the server."""
        self._learn(token_ids=False)
        call = GenerateRequest(await self._sample_prompt(), [], PROBE_TOKENS)
        if (sample := await self._unless_refused(call)) and _has_ids(sample):
            return sample
        self._learn(returns_ids=False)
        if sample and (sample := await self._unless_refused(call)):
            return sample
        self._learn(takes_extras=False)
        return await self._probe(call)

    async def _has_logprobs(self, prompt: Prompt) -> bool:
        sample = await self._unless_refused(GenerateRequest(prompt, [], PROBE_TOKENS, logprobs=1))
        return sample is not None and any(token.logprob is not None for token in sample.tokens)

    async def _unless_refused(self, call: GenerateRequest, constraint: Json | None = None) -> Chunk | None:
        try:
            return await self._probe(call, constraint)
        except UpstreamError as error:
            if error.kind is not Fault.REFUSED:
                raise
            return None

    async def _has_our_vocabulary(self) -> bool:
        if self._tokenize_route:
            return await self.is_current()
        sample = await self._probe(GenerateRequest(await self._sample_prompt(), [], 2 * PROBE_TOKENS))
        return roughly_agrees(self.model.format.files.vocabulary, sample)

    async def _applies_schemas(self) -> bool:
        """Whether a schema changes what follows our own prompt, in which no thought has been closed."""
        if self.learned.applies_schemas is None:
            call = GenerateRequest(await self._sample_prompt(), [], PROBE_TOKENS)
            free = await self._probe(call)
            held = await self._unless_refused(call, schema_constraint({"type": "object"}))
            self._learn(applies_schemas=held is None or held.text != free.text or held.text.lstrip().startswith("{"))
        return bool(self.learned.applies_schemas)

    # Prompts.

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        if (request.constraint or request.tools) and not self._expects_ids:
            self._learn(schemas=await self._applies_schemas())
            self._log_changes()
        if request.constraint and not self.learned.schemas:
            raise refusal(min(request.constraint), f"is ignored by this server on {_ROUTE}; leave it out")
        return await super().chat_prompt(model, request)

    async def _chat_prompt(self, model: Model, request: Request) -> Prompt:
        if self._tokenize_route:
            ids = await self._tokenized(self._prompt_fields(model, request))
            return TokenPrompt(ids) if self.learned.token_ids else TextPrompt(decode(model, ids), ids, len(ids))
        text = await asyncio.to_thread(render, model, request)
        return await asyncio.to_thread(self._encode_here, model, text, add_special_tokens=False)

    async def encode(self, model: Model, text: str) -> Prompt:
        if self._tokenize_route and self.learned.token_ids:
            return TokenPrompt(await self._tokenized({"model": model.name, "prompt": text}))
        return await asyncio.to_thread(self._encode_here, model, text, add_special_tokens=True)

    def _prompt_fields(self, model: Model, request: Request) -> Json:
        """Some models are shown the schema in their prompt."""
        shown = {name: value for name, value in request.constraint.items() if name == "response_format"}
        return self._chat_fields(model, request) | shown

    async def _tokenized(self, body: Json) -> list[int]:
        assert self._tokenize_route
        return (await self.http.json(self._tokenize_route, body, Tokenized))["tokens"]

    def _encode_here(self, model: Model, text: str, add_special_tokens: bool) -> Prompt:
        if not self.learned.token_ids:
            # The context is fitted to this count, so it must not be an estimate that can be too high.
            return replace(text_prompt(model, text), tokens=model.format.files.vocabulary.fewest_tokens(text))
        encode = partial(self._tokenizer.encode, add_special_tokens=add_special_tokens, verbose=False)
        return TokenPrompt(encode_in_slices(encode, text))

    async def _render_there(self, files: ModelFiles, messages: list[Json], options: Json) -> str:
        body = {"model": self.card["id"], "messages": messages, "tools": options.pop("tools", None)}
        body |= {"chat_template_kwargs": options, "add_generation_prompt": messages[-1]["role"] != "assistant"}
        return b"".join(map(files.vocabulary.piece, await self._tokenized(body))).decode(errors="replace")

    # Generating.

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        passed = self._passed(job.upstream_fields(call.greedy), job)
        own = {
            "model": job.model.name,
            "prompt": self._continued(job.model, call.prompt, call.generated),
            "max_tokens": call.max_tokens,
            "stream": True,
            **(self._constraint(job) if call.constrained else {}),
        }
        if self.learned.takes_extras:
            own |= {"stream_options": {"include_usage": True}, **self._ids_fields}
            own |= {} if self.learned.returns_ids else _SPECIAL_TOKENS_SHOWN
        if call.ban or call.penalty:
            own["logit_bias"] = _biases(passed.pop("logit_bias", None), call)
        if call.logprobs is not None:
            own |= {"logprobs": call.logprobs, **self._logprobs_fields}
        read = partial(self._read, job.model.format.files.vocabulary)
        return await self._stream(job, _ROUTE, combine(own, passed), CompletionEvent, read, receive)

    def _continued(self, model: Model, prompt: Prompt, generated: list[int]) -> Raw | str:
        if isinstance(prompt, TokenPrompt):
            return prompt.json_with(generated)
        bos = model.format.files.special_tokens.get("bos_token", "") if self.learned.adds_bos else ""
        return prompt.text.removeprefix(bos) + decode(model, generated)

    def _passed(self, passed: Json, job: Job) -> Json:
        return passed

    def _read(self, vocabulary: Vocabulary, event: CompletionEvent) -> Chunk:
        prompt_tokens = cached_tokens = None
        if usage := event.get("usage"):
            prompt_tokens = None if self.learned.token_ids else usage.get("prompt_tokens")
            cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        if not (choices := event.get("choices")):
            return Chunk([], prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)
        choice = choices[0]
        ids, text, reason = choice.get("token_ids"), choice.get("text") or "", choice.get("finish_reason")
        if text and not (ids or self.learned.returns_ids):
            ids = vocabulary.encode(text.encode())
        tokens = [*map(Token, ids or ())]
        if logprobs := choice.get("logprobs"):
            _add_logprobs(tokens, logprobs, vocabulary)
        end = _end(reason)
        stopped_at, eos = choice.get("stop_reason", choice.get("matched_stop")), None
        if end == "stop" and isinstance(stopped_at, int) and stopped_at >= 0:
            eos = tokens.pop() if tokens and tokens[-1].id == stopped_at else Token(stopped_at)
        return Chunk(tokens, end, eos, text=text, prompt_tokens=prompt_tokens, cached_tokens=cached_tokens)


def _end(reason: str | None) -> End | None:
    if (known := finish_reason(reason)) == "content_filter":  # To go on from here would be to evade the filter.
        raise UpstreamError("the upstream's content filter stopped the reply", 400, kind=Fault.REFUSED)
    if known == "length":
        return "loop" if reason == "repetition" else "length"
    return "stop" if known else None


def _has_ids(sample: Chunk) -> bool:
    return bool(sample.tokens or (sample.eos and not sample.text))


def _add_logprobs(tokens: list[Token], logprobs: CompletionLogprobs, vocabulary: Vocabulary) -> None:
    def candidate(name: str, logprob: float) -> Candidate:
        if by_id := _TOKEN_ID.fullmatch(name):
            return Candidate(int(by_id[1]), vocabulary.piece(int(by_id[1])), logprob)
        return Candidate(None, name.encode(), logprob)

    for token, logprob in zip(tokens, logprobs.get("token_logprobs") or (), strict=False):
        token.logprob = logprob
    for token, top in zip(tokens, logprobs.get("top_logprobs") or (), strict=False):
        token.top_logprobs = best_first(starmap(candidate, (top or {}).items()))


def _biases(given: object, call: GenerateRequest) -> dict[str, float]:
    """The request's own, with the call's penalty and as much of its ban as there is room for."""
    if not isinstance(given := given or {}, dict) or not all(isinstance(each, int | float) for each in given.values()):
        raise refusal("logit_bias", "must map token ids to numbers")
    biases = {str(token): bias for token, bias in given.items()}
    if call.penalty:
        for token in map(str, call.penalty.ids):
            biases[token] = max(biases.get(token, 0) - call.penalty.amount, _BANNED)
    return biases | dict.fromkeys(map(str, call.ban[: max(_MOST_BIASES - len(biases), 0)]), _BANNED)
