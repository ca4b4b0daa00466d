"""One model on one server: what is common to every kind, from learning it to noticing that it has been swapped."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.core import ModelError, Token, UpstreamError
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.models.model import Model
from thinkcap.session.plan import Plan
from thinkcap.upstreams.base import (
    PROBE_AFFINITY,
    PROBE_QUESTION,
    Capabilities,
    Hints,
    Job,
    NativeBudget,
    Receive,
    StaleModelError,
    SwappedError,
    combine,
    log,
)
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.limits import Limits
from thinkcap.upstreams.servers.own_cap import TINY_BUDGET, ChatRoute, without_cap
from thinkcap.upstreams.servers.shapes import ChatEvent
from thinkcap.upstreams.servers.text import VisibleMarkers, decode
from thinkcap.upstreams.servers.token_text import TokenText

SENTENCE = "Count 35 heads and 94 legs, then answer briefly."
PROBE_TOKENS = 4


class Backend(ABC):
    name: ClassVar[str]
    forwards_unlisted_names: ClassVar[bool] = False  # It is left to serve or refuse a name that it does not list.
    capabilities = Capabilities()
    model: Model

    def __init__(self, http: Http, hints: Hints, card: Json) -> None:
        self.http, self.card = http, card
        self.listed_as = card  # Behind a proxy, the proxy's card.
        self._hints = hints
        self._checks_text = True  # Its stream has both ids and their text.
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

    @abstractmethod
    def _own_cap(self, budget: int, message: str | None) -> NativeBudget:
        """The fields with which its chat route may keep a budget."""

    async def answers(self) -> bool:
        """Whether the server has the routes of this kind. If not, OpenAI's Completions route is tried."""
        return True

    async def _learn(self) -> None:  # noqa: B027
        """Find out how a reasoning model can be steered, once its files are known."""

    async def wait_after_cancel(self, seconds_per_token: float) -> None:  # noqa: B027
        """As `Upstream.wait_after_cancel`."""

    # Meeting the model.

    async def load(self) -> None:
        self.model = await self._read_model()
        self._limits = Limits(self.model.context_tokens, self._sample_prompt, self._send_probe)
        self._chat_route = ChatRoute(self.http, self.model)
        if self.model.reasons:
            await self._learn()
        self._identity = await self._identify()
        if self.model.reasons and not self.capabilities.unsteerable_reason:
            await self._try_cut()
        log.info("%s on %s at %s: %s", self.model.id, self.name, self.http.url, self._summary())

    async def is_current(self) -> bool:
        return await self._identify() == self._identity

    async def _compile(self, files: ModelFiles, context_tokens: int | None) -> Model:
        name, markers = self.card["id"], self._hints.markers
        return await asyncio.to_thread(lambda: Model.compiled(name, detect(files, markers), context_tokens))

    async def _look_for_markers(self, can_force: bool) -> None:
        self._visible = VisibleMarkers(self.model, self._probe)
        await self._visible.learn(await self._sample_prompt(), can_force)
        self.model, self.capabilities = (
            self._visible.fitted(self.model),
            replace(self.capabilities, unsteerable_reason=self._visible.unsteerable_reason),
        )

    async def _try_cut(self) -> None:
        prompt, found = await self._sample_prompt(), self.model.format
        thought = [token.id for token in (await self._probe(GenerateRequest(prompt, [], PROBE_TOKENS))).tokens]
        close = found.files.vocabulary.encode(found.table.markers.close.encode())
        await self._probe(
            GenerateRequest(prompt, [token for token in thought if token not in found.eos_token_ids] + close, 1)
        )

    async def _probe(self, call: GenerateRequest, constraint: Json | None = None, **passed: Any) -> Chunk:
        """A greedy call of our own, as one chunk."""
        chunks = [Chunk([])]

        async def collect(chunk: Chunk) -> bool:
            chunks.append(chunk)
            return True

        if not await self._send_probe(call, collect, constraint, **passed):
            raise UpstreamError("the upstream's reply broke off")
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

    def _summary(self) -> str:
        if not self.model.reasons:
            return "it shows no reasoning markers, so its requests pass through"
        if self.capabilities.unsteerable_reason:
            return f"it cannot be steered, since {self.capabilities.unsteerable_reason}"
        found = [
            "steered on token ids" if self.capabilities.token_ids else "steered on text, so counts can be a little off"
        ]
        if not self._limits.takes_bans:
            found.append("no bans, so a model that insists can end with no answer")
        if not self.capabilities.logprobs:
            found.append("no log-probabilities, so no close on confidence")
        return "; ".join([*found, f"context of {self.model.context_tokens or 'unknown'} tokens"])

    # Serving requests.

    async def chat_prompt(self, model: Model, request: Request) -> Prompt:
        prompt = await self._chat_prompt(model, request)
        return await self._visible.readied(prompt) if self._visible else prompt

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, list) and self.capabilities.token_ids:
            return Prompt(prompt, len(prompt))
        return await self.encode(model, prompt if isinstance(prompt, str) else decode(model, prompt))

    async def generate(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        spelling = TokenText(job.model.format.files.vocabulary) if self._checks_text else None
        is_first = not call.generated

        async def receive_checked(chunk: Chunk) -> bool:
            nonlocal spelling, is_first
            if is_first and job.model.context_tokens != self._limits.context_tokens:
                raise StaleModelError("the upstream's context is smaller than it said")
            if spelling and not spelling.agrees(chunk):
                if not await self._has_our_vocabulary():
                    raise SwappedError
                spelling = None  # One model writes the whole of a call.
            is_first = False
            return await receive(chunk)

        try:
            return await self._limits.send(call, receive_checked, partial(self._send, job))
        finally:
            if self.model.context_tokens != self._limits.context_tokens:
                self.model = replace(self.model, context_tokens=self._limits.context_tokens)

    async def _has_our_vocabulary(self) -> bool:
        return await self.is_current()

    async def _stream(
        self, job: Job, path: str, body: Json, shape: Any, read: Callable[[Any], Chunk], receive: Receive
    ) -> bool:
        """The events that arrive together make one chunk."""
        last: Chunk | None = None

        async def receive_together(events: list[Any]) -> bool:
            nonlocal last
            chunk = _joined([last, *map(read, events)] if last else map(read, events))
            last = chunk if chunk.end else None  # The usage follows it, so it waits for the end of the stream.
            return last is not None or await receive(chunk)

        await self.http.stream(path, body, shape, job.affinity, receive_together)
        if last:
            await receive(last)
        return last is not None

    # Delegating them.

    async def cap(self, plan: Plan) -> NativeBudget:
        if (budget := plan.delegated_budget) is None:
            return NativeBudget(features=self._own_cap(0, None).features)
        if why := await self._chat_route.why_not_capped(self._own_cap(TINY_BUDGET, None).fields):
            return without_cap(self.name, plan, why)
        return self._own_cap(budget, plan.machine.policy.message)

    async def parses_reasoning(self) -> bool:
        return await self._chat_route.parses_reasoning()

    async def chat(self, job: Job, cap: NativeBudget, receive: Callable[[Json], Awaitable[bool]]) -> None:
        request, passed = job.request, job.upstream_fields()
        own = self._chat_fields(job.model, request) | self._constraint(job) | cap.fields
        for name, section in cap.fields.items():
            if isinstance(section, dict) and isinstance(passed.get(name), dict):
                own[name] = passed.pop(name) | section
        if request.logprobs is not None:
            own |= {"logprobs": True, "top_logprobs": request.logprobs}
        if request.token_ids:
            own["return_token_ids"] = True
        own |= {"stream": True, "stream_options": {"include_usage": True}}
        if request.max_tokens:
            own["max_tokens"] = request.max_tokens

        async def receive_each(events: list[Json]) -> bool:
            return all([await receive(each) for each in events])

        await self.http.stream("/v1/chat/completions", combine(own, passed), ChatEvent, job.affinity, receive_each)

    def _constraint(self, job: Job) -> Json:
        """The request's schema or grammar, for OpenAI's routes."""
        return job.request.constraint

    def _chat_fields(self, model: Model, request: Request) -> Json:
        """The part of a chat request that makes its prompt."""
        optional = {
            "tools": request.tools,
            "tool_choice": request.tools and request.tool_choice,
            "chat_template_kwargs": request.template_options,
        }
        fields = {"model": model.name, "messages": request.messages, **request.prompt_fields}
        if request.tools and request.parallel_tool_calls is not None:
            fields["parallel_tool_calls"] = request.parallel_tool_calls
        return fields | {name: value for name, value in optional.items() if value}


def _joined(chunks: Iterable[Chunk]) -> Chunk:
    """After the first that ends the call, only counts are taken."""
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
