"""The request's settings as a response repeats them. Open Responses requires each, whether it was sent or not."""

from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import Struct

from thinkcap.chat.request import Json

_Effort = Literal["none", "low", "medium", "high", "xhigh"]


class _Reasoning(Struct):
    effort: _Effort | None = None
    summary: Literal["concise", "detailed", "auto"] | None = None


class _Settings(Struct):
    """Where a sampling option was not sent, the server's own default is not known, so OpenAI's is given."""

    instructions: str | None = None
    max_output_tokens: int | None = None
    max_tool_calls: int | None = None
    metadata: Json = {}
    reasoning: _Reasoning | None = None
    temperature: float = 1
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    top_logprobs: int = 0
    parallel_tool_calls: bool = True
    service_tier: str = "default"
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    user: str | None = None


def repeated_settings(body: Json) -> Json:
    """The body's tools, `tool_choice` and `text` have been checked."""
    settings: Json = msgspec.to_builtins(_Settings())
    for name in settings.keys() & body.keys():
        with suppress(msgspec.ValidationError):  # A value that the specification does not know is not repeated.
            settings[name] = msgspec.to_builtins(getattr(msgspec.convert({name: body[name]}, _Settings), name))
    if settings["reasoning"] is None and isinstance(given := body.get("reasoning"), dict):
        with suppress(msgspec.ValidationError):
            settings["reasoning"] = msgspec.to_builtins(msgspec.convert(given | {"effort": None}, _Reasoning))
    choice = body.get("tool_choice", "auto")
    return settings | {
        "tools": [*map(_tool, body["tools"])],
        "tool_choice": {"mode": "auto"} | choice if isinstance(choice, dict) and "tools" in choice else choice,
        "text": _text(body.get("text", {})),
    }


def _tool(given: Json) -> Json:
    return dict.fromkeys(("description", "parameters", "strict")) | given if given["type"] == "function" else given


def _text(given: Json) -> Json:
    shape = given.get("format") or {"type": "text"}
    if shape["type"] == "json_schema":  # The specification allows only null for the schema itself.
        shape = {"name": "answer", "description": None} | shape | {"schema": None, "strict": bool(shape.get("strict"))}
    return {name: value for name, value in given.items() if value is not None} | {"format": shape}
