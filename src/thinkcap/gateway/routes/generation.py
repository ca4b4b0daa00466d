"""What the gateway does with a request that it has let in."""

import asyncio
import re
from collections.abc import Callable
from functools import partial

import msgspec
from aiohttp import web

from thinkcap.chat.request import Request
from thinkcap.client.driver import Driver
from thinkcap.core import ContextError, refusal
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.dialects.anthropic.reply import CountTokens
from thinkcap.gateway.dialects.base import Dialect
from thinkcap.gateway.dialects.ollama.reply import OllamaDialect
from thinkcap.gateway.dialects.responses.request import NEEDS_STATE
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.limits.body import LARGE, Bodies
from thinkcap.gateway.limits.json_size import check_arguments, decode
from thinkcap.gateway.policy.access import refuse_dot_segments
from thinkcap.gateway.policy.settings import Settings
from thinkcap.gateway.routes import ollama_models
from thinkcap.gateway.routes.ollama import is_ollama, serve_or_fit
from thinkcap.gateway.routes.proxy import pass_through
from thinkcap.gateway.targets import Target, Targets
from thinkcap.gateway.writer import ResponseWriter, json_response
from thinkcap.models.model import Model
from thinkcap.session.plan import refuse_budget_on_plain_model

LONGEST_NAME = 1024
MOST_SENT = 256 << 20  # Bytes that one request may have the gateway send, since each choice is a call of its own.
_ALWAYS_TOKENISED = 8 << 20  # Bytes of prompt, whatever the context.
_BYTES_PER_TOKEN = 8  # Twice what prose takes.
_STORED_ROUTES = ("/responses/", "/conversations")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n')


class Routes:
    def __init__(self, settings: Settings, targets: Targets, bodies: Bodies) -> None:
        self._settings, self._targets, self._bodies = settings, targets, bodies

    async def generate(self, context: RequestContext, take_body: Callable[[], bytes]) -> web.StreamResponse:
        read = partial(_read_request, context.dialect)
        dialect, size = await self._bodies.open(context.http, take_body(), read)
        context.handle.is_large = size > LARGE
        target, driver = await self._reach(context, dialect.request.model)
        if isinstance(dialect, OllamaDialect):
            response = await serve_or_fit(context, dialect, target, self._settings.config)
            if response is not None:
                return response
        request = dialect.request
        model = await driver.upstream.model(request.model)
        context.model, defaults = model.id, self._settings.config.rules(model.id, *model.aliases)
        if model.reasons and size > _ALWAYS_TOKENISED:
            await asyncio.to_thread(_refuse_endless_prompt, model, request)
        if isinstance(dialect, CountTokens):
            return json_response(dialect.count(await driver.count(model, request, defaults)))
        refuse_budget_on_plain_model(model, request)
        if not model.reasons and dialect.plain_body and target.http:
            data = msgspec.json.encode(dialect.plain_body)
            return await pass_through(target.http, context.http, data, f"/v1{context.route}", with_key=True)
        context.response_id = dialect.id
        reply = context.reply = ResponseWriter(context.http, dialect)
        await driver.run(model, request, defaults, reply.emit, context.handle)
        return await reply.end()

    async def other(self, context: RequestContext, take_body: Callable[[], bytes]) -> web.StreamResponse:
        """It goes to the server of the model that it names."""
        http, route, several = context.http, context.route, len(self._targets.all) > 1
        refuse_dot_segments(route)
        if route.startswith(_STORED_ROUTES):
            raise HttpError(f"{http.path[:200]} {NEEDS_STATE}")
        if (http.method, route) in ollama_models.ROUTES:
            return await self._ollama_models(context, take_body)
        with_key = self._settings.other_routes.forwards_api_key(http.method, route)
        if route == "/models" and http.method == "GET" and (several or not self._targets.all[0].http):
            await self._targets.refresh()
            return json_response({"object": "list", "data": self._targets.cards()})
        data, name = await self._bodies.open(http, take_body(), lambda data: (data, several and _model_in(http, data)))
        target, _ = await self._reach(context, name or None)
        if target.http is None:
            raise HttpError(f"the embedded engine has no route {http.method} {http.path[:200]}", 404)
        return await pass_through(target.http, http, data, http.rel_url.raw_path_qs, with_key)

    async def _ollama_models(self, context: RequestContext, take_body: Callable[[], bytes]) -> web.StreamResponse:
        """Ollama answers for itself, unless the list is to hold other upstreams' models too."""
        http, route = context.http, context.route
        if route in ollama_models.LISTS and len(self._targets.all) > 1:
            return json_response(await ollama_models.listing(self._targets, route))
        data, name = await self._bodies.open(http, take_body(), lambda data: (data, _model_in(http, data)))
        target, _ = await self._reach(context, name)
        if target.http and is_ollama(target):
            return await pass_through(target.http, http, data, route, with_key=True)
        return json_response(await ollama_models.answer(self._targets, target, route, name))

    async def _reach(self, context: RequestContext, model: str | None) -> tuple[Target, Driver]:
        if model and len(model) > LONGEST_NAME:
            raise refusal("model", f"may hold {LONGEST_NAME} characters")
        context.model = model
        target = await self._targets.serving(model)
        context.upstream = target.name
        if target.driver is None:
            raise HttpError("the gateway is waiting for its upstream", 503, retry_after="1")
        return target, target.driver


def _read_request(kind: type[Dialect], data: bytes) -> tuple[Dialect, int]:
    """With its size in bytes."""
    body = decode(data)
    body.pop("reasoning_control", None)  # llama.cpp's clients must ask for what is always on here.
    dialect = kind(body)
    request = dialect.request
    if len(data) <= LARGE:
        return dialect, len(data)
    check_arguments(request.messages)
    if (choices := request.n * max(len(request.prompts), 1)) > 1:
        shared = len(msgspec.json.encode([request.upstream_fields, request.constraint]))
        if request.n * (len(data) - shared) + choices * shared > MOST_SENT:
            raise HttpError(f"the choices would take over {MOST_SENT >> 20} MiB to send; ask for fewer at once", 413)
    return dialect, len(data)


def _refuse_endless_prompt(model: Model, request: Request) -> None:
    """Text that no context holds is not rendered or tokenised, here or upstream. Chats with images never are."""
    limit = max(_ALWAYS_TOKENISED, _BYTES_PER_TOKEN * (model.context_tokens or 0))
    parts = [request.messages, request.tools, request.prompts, request.template_options, request.prompt_fields]
    if not request.has_media and len(msgspec.json.encode(parts)) > limit:
        raise ContextError(f"prompt is too long: it takes over {limit:,} bytes; shorten the prompt")


class _Named(msgspec.Struct):
    model: str | None = None
    name: str | None = None  # Ollama's older word for it.


def _model_in(http: web.Request, data: bytes) -> str | None:
    """Servers take it in JSON, in a form, in the query, or in the path of a model's own card."""
    if http.content_type == "multipart/form-data":
        field = _FORM_MODEL.search(data)
        return field[1].decode(errors="replace") if field else None
    try:
        fields = msgspec.json.decode(data, type=_Named)
        named = fields.model or (fields.name if http.path.startswith("/api/") else None)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        named = None
    return named or http.query.get("model") or (http.method == "GET" and http.path.partition("/models/")[2]) or None
