"""The two ways in: a model's name, or a tokenizer that is already loaded."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached

from thinkcap.core import ModelError
from thinkcap.formats.detect import Format, ModelFiles, detect
from thinkcap.formats.gguf import from_gguf
from thinkcap.formats.hub import from_tokenizer, load_tokenizer
from thinkcap.formats.probing import Block

_HUB_ID = re.compile(r"\w[\w.-]*(?:/\w[\w.-]*)?")


def read_model(name: str) -> ModelFiles:
    """Read a Hub id, a folder or a GGUF file, without its weights."""
    path = Path(name).expanduser()
    if path.is_file():
        return from_gguf(path)
    if path.is_dir():
        if not any(path.glob("*token*")) and not any(path.glob("tekken*")):
            raise ModelError(f"{name} holds no tokenizer; name a model's folder, a GGUF file or a Hub id")
        name = str(path)
    elif not _HUB_ID.fullmatch(name) or name.endswith(".gguf"):
        raise ModelError(f"there is no file or folder {name!r}; name a model's folder, a GGUF file or a Hub id")
    return from_tokenizer(load_tokenizer(name), download=True)


def _identity(
    tokenizer: Any, eos_token_ids: frozenset[int], given: Block | None, options: Mapping[str, Any] | None
) -> tuple[object, ...]:
    # A cached format keeps its tokenizer alive, so the id cannot be reused. Users do edit tokenizers in place.
    editable = [getattr(tokenizer, name, None) for name in ("chat_template", "response_template", "eos_token_id")]
    size = len(tokenizer) if hasattr(tokenizer, "__len__") else None
    return id(tokenizer), size, eos_token_ids, given, json.dumps([editable, options], sort_keys=True, default=repr)


@cached(LRUCache(maxsize=8), key=_identity, lock=Lock())
def format_of(
    tokenizer: Any, eos_token_ids: frozenset[int], given: Block | None, options: Mapping[str, Any] | None
) -> Format:
    """The format of a transformers tokenizer. Compiling takes a second or two, so the latest few are kept."""
    files = from_tokenizer(tokenizer)
    return detect(replace(files, eos_token_ids=files.eos_token_ids | eos_token_ids), given, options)
