"""Renders a chat in the gateway, for upstreams with no route that does."""

from contextlib import suppress

import msgspec

from thinkcap.core.errors import FormatError
from thinkcap.gateway.errors import refusal
from thinkcap.gateway.model import Model
from thinkcap.gateway.request import Json, Request


def render(model: Model, request: Request) -> str:
    if model.format.template is None:
        raise FormatError(f"{model.name} has no chat template; use /v1/completions")
    for name in request.prompt_fields.keys() - {"add_generation_prompt", "continue_final_message", "documents"}:
        raise refusal(name, "is not taken by this upstream; leave it out")
    options: Json = {"add_generation_prompt": not request.prompt_fields.get("continue_final_message")}
    options |= request.template_options | request.prompt_fields | {"tools": request.tools or None}
    return model.format.template.render([*map(template_form, request.messages)], **options)


def template_form(message: Json) -> Json:
    """Templates expect text as one string, and a call's arguments as an object."""
    content = message.get("content") or ""
    if isinstance(content, list):
        content = "\n".join(str(part.get("text", "")) for part in content)
    calls = {"tool_calls": [*map(_parsed, message["tool_calls"])]} if message.get("tool_calls") else {}
    return {name: value for name, value in message.items() if value is not None} | {"content": content} | calls


def _parsed(call: Json) -> Json:
    with suppress(KeyError, TypeError, msgspec.DecodeError):
        function = call["function"]
        return call | {"function": function | {"arguments": msgspec.json.decode(function["arguments"] or "{}")}}
    return call
