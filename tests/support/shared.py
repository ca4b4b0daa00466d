"""Third parties' templates and tokenizers, which lie in a folder beside the checkout."""

import importlib
import os
import sys
from functools import cache
from pathlib import Path

import pytest

FOLDER = Path(os.environ.get("THINKCAP_SHARED", Path(__file__).resolve().parents[3] / "shared"))


def shared_path(*parts):
    if not FOLDER.is_dir():
        pytest.skip(f"real templates and tokenizers are not in {FOLDER}")
    return FOLDER.joinpath(*parts)


def real_folder(name):
    """A real tokenizer, template and EOS list, without weights: qwen3, qwen3_6, gpt_oss, gemma4 and others."""
    if (check := str(shared_path("check"))) not in sys.path:
        sys.path.append(check)
    return importlib.import_module("folders").model_folder(name)


@cache
def real_tokenizer(name):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(real_folder(name))
