"""Call formats of the toy and real templates, and a way to read a text with one."""

import json
from functools import cache
from typing import NamedTuple

from thinkcap.core import Vocabulary
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.formats.known import BLOCKS
from thinkcap.formats.load import read_model
from thinkcap.tools.detect import detect_calls
from thinkcap.tools.format import FunctionCall
from thinkcap.tools.reader import Arguments, BrokenCall, CallReader, CallStart
from thinkcap.tools.samples import Samples

from support.shared import FOLDER, shared_path
from support.toy import toy_folder

TOY_LAYOUTS = ["pre_opened", "text_markers", "xml_calls", "quoted_calls", "channels", "taught_calls"]
UNREAD = {
    **dict.fromkeys(["deepseek_r1_distill", "deepseek_v3_1", "olmo3_think"], "does not list tools"),
    **dict.fromkeys(["phi4_mini_reasoning", "plain_phi3_5", "plain_smollm2"], "does not list tools"),
    **dict.fromkeys(["granite_3_3", "kimi_k2_thinking"], "does not show how"),
    **dict.fromkeys(["apertus", "inkling", "lfm2_5", "minimax_m3", "muse_glimmer"], "cannot be parsed"),
}
STEERED = sorted({path.stem for path in FOLDER.glob("models/templates/*.jinja")} - UNREAD.keys())


class Read(NamedTuple):
    text: str
    calls: list[FunctionCall]
    broken: str | None = None


@cache
def detected_format(name):
    """Of a toy layout, or of a real template on a vocabulary of bytes."""
    if name in TOY_LAYOUTS:
        return detect(read_model(str(toy_folder(name))))
    source, vocabulary = shared_path(f"models/templates/{name}.jinja").read_text(), [bytes([n]) for n in range(256)]
    files = ModelFiles(name, Vocabulary(vocabulary, {}), source, {"bos_token": "<s>", "eos_token": "</s>"})
    return detect(files, BLOCKS[0] if name.startswith(("plain", "phi4")) else None)


@cache
def family(name):
    """Its call format, and a function that renders calls with its template."""
    detected = detected_format(name)
    samples = Samples(detected.template)
    return detect_calls(detected, samples), lambda calls: samples.written(calls, detected.markers).strip()


def read(form, parts, tools, cut_short=False):
    """Also checks that what was streamed of each call adds up to it."""
    reader, text, calls, broken = CallReader(form, tools), "", [], None
    for piece in [*(each for part in parts for each in reader.feed(part)), *reader.finish(cut_short)]:
        assert broken is None
        match piece:
            case CallStart(name):
                streamed = ""
            case Arguments(more):
                streamed += more
            case FunctionCall():
                assert (name, json.loads(streamed)) == piece
                calls.append(piece)
            case BrokenCall(reason):
                broken = reason
            case _:
                text += piece
    return Read(text, calls, broken)
