"""Calls as the model would write them, got from its chat template."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from thinkcap.chat.history import write_calls
from thinkcap.core import Markers
from thinkcap.formats.template import THOUGHT, THOUGHT_FIELDS, Message, Template
from thinkcap.tools.format import ID_STEM, TEXT, FunctionCall
from thinkcap.tools.schemas import type_of

NAME, OTHER_NAME, KEY, OTHER_KEY, VALUE, OTHER_VALUE = (f"zq{letter}qz" for letter in "GHIJKL")

_EXAMPLE = re.compile(r'(<[^<>\s]+>\s*)\{"name": [^\n]*"arguments": [^\n]*\}(\s*</[^<>\s]+>)')


def tools_for(calls: Sequence[FunctionCall]) -> list[dict[str, Any]]:
    def tool(call: FunctionCall) -> dict[str, Any]:
        types = {key: {"type": type_of(value), "description": ""} for key, value in call.arguments.items()}
        parameters = {"type": "object", "properties": types, "required": []}
        return {"type": "function", "function": {"name": call.name, "description": "A tool.", "parameters": parameters}}

    return [*map(tool, calls)]


def _call_turn(calls: Sequence[FunctionCall], content: str) -> Message:
    """An assistant's turn with a thought and these calls."""
    listed = [{"id": f"{ID_STEM}{n}", "type": "function", "function": call._asdict()} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": content, "tool_calls": listed, **dict.fromkeys(THOUGHT_FIELDS, THOUGHT)}


class Samples:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._prompt = template.sample(tools=tools_for([FunctionCall(NAME, {KEY: VALUE})]))

    @property
    def lists_tools(self) -> bool:
        return NAME in self._prompt

    @cached_property
    def taught_tags(self) -> tuple[str, str] | None:
        """What stands around a call, for a template that shows one in its instructions but renders none."""
        example = _EXAMPLE.search(self._prompt)
        return (example[1], example[2]) if example and not self.rendered([FunctionCall(NAME, {})]) else None

    def rendered(self, calls: Sequence[FunctionCall], content: str = "") -> str:
        turn = self._template.probe([_call_turn(calls, content)], False, tools=tools_for(calls))
        return turn if calls[0].name in turn else ""

    def written(self, calls: Sequence[FunctionCall], markers: Markers) -> str:
        """All that follows the close in a turn with these calls, or "" if the template does not show it."""
        if self.taught_tags:
            return write_calls(self.taught_tags, [call._asdict() for call in calls])
        head, name, rest = self.rendered(calls).partition(calls[0].name)
        if markers.end in head:
            head, known = head.rpartition(markers.end)[2], (markers.tool_close or "").partition(markers.end)[2]
        else:
            known = self._template.prompt()
        return head.removeprefix(TEXT.common_start(head, known)) + name + rest
