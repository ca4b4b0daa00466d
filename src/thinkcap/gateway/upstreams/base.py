"""What the gateway needs of an upstream."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from math import inf
from typing import Any, ClassVar

from thinkcap.core import Machine
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.formats.probing import Block
from thinkcap.gateway.errors import HttpError, refusal
from thinkcap.gateway.model import Model
from thinkcap.gateway.plan import Plan
from thinkcap.gateway.request import Json, Request
from thinkcap.gateway.session import Call, Chunk, Prompt

# They label a request and change no token, so an upstream with no place for them need not refuse them.
LABELS = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
TOP_LOGPROBS = 20  # The most that servers allow by default.


@dataclass(frozen=True)
class Job:
    """What stays the same over all the calls of one choice."""

    model: Model
    request: Request
    sibling: int  # Its number among the `n` choices of its prompt.
    affinity: str
    machine: Machine | None = None

    @property
    def passed(self) -> Json:
        seed = self.request.passed.get("seed")
        if isinstance(seed, int) and seed >= 0 and self.sibling:
            return self.request.passed | {"seed": seed + self.sibling}
        return self.request.passed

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
    name: ClassVar[str]
    has_chat: ClassVar[bool] = True

    @abstractmethod
    async def model(self, name: str | None) -> Model: ...

    @abstractmethod
    async def chat_prompt(self, model: Model, request: Request) -> Prompt: ...

    @abstractmethod
    async def encode(self, model: Model, text: str) -> Prompt: ...

    async def raw_prompt(self, model: Model, prompt: str | list[int]) -> Prompt:
        return await self.encode(model, prompt) if isinstance(prompt, str) else Prompt(prompt, len(prompt))

    @abstractmethod
    async def generate(self, job: Job, call: Call, receive: Callable[[Chunk], Awaitable[bool]]) -> bool:
        """Cancel as soon as `receive` returns False. Returns whether the call ran to its own end."""

    async def wait_after_cancel(self, seconds_per_token: float) -> None:  # noqa: B027
        """Called between a cancelled call and the next."""

    async def cap_fields(self, plan: Plan) -> Json:
        """The fields that make the upstream's own chat route keep the budget."""
        raise HttpError(f"{self.name} has no thinking cap of its own, which images and --mode delegate need")

    async def parses_reasoning(self, model: Model) -> bool:
        return True

    async def chat(self, job: Job, cap_fields: Json, receive: Callable[[Json], Awaitable[bool]]) -> None:
        raise NotImplementedError


async def compile_model(name: str, files: ModelFiles, markers: Block | None, context_tokens: int | None) -> Model:
    return await asyncio.to_thread(lambda: Model.compiled(name, detect(files, markers), context_tokens))


def gap_in(top_logprobs: Mapping[Any, float] | None, watched: object) -> float:
    """How far the watched token is behind the best. One that is not listed is out of reach."""
    return max(top_logprobs.values()) - top_logprobs[watched] if top_logprobs and watched in top_logprobs else inf


def combine(own: Json, passed: Json) -> Json:
    """A client's field never overwrites one of the gateway's, and is never overwritten in silence."""
    for name in own.keys() & passed.keys():
        if own[name] != passed[name]:
            raise refusal(name, "is set by the gateway itself; leave it out")
    return passed | own
