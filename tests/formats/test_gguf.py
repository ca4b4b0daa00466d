import random

import pytest
from gguf import GGUFEndian, GGUFReader, GGUFWriter

from thinkcap import ModelError
from thinkcap.formats.detect import detect
from thinkcap.formats.gguf import from_gguf
from thinkcap.formats.gguf_header import read_metadata
from thinkcap.formats.hub import from_tokenizer

from support.fakes.llama_cpp import gguf_of, write_gguf
from support.toy import LAYOUTS, toy_tokenizer


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gguf_file_gives_the_format_of_its_folder(layout):
    tokenizer = toy_tokenizer(layout)
    ours, theirs = detect(from_gguf(gguf_of(tokenizer))), detect(from_tokenizer(tokenizer))
    assert (ours.markers, ours.eos_token_ids) == (theirs.markers, theirs.eos_token_ids)
    assert ours.files.vocabulary.pieces == theirs.files.vocabulary.pieces


@pytest.mark.parametrize("order", GGUFEndian)
def test_metadata_is_what_the_gguf_package_reads(order, tmp_path):
    writer = GGUFWriter(tmp_path / "m.gguf", "llama", endianess=order)
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, 7)
    writer.add_bool("flag", True)
    writer.add_array("words", ["兔", "", "b"])
    writer.add_array("numbers", [1, -2])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    fields = GGUFReader(tmp_path / "m.gguf").fields
    expected = {name: field.contents() for name, field in fields.items() if not name.startswith("GGUF.")}
    assert read_metadata(tmp_path / "m.gguf") == expected


@pytest.mark.parametrize(
    ("tokens", "declared", "expected"),
    [
        (["a", "b", "c", "<|im_end|>"], {"bos": 0, "eos": 1, "eot": 2}, {1, 2, 3}),
        (["a", "<|end|>"], {"eos": 99}, {1}),
        (["<|end|>", "<|return|>", "<|call|>"], {}, {1, 2}),
        (["</s>", "<turn|>", "<|tool_response>"], {}, {1, 2}),
        (["<|fim_pad|>", "<|file_sep|>", "c"], {"fim_pad": 2}, {1, 2}),
    ],
)
def test_the_eos_set_is_where_llama_cpp_stops(tokens, declared, expected, tmp_path):
    assert from_gguf(write_gguf(tmp_path / "m.gguf", tokens, **declared)).eos_token_ids == expected


def test_a_file_cut_anywhere_says_so(tmp_path):
    whole = write_gguf(tmp_path / "m.gguf", ["a", "b"]).read_bytes()
    for size in range(4, len(whole)):
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        with pytest.raises(ModelError, match="cut short; download it again"):
            from_gguf(tmp_path / "cut.gguf")


def test_a_damaged_file_is_read_or_refused_with_a_cure(tmp_path):
    whole, chance, refused = write_gguf(tmp_path / "m.gguf", ["a", "b"]).read_bytes(), random.Random(0), 0
    for _ in range(500):
        damaged = bytearray(whole)
        damaged[chance.randrange(300)] = chance.choice([0, 1, 8, 9, 255])
        (tmp_path / "damaged.gguf").write_bytes(damaged)
        try:
            from_gguf(tmp_path / "damaged.gguf")
        except ModelError as error:
            refused += ";" in str(error)
    assert refused > 100


@pytest.mark.parametrize("content", [b"", b"{}", b"PK\3\4" * 9])
def test_another_kind_of_file_is_named(content, tmp_path):
    (tmp_path / "m.bin").write_bytes(content)
    with pytest.raises(ModelError, match="is not a GGUF file"):
        from_gguf(tmp_path / "m.bin")
