"""Select the type tags (runtime/type_tags.py) that a function needs in order to receive its input unchanged.

Where the signature declares one type, pydantic converts the JSON value to it, and the tag is dropped. Where it declares
`Any` or a union, the JSON value is ambiguous, so the tag is kept, or the value is rejected if it cannot be restored.
Two schemas always count as unions: that of `Decimal` equals that of `Decimal | str`, and that of `list[X]` equals that
of `list[X] | tuple[X, ...]`.
"""

import enum
from typing import Any

from skillq.runtime import type_tags
from skillq.runtime.type_tags import TypeTag
from skillq.schema.introspection import SchemaNode


class TagAction(enum.Enum):
    DROP = enum.auto()
    KEEP = enum.auto()
    REJECT = enum.auto()


def select_tag_action(tag: TypeTag, object_node: SchemaNode) -> TagAction:
    """Decide what to do with `tag`, which is listed by an object that has the schema `object_node`."""
    key = str(tag.path[0])
    if tag.type_name == type_tags.KEY:
        if object_node.get_keyword("propertyNames") or key in object_node.fields:
            return TagAction.DROP
        # The schemas of `dict` and `dict[int, Any]` are equal, so only pydantic can tell which one is declared.
        return TagAction.KEEP if tag.argument in type_tags.RESTORABLE_TYPES else TagAction.REJECT
    node = object_node.get_field(key)
    for index in map(int, tag.path[1:]):
        node = node.prefix_items[index] if 0 <= index < len(node.prefix_items) else node.items
    return _select_value_action(tag, node)


def _select_value_action(tag: TypeTag, node: SchemaNode) -> TagAction:
    alternatives = node.alternatives
    if node.types is not None and len(alternatives) < 2:
        if tag.type_name == "tuple" and not node.prefix_items:
            return TagAction.KEEP
        is_time = any(schema.get("format") in ("date-time", "time") for schema in alternatives)
        if is_time and tag.type_name == type_tags.ZONED_DATETIME:
            return TagAction.KEEP
        return TagAction.REJECT if is_time and tag.type_name == type_tags.INEXACT else TagAction.DROP
    if tag.type_name == type_tags.INEXACT:
        return TagAction.REJECT
    if tag.type_name in (type_tags.ENUM, type_tags.MIXIN_ENUM):
        if any("enum" in schema and schema.get("title") == tag.argument for schema in alternatives):
            return TagAction.KEEP
        if tag.type_name == type_tags.MIXIN_ENUM:
            return TagAction.DROP
    elif tag.type_name == "SecretStr":
        if node.write_only:  # Elsewhere, its value would be stored without masking.
            return TagAction.KEEP
    elif tag.type_name in type_tags.RESTORABLE_TYPES or tag.type_name == type_tags.ZONED_DATETIME:
        return TagAction.KEEP
    return TagAction.REJECT if node.types is None or _is_text_union(node) else TagAction.DROP


def describe_rejection(tag: TypeTag) -> str:
    """Return the violation message for a `tag` whose action is REJECT."""
    if tag.type_name == type_tags.KEY:
        return "this key would arrive as a string, because the signature does not declare its type."
    if tag.type_name != type_tags.INEXACT:
        return (
            f"a value of type {(tag.argument or tag.type_name)[:100]} would arrive as plain JSON. "
            "Declare that type alone in the signature, or convert the value first."
        )
    if tag.argument == "nanoseconds":
        return "has nanoseconds, which a datetime cannot hold. Round it to microseconds."
    return "its time zone would be lost. Use a fixed offset, or a datetime with a zoneinfo.ZoneInfo."


def _is_text_union(node: SchemaNode) -> bool:
    """Return whether `node` accepts a `str` and also a type that JSON writes as text, as `date | str` does."""
    text_schemas = [schema for schema in node.alternatives if schema.get("type") == "string" or "enum" in schema]
    accepts_str = any(not (_is_converted_text(schema) or schema.keys() & {"enum", "const"}) for schema in text_schemas)
    return accepts_str and any(map(_is_converted_text, text_schemas))


def _is_converted_text(schema: dict[str, Any]) -> bool:
    """Return whether pydantic converts text of `schema` to another type. An enum has a title; a Literal has none."""
    return "format" in schema or "pattern" in schema or ("enum" in schema and "title" in schema)
