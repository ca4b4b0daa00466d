"""The one choice of route: sets a request against what its upstream can do, and refuses what the route cannot keep."""

import asyncio
from dataclasses import replace
from enum import Enum, auto

from thinkcap.chat.continuation import split_prefill
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.generation import ChatWay, NativeBudget
from thinkcap.chat.images import has_other_media
from thinkcap.chat.request import Request
from thinkcap.core import (
    OPTIONS,
    UNLIMITED,
    BudgetError,
    Feature,
    FormatError,
    Machine,
    Mode,
    RequestError,
    refusal,
    unsupported,
)
from thinkcap.models.model import Model
from thinkcap.models.tool_choice import why_not_steered
from thinkcap.session.open_thought import open_thought
from thinkcap.session.plan import Plan, make_plan, warn_once
from thinkcap.upstreams.base import Capabilities, Upstream

# Events have no place for what these return, or they would undo the session's own stops and counts.
_UNCARRIED = {
    *("logprobs", "top_logprobs", "prompt_logprobs", "n_probs", "return_token_ids", "echo", "suffix", "audio"),
    *("use_beam_search", "ignore_eos", "min_tokens", "include_stop_str_in_output", "no_stop_trim", "stop_regex"),
    *("functions", "function_call", "truncate_prompt_tokens", "best_of", "n_cmpl"),
}
_CUT_FEATURES = Feature.MESSAGE | Feature.RULE | Feature.CLOCK  # Those of a cut on a chat route.
_PLANNED = Feature.HISTORY  # The plan has kept these before any route is taken.
_NEEDS_STEERING = "needs steer mode, but this request goes to the upstream's chat route"


class Route(Enum):
    STEER = auto()
    CHAT = auto()  # To the upstream's chat route. `choose_chat_way` says how a budget is kept there.
    FORWARD = auto()  # The request goes to the upstream as it came, and the reply comes back as it is.


class Forwarding(Enum):
    """How far the upstream itself could serve the request as it came."""

    NONE = auto()
    SHARED_API = auto()  # It speaks this API too, but would not read the request's thinking fields.
    OWN_API = auto()  # The API is its own, with a switch that turns thinking off.
    OWN_PROMPT = auto()  # The same, but the client writes the prompt, so the reply need not be a chat's turn.


def as_watched(model: Model, defaults: BudgetDefaults, capabilities: Capabilities) -> Model:
    """A host's model may think on other questions than the probes', so under a ceiling it is taken to reason."""
    may_think = capabilities.is_billed and not model.has_vocabulary and defaults.max_budget is not None
    return replace(model, reasons=True) if may_think else model


def choose_route(
    model: Model,
    request: Request,
    defaults: BudgetDefaults,
    capabilities: Capabilities,
    preferred: Mode = "steer",
    forwarding: Forwarding = Forwarding.NONE,
) -> Route:
    """An operator's default holds where it can, and a ceiling or a request's own budget always."""
    why_not = why_not_steerable(model, request, capabilities)
    if not model.reasons:
        _refuse_budget_on_plain_model(model, request)
        if forwarding is not Forwarding.NONE:
            return Route.FORWARD
        route = Route.CHAT if capabilities.chat else Route.STEER
    elif request.messages and (why_not or (preferred != "steer" and not open_thought(request))):
        route = Route.CHAT
    else:
        route = Route.STEER
    is_raw = forwarding is Forwarding.OWN_PROMPT or not request.messages
    if why_not and is_raw and model.reasons:
        obstacle: RequestError | None = refusal("prompt", f"cannot be steered, since {why_not}; send a chat")
    else:
        obstacle = _uncarried(model, request, capabilities, route)
    if obstacle and (forwarding is Forwarding.NONE or must_be_limited(request, defaults, forwarding, model)):
        raise obstacle
    needs_nothing = forwarding is Forwarding.OWN_PROMPT or (forwarding is Forwarding.OWN_API and why_not)
    return Route.FORWARD if obstacle or (needs_nothing and not _has_any_limit(model, request, defaults)) else route


def why_not_steerable(model: Model, request: Request, capabilities: Capabilities) -> str | None:
    if field := next(filter(request.upstream_fields.get, capabilities.chat_only_fields), None):
        return f"only the upstream's chat route takes {field}"
    why_not = capabilities.unsteerable_reason or why_media_is_not_steered(request, capabilities)
    return why_not or why_not_steered(model, request)


def why_media_is_not_steered(request: Request, capabilities: Capabilities) -> str | None:
    if not capabilities.images:
        return "it has images" if request.has_media else None
    return "it has audio, video or an image's URL" if has_other_media(request.messages) else None


def must_be_limited(request: Request, defaults: BudgetDefaults, forwarding: Forwarding, model: Model | None) -> bool:
    """Whether the upstream's own switch is too little. `model` is None if thinkcap cannot read it."""
    capped = defaults.max_budget is not None
    if request.thinking.is_off:
        return capped and not _obeys_switch(request, forwarding, model)
    return capped or request.thinking.names_a_limit or bool(unsupported(request.thinking.options, Feature.NONE))


async def fit_to_steering(upstream: Upstream, plan: Plan, defaults: BudgetDefaults) -> Plan:
    """Refuses a request's options that the upstream cannot keep, and leaves out such a penalty of the operator's."""
    if not upstream.capabilities(plan.model).logprobs:
        _keep_to(~Feature.SCORES, plan, defaults, f"needs log-probabilities, which {upstream.name} does not stream")
    policy = plan.machine.policy
    if not policy.hesitation_penalty or await upstream.takes_biases(plan.model):
        return plan
    _keep_to(~Feature.BIAS, plan, defaults, f"needs logit_bias, which {upstream.name} does not take")
    return replace(plan, machine=Machine(plan.machine.table, replace(policy, hesitation_penalty=0)))


async def choose_chat_way(upstream: Upstream, plan: Plan, defaults: BudgetDefaults, preferred: Mode) -> ChatWay:
    """The upstream's own cap if that keeps all that is asked, or else a cut of ours, or else no budget."""
    model, request, capabilities = plan.model, plan.request, upstream.capabilities(plan.model)
    why_not = why_not_steerable(model, request, capabilities)
    if request.tools and why_not and not capabilities.chat:
        raise refusal("tools", f"cannot be served by {upstream.name}: {why_not}")
    if defaults.max_budget is not None and plan.machine.markers.start in split_prefill(request.messages)[2]:
        raise refusal("messages", "end in a prefill that opens a thought, where the ceiling cannot be kept")
    own = await upstream.native_budget(model, plan.machine.policy, plan.delegated_budget)
    opened = not own.parses_reasoning and await asyncio.to_thread(model.opens_thought, request.template_options)
    way = ChatWay("delegate", own, opens_thought=opened, is_billed=capabilities.is_billed)
    if plan.is_switched_off:
        return way
    # A default that no cut would keep either is no reason to leave the upstream's own cap.
    cuttable = {name: value for name, value in defaults.options.items() if OPTIONS[name].needs in _CUT_FEATURES}
    keeps_all = not own.why_not and not unsupported({**cuttable, **request.thinking.options}, own.features | _PLANNED)
    if keeps_all and (preferred == "delegate" or (own.holds and preferred == "steer")):
        _keep_to(own.features, plan, defaults, _NEEDS_STEERING)
        return way
    cutting = await upstream.cutting(model)
    if not cutting.why_not or (cutting.turns_off and plan.delegated_budget == 0):
        # A server may hold its grammar back until it sees the thought end, which it does not in a prefill.
        prefers_reask = preferred == "reask" or request.constraint or request.must_call
        prefills = cutting.prefills and not (prefers_reask and cutting.turns_off)
        _keep_to(_CUT_FEATURES | (Feature.PREFIX if prefills else Feature.NONE), plan, defaults, _NEEDS_STEERING)
        no_cap = NativeBudget(parses_reasoning=own.parses_reasoning)
        return replace(way, mode="chat" if prefills else "reask", budget=no_cap, can_reask=cutting.turns_off)
    _keep_to(own.features, plan, defaults, f"needs a cut that {upstream.name} does not allow, since {cutting.why_not}")
    if own.holds:
        return way
    facts = {"Steering": why_not, "The server's own cap": own.why_not, "Its chat route": cutting.why_not}
    why = " ".join(f"{name} is ruled out, since {fact}." for name, fact in facts.items() if fact)
    if defaults.max_budget is not None or request.thinking.names_a_limit or request.thinking.budget == 0:
        cure = (
            "The operator has set a ceiling"
            if defaults.max_budget is not None
            else "Send thinking_budget -1 to go without"
        )
        raise BudgetError(f"no budget can be kept for this request to {model.name}. {why} {cure}")
    if plan.delegated_budget is not None:
        warn_once(f"no budget is kept on {model.id}. {why}")
    return replace(way, mode="none")


def _obeys_switch(request: Request, forwarding: Forwarding, model: Model | None) -> bool:
    """The switch works through the template, so a prompt that the client writes or ends itself can undo it."""
    template = model and model.format.template
    prefilled = any(message["role"] == "assistant" for message in request.messages[-1:])
    # A model that cannot be read is taken to have one.
    has_switch = not model or bool(template and template.switch.off)
    return has_switch and not prefilled and forwarding is not Forwarding.OWN_PROMPT


def _has_any_limit(model: Model, request: Request, defaults: BudgetDefaults) -> bool:
    """Beyond the upstream's own switch, which it keeps itself."""
    thinking = replace(request.thinking, enabled=None)
    policy = make_plan(model, defaults, replace(request, thinking=thinking)).machine.policy
    return bool(thinking.options) or policy.ceiling < UNLIMITED


def _refuse_budget_on_plain_model(model: Model, request: Request) -> None:
    if request.thinking.has_budget or request.thinking.required:
        known = model.has_vocabulary
        shown, cure = ("reasoning markers", "start and end markers") if known else ("thought", "tokenizer")
        raise FormatError(
            f"{model.name} shows no {shown}, so a thinking budget cannot be enforced; "
            f"leave the budget out, or name its {cure}",
            settings=("start", "end") if known else ("tokenizer",),
        )


def _uncarried(model: Model, request: Request, capabilities: Capabilities, route: Route) -> RequestError | None:
    """What the request asks for that only the upstream's own reply can give."""
    names = [name for name in _UNCARRIED.intersection(request.upstream_fields) if request.upstream_fields[name]]
    if request.logprobs is not None and not (capabilities.logprobs if route is Route.STEER else model.has_vocabulary):
        names.append("logprobs")
    if request.token_ids and not (capabilities.token_ids if route is Route.STEER else capabilities.chat_token_ids):
        names.append("return_token_ids")
    why = "cannot be carried from this upstream beside a thinking budget; leave it out"
    if names == ["logprobs"] and route is not Route.STEER:
        why += ", or name the model's tokenizer"
    return refusal(min(names), why) if names else None


def _keep_to(features: Feature, plan: Plan, defaults: BudgetDefaults, why: str) -> None:
    """An option that needs more is refused if it is the request's own, and logged if it is the operator's."""
    own = plan.request.thinking.options
    if name := unsupported(own, features | _PLANNED):
        raise refusal(OPTIONS[name].field, f"{why}; leave it out")
    for name, value in defaults.options.items():
        if name not in own and unsupported({name: value}, features | _PLANNED):
            warn_once(f"the default {name} is not kept on {plan.model.id}: it {why}")
