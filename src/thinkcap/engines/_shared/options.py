"""The keyword options that every in-process adapter takes."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any, TypedDict

from thinkcap.core import BudgetError, Policy
from thinkcap.formats.detect import Format, override
from thinkcap.formats.hub import eos_set
from thinkcap.formats.load import format_of
from thinkcap.formats.probing import Block


class Options(TypedDict, total=False):
    answer_tokens: int | None
    message: str | None
    window: int | None
    tools: bool | None
    loop_rescue: bool
    confidence_margin: float | None
    eos_token_ids: int | Iterable[int] | None
    start: str | None
    end: str | None
    close: str | None
    chat_template_kwargs: Mapping[str, Any] | None


_POLICY_NAMES = {field.name for field in fields(Policy)}


def policy_from(budget: int | None, options: Options) -> Policy:
    """Also refuses a misspelt option, as a plain signature would."""
    for name in options.keys() - Options.__optional_keys__:
        guesses = get_close_matches(name, [*Options.__optional_keys__, "budget", "max_tokens"], n=1)
        raise BudgetError(f"there is no option {name!r}" + "".join(f"; did you mean {guess!r}?" for guess in guesses))
    chosen: dict[str, Any] = {name: value for name, value in options.items() if name in _POLICY_NAMES}
    return Policy(budget, **chosen)


def markers_from(options: Options) -> Block | None:
    return override(options.get("start"), options.get("end"), options.get("close"))


def format_from(tokenizer: Any, options: Options, model_eos: frozenset[int] = frozenset()) -> Format:
    """The format of a transformers tokenizer."""
    eos_token_ids = eos_set(options.get("eos_token_ids")) | model_eos
    return format_of(tokenizer, eos_token_ids, markers_from(options), options.get("chat_template_kwargs"))
