"""The markers that a tokenizer declares in its `response_template`."""

import re
from collections.abc import Mapping
from typing import Any

from thinkcap.formats.probing import Block
from thinkcap.formats.text import is_about_thought

_PADDING = re.compile(r"\A(?:\\[sn][*?]|\^)+|(?:\\[sn][*?]|\$)+\Z")
_LITERAL = re.compile(r"(?:\\[^\w]|\\n|[^\\.^$*+?()\[\]{}|])+")


class ResponseTemplate:
    def __init__(self, declared: object) -> None:
        self._declared = _as_mapping(declared)
        self._fields = {name: _as_mapping(field) for name, field in _as_mapping(self._declared.get("fields")).items()}

    def block(self) -> Block | None:
        for field in (field for name, field in self._fields.items() if is_about_thought(name)):
            for start, end in zip(_literals(field, "open"), _literals(field, "close"), strict=False):
                return Block(start, end)
        return None

    def headers(self) -> tuple[str, ...]:
        return _literals(self._declared, "start_anchor")

    def tool_calls(self) -> Mapping[str, Any]:
        return self._fields.get("tool_calls", {})

    def tool_openers(self) -> tuple[str, ...]:
        return _literals(self.tool_calls(), "open")


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _literals(spec: Mapping[str, Any], key: str) -> tuple[str, ...]:
    """The texts given under `key`, or under `key_pattern` if that is only escaped text."""
    given = spec.get(key)
    pattern = _PADDING.sub("", str(spec.get(f"{key}_pattern") or ""))
    if _LITERAL.fullmatch(pattern):
        given = re.sub(r"\\(.)", lambda match: "\n" if match[1] == "n" else match[1], pattern)
    texts = given if isinstance(given, list) else [given]
    return tuple(text.strip() for text in texts if isinstance(text, str) and text.strip())
