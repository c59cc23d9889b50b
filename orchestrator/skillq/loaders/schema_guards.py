"""Check a hand-written schema. JSON Schema ignores unknown keywords, so a misspelt `writeOnly` must be caught here."""

from collections.abc import Iterator
from typing import Any

from skillq.loaders.spelling import find_similar_name, normalize_name
from skillq.loaders.yaml_parser import KeyPath
from skillq.schema.compiler import (
    DATA_KEYWORDS,
    REFERENCE_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    InvalidSchemaError,
    check_patterns,
    compile_schema,
    resolve_reference,
)

_GUARD_KEYWORDS = ("writeOnly", "x-inherit")


def check_authored_schema(schema: dict[str, Any]) -> None:
    """Raise InvalidSchemaError if `schema` is invalid, has a slow pattern, or has a guard keyword with no effect."""
    compile_schema(schema)
    check_patterns(schema)
    _check_guard_keywords(schema)


def _check_guard_keywords(schema: dict[str, Any]) -> None:
    """Reject a `writeOnly` or `x-inherit` that is misspelt, misplaced or not a boolean. `schema` must have compiled."""
    schema_ids = _collect_schema_ids(schema)
    for path, value, parent in _walk_entries(schema, (), is_schema_map=False):
        key = str(path[-1])
        keyword = find_similar_name(normalize_name(key).removesuffix("true"), _GUARD_KEYWORDS)
        if keyword is None or isinstance(value, dict | list):
            continue
        if key != keyword:
            raise InvalidSchemaError(f'"{key}" has no effect. Did you mean "{keyword}"', path)
        if not isinstance(value, bool):
            raise InvalidSchemaError(f"{keyword} must be true or false", path)
        if id(parent) not in schema_ids:
            advice = "Put it in the schema of a field, and check the spelling of the keywords above it"
            raise InvalidSchemaError(f"{keyword} has no effect here. {advice}", path)


def iterate_entries(schema: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and value of every object member in `schema`, except within data such as `default`."""
    return ((key_path, value) for key_path, value, _ in _walk_entries(schema, path, is_schema_map=False))


def _walk_entries(node: Any, path: KeyPath, is_schema_map: bool) -> Iterator[tuple[KeyPath, Any, dict[str, Any]]]:
    """Yield the path, value and parent of each member. With `is_schema_map`, the keys of `node` are not keywords."""
    if isinstance(node, list):
        for index, item in enumerate(node):
            yield from _walk_entries(item, (*path, index), is_schema_map=False)
    elif isinstance(node, dict):
        for key, value in node.items():
            if is_schema_map or key not in DATA_KEYWORDS:
                yield (*path, key), value, node
                yield from _walk_entries(value, (*path, key), not is_schema_map and key in SCHEMA_MAP_KEYWORDS)


def _collect_schema_ids(root: dict[str, Any]) -> set[int]:
    """Return the `id` of every object that is used as a schema."""
    schema_ids: set[int] = set()
    pending: list[Any] = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict) and id(node) not in schema_ids:
            schema_ids.add(id(node))
            for keyword, value in node.items():
                if keyword in SUBSCHEMA_KEYWORDS:
                    pending.append(value)
                elif keyword in SCHEMA_MAP_KEYWORDS and isinstance(value, dict):
                    pending += value.values()
                elif keyword in REFERENCE_KEYWORDS and isinstance(value, str):
                    pending.append(resolve_reference(root, value))
    return schema_ids
