"""What a tool's schema says of its parameters: enough to read values whose text does not show their type."""

from collections.abc import Mapping
from typing import Any

# Schemas that are generated from code often name types as their language does.
TYPE_ALIASES = {
    **dict.fromkeys(("str", "text"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("list", "tuple", "set"), "array"),
    "bool": "boolean",
    "dict": "object",
    "none": "null",
}
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
_TYPES = {*_TYPE_OF.values(), "null"}
_MOST_BRANCHES = 64  # A schema may refer to itself.


def type_of(value: object) -> str:
    return _TYPE_OF.get(type(value), "null")


def type_named(name: object) -> str:
    """JSON Schema's name for a type such as `float` or `List[str]`."""
    word = str(name).partition("[")[0].strip().lower()
    return TYPE_ALIASES.get(word, word)


class Parameters:
    """Any schema is taken, however malformed: what cannot be understood says nothing."""

    def __init__(self, schema: object = None) -> None:
        self._root = _object(schema)
        self._branches = self._branches_of(schema)

    def declares(self, key: str) -> bool:
        return any(key in _object(branch.get("properties")) for branch in self._branches)

    def requires(self, key: str) -> bool:
        return any(key in _list(branch.get("required")) for branch in self._branches)

    def types(self, key: str) -> set[str]:
        """Empty if the schema does not say."""
        found: set[str] = set()
        for owner in self._branches:
            schema = _object(owner.get("properties")).get(key, owner.get("additionalProperties"))
            for branch in self._branches_of(schema):
                listed = [branch["const"]] if "const" in branch else _list(branch.get("enum"))
                named = _TYPES.intersection(map(type_named, _list(branch.get("type")) or [branch.get("type", "")]))
                found |= named or set(map(type_of, listed))
                found |= {"null"} if branch.get("nullable") else set()
        return found

    def _branches_of(self, schema: object) -> list[Mapping[str, Any]]:
        """The schema, and those that it refers to or combines."""
        branches = [_object(schema)]
        for branch in branches:
            others = [other for word in ("anyOf", "oneOf", "allOf") for other in _list(branch.get(word))]
            if isinstance(reference := branch.get("$ref"), str) and reference.startswith("#"):
                others.append(self._resolved(reference))
            branches += map(_object, others[: _MOST_BRANCHES - len(branches)])
        return branches

    def _resolved(self, reference: str) -> Mapping[str, Any]:
        target = self._root
        for step in reference.split("/")[1:]:
            target = _object(target.get(step))
        return target


def _object(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
