"""One choice's answer text, as events: content up to any stop string, and tool calls. No I/O.

It also decides when a call is to be written again under a grammar, and holds a call back while that may yet happen.
"""

from collections.abc import Callable
from typing import NamedTuple

from thinkcap.chat.events import Content, ToolCallDelta
from thinkcap.chat.request import Request
from thinkcap.core import FinishReason, ToolCallError, refusal
from thinkcap.session.stops import Stops
from thinkcap.tools.format import CallFormat, FunctionCall
from thinkcap.tools.outgoing_call import OutgoingCall
from thinkcap.tools.reader import Arguments, BrokenCall, CallReader, CallStart, Piece
from thinkcap.tools.validation import SchemaError, find_mismatch

HELD_CHARACTERS = 128  # A call streams once its arguments are longer. Until then, it can be replaced unseen.
_LONGEST_QUOTE = 4000


class Redo(NamedTuple):
    """The call that is to be written under a grammar. With no name, the model chooses one first."""

    name: str | None
    text: str  # What the model wrote, from the call's head on.


class Answer:
    def __init__(
        self,
        request: Request,
        form: CallFormat | None,
        choice: int,
        say: Callable[[Content | ToolCallDelta], None],
        can_redo: bool = False,
    ) -> None:
        self.over = False
        """Whether the turn must end here: at a stop string, or with all the calls that it may make."""
        self.redo: Redo | None = None
        """While this is set no text is taken. `reopen` clears it."""
        self.stops = Stops(request.stop)
        self._request, self._choice, self._say, self._can_redo = request, choice, say, can_redo
        self._reader = CallReader(form, request.tools) if form and request.tools else None
        self._form = form
        self._functions = {tool["function"]["name"]: tool["function"] for tool in request.tools}
        self._call = OutgoingCall(choice, 0, say)

    def feed(self, text: str) -> None:
        if self._reader is None:
            self._show(text)
        elif not self.over and not self.redo:
            self._take(self._reader.feed(text))

    def expect_call(self, guided_tool: str | None = None) -> None:
        """The text that comes next is written for the model, and opens a call: to `guided_tool`, if that is known."""
        assert self._reader and self._form
        self._reader.expect_call()
        if guided_tool and self._form.writes_json:
            self.redo = Redo(guided_tool, self._form.reopening(guided_tool))

    def reopen(self, opening: str) -> None:
        """Begin the call of `redo` again. The rest of it is written under its grammar."""
        self.redo, self._call.start, self._call.is_guided = None, None, True
        self.expect_call()
        self.feed(opening)

    def flush(self) -> None:
        """Let out what only looked like the start of a stop string."""
        if text := self.stops.flush():
            self._say(Content(self._choice, text))

    def finish(self, reason: FinishReason) -> FinishReason:
        """The last call may turn out to need a `redo`, and then the answer is not over."""
        if self._reader and not self.over and not self.redo:
            self._take(self._reader.finish(cut_short=reason == "length"))
        if (start := self._call.start) and self._may_redo and self._must_fit(start.name) and not self.redo:
            self._ask_again(start.mark)  # It ran to the limit unguided, as a value with no closing tag does.
        self.flush()
        if self.over:
            reason = "stop"
        return "tool_calls" if self._call.index and reason == "stop" else reason

    def _take(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            if self.over or self.redo:
                return
            if isinstance(piece, str):
                self.over = self._request.must_call and self._call.index > 0  # Only calls were asked for.
                self._show(piece)
            elif self._request.tool_choice == "none":
                self.over = True
            elif isinstance(piece, CallStart):
                self._call.begin_attempt(piece)
            elif isinstance(piece, Arguments):
                if not self._call.add(piece.text):
                    assert self._call.first_error
                    raise self._call.first_error
            elif isinstance(piece, BrokenCall):
                self._on_fault(piece.reason, piece.mark)
            else:
                self._on_call(piece)
        if self._call.start and not self.over and not self.redo:
            self._on_open_call(self._call.start)

    def _show(self, text: str) -> None:
        if not self.over and (text := self.stops.feed(text)):
            self._say(Content(self._choice, text))
        if self.stops.matched:
            self.over = True

    def _on_open_call(self, start: CallStart) -> None:
        """A call that must fit its schema is guided from here if it is JSON.

        Any other format is left to the model, which writes it better than JSON, and is held until it can be checked.
        """
        if self._may_redo and self._must_fit(start.name):
            if (self._form and self._form.writes_json) or start.name not in self._functions:
                self._ask_again(start.mark)
        elif self._request.stream and self._call.length > HELD_CHARACTERS:
            self.flush()
            self._call.send()

    def _on_call(self, call: FunctionCall) -> None:
        assert self._call.start
        is_checked = self._is_strict(call.name) or (self._may_redo and self._must_fit(call.name))
        if is_checked and (mismatch := self._mismatch(call)):
            self._on_fault(mismatch, self._call.start.mark)
            return
        self.flush()
        self._call.send()
        self._call = OutgoingCall(self._choice, self._call.index + 1, self._say)
        self.over = self._request.parallel_tool_calls is False or self._request.named_tool is not None

    def _on_fault(self, reason: str, mark: int) -> None:
        assert self._reader
        text = self._reader.text_since(mark)
        if len(text) > _LONGEST_QUOTE:
            text = f"{text[: _LONGEST_QUOTE // 2]} [...] {text[-_LONGEST_QUOTE // 2 :]}"
        error = ToolCallError(f"the model wrote a broken tool call: {reason}; try again. It wrote: {text}")
        self._call.first_error = self._call.first_error or error
        if not self._may_redo:
            raise self._call.first_error
        self._ask_again(mark)

    def _ask_again(self, mark: int) -> None:
        assert self._reader
        name = self._call.name
        if name not in self._functions and not self._call.is_begun:
            name = next(iter(self._functions)) if len(self._functions) == 1 else None
        self.redo = Redo(name, self._reader.text_since(mark))

    def _mismatch(self, call: FunctionCall) -> str | None:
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

    def _must_fit(self, name: str) -> bool:
        return self._request.must_call or self._is_strict(name)

    @property
    def _may_redo(self) -> bool:
        return self._can_redo and not self._call.is_guided
