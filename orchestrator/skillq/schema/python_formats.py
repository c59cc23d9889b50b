"""Accept the values of Python's types for which pydantic's schemas name a narrower JSON Schema format.

RFC 3339 has no naive datetime or time, and no negative or fractional duration; RFC 3986 is stricter than `AnyUrl`, and
ECMA 262 than `re`. The gateway checks the outline of such a value, and pydantic checks the rest in the worker.
"""

from typing import Any

_TIME = r"[0-9]{2}:[0-9]{2}(:[0-9]{2}(\.[0-9]+)?)?"
_PATTERNS = {
    "date-time": rf"^[0-9]{{4}}-[0-9]{{2}}-[0-9]{{2}}[T ]{_TIME}$",
    "time": rf"^{_TIME}$",
    "duration": r"^-?P[0-9.YMWDTHS]+$",
    "uri": r"^[A-Za-z][A-Za-z0-9+.-]*:\S+$",
    "regex": "",
}


def relax_formats(node: Any) -> Any:
    """Return a copy of the schema in which each of these formats applies only to text outside its pattern."""
    if isinstance(node, list):
        return [relax_formats(item) for item in node]
    if not isinstance(node, dict):
        return node
    relaxed = {key: value if key in ("const", "enum") else relax_formats(value) for key, value in node.items()}
    format_name = node.get("format")
    if node.get("type") == "string" and isinstance(format_name, str) and format_name in _PATTERNS and "if" not in node:
        relaxed |= {"if": {"pattern": _PATTERNS[format_name]}, "else": {"format": relaxed.pop("format")}}
    return relaxed
