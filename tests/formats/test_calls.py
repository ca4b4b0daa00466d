"""Call formats derived from chat templates, and the reader that they drive."""

from dataclasses import replace
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkcap.core import FormatError, Vocabulary
from thinkcap.formats.calls.derive import derive
from thinkcap.formats.calls.detect import detect_calls
from thinkcap.formats.calls.reader import Call, CallReader, MalformedCallError
from thinkcap.formats.calls.samples import Samples, tools_for
from thinkcap.formats.calls.schemas import fits
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.formats.known import BLOCKS
from thinkcap.formats.load import read_model

from support.shared import FOLDER, shared_path
from support.tool_loop import TOOLS, hermes
from support.toy import toy_folder

LAYOUTS = ["pre_opened", "text_markers", "xml_calls", "quoted_calls", "channels", "taught_calls"]
TEMPLATES = sorted(path.stem for path in FOLDER.glob("models/templates/*.jinja")) or ["none"]
UNREAD = {
    "does not list tools": {
        *("deepseek_r1_distill", "deepseek_v3_1", "olmo3_think", "phi4_mini_reasoning"),
        *("plain_phi3_5", "plain_smollm2"),
    },
    "does not show how": {"granite_3_3", "kimi_k2_thinking"},
    "cannot be parsed": {"apertus", "inkling", "lfm2_5", "minimax_m3", "muse_glimmer", "seed_oss"},
}
EDIT = Call("edit.file-2", {"old": "  if a < b:\n\n    x = {'k': [1]}\n", "-n": True, "lines": [3, 4], "id": "007"})
PARIS = Call("weather", {"city": "Paris"})


@cache
def toy(layout):
    detected = detect(read_model(str(toy_folder(layout))))
    samples = Samples(detected.template)
    form = detect_calls(detected, samples)
    return form, lambda calls: samples.written(calls, detected.markers).strip()


def read(form, pieces, tools=TOOLS, cut_short=False):
    reader = CallReader(form, tools)
    found = [each for piece in pieces for each in reader.feed(piece)] + reader.finish(cut_short)
    return "".join(each for each in found if isinstance(each, str)), [each for each in found if isinstance(each, Call)]


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=25, deadline=None)
@given(cuts=st.lists(st.integers(0, 400), max_size=30))
def test_any_split_gives_the_same_text_and_calls(layout, cuts):
    form, write = toy(layout)
    said, calls = ("", [EDIT]) if layout == "channels" else ("So <it> is.", [EDIT, PARIS])
    text, edges = f"{said}\n\n{write(calls)}".strip(), [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in pairwise(edges)]
    assert read(form, pieces, tools_for(calls)) == (said, calls)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_start_of_a_call_is_ever_text(layout):
    form, write = toy(layout)
    text = write([PARIS])
    outcomes = [read(form, text[:length], cut_short=True) for length in range(len(text) + 1)]
    assert {said for said, _ in outcomes} == {""}
    assert {str(calls) for _, calls in outcomes} == {"[]", str([PARIS])}


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        ("pre_opened", '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>'),
        ("pre_opened", '<tool_call>\n{"arguments": {}}\n</tool_call>'),
        ("pre_opened", '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>'),
        ("pre_opened", "<tool_call>weather(city='Paris')</tool_call>"),
        ("pre_opened", "<tool_call>"),
        ("xml_calls", hermes("weather", city="Paris")),
        ("xml_calls", "<tool_call>\n<function=weather>\n<parameter=city>\nPar"),
        ("quoted_calls", "<|tool_call>call:weather{city:Paris}<tool_call|>"),
        ("channels", "to=functions.weather<|channel|>commentary json<|message|>{city"),
        ("channels", "<|channel|>commentary to=browser.open<|message|>{}"),
    ],
)
def test_a_broken_call_is_an_error(layout, text):
    with pytest.raises(MalformedCallError):
        read(toy(layout)[0], text)


@pytest.mark.parametrize(
    ("layout", "text", "said", "calls"),
    [
        ("pre_opened", "Write `<tool_call>` first. <to \n", "Write `<tool_call>` first. <to \n", []),
        ("pre_opened", f"Wait. {hermes('weather', city='Paris')}\nDone.", "Wait.\n\nDone.", [PARIS]),
        ("pre_opened", '<tool_call>{"name": "clock"}', "", [Call("clock", {})]),
        ("pre_opened", hermes("weather", city="</tool_call>"), "", [Call("weather", {"city": "</tool_call>"})]),
        ("pre_opened", '{"name": "weather", "arguments": {"city": "Paris"}}', "", [PARIS]),
        ("pre_opened", '{"name": "weather", "legs": 0}', '{"name": "weather", "legs": 0}', []),
        ("pre_opened", 'Say {"name": "clock", "arguments": {}}', 'Say {"name": "clock", "arguments": {}}', []),
        ("xml_calls", "<function=clock>\n</function>\n</tool_call>", "", [Call("clock", {})]),
        ("channels", "Send it to=functions.weather", "Send it to=functions.weather", []),
        (
            "channels",
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Paris"}',
            "Looking.",
            [PARIS],
        ),
    ],
)
def test_what_models_write_beside_the_templates_form(layout, text, said, calls):
    assert read(toy(layout)[0], text) == read(toy(layout)[0], [text]) == (said, calls)


def test_tagged_arguments_take_their_types_from_the_schema():
    form, write = toy("xml_calls")
    call = Call("f", {"point": {"x": 1}, "level": 2, "either": "3", "nothing": None, "free": [1], "unlisted": "4"})
    properties = {
        "point": {"$ref": "#/$defs/Point"},
        "level": {"enum": [1, 2]},
        "either": {"anyOf": [{"type": "string"}, {"type": "integer"}]},
        "nothing": {"type": ["string", "null"]},
        "free": {},
    }
    parameters = {"properties": properties, "$defs": {"Point": {"type": "object"}}}
    assert read(form, [write([call])], [{"function": {"name": "f", "parameters": parameters}}]) == ("", [call])


def test_strict_schemas():
    node = {"type": "object", "required": ["n"], "additionalProperties": False}
    node["properties"] = {"n": {"type": "integer"}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}}
    node["properties"]["tags"] = {"type": "array", "items": {"enum": ["a"]}}
    assert fits({"n": 1, "tags": ["a"], "next": {"n": 2, "next": None}}, node, node)
    for wrong in ({}, {"n": True}, {"n": 1, "m": 2}, {"n": 1, "tags": ["b"]}, {"n": 1, "next": {"n": "2"}}):
        assert not fits(wrong, node, node)


def test_a_declared_response_template_comes_first_if_it_reads_the_templates_calls():
    files = read_model(str(toy_folder("pre_opened")))

    def field_used(field, **changes):
        detected = detect(replace(files, response_template={"fields": {"tool_calls": field}}, **changes))
        return detect_calls(detected, Samples(detected.template)).field

    declared = {"open": "<tool_call>", "close": "</tool_call>", "content": "json"}
    assert field_used(declared) == declared
    for wrong in ("text", "yaml"):
        assert field_used(declared | {"content": wrong}) == toy("pre_opened")[0].field
    assert field_used(declared, chat_template=files.chat_template.replace("m.tool_calls", "none")) == declared


def test_a_format_that_loses_its_opener_on_the_way_is_not_trusted():
    files = read_model(str(toy_folder("channels")))
    template = files.chat_template.replace(" to=functions.", "<|pad|>").replace("m.thinking", "m.unknown")
    detected = detect(replace(files, chat_template=template), BLOCKS[-1])
    detected = replace(detected, markers=replace(detected.markers, tool_openers=()))
    samples = Samples(detected.template)
    assert derive(lambda calls: samples.written(calls, detected.markers))
    with pytest.raises(FormatError, match="cannot be parsed"):
        detect_calls(detected, samples)


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_real_template_is_read_or_says_why_not(name):
    source, vocabulary = shared_path(f"models/templates/{name}.jinja").read_text(), [bytes([n]) for n in range(256)]
    files = ModelFiles(name, Vocabulary(vocabulary, {}), source, {"bos_token": "<s>", "eos_token": "</s>"})
    detected = detect(files, BLOCKS[0] if name.startswith(("plain", "phi4")) else None)
    samples = Samples(detected.template)
    if reason := next((reason for reason, names in UNREAD.items() if name in names), None):
        with pytest.raises(FormatError, match=reason):
            detect_calls(detected, samples)
        return
    form, text = detect_calls(detected, samples), samples.written([EDIT], detected.markers)
    assert text.startswith(form.opening(EDIT.name))
    assert read(form, text.strip(), tools_for([EDIT]))[1] == [EDIT]
