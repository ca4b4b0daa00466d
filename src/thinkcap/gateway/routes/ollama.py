"""Fits Ollama's API to the upstream, which may be Ollama itself or another server."""

import asyncio
from dataclasses import replace

from thinkcap.chat.images import escaped
from thinkcap.chat.request import Json
from thinkcap.client.endpoint import Endpoint
from thinkcap.client.route import Forwarding
from thinkcap.core import UpstreamError, refusal
from thinkcap.gateway.dialects.ollama.reply import OllamaDialect, OllamaGenerate
from thinkcap.models.model import Model
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.ollama import IMAGE_MARKER, Ollama

_OLLAMAS_OWN = ("suffix", "template", "context", "_debug_render_only")
_OWN_PROMPT = ("raw", "suffix", "template")


def is_ollama(endpoint: Endpoint) -> bool:
    return endpoint.upstream.name == Ollama.name


def forwarding_of(dialect: OllamaDialect) -> Forwarding:
    return Forwarding.OWN_PROMPT if any(map(dialect.body.get, _OWN_PROMPT)) else Forwarding.OWN_API


def own_body(dialect: OllamaDialect) -> Json:
    return dialect.body | ({"think": False} if dialect.request.thinking.is_off else {})


async def fit(dialect: OllamaDialect, endpoint: Endpoint, model: Model) -> None:
    """Make `dialect.request` ready to be run like any other."""
    dialect.eos_token_ids = model.format.eos_token_ids
    if endpoint.http and is_ollama(endpoint):
        dialect.request = replace(dialect.request, upstream_fields=dialect.passed_to_ollama)
        can_steer = not endpoint.upstream.capabilities(model).unsteerable_reason
        if isinstance(dialect, OllamaGenerate) and (can_steer or dialect.body.get("context")):
            await _take_prompt(dialect, endpoint.http, model)
    elif names := [name for name in _OLLAMAS_OWN if dialect.body.get(name)]:
        raise refusal(names[0], f"needs Ollama itself, and the upstream is {endpoint.upstream.name}; leave it out")
    elif dialect.request.prompts and not model.reasons and endpoint.http:
        raise refusal("raw", "is not served for a model that does not reason; use /v1/completions")


async def _take_prompt(dialect: OllamaGenerate, ollama: Http, model: Model) -> None:
    """The prompt is text, in which Ollama or the client has marked the places of any images."""
    prompt, passed = dialect.body.get("prompt") or "", dialect.request.upstream_fields
    if not dialect.body.get("raw"):
        prompt = await _render(dialect, ollama)
        dialect.context = await asyncio.to_thread(model.format.files.vocabulary.encode, prompt.encode())
    passed = passed | {"images": dialect.body.get("images")}
    dialect.request = replace(dialect.request, messages=[], prompts=[prompt], upstream_fields=passed)


async def _render(dialect: OllamaGenerate, ollama: Http) -> str:
    """Only Ollama can apply `template`, `suffix` and `context`."""
    # With a `keep_alive` of 0 it would unload the model that it has just loaded.
    body = own_body(dialect) | {"stream": False, "keep_alive": None, "_debug_render_only": True}
    if body.get("images"):
        body |= {name: escaped(body.get(name), IMAGE_MARKER) for name in ("prompt", "system")}
    rendered = await ollama.json("/api/generate", body)
    try:
        return str(rendered["_debug_info"]["rendered_template"])
    except (KeyError, TypeError):
        raise UpstreamError("this Ollama does not show its prompts; upgrade it") from None
