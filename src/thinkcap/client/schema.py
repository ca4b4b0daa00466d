"""The schema of an answer, and the answer as it reads under it."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

from thinkcap.chat.request import Json
from thinkcap.client.reply import Reply
from thinkcap.core import ThinkcapError, refusal


class PydanticClass(Protocol):
    def model_json_schema(self) -> Json: ...

    def model_validate_json(self, text: str, /) -> Any: ...


class SchemaError(ThinkcapError):
    """An answer under a schema is cut short, is not JSON, or is refused by its class. `reply` is what came."""

    def __init__(self, message: str, reply: Reply | None = None) -> None:
        super().__init__(message)
        self.reply = reply


class Schema:
    def __init__(self, given: Json | PydanticClass) -> None:
        self._read: Callable[[str], Any]
        if isinstance(given, dict):
            self.json, self._read = given, json.loads
        elif hasattr(given, "model_json_schema"):
            self.json, self._read = given.model_json_schema(), given.model_validate_json
        else:
            raise refusal("schema", f"must be a JSON schema as a dict, or a pydantic 2 class; got {given!r:.100}")

    def parse(self, reply: Reply) -> Reply:
        """Fills in `parsed`. A turn that calls tools has no answer yet."""
        ran_out = reply.finish_reason == "length"
        if reply.tool_calls and not ran_out:
            return reply
        cut_short = "the JSON ran out of tokens; raise max_tokens or answer_tokens, or lower the budget"
        if ran_out and reply.content[-1:].isdigit():  # Only a number can be cut short and still be JSON.
            raise SchemaError(cut_short, reply)
        try:
            return replace(reply, parsed=self._read(reply.content))
        except ValueError as error:
            raise SchemaError(
                cut_short if ran_out else f"the answer does not fit the schema: {error}", reply
            ) from error
