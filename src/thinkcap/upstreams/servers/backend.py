"""One model on one server: what is common to every kind, from learning it to noticing that it has been swapped."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar

from msgspec import structs

from thinkcap.chat.generation import (
    Call,
    ChatRequest,
    Chunk,
    GenerateRequest,
    Prompt,
    TextPrompt,
    TokenPrompt,
)
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.core import Fault, ModelError, Token, UpstreamError, refusal
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.formats.generic import generic_format
from thinkcap.models.model import Model
from thinkcap.upstreams.base import PROBE_AFFINITY, PROBE_QUESTION, Hints, Job, Receive, log
from thinkcap.upstreams.faults import StaleModelError, SwappedError, broke_off
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.chat_calls import ChatCalls
from thinkcap.upstreams.servers.chat_route import ChatRoute
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.limits import find_limits, fitted, may_show_a_limit, stop_at_once
from thinkcap.upstreams.servers.text import VisibleMarkers, decode
from thinkcap.upstreams.servers.token_text import TokenText

SENTENCE = "Count 35 heads and 94 legs, then answer briefly."
PROBE_TOKENS = 4


class Backend(ChatCalls, ABC):
    name: ClassVar[str]
    forwards_unlisted_names: ClassVar[bool] = False  # It is left to serve or refuse a name that it does not list.
    assumed = Learned()
    lifetime: ClassVar[float] = 600  # Seconds for which `learned` is believed. A server may be restarted unseen.

    def __init__(self, http: Http, hints: Hints, card: Json) -> None:
        self.http, self.card = http, card
        self.listed_as = card  # Behind a proxy, the proxy's card.
        self.learned, self.expires_at = self.assumed, 0.0
        self._hints = hints
        self._logged = ""
        self._visible: VisibleMarkers | None = None  # If the markers must be found in the text.

    # What each kind of server does in its own way.

    @abstractmethod
    async def _read_model(self) -> Model: ...

    @abstractmethod
    async def _chat_prompt(self, model: Model, request: Request) -> Prompt: ...

    @abstractmethod
    async def encode(self, model: Model, text: str) -> Prompt: ...

    @abstractmethod
    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        """One HTTP request that generates."""

    @abstractmethod
    async def _identify(self) -> object:
        """Something cheap to ask for, which changes if the server is restarted with another model."""

    async def answers(self) -> bool:
        """Whether the server has the routes of this kind. If not, OpenAI's Completions route is tried."""
        return True

    async def _probe_steering(self) -> None:
        """Find out how a reasoning model can be steered, once its files are known."""

    async def _read_slots(self) -> None:
        """Find out how many requests the server runs at once, and on how many ranks."""

    async def wait_after_cancel(self, seconds_per_token: float) -> None:
        """As `Upstream.wait_after_cancel`."""

    # Meeting the model.

    async def load(self) -> None:
        self.model = await self._read_model()
        await self._probe_all()
        self._identity = await self._identify()
        if self.model.reasons and not self.learned.unsteerable_reason:
            await self._try_cut()
        self._log_changes()

    async def renewed(self) -> "Backend":
        """A copy that has learnt everything anew. Requests that are running keep this one."""
        fresh = copy(self)
        await fresh._probe_all()
        fresh._log_changes()
        return fresh

    async def _probe_all(self) -> None:
        self.learned = replace(self.assumed, context_tokens=self.model.context_tokens)
        self._chat_route = ChatRoute(self._post_chat, self.model, self.learned.is_billed)
        await self._read_slots()
        if self.model.reasons and self.model.has_vocabulary:
            await self._probe_steering()
        else:
            await self._look_for_thought()
        self.expires_at = time.monotonic() + self.lifetime

    async def _look_for_thought(self) -> None:
        """A model whose files show no markers may think all the same, and its server may know how."""
        generic = generic_format(self._hints.markers)
        model = replace(self.model, format=generic, has_vocabulary=False, reasons=True, efforts=())
        route = ChatRoute(self._post_chat, model, self.learned.is_billed)
        if await route.finds_thought():
            self.model, self._chat_route = model, route
            self._learn(unsteerable_reason=self.learned.unsteerable_reason or "its markers were not found")

    def _learn(self, **facts: Any) -> None:
        self.learned = replace(self.learned, **facts)

    def _log_changes(self) -> None:
        plain = "it shows no reasoning markers and no thought, so its requests pass through"
        plain += f"; {why}" if (why := self.learned.unsteerable_reason) else ""
        if (summary := self.learned.summary() if self.model.reasons else plain) != self._logged:
            log.info("%s on %s at %s: %s", self.model.id, self.name, self.http.url, summary)
        self._logged = summary

    async def is_current(self) -> bool:
        return await self._identify() == self._identity

    async def _compile(self, files: ModelFiles, context_tokens: int | None) -> Model:
        name, markers = self.card["id"], self._hints.markers
        context = self._hints.context_tokens or context_tokens
        return await asyncio.to_thread(lambda: Model.compiled(name, detect(files, markers), context))

    async def _look_for_markers(self, can_force: bool) -> None:
        self._visible = VisibleMarkers(self.model, self._probe)
        await self._visible.learn(await self._sample_prompt(), can_force)
        self.model = self._visible.fitted(self.model)
        self._learn(unsteerable_reason=self._visible.unsteerable_reason)

    async def _try_cut(self) -> None:
        prompt, found = await self._sample_prompt(), self.model.format
        thought = [token.id for token in (await self._probe(GenerateRequest(prompt, [], PROBE_TOKENS))).tokens]
        close = found.files.vocabulary.encode(found.table.markers.close.encode())
        unended = [token for token in thought if token not in found.eos_token_ids]
        await self._probe(GenerateRequest(prompt, unended + close, 1))

    async def _probe(self, call: GenerateRequest, constraint: Json | None = None, **passed: Any) -> Chunk:
        """A greedy call of our own, as one chunk."""
        chunks = [Chunk([])]

        async def collect(chunk: Chunk) -> bool:
            chunks.append(chunk)
            return True

        if not await self._send_probe(call, collect, constraint, **passed):
            raise broke_off()
        return _joined(chunks)

    async def _send_probe(
        self, call: GenerateRequest, receive: Receive, constraint: Json | None = None, **passed: Any
    ) -> bool:
        request = replace(
            self._probe_request(), constraint=constraint or {}, upstream_fields={"temperature": 0, **passed}
        )
        job = Job(self.model, request, 0, PROBE_AFFINITY)
        return await self._send(job, replace(call, constrained=bool(constraint)), receive)

    async def _sample_prompt(self) -> Prompt:
        if self.model.format.template is None:
            return await self.encode(self.model, SENTENCE)
        return await self._chat_prompt(self.model, self._probe_request())

    def _probe_request(self) -> Request:
        template = self.model.format.template
        options = dict(template.switch.on) if template else {}
        return Request(self.model.name, Thinking(), PROBE_QUESTION, template_options=options)

    def _sample_text(self, model: Model) -> str:
        """Text whose ids tell one vocabulary from another, even if they differ only in their added tokens."""
        added = [*model.format.files.vocabulary.added][-64:]
        return f"{SENTENCE} {b''.join(added).decode()}"

    def _wrong_tokenizer(self) -> ModelError:
        return ModelError(
            f"the tokens of {self.card['id']} on {self.name} are not those of {self.model.format.files.name}; "
            "name the tokenizer of the model that it runs",
            settings=("tokenizer",),
        )

    # Serving requests.

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        prompt = await self._chat_prompt(model, request)
        return await self._visible.readied(prompt) if self._visible and isinstance(prompt, TextPrompt) else prompt

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, list) and self.learned.token_ids:
            return TokenPrompt(prompt)
        return await self.encode(model, prompt if isinstance(prompt, str) else decode(model, prompt))

    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        if isinstance(call, ChatRequest):
            return await self._chat(job, call, receive)
        text = TokenText(job.model.format.files.vocabulary) if self.learned.checks_text else None
        accepted, is_first = False, not call.generated

        async def receive_checked(chunk: Chunk) -> bool:
            nonlocal text, accepted
            if is_first and not accepted and job.model.context_tokens != self.learned.context_tokens:
                raise StaleModelError("the upstream's context is smaller than it said")
            accepted = True
            if text and not text.agrees(chunk):
                if not await self._has_our_vocabulary():
                    raise SwappedError
                text = None  # One model writes the whole of a call.
            return await receive(chunk)

        while (call := fitted(call, self.learned)).max_tokens > 0:
            try:
                return await self._send(job, call, receive_checked)
            except UpstreamError as error:
                if accepted or not may_show_a_limit(error, call):
                    raise
                await self._probe_limits(call)
                if error.kind is Fault.REFUSED:
                    call = replace(call, ban=())  # Beside the request's own biases, it may be too much.
                elif fitted(call, self.learned) == call:
                    raise
        await receive_checked(Chunk([], "length"))
        return True

    async def takes_biases(self) -> bool:
        """A ban is sent on trust, but a penalty that cannot be kept must be refused before the reply begins."""
        if self.learned.takes_bans and not self.learned.has_tried_bans:
            call = GenerateRequest(await self._sample_prompt(), [], 1, ban=(self.model.format.table.end_first_id,))
            try:
                await self._send_probe(call, stop_at_once)
            except UpstreamError as error:
                if not may_show_a_limit(error, call):
                    raise
                await self._probe_limits(call)  # One failure may be a passing fault.
            self._learn(has_tried_bans=True)
        return self.learned.takes_bans

    async def _probe_limits(self, refused: GenerateRequest) -> None:
        context_tokens, refuses_bans = await find_limits(refused, await self._sample_prompt(), self._send_probe)
        least = min(filter(None, (context_tokens, self.learned.context_tokens)), default=None)
        self._learn(context_tokens=least, takes_bans=self.learned.takes_bans and not refuses_bans)
        self._log_changes()

    async def _has_our_vocabulary(self) -> bool:
        return await self.is_current()

    async def _stream(
        self, job: Job, path: str, body: Json, shape: Any, read: Callable[[Any], Chunk], receive: Receive
    ) -> bool:
        """The events that arrive together make one chunk."""
        last: Chunk | None = None

        async def receive_together(events: list[Any]) -> bool:
            nonlocal last
            chunk = _joined([last, *map(read, events)] if last else [*map(read, events)])
            last = chunk if chunk.end else None  # The usage follows it, so it waits for the end of the stream.
            return last is not None or await receive(chunk)

        await self.http.stream(path, body, shape, job.headers, receive_together)
        if last:
            await receive(last)
        return last is not None

    async def parses_reasoning(self) -> bool:
        parses = await self._chat_route.parses_reasoning()
        if not parses and self._visible and (why := self._visible.unsteerable_reason):
            raise refusal("model", f"cannot be served: {why}, and its chat route parses no thought")
        return parses


def _joined(chunks: list[Chunk]) -> Chunk:
    """After the first that ends the call, only counts are taken."""
    if len(chunks) == 1:
        return structs.replace(chunks[0], unsteered=True)
    tokens: list[Token] = []
    text, end, eos, prompt_tokens, cached_tokens, timings = "", None, None, None, None, None
    for chunk in chunks:
        if not end:
            tokens += chunk.tokens
            text, end, eos = text + chunk.text, chunk.end, chunk.eos
        prompt_tokens, timings = chunk.prompt_tokens or prompt_tokens, chunk.timings or timings
        cached_tokens = cached_tokens if chunk.cached_tokens is None else chunk.cached_tokens
    return Chunk(
        tokens,
        end,
        eos,
        unsteered=True,
        text=text,
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        timings=timings,
    )
