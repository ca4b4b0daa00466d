import random

import pytest

from thinkcap import ThinkcapError
from thinkcap.formats.saved_text import decode_saved, detect_encoding


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["€5", "é", "q,a\n“£3”?,½\n", "What’s a café?", "What is 5 × 3?"])
def test_short_text_is_read_as_it_was_saved(text, encoding):
    assert decode_saved(text.replace("\n", "\r\n").encode(encoding)) == text


@pytest.mark.parametrize(
    ("text", "encoding"),
    [("Сколько будет два плюс два?", "cp1251"), ("二加二等于几？", "gbk"), ("日本の首都はどこですか？", "shift_jis")],
)
def test_other_scripts_are_read_as_they_were_saved(text, encoding):
    data = text.encode(encoding)
    assert decode_saved(data, detect_encoding(data)) == text


def test_valid_utf_8_is_never_read_as_anything_else():
    pieces = [
        "兔",
        "π≈3",
        "да",
        "🙂",
        "Â£",
        "a b",
        "\n",
        "\\",
        "~{",
        "~}",
        "+AGE-",
        "\x1a",
        "\x1b[m",
        "\x1b(B",
        "\x1b$B",
    ]
    pieces += ['<?xml encoding="koi8-r"?>', '<meta charset="shift_jis">', "# coding: utf-16\n"]
    choose = random.Random(0).choices
    texts = [*pieces, *("".join(choose(pieces, k=size % 6)) for size in range(300)), "a" * 300_000 + "é"]
    assert [text for text in texts if decode_saved(text.encode()) != text] == []
    assert [text for text in texts if text.encode().decode(detect_encoding(text.encode())) != text] == []


def test_any_windows_1252_letter_is_read_as_it_was_saved():
    letters = bytes(range(128, 256)).decode("cp1252", "ignore")
    texts = [frame.format(each) for each in letters for frame in ('message = "5 {} 3"\n', "caf{}")]
    assert [text for text in texts if decode_saved(text.encode("cp1252")) != text] == []


def test_a_named_encoding_is_taken_or_its_fault_is_named():
    assert decode_saved("6 × 7".encode("cp1252"), "cp1252") == "6 × 7"
    for encoding, cause in (("utf-8", "byte 0xd7"), ("klingon", "unknown encoding"), ("zip", "not a text encoding")):
        with pytest.raises(ThinkcapError, match=cause):
            decode_saved(b"6 \xd7 7", encoding)
