"""A chat in the form of `Request`, which is OpenAI's: checks on it, and its pieces for those who spell it otherwise."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from thinkcap.chat.request import Json
from thinkcap.core import RequestError, refusal

T = TypeVar("T")

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Struct):
    function: _Function
    type: Literal["function"] = "function"


class Message(Struct):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[Json] | None = None  # Whatever a model once wrote; `history` mends them.


Messages: Any = Annotated[list[Message], Meta(min_length=1)]


def read_as(value: object, kind: type[T], where: str = "the request", strict: bool = True) -> T:
    try:
        return msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise RequestError(f"{where} is malformed: {error}") from None


def read_tools(tools: Sequence[Json]) -> list[Json]:
    return [read_tool(each, f"tools[{number}]") for number, each in enumerate(tools)]


def read_tool(given: Json, where: str) -> Json:
    return tool(*msgspec.structs.astuple(read_as(given, Tool, where).function))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def plain_part(part: Json | str) -> Json:
    """Servers take text and images in several forms. Any other part is left for them to read."""
    if isinstance(part, str):
        return text_part(part)
    kind, image = part.get("type"), part.get("image_url")
    if kind in ("input_text", "output_text", None) and "text" in part:
        return text_part(part["text"])
    if kind in ("image_url", "input_image", None) and image:
        return part | (image_part(image) if isinstance(image, str) else {"type": "image_url"})
    return part


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    """Templates fail on a tool with no description or parameters."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def allowed(tools: list[Json], names: Iterable[str]) -> list[Json]:
    """A model that may not call a tool is not told of it."""
    wanted = set(names)
    if unknown := wanted - {each["function"]["name"] for each in tools}:
        raise refusal("tool_choice", f"allows {min(unknown)!r:.100}, which is not in tools; add it there")
    return [each for each in tools if each["function"]["name"] in wanted]


def result(call_id: str, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def schema_constraint(schema: Json, name: str = "answer") -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}


def schema_in(fields: Json) -> Json | None:
    """The JSON schema of `response_format`, for upstreams that spell it their own way."""
    wanted = fields.get("response_format")
    if wanted is None:
        return None
    kind = wanted.get("type") if isinstance(wanted, dict) else None
    holder = wanted.get("json_schema", wanted) if kind in ("json_object", "json_schema") else None
    schema = holder.get("schema", {"type": "object"}) if isinstance(holder, dict) else None
    if not isinstance(schema, dict):
        raise refusal("response_format", "must be of type text, json_object, or json_schema with a schema")
    return schema


def with_ending(message: Json, words: str) -> Json:
    """The message with one more paragraph, unless it ends in that one already."""
    content, ending = message.get("content") or "", f"\n\n{words}"
    if isinstance(content, str):
        return message if content.endswith(ending) else message | {"content": content + ending}
    return message if content[-1] == text_part(ending) else message | {"content": [*content, text_part(ending)]}


def add_thought(messages: list[Json], text: str) -> None:
    _assistant_turn(messages).setdefault("reasoning_content", []).append(text)  # `history` joins them.


def add_text(messages: list[Json], parts: list[Json]) -> None:
    _assistant_turn(messages)["content"] += parts


def add_call(messages: list[Json], call_id: str, name: str, arguments: object) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    _assistant_turn(messages).setdefault("tool_calls", []).append(call)


def _assistant_turn(messages: list[Json]) -> Json:
    """All that the assistant says between two other messages is one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def merged(*layers: Json) -> Json:
    """A later field replaces an earlier one, but two objects are joined."""
    result: Json = {}
    for layer in layers:
        for name, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(name), dict)
            result[name] = result[name] | value if both else value
    return result
