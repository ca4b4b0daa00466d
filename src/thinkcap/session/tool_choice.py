"""What a request's tools and `tool_choice` mean for steering it."""

from dataclasses import replace

from thinkcap.chat.request import Request
from thinkcap.models.model import Model

_LONGEST_CLOSE = 32  # In tokens.


def why_not_steered(model: Model, request: Request) -> str | None:
    if not request.tools or request.tool_choice == "none":
        return None
    if model.calls is None:
        return f"thinkcap cannot read the calls of {model.name}, since {model.why_no_calls}"
    return "a schema for the answer would rule out every call" if request.constraint else None


def as_prompted(request: Request) -> Request:
    """The session keeps the choice itself. A model that may call no tool is told of none."""
    tools = [] if request.tool_choice == "none" else request.tools
    return replace(request, tools=tools, tool_choice=None, parallel_tool_calls=None)


def banned_openers(model: Model, request: Request) -> tuple[int, ...]:
    if not request.tools or request.tool_choice != "none":
        return ()
    added = model.format.files.vocabulary.added
    return tuple(added[text] for text in map(str.encode, model.format.table.markers.tool_openers) if text in added)


def forced_tool(request: Request) -> str | None:
    """The tool that a forced call goes to, if the model has no choice."""
    return request.tool_names[0] if len(request.tools) == 1 else request.named_tool


def call_opening(model: Model, request: Request, closed_thought: list[int]) -> list[int]:
    """The tokens that begin a call, after what is missing of the close if the model has just ended a thought."""
    assert model.calls
    vocabulary, markers = model.format.files.vocabulary, model.format.table.markers
    text = model.calls.opening(forced_tool(request)).encode()
    if closed_thought:
        alphabet, end = model.format.table.alphabet, markers.end.encode()
        written = alphabet.to_bytes("".join(map(alphabet.spell_token, closed_thought[-_LONGEST_CLOSE:])))
        tail = (markers.tool_close or markers.close).encode().partition(end)[2]
        text = (tail + text).removeprefix(written.rpartition(end)[2])
    return vocabulary.encode(text)
