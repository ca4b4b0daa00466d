"""KoboldCpp. It refuses no call for its size: it drops the front of the prompt to make room for `max_tokens`."""

from dataclasses import replace
from typing import ClassVar, TypedDict

from thinkcap.chat.generation import Chunk, GenerateRequest, Prompt, TextPrompt
from thinkcap.chat.request import Json, Request
from thinkcap.core import ModelError
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Job, Receive
from thinkcap.upstreams.servers.completions import Completions
from thinkcap.upstreams.servers.shapes import Count


class _Number(TypedDict):
    value: Count


class KoboldCpp(Completions):
    name = "KoboldCpp"
    _ids_fields: ClassVar[Json] = {"render_special": True}  # It sends no ids, so markers must show in the text.

    def _tokenizer_name(self) -> str:
        raise ModelError("KoboldCpp does not send its vocabulary, so name its GGUF file", settings=("tokenizer",))

    async def _context_tokens(self) -> int | None:
        return await self._number("/api/extra/true_max_context_length")

    async def _identify(self) -> object:
        return await self._context_tokens()

    async def _chat_prompt(self, model: Model, request: Request) -> Prompt:
        return await self._counted(await super()._chat_prompt(model, request))

    async def encode(self, model: Model, text: str) -> Prompt:
        return await self._counted(await super().encode(model, text))

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        """The thought is tokenised again, and may come out longer than it was counted."""
        if call.generated and (context := job.model.context_tokens):
            text = self._continued(job.model, call.prompt, call.generated)
            if (room := context - (await self._number("/api/extra/tokencount", {"prompt": text}) or 0)) <= 0:
                await receive(Chunk([], "length"))
                return True
            call = replace(call, max_tokens=min(call.max_tokens, room))
        return await super()._send(job, call, receive)

    async def _counted(self, prompt: Prompt) -> Prompt:
        assert isinstance(prompt, TextPrompt)
        tokens = await self._number("/api/extra/tokencount", {"prompt": prompt.text})
        return replace(prompt, tokens=tokens or prompt.tokens)

    async def _number(self, route: str, body: Json | None = None) -> int | None:
        reply = await self.http.if_served(route, body, _Number)
        return reply["value"] if reply else None
