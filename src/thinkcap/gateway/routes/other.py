"""The routes that no dialect serves. Most go to the server of the model that they name."""

import asyncio
import re
from collections.abc import Callable

import msgspec
from aiohttp import web

from thinkcap.client.endpoint import Endpoint
from thinkcap.client.pool import Pool
from thinkcap.client.retries import on_any
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.dialects.responses.request import NEEDS_STATE
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.limits.body import Bodies
from thinkcap.gateway.policy.access import (
    generates_text,
    is_harmless_twice,
    is_inference,
    refuse_dot_segments,
)
from thinkcap.gateway.routes import ollama_models
from thinkcap.gateway.routes.listings import own_listing
from thinkcap.gateway.routes.ollama import is_ollama
from thinkcap.gateway.routes.proxy import pass_through, pass_through_in_a_slot
from thinkcap.gateway.writer import json_response

_STORED_ROUTES = ("/responses/", "/conversations")
_FORM_MODEL = re.compile(rb'; name="model"\r\n(?:[^\r\n]{1,200}\r\n){0,4}\r\n([^\r\n]{1,1024})\r\n')


async def other(
    context: RequestContext, pool: Pool, bodies: Bodies, take_body: Callable[[], bytes]
) -> web.StreamResponse:
    http, route, is_held = context.http, context.route, context.key.models is not None
    refuse_dot_segments(route)
    if route.startswith(_STORED_ROUTES):
        raise HttpError(f"{http.path[:200]} {NEEDS_STATE}")
    about_models = (http.method, route) in ollama_models.ROUTES
    with_key = about_models or context.settings.other_routes.forwards_api_key(http.method, route)
    if (listing := await own_listing(context, pool)) is not None:
        return json_response(listing)
    infers, url = is_inference(http.method, route), http.rel_url
    if is_held and not (infers or about_models):  # There is no telling which model such a route would reach.
        raise HttpError(f"this API key is held to its models, so it may not use {route[:200]}", 403)
    needs_name = len(pool.all) > 1 or infers
    data, name = await bodies.open(
        http, take_body(), lambda data: (data, _model_in(http, data) if needs_name else None)
    )
    if infers:  # A route that manages models gets the name as it came, so deleting an alias deletes no model.
        asked, name = name, (await context.resolve(name, pool))[0].model
        if name and (name != asked or is_held):
            data = await asyncio.to_thread(_with_model, context, data, name)
            url = url.update_query(model=name) if "model" in url.query else url

    async def serve(endpoint: Endpoint) -> web.StreamResponse:
        context.handle.endpoint = endpoint.name
        if about_models and not is_ollama(endpoint):
            return json_response(await ollama_models.answer(pool, endpoint, route, name))
        if endpoint.http is None:
            raise HttpError(f"the embedded engine has no route {http.method} {http.path[:200]}", 404)
        path = route if about_models else url.raw_path_qs
        if generates_text(http.method, route):
            return await pass_through_in_a_slot(context, endpoint, None, data, path, with_key)
        return await pass_through(context, endpoint.http, data, path, with_key)

    endpoints = await context.endpoints_for(name, pool)
    if is_harmless_twice(http.method, route):
        return await on_any(endpoints, context.handle, serve)
    return await serve(endpoints[0])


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


def _with_model(context: RequestContext, data: bytes, model: str) -> bytes:
    """The body, naming this model. Servers read forms differently, so a key that is held to its models sends none."""
    if context.key.models is None and (field := _FORM_MODEL.search(data)):
        return data[: field.start(1)] + model.encode() + data[field.end(1) :]
    try:
        fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise HttpError("the body must be a JSON object, for its model to be set") from None
    fields.pop("model", None)
    context.key.check_fields(fields)
    return msgspec.json.encode(fields | {"model": model})
