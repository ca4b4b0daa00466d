"""Closes a running thought at a client's word, in llama.cpp's spelling. Workers ask each other for the response."""

import asyncio
from collections.abc import Collection, Sequence
from typing import Annotated, Literal

import aiohttp
from msgspec import Meta, Struct

from thinkcap.chat.form import read_as
from thinkcap.chat.request import Json
from thinkcap.client.pool import PROBE_SECONDS
from thinkcap.core import BudgetError
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.policy.keys import Key

CONTROL_ROUTE = "/chat/completions/control"
_UNKNOWN = {"success": False, "message": "no active completion for this id"}
_SHARED = {"success": False, "message": "several running requests have this X-Request-Id; give each a random one"}


class _Command(Struct):
    id: Annotated[str, Meta(min_length=1, max_length=256)]
    action: Literal["reasoning_end"]


class Control:
    """`own` is the address on loopback where this worker hears from the others, and `peers` are their ports."""

    def __init__(self, contexts: Collection[RequestContext], own: object, peers: Sequence[int]) -> None:
        self._contexts, self._own, self._peers = contexts, own, peers

    async def answer(self, asker: RequestContext, body: Json) -> Json:
        """A response's id is unique. A whole reply shows it only at its end, so a request's own id will do too.

        Clients choose that one, so it counts only if a single request has it, over all workers.
        """
        name, key = read_as(body, _Command).id, asker.key
        if closed := self._close(key, name):
            return closed
        responses = [context.response_id for context in self._made_with(key) if context.id == name]
        if self._peers and asker.http.get_extra_info("sockname") == self._own:  # Only a worker may learn these ids.
            return {"responses": responses}
        for reply in await self._ask_peers(key, name):
            if "success" in reply:
                return reply
            responses += reply["responses"]
        if len(responses) > 1:
            return _SHARED
        if not (responses and (response := responses[0])):
            return _UNKNOWN
        if closed := self._close(key, response):
            return closed
        return next((reply for reply in await self._ask_peers(key, response) if "success" in reply), _UNKNOWN)

    def _made_with(self, key: Key) -> list[RequestContext]:
        """To a key, those of other keys do not exist."""
        return [context for context in self._contexts if context.generates and context.key.name == key.name]

    def _close(self, key: Key, response_id: str) -> Json | None:
        """None if that response is not running here."""
        if (context := next((each for each in self._made_with(key) if each.response_id == response_id), None)) is None:
            return None
        try:
            context.handle.answer_now()
        except BudgetError as error:
            return {"success": False, "message": str(error)}
        return {"success": True}

    async def _ask_peers(self, key: Key, name: str) -> list[Json]:
        """Each closes the response with this id, or else lists the responses to the requests that have it."""
        headers = {"X-Api-Key": key.secret}
        async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(PROBE_SECONDS)) as session:
            return await asyncio.gather(*(_ask(session, port, name) for port in self._peers))


async def _ask(session: aiohttp.ClientSession, port: int, name: str) -> Json:
    body = {"id": name, "action": "reasoning_end"}
    try:
        async with session.post(f"http://127.0.0.1:{port}{CONTROL_ROUTE}", json=body, raise_for_status=True) as reply:
            return dict(await reply.json())
    except (aiohttp.ClientError, asyncio.TimeoutError):
        return {"responses": []}  # That worker is being replaced, and its responses are gone.
