"""A model's call format: the declared one or else a derived one, whichever survives a round trip."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from thinkcap.core import FormatError, Machine, Policy, Transcript
from thinkcap.formats.calls.derive import Writer, derive
from thinkcap.formats.calls.reader import Call, CallFormat, CallReader, MalformedCallError
from thinkcap.formats.calls.samples import NAME, OTHER_NAME, Samples, tools_for
from thinkcap.formats.detect import Format
from thinkcap.formats.response_template import ResponseTemplate
from thinkcap.formats.template import THOUGHT

_AWKWARD = Call(
    NAME, {"text": 'a "b",\n  {c}: é', "digits": "12", "count": 3, "flag": True, "items": [1.5, "x", {"y": False}]}
)
_BARE = Call(OTHER_NAME, {})


def detect_calls(detected: Format, samples: Samples) -> CallFormat:
    """Raises FormatError, with the reason, if the model's calls cannot be read."""
    if not samples.lists_tools:
        raise FormatError("its chat template does not list tools")
    try:
        import transformers.utils.chat_parsing  # noqa: F401
    except ImportError:
        raise FormatError("this version of transformers has no response parser; upgrade it") from None
    write = partial(samples.written, markers=detected.table.markers)
    trials = [[_AWKWARD], [_BARE], *([[_AWKWARD, _BARE]] if OTHER_NAME in write([_AWKWARD, _BARE]) else [])]
    shown = bool(write([_BARE]))
    for form in _candidates(detected, write):
        with suppress(MalformedCallError, ValueError):  # The parser refuses a field that it does not understand.
            CallReader(form, []).feed(form.openers[0])
            if not shown or all(_read_back(detected, form, write(calls), calls) == calls for calls in trials):
                return form
    raise FormatError("its calls cannot be parsed" if shown else "its chat template does not show how it writes a call")


def _candidates(detected: Format, write: Writer) -> Iterator[CallFormat]:
    markers, derived = detected.table.markers, derive(write)
    if derived:
        # A call that begins inside a thought comes with the rule's opener, and a message may precede a call's own.
        openers = tuple(dict.fromkeys((*derived.openers, *markers.tool_openers)))
        next_message = (re.escape(markers.tool_close),) if derived.address and markers.tool_close else ()
        derived = replace(derived, openers=openers, wrapping=derived.wrapping + next_message)
    if field := ResponseTemplate(detected.files.response_template).tool_calls():
        if derived:
            yield replace(derived, field=field)
        elif markers.tool_openers:
            yield CallFormat(field, markers.tool_openers, lead=markers.tool_openers[0])
    if derived:
        yield derived


def _read_back(detected: Format, form: CallFormat, written: str, calls: list[Call]) -> list[str | Call]:
    """By the whole way that generated tokens take, on which a special token can be lost."""
    machine, markers = Machine(detected.table, Policy(tools=True)), detected.table.markers
    transcript, reader = Transcript(machine, machine.start([])), CallReader(form, tools_for(calls))
    turn = markers.start + THOUGHT + (markers.tool_close or markers.close) + written.rstrip()
    read: list[str | Call] = []
    for token in detected.files.vocabulary.encode(turn.encode()):
        if not transcript.finished:
            read += reader.feed(transcript.append(token).content)
    return [*read, *reader.feed(transcript.finish().content), *reader.finish(cut_short=False)]
