"""What a client needs of an upstream."""

import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from thinkcap.chat.form import schema_in
from thinkcap.chat.generation import Call, Chunk, NativeBudget, Prompt, TokenPrompt
from thinkcap.chat.request import Json, Request
from thinkcap.core import Policy, refusal
from thinkcap.formats.probing import Block
from thinkcap.models.model import Model

log = logging.getLogger("thinkcap")

# They label a request and change no token, so an upstream with no place for them need not refuse them.
LABELS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
LABELS |= {"thinking", "reasoning"}  # What is left of these once the budget has been read, which the template has seen.
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p", "typical_p", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_penalty"),
}

PROBE_AFFINITY = "thinkcap-probe"  # The session id of thinkcap's own requests, for a server's logs.
PROBE_HEADERS = {"X-Session-Id": PROBE_AFFINITY}
PROBE_QUESTION = [{"role": "user", "content": "What is 17 times 23?"}]

Receive = Callable[[Chunk], Awaitable[bool]]


@dataclass(frozen=True)
class Hints:
    """What the user knows better than the upstream."""

    tokenizer: str | None = None
    markers: Block | None = None
    context_tokens: int | None = None


@dataclass(frozen=True)
class Capabilities:
    """What an upstream can do. `client.route` sets each request against it."""

    token_ids: bool = True  # It takes and returns the model's own ids, and not only text.
    logprobs: bool = True  # With each step's best candidates.
    schemas: bool = True  # It can hold a reply to a JSON schema.
    steers_itself: bool = False  # It applies a call's `steering` at each step.
    images: bool = False  # It can be steered with images beside the prompt.
    chat: bool = True  # It has a chat route, to delegate to.
    chat_token_ids: bool = False  # That route returns ids if asked.
    chat_only_fields: tuple[str, ...] = ()  # Only that route takes them, and they must not be left out.
    unsteerable_reason: str | None = None  # Why it cannot be steered at all.
    is_billed: bool = False  # It may be a hosted API, which charges for each call and may go on after a disconnect.
    slots: int | None = None  # The requests that it says it runs at once.
    ranks: int = 1  # Data-parallel ones, each with a cache of its own.
    priority_sign: int = 0  # 1 if it takes the lowest `priority` first, and -1 if the highest.


@dataclass(frozen=True)
class Cutting:
    """How a chat route can be given a thought that thinkcap has cut."""

    prefills: bool = False  # As the start of the assistant's turn.
    turns_off: bool = False  # As notes, with thinking off.
    why_not: str | None = None


@dataclass(frozen=True)
class Job:
    """What stays the same over all the calls of one choice."""

    model: Model
    request: Request
    sibling: int  # Its number among the `n` choices of its prompt.
    affinity: str
    rank: int | None = None
    carried_headers: Mapping[str, str] = field(default_factory=dict)  # The client's own, for every call.

    @property
    def headers(self) -> dict[str, str]:
        """They ask a router and a server to keep the calls where the cache is."""
        rank = {} if self.rank is None else {"X-Data-Parallel-Rank": str(self.rank)}
        return {**self.carried_headers, "X-Session-Id": self.affinity, "X-SMG-Routing-Key": self.affinity} | rank

    def upstream_fields(self, greedy: bool = False) -> Json:
        """The request's fields that are the upstream's business, in a new dict."""
        passed = dict(self.request.upstream_fields)
        if isinstance(passed.get("rid"), str):  # SGLang refuses one that is still live, and aborts by prefix.
            passed["rid"] += f"-{secrets.token_hex(4)}"
        if greedy:
            return {name: value for name, value in passed.items() if name not in _SAMPLING} | {"temperature": 0}
        if isinstance(seed := passed.get("seed"), int) and seed >= 0 and self.sibling:
            passed["seed"] = seed + self.sibling
        return passed

    def schema(self) -> Json | None:
        return schema_in(self.request.constraint)


class Upstream(ABC):
    name: str
    loads_on_demand = False  # Each of its models runs apart, and to ask about one is to load it.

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
        return await self.encode(model, prompt) if isinstance(prompt, str) else TokenPrompt(prompt)

    @abstractmethod
    async def generate(self, job: Job, call: Call, receive: Receive) -> bool:
        """Cancel as soon as `receive` returns False. Returns whether the call ran to its own end."""

    async def takes_biases(self, model: Model) -> bool:
        """Whether a call may have a penalty."""
        return True

    async def wait_after_cancel(self, model: Model, seconds_per_token: float) -> None:  # noqa: B027
        """Called between a cancelled call and the next."""

    async def warm_up(self) -> None:  # noqa: B027
        """Do now what the first request would otherwise wait for."""

    async def aclose(self) -> None:  # noqa: B027
        """Stop whatever it does in the background."""

    async def native_budget(self, model: Model, policy: Policy, budget: int | None) -> NativeBudget:
        """How its chat route would keep `budget`, the one in force."""
        raise refusal("messages", f"hold images, and {self.name} reads only text here; send them to a server")

    async def cutting(self, model: Model) -> Cutting:
        return Cutting(why_not="it has no chat route")


def combine(own: Json, passed: Json) -> Json:
    """A client's field never overwrites one of ours, and is never overwritten in silence."""
    if clashes := [name for name in own.keys() & passed.keys() if own[name] != passed[name]]:
        raise refusal(min(clashes), "is set by thinkcap itself; leave it out")
    return passed | own


def refuse_unknown(given: Json, known: set[str], why: str, prefix: str = "") -> None:
    if unknown := given.keys() - known:
        raise refusal(prefix + min(unknown), why)
