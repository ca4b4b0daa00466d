"""Rewrites a tool's schema as JSON Schema 2020-12.

Tools' schemas mix older drafts, OpenAPI 3.0 and the type names of programming languages, and few say which they follow.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from thinkcap.tools.schemas import TYPES, Schema, member_at, types_named

_HOLD_DATA = ("const", "enum", "default", "examples", "example", "dependentRequired")
_HOLD_NAMES = ("properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions")
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_OLD_DRAFT = re.compile(r"json-schema\.org/draft-0[0-7]/")
_COUNT_BESIDE_REFERENCE = ("$ref", "$id", "$anchor", "$defs", "definitions")
_URI_PUNCTUATION = "#/%:?=&+@$"
_ESCAPE = re.compile(r"(?P<class>\\[dswDSW])-|\\.")
_LARGE_COUNT = re.compile(r"\d\d,?\}")
_ATOM = re.compile(r"\[(?:\\.|[^\\\]])*\]|\\[pP](?:\{[^}]*\}|.)|\\.")
_HOLDS_ALL_LETTERS = re.compile(r"\[?[^\[]*\\[wWpP][^\[]*")


def standard_schema(root: object) -> Any:
    def rewrite(schema: object) -> object:
        if isinstance(schema, list):
            return [*map(rewrite, schema)]
        if not isinstance(schema, Mapping):
            return schema
        keywords = _standard_keywords(schema, root)
        for word, value in keywords.items():
            if word in _HOLD_NAMES and isinstance(value, Mapping):
                keywords[word] = {name: rewrite(each) for name, each in value.items()}
            elif word not in _HOLD_DATA:  # A reference may lead into an unknown keyword, such as `components`.
                keywords[word] = rewrite(value)
        if ignored := {word: keywords.pop(word) for word in list(keywords) if _is_ignored(word, schema, root)}:
            keywords["else"] = ignored  # With no `if` it checks nothing, but a pointer can still lead into it.
        if not _is_nullable(schema):
            return keywords
        identity = {"$id": keywords.pop("$id")} if "$id" in keywords else {}
        return identity | {"if": {"type": "null"}, "else": keywords}

    return rewrite(root)


def _standard_keywords(schema: Schema, root: object) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    for word, value in schema.items():
        match word, value:
            case "const", _:
                keywords[word] = value
            case (_, None) | ("$schema", str()) | ("required", bool()):
                pass  # Generators write null for a keyword that is not set, and draft 3 marks each required property.
            case "type", str() | list():
                if (types := types_named(value)) <= TYPES:  # Any value may be of a type that JSON does not have.
                    keywords[word] = sorted(types)
            case "exclusiveMinimum" | "exclusiveMaximum", bool():
                if value and (bound := schema.get(_EXCLUSIVE[word])) is not None:
                    keywords[word] = bound
            case "$id", str() if value.startswith("#"):
                keywords["$anchor"] = value[1:]
            case "$id" | "$ref", str():
                keywords[word] = quote(_moved(value, root), _URI_PUNCTUATION)
            case "pattern", str():
                keywords[word] = _standard_pattern(value)
            case "patternProperties", Mapping():
                keywords[word] = {_standard_pattern(pattern): each for pattern, each in value.items()}
            case _:
                keywords[word] = value
    return keywords


def _standard_pattern(pattern: str) -> str:
    if _LARGE_COUNT.search(pattern):
        pattern = _ATOM.sub(_compiled_once, pattern)
    # JavaScript takes the hyphen in `[\w-.]` for itself.
    return _ESCAPE.sub(lambda escape: rf"{escape['class']}\-" if escape["class"] else escape[0], pattern)


def _compiled_once(atom: re.Match[str]) -> str:
    """A class of all letters takes a millisecond to compile for each repeat, but only once if it has a lookahead."""
    return f"(?:(?={atom[0]}){atom[0]})" if _HOLDS_ALL_LETTERS.fullmatch(atom[0]) else atom[0]


def _moved(reference: str, root: object) -> str:
    """Ignored keywords and those of a nullable schema move under `else`, so a pointer through them has more steps."""
    if not reference.startswith("#/"):
        return reference
    steps, schema = ["#"], root
    for step in reference.split("/")[1:]:
        steps += ["else"] * (_is_nullable(schema) + _is_ignored(step, schema, root)) + [step]
        schema = member_at(schema, step)
    return "/".join(steps)


def _is_ignored(word: str, schema: object, root: object) -> bool:
    """Up to draft 7, a `$ref` takes the place of the keywords beside it."""
    has_reference = isinstance(member_at(schema, "$ref"), str)
    draft = str(member_at(root, "$schema")) if has_reference else ""
    return word not in _COUNT_BESIDE_REFERENCE and bool(_OLD_DRAFT.search(draft))


def _is_nullable(schema: object) -> bool:
    return isinstance(schema, Mapping) and schema.get("nullable") is True
