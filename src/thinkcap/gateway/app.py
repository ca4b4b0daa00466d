"""What every request goes through: its key, the limits, an honest ending, and the log."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from thinkcap.chat.request import Json
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.pool import Pool
from thinkcap.core import ThinkcapError
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.limits.body import Bodies
from thinkcap.gateway.limits.connections import Connections
from thinkcap.gateway.limits.json_size import decode
from thinkcap.gateway.ops.logs import cause_of, describe, log_request
from thinkcap.gateway.ops.metrics import Metrics
from thinkcap.gateway.ops.tracing import tracing_from_environment
from thinkcap.gateway.policy.cors import Cors, is_preflight
from thinkcap.gateway.policy.keys import find_key
from thinkcap.gateway.policy.settings import Settings
from thinkcap.gateway.routes.control import CONTROL_ROUTE, Control
from thinkcap.gateway.routes.generation import generate
from thinkcap.gateway.routes.other import other
from thinkcap.gateway.writer import ClientGoneError, error_response, json_response


class Gateway:
    """`own` is this worker's address for the other workers, and `peers` are their own ports."""

    def __init__(self, settings: Settings, own: object = None, peers: Sequence[int] = ()) -> None:
        self.pool = Pool([Endpoint(source.location, source.keywords) for source in settings.sources])
        self.connections = Connections(settings.client_seconds)
        self.open_requests = 0  # Those that count against `max_concurrency`.
        self.settings = settings  # A reload replaces it.
        self._bodies = Bodies(settings.client_seconds)
        self._cors = Cors(settings.allow_origins, self.pool)
        self._metrics = Metrics()
        self.tracing = tracing_from_environment()
        self._draining = False
        self._contexts: dict[int, RequestContext] = {}  # By the id of aiohttp's request, which may not be hashable.
        self._control = Control(self._contexts.values(), own, peers)

    def application(self) -> web.Application:
        app = web.Application()
        app.router.add_route("*", "/{path:(?s:.*)}", self._handle)
        app.on_response_prepare.append(self._add_headers)
        return app

    async def drain(self) -> None:
        """Refuses new requests, waits for the open ones, and fails those that take too long."""
        self._draining = True
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.settings.drain_seconds
        while self._contexts and loop.time() < deadline:
            await asyncio.sleep(0.02)
        for context in self._contexts.values():
            context.interrupt(HttpError("the gateway shut down before the reply was done; ask again", 503, "1"))

    async def _handle(self, http: web.Request) -> web.StreamResponse:
        self.connections.saw_request(http)
        context = self._contexts[id(http)] = RequestContext(http, self.settings)
        if self.tracing and context.generates:
            self.tracing.begin(context)
        try:
            response = await self._respond(context)
            if not response.prepared:
                response.headers.update(context.headers)
            if self._draining:
                response.force_close()
            return response
        except ClientGoneError:
            raise asyncio.CancelledError from None
        finally:
            del self._contexts[id(http)]
            context.ended = time.monotonic()
            if context.reply:
                context.reply.close()
            if not _is_probe(http):
                asyncio.get_running_loop().call_soon(self._record, context)  # Once the reply is on its way.

    async def _respond(self, context: RequestContext) -> web.StreamResponse:
        try:
            response = await self._route(context)
            context.status = response.status
            return response
        except asyncio.CancelledError:
            if (error := context.interruption) is None:
                raise
            context.error = cause_of(error)
        except ClientGoneError:
            raise
        except ThinkcapError as fault:
            error = HttpError.of(fault.with_traceback(None))  # Or its frames would keep the body until a collection.
            context.error = cause_of(fault)
        except Exception as fault:
            error = HttpError(f"the gateway failed unexpectedly; its log has the details under {context.id}", 500)
            context.error = describe(fault)
        context.status = error.status
        if context.reply:
            return await context.reply.fail(error)
        if context.http.writer.output_size and context.http.transport:
            context.http.transport.abort()  # It was being passed through, and a clean end would make it look whole.
        return error_response(context.dialect, error)

    async def _route(self, context: RequestContext) -> web.StreamResponse:
        http = context.http
        if "Origin" in http.headers:
            context.headers |= await self._cors.headers(http)
        if is_preflight(http):  # Browsers send no key with it.
            return web.Response(status=204)
        if self._draining:
            raise HttpError("the gateway is shutting down; ask again", 503, retry_after="1")
        if _is_probe(http):
            return await self._ready(http) if http.path == "/ready" else self._health()
        context.key = find_key(http, context.settings.keys)
        if context.route == "/metrics":
            if not context.key.may_monitor:
                raise HttpError("the metrics name every model, so a key that is held to some may not read them", 403)
            await self.pool.refresh()
            page = await asyncio.to_thread(self._metrics.page, [await _status(each) for each in self.pool.all])
            return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})
        if context.route == CONTROL_ROUTE and http.method == "POST":  # It must get through when every place is taken.
            body = await self._bodies.open(http, await self._bodies.read(http), decode)
            return json_response(await self._control.answer(context, body))
        if not self.pool.connected:
            raise HttpError("the gateway is waiting for its upstream", 503, retry_after="1")
        # A body that is slow to arrive holds no place. It is handed on in a list, so that it is freed once decoded.
        data = [await self._bodies.read(http)]
        if self.open_requests >= (limit := self.settings.max_concurrency):
            raise HttpError(f"the gateway is at its limit of {limit} requests", 429, retry_after="1")
        self.open_requests += 1
        self._metrics.open_requests.inc()
        try:
            return await (generate if context.generates else other)(context, self.pool, self._bodies, data.pop)
        finally:
            self.open_requests -= 1
            self._metrics.open_requests.dec()

    def _health(self) -> web.Response:
        return json_response({"status": "ok"}) if self.pool.connected else json_response({"status": "starting"}, 503)

    async def _ready(self, http: web.Request) -> web.Response:
        """One dead upstream must not take the gateway out of a load balancer. Only a key holder learns addresses."""
        await self.pool.refresh()
        upstreams = [{"ready": endpoint.fault is None} for endpoint in self.pool.all]
        with suppress(HttpError):
            if find_key(http, self.settings.keys).may_monitor:
                upstreams = [await _status(endpoint) for endpoint in self.pool.all]
        ready = [each["ready"] for each in upstreams]
        status = "ok" if all(ready) else "degraded" if any(ready) else "down"
        return json_response({"status": status, "upstreams": upstreams}, 200 if any(ready) else 503)

    async def _add_headers(self, http: web.Request, response: web.StreamResponse) -> None:
        """For a stream, whose headers leave while its request is still being handled."""
        if context := self._contexts.get(id(http)):
            response.headers.update(context.headers)

    def _record(self, context: RequestContext) -> None:
        self._metrics.count(context)
        log_request(facts := context.facts())
        if self.tracing and context.generates:
            self.tracing.end(context, facts)


async def _status(endpoint: Endpoint) -> Json:
    slots, running, waiting = await endpoint.queues.usage()
    state = {"ready": endpoint.fault is None, "upstream": endpoint.name, "error": endpoint.fault}
    models = [card["id"] for card in endpoint.cards]
    return state | {"models": models, "slots": slots, "running": running, "waiting": waiting}


def _is_probe(http: web.Request) -> bool:
    """These need no key, and would fill the log."""
    return http.path in ("/health", "/ready") and http.method in ("GET", "HEAD")
