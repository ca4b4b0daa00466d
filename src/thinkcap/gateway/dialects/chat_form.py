"""The pieces of a chat in the form of `Request`, for the dialects that spell them otherwise."""

from thinkcap.gateway.request import Json


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool(name: str, description: str | None, parameters: Json | None, strict: bool | None = None) -> Json:
    """Templates fail on a tool with no description or parameters."""
    schema = parameters or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": schema}
    return {"type": "function", "function": function | ({"strict": True} if strict else {})}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def result(call_id: str, content: str | list[Json]) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def schema_constraint(schema: Json, name: str = "answer") -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}}


def add_thought(messages: list[Json], text: str) -> None:
    turn = _assistant_turn(messages)
    turn["reasoning_content"] = "\n".join(filter(None, (turn.get("reasoning_content"), text)))


def add_text(messages: list[Json], parts: list[Json]) -> None:
    _assistant_turn(messages)["content"] += parts


def add_call(messages: list[Json], call_id: str, name: str, arguments: str) -> None:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    _assistant_turn(messages).setdefault("tool_calls", []).append(call)


def _assistant_turn(messages: list[Json]) -> Json:
    """All that the assistant says between two other messages is one turn."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]
