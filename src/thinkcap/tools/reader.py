"""Parts an answer's text into what the user reads and the calls that it makes.

Tags around a call may be missing or repeated: whatever has only one meaning is taken. What has none, or two, ends the
reading with a `BrokenCall`. A tag in code, or one that no call follows, is text. Where a call may be only an example,
it is read to its end before any of it is let out, and what follows it decides.
"""

import json
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import regex

from thinkcap.tools.format import CallFormat, FunctionCall
from thinkcap.tools.json_body import JsonBody
from thinkcap.tools.literals import OBJECT, Literals
from thinkcap.tools.open_call import OpenCall
from thinkcap.tools.prose import Prose
from thinkcap.tools.scanner import Scanner, Steps, UnreadableError
from thinkcap.tools.schemas import Parameters
from thinkcap.tools.tagged_body import TaggedBody

_FENCE = regex.compile(r"(?:`{3,8}+|~{3,8}+)\w{0,32}+")
_LINE_END = regex.compile(r"[ \t]{0,16}+(?:\n|\Z)")
_LIST_START = regex.compile(r"\[\s{0,16}(?=\{)")
_BETWEEN_OBJECTS = regex.compile(r"[}\],]")
_STRAY_MEMBER = regex.compile(r"""["']?[\w.-]{1,128}+["']?\s{0,16}:""")
_LIKE_CODE = regex.compile(r"[{\[`]|<[^/]|[\w.:-]{1,128}+[({<\n]|\Z")
_NEARBY = regex.compile(r".{0,200}+", regex.DOTALL)


class CallStart(NamedTuple):
    name: str
    mark: int  # For `CallReader.text_since`.


class Arguments(NamedTuple):
    """A piece of the JSON of the call that last started."""

    text: str


class BrokenCall(NamedTuple):
    """The model began a call, and wrote something that is not one."""

    reason: str
    mark: int


Piece = str | CallStart | Arguments | FunctionCall | BrokenCall


class _Setting(Enum):
    """Where something that looks like a call stands."""

    EXPECTED = auto()  # Its opening was written for the model.
    ALONE = auto()  # Where the template puts calls.
    SENTENCE = auto()  # It is a call if the sentence does not go on after it.
    UNMARKED = auto()  # JSON with no opener, after prose. It is a call if a closer follows.
    FENCE = auto()  # It is a call if it is the whole answer.


class CallReader:
    """Gives each call as a `CallStart`, pieces of `Arguments`, and then the whole `FunctionCall` or a `BrokenCall`."""

    def __init__(self, form: CallFormat, tools: Sequence[Mapping[str, Any]]) -> None:
        self._form = form
        self._schemas = {tool["function"]["name"]: Parameters(tool["function"].get("parameters")) for tool in tools}
        self._prose = Prose()
        self._pieces: list[Piece] = []
        self._begin(expects_call=False)

    def feed(self, text: str) -> list[Piece]:
        self._scanner.add(text)
        next(self._steps, None)
        return self._take_pieces()

    def finish(self, cut_short: bool) -> list[Piece]:
        """A call that was cut short gets no end, and what may have been the start of one is left out."""
        self._scanner.ended, self._scanner.cut_short = True, cut_short
        next(self._steps, None)
        return self._take_pieces()

    def expect_call(self) -> None:
        """Drops the call that is open or broken. The text that is fed next opens one."""
        self._begin(expects_call=True)

    def text_since(self, mark: int) -> str:
        """What the model wrote, from the head of a call to the end of what was fed."""
        return self._scanner.since(mark) + self._scanner.rest

    def _begin(self, expects_call: bool) -> None:
        self._scanner, self._last_call_end = Scanner(), 0
        self._streamed: OpenCall | None = None
        self._sent = 0  # How many of its pieces.
        self._steps = self._answer(expects_call)

    def _take_pieces(self) -> list[Piece]:
        self._stream()
        pieces, self._pieces = self._pieces, []
        return pieces

    def _stream(self) -> None:
        if (call := self._streamed) and call.name is not None and self._sent < len(call.pieces):
            if not self._sent:
                self._pieces.append(CallStart(call.name, call.mark))
            self._pieces.append(Arguments("".join(call.pieces[self._sent :])))
            self._sent = len(call.pieces)

    def _show(self, text: str) -> None:
        if shown := self._prose.add(text):
            self._pieces.append(shown)

    def _answer(self, expects_call: bool) -> Steps[None]:
        scanner, form, prose = self._scanner, self._form, self._prose
        self._show((yield from scanner.skip_space()))
        goes_on = True
        if expects_call:
            goes_on = yield from self._attempt(_Setting.EXPECTED)
        elif (yield from scanner.peek(_FENCE)):
            goes_on = yield from self._attempt(_Setting.FENCE)
        for _ in scanner.rounds():
            if not goes_on or (yield from scanner.at_end()):
                break
            if form.next_message and (yield from scanner.take(form.text_header)):
                prose.interrupt()
            elif (yield from self._call_may_begin(prose.starts_line)) and not prose.quotes_tag():
                goes_on = yield from self._attempt((yield from self._setting()))
            elif scanner.was_cut_in(form.markup):
                return
            else:
                self._show((yield from scanner.take_run(form.plain_text)))
        if goes_on and (space := prose.finish()):
            self._pieces.append(space)

    def _call_may_begin(self, starts_line: bool) -> Steps[bool]:
        if (yield from self._scanner.peek(self._form.start)):
            return True
        bare = (yield from self._scanner.peek(self._form.bare_start)) if starts_line else None
        return bare is not None and (bare["name"] in self._schemas or bool(bare.groupdict().get("tag")))

    def _setting(self) -> Steps[_Setting]:
        scanner, mark = self._scanner, self._scanner.mark()
        if not (yield from scanner.take(self._form.start)):
            return _Setting.UNMARKED if self._form.envelope and not self._prose.is_empty else _Setting.ALONE
        in_sentence = self._prose.in_sentence and not (yield from scanner.peek(_LINE_END))
        scanner.rewind(mark)
        return _Setting.SENTENCE if in_sentence else _Setting.ALONE

    def _attempt(self, setting: _Setting) -> Steps[bool]:
        """Reads what may be calls, and shows it as text if it is not. Returns whether the answer can go on."""
        scanner, start = self._scanner, self._scanner.mark()
        streams = setting in (_Setting.EXPECTED, _Setting.ALONE)
        try:
            if setting is _Setting.FENCE:
                calls = yield from self._fenced_calls()
            else:
                calls = yield from self._calls(streams, marked=setting is _Setting.EXPECTED or self._prose.follows_call)
            if not streams and not (yield from self._confirmed(setting, calls, scanner.since(start))):
                raise UnreadableError("it is only an example")
        except UnreadableError as error:
            mark = max(start, self._last_call_end)
            if streams and scanner.cut_short:
                return False
            if self._streamed and (setting is _Setting.EXPECTED or (yield from self._was_meant(mark))):
                self._stream()
                self._pieces.append(BrokenCall(str(error), self._streamed.mark))
                return False
            self._streamed = None
            if scanner.mark() == start:  # The same text is not to be tried again.
                yield from scanner.take_run(self._form.plain_text)
            self._show(scanner.since(mark))
            return True
        for call in calls:
            self._end(call)
        self._prose.interrupt()
        return True

    def _calls(self, streams: bool, marked: bool) -> Steps[list[OpenCall]]:
        """One call, or a list of them. Those that stream are sent at once, and the others are returned."""
        scanner, form, held = self._scanner, self._form, []
        while (yield from scanner.take(form.opener)):
            marked = True
            yield from scanner.skip_space()
        if marked and self._prose.follows_call and (yield from scanner.at_end()):
            return []  # An opener in place of the last closer.
        yield from scanner.take(_LIST_START)
        for _ in scanner.rounds():
            call = OpenCall(self._schemas, scanner.mark())
            self._streamed, self._sent = call if streams else None, 0
            another = yield from self._call(call, marked)
            if streams:
                self._end(call)
            else:
                held.append(call)
            if not another:
                break
        return held

    def _call(self, call: OpenCall, marked: bool) -> Steps[bool]:
        """Returns whether another call of the same list follows."""
        scanner, form = self._scanner, self._form
        marked = marked or bool((yield from scanner.peek(form.head_tag)))
        has_body = yield from scanner.peek(form.bare_start)
        if not (header := (yield from scanner.take(form.header))):
            if has_body and has_body.groupdict().get("tag"):
                call.set_name(has_body["name"])
                raise UnreadableError("its header is malformed")
            yield from scanner.take(form.head_tag)
            yield from scanner.skip_space()
            yield from scanner.take(_LIST_START)
            if not (yield from scanner.peek(OBJECT)):
                raise UnreadableError("it is not in the model's own format")
            yield from JsonBody(scanner, form, call).envelope()
            return (yield from self._after_object())
        # Prose may have any one of these signs of a call. An addressed header needs none.
        signs = [marked, header["name"] in self._schemas, has_body is not None]
        if signs.count(True) < 2 and not form.next_message:
            raise UnreadableError("it is not in the model's own format")
        call.set_name(header["name"])
        yield from scanner.skip_space()
        if form.tags and not (yield from scanner.peek(OBJECT)):
            yield from TaggedBody(scanner, form, call).arguments()
            return False
        if not (yield from scanner.peek(form.closer)):
            yield from JsonBody(scanner, form, call).arguments()
        return (yield from self._after_object())

    def _after_object(self) -> Steps[bool]:
        """Takes brackets, commas and closers. A member or a quote among them was meant for the object."""
        scanner, closed, after_comma = self._scanner, False, False
        quotation_mark = Literals(scanner, self._form.quote).quotation_mark
        for _ in scanner.rounds():
            end = scanner.mark()
            yield from scanner.skip_space()
            if (yield from scanner.take(self._form.closer)):
                closed = True
            elif (yield from scanner.take(self._form.stray_closer)):
                continue
            elif not closed and (mark := (yield from scanner.take(_BETWEEN_OBJECTS))):
                after_comma = mark[0] == ","
            elif not closed and (yield from scanner.peek(_STRAY_MEMBER if after_comma else quotation_mark)):
                raise UnreadableError("a brace closes it too early")
            elif not closed and (yield from scanner.peek(OBJECT)):
                return True
            else:
                scanner.rewind(end)
                break
        return False

    def _fenced_calls(self) -> Steps[list[OpenCall]]:
        scanner, calls = self._scanner, []
        while (yield from scanner.take(_FENCE)):
            for _ in scanner.rounds():
                yield from scanner.skip_space()
                if (yield from self._call_may_begin(starts_line=True)):
                    calls += yield from self._calls(streams=False, marked=False)
            if not calls:
                break
        return calls

    def _confirmed(self, setting: _Setting, calls: list[OpenCall], text: str) -> Steps[bool]:
        scanner = self._scanner
        if not calls or any(call.name not in self._schemas for call in calls):
            return False
        if setting is _Setting.UNMARKED:
            return text.endswith(self._form.closers)
        if setting is _Setting.SENTENCE:
            return bool((yield from scanner.peek(_LINE_END)) or (yield from scanner.peek(self._form.start)))
        return (yield from scanner.at_end()) and not scanner.cut_short

    def _was_meant(self, mark: int) -> Steps[bool]:
        """Whether what could not be read was a call, and not a word about calls."""
        if self._streamed and self._streamed.name is not None:
            return True
        text = self._scanner.since(mark)
        if not (self._form.opener.match(text) or self._form.head_tag.match(text)):
            return False
        if nearby := (yield from self._scanner.peek(_NEARBY)):
            text += nearby[0]
        scanner = Scanner(text, ended=True)
        while (yield from scanner.take(self._form.opener)) or (yield from scanner.take(self._form.head_tag)):
            yield from scanner.skip_space()
        text = scanner.rest
        names_a_tool = any(name in text for name in self._schemas)
        return bool(_LIKE_CODE.match(text)) and (names_a_tool or self._prose.is_empty or self._prose.follows_call)

    def _end(self, call: OpenCall) -> None:
        assert call.name is not None
        if call is not self._streamed:
            self._streamed, self._sent = call, 0
        call.write("}")
        self._stream()
        self._streamed, self._last_call_end = None, self._scanner.mark()
        self._pieces.append(FunctionCall(call.name, json.loads("".join(call.pieces))))
        self._prose.interrupt()
