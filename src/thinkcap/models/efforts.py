"""The efforts that a chat template takes, found by trying it."""

import re
from collections.abc import Sequence

from thinkcap.chat.request import EFFORTS
from thinkcap.core import Fault, UpstreamError
from thinkcap.formats.template import Template

_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
_USUAL_EFFORTS = ("low", "medium", "high")
_UNKNOWN_WORD = "unheard_of"
# This stands in for a template that only its server has, and names what is worth trying there.
UNSEEN_SOURCE = f"enable_thinking thinking {' '.join(_NAMES)} 'low' 'medium' 'high' 'xhigh' 'max'"


def effort_names(template: Template) -> list[str]:
    return [name for name in _NAMES if re.search(rf"\b{name}\b", template.source)]


def effort_of(number: object) -> str | None:
    """The level of a fraction below 1, which is SGLang's scale, or of a whole number up to 100, which is DeepSeek's."""
    if type(number) is int and 1 <= number <= 100:
        number = (number - 1) / 100
    return EFFORTS[int(number * len(EFFORTS))] if isinstance(number, float) and 0 <= number < 1 else None


def find_efforts(template: Template) -> Sequence[str | None]:
    if not effort_names(template):
        return ()
    if _UNKNOWN_WORD in _sample(template, _UNKNOWN_WORD):
        return _USUAL_EFFORTS  # It pastes in any word, but the model knows only a few.
    usual = template.sample(**template.switch.on)
    off = template.sample(**template.switch.off) if template.switch.off else ""
    prompts = {level: _sample(template, level) for level in EFFORTS if template.quotes(level)}
    named = {level: prompt for level, prompt in prompts.items() if prompt not in ("", off)}
    if usual not in named.values():
        return [*named, None]
    return [*named] if len(named) == 1 or {*named.values()} != {usual} else ()


def find_effort_scales(template: Template) -> tuple[type, ...]:
    """The types of number that it takes as an effort."""
    if not effort_names(template) or _UNKNOWN_WORD in _sample(template, _UNKNOWN_WORD):
        return ()
    pairs = ((0.3, 0.6), (30, 60))
    return tuple(type(low) for low, high in pairs if _sample(template, low) != _sample(template, high))


def _sample(template: Template, effort: str | float) -> str:
    try:
        return template.sample(**{**template.switch.on, **dict.fromkeys(effort_names(template), effort)})
    except UpstreamError as error:
        if error.kind is not Fault.FAILED:
            raise
        return ""  # A server's own code for a model may only assert that it knows the effort.
