"""One choice's tool calls, from the model's text to the client. A faulty call is written again under a JSON schema.

A schema is the one grammar that every upstream has, and it governs a whole reply. So the call is cut back to its head,
its opening is written for the model, and only its arguments are generated. They are JSON whatever the model's own
format, since the reader takes JSON in any. Such an attempt is called guided, and a call gets only one.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from thinkcap.chat.events import ToolCallDelta
from thinkcap.chat.request import Json, Request
from thinkcap.core import ToolCallError, refusal
from thinkcap.tools.format import CallFormat, FunctionCall
from thinkcap.tools.outgoing_call import OutgoingCall
from thinkcap.tools.reader import Arguments, BrokenCall, CallReader, CallStart, Piece
from thinkcap.tools.validation import SchemaError, find_mismatch, start_checker

HELD_CHARACTERS = 128  # A call streams once its arguments are longer. Until then, it can be replaced unseen.
_LONGEST_QUOTE = 4000
_LONGEST_NAME = 256  # In tokens.
_REMOTE_REFERENCE = re.compile(r'"\$ref": "(?!#)')


class Rewrite(NamedTuple):
    """Replace the end of what the model wrote, and feed `new` as if the model had written it."""

    old: str
    new: str


class _Attempt(NamedTuple):
    name: str | None  # With none, the model first chooses among the tools.
    replaces: str  # What the model wrote, from the call's head on.


class CallRepair:
    """While `is_due`, no text is taken. The caller then applies `rewrite()`, generates under `schema` and feeds each
    token's text, and calls `end_attempt()` at the EOS. Without `can_rewrite`, a faulty call is an error.
    """

    def __init__(self, request: Request, form: CallFormat | None, choice: int, can_rewrite: bool) -> None:
        self.over = False  # Whether the turn has made all the calls that it may.
        self.schema: Json | None = None
        self._request, self._form, self._can_rewrite = request, form, can_rewrite
        self._reader = CallReader(form, request.tools) if form and request.tools else None
        self._functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
        self._only_tool = request.tool_names[0] if len(request.tools) == 1 else None
        self._call = OutgoingCall(choice, 0)
        self._due: _Attempt | None = None
        self._guided: _Attempt | None = None
        self._written: list[str] = []  # The guided attempt's opening, and then the text of each token.
        if self._reader and any(map(self._is_checked, self._functions)):
            start_checker()

    @property
    def is_due(self) -> bool:
        return self._due is not None

    @property
    def has_called(self) -> bool:
        return self._call.index > 0

    def feed(self, text: str) -> Iterator[str | ToolCallDelta]:
        """Yields what the client is to get: the text between calls, and the calls."""
        if self._guided:
            self._written.append(text)
        if not self._reader:
            yield text
        elif self._guided and self._guided.name is None:
            if len(self._written[1:]) > _LONGEST_NAME:  # The upstream ignores the schema.
                self.end_attempt()
        elif not self.over and not self._due:
            yield from self._take(self._reader.feed(text))

    def finish(self, cut_short: bool) -> Iterator[str | ToolCallDelta]:
        """A rewrite of the last call may turn out to be due, and then the turn goes on."""
        if self._reader and not self.over and not self._due:
            yield from self._take(self._reader.finish(cut_short))
        if (start := self._call.start) and self._awaits_check(start.name) and not self._due:
            self._ask_again(start.mark)  # It ran to the limit unguided, as a value with no closing tag does.

    def forced_opening(self) -> str:
        """The text that commits the model to the call that the request demands."""
        assert self._form
        return self._form.opening(self._only_tool or self._request.named_tool)

    def expect_forced_opening(self, may_guide: bool) -> None:
        assert self._reader and self._form
        self._reader.expect_call()
        if may_guide and self._form.writes_json and (name := self._only_tool or self._request.named_tool):
            self._due = _Attempt(name, self._form.reopening(name))

    def rewrite(self) -> Rewrite:
        """Begin the guided attempt that is due."""
        assert self._reader and self._form and self._due
        name, old = self._guided = self._due
        self._due, self._written, self._call.start, self._call.is_guided = None, [], None, True
        self._reader.expect_call()
        if name is None:
            self.schema = {"type": "string", "enum": self._request.tool_names}
            return Rewrite(old, self._form.head.rstrip('" '))
        schema = self._functions.get(name, {}).get("parameters") or {}
        # An upstream might fetch what a schema refers to.
        self.schema = {"type": "object"} | ({} if _REMOTE_REFERENCE.search(json.dumps(schema)) else schema)
        return Rewrite(old, self._form.reopening(name))

    def drop_schema(self) -> None:
        self.schema = None

    def end_attempt(self) -> str | None:
        """Returns the text to write for the model before the turn goes on, or None if the turn is over."""
        assert self._form and self._guided
        attempt, request, text = self._guided, self._request, "".join(self._written[1:])
        self._guided = self.schema = None
        if attempt.name is None:
            if (name := text.strip().strip('"')) not in self._functions:
                raise ToolCallError(
                    f"the model wrote a broken tool call; try again. It wrote: {attempt.replaces:.4000}"
                )
            self._due = _Attempt(name, "".join(self._written))
            return ""
        # If the upstream ignored the schema, the EOS was the model's own.
        return self._form.closing if _allows_many_calls(request) and _is_json(text) else None

    def _take(self, pieces: list[Piece]) -> Iterator[str | ToolCallDelta]:
        for piece in pieces:
            if isinstance(piece, str):
                self.over = self._request.must_call and self.has_called  # Only calls were asked for.
                if not self.over:
                    yield piece
            elif self._request.tool_choice == "none":
                self.over = True
            elif isinstance(piece, CallStart):
                self._call.begin_attempt(piece)
            elif isinstance(piece, Arguments):
                self._call.add(piece.text)
            elif isinstance(piece, BrokenCall):
                self._on_fault(piece.reason, piece.mark)
            elif mismatch := self._mismatch(piece):
                assert self._call.start
                self._on_fault(mismatch, self._call.start.mark)
            else:
                yield from self._call.release()
                self._call = OutgoingCall(self._call.choice, self._call.index + 1)
                self.over = not _allows_many_calls(self._request)
            if self.over or self._due:
                return
        if (start := self._call.start) and self._awaits_check(start.name):
            # JSON is guided from here. The model writes any other format better unguided, so that is only held back.
            if (self._form and self._form.writes_json) or start.name not in self._functions:
                self._ask_again(start.mark)
        elif start and self._request.stream and self._call.length > HELD_CHARACTERS:
            yield from self._call.release()

    def _on_fault(self, reason: str, mark: int) -> None:
        assert self._reader
        text = self._reader.text_since(mark)
        if len(text) > _LONGEST_QUOTE:
            text = f"{text[: _LONGEST_QUOTE // 2]} [...] {text[-_LONGEST_QUOTE // 2 :]}"
        error = ToolCallError(f"the model wrote a broken tool call: {reason}; try again. It wrote: {text}")
        self._call.first_error = self._call.first_error or error
        if not self._can_rewrite or self._call.is_guided:
            raise self._call.first_error
        self._ask_again(mark)

    def _ask_again(self, mark: int) -> None:
        assert self._reader
        keeps_name = self._call.name in self._functions or self._call.is_begun
        self._due = _Attempt(self._call.name if keeps_name else self._only_tool, self._reader.text_since(mark))

    def _mismatch(self, call: FunctionCall) -> str | None:
        if not self._is_checked(call.name):
            return None
        if call.name not in self._functions:
            return f"{call.name!r} is not among the tools"
        try:
            mismatch = find_mismatch(call.arguments, self._functions[call.name].get("parameters") or {})
        except SchemaError as error:
            if not self._is_strict(call.name):
                return None
            raise refusal("tools", f"hold a strict schema for {call.name!r} that cannot be checked: {error}") from None
        return mismatch and f"its arguments do not fit the schema of {call.name} ({mismatch})"

    def _is_strict(self, name: str) -> bool:
        return bool(self._functions.get(name, {}).get("strict"))

    def _is_checked(self, name: str) -> bool:
        return self._is_strict(name) or self._awaits_check(name)

    def _awaits_check(self, name: str) -> bool:
        """Whether the call must fit its schema, and can still be written again if it does not."""
        return self._can_rewrite and not self._call.is_guided and (self._request.must_call or self._is_strict(name))


def _allows_many_calls(request: Request) -> bool:
    return request.parallel_tool_calls is not False and request.named_tool is None


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
