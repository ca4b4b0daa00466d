"""A model's markers, spelled for matching."""

import re
from collections.abc import Iterable, Iterator

from thinkcap.core.alphabet import WHITESPACE, Alphabet, has_added_token
from thinkcap.core.markers import Markers

_SEGMENT = re.compile(r"[\0-\xff]+|.")  # A run of bytes, or one added token.


class Patterns:
    def __init__(self, markers: Markers, alphabet: Alphabet) -> None:
        spell = alphabet.spell
        self.ids_only = markers.ids_only
        self.start, self.end = spell(markers.start), spell(markers.end)
        self.tool_openers = tuple(map(spell, markers.tool_openers))
        self.exits = (self.end, *self.tool_openers)
        self.headers = tuple(map(spell, markers.headers))
        self.user_header = spell(markers.user_header)
        self.turn_end = spell(markers.turn_end)

        # The close is `lead end tail`. Both tuples below are indexed by whether tools are on offer.
        self.lead, _, tail = spell(markers.close).partition(self.end)
        self.tail = (tail, spell(markers.tool_close or markers.close).partition(self.end)[2])
        self.forbidden = (
            self._banned_prefixes(unforced=""),
            self._banned_prefixes(unforced=tail[len(self.tail[True]) :]),
        )

        # Channel formats begin a new message after the thought, then say that it is the answer.
        bare_tail = tail.strip(WHITESPACE)
        self.new_message = next((header for header in self.headers if bare_tail.startswith(header)), "")
        self.answer_header = bare_tail.removeprefix(self.new_message).strip(WHITESPACE)

    def all(self) -> Iterator[str]:
        yield from (self.start, *self.exits, self.new_message, self.answer_header)
        for tools in (False, True):
            yield self.lead + self.end + self.tail[tools]
            yield from self.forbidden[tools]

    def _banned_prefixes(self, unforced: str) -> tuple[str, ...]:
        """For each thing that may not follow a forced close, the shortest start that gives it away."""
        if self.ids_only:
            return ()
        needed = (self.turn_end, unforced, *self.tool_openers)
        patterns = filter(None, (self.start, self.end, self.user_header, *self.headers))
        return tuple(filter(None, (_banned_prefix(pattern, needed) for pattern in patterns)))


def _banned_prefix(pattern: str, needed: tuple[str, ...]) -> str | None:
    for segment in _SEGMENT.finditer(pattern):
        prefix = pattern[: segment.end()]
        if (prefix == pattern or has_added_token(prefix)) and not any(prefix in text for text in needed):
            return prefix
    return None


def find(text: str, patterns: Iterable[str]) -> tuple[int, str]:
    """The first whole match in `text` as (index, pattern), or (-1, "")."""
    return min(((text.find(p), p) for p in patterns if p in text), default=(-1, ""))


def unfinished(text: str, patterns: Iterable[str]) -> str:
    """The longest end of `text` with which some pattern begins."""
    starts = (p[:n] for p in patterns for n in range(1, min(len(p), len(text)) + 1))
    return max(filter(text.endswith, starts), key=len, default="")
