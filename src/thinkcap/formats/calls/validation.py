"""Checks a call's arguments against its tool's schema, with `jsonschema`.

A schema comes from a client, and the check runs on the event loop. So no reference is fetched, and the work is bounded.
"""

import json
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import regex

from thinkcap.core import ThinkcapError
from thinkcap.formats.calls.schemas import type_named

_CPU_SECONDS = 0.25
_CPU_SECONDS_PER_CHARACTER = 2e-5  # Of the arguments. A long list of digits takes about a third of that.
_DEEPEST = 150  # Keywords within keywords. At Python's own limit, the library's Rust parts panic.
_MOST_REPEATS = 50_000  # `regex` unrolls counted repeats when it compiles them.
_LONGEST_MESSAGE = 200

Keyword = Callable[[Any, Any, Any, Any], Iterator[Any] | None]


class SchemaError(ThinkcapError):
    """The schema itself is at fault, so no arguments can be checked against it."""


def find_mismatch(arguments: object, schema: object) -> str | None:
    """What is wrong with the arguments, or None if they fit."""
    import jsonschema
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    limits = _Limits(_CPU_SECONDS + _CPU_SECONDS_PER_CHARACTER * len(json.dumps(arguments)))
    try:
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)  # type: ignore[arg-type]
        validator = jsonschema.validators.extend(draft, limits.keywords(draft.VALIDATORS))  # type: ignore[no-untyped-call]
        error = next(validator(_prepared(schema), registry=Registry()).iter_errors(arguments), None)
    except Unresolvable as cause:
        raise SchemaError(f"it refers to {cause.ref!r:.80}, which is not in it; put that under $defs") from None
    except RecursionError:
        raise SchemaError("it nests too deep, or refers to itself without end") from None
    except TimeoutError:
        raise SchemaError("it takes too long to check; simplify its patterns and references") from None
    except SchemaError:
        raise
    except Exception as cause:  # The library trusts a schema's shape, and fails in many ways on a wrong one.
        raise SchemaError(f"it is not valid JSON Schema ({cause!s:.80})") from None
    return None if error is None else f"{error.json_path}: {error.message}"[:_LONGEST_MESSAGE]


def _prepared(schema: object) -> Any:
    """The same schema, in a form that leads the library down no path without limits."""
    text = json.dumps(schema)
    if '"unevaluatedProperties"' in text and '"patternProperties"' in text:  # It would match those with `re`.
        raise SchemaError("it has both unevaluatedProperties and patternProperties; use additionalProperties")

    def prepare(members: dict[str, Any]) -> dict[str, Any]:
        # Where a part names its draft, the library goes back to its own validator.
        keys = [key for key, value in members.items() if key != "$schema" or not isinstance(value, str)]
        # These follow references by themselves, so `$ref` must find an endless one first.
        return {key: members[key] for key in sorted(keys, key=lambda key: key.startswith("unevaluated"))}

    return json.loads(text, object_hook=prepare)


class _Limits:
    """Keywords bounded in time and depth. Those that match patterns are replaced, since `re` cannot be stopped."""

    def __init__(self, seconds: float) -> None:
        self._end, self._depth = time.thread_time() + seconds, 0

    def keywords(self, own: dict[str, Keyword]) -> dict[str, Keyword]:
        from jsonschema import ValidationError

        def named_type(validator: Any, names: Any, value: Any, schema: Any) -> Iterator[Any] | None:
            return own["type"](
                validator, [*map(type_named, names if isinstance(names, list) else [names])], value, schema
            )

        def pattern(validator: Any, expression: str, value: Any, schema: Any) -> Iterator[Any]:
            if isinstance(value, str) and not self._matches(expression, value):
                yield ValidationError(f"{value!r:.80} does not match {expression!r}")

        def pattern_properties(validator: Any, schemas: Any, value: Any, schema: Any) -> Iterator[Any]:
            for key in value if isinstance(value, dict) else ():
                for expression in schemas:
                    if self._matches(expression, key):
                        yield from validator.descend(value[key], schemas[expression], path=key)

        def additional_properties(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any] | None:
            if isinstance(value, dict):
                expressions = schema.get("patternProperties", ())
                value = {
                    key: item for key, item in value.items() if not any(self._matches(e, key) for e in expressions)
                }
            return own["additionalProperties"](validator, rule, value, {"properties": schema.get("properties", {})})

        def unique_items(validator: Any, wanted: Any, value: Any, schema: Any) -> Iterator[Any]:
            """The library compares each pair of objects."""
            if (
                wanted
                and isinstance(value, list)
                and len({json.dumps(item, sort_keys=True) for item in value}) < len(value)
            ):
                yield ValidationError("its items are not unique")

        replaced: dict[str, Keyword] = {
            "type": named_type,
            "pattern": pattern,
            "patternProperties": pattern_properties,
            "additionalProperties": additional_properties,
            "uniqueItems": unique_items,
        }
        return {name: self._bounded(keyword) for name, keyword in (own | replaced).items()}

    def _bounded(self, keyword: Keyword) -> Keyword:
        def bounded(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
            self._seconds_left()
            if self._depth > _DEEPEST:
                raise RecursionError
            self._depth += 1
            try:
                yield from keyword(validator, rule, value, schema) or ()
            finally:
                self._depth -= 1

        return bounded

    def _matches(self, expression: str, text: str) -> bool:
        of_groups = math.prod(max(int(count), 1) for count in regex.findall(r"\)\{(\d+)", expression))
        if of_groups * sum(map(int, regex.findall(r"(?<!\))\{(\d+)", expression)), len(expression)) > _MOST_REPEATS:
            raise TimeoutError
        return regex.search(expression, text, timeout=self._seconds_left()) is not None

    def _seconds_left(self) -> float:
        if (left := self._end - time.thread_time()) <= 0:
            raise TimeoutError
        return left
