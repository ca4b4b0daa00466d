"""Follows the text of an answer, to say whether a tag in it stands in code, in a sentence or on its own."""

import re

_PIECES = re.compile(r"`+|~+|\n|[^`~\n]+")
_FENCE_LENGTH = 3


class Prose:
    def __init__(self) -> None:
        self.is_empty = True
        self.starts_line = True  # Nothing but whitespace is on this line.
        self.follows_call = False
        self._space: list[str] = []  # Held back, since whitespace before a call is the format's.
        self._last = ""
        self._run_mark, self._run_length, self._run_starts_line = "", 0, False  # Backticks or tildes, still arriving.
        self._code_mark, self._code_length = "", 0  # Those that opened the code that the text is in.
        self._code_spans_lines = self._in_block = False
        self._code_may_be_named = False  # A fence in mid-line is only being named if words follow it there.

    @property
    def in_sentence(self) -> bool:
        """Templates put a call on a new line or right after the last word, never after a space or a quote."""
        return not self.starts_line and self._last in " \"'(“*"

    def quotes_tag(self) -> bool:
        """Whether a tag that comes now is inside code. If so, that code may go on over a line's end."""
        self._end_run(ends_line=True)
        self._code_spans_lines, self._code_may_be_named = True, False
        return bool(self._code_length)

    def add(self, text: str) -> str:
        """Returns what can be shown."""
        if self.follows_call:
            text = text.lstrip()
        for piece in _PIECES.findall(text):
            self._follow(piece)
        if not (shown := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space = "".join(self._space), [text[len(shown) :]]
        self.is_empty = self.follows_call = False
        return space + shown

    def interrupt(self) -> None:
        """Text after a call is a new paragraph."""
        self._space = [] if self.is_empty else ["\n\n"]
        self.starts_line = self.follows_call = True

    def finish(self) -> str:
        return "" if self.follows_call else "".join(self._space)

    def _follow(self, piece: str) -> None:
        if piece[0] != self._run_mark:
            self._end_run(ends_line=piece == "\n")
        if piece[0] in "`~":
            self._run_starts_line = self._run_starts_line if self._run_length else self.starts_line
            self._run_mark, self._run_length = piece[0], self._run_length + len(piece)
        elif piece == "\n":
            if not self._code_spans_lines:
                self._code_length = 0
            self._code_may_be_named = False
            self._in_block = self._code_length >= _FENCE_LENGTH
        elif " " in piece and self._code_may_be_named:
            self._code_spans_lines = False
        self.starts_line = piece == "\n" or (self.starts_line and piece.isspace())
        self._last = piece[-1]

    def _end_run(self, ends_line: bool) -> None:
        mark, length, starts_line = self._run_mark, self._run_length, self._run_starts_line
        self._run_mark, self._run_length = "", 0
        is_fence = length >= _FENCE_LENGTH
        if not self._code_length:
            if mark == "`" or (is_fence and starts_line):
                self._code_mark, self._code_length, self._code_spans_lines = mark, length, is_fence
                self._code_may_be_named = not starts_line
        elif (
            mark == self._code_mark and length >= self._code_length and (starts_line or ends_line or not self._in_block)
        ):
            self._code_length, self._in_block = 0, False
