"""The routes that a dialect serves."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

import msgspec
from aiohttp import web

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.form import merged
from thinkcap.chat.request import Json, Request
from thinkcap.client.driver import Driver
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.pool import Pool
from thinkcap.client.retries import on_any
from thinkcap.client.route import Forwarding, Route, as_watched, choose_route, must_be_limited
from thinkcap.core import ContextError, FormatError, ModelError
from thinkcap.gateway.context import MODE_HEADER, RequestContext
from thinkcap.gateway.dialects.base import CountTokens, Dialect
from thinkcap.gateway.dialects.ollama.reply import OllamaDialect
from thinkcap.gateway.dialects.openai.reply import OpenAIDialect
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.limits.body import LARGE, Bodies
from thinkcap.gateway.limits.json_size import check_arguments, decode
from thinkcap.gateway.routes import ollama
from thinkcap.gateway.routes.proxy import pass_through, pass_through_in_a_slot
from thinkcap.gateway.writer import ResponseWriter, json_response
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan

MOST_SENT = 256 << 20  # Bytes that one request may have the gateway send, since each choice is a call of its own.
_ALWAYS_TOKENISED = 8 << 20  # Bytes of prompt, whatever the context.
_BYTES_PER_TOKEN = 8  # Twice what prose takes.


async def generate(
    context: RequestContext, pool: Pool, bodies: Bodies, take_body: Callable[[], bytes]
) -> web.StreamResponse:
    dialect, size = await bodies.open(context.http, take_body(), partial(_read_request, context.dialect))
    context.handle.is_large, context.handle.priority = size > LARGE, dialect.request.priority
    alias, effort = await context.resolve(dialect.request.model, pool)
    context.key.check_fields(dialect.request.upstream_fields)
    if context.alias or alias.model != dialect.request.model:
        alias.fill(dialect, effort)
    if isinstance(dialect, OpenAIDialect):
        dialect.reasoning_field = context.settings.reasoning_field or context.settings.config.reasoning_field
    endpoints = await context.endpoints_for(alias.model, pool)
    return await on_any(endpoints, context.handle, partial(_serve, context, dialect, size, endpoints))


async def _serve(
    context: RequestContext, dialect: Dialect, size: int, endpoints: Sequence[Endpoint], endpoint: Endpoint
) -> web.StreamResponse:
    context.handle.endpoint = endpoint.name
    if isinstance(dialect, OllamaDialect) and (own := await _leave_to_ollama(context, dialect, endpoint)) is not None:
        return own
    model = await endpoint.upstream.model(dialect.request.model)
    context.model, defaults = model.id, context.rules(model.id, *model.aliases)
    model = as_watched(model, defaults, endpoint.upstream.capabilities(model))
    if isinstance(dialect, OllamaDialect):
        if dialect.only_loads:
            return json_response(dialect.loaded())
        await ollama.fit(dialect, endpoint, model)
    request, driver = dialect.request, Driver(endpoints, endpoint, model, defaults, context.handle)
    if model.reasons and size > _ALWAYS_TOKENISED:
        await asyncio.to_thread(_refuse_endless_prompt, model, request)
    if isinstance(dialect, CountTokens):
        return json_response(dialect.count(await driver.count(request)))
    if dialect.plain_body and endpoint.http and _forwards(context, request, endpoint, model, Forwarding.SHARED_API):
        data = msgspec.json.encode(_forwarded_body(model, dialect))
        return await pass_through_in_a_slot(context, endpoint, model, data, f"/v1{context.route}")
    context.response_id = dialect.id
    context.reply = context.reply or ResponseWriter(context.http, dialect, context.handle)
    await driver.run(request, context.reply.emit)
    return await context.reply.end()


async def _leave_to_ollama(
    context: RequestContext, dialect: OllamaDialect, endpoint: Endpoint
) -> web.StreamResponse | None:
    """Ollama's own reply, where a budget is not needed or cannot reach. Otherwise None."""
    if not (endpoint.http and ollama.is_ollama(endpoint)):
        return None
    request, forwarding, model = dialect.request, ollama.forwarding_of(dialect), None
    if dialect.only_loads:
        return await pass_through(context, endpoint.http, msgspec.json.encode(ollama.own_body(dialect)), context.route)
    try:
        model = await endpoint.upstream.model(request.model)
    except (ModelError, FormatError):
        if must_be_limited(request, context.rules(request.model or ""), forwarding, None):
            raise
    # An Ollama that would ignore this field has failed to load above, unless it renders nothing for this model.
    only_renders = dialect.body.get("_debug_render_only") is True
    if (
        model
        and not (only_renders and model.has_vocabulary)
        and not _forwards(context, request, endpoint, model, forwarding)
    ):
        return None
    data = msgspec.json.encode(ollama.own_body(dialect))
    return await pass_through_in_a_slot(context, endpoint, model, data, context.route)


def _forwards(context: RequestContext, request: Request, endpoint: Endpoint, model: Model, how: Forwarding) -> bool:
    defaults, capabilities = context.rules(model.id, *model.aliases), endpoint.upstream.capabilities
    forwards = choose_route(model, request, defaults, capabilities(model), forwarding=how) is Route.FORWARD
    if forwards and model.reasons:  # The reply is the upstream's own, and has no place for a report.
        context.headers[MODE_HEADER] = "none"
    return forwards


def _forwarded_body(model: Model, dialect: Dialect) -> Json:
    """The template is told too, since the client's spelling of a switch or an effort may not be the server's."""
    request = dialect.request
    options = model.reasons and make_plan(model, BudgetDefaults(), request).request.template_options
    switch = {"chat_template_kwargs": options} if options else {}
    return merged(request.thinking.as_sent, dialect.plain_body or {}, switch)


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
    """Text that no context holds is not rendered or tokenised, here or upstream. An image's size says nothing."""
    limit = max(_ALWAYS_TOKENISED, _BYTES_PER_TOKEN * (model.context_tokens or 0))
    parts = [request.messages, request.tools, request.prompts, request.template_options, request.prompt_fields]
    if not request.has_media and len(msgspec.json.encode(parts)) > limit:
        raise ContextError(f"prompt is too long: it takes over {limit:,} bytes; shorten the prompt")
