"""Drops the markers that a model leaves in its answer, and keeps those that it quotes.

A marker can be stray only if it begins an unindented line or is joined to the text before it, outside any code. It
then is if it ends a line, and an end marker also if it begins the answer, runs into a line's first word, or follows a
forced close unquoted. Once a tool call has begun any text may be meant, so only the response's very end is cleaned.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from thinkcap.core.alphabet import QUOTING, WHITESPACE, Alphabet, any_of, has_added_token, is_blank
from thinkcap.core.markers import Markers
from thinkcap.core.patterns import Patterns

_FENCE, _LONGEST_FENCE = re.compile("`{3,}|~{3,}"), 8
_END_OF_CODE = re.compile("[`\n]")
_OPENING_SIGNS = "".join(sign for sign in QUOTING if sign not in " \t`") + "*_["
_CLOSING_QUOTES = tuple(sign.encode().decode("latin-1") for sign in "`'\")]*”’»」")


class StrayPatterns:
    """Built once for each model."""

    def __init__(self, markers: Markers, patterns: Patterns, alphabet: Alphabet) -> None:
        # A model can spell a marker in plain text although it has a token for it.
        plain_start, plain_end = (marker.encode().decode("latin-1") for marker in (markers.start, markers.end))
        stumps = [stump for stump in _prefixes(patterns.stump) if 2 * len(stump) > len(plain_end)]
        self.start_markers = (patterns.start, plain_start)
        self.end_markers = (patterns.end, plain_end, *stumps)
        # What wraps the answer, up to the EOS that ends it.
        turn_ends = [*patterns.turn_end.split("\n"), *filter(has_added_token, _prefixes(patterns.turn_end))]
        whole = [patterns.start, patterns.end, plain_start, plain_end, *filter(None, turn_ends)]
        self.answer_end = alphabet.spell(markers.answer_end)
        # An opener is left to the reader of calls.
        special = {alphabet.spell_token(token) for token in alphabet.vocabulary.special}
        special = {text for text in special if has_added_token(text)} - set("".join(patterns.tool_openers))

        in_call = any_of(whole).pattern + "".join(f"|{re.escape(stump)}(?![a-z])" for stump in reversed(stumps))
        in_text = in_call + (f"|[{''.join(special)}]" if special else "")
        self.split_call, self.split_text = (re.compile(f"({each})").split for each in (in_call, in_text))
        self.first_symbols = frozenset({"\n", "`", *special, *(text[0] for text in whole)})
        self.unfinished = re.compile(rf"(?:{any_of(p for text in whole for p in _prefixes(text)).pattern})\Z")


@dataclass(slots=True)
class _Line:
    """What has been shown of the current line."""

    fence_above: str = ""  # The fence that was open when it began.
    quotes_start_marker: bool = False  # That was the last marker, here or before an indent, so an end marker is quoted.
    start: str = ""  # As much as could be a fence, less the indent.
    last: str = ""  # Its last character. Signs that open a quotation or emphasis count as the space before them.
    in_backticks: bool = False

    @property
    def fence(self) -> str:
        """The fence that is open now. Only as many of the same sign close one."""
        if self.fence_above:
            return "" if self.start.startswith(self.fence_above) else self.fence_above
        return fence[0] if (fence := _FENCE.match(self.start)) else ""

    @property
    def quotes(self) -> bool:
        """Whether a marker that comes next is text, whatever follows it."""
        return self.last in (" ", "\t") or self.quotes_start_marker or bool(self.fence)

    def note_last(self, text: str) -> None:
        if text:
            self.last = text.rstrip(_OPENING_SIGNS)[-1:] or self.last or " "


class StrayFilter:
    """Follows one answer, in the alphabet's spelling."""

    def __init__(self, patterns: StrayPatterns, in_call: bool, has_shown: bool) -> None:
        self._patterns = patterns
        self._in_call = in_call
        self._partial = ""  # What may be the start of a marker.
        self._held: list[str] = []  # Markers and the whitespace after them, until the next text shows what they are.
        self._line = _Line()
        self.close_forced = False
        self.has_shown = has_shown

    @property
    def may_quote(self) -> bool:
        return self._line.quotes or self._line.in_backticks

    def begin_call(self) -> str:
        """Markers before a call are stray too."""
        if self._in_call:
            return ""
        shown, self._in_call = self.finish(), True
        return shown

    def feed(self, text: str) -> str:
        is_mid_line = len(self._line.start) == _LONGEST_FENCE and not (self._partial or self._held)
        if is_mid_line and self._patterns.first_symbols.isdisjoint(text):
            self._line.note_last(text)
            return text  # Most tokens end here.
        text = self._partial + text
        unfinished = self._patterns.unfinished.search(text)
        self._partial = unfinished[0] if unfinished else ""
        return self._read(text.removesuffix(self._partial))

    def finish(self) -> str:
        shown, self._partial = self._read(self._partial), ""
        return shown + self._reread_outside_code() + self._release(keep=False)

    def _read(self, text: str) -> str:
        first, *others = (self._patterns.split_call if self._in_call else self._patterns.split_text)(text)
        shown = self._read_plain(first)
        for marker, plain in zip(others[::2], others[1::2], strict=True):
            ends_answer = marker == self._patterns.answer_end and not self._line.fence  # It may follow a space.
            if self._held or self._in_call or ends_answer or not self._line.quotes:
                self._held.append(marker)
            else:
                shown += self._show_marker(marker)
            shown += self._read_plain(plain)
        return shown

    def _reread_outside_code(self) -> str:
        """The line has ended, so the backtick before the held markers had no pair."""
        self._line.in_backticks = False
        return self._read(self._release(keep=True))

    def _read_plain(self, text: str) -> str:
        if self._held and self._line.in_backticks and not self._in_call:
            self._held.append(text)
            if not (end := _END_OF_CODE.search(text)):
                return ""
            return self._show(self._release(keep=True)) if end[0] == "`" else self._reread_outside_code()
        if self._held:
            words = text.lstrip(WHITESPACE if self._in_call else " \t\r")
            if not words:
                self._held += filter(None, [text])
                return ""
            if self._in_call or not self._is_stray(text, words):
                return self._show_marker(self._release(keep=True)) + self._show(text)
            self._release(keep=False)
            text = words if self._line.start else words.removeprefix("\n")  # A line that held nothing else goes too.
        return self._show(text if self.has_shown else text.lstrip(WHITESPACE))

    def _is_stray(self, text: str, words: str) -> bool:
        """Judges the held markers by the text after them, and that text less its leading spaces."""
        if words.startswith("\n"):
            return True
        if self._held[-1 if text[0].isalnum() else 0] not in self._patterns.end_markers:
            return False
        if not self.has_shown or (self.close_forced and not text.startswith(_CLOSING_QUOTES)):
            return True
        return not self._line.start and text[0].isalnum()

    def _release(self, keep: bool) -> str:
        held, self._held = self._held, []
        return "".join(held) if keep else ""

    def _show_marker(self, text: str) -> str:
        shown = self._show(text)
        self._line.quotes_start_marker = text.rstrip(WHITESPACE).endswith(self._patterns.start_markers)
        return shown

    def _show(self, text: str) -> str:
        for number, part in enumerate(text.split("\n")):
            line = self._line = _Line(self._line.fence, self._line.quotes_start_marker) if number else self._line
            line.quotes_start_marker &= bool(line.last) or is_blank(part[:1])
            line.note_last(part)
            line.start = (line.start + part).lstrip(WHITESPACE)[:_LONGEST_FENCE]
            line.in_backticks = not _FENCE.match(line.start) and line.in_backticks ^ (part.count("`") % 2 == 1)
        self.has_shown = self.has_shown or not is_blank(text)
        return text


def _prefixes(text: str) -> Iterable[str]:
    return (text[:size] for size in range(1, len(text) + 1))
