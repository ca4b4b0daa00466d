"""Fits Ollama's API to the upstream. Ollama itself serves whatever a budget is not needed for, or cannot reach."""

import asyncio
from dataclasses import replace

import msgspec
from aiohttp import web

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.request import Json, Request
from thinkcap.core import UNLIMITED, BudgetError, FormatError, ModelError, UpstreamError, refusal
from thinkcap.gateway.context import RequestContext
from thinkcap.gateway.dialects.ollama.reply import OllamaDialect, OllamaGenerate
from thinkcap.gateway.policy.config import Config
from thinkcap.gateway.routes.proxy import pass_through
from thinkcap.gateway.targets import Target
from thinkcap.gateway.writer import json_response
from thinkcap.models.model import Model
from thinkcap.session.plan import make_plan
from thinkcap.session.tool_choice import why_not_steered
from thinkcap.upstreams.base import Upstream
from thinkcap.upstreams.http import Http
from thinkcap.upstreams.servers.ollama import Ollama

_OLLAMAS_OWN = ("suffix", "template", "context", "_debug_render_only")
_VERBATIM = ("raw", "suffix", "template")  # Their replies need not be a chat's turn.


async def serve_or_fit(
    context: RequestContext, dialect: OllamaDialect, target: Target, config: Config
) -> web.StreamResponse | None:
    """The response, or None once `dialect.request` is ready to be run like any other."""
    assert target.driver
    upstream = target.driver.upstream
    if not (target.http and is_ollama(target)):
        return await _before_another_server(dialect, target, upstream)
    if not dialect.only_loads and (model := await _model_to_steer(dialect, upstream, config)):
        dialect.eos_token_ids = model.format.eos_token_ids
        dialect.request = replace(dialect.request, upstream_fields=dialect.passed_to_ollama)
        if isinstance(dialect, OllamaGenerate) and not dialect.body.get("raw"):
            await _render(dialect, target.http, model)
        return None
    data = msgspec.json.encode(_own_body(dialect))
    return await pass_through(target.http, context.http, data, context.route, with_key=True)


def is_ollama(target: Target) -> bool:
    return target.driver is not None and target.driver.upstream.name == Ollama.name


def listed_name(target: Target, name: str | None) -> str | None:
    """Ollama's clients may add its default tag."""
    listed = any(card["id"] == name for card in target.cards)
    return name.removesuffix(":latest") if name and not listed else name


async def _before_another_server(dialect: OllamaDialect, target: Target, upstream: Upstream) -> web.Response | None:
    dialect.request = replace(dialect.request, model=listed_name(target, dialect.request.model))
    model = await upstream.model(dialect.request.model)
    if dialect.only_loads:
        return json_response(dialect.loaded())
    if names := [name for name in _OLLAMAS_OWN if dialect.body.get(name)]:
        raise refusal(names[0], f"needs Ollama itself, and the upstream is {upstream.name}; leave it out")
    if dialect.request.prompts and not model.reasons and target.http:
        raise refusal("raw", "is not served for a model that does not reason; use /v1/completions")
    dialect.eos_token_ids = model.format.eos_token_ids
    return None


async def _model_to_steer(dialect: OllamaDialect, upstream: Upstream, config: Config) -> Model | None:
    """None if the request goes to Ollama as it is. An operator's default holds where it can, and a limit always."""
    request = dialect.request
    try:
        model = await upstream.model(request.model)
    except (ModelError, FormatError):
        if _must_be_limited(dialect, config.rules(request.model or "")):
            raise
        return None
    if dialect.body.get("_debug_render_only") is True:  # An Ollama that would ignore this has failed to load above.
        return None
    defaults = config.rules(model.id, *model.aliases)
    if not model.reasons:
        return model if request.thinking.has_budget else None  # Which is then refused.
    if why := "it has images" if request.has_media else why_not_steered(model, request):
        if _must_be_limited(dialect, defaults, model):
            cure = "set think to false" if _obeys_think(dialect, model) else "leave those out"
            raise BudgetError(f"Ollama cannot keep a budget on this request, since {why}; {cure}")
        return None
    return None if _is_verbatim(dialect) and not _has_any_limit(model, defaults, request) else model


def _must_be_limited(dialect: OllamaDialect, defaults: BudgetDefaults, model: Model | None = None) -> bool:
    capped = defaults.max_budget is not None
    if _is_off(dialect.request):
        return capped and not _obeys_think(dialect, model)
    return capped or dialect.request.thinking.names_a_limit


def _obeys_think(dialect: OllamaDialect, model: Model | None) -> bool:
    """`think: false` works through the template, so a prompt that the client writes or ends itself can undo it.

    A model that thinkcap cannot read is taken to have the switch.
    """
    template = model and model.format.template
    prefilled = any(message["role"] == "assistant" for message in dialect.request.messages[-1:])
    return not (_is_verbatim(dialect) or prefilled) and (not template or template.switch.off is not None)


def _is_verbatim(dialect: OllamaDialect) -> bool:
    return any(map(dialect.body.get, _VERBATIM))


def _has_any_limit(model: Model, defaults: BudgetDefaults, request: Request) -> bool:
    """`think: false` alone is Ollama's own switch, which it keeps itself."""
    thinking = replace(request.thinking, enabled=None)
    policy = make_plan(model, defaults, replace(request, thinking=thinking)).machine.policy
    return bool(thinking.options) or policy.ceiling < UNLIMITED


def _is_off(request: Request) -> bool:
    return request.thinking.enabled is False or request.thinking.options.get("budget") == 0


def _own_body(dialect: OllamaDialect) -> Json:
    return dialect.body | ({"think": False} if _is_off(dialect.request) else {})


async def _render(dialect: OllamaGenerate, ollama: Http, model: Model) -> None:
    """Only Ollama can apply `template`, `suffix` and `context`."""
    # With a `keep_alive` of 0 it would unload the model that it has just loaded.
    body = _own_body(dialect) | {"stream": False, "keep_alive": None, "_debug_render_only": True}
    rendered = await ollama.json("/api/generate", body)
    try:
        prompt = str(rendered["_debug_info"]["rendered_template"])
    except (KeyError, TypeError):
        raise UpstreamError("this Ollama does not show its prompts; upgrade it") from None
    dialect.request = replace(dialect.request, messages=[], prompts=[prompt])
    dialect.context = await asyncio.to_thread(model.format.files.vocabulary.encode, prompt.encode())
