"""What a tool's schema says of its parameters: enough to read values whose text does not show their type."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, reduce
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

# Schemas that are generated from code often name types as their language does.
_TYPE_ALIASES = {
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    "bool": "boolean",
    "dict": "object",
    "none": "null",
}
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
TYPES = {*_TYPE_OF.values(), "null"}


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "null")


def types_named(names: object) -> set[str]:
    """JSON Schema's names for one type or a list of them, such as `float` or `List[str]`."""
    words = {str(name).partition("[")[0].strip().lower() for name in _list(names) or [names]}
    return {_TYPE_ALIASES.get(word, word) for word in words}


def member_at(value: object, step: str) -> Any:
    """Follows one step of a reference's JSON pointer. None if it leads nowhere."""
    key = unquote(step).replace("~1", "/").replace("~0", "~")
    if isinstance(value, list) and key.isdecimal() and len(key) < 10:
        return value[int(key)] if int(key) < len(value) else None
    return _object(value).get(key)


class Parameters:
    """Any schema is taken, however malformed: what cannot be understood says nothing.

    The work is done at the first question, and is linear in the schema, however its parts refer to each other.
    """

    def __init__(self, schema: object = None) -> None:
        self._root = _object(schema)

    def declares(self, key: str) -> bool:
        return key in self._properties

    def requires(self, key: str) -> bool:
        return key in self._required

    def types(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        return self._types[key if self.declares(key) else None]

    @cached_property
    def _owners(self) -> list[Schema]:
        return self._reached([self._root])

    @cached_property
    def _required(self) -> set[str]:
        return {key for owner in self._owners for key in _list(owner.get("required")) if isinstance(key, str)}

    @cached_property
    def _properties(self) -> dict[str | None, list[Schema]]:
        """The schemas of each parameter. Those under None are for any other."""
        properties: dict[str | None, list[Schema]] = {}
        for owner in self._owners:
            for key, schema in [*_object(owner.get("properties")).items(), (None, owner.get("additionalProperties"))]:
                properties.setdefault(key, []).append(_object(schema))
        return properties

    @cached_property
    def _types(self) -> dict[str | None, set[str]]:
        """Each type goes up once from the schema that names it, to all those that refer to it or combine it."""
        schemas = self._reached(schema for each in self._properties.values() for schema in each)
        parents, types = defaultdict[int, list[Schema]](list), defaultdict[int, set[str]](set)
        for schema in schemas:
            for branch in self._branches(schema):
                parents[id(branch)].append(schema)
        pending = [(schema, name) for schema in schemas for name in _own_types(schema)]
        for schema, name in pending:
            if name not in types[id(schema)]:
                types[id(schema)].add(name)
                pending += [(parent, name) for parent in parents[id(schema)]]
        return {key: {name for schema in each for name in types[id(schema)]} for key, each in self._properties.items()}

    def _reached(self, schemas: Iterable[Schema]) -> list[Schema]:
        """These schemas and their branches at any depth, each once."""
        pending, reached = list(schemas), {}
        for schema in pending:
            if id(schema) not in reached:
                reached[id(schema)] = schema
                pending += self._branches(schema)
        return list(reached.values())

    def _branches(self, schema: Schema) -> Iterator[Schema]:
        """The schemas that one refers to or combines."""
        branches = [branch for word in ("anyOf", "oneOf", "allOf") for branch in _list(schema.get(word))]
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            branches.append(reduce(member_at, reference.split("/")[1:], self._root))
        return (branch for branch in branches if isinstance(branch, Mapping))


def _own_types(schema: Schema) -> set[str]:
    listed = [schema["const"]] if "const" in schema else _list(schema.get("enum"))
    types = TYPES & types_named(schema.get("type", "")) or set(map(type_of, listed))
    return types | {"null"} if schema.get("nullable") else types


def _object(value: object) -> Schema:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
