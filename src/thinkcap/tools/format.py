"""A model's call format: the texts that its template writes, and patterns that match them loosely."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import regex

from thinkcap.formats.text import Splitter
from thinkcap.tools.scanner import Pattern

TEXT = Splitter([])
ID_STEM = "call0000"  # With one digit more, it has the nine characters that Mistral's templates insist on.
ARGUMENTS_KEYS = ("arguments", "parameters", "args", "params", "input")  # Models mix up each other's.

_GAP = r"\s{0,16}"
_NAME = r"""(?P<name>[^\s<>"'`(){}\[\],=\\]{1,128}+)"""
_NEVER = r"[^\s\S]"


class FunctionCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


class Envelope(NamedTuple):
    """The keys of a JSON object that holds a call's name as well as its arguments."""

    name_key: str = "name"
    arguments_key: str = "arguments"
    other_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class ArgumentTags:
    """An argument is `before_key KEY before_value VALUE after_value`, each text with the template's whitespace."""

    before_key: str
    before_value: str
    after_value: str
    string_attribute: str = ""  # The part of `before_value` that changes with the value's type, as for a string.

    @cached_property
    def key(self) -> Pattern:
        """All up to the value."""
        before, after = self.before_value, ""
        if self.string_attribute:
            before, _, after = before.partition(self.string_attribute)
        typed = r'(?P<attribute>\s\w{1,32}="\w{1,32}")?'
        return regex.compile(
            rf'{loose(self.before_key)}"?(?P<key>[^<>"\n]{{1,128}}+)"?{loose(before)}{typed}{loose(after)}'
        )

    @cached_property
    def key_stem(self) -> Pattern:
        """The start of a key's tag, which it keeps even when the rest is misspelled."""
        return regex.compile(loose(regex.sub(r"(\s\w+)?=\W*$", "", self.before_key)))

    @cached_property
    def next_key(self) -> Pattern:
        """A key's tag with the whitespace around it, if it has the template's."""
        before, after = _leading_space(self.before_key), _trailing_space(self.before_value)
        return regex.compile(f"(?P<before>{regex.escape(before)})?{self.key.pattern}(?P<after>{regex.escape(after)})?")

    @cached_property
    def padding(self) -> Pattern:
        """Only the whitespace that the template itself writes beside a value is not the value's."""
        return regex.compile(regex.escape(_trailing_space(self.before_value)))

    @cached_property
    def close(self) -> Pattern:
        return regex.compile(f"(?P<padding>{regex.escape(_leading_space(self.after_value))})?{loose(self.after_value)}")


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are `openers head NAME after_name ARGUMENTS closers`, with the tags repeated or shared."""

    lead: str  # All that precedes the first call's name, from the end of the close.
    head: str  # The end of `lead` that goes with the name, such as `<function=` or `{"name": "`.
    after_name: str
    closing: str | None  # From a call's arguments to where another may begin. None if a turn holds only one.
    openers: tuple[str, ...]
    closers: tuple[str, ...]
    envelope: Envelope | None = None
    tags: ArgumentTags | None = None  # Without them, the arguments are an object.
    quote: str = ""  # A tag that stands for the quotation mark in that object.
    next_message: str = ""  # If a call is a message addressed to the tool: what ends one message and begins the next.

    @property
    def writes_json(self) -> bool:
        return not self.tags and not self.quote

    def opening(self, name: str | None) -> str:
        """The text that commits the model to a call. A last space is left to the token that it belongs to."""
        return (self.lead if name is None else f"{self.lead}{name}{self.after_name}").rstrip(" ")

    def reopening(self, name: str) -> str:
        """The same, after openers that the model has written itself."""
        return f"{self.head}{name}{self.after_name}".rstrip(" ")

    @cached_property
    def opener(self) -> Pattern:
        return regex.compile(_any_of(self.openers))

    @cached_property
    def closer(self) -> Pattern:
        return regex.compile(_any_of(self.closers))

    @cached_property
    def stray_closer(self) -> Pattern:
        """The closing tag of any format, except an argument's own. Models mix up each other's."""
        own = loose(self.tags.after_value) if self.tags else _NEVER
        return regex.compile(rf"(?!{own})(?:</[^<>\s]{{1,64}}+>|\[/\w{{1,32}}+\]|<(?:\|\w{{0,32}}end|\w{{1,32}}+)\|>)")

    @cached_property
    def next_closer(self) -> Pattern:
        return regex.compile(f"{_GAP}(?:{self.closer.pattern})")

    @cached_property
    def head_tag(self) -> Pattern:
        return regex.compile(_any_of(self._head_tags))

    @cached_property
    def header(self) -> Pattern:
        """A call as far as its arguments, with or without its first tag. An envelope has no header."""
        if self.envelope:
            return regex.compile(_NEVER)
        if self.next_message:
            # The parts of a message's header come in any order, and the address may come twice.
            before = rf"(?:{self._header_part}|=){{0,80}}"
            after = rf"(?:{self._before_address}\g<name>(?![\w.-])|{self._header_part}){{0,80}}+"
            return regex.compile(
                rf"(?:{self.head_tag.pattern}{before})?{self._address}{after}(?:{self._header_end}|(?=\{{))"
            )
        return regex.compile(f"(?:{self.head_tag.pattern}{_GAP})?{self._header_after_tag}")

    @cached_property
    def start(self) -> Pattern:
        """What may begin a call anywhere in a line."""
        first = _any_of([*self.openers, *self._head_tags])
        return regex.compile(first if self._head_tags or self.envelope else f"{first}|{self.header.pattern}")

    @cached_property
    def bare_start(self) -> Pattern:
        """What may begin a call that lacks its opener, at the start of a line."""
        if self.envelope:
            keys = _any_of([self.envelope.arguments_key, *ARGUMENTS_KEYS])
            return regex.compile(rf'\{{{_GAP}{loose(self.head[1:])}{_NAME}"{_GAP},{_GAP}"(?:{keys})"')
        if self.next_message:
            return regex.compile(rf"{self._address}[\w ]{{0,32}}+(?:\{{|(?P<tag>{self._header_tag}))")
        return regex.compile(self.header.pattern + _GAP + (self._tagged_body if self.tags else r"\{"))

    @cached_property
    def next_call(self) -> Pattern:
        """Enough of a call with tagged arguments to tell it from a mention of one."""
        header = f"(?:{self.head_tag.pattern}){_GAP}" * bool(self._head_tags) + self._header_after_tag
        return regex.compile(f"(?:(?:{self.opener.pattern}){_GAP}){{0,4}}{header}{_GAP}{self._tagged_body}")

    @cached_property
    def last_closers(self) -> Pattern:
        """Closers that only another call follows, or nothing."""
        closers = f"(?:(?:{self.closer.pattern}){_GAP}){{1,8}}"
        space = regex.escape(_leading_space(self.closing or ""))
        return regex.compile(rf"(?:{space})?{closers}(?:\Z|{self.next_call.pattern})")

    @cached_property
    def text_header(self) -> Pattern:
        """The header of a message that is addressed to no tool."""
        if not self.next_message:
            return regex.compile(_NEVER)
        to_self = regex.escape(f"={TEXT.atoms(self.next_message.strip())[-1]}")
        return regex.compile(f"(?:{self.start.pattern})(?:{self._header_part}|{to_self}){{0,80}}+{self._header_end}")

    @cached_property
    def markup(self) -> Pattern:
        """What is not shown as text when the token limit falls inside it."""
        header = self.header.pattern if self.next_message else _NEVER
        return regex.compile(f"{self.start.pattern}|{self.closer.pattern}|{header}")

    @cached_property
    def plain_text(self) -> Pattern:
        """A run inside which no tag, whitespace before a tag, or line begins."""
        return regex.compile(rf"\s|.(?:[^\S\n]{{0,16}}+[^\s{self._tag_initials}])*+")

    @cached_property
    def tag_ahead(self) -> Pattern:
        """A quick test, before each tag is tried."""
        return regex.compile(f"{_GAP}+[{self._tag_initials}]")

    @property
    def _tag_initials(self) -> str:
        tags = [self.tags.before_key, self.tags.after_value, self.head] if self.tags else []
        initials = {text.strip()[:1] for text in (*self.openers, *self.closers, *self._head_tags, *tags)}
        return regex.escape("".join(sorted(initials)))

    @cached_property
    def _head_tags(self) -> list[str]:
        """The tag that a call's own header begins with, if it is a whole one."""
        if self.next_message:
            return TEXT.tags(self.after_name)[:1]
        return [atom for atom in TEXT.atoms(self.head)[:1] if TEXT.is_tag(atom)]

    @property
    def _header_after_tag(self) -> str:
        head = self.head.removeprefix("".join(self._head_tags))
        return rf'{loose(head)}{_GAP}"?{_NAME}"?{_GAP}{loose(self.after_name)}'

    @property
    def _tagged_body(self) -> str:
        assert self.tags
        return f"(?:(?P<argument>{self.tags.key_stem.pattern})|{self.closer.pattern})"

    @property
    def _address(self) -> str:
        return self._before_address + _NAME

    @property
    def _before_address(self) -> str:
        word, equals, namespace = self.head.strip().partition("=")
        return f"{regex.escape(word + equals)}(?:{regex.escape(namespace)})?"

    @property
    def _header_end(self) -> str:
        return regex.escape(TEXT.tags(self.after_name)[-1])

    @property
    def _header_tag(self) -> str:
        """Any tag with the brackets of the header's own. Prose has other ones, such as `<ops@example.com>`."""
        return r"\w{1,32}".join(regex.split(r"\w+", self._header_end))

    @property
    def _header_part(self) -> str:
        return rf"(?:[\w ]|(?!{self._header_end}){self._header_tag})"


def loose(text: str) -> str:
    """A pattern for `text` with any whitespace, and any call id or number."""

    def pattern(piece: str) -> str:
        if piece.isdigit() or piece.startswith(ID_STEM):
            return r"[\w-]{1,64}"
        return _GAP if piece.isspace() else regex.escape(piece)

    return "".join(map(pattern, regex.findall(r"\s+|\w+|\W", text.strip())))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(loose, sorted(set(texts), key=lambda text: (-len(text), text)))) or _NEVER


def _leading_space(text: str) -> str:
    return text[: len(text) - len(text.lstrip())]


def _trailing_space(text: str) -> str:
    return text[len(text.rstrip()) :]
