"""Rewrite an input schema in the form that model APIs accept for a tool.

OpenAI and Anthropic reject a whole request if one tool has alternatives at its root. OpenAI also rejects an array
without `items`. Anthropic requires draft 2020-12, and parameter names of at most 64 ASCII letters, digits and `_.-`.
The result may allow more than the original does, because the gateway validates the input again.
"""

import re
from typing import Any

from skillq.schema.compiler import (
    REFERENCE_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    list_dependent_schemas,
    resolve_reference,
)
from skillq.schema.introspection import SchemaIndex, list_field_schemas

Schema = dict[str, Any]

_PARAMETER_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_DEFINITION_REFERENCE = re.compile(r"#/(\$defs|definitions)/[^/]+")
_DROPPED_KEYWORDS = ("$schema", "$id", "id")


def build_tool_schema(schema: Schema) -> Schema:
    """Return an object schema that lists every field of `schema` under `properties`."""
    schema_index = SchemaIndex(schema)
    nodes = list(schema_index.expand_schema(schema, True))
    properties: Schema = {}
    patterns: Schema = {}
    for node, is_certain in nodes:
        for pattern, inner in node.get("patternProperties", {}).items():
            patterns.setdefault(pattern, inner if is_certain else {})
    for name in schema_index.root.fields:
        field = _merge_field(schema_index, schema, name)
        if field is None:
            # Declared only under a condition: show its definitions, and allow any value where that does not hold.
            definitions = [inner for node, _ in nodes for inner in list_field_schemas(node, name) if inner]
            field = _combine_schemas("anyOf", [*definitions, {}])
        if _PARAMETER_NAME.fullmatch(name):
            properties[name] = _as_object(field)
        else:
            patterns["^" + re.sub(r"[][\\^$.*+?(){}|]", r"\\\g<0>", name) + "$"] = field
    required = sorted(schema_index.root.required - schema_index.root.defaults.keys())
    tool_schema: Schema = {"type": "object", "properties": properties, "required": required}
    if patterns:
        tool_schema["patternProperties"] = patterns
    tool_schema |= {key: schema[key] for key in ("$defs", "definitions", "additionalProperties") if key in schema}
    return _DraftConverter(schema).convert_root(tool_schema)


def _merge_field(schema_index: SchemaIndex, node: Any, name: str) -> Any:
    """Return the schema that the field `name` meets in every value of `node`, or None if there is none."""
    if not isinstance(node, dict):
        return None
    conjuncts = list_field_schemas(node, name)
    conjuncts += [_merge_field(schema_index, inner, name) for inner in schema_index.list_conjuncts(node)]
    groups = [
        [alternative for alternative in alternatives if not _excludes_field(schema_index, node, alternative, name)]
        for alternatives in schema_index.list_alternatives(node)
    ]
    for group in [*groups, [node.get("then"), node.get("else")]] if "if" in node else groups:
        fields = [_merge_field(schema_index, alternative, name) for alternative in group]
        if None not in fields:
            conjuncts.append(_combine_schemas("anyOf", fields))
    return _combine_schemas("allOf", [field for field in conjuncts if field is not None])


def _excludes_field(schema_index: SchemaIndex, parent: Schema, alternative: Any, name: str) -> bool:
    """Return whether `alternative` lists its properties without `name`, and no shared schema declares that field."""
    alternative_node = schema_index.get_node([(alternative, False)])
    if not alternative_node.is_closed or name in alternative_node.fields or name in schema_index.root.required:
        return False
    shared = [schema_index.schema, parent, *schema_index.list_conjuncts(parent), *list_dependent_schemas(parent)]
    return not any(isinstance(node, dict) and name in node.get("properties", ()) for node in shared)


def _combine_schemas(keyword: str, schemas: list[Any]) -> Any:
    distinct = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
    return {keyword: distinct} if len(distinct) > 1 else next(iter(distinct), None)


class _DraftConverter:
    """Copies a schema into draft 2020-12, and moves the targets of references into `$defs`."""

    def __init__(self, original: Schema) -> None:
        self._original = original
        self._moved_references: list[str] = []

    def convert_root(self, schema: Schema) -> Schema:
        converted: Schema = self._convert_node(schema)
        for index, reference in enumerate(self._moved_references):  # Converting a target can append more.
            target = resolve_reference(self._original, reference)
            if isinstance(target, dict):
                target = {key: value for key, value in target.items() if key not in ("$defs", "definitions")}
            converted.setdefault("$defs", {})[f"_reference_{index}"] = self._convert_node(target)
        return converted

    def _convert_node(self, node: Any) -> Any:
        if isinstance(node, list):
            return [self._convert_node(inner) for inner in node]
        if not isinstance(node, dict):
            return node
        converted: Schema = {}
        for keyword, value in node.items():
            if keyword in REFERENCE_KEYWORDS:
                converted["$ref"] = self._convert_reference(value)
            elif keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                converted[keyword] = {name: self._convert_node(inner) for name, inner in value.items()}
            elif keyword not in _DROPPED_KEYWORDS:
                converted[keyword] = self._convert_node(value) if keyword in SUBSCHEMA_KEYWORDS else value
        _convert_exclusive_bounds(converted)
        _convert_items(converted)
        return converted

    def _convert_reference(self, reference: str) -> str:
        if _DEFINITION_REFERENCE.fullmatch(reference):
            return reference
        if reference not in self._moved_references:
            self._moved_references.append(reference)
        return f"#/$defs/_reference_{self._moved_references.index(reference)}"


def _as_object(schema: Any) -> Any:
    return {} if isinstance(schema, bool) else schema


def _convert_exclusive_bounds(node: Schema) -> None:
    """Draft 4 writes `exclusiveMinimum: true` beside `minimum`."""
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and inclusive in node:
            node[exclusive] = node.pop(inclusive)


def _convert_items(node: Schema) -> None:
    if isinstance(node.get("items"), list):
        prefix = node.pop("items")
        node |= {"prefixItems": prefix} if prefix else {}
        node["items"] = node.pop("additionalItems", {})
    if node.get("items") is False:
        node.setdefault("maxItems", len(node.get("prefixItems", ())))
    if "items" in node or "array" in node.get("type", ()):
        node["items"] = _as_object(node.get("items", {}))
