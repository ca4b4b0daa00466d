"""A server or a hosted API of which only OpenAI's chat route can be used."""

import asyncio
from dataclasses import replace

from thinkcap.chat.generation import GenerateRequest, NativeBudget, Prompt
from thinkcap.chat.request import Json, Request
from thinkcap.core import Policy
from thinkcap.formats.load import read_model
from thinkcap.models.model import Model
from thinkcap.upstreams.base import Hints, Job, Receive
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.local_prompt import render
from thinkcap.upstreams.servers.backend import Backend
from thinkcap.upstreams.servers.chat_route import TINY_BUDGET, Sample
from thinkcap.upstreams.servers.learned import Learned
from thinkcap.upstreams.servers.text import text_prompt


class ChatOnly(Backend):
    name, forwards_unlisted_names = "a chat API", True
    lifetime = 24 * 3600  # Its probes may be paid for.

    def __init__(self, http: Http, hints: Hints, card: Json, why: str) -> None:
        super().__init__(http, hints, card)
        self.assumed = Learned(token_ids=False, is_billed=True, unsteerable_reason=why)

    async def _read_model(self) -> Model:
        if self._hints.tokenizer:
            return await self._compile(await asyncio.to_thread(read_model, self._hints.tokenizer), None)
        return Model.unknown(self.card["id"], self._hints.markers)

    async def _chat_prompt(self, model: Model, request: Request) -> Prompt:
        return await self.encode(model, await asyncio.to_thread(render, model, request))

    async def encode(self, model: Model, text: str) -> Prompt:
        return replace(text_prompt(model, text), tokens=await asyncio.to_thread(model.count, text))

    async def _send(self, job: Job, call: GenerateRequest, receive: Receive) -> bool:
        raise AssertionError("no request is steered here")

    async def _identify(self) -> None:
        return None

    async def native_budget(self, policy: Policy, budget: int | None) -> NativeBudget:
        if budget is None:
            return NativeBudget()
        route, tiny = self._chat_route, _caps(TINY_BUDGET)
        # A cap shows only on a thought that would have been longer. To hosts, a budget of 0 often means none.
        can_tell = isinstance(plain := await route.ask({}), Sample) and not route.is_cut(plain)
        if budget and can_tell and (seen := await route.first_that_works(tiny, route.is_short)):
            return NativeBudget(_caps(budget)[tiny.index(seen)], holds=True)
        return NativeBudget(why_not="no budget field shortens its thought")


def _caps(budget: int) -> list[Json]:
    """OpenRouter's, DashScope's and mlx_vlm's, and vLLM's."""
    return [{"reasoning": {"max_tokens": budget}}, {"thinking_budget": budget}, {"thinking_token_budget": budget}]
