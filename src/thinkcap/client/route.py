"""Sets a request against what its upstream can do: picks the mode, and refuses what that mode cannot keep."""

from thinkcap.chat.request import Request
from thinkcap.core import OPTIONS, BudgetError, Feature, Mode, refusal, unsupported
from thinkcap.models.model import Model
from thinkcap.session.plan import Plan
from thinkcap.session.tool_choice import why_not_steered
from thinkcap.upstreams.base import NativeBudget, Upstream

# Events have no place for what these return, or they would undo the session's own stops and counts.
_UNCARRIED = {
    *("logprobs", "top_logprobs", "prompt_logprobs", "n_probs", "return_token_ids", "echo", "suffix", "audio"),
    *("use_beam_search", "ignore_eos", "min_tokens", "include_stop_str_in_output", "no_stop_trim", "stop_regex"),
    *("functions", "function_call", "truncate_prompt_tokens", "best_of", "n_cmpl"),
}


def refuse_uncarried(request: Request) -> None:
    if names := [name for name in _UNCARRIED.intersection(request.upstream_fields) if request.upstream_fields[name]]:
        raise refusal(min(names), "cannot be carried through thinkcap; leave it out, or ask the upstream directly")


async def choose_cap(upstream: Upstream, plan: Plan, preferred: Mode) -> NativeBudget | None:
    """The upstream's own cap if the request is to be delegated, or None if it is to be steered."""
    request, capabilities = plan.request, upstream.capabilities(plan.model)
    unsteerable_reason = why_not_steered(plan.model, request)
    if unsteerable_reason and not capabilities.chat:
        raise refusal("tools", f"cannot be served by {upstream.name}: {unsteerable_reason}")
    if capabilities.unsteerable_reason and not request.messages:
        raise BudgetError(
            f"{plan.model.name} cannot be steered, since {capabilities.unsteerable_reason}; send a chat with no budget"
        )
    if not (
        request.messages
        and (preferred == "delegate" or request.has_media or unsteerable_reason or capabilities.unsteerable_reason)
    ):
        features = ~Feature.NONE if capabilities.logprobs else ~Feature.SCORES
        _refuse_options(request, features, f"needs log-probabilities, which {upstream.name} does not stream")
        _refuse_token_fields(request, upstream.name, logprobs=capabilities.logprobs, token_ids=capabilities.token_ids)
        return None
    try:
        cap = await upstream.cap(plan)
    except BudgetError as error:
        if capabilities.unsteerable_reason:
            raise BudgetError(
                f"{plan.model.name} cannot be steered, since {capabilities.unsteerable_reason}; and {error}"
            ) from None
        if unsteerable_reason:
            raise refusal(
                "tools", f"need the upstream's chat route, because {unsteerable_reason}; but {error}"
            ) from None
        raise
    _refuse_options(request, cap.features, "needs steer mode, but this request goes to the upstream's own cap")
    check_chat_route(upstream, plan.model, request)
    return cap


def check_chat_route(upstream: Upstream, model: Model, request: Request) -> None:
    route = f"the chat route of {upstream.name}"
    _refuse_token_fields(request, route, logprobs=True, token_ids=upstream.capabilities(model).chat_token_ids)


def _refuse_options(request: Request, features: Feature, why: str) -> None:
    """Only the request's own. An operator's defaults hold where they can."""
    if name := unsupported(request.thinking.options, features):
        raise refusal(OPTIONS[name].field, f"{why}; leave it out")


def _refuse_token_fields(request: Request, source: str, logprobs: bool, token_ids: bool) -> None:
    if request.logprobs is not None and not logprobs:
        raise refusal("logprobs", f"are not streamed by {source}; leave them out")
    if request.token_ids and not token_ids:
        raise refusal("return_token_ids", f"cannot be served, since {source} returns only text; leave it out")
