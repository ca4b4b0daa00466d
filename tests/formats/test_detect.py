import json
import shutil
from dataclasses import replace

import pytest

from thinkcap import FormatError, ModelError
from thinkcap.formats.detect import detect, override
from thinkcap.formats.load import read_model
from thinkcap.formats.pieces import to_pieces

from support.toy import LAYOUTS, OPENS_ITSELF, toy_folder, toy_tokenizer


def files(layout, **changes):
    return replace(read_model(str(toy_folder(layout))), **changes)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(toy_folder("tags"), tmp_path / "my model")


def test_a_named_start_is_found_where_only_the_prompt_shows_it():
    template = LAYOUTS["named_channel"].template.replace("m.reasoning", "none").removesuffix("{% endif %}")
    template += "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}{% endif %}"
    assert detect(files("named_channel", chat_template=template)).markers.start == "<|channel>thought"


def test_evidence_is_taken_in_order():
    declared = {"fields": {"thinking": {"open": "<idea>", "close": "</idea>"}}}
    found = [
        detect(files("tags", response_template=declared), override("<a>", "</a>")),
        detect(files("tags", response_template=declared)),
        detect(files("tags")),
        detect(files("tags", chat_template=LAYOUTS["plain"].template)),
    ]
    assert [(each.source, each.markers.start) for each in found] == [
        ("override", "<a>"),
        ("response_template", "<idea>"),
        ("chat_template", "<think>"),
        ("vocabulary", "<think>"),
    ]


@pytest.mark.parametrize(("start", "end"), [("<ponder>", "</ponder>"), ("[[MULL]]", "[[DONE]]"), ("<|q|>", "<|a|>")])
def test_markers_that_nobody_has_used_yet(start, end):
    template = OPENS_ITSELF.replace("<think>", start).replace("</think>", end)
    detected = detect(files("plain", chat_template=template))
    assert (detected.markers.start, detected.markers.close) == (start, f"\n{end}\n\n")
    assert detected.markers.headers == ("<|im_start|>assistant",)
    assert detected.template.switch.off == {"enable_thinking": False}


@pytest.mark.parametrize("opening", ["<ponder>", ""])
def test_a_closer_that_begins_every_answer_is_not_taken_for_the_opener(opening):
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ '</ponder>' * (m.role == 'assistant') }}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{{ OPENING if thinking else '</ponder>' }}{% endif %}"
    )
    markers = detect(files("plain", chat_template=template.replace("OPENING", repr(opening)))).markers
    assert (markers.start, markers.close, markers.headers) == ("<ponder>", "</ponder>", ("<assistant>",))


def test_unknown_markers_are_refused_with_the_cure():
    with pytest.raises(FormatError, match=r"no reasoning markers.*start='<think>'"):
        detect(files("plain")).table  # noqa: B018


def test_half_an_override_is_refused():
    with pytest.raises(FormatError, match="both the start and the end"):
        override("<think>", None)


def test_eos_is_the_union_of_all_sources(folder):
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"eos_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"text_config": {"eos_token_id": 7}}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [7, 8]}))
    from_tokenizer, from_template = toy_tokenizer("tags").convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"])
    assert detect(read_model(str(folder))).eos_token_ids == {7, 8, from_tokenizer, from_template}


def test_a_models_own_code_is_never_run(folder, tmp_path):
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": ["custom.Custom", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(custom))
    assert detect(read_model(str(folder))).markers.start == "<think>"
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer.json"])
def test_broken_file_is_named(folder, file):
    (folder / file).write_text("{")
    with pytest.raises(ModelError, match="my model"):
        read_model(str(folder))


def test_sentencepiece_and_byte_level_tokens_become_bytes():
    assert to_pieces(["▁so", "<0xE5>", "<s>"], {"<s>": 2}) == [b" so", b"\xe5", b"<s>"]
    assert to_pieces(["Ġso", "å", "Ċ"], {}) == [b" so", b"\xe5", b"\n"]
