"""LM Studio. It loads a model with far less context than the model's files declare."""

from typing import TypedDict

from thinkcap.chat.generation import Chunk, GenerateRequest
from thinkcap.core import Fault, UpstreamError
from thinkcap.upstreams.base import Job, Receive
from thinkcap.upstreams.servers.completions import Completions


class _Config(TypedDict):
    context_length: int


class _Instance(TypedDict):
    id: str
    config: _Config


class _Model(TypedDict):
    loaded_instances: list[_Instance]


class _Models(TypedDict):
    models: list[_Model]


class LmStudio(Completions):
    name = "LM Studio"

    async def _context_tokens(self) -> int | None:
        listed = await self.http.if_served("/api/v1/models", None, _Models) or {"models": []}
        loaded = (instance for model in listed["models"] for instance in model["loaded_instances"])
        return next((each["config"]["context_length"] for each in loaded if each["id"] == self.card["id"]), None)

    async def _identify(self) -> object:
        return await self._context_tokens()

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        """It may answer a prompt that does not fit with an empty stream. No model begins its turn by ending it."""
        owes_text = bool(job.request.messages) and job.request.messages[-1]["role"] != "assistant"
        if call.generated or not owes_text:
            return await super()._send(job, call, receive)
        is_empty = True

        async def receive_unless_empty(chunk: Chunk) -> bool:
            nonlocal is_empty
            is_empty = is_empty and not chunk.tokens and chunk.end != "length"  # A token may have no text.
            return is_empty or await receive(chunk)

        ended = await super()._send(job, call, receive_unless_empty)
        if is_empty:
            raise UpstreamError("LM Studio wrote nothing, as it does past its context length", 400, kind=Fault.OVERFLOW)
        return ended
