import json
import random
from pathlib import Path

import pytest

from thinkcap.formats import long_text, template
from thinkcap.formats.hub import load_tokenizer
from thinkcap.formats.long_text import encode_in_slices

from support.shared import real_tokenizer
from support.toy import toy_tokenizer

SLICE = 2048


@pytest.fixture(params=["smollm3", "gemma4"])
def tokenizer(request, monkeypatch):
    monkeypatch.setattr(long_text, "_SLICE", SLICE)
    monkeypatch.setattr(long_text, "_OVERLAP", 1024)
    return real_tokenizer(request.param)


def test_slices_give_the_ids_of_the_whole(tokenizer):
    sizes = []

    def encode(text):
        sizes.append(len(text))
        return [0, *tokenizer.encode(text, add_special_tokens=False)]  # As if it added a BOS.

    runs = ["a", " ", "\n", "1234567", "<|im_end|>x<turn|>", "兔😀", "e\u0301"]
    texts = [Path(template.__file__).read_text(), *("Hi." + run * (5 * SLICE // len(run)) for run in runs)]
    sliced = [encode_in_slices(encode, text) for text in texts]
    assert max(sizes) < 2 * SLICE
    assert sliced == [*map(encode, texts)]


def test_long_runs_of_blanks_lose_no_character(tokenizer):
    rng = random.Random(0)
    text = "".join(rng.choice(" \n\t-a") * rng.choice([1, 1, 90, 900, 1500]) for _ in range(200))
    ids = encode_in_slices(lambda part: tokenizer.encode(part, add_special_tokens=False), text)
    assert tokenizer.decode(ids, clean_up_tokenization_spaces=False) == text


def test_a_long_text_draws_no_warning(tmp_path):
    toy_tokenizer("pre_opened").save_pretrained(tmp_path)
    config = tmp_path / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_max_length": 4}))
    tokenizer = load_tokenizer(str(tmp_path))

    assert len(tokenizer.encode("a long, long text")) <= tokenizer.model_max_length
