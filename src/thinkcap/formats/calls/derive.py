"""Derives a response template's `tool_calls` field from where sentinels land in rendered calls.

A turn's calls are `lead NAME after_name ARGUMENTS closing`. Rendering two of them shows which parts of the lead and
the closing belong to each call, and which only wrap the lot.
"""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any, NamedTuple

from thinkcap.formats.calls.reader import Call, CallFormat
from thinkcap.formats.calls.samples import ID_STEM, KEY, NAME, OTHER_KEY, OTHER_NAME, OTHER_VALUE, TEXT, VALUE

Writer = Callable[[Sequence[Call]], str]

_CALL = Call(NAME, {KEY: VALUE, OTHER_KEY: OTHER_VALUE})
_ANY_NAME = r"(?P<name>[\w.:/-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
# With no key, stray text is an error to the parser. Otherwise it would be skipped, and an argument lost unseen.
_OR_STRAY = r"|\S"


class _Body(NamedTuple):
    """The part of one call that a content parser reads."""

    start: int
    end: int
    field: dict[str, Any]
    last: str = ""  # A pattern for how it ends, to tell the closing tag from one that an argument quotes.


class _Frame(NamedTuple):
    """The text around one call's name and body, and patterns for what only wraps or parts calls."""

    opens: str
    closes: str
    ending: str
    wrapping: list[str]


def derive(write: Writer) -> CallFormat | None:
    one = write([_CALL])
    if not re.search(f"{NAME}.*{KEY}.*{VALUE}.*{OTHER_KEY}.*{OTHER_VALUE}", one, re.DOTALL):
        return None
    if not (body := _json_body(one) or _quoted_body(one) or _tagged_body(one, write)):
        return None
    lead = one.partition(NAME)[0]
    before = lead[: body.start]
    frame = _frame(one, write([_CALL, _CALL._replace(name=OTHER_NAME)]), before, body)
    if before == lead:
        after_name = one[len(lead + NAME) : body.start]
        head = rf"{_loose(frame.opens)}\s*{_ANY_NAME}\s*{_loose(after_name)}"
    else:  # The name is inside the body.
        after_name, head = _between(one, NAME, KEY).rpartition("{")[0], _loose(frame.opens)

    address, openers = "", [TEXT.first_marker(text) for text in (before, frame.opens) if _begins_with_tag(text)]
    if not openers:
        # The call is a message addressed to the tool, and the parts of a message's header come in any order.
        address, header = before.strip(), TEXT.tags(after_name)
        if not address or not header:
            return None
        openers, first, last = header[:1], re.escape(header[0]), re.escape(header[-1])
        head = rf"(?:{first}[\w ]*?)?{_loose(address)}{_ANY_NAME}[^{{}}]*?{last}"
        frame.wrapping.append(rf"{first}\w*{last}")

    whatever_follows = "|".join(map(re.escape, filter(None, (*openers, frame.ending))))
    close = body.last + (_loose(frame.closes) or f"(?={whatever_follows})")
    return CallFormat(
        field={"open_pattern": head, "close_pattern": close, **body.field},
        openers=tuple(dict.fromkeys(openers)),
        lead=lead,
        after_name=after_name,
        address=address,
        wrapping=tuple(filter(None, frame.wrapping)),
        tags=tuple(filter(None, (*TEXT.tags(f"{frame.opens} {after_name} {frame.closes}"), address))),
    )


def _frame(one: str, two: str, before: str, body: _Body) -> _Frame:
    opens, between, closing = before, "", one[body.end :]
    if body.field.get("transform_each"):  # One body holds all the calls.
        closes = TEXT.first_marker(closing)
    elif OTHER_NAME in two and two.startswith(one[: body.end]):
        between = two[body.end : two.index(OTHER_NAME) - one.index(NAME) + len(before)]
        closes = TEXT.common_start(closing, between)
        opens = _common_end(before, between[len(closes) :])
        between = between[len(closes) : len(between) - len(opens)]
    else:  # A turn holds only one.
        closes = closing
    ending = closing.strip().removeprefix(closes.strip()).strip()
    return _Frame(opens, closes, ending, [_loose(before.removesuffix(opens)), _loose(between), *_starts(ending)])


def _json_body(one: str) -> _Body | None:
    """The outermost JSON around the arguments: they alone, or an object or a list that holds the name too."""
    for bracket in re.finditer(r"[\[{]", one[: one.index(KEY)]):
        with suppress(ValueError, AttributeError):  # It is not JSON, or not made of objects.
            value, end = json.JSONDecoder().raw_decode(one, bracket.start())
            if end < one.index(OTHER_VALUE):
                continue
            field: dict[str, Any] = {"content": "json", "transform": _NAMED}
            if value != _CALL.arguments:
                listed = isinstance(value, list)
                key_of = {str(item): key for key, item in (value[0] if listed else value).items()}
                keys = {"name": key_of.get(NAME), "arguments": key_of.get(str(_CALL.arguments))}
                function = {role: f"{{{'' if listed else 'content.'}{key}}}" for role, key in keys.items()}
                # In the usual spelling the object is taken as it is, so a call may leave its arguments out.
                as_it_is = not listed and all(role == key for role, key in keys.items())
                field |= {"transform": {"function": "{content}" if as_it_is else function}, "transform_each": listed}
            return _Body(bracket.start(), end, field, last=r"(?<=[}\]]\s*)")
    return None


def _quoted_body(one: str) -> _Body | None:
    """JSON with bare keys, and a tag for its quotation mark."""
    if not (found := re.search(rf"(?<=\{{){KEY}:(\S+){VALUE}\1,.*{OTHER_VALUE}\1(?=\}})", one)):
        return None
    string = "{0}.*?{0}".format(re.escape(found[1]))
    nested = rf"(?P<nested>[{{\[](?:{string}|(?&nested)|[^{{}}\[\]])*+[}}\]])"
    # The parser's own bare keys may hold no hyphen, and those of command-line tools do.
    pair = rf"(?P<key>[^\s:,]+):(?P<value>(?:{string}|{nested}|[^,{{}}\[\]])++),?"
    values = {"name": "json", "args": {"unquoted_keys": True, "string_delims": [[found[1]] * 2]}}
    # Here the text says each value's type, and `value_parser_by` keeps the schema from overruling it.
    options = {
        "tag_pattern": pair + _OR_STRAY,
        "value_parser": values,
        "value_parser_by": {"group": "key", "parsers": {}},
    }
    return _Body(*found.span(), {"content": "xml-inline", "content_args": options, "transform": _NAMED})


def _tagged_body(one: str, write: Writer) -> _Body | None:
    """Each argument between tags. Its type is left to the tool's schema."""
    to_value, between = _between(one, KEY, VALUE), _between(one, VALUE, OTHER_KEY)
    ends_value = TEXT.common_start(between, one.rpartition(OTHER_VALUE)[2])
    begins_key = between[len(ends_value) :]
    if not ends_value.strip() or not one.partition(KEY)[0].endswith(begins_key):
        return None
    number = 918273
    to_number = _between(write([Call(NAME, {KEY: number})]), KEY, str(number))
    words = zip_longest(*(re.findall(r"\w+|\W", text.strip()) for text in (to_value, to_number)), fillvalue="")
    to_any = "".join(r"\w+" if ours != theirs else _loose(ours) or r"\s*" for ours, theirs in words)
    # Only the whitespace that the template itself writes beside a value is not the value's.
    pads = (to_value[len(to_value.rstrip()) :], ends_value[: -len(ends_value.lstrip())])
    left, right = (f"(?:{re.escape(pad)})?" for pad in pads)
    value = rf"{left}(?P<value>.*?){right}{_loose(ends_value)}(?=\s*(?:{_loose(begins_key)}|\Z))"
    options = {"tag_pattern": rf'{_loose(begins_key)}(?P<key>[^<>"\n]+?){to_any}{value}{_OR_STRAY}'}
    start, end = one.index(KEY) - len(begins_key), one.rindex(OTHER_VALUE) + len(OTHER_VALUE + ends_value)
    return _Body(start, end, {"content": "xml-inline", "content_args": options, "transform": _NAMED})


def _begins_with_tag(text: str) -> bool:
    return any(map(TEXT.is_tag, TEXT.atoms(text.strip())[:1]))


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _common_end(first: str, second: str) -> str:
    """Calls' ids and numbers differ, and count as alike."""
    ours, theirs = TEXT.atoms(first), TEXT.atoms(second)
    shared = 0
    while shared < min(len(ours), len(theirs)) and _loose(ours[~shared]) == _loose(theirs[~shared]):
        shared += 1
    return "".join(ours[len(ours) - shared :])


def _loose(text: str) -> str:
    """A pattern for `text` with any whitespace, and any call id or number."""
    pieces = re.findall(r"\s+|\w+|\W", text.strip())
    return "".join(
        r"\s*" if piece.isspace() else r"[\w-]+" if piece.isdigit() or piece.startswith(ID_STEM) else re.escape(piece)
        for piece in pieces
    )


def _starts(text: str) -> list[str]:
    """Patterns for each start of `text`, longest first, since an upstream stops at whichever tag is an EOS."""
    atoms = TEXT.atoms(text)
    return [_loose("".join(atoms[:count])) for count in range(len(atoms), 0, -1)]
