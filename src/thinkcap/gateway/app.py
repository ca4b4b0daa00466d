"""The gateway's routes, behind its key and its limits."""

import asyncio
import hmac
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import msgspec
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from thinkcap.client.driver import Driver, Turn
from thinkcap.core import ThinkcapError
from thinkcap.gateway.body import LARGEST_BODY, read_bytes, read_json
from thinkcap.gateway.config import Config
from thinkcap.gateway.dialects import ROUTES
from thinkcap.gateway.dialects.anthropic import CountTokens
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.chat import Chat
from thinkcap.gateway.dialects.responses_request import NEEDS_STATE
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.metrics import Metrics
from thinkcap.gateway.proxy import pass_through
from thinkcap.gateway.reply import ClientGoneError, Reply, error_response, json_response
from thinkcap.session.plan import refuse_budget_on_plain_model
from thinkcap.session.request import Json
from thinkcap.upstreams.server import Server

log = logging.getLogger("thinkcap")

_CLIENT_LEFT = 499  # nginx's number for it.
_STORED_ROUTES = ("/responses/", "/conversations")
_SESSION_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass
class _Visit:
    """One request, as the log will tell of it."""

    http: web.Request
    dialect: type[Dialect]
    arrived: float = field(default_factory=time.monotonic)
    reply: Reply | None = None
    facts: Json = field(default_factory=dict)


class Gateway:
    """`driver` is None until the upstream is ready."""

    def __init__(self, config: Config, api_key: str | None, max_concurrency: int) -> None:
        self.driver: Driver | None = None
        self.open_requests = 0
        self._config = config
        self._api_key = api_key
        self._max_concurrency = max_concurrency
        self._metrics = Metrics()

    def application(self) -> web.Application:
        app = web.Application(client_max_size=LARGEST_BODY + 1)
        app.router.add_get("/health", self._health)
        app.router.add_route("*", "/{path:.*}", self._handle)
        return app

    async def _health(self, http: web.Request) -> web.Response:
        return json_response({"status": "ok"}) if self.driver else json_response({"status": "starting"}, 503)

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        # Upstreams answer with or without /v1, so neither spelling may slip past the budget.
        route = "/" + "/".join(filter(None, http.path.split("/"))).removeprefix("v1/")
        dialect = ROUTES.get(route) if http.method == "POST" else None
        visit, status = _Visit(http, dialect or Chat), _CLIENT_LEFT
        try:
            self._check_key(http)
            if route == "/metrics":
                response: web.StreamResponse = self._metrics_page()
            else:
                response = await self._admitted(visit, route, self._generate if dialect else self._other)
            status = response.status
        except ClientGoneError:
            raise asyncio.CancelledError from None
        except Exception as fault:
            error = _as_http_error(fault)
            status = error.status
            try:
                response = await visit.reply.fail(error) if visit.reply else error_response(visit.dialect, error)
            except ClientGoneError:
                raise asyncio.CancelledError from None
        finally:
            self._metrics.requests.labels(route if dialect else "other", status).inc()
            asyncio.get_running_loop().call_soon(_log, visit, status)  # Once the reply is on its way.
        return response

    def _metrics_page(self) -> web.Response:
        return web.Response(body=self._metrics.page(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _check_key(self, http: web.Request) -> None:
        if self._api_key is None:
            return
        scheme, _, bearer = http.headers.get("Authorization", "").partition(" ")
        offered = (bearer.strip() if scheme.lower() == "bearer" else "", http.headers.get("X-Api-Key", ""))
        wanted = self._api_key.encode()
        if not sum(hmac.compare_digest(key.encode(errors="replace"), wanted) for key in offered):
            raise HttpError("the API key is missing or wrong", 401)

    async def _admitted(
        self, visit: _Visit, route: str, serve: Callable[[_Visit, str, Driver], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        if self.driver is None:
            raise HttpError("the gateway is waiting for its upstream", 503, retry_after="1")
        if self.open_requests >= self._max_concurrency:
            raise HttpError(f"the gateway is at its limit of {self._max_concurrency} requests", 429, retry_after="1")
        self.open_requests += 1
        self._metrics.open_requests.inc()
        try:
            return await serve(visit, route, self.driver)
        finally:
            self.open_requests -= 1
            self._metrics.open_requests.dec()

    async def _generate(self, visit: _Visit, route: str, driver: Driver) -> web.StreamResponse:
        dialect = visit.dialect(await read_json(visit.http))
        model = await driver.upstream.model(dialect.request.model)
        visit.facts["model"], rules = model.name[:200], self._config.rules(model.name)
        if isinstance(dialect, CountTokens):
            return json_response(dialect.count(await driver.count(model, dialect.request, rules)))
        refuse_budget_on_plain_model(model, dialect.request)
        if not model.reasons and dialect.plain_body and isinstance(driver.upstream, Server):
            data = msgspec.json.encode(dialect.plain_body)
            return await pass_through(driver.upstream.http, visit.http, data, f"/v1{route}")
        session_id = _SESSION_ID.fullmatch(visit.http.headers.get("X-Session-Id", ""))
        reply = visit.reply = Reply(visit.http, dialect, self._metrics, visit.arrived)
        await driver.run(model, dialect.request, rules, reply.emit, Turn(session_id[0]) if session_id else Turn())
        return await reply.end()

    async def _other(self, visit: _Visit, route: str, driver: Driver) -> web.StreamResponse:
        if route.startswith(_STORED_ROUTES):
            raise HttpError(f"{visit.http.path[:200]} {NEEDS_STATE}")
        if isinstance(driver.upstream, Server):
            data = await read_bytes(visit.http)
            return await pass_through(driver.upstream.http, visit.http, data, visit.http.rel_url.raw_path_qs)
        if route != "/models":
            raise HttpError(f"the embedded engine has no route {visit.http.method} {visit.http.path}", 404)
        name = (await driver.upstream.model(None)).name
        card = {"id": name, "object": "model", "created": 0, "owned_by": "thinkcap"}
        return json_response({"object": "list", "data": [card]})


def _as_http_error(fault: Exception) -> HttpError:
    if isinstance(fault, ThinkcapError):
        return HttpError.of(fault)
    log.error("unexpected fault", exc_info=fault)
    return HttpError("the gateway failed unexpectedly; its log has the details", 500)


def _log(visit: _Visit, status: int) -> None:
    """One line of JSON, with no prompt, query or key in it."""
    line = {"method": visit.http.method, "path": visit.http.path[:200], "status": status, **visit.facts}
    line["ms"] = round((time.monotonic() - visit.arrived) * 1000, 1)
    if visit.reply and visit.reply.finishes:
        first = visit.reply.finishes[0]
        line |= {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": first.completion_tokens,
            **vars(first.report),
        }
    log.info("%s", msgspec.json.encode(line).decode())
