"""Tokens as the rule sees them.

A token is spelled as a `str` with one character for each byte, or one private character for an added token.
A marker spelled the same way then matches by id where it has a token of its own and on bytes where it has none,
with ordinary string methods. Tokens that no pattern can tell apart share a class.
"""

import re
from collections.abc import Collection, Iterable
from enum import IntEnum, auto
from typing import NamedTuple

import regex

from thinkcap.core.loops import is_word, text_kind
from thinkcap.core.vocabulary import Vocabulary

WHITESPACE = " \t\r\n"
# A marker that follows one of these is talked about, even with the asterisks of emphasis in between.
QUOTING = tuple(sign.encode().decode("latin-1") for sign in " \t`'\"(“‘«「")
_FIRST_ADDED = 0x10000
# In a class's text, these stand for whatever matches no pattern.
_OTHER_TEXT, _OTHER_WORD, _OTHER_BLANK = "\0", "\1", "\r"
_WORD = re.compile(f"([{WHITESPACE}]*)[A-Za-z_{_OTHER_WORD}]")

_LINE_END = re.compile(r"\n[ \t]*\Z")
AFTER_TERMINAL = r"""[\p{Pe}\p{Pf}"'*]*"""  # What closes brackets, quotations and emphasis.
_SENTENCE_END = regex.compile(rf"(?:(?P<ascii>[.!?])|\p{{Sentence_Terminal}}){AFTER_TERMINAL}(?P<space> *)\Z")
# To Unicode (UAX #29), a word ends after each letter of Han or Hiragana. In Thai and its kin (SA) a mark may follow.
_GAP = regex.compile(r"[\s\p{Ps}\p{Pd}\p{Sm}\p{Sc}*^\u3001\uff0c\uff1a]|(?=\p{L})(?!\p{LB=SA})\p{Word_Break=Other}")
_INITIAL = re.compile(r"\.[A-Za-z]\Z")
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


class Ending(IntEnum):
    OTHER = auto()
    BEFORE_DOT = auto()  # A dot after it ends no sentence: it is a digit, or the `.g` of `e.g.`.
    POINT = auto()  # Ends a sentence, unless it follows one of those.
    BREAK = auto()  # Ends a line or a sentence.
    GAP = auto()  # No word goes on after it, and a number may begin: a space, an opening bracket or an operator.


class TokenClass(NamedTuple):
    text: str
    visible: bool = False
    ending: Ending = Ending.OTHER
    continues: int = 0  # UTF-8 continuation bytes at its start.
    owes: int | None = 0  # Bytes that its last character lacks; None if it only continues a character.
    eos: bool = False
    text_kind: int = 0
    replaces_eos: bool = False  # The end marker, chosen on a score taken over from an EOS.

    def still_owed(self, owed: int) -> int:
        return max(owed - self.continues, 0) if self.owes is None else self.owes


class Alphabet:
    def __init__(self, vocabulary: Vocabulary, eos_token_ids: Collection[int]) -> None:
        self.vocabulary = vocabulary
        self.eos_token_ids = frozenset(eos_token_ids)
        self.size = max(len(vocabulary.pieces), max(self.eos_token_ids, default=-1) + 1)
        self._symbols = {token: chr(_FIRST_ADDED + n) for n, token in enumerate(vocabulary.added.values())}
        self._texts = {ord(self._symbols[token]): text.decode("latin-1") for text, token in vocabulary.added.items()}

    def spell(self, text: str) -> str:
        added = self.vocabulary.added
        parts = self.vocabulary.split(text.encode())
        return "".join(self._symbols[added[part]] if part in added else part.decode("latin-1") for part in parts)

    def spell_token(self, token: int) -> str:
        return self._symbols.get(token) or self._piece(token).decode("latin-1")

    def to_bytes(self, spelling: str) -> bytes:
        return spelling.translate(self._texts).encode("latin-1")

    def encode(self, spelling: str) -> list[int]:
        return self.vocabulary.encode(self.to_bytes(spelling))

    def token(self, token: int) -> TokenClass:
        return self._describe(token, self.spell_token(token))

    def classify(self, patterns: Iterable[str], keep_words: bool) -> tuple[list[TokenClass], list[int]]:
        """Return one token of each class, and each id's class. The last entry serves every unknown id."""
        abridge = _Abridger(patterns, keep_words)
        classes: dict[TokenClass, int] = {}
        class_of: list[int] = []
        class_of_shape: dict[tuple[str, bool, bool], int] = {}
        pieces, marked = self.vocabulary.pieces, {*self._symbols, *self.vocabulary.special, *self.eos_token_ids}

        def number(token: int) -> int:
            return classes.setdefault(self._describe(token, abridge(self.spell_token(token))), len(classes))

        # Most tokens are words that no pattern touches, and those of one shape share a class.
        for token, piece in enumerate(pieces):
            if token in marked or not (shape := _word_shape(piece)) or abridge.touches(piece.decode("latin-1")):
                class_of.append(number(token))
                continue
            if shape not in class_of_shape:
                class_of_shape[shape] = number(token)
            class_of.append(class_of_shape[shape])
        class_of += map(number, range(len(pieces), self.size + 1))
        return list(classes), class_of

    def _piece(self, token: int) -> bytes:
        pieces = self.vocabulary.pieces
        return pieces[token] if 0 <= token < len(pieces) else b""

    def _describe(self, token: int, spelling: str) -> TokenClass:
        piece = self._piece(token)
        text = piece.decode(errors="replace")
        visible = bool(text.strip()) and token not in self.vocabulary.special
        continues, owes = (0, 0) if piece.isascii() else _utf8_edges(piece)
        eos = token in self.eos_token_ids
        return TokenClass(spelling or _OTHER_TEXT, visible, _ending(text), continues, owes, eos, text_kind(text))


def is_blank(spelling: str) -> bool:
    return not spelling.strip(WHITESPACE)


def begins_with_word(spelling: str) -> bool:
    return bool((word := _WORD.match(spelling)) and not word[1])


def has_added_token(spelling: str) -> bool:
    return ord(max(spelling, default="\0")) >= _FIRST_ADDED


def _word_shape(piece: bytes) -> tuple[str, bool, bool] | None:
    """For a word with at most one sign before it: that sign, whether it begins in ASCII, and whether a gap follows."""
    text = piece.decode("utf-8", "replace").lower()
    sign, word = ("", text) if text.isalpha() else (text[:1], text[1:])
    if not (word.isalpha() and sign.isascii() and is_word(word)):
        return None
    return sign, piece[len(sign)] < 0x80, piece[-1] >= 0x80 and bool(_GAP.match(word[-1]))


def _ending(text: str) -> Ending:
    is_gap = _GAP.match(text[-1:])
    if text[-1:].isalnum() and not is_gap:
        return Ending.BEFORE_DOT if text[-1].isdigit() or _INITIAL.search(text) else Ending.OTHER
    if _LINE_END.search(text):
        return Ending.BREAK
    if match := _SENTENCE_END.search(text):
        return Ending.POINT if match["ascii"] and not match["space"] and match.start() == 0 else Ending.BREAK
    return Ending.GAP if is_gap else Ending.OTHER


def _utf8_edges(piece: bytes) -> tuple[int, int | None]:
    continues = min(len(piece) - len(piece.lstrip(_CONTINUATION_BYTES)), 4)
    head = piece.rstrip(_CONTINUATION_BYTES)
    if not head:
        return continues, None
    needed = sum(head[-1] >= lead for lead in (0xC0, 0xE0, 0xF0))
    return continues, max(needed - (len(piece) - len(head)), 0)


class _Abridger:
    """Keeps only the parts of a spelling that could take part in a match or quote one, and if asked, a word's start."""

    def __init__(self, patterns: Iterable[str], keep_words: bool) -> None:
        self._keep_words = keep_words
        self._patterns = set(patterns) - {""}
        spans = [(p, i, j) for p in self._patterns for j in range(len(p) + 1) for i in range(j)]
        self._inner = {p[i:j] for p, i, j in spans}
        self._head = any_of(p[i:] for p, i, _ in spans)
        self._reversed_tail = any_of(p[:j][::-1] for p, _, j in spans)
        self._whole = any_of(self._patterns)

    def touches(self, spelling: str) -> object:
        """True if any of it could take part in a match."""
        whole = spelling in self._inner or self._whole.search(spelling)
        return whole or self._head.match(spelling) or self._reversed_tail.match(spelling[::-1])

    def __call__(self, spelling: str) -> str:
        if spelling in self._inner or self._whole.search(spelling):
            return spelling
        head, tail = self._head.match(spelling), self._reversed_tail.match(spelling[::-1])
        left, right = head.end() if head else 0, len(spelling) - (tail.end() if tail else 0)
        if not (other := spelling[left:right]):
            return spelling
        if not (bare := other.rstrip("*")):
            return spelling[:left] + "*" + spelling[right:]
        return spelling[:left] + self._stand_in(other) + (" " if bare.endswith(QUOTING) else "") + spelling[right:]

    def _stand_in(self, text: str) -> str:
        if self._keep_words and (word := _WORD.match(text)):
            return _OTHER_BLANK + _OTHER_WORD if word[1] else _OTHER_WORD
        return _OTHER_BLANK if is_blank(text) else _OTHER_TEXT


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(set(texts), key=len, reverse=True))))
