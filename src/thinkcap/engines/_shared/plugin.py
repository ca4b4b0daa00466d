"""What the plug-ins for shared servers have in common: the operator's settings, and a request's fields."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import lru_cache
from typing import Any

from thinkcap.core import BudgetError, FormatError, Machine, ModelError, Policy, ThinkcapError, amount, whole_number
from thinkcap.formats.detect import override
from thinkcap.formats.hub import eos_set
from thinkcap.formats.load import format_of
from thinkcap.formats.probing import Block

BUDGET, ANSWER_TOKENS, WINDOW, TOOLS, LOOP_RESCUE, MARGIN = FIELDS = (
    "thinking_budget",
    "answer_tokens",
    "thinking_window",
    "thinking_tools",
    "loop_rescue",
    "confidence_margin",
)

_ANOTHER_BUDGET = re.compile(r"(think|reason).*budget|budget.*(think|reason|token)|max.?(think|reason)", re.IGNORECASE)
_LONGEST_NAME = 48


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
        budget = whole_number(BUDGET, fields.get(BUDGET), least=-1)
        window = whole_number(WINDOW, fields.get(WINDOW), least=0)
        tools, loop_rescue = _flag(fields, TOOLS), _flag(fields, LOOP_RESCUE) is not False
        margin = amount(MARGIN, fields.get(MARGIN))
        budget = next((each for each in (budget, self.default_budget, self.max_budget) if each is not None), None)
        policy = Policy(budget, fields.get(ANSWER_TOKENS), None, window, tools, loop_rescue, margin)

        if budget is None:
            if policy.answer_tokens or window is not None or margin or fields.get(LOOP_RESCUE):
                raise BudgetError(f"thinkcap's other fields need a {BUDGET}; give -1 for no ceiling")
            return None
        return policy if self.max_budget is None else replace(policy, budget=min(policy.ceiling, self.max_budget))


def request_machine(server: Machine, policy: Policy, constrained: bool = False) -> Machine:
    """A request under a grammar gets no message: a grammar already in force might take it for part of a string."""
    return Machine(server.table, replace(policy, message=None if constrained else server.policy.message))


def is_explicit(fields: Mapping[str, Any]) -> bool:
    """Whether the request itself set a limit, and so must hear if that cannot be kept."""
    return fields.get(BUDGET) is not None or fields.get(ANSWER_TOKENS) is not None


def fits(machine: Machine, max_tokens: int) -> bool:
    """The operator's default passes over requests too short to think in, such as health checks and classifiers."""
    try:
        machine.check(max_tokens)
    except BudgetError:
        return False
    return True


def refuse_near_miss(name: str) -> None:
    """Other plug-ins share the namespace, so a name that is not ours passes unless it was surely meant to be."""
    if name.strip() == "think_seconds":
        raise BudgetError("a plug-in keeps no clock; for think_seconds, put `thinkcap serve` in front of the server")
    if len(name) <= _LONGEST_NAME and (meant := _meant_by(name)):
        raise BudgetError(f"there is no field {name!r}; did you mean {meant!r}?")


@lru_cache(maxsize=1024)
def _meant_by(name: str) -> str | None:
    guesses = get_close_matches(name.strip().lower(), FIELDS, n=1, cutoff=0.85)
    return guesses[0] if guesses else BUDGET if _ANOTHER_BUDGET.search(name) else None


def _flag(fields: Mapping[str, Any], name: str) -> bool | None:
    if (value := fields.get(name)) not in (None, False, True):
        raise BudgetError(f"{name} must be true or false (1 or 0); got {value!r}")
    return None if value is None else bool(value)


def _count_in(variable: str) -> int | None:
    text = os.environ.get(variable, "").strip()
    return whole_number(variable, int(text) if re.fullmatch(r"-?\d+", text) else text or None, least=-1)
