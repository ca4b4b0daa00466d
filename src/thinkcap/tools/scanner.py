"""Text that is still arriving, for parsers that are written as generators.

A parser yields when it needs more text, and is resumed when some has come. So it reads like plain recursive descent,
keeps its place between tokens, and gives the same result however the text is split.

No parser can spin, since it loops in only two ways: `while` a `take` succeeds, or over `rounds`.
"""

from collections.abc import Generator, Iterator
from typing import TypeVar

import regex

T = TypeVar("T")
Steps = Generator[None, None, T]
Pattern = regex.Pattern[str]
Match = regex.Match[str]

_SPACE = regex.compile(r"\s*")


class UnreadableError(Exception):
    """The text has no meaning as a call, or more than one."""


class Scanner:
    """Patterns for `peek` and `take` must have a bounded length, which keeps the work linear in the text's."""

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.ended = ended
        self.cut_short = False  # It ended at the token limit, and not by the model's choice.
        self._text, self._at = text, 0
        self._taken: list[str] = []

    def add(self, text: str) -> None:
        self._text, self._at = self.rest + text, 0

    @property
    def rest(self) -> str:
        """What has arrived and has not been taken."""
        return self._text[self._at :]

    def rounds(self) -> Iterator[None]:
        """For a loop that goes round only as long as each round has taken some text."""
        start = -1
        while start < (start := self.mark()):
            yield

    def at_end(self) -> Steps[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def was_cut_in(self, pattern: Pattern) -> bool:
        return self.cut_short and bool(pattern.fullmatch(self._text, self._at, partial=True))

    def peek(self, pattern: Pattern) -> Steps[Match | None]:
        """Waits while more text could begin or lengthen a match."""
        while True:
            match = pattern.match(self._text, self._at, partial=not self.ended)
            if match is None or self.ended or match.end() < len(self._text):
                return match
            yield

    def take(self, pattern: Pattern) -> Steps[Match | None]:
        """An empty match counts as none."""
        match = yield from self.peek(pattern)
        return match if match and self.skip(len(match[0])) else None

    def take_run(self, pattern: Pattern) -> Steps[str]:
        """As much as has arrived of a run that may be long. It waits only for one character."""
        yield from self.at_end()
        match = pattern.match(self._text, self._at)
        return self.skip(len(match[0])) if match else ""

    def skip_space(self) -> Steps[str]:
        runs = []
        while run := (yield from self.take_run(_SPACE)):
            runs.append(run)
        return "".join(runs)

    def skip(self, count: int) -> str:
        if text := self._text[self._at : self._at + count]:
            self._at += len(text)
            self._taken.append(text)
        return text

    def mark(self) -> int:
        """It grows only when text is taken."""
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> None:
        text = self.since(mark)
        del self._taken[mark:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:  # It began before the latest `add`.
            self._text, self._at = text + self.rest, 0
