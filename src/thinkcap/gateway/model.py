"""A model as the gateway knows it."""

from collections.abc import Sequence
from dataclasses import dataclass

from thinkcap.formats.detect import Format
from thinkcap.formats.template import Template
from thinkcap.gateway.spellings import EFFORTS

_USUAL_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True)
class Model:
    name: str
    format: Format
    context_tokens: int | None
    reasons: bool
    efforts: Sequence[str] = ()  # Those that its template takes.

    @classmethod
    def compiled(cls, name: str, detected: Format, context_tokens: int | None) -> "Model":
        """Does all the slow work, so that a thread can keep it off the event loop."""
        if detected.markers is None:
            return cls(name, detected, context_tokens, reasons=False)
        _ = detected.table
        return cls(name, detected, context_tokens, reasons=True, efforts=_efforts(detected.template))

    def nearest_effort(self, effort: str) -> str | None:
        wanted = EFFORTS.index(effort)
        return min(reversed(self.efforts), key=lambda level: abs(EFFORTS.index(level) - wanted), default=None)


def _efforts(template: Template | None) -> Sequence[str]:
    if template is None or "reasoning_effort" not in template.source:
        return ()
    if "unheard_of" in template.sample(reasoning_effort="unheard_of"):
        return _USUAL_EFFORTS  # It pastes in any word, but the model knows only a few.
    named = [level for level in EFFORTS if template.quotes(level) and template.sample(reasoning_effort=level)]
    return [level for level in named if {"reasoning_effort": level} != template.switch.off]
