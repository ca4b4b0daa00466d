"""Rendered templates, compared in whole tags and words and never in characters."""

import re
from collections.abc import Iterable
from itertools import takewhile

_TAG = r"<+[^<>\s][^<>\n]{0,62}>+|\[+/?[^\W\d][\w :-]{1,40}\]+|◁/?\w+▷"
_MIRRORED_WORDS = {"begin": "end", "start": "end", "open": "close", "prefix": "suffix"}


class Splitter:
    """Cuts text into atoms: tags, words and single characters. Added tokens are tags, whatever they look like."""

    def __init__(self, added_tokens: Iterable[str]) -> None:
        odd = [token for token in added_tokens if token.strip() and not re.fullmatch(_TAG, token)]
        self._tag = re.compile("|".join([*map(re.escape, sorted(odd, key=len, reverse=True)), _TAG]))
        self._atom = re.compile(rf"{self._tag.pattern}|\w+|.", re.DOTALL)

    def atoms(self, text: str) -> list[str]:
        return self._atom.findall(text)

    def is_tag(self, atom: str) -> bool:
        return bool(self._tag.fullmatch(atom))

    def tags(self, text: str) -> list[str]:
        return self._tag.findall(text)

    def common_start(self, *texts: str) -> str:
        columns = zip(*map(self.atoms, texts), strict=False)
        return "".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))

    def beyond(self, text: str, *others: str) -> str:
        """What `text` has past the start that it shares with all the others."""
        atoms = self.atoms(text)
        at = len(self.atoms(self.common_start(text, *others)))
        return "".join(atoms[at - 1 if at and self._is_compound(atoms[at - 1 :]) else at :])

    def first_marker(self, text: str) -> str:
        """The tag that `text` begins with, or else its first line."""
        atoms = self.atoms(text.lstrip())
        if self._is_compound(atoms):
            return "".join(atoms[:3])
        return atoms[0] if atoms and self.is_tag(atoms[0]) else text.strip().partition("\n")[0].rstrip()

    def from_last_tag(self, text: str) -> str:
        tags = self.tags(text)
        return (text[text.rindex(tags[-1]) :] if tags else text).strip()

    def _is_compound(self, atoms: list[str]) -> bool:
        """Whether the atoms begin with a name between two tags, like `<|open|>think<|sep|>`."""
        return len(atoms) >= 3 and self.is_tag(atoms[0]) and atoms[1].isalpha() and self.is_tag(atoms[2])


def mirrors(opener: str) -> list[str]:
    """The ways in which a tag's closer is usually spelled, likeliest first."""
    found = []
    for word, opposite in _MIRRORED_WORDS.items():
        for case in (str.lower, str.upper):
            if case(word) in opener:
                found.append(opener.replace(case(word), case(opposite), 1))
    if opener.startswith("<|") and not opener.endswith("|>"):
        found.append(f"<{opener[2:-1]}|>")
    return [*found, re.sub(r"(?=\w)", "/", opener, count=1)]


def is_about_thought(name: str) -> bool:
    return bool(re.search(r"think|thought|reason", name, re.IGNORECASE))
