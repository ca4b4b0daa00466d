"""Reads a call's body where each argument stands between tags.

Templates escape nothing there, so a value may hold the very tags that end it, and a model may forget one. A tag is
therefore judged by what follows it, and by whether the tool has the parameter that it names. The value's type comes
from the tool's schema.
"""

import json

import regex

from thinkcap.tools.format import CallFormat
from thinkcap.tools.literals import Write, escaping, quoted, to_json
from thinkcap.tools.open_call import OpenCall
from thinkcap.tools.scanner import Match, Scanner, Steps, UnreadableError
from thinkcap.tools.schemas import type_of

_MOST_CLOSERS = 8
_UNDECLARED = {"string", "array", "object"}  # Digits stay text: they may be a postcode.
_LITERAL = regex.compile(r"\s{0,16}+(?:(?P<bracket>[\[{])|[-\d]|(?i:true|false|null|none))")


class TaggedBody:
    def __init__(self, scanner: Scanner, form: CallFormat, call: OpenCall) -> None:
        assert form.tags
        self._scanner, self._form, self._tags, self._call = scanner, form, form.tags, call

    def arguments(self) -> Steps[None]:
        """Reads the call's closers too, since an argument may follow one that came too early."""
        scanner, closed = self._scanner, False
        for _ in scanner.rounds():
            end = scanner.mark()
            yield from scanner.skip_space()
            if tag := (yield from scanner.take(self._tags.key)):
                yield from self._argument(tag)
                closed = False
            elif (yield from scanner.take(self._form.closer)):
                closed = True
            elif not (
                (yield from scanner.take(self._tags.close)) or (yield from scanner.take(self._form.stray_closer))
            ):
                break
        if (yield from scanner.peek(self._tags.key_stem)):
            raise UnreadableError("an argument's tag is malformed")
        if not closed and not (self._call.keys and not scanner.cut_short and (yield from self._at_end_or_call())):
            raise UnreadableError("it is not in the model's own format")
        scanner.rewind(end)

    def _argument(self, tag: Match) -> Steps[None]:
        scanner, call, key = self._scanner, self._call, tag["key"].strip()
        yield from scanner.take(self._tags.padding)
        types = self._types(key, tag["attribute"])
        literal = yield from scanner.peek(_LITERAL)
        may_be_typed = literal and (types & {"array", "object"} if literal["bracket"] else types - _UNDECLARED)
        if "string" in types and not may_be_typed:
            call.add_key(key)
            call.write('"')
            yield from self._value(escaping(call.write), key, is_text=True)
            call.write('"')
            return
        pieces: list[str] = []
        yield from self._value(pieces.append, key, is_text="string" in types)
        if not (text := "".join(pieces)).strip():
            if not call.parameters.requires(key):
                return  # An optional parameter that is left blank is not given.
            if "null" not in types:
                raise UnreadableError(f"{key!r} is blank")
        literal_text = _typed(text, types) if text.strip() else "null"
        call.add_key(key)
        call.write(literal_text)

    def _types(self, key: str, attribute: str | None) -> set[str]:
        """Where the tag says whether the value is a string, that settles what the schema leaves open."""
        declared = self._call.parameters.types(key)
        if not attribute or not self._tags.string_attribute:
            return declared or _UNDECLARED
        if attribute == self._tags.string_attribute:
            return {"string"} if "string" in declared or not declared else declared
        return declared if declared == {"string"} else declared - {"string"}

    def _value(self, write: Write, key: str, is_text: bool) -> Steps[None]:
        """Stops before the tag that ends the value."""
        scanner, form, tags = self._scanner, self._form, self._tags
        open_tags = 0  # That the value has opened itself, as an XML file may.
        holds_close = False
        for _ in scanner.rounds():
            if not (yield from scanner.peek(form.tag_ahead)):
                write((yield from scanner.take_run(form.plain_text)))
            elif close := (yield from scanner.peek(tags.close)):
                if (yield from self._ends_value(key, is_text, in_form=close["padding"] is not None and not open_tags)):
                    return
                write(scanner.skip(len(close[0])))
                open_tags, holds_close = max(open_tags - 1, 0), True
            elif (yield from self._lacks_close(key)):
                if holds_close:
                    raise UnreadableError(f"it is not clear where {key!r} ends")
                return
            elif (call := (yield from scanner.peek(form.next_call))) and call["argument"]:
                yield from self._quoted_call(write)
            else:
                open_tags += bool((yield from scanner.peek(tags.key_stem)))
                write((yield from scanner.take_run(form.plain_text)))
        raise UnreadableError(f"{key!r} is not closed")

    def _ends_value(self, key: str, is_text: bool, in_form: bool) -> Steps[bool]:
        """Looks past a closing tag. It is `in_form` if it stands as the template writes it, and closes nothing else."""
        scanner, start, closed = self._scanner, self._scanner.mark(), False
        close = yield from scanner.take(self._tags.close)
        on_own_line = in_form and bool(close and close["padding"])
        for _ in range(_MOST_CLOSERS):
            yield from scanner.skip_space()
            may_repeat = not is_text or (on_own_line and not closed)
            if (yield from scanner.take(self._form.closer)):
                closed = True
            elif (yield from scanner.take(self._form.stray_closer)):
                on_own_line = False
            elif not may_repeat or not (yield from scanner.take(self._tags.close)):
                break
        if self._is_another(key, (yield from scanner.peek(self._tags.key))):
            ends = True
        elif (yield from scanner.peek(self._tags.key_stem)):
            ends = in_form
        else:
            # Prose may follow the call. But if a closing tag follows that, all of it was the value's.
            for _ in scanner.rounds():
                if not closed or (yield from self._at_end_or_call()) or (yield from scanner.peek(self._tags.close)):
                    break
                yield from scanner.take_run(self._form.plain_text)
            ends = yield from self._at_end_or_call()
        scanner.rewind(start)
        return ends

    def _lacks_close(self, key: str) -> Steps[bool]:
        """Whether what comes after a value comes now."""
        scanner = self._scanner
        if self._is_another(key, tag := (yield from scanner.peek(self._tags.next_key))):
            assert tag
            return tag["before"] is not None or bool(tag["after"])
        if not (closers := (yield from scanner.peek(self._form.last_closers))):
            return False
        return closers["name"] in self._call.schemas if closers["name"] else not scanner.cut_short

    def _quoted_call(self, write: Write) -> Steps[None]:
        """A whole call inside a value, as in a file that documents the format."""
        scanner, after_close = self._scanner, False
        for _ in scanner.rounds():
            if after_close and (yield from scanner.peek(self._form.closer)):
                break
            close = yield from scanner.take(self._tags.close)
            write(text := close[0] if close else (yield from scanner.take_run(self._form.plain_text)))
            after_close = bool(close) or (after_close and text.isspace())
        while closer := (yield from scanner.take(self._form.next_closer)):
            write(closer[0])

    def _is_another(self, key: str, tag: Match | None) -> bool:
        return tag is not None and tag["key"].strip() != key and self._call.lacks(tag["key"].strip())

    def _at_end_or_call(self) -> Steps[bool]:
        return (yield from self._scanner.at_end()) or bool((yield from self._scanner.peek(self._form.next_call)))


def _typed(text: str, types: set[str]) -> str:
    """The value as JSON. Text that spells none of its types is passed on as it is, for the tool to judge."""
    try:
        literal = to_json(text)
    except UnreadableError:
        if "string" not in types and text.lstrip().startswith(("[", "{")):
            raise
        return quoted(text)
    if "string" not in types:
        return literal
    # It may be text too, so it must be just as a template writes such a value: 1.10 and "a" stay text.
    value = json.loads(literal)
    kinds = {"integer", "number"} if type(value) is int else {type_of(value)} - {"string"}
    exact = isinstance(value, list | dict) or text in (json.dumps(value), repr(value))
    return literal if exact and kinds & types else quoted(text)
