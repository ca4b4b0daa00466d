"""Models as the Hugging Face Hub lays them out: a tokenizer object, a folder or a repository."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from thinkcap.core import BudgetError, ModelError, Vocabulary
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.imports import quiet_transformers
from thinkcap.formats.long_text import encode_in_slices
from thinkcap.formats.pieces import to_pieces

_CONFIG_FILES = ("config.json", "generation_config.json", "genai_config.json")
_NESTED_CONFIGS = ("text_config", "model")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_CONTEXT_KEYS = ("max_position_embeddings", "context_length", "n_positions")
_ANY_LENGTH = {"model_max_length": 1 << 62}  # Or it warns of a long prompt, which we hold to the context ourselves.


def load_tokenizer(name: str) -> Any:
    """Loads a model's tokenizer, and runs none of the model's own code."""
    with quiet_transformers() as transformers:
        automatic = transformers.AutoTokenizer
        try:
            return automatic.from_pretrained(name, trust_remote_code=False, **_ANY_LENGTH)
        except Exception as error:  # Each loader raises its own kinds, bare Exception among them.
            with suppress(Exception):  # A model with custom classes usually has a plain tokenizer.json too.
                return transformers.PreTrainedTokenizerFast.from_pretrained(name, **_ANY_LENGTH)
            raise ModelError(f"cannot load the tokenizer of {name}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def from_tokenizer(tokenizer: Any, download: bool = False) -> ModelFiles:
    """The model's config files are read too, where they lie beside the tokenizer or in the Hub's cache."""
    if not hasattr(tokenizer, "get_vocab"):
        raise ModelError(f"expected a transformers tokenizer; got {type(tokenizer).__name__}")
    name = getattr(tokenizer, "name_or_path", "") or "this model"
    configs = [_read_config(name, file, download) for file in _CONFIG_FILES]
    template = getattr(tokenizer, "chat_template", None)
    return ModelFiles(
        name=name,
        vocabulary=_vocabulary(tokenizer),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={key: str(text) for key, text in tokenizer.special_tokens_map.items() if key.endswith("_token")},
        response_template=getattr(tokenizer, "response_template", None),
        eos_token_ids=eos_set(tokenizer.eos_token_id) | declared_eos(configs),
        context_tokens=declared_context(configs),
    )


def eos_set(given: object) -> frozenset[int]:
    """An EOS setting is None, an id, or several ids."""
    given = given.tolist() if hasattr(given, "tolist") else given
    ids: list[Any] = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(token, Integral) and not isinstance(token, bool) and int(token) >= 0 for token in ids):
        raise BudgetError(f"an EOS setting must be a token id or a list of ids; got {given!r}")
    return frozenset(map(int, ids))


def declared_eos(configs: Iterable[Mapping[str, Any]]) -> frozenset[int]:
    # A few configs write -1 for "none".
    values = (value for value in _values(configs, "eos_token_id") if value != -1)
    return frozenset().union(*map(eos_set, values))


def declared_context(configs: list[Mapping[str, Any]]) -> int | None:
    lengths = [value for key in _CONTEXT_KEYS for value in _values(configs, key) if isinstance(value, int)]
    # YaRN stretches the context without always changing the declared length.
    for rope in (*_values(configs, "rope_scaling"), *_values(configs, "rope_parameters")):
        if isinstance(rope, Mapping) and rope.get("rope_type", rope.get("type")) == "yarn" and lengths:
            lengths.append(int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", lengths[0])))
    return max(lengths, default=None)


def sampling_defaults(name: str) -> dict[str, Any]:
    config = _read_config(name, "generation_config.json", download=True)
    return {key: config[key] for key in _SAMPLING_KEYS if config.get(key) is not None}


def _values(configs: Iterable[Mapping[str, Any]], key: str) -> list[Any]:
    sections = [section for config in configs for section in (config, *map(config.get, _NESTED_CONFIGS))]
    return [section[key] for section in sections if isinstance(section, Mapping) and section.get(key) is not None]


def _read_config(name: str, file: str, download: bool) -> Mapping[str, Any]:
    path = _locate(name, file, download)
    if path is None:
        return {}
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    if not isinstance(config, dict):
        raise ModelError(f"cannot read {path}: it must hold a JSON object")
    return config


def _locate(name: str, file: str, download: bool) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file, local_files_only=not download or file == "genai_config.json"))
    except (OSError, ValueError):  # The model has no such file, or the name is no repository's.
        return None


def _vocabulary(tokenizer: Any) -> Vocabulary:
    ids = tokenizer.get_vocab()
    tokens: list[Any] = [None] * (max(ids.values()) + 1)
    for text, token in ids.items():
        tokens[token] = text
    # Tokenizers that wrap another library may have special tokens but no table of added ones.
    table = getattr(tokenizer, "added_tokens_decoder", None)
    table = table if isinstance(table, Mapping) else {}
    special = {*tokenizer.all_special_ids, *(token for token, entry in table.items() if entry.special)}
    added = {str(tokens[token]): token for token in special} | {entry.content: token for token, entry in table.items()}
    tokenize = partial(encode_in_slices, lambda text: tokenizer.encode(text, add_special_tokens=False))
    return Vocabulary(to_pieces(tokens, added), added, special, tokenize)
