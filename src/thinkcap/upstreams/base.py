"""What a client needs of an upstream."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt
from thinkcap.chat.request import Json, Request
from thinkcap.core import BudgetError, Feature, UpstreamError, refusal
from thinkcap.formats.probing import Block
from thinkcap.models.model import Model
from thinkcap.session.plan import Plan

log = logging.getLogger("thinkcap")

# They label a request and change no token, so an upstream with no place for them need not refuse them.
LABELS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"),
}

PROBE_AFFINITY = "thinkcap-probe"  # The session id of thinkcap's own requests, for a server's logs.
PROBE_QUESTION = [{"role": "user", "content": "What is 17 times 23?"}]

Receive = Callable[[Chunk], Awaitable[bool]]


class StaleModelError(UpstreamError):
    """The request was planned for a model that has since been learnt anew. It can be made again at once."""

    def __init__(self, why: str) -> None:
        super().__init__(f"{why}; send the request again", 503, retry_after="0")


class SwappedError(StaleModelError):
    def __init__(self) -> None:
        super().__init__("the upstream has changed its model")


@dataclass(frozen=True)
class Hints:
    """What the user knows better than the upstream."""

    tokenizer: str | None = None
    markers: Block | None = None


@dataclass(frozen=True)
class Capabilities:
    """What an upstream can do. `client.modes` sets each request against it."""

    token_ids: bool = True  # It takes and returns the model's own ids, and not only text.
    logprobs: bool = True  # With each step's best candidates.
    schemas: bool = True  # It can hold a reply to a JSON schema.
    chat: bool = True  # It has a chat route, to delegate to.
    chat_token_ids: bool = False  # That route returns ids if asked.
    unsteerable_reason: str | None = None  # Why it cannot be steered at all.


@dataclass(frozen=True)
class NativeBudget:
    """How an upstream's own chat route keeps a budget: the fields to send, and what it does beyond the ceiling."""

    fields: Json = field(default_factory=dict)
    features: Feature = Feature.NONE
    holds: bool = False  # Whether a budget is among the fields.


@dataclass(frozen=True)
class Job:
    """What stays the same over all the calls of one choice."""

    model: Model
    request: Request
    sibling: int  # Its number among the `n` choices of its prompt.
    affinity: str

    def upstream_fields(self, greedy: bool = False) -> Json:
        """The request's fields that are the upstream's business, in a new dict."""
        passed = dict(self.request.upstream_fields)
        if greedy:
            return {name: value for name, value in passed.items() if name not in _SAMPLING} | {"temperature": 0}
        if isinstance(seed := passed.get("seed"), int) and seed >= 0 and self.sibling:
            passed["seed"] = seed + self.sibling
        return passed

    def schema(self) -> Json | None:
        """The JSON schema of `response_format`, for upstreams that spell it their own way."""
        wanted = self.request.constraint.get("response_format")
        if wanted is None:
            return None
        kind = wanted.get("type") if isinstance(wanted, dict) else None
        holder = wanted.get("json_schema", wanted) if kind in ("json_object", "json_schema") else None
        schema = holder.get("schema", {"type": "object"}) if isinstance(holder, dict) else None
        if not isinstance(schema, dict):
            raise refusal("response_format", "must be of type text, json_object, or json_schema with a schema")
        return schema


class Upstream(ABC):
    name: str

    @abstractmethod
    async def model(self, name: str | None) -> Model: ...

    @abstractmethod
    def capabilities(self, model: Model) -> Capabilities: ...

    async def cards(self) -> list[Json]:
        """Its models as /v1/models lists them now. Raises UpstreamError if it is not answering."""
        return [{"id": (await self.model(None)).id, "object": "model", "created": 0, "owned_by": "thinkcap"}]

    @abstractmethod
    async def chat_prompt(self, model: Model, request: Request) -> Prompt: ...

    @abstractmethod
    async def encode(self, model: Model, text: str) -> Prompt: ...

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        return await self.encode(model, prompt) if isinstance(prompt, str) else Prompt(prompt, len(prompt))

    @abstractmethod
    async def generate(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        """Cancel as soon as `receive` returns False. Returns whether the call ran to its own end."""

    async def wait_after_cancel(self, model: Model, seconds_per_token: float) -> None:  # noqa: B027
        """Called between a cancelled call and the next."""

    async def warm_up(self) -> None:  # noqa: B027
        """Do now what the first request would otherwise wait for."""

    async def aclose(self) -> None:  # noqa: B027
        """Stop whatever it does in the background."""

    async def cap(self, plan: Plan) -> NativeBudget:
        raise BudgetError(f"{self.name} has no thinking cap of its own, which images and delegate mode need")

    async def parses_reasoning(self, model: Model) -> bool:
        return True

    async def chat(self, job: Job, cap: NativeBudget, receive: Callable[[Json], Awaitable[bool]]) -> None:
        raise NotImplementedError


def combine(own: Json, passed: Json) -> Json:
    """A client's field never overwrites one of ours, and is never overwritten in silence."""
    if clashes := [name for name in own.keys() & passed.keys() if own[name] != passed[name]]:
        raise refusal(min(clashes), "is set by thinkcap itself; leave it out")
    return passed | own


def refuse_unknown(given: Json, known: set[str], why: str, prefix: str = "") -> None:
    if unknown := given.keys() - known:
        raise refusal(prefix + min(unknown), why)
