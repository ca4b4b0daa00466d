"""A model as a session knows it."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from thinkcap.chat.history import TemplateLimits
from thinkcap.chat.request import EFFORTS
from thinkcap.core import FormatError, Machine, Policy
from thinkcap.formats.detect import Format
from thinkcap.formats.generic import estimated_tokens, generic_format
from thinkcap.formats.probing import Block
from thinkcap.models.efforts import find_effort_scales, find_efforts
from thinkcap.models.template_limits import find_template_limits
from thinkcap.tools.detect import detect_calls
from thinkcap.tools.format import CallFormat
from thinkcap.tools.samples import Samples


@dataclass(frozen=True)
class Model:
    name: str  # To send upstream and to echo.
    format: Format
    context_tokens: int | None
    reasons: bool
    efforts: Sequence[str | None] = ()  # Those that its template takes. None is a default that has no name.
    template_limits: TemplateLimits = field(default_factory=TemplateLimits)
    effort_scales: tuple[type, ...] = ()  # The types of number that its template takes as an effort.
    calls: CallFormat | None = None
    why_no_calls: str = "it has no chat template"
    output_tokens: int | None = None  # Its server's cap on a response.
    default_tokens: int | None = None  # Its server's `max_tokens` for a request that gives none.
    default_stop: tuple[str, ...] = ()  # Its server's stop strings for a request that gives none.
    turn_ends: tuple[str, ...] = ()  # An EOS that it may spell out in plain tokens.
    is_recurrent: bool = False  # Its server cannot take tokens back out of its cache, but for checkpoints.
    default_budget: int | None = None  # Its server's, for its own chat route.
    id: str = ""  # What its server lists it as, however the request spelled it.
    aliases: tuple[str, ...] = ()  # Its other names there. An adapter's include those of its base.
    has_vocabulary: bool = True  # Otherwise `format` only stands in for the model's, and counts are estimates.

    @classmethod
    def compiled(cls, name: str, detected: Format, context_tokens: int | None) -> "Model":
        """Does all the slow work, so that a thread can keep it off the event loop."""
        detected = replace(detected, lazy=True)
        model = cls(name, detected, context_tokens, reasons=detected.markers is not None, id=name)
        template = detected.template
        if model.reasons:
            _ = detected.table
        if template is None:
            return model
        samples = Samples(template)
        model = replace(model, template_limits=find_template_limits(template, samples), efforts=find_efforts(template))
        model = replace(model, effort_scales=find_effort_scales(template))
        try:
            return replace(model, calls=detect_calls(detected, samples)) if model.reasons else model
        except FormatError as error:
            return replace(model, why_no_calls=str(error))

    @classmethod
    def unknown(cls, name: str, markers: Block | None) -> "Model":
        """One whose files cannot be had. It is taken not to reason until it is seen to."""
        return cls(name, generic_format(markers), None, reasons=False, id=name, has_vocabulary=False)

    def opens_thought(self, options: Mapping[str, Any]) -> bool:
        """Whether a prompt with these template options ends inside a thought. A server may render it, so it blocks."""
        machine, template = Machine(self.format.table, Policy()), self.format.template
        prompt = template.sample(**options) if template else ""
        return machine.in_block(machine.start(self.format.files.vocabulary.encode(prompt.encode())))

    def split(self, text: str) -> list[str]:
        """The text of each token, for a server that sends no ids. One that ends inside a character may have none."""
        if not self.has_vocabulary:
            return estimated_tokens(text)
        vocabulary, decoder = self.format.files.vocabulary, codecs.getincrementaldecoder("utf-8")()
        return [decoder.decode(vocabulary.piece(token)) for token in vocabulary.encode(text.encode())]

    def count(self, text: str) -> int:
        return len(self.split(text))

    def writes_like(self, other: "Model") -> bool:
        """Whether the other can go on from this one's tokens: it has the same vocabulary, markers and template."""
        ours, theirs = self.format.files, other.format.files
        same_text = (self.format.markers, ours.chat_template) == (other.format.markers, theirs.chat_template)
        return same_text and (ours is theirs or [*ours.vocabulary.pieces] == [*theirs.vocabulary.pieces])

    def nearest_effort(self, effort: str) -> str | None:
        """Of two that are as near, the higher."""
        wanted = EFFORTS.index(effort)
        levels = sorted(self.efforts, key=_rank, reverse=True)
        return min(levels, key=lambda level: abs(_rank(level) - wanted), default=None)


def _rank(level: str | None) -> int:
    return EFFORTS.index(level or "medium")
