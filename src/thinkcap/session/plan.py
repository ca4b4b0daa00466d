"""One request's wishes, the operator's rules and the model's template, settled into what will be done."""

import logging
import re
from dataclasses import dataclass, replace
from functools import lru_cache

from thinkcap.chat.brevity import ask_for_brevity
from thinkcap.chat.defaults import BudgetDefaults
from thinkcap.chat.generation import Prompt
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.core import (
    BudgetError,
    Machine,
    Policy,
    State,
    check_hesitation_words,
    fit_context,
    hesitation_ids,
    near_miss,
    refusal,
    resolve,
)
from thinkcap.models.efforts import UNSEEN_SOURCE, effort_names, effort_of
from thinkcap.models.model import Model

log = logging.getLogger("thinkcap")

_MAX_TOKENS_IF_UNKNOWN = 32768
_EFFORT = "reasoning_effort"
_LIMITS = ("thinking_budget", "thinking_token_budget", "reasoning_budget", _EFFORT, "enable_thinking")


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
    def is_switched_off(self) -> bool:
        """Whether the template's own switch leaves no thought to limit."""
        template = self.model.format.template
        off = template.switch.off if template else None
        return bool(off and off.items() <= self.request.template_options.items()) and self.delegated_budget == 0

    @property
    def delegated_budget(self) -> int | None:
        """The budget in force, as far as it is known without the prompt."""
        return self.machine.report(self.machine.start([], self.request.max_tokens)).budget


def make_plan(model: Model, defaults: BudgetDefaults, request: Request, steered: bool = False) -> Plan:
    """`steered` says that thinkcap can close a thought at once, and so needs no help from the template."""
    thinking, usual = request.thinking, replace(request.thinking, after_tool=False)
    policy = _policy(model, defaults, request, thinking)
    _check_options(model, policy, request)
    machine = Machine(model.format.table, policy)
    off = policy.ceiling == 0
    is_usually_off = off and _policy(model, defaults, request, usual).ceiling == 0
    if off and steered and defaults.max_budget != 0:
        # A switch may be at the prompt's start, where flipping it for one quick turn would lose the prefix cache.
        off = not thinking.enabled and is_usually_off
    on = bool(thinking.enabled or thinking.effort or thinking.has_budget or usual.has_budget)
    can_think = _can_think(machine, request.max_tokens)
    if policy.brevity and can_think and not (off and is_usually_off) and _thinks(model, on):
        request = replace(request, messages=ask_for_brevity(request.messages, policy.brevity))
    request = _switched(model, request, on, off or not can_think)
    return Plan(model, request, machine)


def _policy(model: Model, defaults: BudgetDefaults, request: Request, thinking: Thinking) -> Policy:
    return resolve(
        {"answer_prefix": ""} if request.constraint else {},
        {"budget": 0 if thinking.enabled is False else thinking.budget},
        thinking.options,
        # Agents send an effort with every request, so it does not outrank this.
        {"budget": defaults.options.get("after_tool_budget")} if thinking.after_tool else {},
        {"budget": defaults.budget_for(thinking.effort)} if thinking.effort else {},
        defaults.options,
        {"budget": model.default_budget},
        max_budget=defaults.max_budget,
        tools=request.offers_tools,
    )


def _check_options(model: Model, policy: Policy, request: Request) -> None:
    """A request's own are refused. An operator's get a warning, since they may suit other requests or models."""
    own = request.thinking.options
    policy.refuse_idle(own)
    if policy.brevity and request.prompts:
        warn_once("the default brevity is not kept on raw prompts: it needs a chat's messages")
    for name, lacked in policy.idle_options.items():
        warn_once(f"{name} is set but {lacked} is not, so it does nothing for a request that brings none")
    if policy.hesitation_penalty and model.has_vocabulary:
        vocabulary, words = model.format.files.vocabulary, policy.hesitation_words
        try:
            check_hesitation_words(vocabulary, words)
        except BudgetError as error:
            does_nothing = "hesitation_penalty" in own and not hesitation_ids(vocabulary, words)
            if does_nothing or "hesitation_words" in own:
                raise
            warn_once(f"on {model.id}, {error}")


@lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    log.warning("%s", message)


def _thinks(model: Model, is_turned_on: bool) -> bool:
    template = model.format.template
    return model.reasons and (is_turned_on or not (template and template.switch.is_off_by_default))


def _can_think(machine: Machine, max_tokens: int | None) -> bool:
    """Health checks and classifiers ask for a token or two, and should get them as an answer."""
    try:
        machine.check(max_tokens)
    except BudgetError:
        return max_tokens is None
    return True


def _switched(model: Model, request: Request, on: bool, off: bool) -> Request:
    if (template := model.format.template) is None or not request.messages:
        return request
    switch, given, messages = template.switch, request.template_options, request.messages
    options = _variables(template.source, request)
    if off:
        options |= switch.off or {}
        if switch.off_word and isinstance(words := messages[-1].get("content"), str) and messages[-1]["role"] == "user":
            messages = [*messages[:-1], {**messages[-1], "content": f"{words} {switch.off_word}"}]
    else:
        # Where the switch is an effort, any value but "off" is on already.
        if on and all(given.get(name, value) == value for name, value in (switch.off or {}).items()):
            options = {**switch.on, **options}
        if effort := _effort(model, request.thinking):
            # One that was sent under the template's own name outranks the usual field.
            options |= {name: effort for name in effort_names(template) if name == _EFFORT or name not in given}
    return replace(request, messages=messages, template_options=given | options)


def _effort(model: Model, thinking: Thinking) -> str | float | None:
    """The client's own number if the template takes such numbers, and otherwise the nearest of its levels."""
    number = thinking.variables.get(_EFFORT)
    if type(number) in model.effort_scales and effort_of(number) == thinking.effort:
        return number
    return thinking.effort and model.nearest_effort(thinking.effort)


def _variables(template: str, request: Request) -> Json:
    """Those of `Thinking.variables` that the template may read. No name that it reads is taken for a misspelling."""
    read = _names_in(template)
    for name in request.template_options.keys() - read:
        if (meant := near_miss(name, _LIMITS)) not in (None, name):
            raise refusal(f"chat_template_kwargs.{name}", f"is not read by the model's template; did you mean {meant}?")
    variables = request.thinking.variables
    return {
        name: variables[name] for name in variables if name != _EFFORT and (name in read or template == UNSEEN_SOURCE)
    }


@lru_cache(maxsize=64)
def _names_in(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))
