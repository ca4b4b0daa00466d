"""The little of JSON Schema that calls need: a parameter's type, and whether arguments fit a strict tool."""

from collections.abc import Mapping
from typing import Any

_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_DEEPEST = 64  # A schema may refer to itself.


def with_plain_types(tool: Mapping[str, Any]) -> dict[str, Any]:
    """The tool with each parameter's types spelled out, since the parser follows no reference."""
    function = tool["function"]
    root = _object(function.get("parameters"))
    typed = {name: {"type": _types(schema, root)} for name, schema in _object(root.get("properties")).items()}
    return {"function": {"name": function["name"], "parameters": {"properties": typed}}}


def fits(value: Any, schema: Any, root: Mapping[str, Any], depth: int = 0) -> bool:
    """Checks structure, types and enums. Bounds, patterns and formats are not checked."""
    if schema is False or depth > _DEEPEST:
        return False
    schema = _resolved(schema, root)
    if (choices := _choices(schema)) and not any(fits(value, choice, root, depth + 1) for choice in choices):
        return False
    if (named := _named_types(schema)) and not any(type(value) in _TYPES[name] for name in named):
        return False
    if (listed := _listed(schema)) and value not in listed:
        return False
    if isinstance(value, list):
        return all(fits(item, schema.get("items"), root, depth + 1) for item in value)
    if isinstance(value, dict):
        known, other = _object(schema.get("properties")), schema.get("additionalProperties")
        complete = all(str(name) in value for name in _list(schema.get("required")))
        return complete and all(fits(item, known.get(name, other), root, depth + 1) for name, item in value.items())
    return True


def _types(schema: Any, root: Mapping[str, Any]) -> list[str]:
    """Digits that may be a string stay one."""
    found: list[str] = []
    schemas = [_resolved(schema, root)]
    for each in schemas:
        listed = {type(value) for value in _listed(each)}
        found += _named_types(each) or [name for name, kinds in _TYPES.items() if listed.intersection(kinds)]
        found += ["null"] if each.get("nullable") else []
        schemas += [_resolved(choice, root) for choice in _choices(each)][: _DEEPEST - len(schemas)]
    if "string" in found:
        return [name for name in found if name in ("string", "null", "array", "object")]
    return found or ["array", "object", "string"]


def _resolved(schema: Any, root: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(reference := _object(schema).get("$ref"), str):
        return _object(schema)
    target = root
    for step in reference.split("/")[1:]:
        target = _object(target.get(step))
    return target


def _named_types(schema: Mapping[str, Any]) -> list[str]:
    return [name for name in _list(schema.get("type")) or [schema.get("type")] if str(name) in _TYPES]


def _listed(schema: Mapping[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _list(schema.get("enum"))


def _choices(schema: Mapping[str, Any]) -> list[Any]:
    return _list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"))


def _object(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
