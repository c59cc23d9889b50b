"""Compile a JSON Schema, and reject one that could reach the network or take unbounded time to evaluate."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import unquote

import jsonschema_rs
import msgspec

DATA_KEYWORDS = ("const", "default", "enum", "examples", "example", "dependentRequired")
"""Their value is data, and contains no schema."""
REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
"""Their value maps names to schemas."""
SUBSCHEMA_KEYWORDS = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
"""Their value is a schema or a list of schemas."""

_NUMERIC_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MAX_BACKTRACKS = 100_000
_MAX_BRANCHES = 10_000
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9k]")
_REPEATED_GROUP = re.compile(r"(?<!\\)\)(?:[*+]|\{\d+,\})")


class InvalidSchemaError(ValueError):
    def __init__(self, reason: str, path: Sequence[str | int] = ()) -> None:
        super().__init__(f"{'/'.join(map(str, path))}: {reason}" if path else reason)
        self.path = path
        """The keys of the invalid part of the schema. Empty if its location is unknown."""


def compile_schema(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Return a validator for `schema`, which also checks formats. Raises InvalidSchemaError."""
    branch_counts: dict[int, int] = {}
    try:
        for node in _iterate_nodes(schema):
            _count_branches(schema, node, branch_counts)
        patterns = jsonschema_rs.FancyRegexOptions(backtrack_limit=_MAX_BACKTRACKS)
        return jsonschema_rs.validator_for(schema, validate_formats=True, offline=True, pattern_options=patterns)
    except jsonschema_rs.ValidationError as error:
        raise InvalidSchemaError(error.message[:300], error.instance_path) from None
    except RecursionError:
        raise InvalidSchemaError("its $refs form too long a chain") from None
    except jsonschema_rs.ReferencingError as error:
        raise InvalidSchemaError(str(error)) from None


def resolve_reference(root: dict[str, Any], reference: str) -> Any:
    """Return the part of the schema `root` that a `#/…` `reference` points to. Raises InvalidSchemaError."""
    if reference != "#" and not reference.startswith("#/"):
        raise InvalidSchemaError(f'$ref "{reference}" is not allowed. Refer within the schema, as in "#/$defs/name"')
    node: Any = root
    try:
        for token in unquote(reference).split("/")[1:]:
            node = node[int(token) if isinstance(node, list) else token.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise InvalidSchemaError(f'$ref "{reference}" points to nothing') from None
    return node


@functools.lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> Callable[[str], bool]:
    """Return a test of a field name against a key of `patternProperties`, in the validator's own dialect."""
    return compile_schema({"pattern": pattern}).is_valid


def list_dependent_schemas(node: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the schemas that `node` applies to an object if it has a certain field."""
    maps = [node[keyword] for keyword in ("dependentSchemas", "dependencies") if isinstance(node.get(keyword), dict)]
    return [inner for schemas in maps for inner in schemas.values() if isinstance(inner, dict)]


def check_patterns(schema: dict[str, Any]) -> None:
    """Raise InvalidSchemaError for a pattern that both repeats a group and has a lookaround or a backreference.

    Only those features need backtracking. Each match has a backtracking limit, but one value can hold many strings.
    """
    for node in _iterate_nodes(schema):
        for pattern in (node.get("pattern"), *node.get("patternProperties", ())):
            if (
                isinstance(pattern, str)
                and _LOOKAROUND_OR_BACKREFERENCE.search(pattern)
                and _REPEATED_GROUP.search(pattern)
            ):
                raise InvalidSchemaError(
                    f"the pattern {pattern[:80]!r} can take exponential time. Remove its lookaround or backreference"
                )


def convert_numeric_strings(schema: dict[str, Any]) -> None:
    """Convert, in place, the strings in `schema` that must be numbers. Raises ValueError.

    skillq's YAML parser leaves a number such as `0.90` as a string.
    """
    for node in _iterate_nodes(schema):
        keywords: tuple[str, ...] = _NUMERIC_KEYWORDS
        if node.get("type") in ("number", "integer"):
            keywords += ("default", "const")
        for keyword in keywords:
            if isinstance(node.get(keyword), str):
                node[keyword] = msgspec.convert(node[keyword], int | float, strict=False)


def _iterate_nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Yield every object in `node` that could be a schema, which is all but those in data such as `default`."""
    if isinstance(node, dict):
        yield node
        for keyword, inner in node.items():
            if keyword in SCHEMA_MAP_KEYWORDS and isinstance(inner, dict):
                yield from _iterate_nodes(list(inner.values()))
            elif keyword not in DATA_KEYWORDS:
                yield from _iterate_nodes(inner)
    elif isinstance(node, list):
        for inner in node:
            yield from _iterate_nodes(inner)


def _count_branches(root: dict[str, Any], node: Any, counts: dict[int, int]) -> int:
    """Return how many schemas `node` applies to one value, which references can make exponential.

    `counts` memoizes by `id`, and holds 0 while a node is being counted. Raises InvalidSchemaError for a cycle or a
    count above the limit.
    """
    if not isinstance(node, dict):
        return 1
    if id(node) not in counts:
        counts[id(node)] = 0
        branches = [node[keyword] for keyword in ("not", "if", "then", "else") if keyword in node]
        branches += list_dependent_schemas(node)
        for keyword in ("allOf", "anyOf", "oneOf"):
            if isinstance(node.get(keyword), list):
                branches += node[keyword]
        for keyword in REFERENCE_KEYWORDS:
            if isinstance(node.get(keyword), str):
                branches.append(resolve_reference(root, node[keyword]))
        counts[id(node)] = 1 + sum(_count_branches(root, branch, counts) for branch in branches)
    if counts[id(node)] == 0:
        raise InvalidSchemaError("a $ref leads back to itself without going into the value")
    if counts[id(node)] > _MAX_BRANCHES:
        raise InvalidSchemaError(f"its $refs expand to more than {_MAX_BRANCHES:,} alternatives")
    return counts[id(node)]
