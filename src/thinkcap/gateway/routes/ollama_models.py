"""Ollama's routes about models, for upstreams that do not have them."""

import asyncio
from contextlib import suppress
from hashlib import sha256

from thinkcap.chat.request import Json
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.pool import PROBE_SECONDS, Pool
from thinkcap.core import UpstreamError
from thinkcap.gateway.dialects.ollama.reply import timestamp
from thinkcap.gateway.routes.ollama import is_ollama

LISTS = ("/api/tags", "/api/ps")
# Ollama's command line begins with the HEAD, to see whether the server is up.
ROUTES = {("HEAD", "/"), ("GET", "/api/version"), ("POST", "/api/show"), *(("GET", route) for route in LISTS)}
_API_VERSION = "0.24.0"  # The Ollama whose API this follows. Clients ask before they use tools or `think`.
_DETAILS = {
    **dict.fromkeys(("parent_model", "format", "family", "parameter_size", "quantization_level"), ""),
    "families": [],
}


async def answer(pool: Pool, endpoint: Endpoint, route: str, name: str | None) -> Json:
    if route in LISTS:
        return await listing(pool, route)
    return await _show(endpoint, name) if route == "/api/show" else {"version": _API_VERSION}


async def listing(pool: Pool, route: str) -> Json:
    """Every upstream's models. Those of another server count as loaded."""
    await pool.refresh()
    lists = await asyncio.gather(*(_models(endpoint, route) for endpoint in pool.connected))
    by_name: dict[str, Json] = {}
    for each in (each for entries in lists for each in entries):
        by_name.setdefault(each["name"], each)
    return {"models": [*by_name.values()]}


async def _show(endpoint: Endpoint, name: str | None) -> Json:
    model = await endpoint.upstream.model(name)
    template = model.format.template.source if model.format.template else ""
    able = {"completion": True, "tools": model.calls is not None or "tools" in template, "thinking": model.reasons}
    # Clients look for the context's length under the architecture's name, which other servers do not tell.
    info: Json = {"general.architecture": "unknown", "general.basename": model.id}
    return {
        "modelfile": "",
        "parameters": "",
        "template": template,
        "details": _DETAILS,
        "model_info": info | ({"unknown.context_length": model.context_tokens} if model.context_tokens else {}),
        "capabilities": [name for name, has in able.items() if has],
        "modified_at": timestamp(0),
    }


async def _models(endpoint: Endpoint, route: str) -> list[Json]:
    if not is_ollama(endpoint):
        return [entry(card["id"]) for card in endpoint.cards]
    assert endpoint.http
    with suppress(UpstreamError, asyncio.TimeoutError, KeyError, TypeError):  # One upstream's fault hides no other.
        reply = await asyncio.wait_for(endpoint.http.json(route), PROBE_SECONDS)
        return [each for each in reply["models"] if each["name"]]
    return []


def entry(name: str) -> Json:
    digest = sha256(name.encode()).hexdigest()  # Ollama's command line shows its start as the model's id.
    return {"name": name, "model": name, "modified_at": timestamp(0), "size": 0, "digest": digest, "details": _DETAILS}
