"""The cells that make a row a real job: a conversation, a schema and tools, as in OpenAI's chat API.

Data sets also have columns of these names that hold something else, such as a database's schema. Those are left out.
"""

import json
from collections.abc import Iterable
from typing import Any

from thinkcap.chat import form
from thinkcap.chat.request import Json, Request, Thinking
from thinkcap.tuning.cells import Cells

CONVERSATION_NAMES = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_SCHEMA_KEYWORDS = {"type", "properties", "enum", "anyOf", "oneOf", "allOf", "$ref"}


def messages_in(cell: Any, column: str) -> list[Json]:
    """The conversation in a question's cell, or nothing. Under a name such as `question`, text stays text."""
    if not (messages := _objects(_json_in(cell, column) if column in CONVERSATION_NAMES else cell)):
        return []
    messages = [*map(_from_sharegpt, messages)]
    form.read_as(messages, form.Messages, "a message")
    if Request(None, Thinking(), messages).has_media:
        raise ValueError("the messages hold an image or a file, and only text can be branched; leave the row out")
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("the messages hold none from the user")
    return messages


def with_system(prompt: str | list[Json], system: str | None) -> list[Json]:
    """Returns the prompt as messages, and adds `system` unless it has a system message already."""
    own = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system and own[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": system}, *own]
    return own


def take_schema(cells: Cells) -> Json | None:
    if wanted := _json_in(cells.get("responseformat"), "response_format"):
        cells.pop("responseformat")
        return _from_response_format(wanted)
    for key in ("schema", "jsonschema"):
        if isinstance(schema := _json_in(cells.get(key), key), dict) and schema.keys() & _SCHEMA_KEYWORDS:
            cells.pop(key)
            return schema
    return None


def read_schema(text: str) -> Json:
    """A JSON Schema, which may be wrapped as OpenAI's `response_format`."""
    schema = json.loads(text)
    if isinstance(schema, dict) and schema.get("type") in ("json_object", "json_schema"):
        schema = _from_response_format(schema)
    if not isinstance(schema, dict) or not schema.keys() & _SCHEMA_KEYWORDS:
        raise ValueError("it has no keyword such as type or properties")
    json.dumps(schema, ensure_ascii=False, allow_nan=False).encode()  # Python reads more than can be sent.
    return schema


def _from_response_format(wanted: Any) -> Json | None:
    if not isinstance(wanted, dict) or wanted.get("type") not in ("text", "json_object", "json_schema"):
        raise ValueError("the type of response_format must be text, json_object or json_schema")
    if wanted["type"] != "json_schema":
        return {"type": "object"} if wanted["type"] == "json_object" else None
    if not isinstance(named := wanted.get("json_schema"), dict) or not isinstance(named.get("schema"), dict):
        raise ValueError("response_format has no json_schema.schema")
    return dict(named["schema"])


def take_tools(cells: Cells) -> list[Json]:
    """Takes the row's tools, which may be in OpenAI's form or bare functions."""
    if tools := _objects(_json_in(cells.get("tools"), "tools")):
        cells.pop("tools")
    return form.read_tools([tool if "function" in tool else {"function": tool} for tool in tools])


def answer_in(message: Json) -> Any:
    """What an assistant's message says, or the calls that it makes."""
    functions = [call["function"] for call in message.get("tool_calls") or []]
    try:
        return calls_as_text((call["name"], call["arguments"]) for call in functions) or message.get("content")
    except (KeyError, ValueError):
        raise ValueError("each of the last message's tool_calls needs arguments in JSON") from None


def calls_as_text(calls: Iterable[tuple[str, Any]]) -> str:
    """Names and arguments as they are graded: a JSON object for one call, and an array for several."""
    written = [
        {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
        for name, arguments in calls
    ]
    return json.dumps(written[0] if len(written) == 1 else written, ensure_ascii=False) if written else ""


def _from_sharegpt(message: Json) -> Json:
    if "role" in message or not isinstance(speaker := message.get("from"), str):
        return message
    return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": message.get("value")}


def _objects(cell: Any) -> list[Json]:
    """Copies a list of objects into JSON's own types. Any other cell gives an empty list."""
    is_objects = isinstance(cell, list) and all(isinstance(item, dict) for item in cell)
    return list(json.loads(json.dumps(cell))) if is_objects else []


def _json_in(cell: Any, name: str) -> Any:
    """The cell's object or array, which a CSV file and many data sets hold as text."""
    text = cell if isinstance(cell, str) else json.dumps(cell)
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {name} cell is not valid JSON ({error}); mend it, or rename the column") from None
