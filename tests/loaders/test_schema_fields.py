"""Every way in which a schema or a signature declares a field: validation, masking and the exported tool schema."""

import json
import textwrap

import jsonschema_rs
import pytest

from skillq import SkillqError
from skillq.catalog.manifest import Manifest
from skillq.gateway.masking import mask_input
from skillq.gateway.skill_validator import SkillValidator
from skillq.loaders.skill_collection import load_collection
from skillq.releases.publishing import publish_skills
from skillq.schema.tool_schemas import build_tool_schema
from tests.harness import write_skill

DRAFT_7 = "http://json-schema.org/draft-07/schema#"
SECRET = {"type": "string", "writeOnly": True}
DECLARES_KEY = {"properties": {"key": SECRET}}
KEY_DECLARATIONS = {
    "if": {"if": DECLARES_KEY, "then": {}},
    "then": {"if": {"required": ["kind"]}, "then": DECLARES_KEY},
    "else": {"if": {"required": ["other"]}, "else": DECLARES_KEY},
    "nested if": {"allOf": [{"if": {"anyOf": [{"if": DECLARES_KEY}]}}]},
    "not": {"not": {"properties": {"key": SECRET | {"const": "x"}}}},
    "dependencies": {"$schema": DRAFT_7, "dependencies": {"kind": DECLARES_KEY}},
    "dependentSchemas": {"dependentSchemas": {"kind": DECLARES_KEY}},
    "patternProperties": {"patternProperties": {"^k.y$": SECRET}, "additionalProperties": False},
    "pattern over a property": {"allOf": [{"properties": {"key": {}}}], "patternProperties": {"^key": SECRET}},
    "pattern in a branch": {"anyOf": [{"patternProperties": {"^key": SECRET}}]},
    "additionalProperties": {"additionalProperties": SECRET, "dependentRequired": {"kind": ["key"]}},
    "unevaluatedProperties": {"unevaluatedProperties": SECRET},
    "allOf": {"allOf": [DECLARES_KEY]},
    "oneOf": {"oneOf": [DECLARES_KEY, {"required": ["other"]}]},
    "$ref": {"$ref": "#/$defs/a", "$defs": {"a": DECLARES_KEY}},
    "$ref to a branch": {"allOf": [{"properties": {"key": {"$ref": "#/allOf/1/$defs/a"}}}, {"$defs": {"a": SECRET}}]},
}


def build_validator(schema):
    return SkillValidator(Manifest(name="s", version="1", kind="typed", digest="", input=schema))


def assert_acceptable_to_model_apis(tool_schema):
    jsonschema_rs.meta.validate(tool_schema)
    assert tool_schema["type"] == "object"
    assert not tool_schema.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$schema"}
    assert all(name.isascii() and " " not in name for name in tool_schema["properties"])
    pending = [tool_schema]
    for node in pending:
        if isinstance(node, dict) and "array" in node.get("type", ()):
            assert isinstance(node["items"], dict)
        pending += node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def assert_accepted(schema, value):
    build_validator(schema).validate_input(json.dumps(value).encode())
    tool_schema = build_tool_schema(schema)
    assert_acceptable_to_model_apis(tool_schema)
    jsonschema_rs.validate(tool_schema, value)


@pytest.mark.parametrize("keyword", KEY_DECLARATIONS)
def test_declared_field_is_accepted_exported_and_masked(keyword):
    schema = {"properties": {"kind": {"type": "string"}}} | KEY_DECLARATIONS[keyword]
    value = {"kind": "card", "key": "s3cret"}
    assert_accepted(schema, value)
    assert mask_input(build_validator(schema), value) == {"kind": "card", "key": "***"}


@pytest.mark.parametrize(
    ("keywords", "value"),
    [
        ({"dependentRequired": {"card": ["code"]}}, {"card": 1, "code": 2}),
        ({"$schema": DRAFT_7, "dependencies": {"card": ["code"]}}, {"card": 1, "code": 2}),
        ({"if": {"patternProperties": {"^x-": {}}}, "then": {}}, {"x-a": 1}),
        ({"anyOf": [{"properties": {"n": {"type": "string"}}}, {"required": ["kind"]}]}, {"kind": "a", "n": 1}),
        ({"propertyNames": {"enum": ["kind", "code"]}}, {"code": 2}),
        ({"if": {"properties": {"mode": {"const": "a"}}}, "then": {"required": ["x"]}}, {"mode": "b"}),
        ({"if": {"required": ["x"]}, "then": {"properties": {"n": {"maximum": 5}}}}, {"n": 9}),
        ({"oneOf": [{"properties": {"kind": {"const": "a"}}}, {"required": ["x"]}]}, {"kind": "b", "x": 1}),
        (
            {"if": {"required": ["kind"]}, "then": {"properties": {"data": {"properties": {"a": {}}}}}},
            {"data": {"b": 1}},
        ),
        ({"properties": {"n": {"default": 1}}, "required": ["n"]}, {}),
        ({"properties": {"金额 (a)": {"type": "number"}}, "additionalProperties": False}, {"金额 (a)": 1}),
        ({"properties": {"children": {"type": "array", "items": {"$ref": "#"}}}}, {"children": [{"children": []}]}),
        ({"properties": {"a": {"type": "array"}, "b": {"$ref": "#/properties/a"}}}, {"b": [1]}),
        ({"$schema": DRAFT_7, "properties": {"a": {"type": "array", "items": [{"type": "string"}]}}}, {"a": ["x", 1]}),
        ({"properties": {"a": {"type": "array", "prefixItems": [{}], "items": False}}}, {"a": [1]}),
        (
            {"$schema": "http://json-schema.org/draft-04/schema#"}
            | {"properties": {"a": {"minimum": 0, "exclusiveMinimum": True}}},
            {"a": 1},
        ),
    ],
)
def test_valid_input_passes_the_gateway_and_the_tool_schema(keywords, value):
    assert_accepted({"properties": {"kind": {"type": "string"}, "data": {"type": "object"}}} | keywords, value)


def test_conditions_declare_no_other_field_and_no_default():
    validator = build_validator({"properties": {"a": {}}, "if": {"properties": {"b": {"default": 1}}}})
    assert validator.validate_input(b"{}") == b"{}"
    with pytest.raises(SkillqError, match="c: unknown field"):
        validator.validate_input(b'{"c": 1}')


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        ({"contains": SECRET}, ["***", "***"]),
        ({"prefixItems": [{}], "unevaluatedItems": SECRET}, ["first", "***"]),
        ({"items": [{}], "additionalItems": SECRET}, ["first", "***"]),
        ({"allOf": [{"prefixItems": [{}]}, {"items": SECRET}]}, ["***", "***"]),
    ],
)
def test_write_only_items_are_masked(array, expected):
    schema = {"properties": {"keys": array}} | ({"$schema": DRAFT_7} if "additionalItems" in array else {})
    assert mask_input(build_validator(schema), {"keys": ["first", "second"]}) == {"keys": expected}


def test_dependent_schema_that_refers_to_itself_is_refused(tmp_path):
    write_skill(tmp_path, "loop", schema={"dependentSchemas": {"a": {"$ref": "#"}}})
    assert "leads back to itself" in load_collection([tmp_path]).errors[0].message


DEFINITIONS = """
    from typing import List as L
    class Color(str, enum.Enum):
        RED = "red"
    class Base(TypedDict):
        id: int
    class Row(Base, total=False):
        children: list["Row"]
    @dataclass(frozen=True)
    class Point:
        x: float
        y: float = 0
    class Order(pydantic.BaseModel):
        total: Decimal
    Rows = list[Row]
    UserId = NewType("UserId", int)
"""


@pytest.mark.parametrize(
    ("annotation", "valid", "invalid"),
    [
        ("list[str]", ["a"], [1]),
        ("list", [1, "a"], {}),
        ("L[int]", [1], ["a"]),
        ("typing.Sequence[list[int]]", [[1]], [1]),
        ("'set[str]'", ["a"], [None]),
        ("tuple[int, ...]", [1, 2, 3], ["a"]),
        ("tuple[int, str]", [1, "a"], ["a", 1]),
        ("dict[str, list[int]]", {"a": [1]}, {"a": ["b"]}),
        ("Optional[list[str]]", None, [1]),
        ("Union[str, list[str]]", ["a"], 1),
        ("list[int] | list[str] | None", ["a"], [1, "a"]),
        ("Literal['a', -1] | None", None, "b"),
        ("Literal['all'] | int", 5, "b"),
        ("Annotated[int, Field(ge=1, description='A count')]", 1, 0),
        ("datetime.date", "2030-01-31", "soon"),
        ("datetime", "2030-01-31T10:00", 1),
        ("Color", "red", "blue"),
        ("Rows", [{"id": 1, "children": [{"id": 2}]}], [{"children": []}]),
        ("Point", {"x": 1}, {"y": 1}),
        ("Order", {"total": "1.50", "note": "x"}, {}),
        ("UserId", 1, "a"),
        ("list[Unknown | None]", [1, None, {}], 1),
    ],
)
def test_annotation_gives_a_complete_schema(tmp_path, annotation, valid, invalid):
    write_skill(tmp_path, "s", f"{textwrap.dedent(DEFINITIONS)}\ndef run(value: {annotation}): ...")
    schema = load_collection([tmp_path]).skills[0].manifest.input
    assert_acceptable_to_model_apis(schema)
    assert_accepted(schema, {"value": valid})
    assert not jsonschema_rs.is_valid(schema, {"value": invalid}, validate_formats=True)


def test_aliases_that_expand_exponentially_give_a_bounded_schema(tmp_path):
    aliases = "".join(f"T{n + 1} = tuple[{f'T{n}, ' * 9}]\n" for n in range(30))
    write_skill(tmp_path, "s", f"T0 = int\n{aliases}def run(value: T30): ...")
    assert len(json.dumps(load_collection([tmp_path]).skills[0].manifest.input)) < 1_000_000


def test_republishing_with_a_more_precise_derived_schema_is_no_conflict(cluster):
    directory = write_skill(cluster.directory / "skills", "s", "def run(names: list[str]): ...", version="1.0")
    earlier = load_collection([directory])
    earlier.skills[0].manifest.input["properties"]["names"] = {"type": ["array"]}
    cluster.client.run_operation(publish_skills({str(directory.resolve()): earlier}))
    report = cluster.client.publish(directory)
    assert report.refused == []
    assert cluster.client.skill("s@1.0").digest == earlier.skills[0].manifest.digest


def test_each_violation_is_reported_once_with_its_kind():
    schema = {"properties": {"a": {"type": "integer"}, "b": {}}, "required": ["b"], "additionalProperties": False}
    with pytest.raises(SkillqError) as error:
        build_validator(schema).validate_input(b'{"a": "x", "c": 1}')
    kinds = sorted((problem["path"], problem["kind"]) for problem in error.value.details["problems"])
    assert kinds == [("a", "type"), ("b", "required"), ("c", "unknown_field")]
