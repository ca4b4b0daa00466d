"""One choice's answer text, as events: content up to any stop string, and tool calls. No I/O."""

import secrets
import string
from collections.abc import Callable

import msgspec

from thinkcap.core import FinishReason, ToolCallError
from thinkcap.formats.calls.reader import Call, CallFormat, CallReader, MalformedCallError
from thinkcap.formats.calls.schemas import fits
from thinkcap.session.events import Content, ToolCall
from thinkcap.session.request import Request
from thinkcap.session.stops import Stops


class Answer:
    def __init__(
        self, request: Request, form: CallFormat | None, choice: int, say: Callable[[Content | ToolCall], None]
    ) -> None:
        self.over = False
        """Whether the turn must end here: at a stop string, or with all the calls that it may make."""
        self.stops = Stops(request.stop)
        self._request, self._choice, self._say = request, choice, say
        self._reader = CallReader(form, request.tools) if form and request.tools else None
        self._call_count = 0

    def feed(self, text: str) -> None:
        if self._reader is None:
            self._show(text)
            return
        self._take(lambda reader: reader.feed(text))
        self.over |= self._reader.calling and self._request.tool_choice == "none"

    def flush(self) -> None:
        """Let out what only looked like the start of a stop string."""
        if text := self.stops.flush():
            self._say(Content(self._choice, text))

    def finish(self, reason: FinishReason) -> FinishReason:
        self._take(lambda reader: reader.finish(cut_short=reason == "length"))
        self.flush()
        if self.over:
            reason = "stop"
        return "tool_calls" if self._call_count and reason == "stop" else reason

    def _take(self, read: Callable[[CallReader], list[str | Call]]) -> None:
        try:
            for piece in read(self._reader) if self._reader and not self.over else ():
                if isinstance(piece, str):
                    self._show(piece)
                elif not self.over and self._request.tool_choice != "none":
                    self._call(piece)
        except MalformedCallError as error:
            raise ToolCallError(f"the model wrote a broken tool call: {error}; try again") from None

    def _show(self, text: str) -> None:
        if not self.over and (text := self.stops.feed(text)):
            self._say(Content(self._choice, text))
        if self.stops.matched:
            self.over = True

    def _call(self, call: Call) -> None:
        for function in (tool["function"] for tool in self._request.tools):
            schema = function["parameters"]
            if function["name"] == call.name and function.get("strict") and not fits(call.arguments, schema, schema):
                raise MalformedCallError(f"its arguments do not fit the strict schema of {call.name}")
        try:
            arguments = msgspec.json.encode(call.arguments).decode()
        except UnicodeEncodeError:
            raise MalformedCallError("its arguments hold half of a character") from None
        self.flush()
        self._say(ToolCall(self._choice, self._call_count, arguments, new_call_id(), call.name))
        self._call_count += 1
        self.over = self._request.parallel_tool_calls is False or self._request.named_tool is not None


def new_call_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
