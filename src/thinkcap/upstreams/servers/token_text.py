"""Sets the text that a server sends against our pieces for its ids. They differ if it now runs another model."""

import re

from thinkcap.chat.generation import Chunk
from thinkcap.core import Vocabulary

_NOT_WORDS = re.compile(rb"[^A-Za-z0-9]+")


class TokenText:
    """Follows one call. Servers hold back an open character, and may leave out the text of special tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._open_character = b""

    def agrees(self, chunk: Chunk) -> bool:
        text, ids = chunk.text.encode(), [token.id for token in chunk.tokens]
        spelled = self._open_character + b"".join(map(self._vocabulary.piece, ids))
        if spelled == text:
            self._open_character = b""
            return True
        if not self._vocabulary.special.isdisjoint(ids):
            spelled = self._open_character + _shown(self._vocabulary, ids)
        self._open_character = spelled[len(text) :]
        return spelled.startswith(text) and not self._open_character.decode(errors="ignore")


def roughly_agrees(vocabulary: Vocabulary, chunk: Chunk) -> bool:
    """For a whole call, whatever the server does with spaces, special tokens and broken characters."""
    ids, words = [token.id for token in chunk.tokens], _NOT_WORDS.sub(b"", chunk.text.encode())
    spellings = b"".join(map(vocabulary.piece, ids)), _shown(vocabulary, ids)
    return any(words in _NOT_WORDS.sub(b"", spelled) for spelled in spellings)


def _shown(vocabulary: Vocabulary, ids: list[int]) -> bytes:
    return b"".join(vocabulary.piece(token) for token in ids if token not in vocabulary.special)
