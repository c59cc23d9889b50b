"""Convert strings to the types that a schema declares, as for a model or a shell that sends `"5"` for an integer.

A value is converted only if that is unambiguous and lossless. Any other is left for the validator to report.
"""

import re
from decimal import Decimal
from typing import Any

from skillq import json_decoding
from skillq.schema.introspection import SchemaNode, get_type_name

_CONSTANTS = {"true": True, "yes": True, "false": False, "no": False, "null": None, "none": None}
_NUMBER = re.compile(r"[+-]?(?:[0-9]{1,300}(?:\.[0-9]{0,300})?|\.[0-9]{1,300})(?:[eE][+-]?[0-9]{1,2})?")
_MAX_EXACT_INTEGER = 2**53


def coerce_value(value: Any, node: SchemaNode) -> Any:
    """Return `value` with its strings converted to the types of `node`, and without nulls that mean "absent"."""
    if node.is_unconstrained:
        return value
    if isinstance(value, str):
        value = _coerce_string(value, node)
    if isinstance(value, list):
        prefix_items = node.prefix_items
        return [
            coerce_value(item, prefix_items[index] if index < len(prefix_items) else node.items)
            for index, item in enumerate(value)
        ]
    if isinstance(value, dict):
        return {
            name: coerce_value(item, node.fields.get(name) or node.additional_fields)
            for name, item in value.items()
            if item is not None or not _is_null_absent(name, node)
        }
    return value


def _is_null_absent(name: str, node: SchemaNode) -> bool:
    """Return whether the field `name` may be omitted but not be null. Models send null for such a field."""
    types = node.fields[name].types if name in node.fields else None
    return types is not None and "null" not in types and (name not in node.required or name in node.defaults)


def _coerce_string(text: str, node: SchemaNode) -> Any:
    """Return the option of `node` that equals `text` ignoring case, or else the first reading of an allowed type."""
    if not node.options and (number := _parse_plain_number(text, node)) is not None:
        return number
    if text in node.options:
        return text
    folded = text.strip().casefold()
    if matches := {option for option in node.options if isinstance(option, str) and option.casefold() == folded}:
        return matches.pop() if len(matches) == 1 else text
    if node.types is None or ("string" in node.types and not node.options):
        return text
    for candidate in _list_candidates(text.strip(), folded):
        if get_type_name(candidate) in node.types:
            return candidate
    return text


def _parse_plain_number(text: str, node: SchemaNode) -> int | float | None:
    """Return the number that Python writes as exactly `text`, if `node` needs a number. This avoids `Decimal`."""
    types = node.types
    if types is None or "string" in types or "integer" not in types or len(text) > 24:
        return None
    try:
        number = float(text) if "." in text and "number" in types else int(text)
    except ValueError:
        return None
    return number if repr(number) == text else None


def _list_candidates(text: str, folded: str) -> list[Any]:
    """Return the values other than a string that `text` can mean, best first. `folded` is its case-folded form."""
    if folded in _CONSTANTS:
        return [_CONSTANTS[folded]]
    if _NUMBER.fullmatch(text):
        number = Decimal(text)
        floats = [float(number)] if Decimal(repr(float(number))) == number else []  # Only if it is not rounded.
        if number != int(number):
            return floats
        if text in ("0", "1"):
            return [int(number), bool(number)]
        if text.lstrip("+-").isdigit() or abs(number) >= _MAX_EXACT_INTEGER:
            return [int(number)]
        return [*floats, int(number)]
    if text.startswith(("[", "{")):
        try:
            return [json_decoding.decode(text.encode())]
        except ValueError:
            return []
    return []
