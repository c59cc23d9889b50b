"""Input validation, coercion, and the requests that the gateway rejects."""

import datetime
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skillq import SkillqError, json_decoding
from skillq.catalog.manifest import Manifest
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.schema.compiler import compile_schema

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text('[]{}"\\ a1é'),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text('ab"[', max_size=2), children, max_size=3)
    ),
)


def validate_input(schema, value):
    manifest = Manifest(name="s", version="1", kind="typed", digest="0", input=schema)
    return json.loads(SkillValidator(manifest).validate_input(to_json(value, "input")))


def validate_field(field, value):
    return validate_input({"properties": {"x": field}}, {"x": value}).get("x", "absent")


def get_violations(schema, value):
    with pytest.raises(SkillqError) as raised:
        validate_input(schema, value)
    assert raised.value.code == "INVALID_INPUT"
    return {violation["path"]: violation["message"] for violation in raised.value.details["problems"]}


@pytest.mark.parametrize(
    ("field", "submitted", "expected"),
    [
        ({"type": "integer"}, "5", 5),
        ({"type": "integer"}, " -5.0 ", -5),
        ({"type": "integer"}, 5.0, 5),
        ({"type": "integer"}, "12345678901234567890123", 12345678901234567890123),
        ({"type": "number"}, "0.1", 0.1),
        ({"type": "boolean"}, "False", False),
        ({"type": "string"}, "007", "007"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({}, "5", "5"),
        ({"enum": ["asc", "desc"]}, "DESC", "desc"),
        ({"enum": [1, 2]}, "2", 2),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "5", 5),
        ({"anyOf": [{"type": "integer"}, {"const": "all"}]}, "5", 5),
        ({"type": "array", "items": {"type": "integer"}}, '["1", 2]', [1, 2]),
        ({"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}]}, ["1", "2"], ["1", 2]),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, '{"a": "1"}', {"a": 1}),
        ({"type": "string"}, None, "absent"),
        ({"type": "integer", "default": 3}, None, 3),
        ({"type": ["string", "null"]}, None, None),
    ],
)
def test_value_with_one_valid_interpretation_is_coerced(field, submitted, expected):
    assert repr(validate_field(field, submitted)) == repr(expected)


@pytest.mark.parametrize(
    ("field", "submitted"),
    [
        ({"type": "integer"}, "5.5"),
        ({"type": "integer"}, "1,000"),
        ({"type": "integer"}, "٥"),
        ({"type": "integer"}, True),
        ({"type": "number"}, "NaN"),
        ({"type": "number"}, "0.12345678901234567890123"),
        ({"type": "string"}, 7),
        ({"type": "boolean"}, "maybe"),
        ({"enum": ["mb", "MB"]}, "Mb"),
        ({"type": "array"}, "a,b"),
        ({"type": "string", "format": "date"}, "2030-02-30"),
        ({"type": "string", "format": "email"}, "nobody"),
    ],
)
def test_ambiguous_or_invalid_value_is_rejected(field, submitted):
    assert list(get_violations({"properties": {"x": field}}, {"x": submitted})) == ["x"]


def test_coercing_one_field_does_not_change_the_others():
    schema = {"properties": {"n": {"type": "integer"}, "id": {"type": "string"}, "any": {}}}
    assert validate_input(schema, '{"n": "1", "id": "[1]", "any": "2"}') == {"n": 1, "id": "[1]", "any": "2"}


def test_all_violations_are_reported_with_their_paths():
    row = {"properties": {"amount": {"type": "number", "minimum": 0}}, "required": ["amount"]}
    schema = {
        "properties": {"rows": {"items": {"$ref": "#/$defs/row"}}, "text": {}},
        "required": ["text"],
        "$defs": {"row": row},
    }
    assert get_violations(schema, {"txt": "", "rows": [{"amount": -1}, {"amount": "x"}, {"more": 1}]}) == {
        "txt": 'unknown field. Did you mean "text"?',
        "text": "is required.",
        "rows[0].amount": "expected at least 0, got -1.",
        "rows[1].amount": 'expected number, got "x".',
        "rows[2].amount": "is required.",
        "rows[2].more": "unknown field. Expected amount.",
    }


def test_violation_inside_an_optional_object_keeps_its_path():
    children = {"type": "object", "properties": {"n": {"type": "integer"}}}
    assert list(get_violations({"properties": {"x": {"anyOf": [children, {"type": "null"}]}}}, {"x": {"n": "a"}})) == [
        "x.n"
    ]


def test_number_of_reported_violations_is_limited():
    assert len(get_violations({"properties": {"x": {"items": {"type": "integer"}}}}, {"x": ["a" * 999] * 5000})) == 50


def test_defaults_are_filled_at_every_depth():
    schema = {
        "properties": {
            "a": {"default": 1},
            "rows": {"items": {"properties": {"b": {"type": "string", "default": None}}}},
        },
        "required": ["a"],
    }
    assert validate_input(schema, {"rows": [{}, {"b": "x"}]}) == {"a": 1, "rows": [{"b": None}, {"b": "x"}]}


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"properties": {"a": {}}, "additionalProperties": True},
        {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
        {"properties": {"a": {}}, "if": {"required": ["a"]}, "then": {"properties": {"b": {}}}},
    ],
)
def test_fields_that_an_open_schema_allows_are_accepted(schema):
    assert validate_input(schema, {"a": 1, "b": 2}) == {"a": 1, "b": 2}


def test_recursive_schema_coerces_nested_values():
    schema = {"properties": {"n": {"type": "integer"}, "next": {"$ref": "#"}}}
    assert validate_input(schema, {"next": {"next": {"n": "1"}}}) == {"next": {"next": {"n": 1}}}


DOUBLING = {"$defs": {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(40)} | {"40": {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"$ref": "http://127.0.0.1:1/schema"}, "not allowed"),
        ({"properties": {"a": {"$ref": "file:///schema.json"}}}, "not allowed"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"allOf": [{"$ref": "#"}]}, "back to itself"),
        (DOUBLING, "alternatives"),
        ({"properties": {"a": {"type": "strnig"}}}, "properties/a/type"),
        ({"pattern": "("}, "regex"),
    ],
)
def test_unsafe_or_invalid_schema_is_rejected(schema, message):
    with pytest.raises(ValueError, match=message):
        compile_schema(schema)


@pytest.mark.timeout(10)
@pytest.mark.parametrize("pattern", ["^(a+)+$", r"^(a*)*\1b$", "^(?=(a|aa)+$)"])
def test_pathological_pattern_terminates(pattern):
    assert list(get_violations({"properties": {"x": {"pattern": pattern}}}, {"x": "a" * 5000 + "!"})) == ["x"]


@given(JSON)
def test_validation_returns_a_valid_input_or_raises_invalid_input(value):
    fields = {"a": {"type": "integer"}, "b": {"anyOf": [{"items": {"enum": ["a", 1]}}, {"type": "null"}]}}
    schema = {"type": "object", "properties": fields}
    try:
        accepted = validate_input(schema, value)
    except SkillqError as error:
        assert error.code == "INVALID_INPUT"
    else:
        assert compile_schema(schema).is_valid(accepted)
        assert validate_input(schema, accepted) == accepted


@given(JSON)
def test_a_valid_input_is_never_changed(value):
    assert repr(validate_field({}, value)) == repr(value)


def measure_depth(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(measure_depth, children), default=0)


@given(JSON, st.integers(58, 66))
def test_the_nesting_limit_is_exact(value, extra_depth):
    for _ in range(extra_depth):
        value = [value, "]]["]
    text = json.dumps(value).encode()
    if measure_depth(value) > 64:
        with pytest.raises(json_decoding.NestingTooDeepError):
            json_decoding.decode(text)
    else:
        assert json_decoding.decode(text) == value


NAIVE = datetime.datetime(2030, 1, 1)


@pytest.mark.parametrize(
    ("skill", "job_input", "options", "code", "message"),
    [
        ("ehco", {}, {}, "SKILL_NOT_FOUND", 'Did you mean "echo"?'),
        ("echo@9", {}, {}, "SKILL_NOT_FOUND", 'no version "9"'),
        (None, {}, {}, "SKILL_NOT_FOUND", "None"),
        ("echo", [1], {}, "INVALID_INPUT", "expected object"),
        ("echo", {"value": object()}, {}, "INVALID_INPUT", "not JSON"),
        ("echo", {"value": float("inf")}, {}, "INVALID_INPUT", "not JSON"),
        ("echo", {"value": "x" * (17 << 20)}, {}, "TOO_LARGE", "16 MB"),
        ("echo", {"value": json.loads("[" * 70 + "]" * 70)}, {}, "TOO_LARGE", "64 levels"),
        ("echo", {}, {"files": {"a": bytes(129 << 20)}}, "TOO_LARGE", "128 MB"),
        ("echo", {}, {"files": {"../a": b""}}, "INVALID_INPUT", "cannot name a file"),
        ("echo", {}, {"files": {"/a": b""}}, "INVALID_INPUT", "cannot name a file"),
        ("echo", {}, {"files": {"a": b"", "a/b": b""}}, "INVALID_INPUT", 'directory "a" is also given as a file'),
        ("echo", {}, {"priority": 10}, "INVALID_INPUT", "priority"),
        ("echo", {}, {"delay": -1}, "INVALID_INPUT", "delay"),
        ("echo", {}, {"delay": NAIVE}, "INVALID_INPUT", "time zone"),
        ("echo", {}, {"delay": 9, "start_by": 1}, "INVALID_INPUT", "never start"),
        ("echo", {}, {"context": {"a": "x" * 70000}}, "TOO_LARGE", "64 KB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rejected_request_creates_no_job(shared_cluster, skill, job_input, options, code, message):
    before = shared_cluster.client.jobs(limit=1)
    with pytest.raises(SkillqError) as raised:
        shared_cluster.client.submit(skill, job_input, **options)
    assert raised.value.code == code
    assert message in raised.value.message
    result = shared_cluster.client.run(skill, job_input, **options)
    assert (result.job_id, result.status, result.error.code) == (None, "error", code)
    assert shared_cluster.client.jobs(limit=1) == before
