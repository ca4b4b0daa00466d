"""A model's call format, if the one derived from its files survives a round trip."""

from collections.abc import Sequence
from functools import partial

from thinkcap.chat.history import write_calls
from thinkcap.core import FormatError, Machine, Policy, Transcript
from thinkcap.formats.detect import Format
from thinkcap.formats.response_template import ResponseTemplate
from thinkcap.formats.template import THOUGHT
from thinkcap.tools.derive import Writer, derive
from thinkcap.tools.format import CallFormat, FunctionCall
from thinkcap.tools.reader import Arguments, CallReader, CallStart, Piece
from thinkcap.tools.samples import NAME, OTHER_NAME, Samples, tools_for

_AWKWARD = FunctionCall(
    NAME, {"text": 'a "b",\n  {c}: é', "digits": "12", "count": 3, "flag": True, "items": [1.5, "x", {"y": False}]}
)
_BARE = FunctionCall(OTHER_NAME, {})


def detect_calls(detected: Format, samples: Samples) -> CallFormat:
    """Raises FormatError, with the reason, if the model's calls cannot be read."""
    if not samples.lists_tools:
        raise FormatError("its chat template does not list tools")
    markers = detected.table.markers
    write: Writer = partial(samples.written, markers=markers)
    if not write([_BARE]):
        write = _declared_writer(detected)
    trials = [[_AWKWARD], [_BARE], *([[_AWKWARD, _BARE]] if OTHER_NAME in write([_AWKWARD, _BARE]) else [])]
    form = derive(write, markers)
    if form is None or any(_read_back(detected, form, write(calls), calls) != calls for calls in trials):
        raise FormatError("its calls cannot be parsed")
    return form


def _declared_writer(detected: Format) -> Writer:
    """For a template that renders no calls, the tokenizer's `response_template` may declare JSON between two tags."""
    field = ResponseTemplate(detected.files.response_template).tool_calls()
    opener, closer = field.get("open"), field.get("close")
    if field.get("content") != "json" or not isinstance(opener, str) or not isinstance(closer, str):
        raise FormatError("its chat template does not show how it writes a call")
    return lambda calls: write_calls((opener, closer), [call._asdict() for call in calls])


def _read_back(detected: Format, form: CallFormat, written: str, calls: Sequence[FunctionCall]) -> list[Piece]:
    """By the whole way that generated tokens take, on which a special token can be lost."""
    machine, markers = Machine(detected.table, Policy(tools=True)), detected.table.markers
    transcript, reader = Transcript(machine, machine.start([])), CallReader(form, tools_for(calls))
    turn = markers.start + THOUGHT + (markers.tool_close or markers.close) + written.rstrip()
    read: list[Piece] = []
    for token in detected.files.vocabulary.encode(turn.encode()):
        if not transcript.finished:
            read += reader.feed(transcript.append(token).content)
    read += reader.feed(transcript.finish().content) + reader.finish(cut_short=False)
    return [piece for piece in read if not isinstance(piece, CallStart | Arguments)]
