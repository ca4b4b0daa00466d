"""Models as a GGUF file's metadata describes them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from thinkcap.core import ModelError, Vocabulary
from thinkcap.formats.detect import ModelFiles
from thinkcap.formats.gguf_header import read_metadata
from thinkcap.formats.pieces import to_pieces

# A GGUF file declares only part of its EOS set. llama.cpp also stops at these, wherever a vocabulary has them.
_TURN_ENDS = {
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),
    *("<|end|>", "<|im_end|>", "<|ifm|im_end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "[e~["),
    *("<|eot|>", "<|eot_id|>", "<|eom_id|>", "<EOT>", "_<EOT>", "[EOT]"),
    *("<|return|>", "<|flush|>", "<|call|>", "<|calls|>", "<|tool_response>"),
}
# It stops at these too, each of which is the token that the file declares or else one with a usual spelling.
_SEPARATORS = {
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<|plamo:file_separator|>"),
}


def from_gguf(path: Path, tokenize: Callable[[str], Sequence[int]] | None = None) -> ModelFiles:
    """Without `tokenize`, plain text is spelled with the longest tokens that fit."""
    return from_metadata(str(path), read_metadata(path), tokenize)


def from_metadata(
    name: str, metadata: Mapping[str, Any], tokenize: Callable[[str], Sequence[int]] | None = None
) -> ModelFiles:
    from gguf import TokenType

    tokens, kinds = metadata.get("tokenizer.ggml.tokens"), metadata.get("tokenizer.ggml.token_type") or ()
    if not tokens:
        raise ModelError(f"{name} holds no tokenizer; for a split model, name its first file")
    declared = _declared_ids(metadata, len(tokens))
    eos_token_ids = _eos_token_ids(tokens, declared)
    special = eos_token_ids | {token for token, kind in enumerate(kinds) if kind == TokenType.CONTROL}
    user_defined = {token for token, kind in enumerate(kinds) if kind == TokenType.USER_DEFINED}
    added = {tokens[token]: token for token in sorted(special | user_defined)}
    return ModelFiles(
        name=name,
        vocabulary=Vocabulary(to_pieces(tokens, added), added, special, tokenize),
        chat_template=metadata.get("tokenizer.chat_template"),
        special_tokens={f"{role}_token": tokens[declared[role]] for role in ("bos", "eos") if role in declared},
        eos_token_ids=eos_token_ids,
        context_tokens=metadata.get(f"{metadata.get('general.architecture')}.context_length"),
    )


def _declared_ids(metadata: Mapping[str, Any], size: int) -> dict[str, int]:
    ids = {role: metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos", "eot", "eom", *_SEPARATORS)}
    return {role: token for role, token in ids.items() if isinstance(token, int) and 0 <= token < size}


def _eos_token_ids(tokens: Sequence[str], declared: Mapping[str, int]) -> frozenset[int]:
    id_of = {text: token for token, text in enumerate(tokens)}
    texts = _TURN_ENDS & id_of.keys()
    texts.update(tokens[token] for role, token in declared.items() if role != "bos")
    for role in _SEPARATORS.keys() - declared.keys():
        texts.update([text for text in _SEPARATORS[role] if text in id_of][:1])
    if texts & {"<|call|>", "<|calls|>"} and texts & {"<|return|>", "<|flush|>"}:
        texts.discard("<|end|>")  # In channel formats it ends one message of a turn.
    if texts & {"<|tool_response>", "<|plamo:eos|>"}:
        texts.discard("</s>")  # These vocabularies have it as an HTML tag.
    return frozenset(id_of[text] for text in texts)
