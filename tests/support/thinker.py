"""SmolLM2-135M's real weights under a template that opens a thought. It shows mechanics, not good answers."""

import json
from functools import cache
from pathlib import Path

from .toy import PRE_OPENED, scratch

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"
# In bfloat16, a score moves by up to 0.25 with the CPU, and with whether its prefix was read at once or token by token.
# That turns greedy choices, so two runs that should agree would do so by luck. In float32 it moves by about 0.00003.
_CHANGES = {"config.json": {"torch_dtype": "float32"}, "tokenizer_config.json": {"chat_template": PRE_OPENED}}


@cache
def thinker_folder():
    return changed_copy(WEIGHTS, "thinker", _CHANGES)


def changed_copy(model, name, changes):
    """A folder with a Hub model's files. `changes` has the keys to replace in each JSON file."""
    from huggingface_hub import snapshot_download

    folder = Path(scratch().name, name)
    folder.mkdir()
    for file in Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])).glob("*.*"):
        if file.name in changes:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes[file.name]))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder
