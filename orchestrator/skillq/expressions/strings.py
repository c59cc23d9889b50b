"""CEL's string functions, with those of its strings extension. Indexes count code points."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from skillq.expressions.errors import ExpressionError

MAX_PRECISION = 100

# Unicode's White_Space. `str.strip` also removes the separators U+001C to U+001F.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_QUOTED_CHARACTERS = str.maketrans(
    {character: f"\\{code}" for character, code in zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True)}
)
# In RE2, which CEL specifies, these classes are ASCII. In Rust's engine they are Unicode.
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\s": r"[\t\n\f\r\x20]", r"\b": r"(?-u:\b)"}
_ASCII_CLASSES |= {r"\D": "[^0-9]", r"\W": "[^0-9A-Za-z_]", r"\S": r"[^\t\n\f\r\x20]", r"\B": r"(?-u:\B)"}
_FORMAT_CLAUSE = re.compile(r"%(?:\.([0-9]{1,9}))?(.?)", re.DOTALL)


def format_value(value: Any) -> str:
    """Return what `string()` gives for a scalar, and what the clause `%s` gives for any value."""
    if type(value) is float and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    if type(value) is bool or value is None:
        return {True: "true", False: "false", None: "null"}[value]
    if type(value) is list:
        return f"[{', '.join(map(format_value, value))}]"
    if type(value) is dict:
        return "{" + ", ".join(f"{key}: {format_value(value[key])}" for key in sorted(value)) + "}"
    return str(value)


def format_text(template: str, arguments: list[Any]) -> str:
    remaining = arguments[::-1]

    def replace_clause(clause: re.Match[str]) -> str:
        if clause[0] == "%%":
            return "%"
        if not remaining:
            raise ExpressionError(f"format has no argument for {clause[0]!r}")
        return _format_clause(clause, remaining.pop())

    return _FORMAT_CLAUSE.sub(replace_clause, template)


def _format_clause(clause: re.Match[str], value: Any) -> str:
    precision = int(clause[1] or 6)
    conversion = clause[2]
    is_number = type(value) in (int, float)
    if precision > MAX_PRECISION:
        raise ExpressionError(f"the precision of {clause[0]!r} must not exceed {MAX_PRECISION}")
    if conversion == "s" or (conversion == "d" and is_number):
        return format_value(value)
    if conversion in ("f", "e") and is_number:
        return format(value, f".{precision}{conversion}")
    if conversion in ("x", "X") and type(value) is str:
        return value.encode().hex() if conversion == "x" else value.encode().hex().upper()
    if (conversion in ("b", "o", "x", "X") and is_number) or (conversion == "b" and type(value) is bool):
        return format(_require_integer(value), conversion)
    raise ExpressionError(f"format cannot apply {clause[0]!r} to {format_value(value):.60}")


def quote_text(text: str) -> str:
    return f'"{text.translate(_QUOTED_CHARACTERS)}"'


def trim_whitespace(text: str) -> str:
    return text.strip(_WHITESPACE)


def get_character(text: str, index: float) -> str:
    start = _require_index(text, index)
    return text[start : start + 1]


def get_substring(text: str, start: float, end: float | None = None) -> str:
    if end is not None and end < start:
        raise ExpressionError(f"the end {end} of a substring is before its start {start}")
    return text[_require_index(text, start) : None if end is None else _require_index(text, end)]


def find_first(text: str, substring: str, start: float = 0) -> int:
    return text.find(substring, _require_index(text, start))


def find_last(text: str, substring: str, last_start: float | None = None) -> int:
    end = len(text) if last_start is None else _require_index(text, last_start) + len(substring)
    return text.rfind(substring, 0, end)


def replace_text(text: str, old: str, new: str, limit: float = -1) -> str:
    return text.replace(old, new, _require_integer(limit))


def split_text(text: str, separator: str, limit: float = -1) -> list[str]:
    """Return at most `limit` parts, unless that is negative. An empty `separator` splits into characters."""
    max_splits = _require_integer(limit) - 1 if limit > 0 else len(text)
    if limit == 0:
        return []
    if separator:
        return text.split(separator, max_splits)
    return [*text[:max_splits], *([text[max_splits:]] if len(text) > max_splits else [])]


@lru_cache(maxsize=64)
def compile_matcher(pattern: str) -> Callable[[str], bool]:
    """Unlike Python's, pydantic's patterns run in linear time, as CEL requires."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    translated = re.sub(r"\\.", lambda escape: _ASCII_CLASSES.get(escape[0], escape[0]), pattern)
    try:
        return SchemaValidator(core_schema.str_schema(pattern=translated)).isinstance_python
    except SchemaError:
        raise ExpressionError(f"{pattern!r:.60} is not a pattern") from None


def _require_integer(number: float) -> int:
    if number != int(number):
        raise ExpressionError(f"expected an integer, got {number}")
    return int(number)


def _require_index(text: str, index: float) -> int:
    if not 0 <= index <= len(text):
        raise ExpressionError(f"the index {index} is out of range for a string of size {len(text):,}")
    return _require_integer(index)
