"""The tools of a request to the Responses API, which its history may load, add and remove."""

from typing import Annotated

from msgspec import Meta, Struct

from thinkcap.chat import form
from thinkcap.chat.history import LONGEST_NAME
from thinkcap.chat.request import Json
from thinkcap.core import refusal
from thinkcap.gateway.dialects import custom_tools

SEARCH = "tool_search"
_MOST_SEARCHED = 1_000_000  # Tools, over all the references to a namespace.


class Tool(Struct):
    """A definition, or a reference to one."""

    type: str
    name: Annotated[str, Meta(max_length=LONGEST_NAME)] = ""
    namespace: Annotated[str, Meta(max_length=LONGEST_NAME)] | None = None
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: custom_tools.Grammar | None = None
    tools: "list[Tool]" = []
    execution: str | None = None
    defer_loading: bool | None = None

    @property
    def flat_name(self) -> str:
        return SEARCH if self.type == SEARCH else flat_name(self.namespace, self.name)

    @property
    def is_hosted(self) -> bool:
        """Only OpenAI could run it, so the model is not told of it."""
        return self.type not in ("function", "custom", "namespace") and (self.type, self.execution) != (
            SEARCH,
            "client",
        )

    def as_function(self) -> Json:
        if self.type == "custom":
            return custom_tools.as_function(self.flat_name, self.description, self.format)
        return form.tool(self.flat_name, self.description, self.parameters, self.strict)


class _Entry(Struct):
    definition: Tool | None = None
    reference: Tool | None = None


class ToolUpdate(Struct):
    add: list[_Entry] = []
    remove: list[Tool] = []
    replace: list[_Entry] | None = None


class Tools:
    def __init__(self, declared: list[Tool]) -> None:
        self.by_name: dict[str, Tool] = {}  # By the name that the model sees.
        self._searched = 0
        self._offered = set(self._define(declared))
        if SEARCH in self.by_name:  # Without it, a deferred tool could never be loaded.
            self._offered -= {name for name, tool in self.by_name.items() if tool.defer_loading}

    def functions(self) -> list[Json]:
        return [tool.as_function() for name, tool in self.by_name.items() if name in self._offered]

    def load(self, tools: list[Tool]) -> list[str]:
        """Returns their names."""
        self._offered.update(names := self._define(tools))
        return names

    def update(self, change: ToolUpdate) -> None:
        if change.replace is not None:
            self._offered = set()
        for reference in change.remove:
            self._offered.difference_update(self._meant_by(reference))
        for entry in (*change.add, *(change.replace or ())):
            if entry.definition:
                self.load([entry.definition])
            elif entry.reference:
                self._offered.update(self._meant_by(entry.reference))

    def _meant_by(self, reference: Tool) -> list[str]:
        if reference.type != "namespace":
            return [reference.flat_name]
        self._searched += len(self.by_name)
        if self._searched > _MOST_SEARCHED:
            raise refusal("input", "switches namespaces of tools on and off too often; shorten the history")
        return [name for name, tool in self.by_name.items() if tool.namespace == reference.name]

    def _define(self, tools: list[Tool], namespace: str | None = None) -> list[str]:
        names = []
        for tool in tools:
            if tool.type == "namespace":
                names += self._define(tool.tools, tool.name)
            elif not tool.is_hosted:
                tool.namespace = namespace
                self.by_name[tool.flat_name] = tool
                names.append(tool.flat_name)
        return names


def flat_name(namespace: str | None, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name
