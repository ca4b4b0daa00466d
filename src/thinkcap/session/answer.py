"""One choice's answer text, as events: content up to any stop string, and tool calls. No I/O."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence

from thinkcap.chat.events import Content, ToolCallDelta
from thinkcap.chat.request import Request
from thinkcap.core import FinishReason
from thinkcap.tools.format import CallFormat
from thinkcap.tools.repair import CallRepair


class Answer:
    def __init__(
        self,
        request: Request,
        form: CallFormat | None,
        choice: int,
        say: Callable[[Content | ToolCallDelta], None],
        can_rewrite: bool = False,
        default_stop: Sequence[str] = (),
        turn_ends: Sequence[str] = (),
    ) -> None:
        self.stops = Stops([*(request.stop or default_stop), *turn_ends])
        self._turn_end = Stops([*turn_ends])  # It sees all of the text, since a tag after a call is never content.
        self.repair = CallRepair(request, form, choice, can_rewrite)
        self._choice, self._say = choice, say

    @property
    def over(self) -> bool:
        """Whether the turn must end here: at a stop string, or with all the calls that it may make."""
        return self.repair.over or bool(self.stops.matched or self._turn_end.matched)

    def feed(self, text: str) -> None:
        self._turn_end.feed(text)
        self._send(self.repair.feed(text))

    def flush(self) -> None:
        """Let out what only looked like the start of a stop string."""
        if text := self.stops.flush():
            self._say(Content(self._choice, text))

    def finish(self, reason: FinishReason) -> FinishReason:
        self._send(self.repair.finish(cut_short=reason == "length"))
        self.flush()
        if self.over:
            reason = "stop"
        return "tool_calls" if self.repair.has_called and reason == "stop" else reason

    def _send(self, pieces: Iterator[str | ToolCallDelta]) -> None:
        """Nothing after a stop string is read, so a faulty call there is no error."""
        while not self.stops.matched and (piece := next(pieces, None)) is not None:
            if not isinstance(piece, str):
                self.flush()
                self._say(piece)
            elif text := self.stops.feed(piece):
                self._say(Content(self._choice, text))


class Stops:
    """Stop strings, matched in the answer only and across any split."""

    def __init__(self, strings: list[str]) -> None:
        self.matched: str | None = None
        self._strings = sorted(filter(None, strings))
        self._longest = max(map(len, strings), default=0)
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._strings or self.matched:
            return "" if self.matched else text
        text = self._held + text
        # The first to be complete wins, as it would if the text came a character at a time.
        found = [((at := text.find(string)) + len(string), at, string) for string in self._strings if string in text]
        if found:
            _, at, self.matched = min(found)
            self._held = ""
            return text[:at]
        self._held = self._unfinished(text)
        return text[: len(text) - len(self._held)]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _unfinished(self, text: str) -> str:
        """The longest end of `text` that begins a stop string. Each place that fails is let out, so it fails once."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            at = bisect_left(self._strings, end := text[start:])
            if at < len(self._strings) and self._strings[at].startswith(end):
                return end
        return ""
