"""The cells that make a row a real job: a conversation, a schema and tools, as in OpenAI's chat API.

Data sets also have columns of these names that hold something else, such as a database's schema. Those are left alone.
"""

import json
from collections.abc import Iterable
from typing import Any

from thinkcap.session import chat_form
from thinkcap.session.request import Json, Request, Thinking
from thinkcap.tuning.rows import Row

_SCHEMA_KEYWORDS = {"type", "properties", "enum", "anyOf", "oneOf", "allOf", "$ref"}


def messages_in(row: Row, column: str) -> list[Json]:
    """The conversation in a question's cell, or nothing. Under any other name than `messages`, text stays text."""
    if not (messages := _objects(_json_cell(row, column) if column == "messages" else row.cells[column])):
        return []
    chat_form.read_as(messages, chat_form.Messages, "a message")
    if Request(None, Thinking(), messages).has_media:
        raise ValueError("the messages hold an image or a file, and only text can be branched; leave the row out")
    if not any(message["role"] == "user" for message in messages):
        raise ValueError("the messages hold none from the user")
    return messages


def schema_in(row: Row) -> Json | None:
    if wanted := _json_cell(row, "responseformat"):
        if not isinstance(wanted, dict) or wanted.get("type") not in ("text", "json_object", "json_schema"):
            raise ValueError("the type of response_format must be text, json_object or json_schema")
        if wanted["type"] != "json_schema":
            return {"type": "object"} if wanted["type"] == "json_object" else None
        if not isinstance(named := wanted.get("json_schema"), dict) or not isinstance(named.get("schema"), dict):
            raise ValueError("response_format has no json_schema.schema")
        return dict(named["schema"])
    schema = _json_cell(row, "schema") or _json_cell(row, "jsonschema")
    return schema if isinstance(schema, dict) and schema.keys() & _SCHEMA_KEYWORDS else None


def tools_in(row: Row) -> list[Json]:
    """A bare function is taken too."""
    tools = _objects(_json_cell(row, "tools"))
    return chat_form.read_tools([tool if "function" in tool else {"function": tool} for tool in tools])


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


def _objects(cell: Any) -> list[Json]:
    """A copy in JSON's own types, if the cell is a list of objects."""
    is_objects = isinstance(cell, list) and all(isinstance(item, dict) for item in cell)
    return list(json.loads(json.dumps(cell))) if is_objects else []


def _json_cell(row: Row, name: str) -> Any:
    """The cell's object or array, which a CSV file and many data sets hold as text."""
    cell = row.cells.get(name)
    text = cell if isinstance(cell, str) else json.dumps(cell)
    if not text.lstrip().startswith(("{", "[")):
        return None
    try:
        return json.loads(text, strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the {name} cell is not valid JSON ({error}); mend it, or rename the column") from None
