"""Arguments checked against a client's schema, and what a schema says of their types."""

import os
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import reduce
from itertools import count
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from thinkcap.chat.request import Request, Thinking
from thinkcap.tools import validation
from thinkcap.tools.format import CallFormat
from thinkcap.tools.repair import CallRepair
from thinkcap.tools.schemas import Parameters
from thinkcap.tools.validation import SchemaError, find_mismatch

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
TEXT = {"type": "string"}
NODE = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    "patternProperties": {"^x-": {"type": "string", "pattern": r"^\d+$"}},
    "required": ["n"],
    "additionalProperties": False,
}
GROUP = "[0-9a-fA-F]{1,4}"
IPV6 = "|".join([f"({GROUP}:){{7}}{GROUP}", *(f"({GROUP}:){{1,{7 - n}}}(:{GROUP}){{1,{n}}}" for n in range(1, 7))])


class Order(BaseModel):
    buyer: Annotated[str, Field(pattern=r"^\w+$")]
    price: Decimal
    size: tuple[int, Literal["cm", "in"]]
    parts: list["Order"] | None = None


ORDER = {"buyer": "José", "price": "1.50", "size": [2, "cm"]}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def doubling(word, last, levels=40):
    """Each level has the next one twice."""
    return {"$defs": {**{str(n): {word: [ref(n + 1)] * 2} for n in range(levels)}, str(levels): last}, **ref(0)}


def nested(wrap, inner, levels):
    return reduce(lambda each, _: wrap(each), range(levels), inner)


FITS = {
    "recursion": (NODE, {"n": 1.0, "next": {"n": 2, "next": None}}, {"n": 1, "next": {"n": 0}}),
    "a pattern for keys": (NODE, {"n": 1, "x-a": "12"}, {"n": 1, "x-a": "1a"}),
    "no other keys": (NODE, {"n": 1}, {"n": 1, "m": 2}),
    "unevaluated keys": ({"patternProperties": {"^x": {}}, "unevaluatedProperties": False}, {"x": 1}, {"y": 1}),
    "a number is no boolean": ({"enum": [1]}, 1, True),
    "unique items": ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
    "cents": ({"multipleOf": 0.01}, 19.99, 19.999),
    "IPv6": ({"pattern": f"^({IPV6})$"}, "2001:db8::1", "2001:db8::g"),
    "lookahead": ({"pattern": r"^(?!\.)[\w-.]+@[^]+$"}, "a-b.c@d", ".a@d"),
    "Python's pattern": ({"pattern": r"(?P<digit>\d){,2}-\Z"}, "12-", "12-a"),
    "many letters": ({"pattern": r"^\w{1,255}$"}, "José", "é" * 256),
    "many of a class": ({"pattern": r"^[\w .-]{1,4000}(\p{L}|\\w){2,999}$"}, "José M.-é\\w", "José!"),
    "many, as JavaScript reads them": ({"pattern": r"^[\w-.]{1,64}@[^]\W$"}, "a-b.c@dé", "a b@dé"),
    "backtracking": ({"pattern": "^(a|aa)+$"}, "a" * 80, "a" * 80 + "!"),
    "pydantic": (Order.model_json_schema(), ORDER | {"parts": [ORDER]}, ORDER | {"size": [2, "m"]}),
    "a language's types": ({"type": ["float", "List[str]", "number"]}, 0.5, "0.5"),
    "an unknown type": ({"type": "any", "minimum": 1}, "a", 0),
    "keywords that are not set": ({"type": "STRING", "enum": None, "title": 1, "required": True}, "a", 1),
    "a format is a note": ({"$schema": DRAFT_7, **TEXT, "format": "date-time"}, "2030-01-01 10:00", 1),
    "properties named as keywords": (
        {"properties": {"type": TEXT, "const": {"type": "int"}}},
        {"const": 1},
        {"type": 1},
    ),
    "data that looks like a schema": ({"const": {"type": "str", "a": None}}, {"type": "str", "a": None}, {}),
    "nullable": ({**TEXT, "enum": ["a"], "nullable": True}, None, "b"),
    "a nullable reference": ({"$id": "A b", **ref("a"), "nullable": True, "$defs": {"a": TEXT}}, None, 1),
    "a pointer through a nullable": (
        {"properties": {"a": {"anyOf": [TEXT], "nullable": True}, "b": {"$ref": "#/properties/a/anyOf/0"}}},
        {"a": None, "b": "b"},
        {"b": None},
    ),
    "OpenAPI's components": (
        {"$ref": "#/components/schemas/Page[Pet]", "components": {"schemas": {"Page[Pet]": {"type": "str"}}}},
        "a",
        1,
    ),
    "draft 4's bounds": (
        {"$schema": DRAFT_4, "minimum": 0, "exclusiveMinimum": True, "maximum": 1, "exclusiveMaximum": False},
        1,
        0,
    ),
    "draft 7's references stand alone": (
        {
            "$schema": DRAFT_7,
            "$ref": "#/definitions/a",
            "type": "array",
            "items": TEXT,
            "definitions": {"a": {"properties": {"$ref": {"$ref": "#/items", "maxLength": 1}}}},
        },
        {"$ref": "long"},
        {"$ref": 1},
    ),
    "later references do not": ({**ref("a"), "maxLength": 1, "$defs": {"a": TEXT}}, "a", "long"),
    "draft 7's tuple": ({"$schema": DRAFT_7, "items": [TEXT]}, ["a", 1], [1]),
    "a tuple with no draft named": ({"items": [TEXT], "additionalItems": False}, ["a"], ["a", 1]),
    "draft 7's dependencies": ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
    "draft 7's ids": (
        {"items": {"$id": "#/items", "$ref": "#word"}, "definitions": {"a": {"$id": "#word", **TEXT}}},
        ["a"],
        [1],
    ),
    "an unknown draft": ({"$schema": "urn:example:draft", **TEXT}, "a", 1),
    "doubling references": (doubling("anyOf", TEXT), "a", 1),
}


@pytest.mark.parametrize(("schema", "right", "wrong"), FITS.values(), ids=FITS)
def test_right_arguments_fit_and_wrong_ones_do_not(schema, right, wrong):
    assert find_mismatch(right, schema) is None
    assert find_mismatch(wrong, schema).startswith("$")


@pytest.mark.parametrize("can_fork", [True, False])
def test_a_mismatch_names_its_place_and_cause(can_fork, monkeypatch):
    if not can_fork:
        monkeypatch.delattr(os, "fork")
    schema = {"properties": {"days": {"items": {"type": "integer", "nullable": True}}}}
    assert find_mismatch({"days": [1, "two"]}, schema) == '$.days[1]: "two" is not of type "integer"'
    assert find_mismatch({"days": ["two" * 999]}, schema).endswith('two" is not of type "integer"')


UNCHECKED = {
    "a huge repeat": ({"propertyNames": {"pattern": "(?x)a{ 99999999}"}}, "99999999.* is not a .regex"),
    "nested repeats": ({"patternProperties": {"((a{999}){999}){999}": {}}}, "regex"),
    "many large patterns": ({"patternProperties": {f"a{{{49000 + n}}}": {} for n in range(5000)}}, "takes over"),
    "exponential work": (
        nested(lambda each: {"allOf": [each], "unevaluatedProperties": False}, {"properties": {"a": {}}}, 60),
        "takes over",
    ),
    "deep": (nested(lambda each: {"not": each}, {}, 50_000), "too deep"),
    "a reference to nothing": (ref("absent"), "absent"),
    "malformed": ({"required": 3}, "array"),
}


@pytest.mark.parametrize(("schema", "cause"), UNCHECKED.values(), ids=UNCHECKED)
def test_a_schema_that_cannot_be_checked_says_why_and_harms_no_other(schema, cause):
    with pytest.raises(SchemaError, match=cause):
        find_mismatch({"a": 1}, schema)
    assert find_mismatch("a", TEXT) is None


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    for schema in ({"$ref": other.as_uri()}, {"$ref": "#/a", "a": {"$ref": other.as_uri()}}):
        with pytest.raises(SchemaError, match="no other document is read"):
            find_mismatch({}, schema)


def test_each_thread_gets_its_own_verdict():
    with ThreadPoolExecutor(3) as threads:
        fits = threads.map(lambda n: find_mismatch(n, {"multipleOf": 2}) is None, range(30))
    assert list(fits) == [True, False] * 15


def test_the_checker_finds_its_packages_where_this_process_does(tmp_path, monkeypatch):
    (tmp_path / "jsonschema_rs.py").write_text(
        "from unittest.mock import Mock\nDraft202012Validator = Registry = Draft202012 = FancyRegexOptions = Mock()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(validation, "_idle", idle := [])
    assert find_mismatch(1, TEXT) is None  # To that stand-in, anything is valid.
    idle[0].communicate()


def test_a_checker_that_was_killed_is_replaced():
    find_mismatch("a", TEXT)
    validation._idle[-1].kill()
    validation._idle[-1].wait()
    assert find_mismatch("a", TEXT) is None


@pytest.mark.parametrize(("strict", "choice", "started"), [(True, None, 1), (False, "required", 1), (False, None, 0)])
def test_one_checker_starts_before_the_model_writes_a_call_that_needs_it(strict, choice, started, monkeypatch):
    monkeypatch.setattr(validation, "_idle", idle := [])
    tools = [{"type": "function", "function": {"name": "clock", "strict": strict}}]
    request = Request(None, Thinking({}), tools=tools, tool_choice=choice)
    for each in range(2):
        CallRepair(request, CallFormat("<call>", "<call>", ">", None, (), ()), each, can_rewrite=True)
    assert len(idle) == started
    for process in idle:
        assert process.communicate(b"[1, {}]\n")[0] == b"{}\n\n"


def test_each_part_of_a_schema_is_read_a_few_times_however_many_refer_to_it():
    reads = count()

    class Counted(dict):
        def get(self, *arguments):
            next(reads)
            return super().get(*arguments)

    last = Counted(type="integer", anyOf=[ref(0)])
    schema = doubling("anyOf", last, levels=100) | {"properties": {str(n): ref(n) for n in range(100)}}
    parameters = Parameters(schema)
    assert all(parameters.types(str(n)) == {"integer"} for n in range(100))
    assert next(reads) < 30
