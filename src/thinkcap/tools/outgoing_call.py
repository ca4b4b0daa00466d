"""A tool call on its way to the client, over each attempt that the model makes at it."""

import secrets
import string
from collections.abc import Iterator

from thinkcap.chat.events import ToolCallDelta
from thinkcap.core import ToolCallError
from thinkcap.tools.reader import CallStart


class OutgoingCall:
    """What has been sent cannot be taken back, so a later attempt must begin with the same text."""

    def __init__(self, choice: int, index: int) -> None:
        self.choice, self.index = choice, index
        self.name: str | None = None
        self.start: CallStart | None = None  # Of this attempt.
        self.is_guided = False  # Only one attempt is, and it is the last.
        self.first_error: ToolCallError | None = None
        self.length = 0  # Of this attempt's arguments so far.
        self._held: list[str] = []
        self._sent: list[str] = []
        self._sent_earlier = ""

    @property
    def is_begun(self) -> bool:
        """Whether the client has any of it."""
        return bool(self._sent)

    def begin_attempt(self, start: CallStart) -> None:
        self.start, self.name = start, start.name
        self.length, self._held, self._sent_earlier = 0, [], "".join(self._sent)

    def add(self, text: str) -> None:
        repeated = self._sent_earlier[self.length : self.length + len(text)]
        if not text.startswith(repeated):
            assert self.first_error
            raise self.first_error
        self.length += len(text)
        self._held.append(text[len(repeated) :])

    def release(self) -> Iterator[ToolCallDelta]:
        text, self._held = "".join(self._held), []
        if text:
            call_id, name = (None, None) if self._sent else (new_call_id(), self.name)
            self._sent.append(text)
            yield ToolCallDelta(self.choice, self.index, text, call_id, name)


def new_call_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
