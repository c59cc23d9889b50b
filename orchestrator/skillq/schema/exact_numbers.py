"""Keep a float from rounding a JSON number that a field reads exactly, as an integer or a Decimal does."""

import functools
import re
from decimal import Decimal
from typing import Any

import msgspec

from skillq import json_decoding
from skillq.schema.introspection import SchemaNode
from skillq.schema.violations import INEXACT_NUMBER, ValuePath, Violation

_MAX_EXACT_INTEGER = 2**53
_FLOAT_DIGITS = 15
_LONG_NUMBER = re.compile(rb"[0-9.]{16}|[eE]-[0-9]{3}")


def describe_inexact_number(path: ValuePath) -> Violation:
    return Violation(
        path, INEXACT_NUMBER, "this number has more digits than a float holds exactly. Send it as a string."
    )


@functools.lru_cache(maxsize=4096)
def accepts_decimal(node: SchemaNode) -> bool:
    """Return whether `node` may be a Decimal, which pydantic declares as a number or a string."""
    return node.types is not None and {"number", "string"} <= node.types


@functools.lru_cache(maxsize=4096)
def holds_decimal(node: SchemaNode) -> bool:
    """Return whether the value of `node`, or one of its direct items, may be a Decimal."""
    return any(map(accepts_decimal, (node, node.items, node.additional_fields)))


class NumberLiterals:
    """The numbers of a JSON text as they were written. The text is decoded again only if it has a long one."""

    def __init__(self, text: bytes) -> None:
        self._text = text
        self._embedded_values: dict[str, Any] = {}

    def get_integer(self, number: float, path: ValuePath) -> int | None:
        """Return the integer that the whole float `number` at `path` was written as, or None if that is uncertain."""
        if (literal := self._get_rounded_literal(path)) is not None:
            return int(literal) if literal == literal.to_integral_value() else None
        return None if _may_be_rounded(number) else int(Decimal(repr(number)))

    def is_exact(self, number: float, path: ValuePath) -> bool:
        """Return whether the float `number` at `path` is exactly the number that was written."""
        return not _may_be_rounded(number) and self._get_rounded_literal(path) is None

    @functools.cached_property
    def _exact_value(self) -> Any:
        return json_decoding.decode_exact(self._text) if _LONG_NUMBER.search(self._text) else None

    def _decode_embedded(self, text: str) -> Any:
        if text not in self._embedded_values:
            self._embedded_values[text] = json_decoding.decode_exact(text.strip().encode())
        return self._embedded_values[text]

    def _get_rounded_literal(self, path: ValuePath) -> Decimal | None:
        """Return the number that was written at `path` if a float rounds it, and otherwise None."""
        value = self._exact_value
        for key in path:
            if isinstance(value, str):  # Coercion has decoded this string as JSON.
                value = self._decode_embedded(value)
            if not isinstance(value, dict | list):
                return None
            value = value.get(key) if isinstance(value, dict) else value[int(key)]
        return Decimal(bytes(value).decode()) if isinstance(value, msgspec.Raw) else None


def _may_be_rounded(number: float) -> bool:
    """True for a float that uses all its digits before the decimal point. A caller's own parser may have rounded it."""
    return abs(number) >= _MAX_EXACT_INTEGER and float(f"{number:.{_FLOAT_DIGITS}g}") != number
