"""SmolLM2-135M's real weights under a template that opens a thought. It shows mechanics, not good answers."""

import json
from functools import cache
from pathlib import Path

from .toy import PRE_OPENED, scratch

WEIGHTS = "HuggingFaceTB/SmolLM2-135M-Instruct"


@cache
def thinker_folder():
    from huggingface_hub import snapshot_download

    folder = Path(scratch().name, "thinker")
    folder.mkdir()
    for file in Path(snapshot_download(WEIGHTS, allow_patterns=["*.json", "*.safetensors"])).glob("*.*"):
        if file.name == "tokenizer_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"chat_template": PRE_OPENED}))
        else:
            (folder / file.name).symlink_to(file.resolve())
    return folder
