"""The one choice of route: sets a request against what its upstream can do, and refuses what the route cannot keep."""

from dataclasses import replace
from enum import Enum, auto

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.generation import NativeBudget
from thinkcap.chat.images import has_other_media
from thinkcap.chat.request import Request
from thinkcap.core import OPTIONS, UNLIMITED, BudgetError, Feature, FormatError, Mode, refusal, unsupported
from thinkcap.models.model import Model
from thinkcap.models.tool_choice import why_not_steered
from thinkcap.session.open_thought import open_thought
from thinkcap.session.plan import Plan, make_plan
from thinkcap.upstreams.base import Capabilities, Upstream

# Events have no place for what these return, or they would undo the session's own stops and counts.
_UNCARRIED = {
    *("logprobs", "top_logprobs", "prompt_logprobs", "n_probs", "return_token_ids", "echo", "suffix", "audio"),
    *("use_beam_search", "ignore_eos", "min_tokens", "include_stop_str_in_output", "no_stop_trim", "stop_regex"),
    *("functions", "function_call", "truncate_prompt_tokens", "best_of", "n_cmpl"),
}


class Route(Enum):
    STEER = auto()
    DELEGATE = auto()  # To the upstream's chat route, with its own cap if the model reasons.
    FORWARD = auto()  # The request goes to the upstream as it came, and the reply comes back as it is.


class Forwarding(Enum):
    """How far the upstream itself could serve the request as it came."""

    NONE = auto()
    SHARED_API = auto()  # It speaks this API too, but would not read the request's thinking fields.
    OWN_API = auto()  # The API is its own, with a switch that turns thinking off.
    OWN_PROMPT = auto()  # The same, but the client writes the prompt, so the reply need not be a chat's turn.


def choose_route(
    model: Model,
    request: Request,
    defaults: BudgetDefaults,
    capabilities: Capabilities,
    preferred: Mode = "steer",
    forwarding: Forwarding = Forwarding.NONE,
) -> Route:
    """An operator's default holds where it can, and a ceiling or a request's own budget always."""
    if not model.reasons:
        _refuse_budget_on_plain_model(model, request)
        if forwarding is not Forwarding.NONE:
            return Route.FORWARD
        return Route.DELEGATE if capabilities.chat else Route.STEER
    why_not = why_media_is_not_steered(request, capabilities) or why_not_steered(model, request)
    if forwarding in (Forwarding.OWN_API, Forwarding.OWN_PROMPT):
        if why_not and must_be_limited(request, defaults, forwarding, model):
            cure = "set think to false" if _obeys_switch(request, forwarding, model) else "leave those out"
            raise BudgetError(f"the upstream cannot keep a budget on this request, since {why_not}; {cure}")
        if why_not or (forwarding is Forwarding.OWN_PROMPT and not _has_any_limit(model, request, defaults)):
            return Route.FORWARD
    if capabilities.unsteerable_reason and not request.messages:
        why = f"{model.name} cannot be steered, since {capabilities.unsteerable_reason}"
        raise BudgetError(f"{why}; send a chat with no budget")
    prefers_own_cap = preferred == "delegate" and not open_thought(request)
    delegates = request.messages and (why_not or capabilities.unsteerable_reason or prefers_own_cap)
    return Route.DELEGATE if delegates else Route.STEER


def why_media_is_not_steered(request: Request, capabilities: Capabilities) -> str | None:
    if not capabilities.images:
        return "it has images" if request.has_media else None
    return "it has audio, video or an image's URL" if has_other_media(request.messages) else None


def must_be_limited(request: Request, defaults: BudgetDefaults, forwarding: Forwarding, model: Model | None) -> bool:
    """Whether the upstream's own switch is too little. `model` is None if thinkcap cannot read it."""
    capped = defaults.max_budget is not None
    if request.thinking.is_off:
        return capped and not _obeys_switch(request, forwarding, model)
    return capped or request.thinking.names_a_limit


def check_steered(upstream: Upstream, plan: Plan) -> None:
    capabilities, request = upstream.capabilities(plan.model), plan.request
    _refuse_uncarried(request)
    features = ~Feature.NONE if capabilities.logprobs else ~Feature.SCORES
    _refuse_options(request, features, f"needs log-probabilities, which {upstream.name} does not stream")
    _refuse_token_fields(request, upstream.name, capabilities.logprobs, capabilities.token_ids)


def check_delegated(upstream: Upstream, model: Model, request: Request) -> None:
    _refuse_uncarried(request)
    route = f"the chat route of {upstream.name}"
    _refuse_token_fields(request, route, logprobs=True, token_ids=upstream.capabilities(model).chat_token_ids)


async def native_budget(upstream: Upstream, plan: Plan) -> NativeBudget:
    """The upstream's own cap, for a request that is delegated. A refusal says why it could not be steered either."""
    model, capabilities = plan.model, upstream.capabilities(plan.model)
    about_tools, about_model = why_not_steered(model, plan.request), capabilities.unsteerable_reason
    if about_tools and not capabilities.chat:
        raise refusal("tools", f"cannot be served by {upstream.name}: {about_tools}")
    try:
        budget = await upstream.native_budget(model, plan.machine.policy, plan.delegated_budget)
        if about_model and not budget.parses_reasoning:
            raise refusal("model", f"cannot be served: {about_model}, and its chat route parses no thought")
        if budget.why_not and _needs_a_cap(plan):
            raise BudgetError(
                f"{upstream.name} has no thinking cap of its own, which this request needs: {budget.why_not}. "
                "Turn thinking off, or send thinking_budget -1 to go without a budget"
            )
    except BudgetError as error:
        if about_model:
            raise BudgetError(f"{model.name} cannot be steered, since {about_model}; and {error}") from None
        if about_tools:
            raise refusal("tools", f"need the upstream's chat route, because {about_tools}; but {error}") from None
        raise
    _refuse_options(plan.request, budget.features, "needs steer mode, but this request goes to the upstream's own cap")
    return budget


def _needs_a_cap(plan: Plan) -> bool:
    """A request that names no budget is served as the bare server would serve it."""
    template, ceiling = plan.model.format.template, plan.machine.policy.ceiling
    if ceiling == 0 and template and template.switch.off:
        return False
    return plan.request.thinking.names_a_limit or ceiling < UNLIMITED


def _obeys_switch(request: Request, forwarding: Forwarding, model: Model | None) -> bool:
    """The switch works through the template, so a prompt that the client writes or ends itself can undo it."""
    template = model and model.format.template
    prefilled = any(message["role"] == "assistant" for message in request.messages[-1:])
    has_switch = not template or template.switch.off is not None  # A model that cannot be read is taken to have one.
    return has_switch and not prefilled and forwarding is not Forwarding.OWN_PROMPT


def _has_any_limit(model: Model, request: Request, defaults: BudgetDefaults) -> bool:
    """Beyond the upstream's own switch, which it keeps itself."""
    thinking = replace(request.thinking, enabled=None)
    policy = make_plan(model, defaults, replace(request, thinking=thinking)).machine.policy
    return bool(thinking.options) or policy.ceiling < UNLIMITED


def _refuse_budget_on_plain_model(model: Model, request: Request) -> None:
    if request.thinking.has_budget or request.thinking.required:
        raise FormatError(
            f"{model.name} shows no reasoning markers, so a thinking budget cannot be enforced; "
            "leave the budget out, or name its start and end markers",
            settings=("start", "end"),
        )


def _refuse_uncarried(request: Request) -> None:
    if names := [name for name in _UNCARRIED.intersection(request.upstream_fields) if request.upstream_fields[name]]:
        raise refusal(min(names), "cannot be carried through thinkcap; leave it out, or ask the upstream directly")


def _refuse_options(request: Request, features: Feature, why: str) -> None:
    """Only the request's own. An operator's defaults hold where they can."""
    if name := unsupported(request.thinking.options, features):
        raise refusal(OPTIONS[name].field, f"{why}; leave it out")


def _refuse_token_fields(request: Request, source: str, logprobs: bool, token_ids: bool) -> None:
    if request.logprobs is not None and not logprobs:
        raise refusal("logprobs", f"are not streamed by {source}; leave them out")
    if request.token_ids and not token_ids:
        raise refusal("return_token_ids", f"cannot be served, since {source} returns only text; leave it out")
