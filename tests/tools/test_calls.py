"""FunctionCall formats derived from chat templates, and the reader that they drive."""

import random
from dataclasses import replace
from itertools import pairwise

import pytest

from thinkcap.core import FormatError
from thinkcap.formats.detect import detect
from thinkcap.formats.load import read_model
from thinkcap.tools.derive import derive
from thinkcap.tools.detect import detect_calls
from thinkcap.tools.format import TEXT, FunctionCall
from thinkcap.tools.reader import Arguments, CallReader, CallStart
from thinkcap.tools.samples import Samples, tools_for

from support.calls import STEERED, TOY_LAYOUTS, UNREAD, Read, family, read
from support.tool_loop import hermes
from support.toy import toy_folder

JSON, XML, QUOTED, CHANNELS = "pre_opened", "xml_calls", "quoted_calls", "channels"

PROPERTIES = {
    "city": {"type": "string"},
    "note": {"type": "string"},
    "days": {"type": "integer"},
    "hours": {"type": "array"},
    "headers": {"type": "object"},
    "id": {"type": "string"},
}
TOOLS = [
    {"function": {"name": "weather", "parameters": {"properties": PROPERTIES}}},
    {"function": {"name": "clock", "parameters": {}}},
]
PARIS, CLOCK = FunctionCall("weather", {"city": "Paris"}), FunctionCall("clock", {})
JSON_PARIS = hermes("weather", city="Paris")
BARE_PARIS = '{"name": "weather", "arguments": {"city": "Paris"}}'


def xml(body, end="</function>\n</tool_call>"):
    return f"<tool_call>\n<function=weather>\n{body}{end}"


def parameter(key, value):
    return f"<parameter={key}>\n{value}\n</parameter>\n"


def envelope(members):
    return f'<tool_call>\n{{"name": "weather", {members}}}\n</tool_call>'


def quoted(members):
    return f"<|tool_call>call:weather{{{members}}}<tool_call|>"


CITY = parameter("city", "Paris")
XML_PARIS = xml(CITY)


def outcome(name, text, tools=TOOLS, cut_short=False):
    """It must be the same whole and character by character."""
    form = family(name)[0]
    whole = read(form, [text], tools, cut_short)
    assert read(form, text, tools, cut_short) == whole
    return whole


def hostile_calls(name, chance):
    """Templates escape nothing in a tagged value, so the tag that ends one comes only where it cannot end it."""
    form, write = family(name)
    example = write([FunctionCall("other", {"key": "value", "count": 1})])
    ending = form.tags.after_value.strip() if form.tags else form.quote
    parts = [
        *"\n\n\t \"'\\{}[],:<>a",
        "é😀",
        "```",
        "null",
        "12",
        "\\n",
        "\\u00e9",
        "\x00",
        *form.openers,
        *form.closers,
    ]
    parts += [tag for tag in TEXT.tags(example) if tag not in ending and "key" not in tag and "count" not in tag]
    parts += [f"('{ending}')", *([example] if not form.quote else [])]

    def text():
        return "".join(chance.choices(parts, k=chance.randint(0, 6)))

    def value():
        return chance.choice([text(), text(), [text(), 1.5, None], {"a-b c": text(), "d": {}}, False, -3, 1e-07])

    keys = ["path", "-n", "a.b", "name", "arguments"]
    return [
        FunctionCall(f"edit.file-{n}", {key: value() for key in chance.sample(keys, chance.randint(0, 4))})
        for n in range(1 if form.closing is None else chance.randint(1, 3))
    ]


@pytest.mark.parametrize("name", TOY_LAYOUTS + STEERED)
def test_whatever_a_template_renders_is_read_back_however_it_is_split(name):
    (form, write), chance = family(name), random.Random(name)
    for _ in range(20):
        calls = hostile_calls(name, chance)
        said = "" if form.next_message else chance.choice(["", "So <it> is."])
        text = said + chance.choice(["", "\n\n"]) + write(calls)
        edges = [0, *sorted(chance.choices(range(len(text)), k=chance.choice([0, 5, len(text)]))), None]
        assert read(form, [text[start:end] for start, end in pairwise(edges)], tools_for(calls)) == Read(said, calls)
        assert write(calls).startswith(form.opening(calls[0].name).strip())


@pytest.mark.parametrize(("name", "reason"), UNREAD.items())
def test_a_template_whose_calls_are_not_read_says_why(name, reason):
    with pytest.raises(FormatError, match=reason):
        family(name)


@pytest.mark.parametrize("name", TOY_LAYOUTS)
def test_no_start_of_a_call_is_ever_text(name):
    text = family(name)[1]([PARIS])
    outcomes = [outcome(name, text[:length], cut_short=True) for length in range(len(text) + 1)]
    assert all(each in (Read("", []), Read("", [PARIS])) for each in outcomes)
    assert outcomes[-1].calls == [PARIS]


@pytest.mark.parametrize("name", [JSON, XML, QUOTED, CHANNELS])
def test_a_long_string_comes_out_as_it_is_written(name):
    form, write = family(name)
    head, _, _ = write([FunctionCall("weather", {"city": "one\n<b>two</b> three"})]).partition("ee")
    reader = CallReader(form, TOOLS)
    start, *pieces = [piece for character in head for piece in reader.feed(character)]
    assert (type(start), start.name) == (CallStart, "weather")
    assert {type(piece) for piece in pieces} == {Arguments}
    assert "".join(piece.text for piece in pieces) == '{"city":"one\\n<b>two</b> thr'


ONE_MEANING = {
    "a foreign closer among its own": (XML, xml(CITY, "</function>\n</invoke>\n</tool_call>"), {"city": "Paris"}),
    "a foreign closer in place of its own": (XML, xml(CITY, "</invoke>\n</tool_call>"), {"city": "Paris"}),
    "a foreign closer after an object": (JSON, f"<tool_call>{BARE_PARIS}<tool_call|>[/CALLS]", {"city": "Paris"}),
    "closing tags in a value": (
        XML,
        xml(parameter("city", "a\n</parameter>\n</b>")),
        {"city": "a\n</parameter>\n</b>"},
    ),
    "no closer": (JSON, f"<tool_call>{BARE_PARIS}", {"city": "Paris"}),
    "an opener for a closer": (JSON, f"<tool_call>{BARE_PARIS}<tool_call>", {"city": "Paris"}),
    "a closer too many": (JSON, f"{JSON_PARIS}\n</tool_call>", {"city": "Paris"}),
    "a brace too few": (JSON, JSON_PARIS.replace("}}", "}"), {"city": "Paris"}),
    "a brace too few and no closer": (JSON, f"<tool_call>{BARE_PARIS[:-1]}", {"city": "Paris"}),
    "a brace too many": (JSON, JSON_PARIS.replace("}}", "}}}"), {"city": "Paris"}),
    "no arguments": (JSON, '<tool_call>{"name": "weather"}</tool_call>', {}),
    "another word for arguments": (JSON, envelope('"args": {"days": 2}'), {"days": 2}),
    "arguments in a string": (JSON, envelope(r'"parameters": "{\"days\": 2}"'), {"days": 2}),
    "arguments beside the name": (
        JSON,
        envelope('"arguments": {"days": 2}, "city": "Rome"'),
        {"days": 2, "city": "Rome"},
    ),
    "the name last": (JSON, '<tool_call>{"arguments": {"days": 2}, "name": "weather"}', {"days": 2}),
    "OpenAI's form": (JSON, f'<tool_call>{{"type": "function", "function": {BARE_PARIS}}}', {"city": "Paris"}),
    "Python's spelling": (
        JSON,
        envelope("'arguments': {'hours': (1, None, True, 'it\\'s\\xe9',)}"),
        {"hours": [1, None, True, "it'sé"]},
    ),
    "a raw newline and tab": (JSON, envelope('"arguments": {"note": "a\n\tb"}'), {"note": "a\n\tb"}),
    "lone backslashes": (
        JSON,
        envelope(r'"arguments": {"note": "C:\users\me \"\w+\""}'),
        {"note": r'C:\users\me "\w+"'},
    ),
    "a surrogate pair": (JSON, hermes("weather", note="😀"), {"note": "😀"}),
    "no opener": (JSON, BARE_PARIS, {"city": "Paris"}),
    "a fence around the whole answer": (JSON, f"```json\n{BARE_PARIS}\n```\n", {"city": "Paris"}),
    "a fence around tags": (XML, f"~~~\n{XML_PARIS}\n~~~", {"city": "Paris"}),
    "JSON from a model of tags": (XML, JSON_PARIS, {"city": "Paris"}),
    "JSON between its tags": (XML, xml('{"days": 2}\n'), {"days": 2}),
    "no closers": (XML, xml(CITY, end=""), {"city": "Paris"}),
    "no inner closer": (XML, xml(CITY, end="</tool_call>"), {"city": "Paris"}),
    "each closer twice": (XML, xml(f"{CITY}</parameter>\n</function>\n") + "\n</tool_call>", {"city": "Paris"}),
    "a closer too early": (XML, xml(f"{CITY}</function>\n{parameter('days', 2)}"), {"city": "Paris", "days": 2}),
    "unclosed values": (
        XML,
        xml("<parameter=days>\n2\n<parameter=note>\n<parameter=city>\nRome\n"),
        {"days": 2, "note": "", "city": "Rome"},
    ),
    "values on one line": (
        XML,
        xml('<parameter="city">Rome</parameter><parameter=days>2</parameter>'),
        {"city": "Rome", "days": 2},
    ),
    "an argument that the tool lacks": (XML, xml(CITY + parameter("unit", "C")), {"city": "Paris", "unit": "C"}),
    "a Python dict": (XML, xml(parameter("headers", "{'a': False}")), {"headers": {"a": False}}),
    "a blank list": (XML, xml(parameter("hours", " ") + parameter("note", "")), {"note": ""}),
    "a word for a number": (XML, xml(parameter("days", "two")), {"days": "two"}),
    "bare keys": (
        QUOTED,
        quoted("headers:{X Y.z-1:1,xml:lang:<|q|>fr<|q|>}"),
        {"headers": {"X Y.z-1": 1, "xml:lang": "fr"}},
    ),
    "ordinary quotes": (QUOTED, quoted('"city": "Rome", note:\'a\''), {"city": "Rome", "note": "a"}),
    "no opener before call:": (QUOTED, "call:weather{days:2}", {"days": 2}),
    "the channel first": (CHANNELS, "<|channel|>analysis to=functions.weather <|constrain|>json<|message|>{}", {}),
    "the type first": (CHANNELS, "to=functions.weather <|constrain|>json<|channel|>commentary<|message|>{}", {}),
    "the address twice": (CHANNELS, "to=functions.weather<|channel|>commentary to=functions.weather<|message|>{}", {}),
    "no namespace or message tag": (CHANNELS, '<|channel|>commentary to=weather json{"days": 2}', {"days": 2}),
    "no type attribute": (
        "deepseek_v4",
        '<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="days">2</｜DSML｜parameter>',
        {"days": 2},
    ),
    "a list after the opener": ("ministral_3_reasoning", f"[TOOL_CALLS] [{BARE_PARIS}]", {"city": "Paris"}),
    "no opener before a bare name": ("glm4_7", "weather<arg_key>days</arg_key><arg_value>2</tool_call>", {"days": 2}),
}


@pytest.mark.parametrize(("name", "text", "arguments"), ONE_MEANING.values(), ids=ONE_MEANING)
def test_a_call_with_only_one_meaning_is_taken(name, text, arguments):
    assert outcome(name, text) == Read("", [FunctionCall("weather", arguments)])


@pytest.mark.parametrize(
    "value",
    [
        '<bean>\n  <parameter name="a">1</parameter>\n  <parameter name="b">\n2\n</parameter>\n</bean>\n',
        "end = '</parameter></function></tool_call>'\nstart = '<parameter=days>'",
        f"Write calls so:\n{XML_PARIS}\n{xml(parameter('days', 2) + CITY)}\nand wait.",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "a</parameter>",
    ],
)
def test_a_value_may_hold_the_tags_that_end_one(value):
    calls = [FunctionCall("weather", {"note": value, "days": 2}), FunctionCall("weather", {"note": value})]
    assert outcome(XML, family(XML)[1](calls).removesuffix("<|im_end|>")) == Read("", calls)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        (JSON, envelope('"arguments": {"city": }'), "value is missing"),
        (JSON, '<tool_call>\n{"arguments": {}}\n</tool_call>', "names no tool"),
        (JSON, envelope('"arguments": [1]'), "not an object"),
        (JSON, envelope('"arguments": {"note": "say "hi" twice"}'), "quote is not escaped"),
        (JSON, envelope('"arguments": {"days": 1, "days": 2}'), "'days' twice"),
        (JSON, envelope('"arguments": {"days": NaN}'), "value is missing"),
        (JSON, envelope('"options": {"days": 1}'), "'options' stands outside"),
        (JSON, envelope('"id": "7"'), "'id' stands outside"),
        (JSON, envelope('"arguments": {"days": 1}}, "city": "Rome"'), "too early"),
        (JSON, envelope(r'"arguments": {"note": "C:\temp\data"}'), "backslashes"),
        (JSON, envelope('"arguments": {"hours": ' + "[" * 5000), "nested"),
        (JSON, hermes("weather", city="\ud83d"), "half of a character"),
        (JSON, '<tool_call>{"name": "weather", "arguments": {"days": 1', "bracket is missing"),
        (JSON, "Let me look. <tool_call>\nweather(city='Paris')</tool_call>", "own format"),
        (JSON, XML_PARIS, "own format"),
        (JSON, "<tool_call>", "own format"),
        (XML, xml("<parameter=city>\nPar", end=""), "'city' is not closed"),
        (XML, xml(CITY + CITY), "'city' twice"),
        (XML, xml(f'{CITY}<parameter name="days">\n2\n</parameter>\n'), "malformed"),
        (XML, xml(f"{CITY}and\n{parameter('days', 2)}"), "where 'city' ends"),
        (XML, xml(parameter("hours", "[1, 2")), "bracket is missing"),
        (QUOTED, quoted("city:Paris"), "lacks its quotes"),
        (QUOTED, quoted("city:<|q|>Paris,note:<|q|>a<|q|>"), "not closed"),
        (QUOTED, quoted("note:<|q|>a<|q|>}<|q|>"), "too early"),
        (CHANNELS, "to=functions.weather<|channel|>commentary json<|message|>{city", "key is missing"),
        (CHANNELS, "to=functions.weather<|channel|>commentary to=functions.clock<|message|>{}", "header is malformed"),
        (CHANNELS, "to=functions.weather<|channel|>commentary: json<|message|>{}", "header is malformed"),
        (CHANNELS, "to=browser.open<|channel|>analysis<|message|>go", "not an object"),
        (CHANNELS, "<|channel|>commentary to=python<|message|>print(1)", "not an object"),
    ],
    ids=lambda value: value[:30],
)
def test_a_call_with_no_meaning_or_two_is_broken_and_never_text(name, text, reason):
    said, calls, broken = outcome(name, text)
    assert (said.removeprefix("Let me look."), calls) == ("", [])
    assert reason in broken


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (JSON, "Write `<tool_call>` first. <to \n"),
        (JSON, "<tool_call> opens a call to weather, and </tool_call> ends it."),
        (JSON, "It ends at the second <tool_call>"),
        (JSON, "It begins with\n<tool_call>\nand ends with\n</tool_call>"),
        (JSON, 'The form is:\n<tool_call>\n{"name": <name>, "arguments": <object>}\n</tool_call>'),
        (JSON, f"You could write <tool_call>{BARE_PARIS}</tool_call> to ask."),
        (JSON, '{"name": "weather", "legs": 0}'),
        (JSON, f"The body is:\n{BARE_PARIS}\nSend it."),
        (JSON, f"```\n{JSON_PARIS}\n```\nThat is an example."),
        (JSON, f"Like so: ```xml\n{JSON_PARIS}\n```"),
        (XML, f"So:\n````md\n```\n{XML_PARIS}\n```\n{XML_PARIS}\n````"),
        (XML, f"Either `{XML_PARIS}\n{XML_PARIS}` or nothing."),
        (XML, "Begin with <function=weather> and go on.\n<function=weather> names the tool."),
        (XML, "```python\nprint(1)\n```"),
        (QUOTED, "Its <|tool_call> tag is special.\ncall: me"),
        (CHANNELS, "Send it to=functions.weather\nto=you {a}"),
        (CHANNELS, "Add this line:\nto=ops <ops@example.com>\nto=weather <b>{x}</b>\nThat is all."),
        ("glm4_7", "The <tool_call> tag, as in\n<tool_call> name, is\nweather"),
    ],
    ids=lambda value: value[:30],
)
def test_talk_about_a_call_is_text(name, text):
    assert outcome(name, text) == Read(text, [])


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        (JSON, f"Wait. {JSON_PARIS}\nDone.", "Wait.\n\nDone."),
        (JSON, f"Wait. <tool_call>{BARE_PARIS}</tool_call>", "Wait."),
        (JSON, f"{BARE_PARIS}\n{{done}}", "{done}"),
        (JSON, f"Looking.\n{BARE_PARIS}\n</tool_call>", "Looking."),
        (JSON, f"I use <tool_call> now.\n{JSON_PARIS}", "I use <tool_call> now."),
        (JSON, f"A ` or ``` is odd.\nSo is ``` here.\n{JSON_PARIS}", "A ` or ``` is odd.\nSo is ``` here."),
        (XML, f"```\ns.split('```')\n```\n{XML_PARIS}\nDone.", "```\ns.split('```')\n```\n\nDone."),
        (XML, "One moment.\n" + XML_PARIS.removeprefix("<tool_call>\n"), "One moment."),
        (QUOTED, "Running `weather`" + quoted("city:<|q|>Paris<|q|>"), "Running `weather`"),
        (
            CHANNELS,
            "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Paris"}',
            "Looking.",
        ),
        (CHANNELS, 'Wait.<|end|><|start|>assistant to=functions.weather<|message|>{"city":"Paris"}', "Wait."),
    ],
    ids=lambda value: value[:30],
)
def test_a_call_beside_text(name, text, said):
    assert outcome(name, text) == Read(said, [PARIS])


def test_calls_may_share_their_tags_or_lack_those_between_them():
    clock = '{"name": "clock", "arguments": {}}'
    for text in (f"[{BARE_PARIS}, {clock}]</tool_call>", f"{BARE_PARIS}\n{clock}", f"{BARE_PARIS}<tool_call>{clock}"):
        assert outcome(JSON, f"<tool_call>{text}") == Read("", [PARIS, CLOCK])
    assert outcome(XML, xml(CITY, end="<function=clock>\n</function>")) == Read("", [PARIS, CLOCK])


def test_the_limit_keeps_whole_calls_and_text():
    assert outcome(XML, f"{XML_PARIS}\nNow I", cut_short=True) == Read("Now I", [PARIS])
    assert outcome(XML, f"{XML_PARIS}\n{xml(CITY, end='')}", cut_short=True) == Read("", [PARIS])
    assert outcome(XML, "```py", cut_short=True) == Read("```py", [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"$ref": "#/properties/p/items/0", "items": [{"type": "integer"}]}, "2", 2),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "bool"}, "True", True),
        ({"type": "List[int]"}, "[1]", [1]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["integer", "null"]}, "", None),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "3", 3),
        ({"anyOf": [{"type": "string"}, {"type": "number"}]}, "1.10", "1.10"),
        ({"anyOf": [{"$ref": "#/properties/p"}, {"$ref": "#/properties/p"}]}, "4", "4"),
        ({}, "[1]", [1]),
        ({}, "[INFO] up", "[INFO] up"),
    ],
)
def test_tagged_arguments_take_their_types_from_the_schema(schema, text, value):
    parameters = {"properties": {"p": schema}, "required": ["p"], "$defs": {"Point": {"type": "object"}}}
    [call] = outcome(
        XML, xml(parameter("p", text)), [{"function": {"name": "weather", "parameters": parameters}}]
    ).calls
    assert repr(call.arguments) == repr({"p": value})


def test_a_tag_that_shows_the_type_settles_what_the_schema_leaves_open():
    call = FunctionCall("weather", {"text": "[1]", "number": 4})
    assert outcome("deepseek_v4", family("deepseek_v4")[1]([call])).calls == [call]


def test_a_declared_response_template_serves_where_the_template_renders_no_calls():
    files = read_model(str(toy_folder(JSON)))
    declared = {"fields": {"tool_calls": {"open": "<call>", "close": "</call>", "content": "json"}}}
    template = files.chat_template.replace("m.tool_calls", "none")
    detected = detect(replace(files, chat_template=template, response_template=declared))
    form = detect_calls(detected, Samples(detected.template))
    assert read(form, [f"<call>{BARE_PARIS}</call>"], TOOLS) == Read("", [PARIS])


def test_a_format_that_does_not_survive_a_round_trip_is_not_trusted():
    files = read_model(str(toy_folder(XML)))
    detected = detect(replace(files, chat_template=files.chat_template.replace("{{ v if", "{{ v | escape if")))
    samples = Samples(detected.template)
    assert derive(lambda calls: samples.written(calls, detected.markers), detected.markers)
    with pytest.raises(FormatError, match="cannot be parsed"):
        detect_calls(detected, samples)
