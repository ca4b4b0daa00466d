"""A model's tokens as bytes, and the way back from bytes to ids."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property

from thinkcap.core.errors import FormatError


class Vocabulary:
    """`added` holds the tokens that stand for their whole text; the `special` ones among them show nothing."""

    def __init__(
        self,
        pieces: Sequence[bytes],
        added: Mapping[str, int],
        special: Collection[int] = (),
        tokenize: Callable[[str], Sequence[int]] | None = None,
    ) -> None:
        self.pieces = pieces
        # Some vocabularies add runs of whitespace, which are text like any other.
        self.added = {text.encode(): token for text, token in added.items() if text.strip()}
        self.special = frozenset(special)
        self._tokenize = tokenize
        longest_first = sorted(self.added, key=len, reverse=True)
        self._added_pattern = re.compile(b"(%s)" % (b"|".join(map(re.escape, longest_first)) or b"(?!)"))

    def __getstate__(self) -> dict[str, object]:
        """A copy in another process has no tokenizer, and spells new text with the longest tokens that fit."""
        return {name: value for name, value in vars(self).items() if name != "_id_of"} | {"_tokenize": None}

    def piece(self, token: int) -> bytes:
        """An output layer may be wider than the tokenizer, and the ids beyond have no text."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def token(self, piece: bytes) -> int | None:
        """The one that spells exactly this, if any."""
        return self._id_of.get(piece)

    def split(self, text: bytes) -> list[bytes]:
        """Cut text into added tokens and the plain runs between them."""
        return [part for part in self._added_pattern.split(text) if part]

    def encode(self, text: bytes) -> list[int]:
        """Ids that spell exactly `text`, using an added token wherever one exists."""
        tokens = []
        for part in self.split(text):
            tokens += [self.added[part]] if part in self.added else self._encode_plain(part)
        return tokens

    def fewest_tokens(self, text: str) -> int:
        """The length of `text` in tokens, or a lower bound if there is no tokenizer at hand."""
        return len(self._tokenize(text)) if self._tokenize else len(text) // self._longest

    def _encode_plain(self, text: bytes) -> list[int]:
        if self._tokenize:
            tokens = list(self._tokenize(text.decode(errors="replace")))
            # A tokenizer may add a leading space, and cannot begin inside a character.
            if b"".join(self.pieces[token] for token in tokens) == text:
                return tokens
        return self._longest_pieces(text)

    def _longest_pieces(self, text: bytes) -> list[int]:
        tokens, at = [], 0
        while at < len(text):
            size, token = next(self.prefixes(text[at : at + self._longest]), (0, 0))
            if not size:
                raise FormatError(f"the vocabulary cannot spell {text[at:]!r:.60}; check that it is this model's")
            tokens.append(token)
            at += size
        return tokens

    def prefixes(self, text: bytes) -> Iterator[tuple[int, int]]:
        """The size and id of each token that `text` begins with, longest first."""
        id_of = self._id_of
        return ((size, id_of[text[:size]]) for size in range(len(text), 0, -1) if text[:size] in id_of)

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self.pieces))

    @cached_property
    def _id_of(self) -> dict[bytes, int]:
        # The last id wins, since byte-fallback twins come before the ordinary tokens.
        return {piece: token for token, piece in enumerate(self.pieces)}
