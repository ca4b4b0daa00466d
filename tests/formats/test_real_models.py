"""Detection on third parties' templates and tokenizers."""

import json

import pytest

from thinkcap.core import IN_BLOCK, Machine, Policy, Table, Transcript, Vocabulary
from thinkcap.formats.detect import ModelFiles, detect
from thinkcap.formats.load import read_model
from thinkcap.formats.text import Splitter

from support.shared import FOLDER, real_folder, shared_path
from support.toy import TOOLS

TEMPLATES = sorted(path.stem for path in FOLDER.glob("models/templates/*.jinja")) or ["none"]
BYTES = Vocabulary([bytes([byte]) for byte in range(256)], {})


def detect_template(name):
    expected = json.loads(shared_path("models/templates/expected.json").read_text())[name]
    source = shared_path(f"models/templates/{name}.jinja").read_text()
    return detect(ModelFiles(name, BYTES, source, {"bos_token": "<s>", "eos_token": "</s>"})), expected


@pytest.mark.parametrize("name", TEMPLATES)
def test_markers_from_the_template_alone(name):
    detected, expected = detect_template(name)
    if not (expected["reasoning"] and expected["markers_in_template"]):
        assert detected.markers is None
        return
    markers = detected.markers
    assert (markers.start, markers.end) == (expected["start"], expected["end"])
    assert markers.close == (expected["close"] or markers.close)

    on, off = detected.template.switch.on, detected.template.switch.off
    messages = [{"role": "user", "content": "Hi"}]
    assert detected.template.render(messages, **on).endswith(expected["prompt_tail_on"])
    assert (off is None) == (expected["kwargs_off"] is None)
    if off:
        assert detected.template.render(messages, **off).endswith(expected["prompt_tail_off"])


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_this_turn_says_whether_a_block_is_open(name):
    plain, expected = detect_template(name)
    if plain.markers is None:
        assert not expected["pre_opened"]
        return
    # As in real vocabularies, each tag of the format is one token.
    markers = plain.markers
    texts = (
        markers.start,
        markers.close,
        markers.user_header,
        markers.turn_end,
        *markers.headers,
        *markers.tool_openers,
    )
    tags = sorted({tag for text in texts for tag in Splitter([]).tags(text)})
    vocabulary = Vocabulary([*BYTES.pieces, *map(str.encode, tags)], {tag: 256 + n for n, tag in enumerate(tags)})
    machine = Machine(Table(markers, vocabulary, []), Policy(50))
    messages = [{"role": "user", "content": f"Explain {markers.end} and then {markers.start} to me"}]
    for options, is_open in ((expected["kwargs_on"], expected["pre_opened"]), (expected["kwargs_off"], False)):
        if options is not None:
            state = machine.start(vocabulary.encode(plain.template.render(messages, **options).encode()))
            assert (machine.parse_state(state).phase in IN_BLOCK) == is_open


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_heading_of_the_tools_is_in_just_those_prompts_that_list_them(name):
    detected, _ = detect_template(name)
    for system in ([], [{"role": "system", "content": "Be brief."}]) if detected.markers else ():
        chat, heading = [*system, {"role": "user", "content": "Hi"}], detected.markers.tools_heading
        plain, listing = (detected.template.attempt(chat, True, tools=tools) for tools in (None, TOOLS))
        assert ("Lists." in listing) == bool(heading and heading in listing)
        assert not heading or heading not in plain


@pytest.mark.parametrize(
    ("name", "options", "written", "reasoning"),
    [
        ("deepseek_v3_1", {}, "Nairobi.", ""),
        ("deepseek_v3_1", {"thinking": True}, "Kenya.</think>Nairobi.", "Kenya."),
        ("apriel_1_5", {}, "Kenya.\n[BEGIN FINAL RESPONSE]\nNairobi.\n[END FINAL RESPONSE]\n<|end|>", "Kenya."),
        ("apriel_1_5", {}, "Kenya.\n[BEGIN FINAL RESPONSE] Nairobi. [END FINAL RESPONSE]\n<|end|>", "Kenya."),
        ("apriel_1_5", {}, "[BEGIN FINAL RESPONSE] Nairobi. [END FINAL RESPONSE]", ""),
        (
            "apriel_1_5",
            {},
            "Use [BEGIN FINAL RESPONSE] now.\n\n[BEGIN FINAL RESPONSE]\nNairobi.",
            "Use [BEGIN FINAL RESPONSE] now.",
        ),
    ],
)
def test_templates_that_never_show_a_whole_block(name, options, written, reasoning):
    source = shared_path(f"models/misread/{name}.jinja").read_text()
    detected = detect(ModelFiles(name, BYTES, source, {"bos_token": "<s>", "eos_token": "</s>"}))
    chat = [{"role": role, "content": "Hi"} for role in ("user", "assistant", "user")]
    machine = Machine(detected.table, Policy(50))
    transcript = Transcript(machine, machine.start(detected.template.render(chat, **options).encode()))
    for token in written.encode():
        transcript.append(token)
    transcript.finish()
    assert (transcript.response().reasoning, transcript.response().content.strip()) == (reasoning, "Nairobi.")


@pytest.mark.parametrize(
    ("name", "start_ids", "end_ids", "eos_token_ids"),
    [
        ("qwen3_6", [248068], [248069], {248044, 248046}),
        ("qwen3", [151667], [151668], {151643, 151645}),
    ],
)
def test_ids_come_from_the_tokenizer(name, start_ids, end_ids, eos_token_ids):
    detected = detect(read_model(str(real_folder(name))))
    encode = detected.files.vocabulary.encode
    assert [encode(text.encode()) for text in (detected.markers.start, detected.markers.end)] == [start_ids, end_ids]
    assert detected.eos_token_ids == eos_token_ids
