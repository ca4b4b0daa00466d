"""Which web pages may call: those that the operator names, or else those that the upstreams allow."""

import asyncio
from collections.abc import Sequence

from aiohttp import web
from cachetools import TTLCache

from thinkcap.client.pool import PROBE_SECONDS, Pool
from thinkcap.core import UpstreamError
from thinkcap.gateway.errors import HttpError
from thinkcap.upstreams.http import Http

_ALLOW_ORIGIN = "Access-Control-Allow-Origin"
_ASKED_METHOD, _ASKED_HEADERS = "Access-Control-Request-Method", "Access-Control-Request-Headers"
_FOR_REPLIES = (_ALLOW_ORIGIN, "Access-Control-Allow-Credentials")
_REMEMBERED_SECONDS = 60

Headers = dict[str, str]


def is_preflight(http: web.Request) -> bool:
    return http.method == "OPTIONS" and _ASKED_METHOD in http.headers and "Origin" in http.headers


class Cors:
    def __init__(self, origins: Sequence[str], pool: Pool) -> None:
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        self._pool = pool
        self._remembered: TTLCache[tuple[str, ...], Headers] = TTLCache(256, _REMEMBERED_SECONDS)

    async def headers(self, http: web.Request) -> Headers:
        """For the reply to a request that has an Origin. Raises if that is not allowed.

        Leaving the headers out would only hide the reply, since a page can send a plain POST with no preflight.
        """
        asked = {"Origin": http.headers["Origin"], _ASKED_METHOD: http.headers.get(_ASKED_METHOD, http.method)}
        if _ASKED_HEADERS in http.headers:
            asked[_ASKED_HEADERS] = http.headers[_ASKED_HEADERS]
        sendable = all(value.isascii() and value.isprintable() for value in asked.values())
        if not (granted := sendable and (self._own(asked) if self._origins else await self._upstreams(asked))):
            why = f"this web page may not call the gateway; its operator can add {asked['Origin']!a:.200}"
            raise HttpError(f"{why} to --allow-origin", 403)
        if not is_preflight(http):
            granted = {name: granted[name] for name in _FOR_REPLIES if name in granted}
            granted["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"
        return granted | {"Vary": "Origin"}

    def _own(self, asked: Headers) -> Headers:
        if self._origins.isdisjoint(("*", asked["Origin"].lower())):
            return {}
        return {
            _ALLOW_ORIGIN: "*" if "*" in self._origins else asked["Origin"],
            "Access-Control-Allow-Methods": asked[_ASKED_METHOD],
            "Access-Control-Allow-Headers": asked.get(_ASKED_HEADERS, ""),
            "Access-Control-Max-Age": "600",
        }

    async def _upstreams(self, asked: Headers) -> Headers:
        """A preflight names no model, so every upstream that answers must agree."""
        question = (*asked.values(),)
        if (granted := self._remembered.get(question)) is not None:
            return granted
        servers = [endpoint.http for endpoint in self._pool.connected if endpoint.http]
        replies = await asyncio.gather(*(_preflight(server, asked) for server in servers))
        if not (answers := [reply for reply in replies if reply is not None]):
            if servers or not self._pool.connected:
                raise HttpError("no upstream is answering, so none can allow this web page", 503, retry_after="1")
            return {}  # The embedded engine allows none.
        agreed = all(answer.get(_ALLOW_ORIGIN) in ("*", asked["Origin"]) for answer in answers)
        granted = self._remembered[question] = answers[0] if agreed else {}
        return granted


async def _preflight(server: Http, asked: Headers) -> Headers | None:
    async def ask() -> Headers:
        async with server.open("OPTIONS", "/v1/chat/completions", None, asked, with_key=False) as reply:
            named = ((name.title(), value) for name, value in reply.headers.items())
            return {name: value for name, value in named if name.startswith("Access-Control-")}

    try:
        return await asyncio.wait_for(ask(), PROBE_SECONDS)
    except (UpstreamError, asyncio.TimeoutError):
        return None
