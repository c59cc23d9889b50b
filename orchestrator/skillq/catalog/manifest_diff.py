"""List the differences between two versions of a skill, and mark those that can break a caller."""

import json
from collections.abc import Iterator
from typing import Any

from skillq.catalog.manifest import Manifest
from skillq.results import Record
from skillq.schema.introspection import SchemaIndex, SchemaNode, list_type_names

_MAX_CHANGES = 50
_MAX_TEXT_LENGTH = 300
_MAX_DEPTH = 8

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_UNORDERED_CONSTRAINTS = ("pattern", "format", "multipleOf", "uniqueItems")
_CONSTRAINTS = (*_LOWER_BOUNDS, *_UPPER_BOUNDS, *_UNORDERED_CONSTRAINTS)
_COMPARED_FIELDS = ("description", "kind", "domain", "confirm", "network", "secrets", "dependencies", "calls")


class ManifestChange(Record):
    where: str
    """`description`, a setting, or a path such as `input.rows[].id`."""
    what: str
    breaking: bool = False
    """An input that was valid may no longer be, or an output may lack what it had."""


def compare_manifests(old: Manifest, new: Manifest) -> list[ManifestChange]:
    """Return the changes from `old` to `new`, breaking ones first, up to a maximum number."""
    changes = []
    for name in _COMPARED_FIELDS:
        old_value, new_value = getattr(old, name), getattr(new, name)
        if old_value != new_value:
            changes.append(ManifestChange(name, f"{_format_value(old_value)} is now {_format_value(new_value)}"))
    for name in ("aliases", "scripts"):
        removed_items = [item for item in getattr(old, name) if item not in getattr(new, name)]
        changes += [ManifestChange(name, f"{item} is gone", breaking=True) for item in removed_items]
    changes += [ManifestChange("errors", f"{code} is new") for code in new.errors if code not in old.errors]
    for name, old_schema, new_schema in (("input", old.input, new.input), ("output", old.output, new.output)):
        if old_schema == new_schema:
            continue
        comparison = _SchemaComparison(is_input=name == "input")
        schema_changes = list(
            comparison.compare_nodes(name, SchemaIndex(old_schema).root, SchemaIndex(new_schema).root)
        )
        changes += schema_changes or [ManifestChange(name, "its schema has changed in its wording or structure")]
    return sorted(changes, key=lambda change: not change.breaking)[:_MAX_CHANGES]


class _SchemaComparison:
    """An input schema breaks callers when it allows less than before, and an output schema when it allows more."""

    def __init__(self, is_input: bool) -> None:
        self._is_input = is_input
        self._compared: set[tuple[SchemaNode, SchemaNode]] = set()

    def compare_nodes(self, path: str, old: SchemaNode, new: SchemaNode, depth: int = 0) -> Iterator[ManifestChange]:
        """Yield the changes at and below `path`. Each pair of nodes is compared once, which ends recursive schemas."""
        are_unconstrained = old.is_unconstrained and new.is_unconstrained
        if depth > _MAX_DEPTH or (old, new) in self._compared or (are_unconstrained and depth > 1):
            return
        self._compared.add((old, new))
        # For compatibility, `superset` must allow every value that `subset` does.
        subset, superset = (old, new) if self._is_input else (new, old)
        if old.types != new.types:
            description = f"type {_format_set(old.types)} is now {_format_set(new.types)}"
            yield ManifestChange(path, description, breaking=not _is_subset(subset.types, superset.types))
        if _get_options(old) != _get_options(new):
            description = f"values {_format_set(_get_options(old))} is now {_format_set(_get_options(new))}"
            yield ManifestChange(
                path, description, breaking=not _is_subset(_get_options(subset), _get_options(superset))
            )
        for keyword in (*_CONSTRAINTS, "default", "description", "writeOnly"):
            old_value, new_value = old.get_keyword(keyword), new.get_keyword(keyword)
            if old_value != new_value:
                description = f"{keyword} {_format_value(old_value)} is now {_format_value(new_value)}"
                breaking = _is_stricter(keyword, superset.get_keyword(keyword), subset.get_keyword(keyword))
                yield ManifestChange(path, description, breaking=breaking)
        if self._is_input and new.is_closed and not old.is_closed:
            yield ManifestChange(path, "no longer takes other fields", breaking=True)
        yield from self._compare_fields(path, old, new, depth)
        yield from self.compare_nodes(f"{path}[]", old.items, new.items, depth + 1)

    def _compare_fields(self, path: str, old: SchemaNode, new: SchemaNode, depth: int) -> Iterator[ManifestChange]:
        for name in old.fields | new.fields:
            field_path = f"{path}.{name}"
            is_required = self._is_required(new, name)
            if name not in new.fields:
                yield ManifestChange(field_path, "is gone", breaking=new.is_closed or not self._is_input)
            elif name not in old.fields:
                description = "is new, and required" if is_required else "is new"
                yield ManifestChange(field_path, description, breaking=is_required and self._is_input)
            else:
                if is_required != self._is_required(old, name):
                    description = "is now required" if is_required else "is now optional"
                    yield ManifestChange(field_path, description, breaking=is_required == self._is_input)
                yield from self.compare_nodes(field_path, old.fields[name], new.fields[name], depth + 1)

    def _is_required(self, node: SchemaNode, name: str) -> bool:
        """A caller may omit a required input field that has a default."""
        return name in node.required and not (self._is_input and name in node.defaults)


def _get_options(node: SchemaNode) -> set[str] | None:
    """Return the JSON of each value in the `enum` or `const` of `node`, or None if it lists none."""
    return {_format_value(option) for option in node.options} or None


def _is_subset(subset: set[str] | None, superset: set[str] | None) -> bool:
    """None stands for the set of everything."""
    return superset is None or (subset is not None and subset <= superset)


def _is_stricter(keyword: str, value: Any, other_value: Any) -> bool:
    """Return whether `keyword: value` can reject what the different `other_value` allows. None means unset."""
    if value is None or keyword not in _CONSTRAINTS:
        return False
    if other_value is None or keyword in _UNORDERED_CONSTRAINTS:
        return True
    return bool(value > other_value if keyword in _LOWER_BOUNDS else value < other_value)


def _format_set(names: set[str] | None) -> str:
    return "any" if names is None else "|".join(list_type_names(names))[:_MAX_TEXT_LENGTH]


def _format_value(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_TEXT_LENGTH else text[:_MAX_TEXT_LENGTH] + "…"
