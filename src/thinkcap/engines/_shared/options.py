"""The keyword options that every in-process adapter takes."""

from collections.abc import Iterable, Mapping
from typing import Any

from thinkcap.core import (
    BudgetError,
    Feature,
    Keywords,
    Machine,
    Policy,
    Table,
    check_hesitation_words,
    pick_options,
    resolve,
    unsupported,
)
from thinkcap.formats.detect import Format, override
from thinkcap.formats.hub import eos_set
from thinkcap.formats.load import format_of
from thinkcap.formats.probing import Block


class Options(Keywords, total=False):
    tools: bool | None
    eos_token_ids: int | Iterable[int] | None
    start: str | None
    end: str | None
    close: str | None
    chat_template_kwargs: Mapping[str, Any] | None


_ENGINE_FEATURES = Feature.MESSAGE | Feature.RULE | Feature.SCORES | Feature.BIAS | Feature.PREFIX


def policy_from(budget: int | None, options: Options) -> Policy:
    """Also refuses a misspelt option, as a plain signature would."""
    picked = pick_options({**options, "budget": budget}, others=(*Options.__optional_keys__, "max_tokens"))
    if name := unsupported(picked, _ENGINE_FEATURES):
        raise BudgetError(f"a logits processor cannot keep {name}; use thinkcap.Client, which can")
    policy = resolve(picked, tools=options.get("tools"))
    policy.refuse_idle(picked)
    return policy


def machine_for(table: Table, policy: Policy) -> Machine:
    if policy.hesitation_penalty:
        check_hesitation_words(table.alphabet.vocabulary, policy.hesitation_words)
    return Machine(table, policy)


def markers_from(options: Options) -> Block | None:
    return override(options.get("start"), options.get("end"), options.get("close"))


def format_from(tokenizer: Any, options: Options, model_eos: frozenset[int] = frozenset()) -> Format:
    """The format of a transformers tokenizer."""
    eos_token_ids = eos_set(options.get("eos_token_ids")) | model_eos
    return format_of(tokenizer, eos_token_ids, markers_from(options), options.get("chat_template_kwargs"))
