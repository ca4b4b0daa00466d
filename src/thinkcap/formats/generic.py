"""What stands in for a model's files where they are unknown, as on a hosted API."""

import re
from dataclasses import replace
from functools import cache

from thinkcap.core import Vocabulary
from thinkcap.formats import known
from thinkcap.formats.detect import Format, ModelFiles, detect
from thinkcap.formats.probing import Block

_LETTER = r"[^\W\d_\u2e80-\ud7af]"  # Of a script that has spaces between its words.
# Servers mostly stream a token at a time. One is a word, or a few other characters.
_ONE_TOKEN = re.compile(rf" ?(?:{_LETTER}{{1,20}}|[!-~]{{1,4}}|\S{{1,2}})\s*")
# Where they send more, this splits it about as often as a byte-pair tokenizer would.
_TOKEN = re.compile(
    rf" ?[A-Za-z]{{1,10}}| ?{_LETTER}{{1,4}}|\d|\s+(?!{_LETTER})| ?[!-/:-@\[-`{{-~]{{1,3}}\n*| ?[^\0-\x7f]{{1,2}}|.",
    re.DOTALL,
)


@cache
def generic_format(markers: Block | None) -> Format:
    """A vocabulary of single bytes. It can find the markers in a reply's text, but it counts no tokens."""
    block = markers or known.BLOCKS[0]
    pieces = [*(bytes([byte]) for byte in range(256)), block.start.encode(), block.end.encode()]
    added = {block.start: len(pieces) - 2, block.end: len(pieces) - 1}
    return replace(detect(ModelFiles("a model with no tokenizer", Vocabulary(pieces, added)), block), lazy=True)


def estimated_tokens(text: str) -> list[str]:
    return [text] if _ONE_TOKEN.fullmatch(text) else _TOKEN.findall(text)


def rough_count(text: str) -> int:
    """For a piece of an answer, which is limited by the server and needs no exact count."""
    return len(estimated_tokens(text)) if len(text) < 256 else len(text.encode()) // 4
