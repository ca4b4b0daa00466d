"""A model's markers, spelled for matching."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from thinkcap.core.alphabet import WHITESPACE, Alphabet, begins_with_word, has_added_token
from thinkcap.core.markers import Markers
from thinkcap.core.parse_state import Call, ParseState

_SEGMENT = re.compile(r"[\0-\xff]+|.")  # A run of bytes, or one added token.
_NAMED_HEADER = re.compile(r"([^\0-\xff])([a-z]+)([^\0-\xff])")  # A name between two added tokens.
_BLANKS_AFTER_OPENER = ("", " ", "\n", "\n\n")
_BRACKETS = "{[<"


class Channels(NamedTuple):
    """The words of a format whose messages each have a header, such as `<|channel|>final<|message|>`."""

    channel: str  # The token before a channel's name.
    message: str  # The token that ends a header.
    thought: tuple[str, ...]  # The name of the thought's channel, in each case that models write it in.
    answer: str  # The name of the answer's channel.
    recipient: str  # What comes before a tool's name, if known.
    role_addresses: tuple[str, ...]  # The recipients that are no tool: the model itself and the user.
    next_message: tuple[str, ...]  # In an answer, each of these ends one message and begins another.


class Patterns:
    def __init__(self, markers: Markers, alphabet: Alphabet) -> None:
        spell = alphabet.spell
        self.ids_only, self.end_begins_line = markers.ids_only, markers.end_begins_line
        self.start, self.end = spell(markers.start), spell(markers.end)
        self.headers = tuple(map(spell, markers.headers))
        self.user_header = spell(markers.user_header)
        self.turn_end = spell(markers.turn_end)

        # The close is `lead end tail`. The tail is shorter in some formats if a tool call is to be able to follow.
        self.lead, _, tail = spell(markers.close).partition(self.end)
        self.tail = {False: tail, True: spell(markers.tool_close or markers.close).partition(self.end)[2]}

        # Some formats begin a new message after the thought, then say that it is the answer.
        bare_tail = tail.strip(WHITESPACE)
        self.new_message = next((header for header in self.headers if bare_tail.startswith(header)), "")
        self.answer_header = bare_tail.removeprefix(self.new_message).strip(WHITESPACE)

        self.tool_openers = tuple(map(spell, markers.tool_openers))
        self.tool_closers = tuple(map(spell, markers.tool_closers))
        self.channels = None if self.tool_openers else self._find_channels(spell(markers.recipient))

        leads = _call_leads(spell(markers.call_lead or ""))
        self.call_starts = tuple(opener + lead for opener in self.tool_openers for lead in leads)
        self.name_follows_opener = markers.call_lead == ""

        # A model whose end marker is banned spells it out in plain text. Its stump is that, less the last character.
        is_one_tag = _SEGMENT.fullmatch(self.end) and len(markers.end) > 3
        self.stump = markers.end[:-1].encode().decode("latin-1") if is_one_tag else ""
        self._banned = {short: self._banned_prefixes(tail[len(self.tail[short]) :]) for short in (False, True)}

    def all(self) -> Iterator[str]:
        """Everything that the rule looks for. Tokens that none of these can tell apart share a class."""
        yield from (self.start, self.end, self.new_message, self.answer_header)
        yield from (*self.tool_openers, *self.tool_closers, *self.call_starts)
        if channels := self.channels:
            yield from (channels.channel + name for name in (*channels.thought, channels.answer))
            yield from (*channels.role_addresses, channels.recipient, *channels.next_message)
        for tool_close, tail in self.tail.items():
            yield self.lead + self.end + tail
            yield from self._banned[tool_close]

    @property
    def looks_for_words(self) -> bool:
        return bool(self.channels) or self.name_follows_opener

    def find_call(self, text: str) -> int:
        """Where a tool call begins in `text`, or -1."""
        at, opener = find(text, self.tool_openers)
        if opener and self.name_follows_opener and begins_with_word(text[at + len(opener) :]):
            return at
        return find(text, self.call_starts)[0] if opener else -1

    def header_starts(self, may_be_call: bool) -> tuple[str, ...]:
        if not self.channels:
            return ()
        recipient = self.channels.recipient if may_be_call else ""
        return (self.channels.channel, recipient) if recipient else (self.channels.channel,)

    def banned(self, state: ParseState) -> tuple[str, ...]:
        """The texts that may not come now. A forced close stays closed, but a call's arguments may hold any text."""
        return self._banned[state.tool_close] if state.close_forced and state.call is Call.NONE else ()

    def names_thought(self, banned: str) -> bool:
        """Whether a banned text is one of the thought's own markers, and not a turn's header."""
        return any(marker.startswith(banned) for marker in (self.start, self.end, self.stump))

    def _find_channels(self, recipient: str) -> Channels | None:
        thought, answer = _NAMED_HEADER.fullmatch(self.start), _NAMED_HEADER.fullmatch(self.answer_header)
        if not (self.new_message and thought and answer and thought.group(1, 3) == answer.group(1, 3)):
            return None
        names = thought[2], thought[2].title(), thought[2].upper()
        roles = re.findall("[a-z]+", self.new_message + self.user_header) if recipient else ()
        addresses = tuple(recipient + role for role in roles)
        next_message = (self.end + self.new_message, self.end + thought[1])
        return Channels(thought[1], thought[3], names, answer[2], recipient, addresses, next_message)

    def _banned_prefixes(self, unforced_tail: str) -> tuple[str, ...]:
        """For each thing that may not follow a forced close, its shortest start that is nothing else's."""
        if self.ids_only:
            return ()
        needed = (self.turn_end, unforced_tail, *self.tool_openers)
        patterns = filter(None, (self.start, self.end, self.stump, self.user_header, *self.headers))
        return tuple(filter(None, (_banned_prefix(pattern, needed) for pattern in patterns)))


def _call_leads(lead: str) -> list[str]:
    """What may follow a call's opener, given what the template writes there. One that is only named has prose."""
    if begins_with_word(lead):
        return _SEGMENT.findall(lead)[:1]
    return [blank + bracket for blank in _BLANKS_AFTER_OPENER for bracket in lead.lstrip()[:1] or _BRACKETS]


def _banned_prefix(pattern: str, needed: tuple[str, ...]) -> str | None:
    for segment in _SEGMENT.finditer(pattern):
        prefix = pattern[: segment.end()]
        if (prefix == pattern or has_added_token(prefix)) and not any(prefix in text for text in needed):
            return prefix
    return None


def find(text: str, patterns: Iterable[str]) -> tuple[int, str]:
    """The first whole match in `text` as (index, pattern), or (-1, "")."""
    return min([(text.find(pattern), pattern) for pattern in patterns if pattern in text], default=(-1, ""))


def unfinished(text: str, patterns: Iterable[str]) -> str:
    """The longest end of `text` with which some pattern begins."""
    longest = ""
    for pattern in patterns:
        at = text.find(pattern[:1], max(len(text) - len(pattern), 0))
        while 0 <= at < len(text) - len(longest):
            if pattern.startswith(text[at:]):
                longest = text[at:]
            at = text.find(pattern[:1], at + 1)
    return longest
