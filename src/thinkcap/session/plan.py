"""One request's wishes, the operator's rules and the model's template, settled into what will be done."""

from dataclasses import dataclass, replace

from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.generation import Prompt
from thinkcap.chat.request import Json, Request
from thinkcap.core import BudgetError, Machine, State, fit_context, resolve
from thinkcap.models.model import Model
from thinkcap.session.closes.trials import check_trial_options

_MAX_TOKENS_IF_UNKNOWN = 32768


@dataclass(frozen=True)
class Plan:
    model: Model
    request: Request  # With the template's switch and effort set.
    machine: Machine

    def max_tokens(self, prompt_tokens: int) -> int:
        wanted = self.request.max_tokens or self.model.default_tokens
        asked = min(filter(None, (wanted, self.model.output_tokens)), default=None)
        room = fit_context(asked, prompt_tokens, self.model.context_tokens) or _MAX_TOKENS_IF_UNKNOWN
        if self.request.thinking.names_a_limit or self.request.thinking.required:
            self.machine.check(room)
        return room

    def start(self, prompt: Prompt) -> State:
        state = self.machine.start(prompt.last_ids, self.max_tokens(prompt.tokens))
        has_ceiling = self.request.thinking.names_a_limit or self.machine.policy.max_budget not in (None, -1)
        if has_ceiling and self.machine.parse_state(state).in_thought_call:
            raise BudgetError(
                "the prompt ends in a tool call inside a thought, where no budget can be kept; "
                f"end it before the call, or close the thought with {self.machine.markers.end} first"
            )
        return state

    @property
    def delegated_budget(self) -> int | None:
        """The budget in force, as far as it is known without the prompt."""
        return self.machine.report(self.machine.start([], self.request.max_tokens)).budget


def make_plan(model: Model, defaults: BudgetDefaults, request: Request) -> Plan:
    thinking = request.thinking
    policy = resolve(
        {"budget": 0} if thinking.enabled is False else {},
        thinking.options,
        {"budget": defaults.budget_for(thinking.effort)} if thinking.effort else {},
        defaults.options,
        {"budget": model.default_budget},
        max_budget=defaults.max_budget,
        tools=bool(request.tools) and request.tool_choice != "none",
    )
    check_trial_options(policy, thinking.options)
    machine = Machine(model.format.table, policy)
    off = policy.ceiling == 0 or not _can_think(machine, request.max_tokens)
    return Plan(model, _switched(model, request, off), machine)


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
        if thinking.enabled or thinking.effort or thinking.has_budget:
            options |= switch.on
        if effort := thinking.effort and model.nearest_effort(thinking.effort):
            options["reasoning_effort"] = effort
    return replace(request, messages=messages, template_options=request.template_options | options)
