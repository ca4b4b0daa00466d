"""Closes a running thought at a client's word, in llama.cpp's spelling. Workers ask each other for the response."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import aiohttp
from aiohttp import web
from msgspec import Meta, Struct

from thinkcap.core import BudgetError
from thinkcap.gateway.targets import PROBE_SECONDS
from thinkcap.gateway.visit import Visit
from thinkcap.session.chat_form import read_as
from thinkcap.session.request import Json

CONTROL_ROUTE = "/chat/completions/control"
_UNKNOWN = {"success": False, "message": "no active completion for this id"}
_FROM_A_WORKER = "X-Thinkcap-Worker"


class _Command(Struct):
    id: Annotated[str, Meta(min_length=1, max_length=256)]
    action: Literal["reasoning_end"]


async def control(
    http: web.Request, body: Json, visits: Iterable[Visit], peers: Sequence[int], key: str | None
) -> Json:
    """`peers` are the other workers' own ports on loopback."""
    command = read_as(body, _Command)
    # A whole reply shows its id only when it is over, so the request's own id will do too.
    if found := [visit for visit in visits if visit.reply and command.id in (visit.response_id, visit.id)]:
        try:
            for visit in found:
                visit.turn.answer_now()
        except BudgetError as error:
            return {"success": False, "message": str(error)}
        return {"success": True}
    if not peers or _FROM_A_WORKER in http.headers:
        return _UNKNOWN
    headers = {_FROM_A_WORKER: "1", "X-Api-Key": key or ""}
    async with aiohttp.ClientSession(headers=headers, timeout=aiohttp.ClientTimeout(PROBE_SECONDS)) as session:
        replies = await asyncio.gather(*(_ask(session, port, command) for port in peers))
    return next((reply for reply in replies if reply != _UNKNOWN), _UNKNOWN)


async def _ask(session: aiohttp.ClientSession, port: int, command: _Command) -> Json:
    body = {"id": command.id, "action": command.action}
    try:
        async with session.post(f"http://127.0.0.1:{port}{CONTROL_ROUTE}", json=body, raise_for_status=True) as reply:
            return dict(await reply.json())
    except (aiohttp.ClientError, asyncio.TimeoutError):
        return _UNKNOWN  # That worker is being replaced, and its responses are gone.
