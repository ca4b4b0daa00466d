"""One request's wishes, the operator's rules and the model's template, settled into what will be done."""

from dataclasses import dataclass, replace
from typing import TypeVar

from thinkcap.core import BudgetError, Machine, Policy, Report, fit_context
from thinkcap.gateway.config import Rules
from thinkcap.gateway.errors import HttpError
from thinkcap.gateway.model import Model
from thinkcap.gateway.request import Json, Request

_MAX_TOKENS_IF_UNKNOWN = 32768

T = TypeVar("T")


@dataclass(frozen=True)
class Plan:
    model: Model
    request: Request  # With the template's switch and effort set.
    machine: Machine
    requested_budget: int | None
    think_seconds: float | None

    def max_tokens(self, prompt_tokens: int) -> int:
        room = fit_context(self.request.max_tokens, prompt_tokens, self.model.context_tokens) or _MAX_TOKENS_IF_UNKNOWN
        if names_a_limit(self.request):
            self.machine.check(room)
        return room

    def report(self, report: Report, mode: str) -> Json:
        return {**vars(report), "requested_budget": self.requested_budget, "mode": mode}


def names_a_limit(request: Request) -> bool:
    """Whether the client must hear of it if the budget cannot be kept. No thought at all needs no room."""
    return bool(request.thinking.answer_tokens or (request.thinking.budget or 0) > 0)


def refuse_budget_on_plain_model(model: Model, request: Request) -> None:
    if not model.reasons and (request.thinking.budget or 0) > 0:
        raise HttpError(
            f"{model.name} shows no reasoning markers, so a thinking budget cannot be enforced; "
            "leave the budget out, or start the gateway with --start and --end"
        )


def make_plan(model: Model, rules: Rules, request: Request) -> Plan:
    thinking = request.thinking
    by_effort = next((budget for level, budget in rules.efforts.items() if level == thinking.effort), None)
    asked = _first(0 if thinking.enabled is False else None, thinking.budget, by_effort, rules.budget)
    policy = Policy(
        budget=asked,
        answer_tokens=thinking.answer_tokens or rules.answer_tokens,
        message=rules.message if thinking.message is None else thinking.message,
        window=_first(thinking.window, rules.window),
        tools=bool(request.tools) and request.tool_choice != "none",
        loop_rescue=_first(thinking.loop_rescue, rules.loop_rescue) is not False,
        confidence_margin=_first(thinking.confidence_margin, rules.confidence_margin),
    )
    policy = replace(policy, budget=min(policy.ceiling, Policy(rules.max_budget).ceiling))
    machine = Machine(model.format.table, policy)
    off = policy.budget == 0 or not _can_think(machine, request.max_tokens)
    return Plan(model, _switched(model, request, off), machine, asked, _first(thinking.seconds, rules.think_seconds))


def _first(*choices: T | None) -> T | None:
    return next((choice for choice in choices if choice is not None), None)


def _can_think(machine: Machine, max_tokens: int | None) -> bool:
    """Health checks and classifiers ask for a token or two, and should get them as an answer."""
    try:
        machine.check(max_tokens)
    except BudgetError:
        return max_tokens is None
    return True


def _switched(model: Model, request: Request, off: bool) -> Request:
    if model.format.template is None or not request.messages:
        return request
    switch, thinking, messages = model.format.template.switch, request.thinking, request.messages
    options: Json = {}
    if off:
        options |= switch.off or {}
        if switch.off_word and isinstance(words := messages[-1].get("content"), str) and messages[-1]["role"] == "user":
            messages = [*messages[:-1], {**messages[-1], "content": f"{words} {switch.off_word}"}]
    else:
        if thinking.enabled or thinking.effort:
            options |= switch.on
        if effort := thinking.effort and model.nearest_effort(thinking.effort):
            options["reasoning_effort"] = effort
    return replace(request, messages=messages, template_options=request.template_options | options)
