"""Summarize a value or a schema as the type at each path, such as `{"$.rows[].id": "integer"}`, for comparison."""

from collections.abc import Iterator
from typing import Any

from skillq.schema.introspection import SchemaNode, get_type_name, list_type_names

TypeSummary = dict[str, str]

_MAX_PATHS = 100
_MAX_DEPTH = 6
_MAX_ITEMS = 1000
_MAX_NAME_LENGTH = 60


def summarize_value(value: Any) -> TypeSummary:
    """Return the types in `value`. The items of a list share one path, with their types joined by `|`."""
    types_by_path: dict[str, set[str]] = {}
    for path, type_name in _iterate_types(value, "$", 0):
        if path in types_by_path or len(types_by_path) < _MAX_PATHS:
            types_by_path.setdefault(path, set()).add(type_name)
    return {path: _format_types(types) for path, types in types_by_path.items()}


def summarize_schema(root: SchemaNode) -> TypeSummary:
    """Return the types that `root` declares, breadth first. The type of an optional field ends with `?`."""
    summary = {}
    queue = [("$", root, "", 0)]
    for path, node, suffix, depth in queue:  # The loop appends to the list.
        summary[path] = ("any" if node.types is None else _format_types(node.types)) + suffix
        if depth >= _MAX_DEPTH or len(queue) >= _MAX_PATHS:
            continue
        for name, field in node.fields.items():
            queue.append((f"{path}.{name[:_MAX_NAME_LENGTH]}", field, "" if name in node.required else "?", depth + 1))
        if not node.items.is_unconstrained:
            queue.append((f"{path}[]", node.items, "", depth + 1))
    return summary


def build_comparison(job_input: Any, actual_output: Any, expected: TypeSummary) -> dict[str, TypeSummary]:
    """Return the summaries that explain an unexpected output, as `details.shapes` of an error holds them."""
    return {"input": summarize_value(job_input), "actual": summarize_value(actual_output), "expected": expected}


def find_type_drift(job_input: Any, old_output: Any, new_output: Any) -> dict[str, TypeSummary] | None:
    """Return the comparison of the two outputs if their types differ, and otherwise None.

    Integers count as numbers, and the paths below a list that is empty in either output are ignored.
    """
    old = summarize_value(old_output)
    new = summarize_value(new_output)
    for path in old | new:
        if _is_in_empty_list(path, old) or _is_in_empty_list(path, new):
            continue
        if old.get(path, "").replace("integer", "number") != new.get(path, "").replace("integer", "number"):
            return build_comparison(job_input, new_output, old)
    return None


def _is_in_empty_list(path: str, summary: TypeSummary) -> bool:
    list_paths = [path[:index] for index in range(len(path)) if path.startswith("[]", index)]
    return any(summary.get(list_path) == "array" and f"{list_path}[]" not in summary for list_path in list_paths)


def _iterate_types(value: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    """Yield the path and type name of `value` and of the values in it."""
    yield path, get_type_name(value)
    if depth < _MAX_DEPTH and isinstance(value, dict):
        for name in list(value)[:_MAX_PATHS]:
            yield from _iterate_types(value[name], f"{path}.{name[:_MAX_NAME_LENGTH]}", depth + 1)
    elif depth < _MAX_DEPTH and isinstance(value, list):
        for item in value[:_MAX_ITEMS]:
            yield from _iterate_types(item, f"{path}[]", depth + 1)


def _format_types(types: set[str]) -> str:
    return "|".join(list_type_names(types))
