"""Derives a call format from where sentinels land in rendered calls."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from thinkcap.core import Markers
from thinkcap.tools.format import TEXT, ArgumentTags, CallFormat, Envelope, FunctionCall
from thinkcap.tools.samples import KEY, NAME, OTHER_KEY, OTHER_NAME, OTHER_VALUE, VALUE

Writer = Callable[[Sequence[FunctionCall]], str]

_CALL = FunctionCall(NAME, {KEY: VALUE, OTHER_KEY: OTHER_VALUE})


class _Arguments(NamedTuple):
    """Where they are in a rendered call, and how they are spelled."""

    start: int
    end: int
    tags: ArgumentTags | None = None
    quote: str = ""


def derive(write: Writer, markers: Markers) -> CallFormat | None:
    one, two = write([_CALL]), write([_CALL, _CALL._replace(name=OTHER_NAME)])
    if not re.search(f"{NAME}.*{KEY}.*{VALUE}.*{OTHER_KEY}.*{OTHER_VALUE}", one, re.DOTALL):
        return None
    if not (arguments := _json_arguments(one) or _quoted_arguments(one) or _tagged_arguments(one, write)):
        return None
    lead, ending = one.partition(NAME)[0], one[arguments.end :]
    after_name = one[len(lead + NAME) : arguments.start]
    if envelope := _envelope(one):
        head = lead[lead.rindex("{") :]
        openers = _markers_in(lead.removesuffix(head).rstrip().removesuffix("["))
    else:
        openers, head = _openers_and_head(lead)

    next_message = ""
    if envelope or head.startswith(("<", "[")):
        # A call that begins inside a thought comes with the rule's own opener.
        openers += [opener for opener in markers.tool_openers if not head.startswith(opener)]
    elif "=" in head and TEXT.tags(after_name) and markers.tool_close:
        head, next_message = lead, markers.tool_close  # The call is a message addressed to the tool.
        openers.append(next_message)
    else:
        return None
    if envelope and not openers:
        return None
    parallel = OTHER_NAME in two and two.startswith(one[: arguments.end])
    return CallFormat(
        lead=lead,
        head=head,
        after_name=after_name,
        closing=TEXT.common_start(ending, two[arguments.end :]).rstrip() if parallel else None,
        openers=tuple(dict.fromkeys(openers)),
        closers=tuple(_markers_in(ending.lstrip("}] \n"))),
        envelope=envelope,
        tags=arguments.tags,
        quote=arguments.quote,
        next_message=next_message,
    )


def _markers_in(text: str) -> list[str]:
    markers = []
    while text := text.strip():
        markers.append(TEXT.first_marker(text))
        text = text.removeprefix(markers[-1])
    return markers


def _openers_and_head(lead: str) -> tuple[list[str], str]:
    """An opener is a whole tag that another tag follows. The rest goes with the name."""
    openers, head = [], lead.lstrip()
    while (rest := head.removeprefix(first := TEXT.first_marker(head)).lstrip()).startswith(("<", "[")):
        openers.append(first)
        head = rest
    return openers, head


def _envelope(one: str) -> Envelope | None:
    """The keys of the object around the name, if there is one."""
    with suppress(ValueError, KeyError):
        value = json.JSONDecoder().raw_decode(one, one.rindex("{", 0, one.index(NAME)))[0]
        key_of = {str(member): key for key, member in value.items()}
        return Envelope(key_of.pop(NAME), key_of.pop(str(_CALL.arguments)), tuple(key_of.values()))
    return None


def _json_arguments(one: str) -> _Arguments | None:
    with suppress(ValueError):
        start = one.rindex("{", 0, one.index(KEY))
        value, end = json.JSONDecoder().raw_decode(one, start)
        if value == _CALL.arguments:
            return _Arguments(start, end)
    return None


def _quoted_arguments(one: str) -> _Arguments | None:
    """JSON with bare keys, and a tag for its quotation mark."""
    found = re.search(rf"\{{{KEY}:(\S+){VALUE}\1,.*{OTHER_VALUE}\1\}}", one)
    return _Arguments(*found.span(), quote=found[1]) if found else None


def _tagged_arguments(one: str, write: Writer) -> _Arguments | None:
    before_value, between = _between(one, KEY, VALUE), _between(one, VALUE, OTHER_KEY)
    after_value = TEXT.common_start(between, one.rpartition(OTHER_VALUE)[2]).rstrip()
    before_key = between[len(after_value) :]
    if not after_value.strip() or not before_key.strip() or not one.partition(KEY)[0].endswith(before_key):
        return None
    number = 918273
    before_number = _between(write([FunctionCall(NAME, {KEY: number})]), KEY, str(number))
    differing = [each for each in re.findall(r'\s\w+="\w+"', before_value) if each not in before_number]
    tags = ArgumentTags(before_key, before_value, after_value, *differing[:1])
    return _Arguments(one.index(KEY) - len(before_key), one.rindex(OTHER_VALUE) + len(OTHER_VALUE + after_value), tags)


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]
