"""The keyword options that every in-process adapter takes."""

from collections.abc import Iterable, Mapping
from typing import Any

from thinkcap.core import BudgetError, Feature, Keywords, Policy, pick_options, resolve, unsupported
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


_ENGINE_FEATURES = Feature.MESSAGE | Feature.RULE | Feature.SCORES


def policy_from(budget: int | None, options: Options) -> Policy:
    """Also refuses a misspelt option, as a plain signature would."""
    picked = pick_options({**options, "budget": budget}, others=(*Options.__optional_keys__, "max_tokens"))
    if name := unsupported(picked, _ENGINE_FEATURES):
        raise BudgetError(f"a logits processor cannot keep {name}; use thinkcap.Client, which can")
    return resolve(picked, tools=options.get("tools"))


def markers_from(options: Options) -> Block | None:
    return override(options.get("start"), options.get("end"), options.get("close"))


def format_from(tokenizer: Any, options: Options, model_eos: frozenset[int] = frozenset()) -> Format:
    """The format of a transformers tokenizer."""
    eos_token_ids = eos_set(options.get("eos_token_ids")) | model_eos
    return format_of(tokenizer, eos_token_ids, markers_from(options), options.get("chat_template_kwargs"))
