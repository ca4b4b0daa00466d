"""For replies that cannot show a call until all of its arguments have come."""

from dataclasses import replace

import msgspec

from thinkcap.chat.events import Finish, ToolCallDelta
from thinkcap.chat.request import Json
from thinkcap.gateway.errors import HttpError


class HeldCalls:
    """The pieces of one choice's calls."""

    def __init__(self) -> None:
        self._pieces: dict[int, list[ToolCallDelta]] = {}

    def __contains__(self, piece: ToolCallDelta) -> bool:
        return piece.index in self._pieces

    def add(self, piece: ToolCallDelta) -> None:
        self._pieces.setdefault(piece.index, []).append(piece)

    def whole(self) -> list[ToolCallDelta]:
        return [replace(run[0], arguments="".join(each.arguments for each in run)) for run in self._pieces.values()]


def parsed_arguments(text: str, finish: Finish) -> Json | None:
    """Parses a call's arguments. Returns None for a call that `max_tokens` cut short."""
    try:
        return msgspec.json.decode(text or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):  # An upstream's own parser hands over whatever the model wrote.
        if finish.reason == "length":
            return None
        raise HttpError("the model wrote a tool call whose arguments are not an object; try again", 502) from None
