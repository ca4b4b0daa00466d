"""Reads a value in JSON, in Python's spelling or with bare keys, and writes it as compact JSON while it arrives."""

import io
import json
import math
from collections.abc import Callable

import regex

from thinkcap.tools.scanner import Pattern, Scanner, Steps, UnreadableError

Write = Callable[[str], None]

DEEPEST = 100
OBJECT = regex.compile(r"\{")

_OBJECT_END, _COMMA, _COLON = (regex.compile(regex.escape(mark)) for mark in "},:")
_LIST = regex.compile(r"[\[(]")
_LIST_ENDS = {"[": regex.compile(r"\]"), "(": regex.compile(r"\)")}
_WORD = regex.compile(r"[\w.+-]{1,1000}+")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_UNQUOTED = regex.compile(r"""[^,{}\[\]<"'\n]{1,256}+""")
_BARE_KEY = regex.compile(r"[^:]+(?::[^\W\d][\w.-]*)*(?=:)")
_UNESCAPED = {mark: regex.compile(rf"[^\\{mark}]*") for mark in "\"'"}
_ESCAPE = regex.compile(r"\\.", regex.DOTALL)
_JSON_CODE = regex.compile(r"\\u[0-9a-fA-F]{4}")
_PYTHON_CODE = regex.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})")
_LOW_SURROGATE = regex.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_CONTROLS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(write: Write) -> Write:
    """Takes pieces of a string, and writes them as they stand between JSON's quotes."""
    return lambda text: write(quoted(text)[1:-1])


def to_json(text: str) -> str:
    """The one value that a whole text spells."""
    scanner, pieces = Scanner(text.strip(), ended=True), list[str]()
    next(Literals(scanner, is_python="'" in text).value(pieces.append), None)
    if scanner.rest:
        raise UnreadableError("text follows a value")
    return "".join(pieces)


class Literals:
    """`quote` is a tag that stands for the quotation mark, and inside which nothing is escaped."""

    def __init__(self, scanner: Scanner, quote: str = "", is_python: bool = False) -> None:
        self._scanner, self._quote, self._is_python = scanner, quote, is_python
        self.quotation_mark = regex.compile("|".join(map(regex.escape, filter(None, (quote, '"', "'")))))
        self._before_quote = regex.compile(rf".[^{regex.escape(quote[:1] or '<')}]*", regex.DOTALL)
        self._closing_quote = regex.compile(rf"{regex.escape(quote)}(?P<last>\s{{0,16}}+.?)", regex.DOTALL)

    def value(self, write: Write, depth: int = 0) -> Steps[None]:
        scanner = self._scanner
        if depth > DEEPEST:
            raise UnreadableError(f"its arguments are nested more than {DEEPEST} deep")
        yield from scanner.skip_space()
        if (yield from scanner.peek(self.quotation_mark)):
            write('"')
            yield from self._string(escaping(write))
            write('"')
        elif (yield from scanner.take(OBJECT)):
            yield from self._members(write, depth)
        elif bracket := (yield from scanner.take(_LIST)):
            yield from self._items(write, depth, _LIST_ENDS[bracket[0]])
        elif (word := (yield from scanner.take(_WORD))) and (
            word[0].lower() in _CONSTANTS or _NUMBER.fullmatch(word[0])
        ):
            write(_CONSTANTS.get(word[0].lower(), word[0]))
        else:
            raise UnreadableError("a value is missing or lacks its quotes")

    def string(self, longest: float = math.inf) -> Steps[str]:
        text = io.StringIO()

        def write(piece: str) -> None:
            text.write(piece)
            if text.tell() > longest:
                raise UnreadableError("a name has no end")

        yield from self._string(write)
        return text.getvalue()

    def next_key(self, first: bool, implied_end: Pattern | None = None) -> Steps[str | None]:
        """Inside an object, reads up to the next value. None if the object ends, by its brace or at `implied_end`."""
        scanner = self._scanner
        if not (yield from self._goes_on(first, _OBJECT_END, implied_end)):
            return None
        if (yield from scanner.peek(self.quotation_mark)):
            key = yield from self.string()
        elif (run := (yield from scanner.peek(_UNQUOTED))) and (bare := _BARE_KEY.match(run[0])):
            key = scanner.skip(bare.end()).strip()
        else:
            raise UnreadableError("a key is missing")
        yield from scanner.skip_space()
        if not (yield from scanner.take(_COLON)):
            raise UnreadableError(f"no colon follows the key {key!r:.80}")
        yield from scanner.skip_space()
        return key

    def _members(self, write: Write, depth: int) -> Steps[None]:
        keys: set[str] = set()
        write("{")
        for _ in self._scanner.rounds():
            if (key := (yield from self.next_key(first=not keys))) is None:
                break
            if key in keys:
                raise UnreadableError(f"it gives {key!r:.80} twice")
            write(f"{',' if keys else ''}{quoted(key)}:")
            keys.add(key)
            yield from self.value(write, depth + 1)
        write("}")

    def _items(self, write: Write, depth: int, end: Pattern) -> Steps[None]:
        first = True
        write("[")
        for _ in self._scanner.rounds():
            if not (yield from self._goes_on(first, end)):
                break
            write("" if first else ",")
            first = False
            yield from self.value(write, depth + 1)
        write("]")

    def _goes_on(self, first: bool, end: Pattern, implied_end: Pattern | None = None) -> Steps[bool]:
        """Whether another member or item follows. A last comma is allowed."""
        scanner = self._scanner
        yield from scanner.skip_space()
        separated = first or (yield from scanner.take(_COMMA))
        yield from scanner.skip_space()
        if (yield from scanner.take(end)) or (implied_end and not first and (yield from scanner.peek(implied_end))):
            return False
        if not separated:
            raise UnreadableError("a comma or a closing bracket is missing, or a quote is not escaped")
        return True

    def _string(self, write: Write) -> Steps[None]:
        mark = yield from self._scanner.take(self.quotation_mark)
        assert mark
        yield from self._raw_string(write) if mark[0] == self._quote else self._escaped_string(write, mark[0])

    def _raw_string(self, write: Write) -> Steps[None]:
        scanner, text = self._scanner, ""
        for _ in scanner.rounds():
            if quote := (yield from scanner.peek(self._closing_quote)):
                if quote["last"].strip() in ",:}]":
                    scanner.skip(len(self._quote))
                    return
                if text.endswith((":", ",", "[")):  # It opens the next string.
                    break
            write(text := (yield from scanner.take_run(self._before_quote)))
        raise UnreadableError("a string is not closed")

    def _escaped_string(self, write: Write, mark: str) -> Steps[None]:
        """A raw newline stands for itself, and so does a backslash that begins no escape."""
        scanner, has_control, has_lone_backslash = self._scanner, False, False
        codes = _PYTHON_CODE if mark == "'" or self._is_python else _JSON_CODE
        for _ in scanner.rounds():
            if text := (yield from scanner.take_run(_UNESCAPED[mark])):
                write(text)
            elif code := (yield from scanner.take(codes)):
                write((yield from self._character(int(code[0][2:], 16))))
            elif escape := (yield from scanner.take(_ESCAPE)):
                letter = escape[0][1]
                is_lone = letter not in (*_CONTROLS, mark, '"', "\\", "/")
                has_control, has_lone_backslash = has_control or letter in _CONTROLS, has_lone_backslash or is_lone
                if has_control and has_lone_backslash:  # In "C:\temp\data", is \t a tab?
                    raise UnreadableError("a string has backslashes that are escapes and others that are not")
                write(escape[0] if is_lone else _CONTROLS.get(letter, letter))
            elif (yield from scanner.take(self.quotation_mark)):
                return
        raise UnreadableError("a string is not closed")

    def _character(self, code: int) -> Steps[str]:
        if not 0xD800 <= code < 0xE000:
            return chr(code)
        if code < 0xDC00 and (low := (yield from self._scanner.take(_LOW_SURROGATE))):
            return str(json.loads(f'"\\u{code:x}{low[0]}"'))
        raise UnreadableError("its arguments hold half of a character")
