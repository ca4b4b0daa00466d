"""What a request's tools and `tool_choice` mean for steering it."""

from dataclasses import replace

from thinkcap.chat.request import Request
from thinkcap.models.model import Model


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
