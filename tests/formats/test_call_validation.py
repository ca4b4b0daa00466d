"""Arguments checked against a client's schema."""

import pytest

from thinkcap.formats.calls import validation
from thinkcap.formats.calls.validation import SchemaError, find_mismatch

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
NODE = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1}, "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}},
    "patternProperties": {"^x-": {"type": "string", "pattern": r"^\d+$"}},
    "required": ["n"],
    "additionalProperties": False,
}


def doubling(levels, last):
    """Each level tries the next one twice."""
    links = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(levels)}
    return {"$defs": {**links, str(levels): last}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        (NODE, {"n": 1.0, "next": {"n": 2, "next": None}}, {"n": 1, "next": {"n": 0}}),
        (NODE, {"n": 1, "x-a": "12"}, {"n": 1, "x-a": "1a"}),
        (NODE, {"n": 1}, {"n": 1, "m": 2}),
        ({"allOf": [{"required": ["a"]}, {"required": ["b"]}]}, {"a": 1, "b": 1}, {"a": 1}),
        ({"enum": [1]}, 1, True),
        ({"type": "float"}, 0.5, "0.5"),
        ({"uniqueItems": True}, [{"a": 1}, {"a": True}], [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
        ({"$schema": DRAFT_7, "items": [{"type": "string"}]}, ["a", 1], [1]),
    ],
)
def test_arguments_fit_or_the_mismatch_is_named(schema, right, wrong):
    assert find_mismatch(right, schema) is None
    assert find_mismatch(wrong, schema).startswith("$")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"anyOf": [{"$ref": "#"}, {"$ref": "#"}]}, "without end"),
        ({"unevaluatedProperties": False, "$ref": "#"}, "without end"),
        (doubling(40, False), "too long"),
        (
            {"$id": "a:b", "allOf": [{"$schema": DRAFT_7, "$ref": "#/$defs/0"}], "$defs": doubling(40, False)["$defs"]},
            "too long",
        ),
        ({"propertyNames": {"pattern": "^(a|aa)+$"}}, "too long"),
        ({"patternProperties": {"((a{999}){999}){999}": {}}}, "too long"),
        ({"required": 3}, "not valid"),
    ],
)
def test_a_schema_that_cannot_be_checked_says_why(schema, cause, monkeypatch):
    monkeypatch.setattr(validation, "_CPU_SECONDS", 0.05 if cause == "too long" else 60)
    with pytest.raises(SchemaError, match=cause):
        find_mismatch({"a" * 80 + "!": 1}, schema)


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (other := tmp_path / "other.json").write_text("{}")
    with pytest.raises(SchemaError, match="not in it"):
        find_mismatch({}, {"$ref": other.as_uri()})
