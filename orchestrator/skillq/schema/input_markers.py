"""Resolve the markers of runtime/input_encoding.py against a skill's input schema.

A marker is a reserved key with which a Python client describes what JSON cannot, such as bytes, a set or a class.
"""

import contextlib
import itertools
import re
from typing import Any

from skillq import json_decoding
from skillq.runtime.input_encoding import BYTES, CLASS, NUMBER, PRIVATE, SET, TYPES, UNSET, UNSTABLE
from skillq.runtime.type_tags import ENUM, KEY, MIXIN_ENUM, TypeTag
from skillq.schema.introspection import SchemaNode
from skillq.schema.type_tag_selection import TagAction, describe_rejection, select_tag_action
from skillq.schema.violations import UNSUPPORTED_VALUE, Violation

_Path = tuple[str | int, ...]
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_UNSTABLE_MESSAGE = (
    "changes when it is validated again, so the function would get another value. "
    "Pass a dict of the original values in place of the instance."
)
_PRIVATE_MESSAGE = (
    "has private attributes, {names}, whose values the function would not get. "
    "Make them fields, or pass a dict of the fields in place of the instance."
)


class MarkerResolver:
    """Removes the markers for validation, and afterwards restores those that a function's process applies."""

    def __init__(self, is_function: bool, union_members: set[str]) -> None:
        self.violations: list[Violation] = []
        self._is_function = is_function
        self._union_members = union_members
        self._class_names: dict[_Path, str] = {}
        self._unset_keys: dict[_Path, list[str]] = {}
        self._binary_paths: list[_Path] = []
        self._tags: dict[_Path, list[TypeTag]] = {}

    def remove_markers(self, value: Any, node: SchemaNode, path: _Path = ()) -> Any:
        """Return `value`, which is at `path` and has the schema `node`, as plain JSON. This may add `violations`."""
        if isinstance(value, list):
            item_nodes = itertools.chain(node.prefix_items, itertools.repeat(node.items))
            return [self.remove_markers(item, next(item_nodes), (*path, index)) for index, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        if BYTES in value:
            return self._resolve_bytes(value[BYTES], node, path)
        if NUMBER in value:
            if isinstance(value[NUMBER], str) and _JSON_NUMBER.fullmatch(value[NUMBER]):
                return json_decoding.parse_number(value[NUMBER])
            self._add_violation(path, f"{NUMBER} must be the text of a JSON number.")
            return None
        if SET in value:
            if "array" not in (node.types or ()):
                self._add_violation(path, "a value of type set is not JSON, and the schema declares no array here.")
            return self.remove_markers(value[SET], node, path)
        class_name = value.pop(CLASS, None)
        if self._is_function and node.fields and isinstance(class_name, str) and class_name in self._union_members:
            self._class_names[path] = class_name
        unset_keys = _pop_keys(value, UNSET)
        unstable_keys = _pop_keys(value, UNSTABLE)
        private_names = value.pop(PRIVATE, None)
        declares_class = any("properties" in schema for schema in node.alternatives)
        if class_name is not None and not declares_class:
            _remove_tags(value)  # A model whose class the signature does not declare arrives as plain JSON.
        tag_texts = value.pop(TYPES, ())
        if self._is_function and declares_class and private_names:
            self._add_violation(path, _PRIVATE_MESSAGE.format(names=str(private_names)[:200]))
        if self._is_function and node.fields:
            for key in unstable_keys:
                self._add_violation((*path, key), _UNSTABLE_MESSAGE)
            for key in unset_keys:
                if key in node.defaults and value[key] == node.defaults[key] and len(node.fields[key].options) != 1:
                    del value[key]
            # These come from a factory, were changed in place, or belong to one model of a union.
            if remaining_keys := [key for key in unset_keys if key in value]:
                self._unset_keys[path] = remaining_keys
        if self._is_function and tag_texts:
            self._select_tags(tag_texts, value, node, path)
        return {key: self.remove_markers(item, node.get_field(key), (*path, key)) for key, item in value.items()}

    def restore_markers(self, value: Any) -> Any:
        """Put the markers that the function needs back into the validated `value`, and return it."""
        for path, tags in self._tags.items():
            with contextlib.suppress(LookupError, TypeError):  # Validation has removed the object.
                members = _get_item(value, path)
                if tag_texts := [tag.to_text() for tag in tags if _is_applicable(tag, members)]:
                    members[TYPES] = tag_texts
        for path, keys in self._unset_keys.items():
            _get_item(value, path)[UNSET] = keys
        for path, class_name in self._class_names.items():
            _get_item(value, path)[CLASS] = class_name
        for path in self._binary_paths:
            _get_item(value, path[:-1])[path[-1]] = {BYTES: _get_item(value, path)}
        return value

    def _add_violation(self, path: _Path, message: str) -> None:
        self.violations.append(Violation(path, UNSUPPORTED_VALUE, message))

    def _select_tags(self, tag_texts: Any, members: dict[str, Any], node: SchemaNode, path: _Path) -> None:
        """Keep, drop or reject each of the `tag_texts` of the object `members`, which is at `path`."""
        try:
            tags = [TypeTag.from_text(text) for text in tag_texts]
        except (ValueError, TypeError, AttributeError):
            self._add_violation(path, f'{TYPES} must be a list of tags such as "Decimal /amount".')
            return
        for tag in tags:
            if tag.path[0] not in members:
                continue
            action = select_tag_action(tag, node)
            if action is TagAction.REJECT:
                self._add_violation((*path, *tag.path), describe_rejection(tag))
            elif action is TagAction.KEEP:
                self._tags.setdefault(path, []).append(tag)

    def _resolve_bytes(self, text: Any, node: SchemaNode, path: _Path) -> Any:
        """Convert bytes, sent as the Latin-1 `text`, to a string. Only a function can receive the bytes themselves."""
        if not isinstance(text, str) or max(text, default="") > "\xff":
            self._add_violation(path, f"{BYTES} must be Latin-1 text.")
        elif "string" not in (node.types or ()):
            self._add_violation(path, "a value of type bytes is not JSON, and the schema declares no string here.")
        else:
            with contextlib.suppress(UnicodeDecodeError):
                if text.isascii() or not self._is_function:
                    return text.encode("latin-1").decode()
            if self._is_function:
                self._binary_paths.append(path)
            else:
                self._add_violation(path, "these bytes are not UTF-8 text. Send them as a file.")
        return text


def find_union_members(schema: Any) -> set[str]:
    """Return the names of the definitions that share an `anyOf` with another object type, without a discriminator."""
    if isinstance(schema, list):
        return set[str]().union(*map(find_union_members, schema))
    if not isinstance(schema, dict):
        return set()
    names = find_union_members(list(schema.values()))
    if isinstance(members := schema.get("anyOf"), list):
        objects = [
            item for item in members if isinstance(item, dict) and ("$ref" in item or item.get("type") == "object")
        ]
        if len(objects) > 1:
            names |= {item["$ref"].rpartition("/")[2] for item in objects if "$ref" in item}
    return names


def _remove_tags(value: Any) -> None:
    """Remove the TYPES marker from every object in `value`."""
    if isinstance(value, dict):
        value.pop(TYPES, None)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            _remove_tags(item)


def _is_applicable(tag: TypeTag, members: dict[str, Any]) -> bool:
    """Return whether the value that `tag` describes is still in `members`, and has not been coerced to another type."""
    try:
        item = _get_item(members, tag.path)
    except (LookupError, TypeError):
        return False
    if tag.type_name in ("tuple", "set", "frozenset"):
        return isinstance(item, list)
    return tag.type_name in (KEY, ENUM, MIXIN_ENUM) or isinstance(item, str)


def _pop_keys(value: dict[str, Any], marker: str) -> list[str]:
    """Remove `marker` from `value`, and return the distinct keys of `value` that it listed."""
    keys = value.pop(marker, None)
    if not isinstance(keys, list):
        return []
    return list(dict.fromkeys(key for key in keys if isinstance(key, str) and key in value))


def _get_item(value: Any, path: _Path) -> Any:
    for key in path:
        value = value[key]
    return value
