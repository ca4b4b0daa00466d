"""Models as a GGUF file's metadata describes them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from thinkcap.core.errors import ModelError
from thinkcap.core.vocabulary import Vocabulary
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.pieces import to_pieces


def from_gguf(path: Path, tokenize: Callable[[str], Sequence[int]] | None = None) -> ModelFiles:
    """Without `tokenize`, plain text is spelled with the longest tokens that fit."""
    from gguf import GGUFReader, TokenType

    try:
        fields = GGUFReader(path).fields
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise ModelError(f"{path} is not a whole GGUF file: {error}") from error

    def value(key: str) -> Any:
        return fields[key].contents() if key in fields else None

    tokens, kinds = value("tokenizer.ggml.tokens"), value("tokenizer.ggml.token_type") or ()
    if not tokens:
        raise ModelError(f"{path} holds no tokenizer; for a split model, name its first file")
    ids = {name: value(f"tokenizer.ggml.{name}_token_id") for name in ("bos", "eos", "eot", "eom")}
    ids = {name: token for name, token in ids.items() if token is not None and 0 <= token < len(tokens)}
    special = [token for token, kind in enumerate(kinds) if kind == TokenType.CONTROL]
    user_defined = [token for token, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED]
    added = {tokens[token]: token for token in (*special, *user_defined)}
    return ModelFiles(
        name=str(path),
        vocabulary=Vocabulary(to_pieces(tokens, added), added, special, tokenize),
        chat_template=value("tokenizer.chat_template"),
        special_tokens={f"{name}_token": tokens[token] for name, token in ids.items()},
        eos_token_ids=frozenset(token for name, token in ids.items() if name != "bos"),
        context_tokens=value(f"{value('general.architecture')}.context_length"),
    )
