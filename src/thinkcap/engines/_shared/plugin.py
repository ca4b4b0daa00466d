"""What the plug-ins for shared servers have in common: the operator's settings, and a request's fields."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from thinkcap.core import (
    OPTIONS,
    BudgetError,
    Feature,
    FormatError,
    Machine,
    ModelError,
    Option,
    Policy,
    ThinkcapError,
    near_miss,
    resolve,
    unsupported,
    whole_number,
)
from thinkcap.formats.detect import override
from thinkcap.formats.hub import eos_set
from thinkcap.formats.load import format_of
from thinkcap.formats.probing import Block

BUDGET, TOOLS = OPTIONS["budget"].field, "thinking_tools"
FIELDS = (*(option.field for option in OPTIONS.values()), TOOLS)
PLUGIN_FEATURES = Feature.RULE | Feature.SCORES  # The wrap-up message is the operator's, for the whole server.

_TOOLS_FLAG = Option(TOOLS, bool, "Whether the prompt offers tools.")
_ANOTHER_BUDGET = r"(think|reason).*budget|budget.*(think|reason|token)|max.?(think|reason)"


@contextmanager
def signed() -> Iterator[None]:
    """Say whose error it is. In a server it stands among the engine's own, and the gateway probes for the name."""
    try:
        yield
    except ThinkcapError as error:
        raise type(error)(f"thinkcap: {error}") from None


@dataclass(frozen=True)
class Settings:
    """The operator's choices, which hold for every request."""

    default_budget: int | None = None
    max_budget: int | None = None
    message: str | None = None
    markers: Block | None = None

    @classmethod
    def from_environment(cls) -> "Settings":
        message, start, end, close = (
            os.environ.get(f"THINKCAP_{name}") or None for name in ("MESSAGE", "START", "END", "CLOSE")
        )
        most = _count_in("THINKCAP_MAX_BUDGET")
        return cls(_count_in("THINKCAP_BUDGET"), None if most == -1 else most, message, override(start, end, close))

    def compile(self, tokenizer: Any, eos_token_ids: object, width: int | None = None) -> Machine:
        """The model's table with the server's message, whose directives serve every request."""
        if tokenizer is None:
            raise ModelError("the markers are read from the tokenizer; start the server without --skip-tokenizer-init")
        detected = format_of(tokenizer, eos_set(eos_token_ids), self.markers, None)
        if detected.markers is None:
            raise FormatError(
                f"{detected.files.name} shows no reasoning markers in its templates or vocabulary; if it does reason, "
                "name them: THINKCAP_START='<think>' THINKCAP_END='</think>'"
            )
        machine = Machine(detected.table, Policy(message=self.message))
        for directive in machine.directives:  # A foreign tokenizer must stop start-up, not a later step.
            directive.columns(width or machine.vocab_size)
        return machine

    def policy(self, fields: Mapping[str, Any]) -> Policy | None:
        """What to enforce on a request with these custom fields, or None to leave it alone."""
        for name in fields.keys() - FIELDS:
            refuse_near_miss(name)
        options = {name: _value(option, fields.get(option.field)) for name, option in OPTIONS.items()}
        if unkept := unsupported(options, PLUGIN_FEATURES):
            raise BudgetError(
                f"a plug-in cannot keep {OPTIONS[unkept].field}; put `thinkcap serve` in front of the server"
            )
        defaults = {"budget": self.max_budget if self.default_budget is None else self.default_budget}
        tools = _value(_TOOLS_FLAG, fields.get(TOOLS))
        policy = resolve(options, defaults, max_budget=self.max_budget, tools=tools)
        if policy.budget is None and any(OPTIONS[name].is_asked(value) for name, value in options.items()):
            raise BudgetError(f"thinkcap's other fields need a {BUDGET}; give -1 for no ceiling")
        return None if policy.budget is None else policy


def request_fields(policy: Policy, budget: int | None) -> dict[str, Any]:
    """The custom fields that ask a plug-in for this policy, with the budget that is in force."""
    default = Policy()
    changed = {
        option.field: int(value) if isinstance(value, bool) else value
        for name, option in OPTIONS.items()
        if option.needs in PLUGIN_FEATURES and (value := getattr(policy, name)) != getattr(default, name)
    }
    return changed | {BUDGET: -1 if budget is None else budget, TOOLS: int(bool(policy.tools))}


def request_machine(server: Machine, policy: Policy, constrained: bool = False) -> Machine:
    """A request under a grammar gets no message: a grammar already in force might take it for part of a string."""
    return Machine(server.table, replace(policy, message=None if constrained else server.policy.message))


def is_explicit(fields: Mapping[str, Any]) -> bool:
    """Whether the request itself set a limit, and so must hear if that cannot be kept."""
    return fields.get(BUDGET) is not None or fields.get(OPTIONS["answer_tokens"].field) is not None


def fits(machine: Machine, max_tokens: int) -> bool:
    """The operator's default passes over requests too short to think in, such as health checks and classifiers."""
    try:
        machine.check(max_tokens)
    except BudgetError:
        return False
    return True


def refuse_near_miss(name: str) -> None:
    """Other plug-ins share the namespace, so a name that is not ours passes unless it was surely meant to be."""
    if meant := near_miss(name, (BUDGET,), _ANOTHER_BUDGET) or near_miss(name, FIELDS, _ANOTHER_BUDGET):
        raise BudgetError(f"there is no field {name!r}; did you mean {meant!r}?")


def _value(option: Option, given: object) -> Any:
    """vLLM's custom fields cannot be true or false, so 1 and 0 stand for them."""
    return option.checked(option.field, bool(given) if option.kind is bool and given in (0, 1) else given)


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return whole_number(variable, int(text) if re.fullmatch(r"-?\d+", text) else text or None, least=-1)
