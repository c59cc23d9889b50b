"""Recognize a field that was written where YAML reads it as text, or as part of another field.

A guard is a field whose loss lets a job do more than its author allowed. A line counts as a guard if its
key resembles the guard's name and its value fits the guard, so `date: 2030-01-01` is not a misspelt `rate`.
"""

import json
import re
import unicodedata
from collections.abc import Collection, Iterator
from typing import Any

from skillq.limits import LimitOverrides
from skillq.loaders.spelling import find_similar_name, normalize_name
from skillq.loaders.yaml_parser import KeyPath

FLAGS = ("confirm", "at_most_once")
GUARDS = (*FLAGS, "limits", "concurrency", "rate", "calls")
LIMIT_NAMES: tuple[str, ...] = LimitOverrides.__struct_fields__
SKILL_GUARDS = (*GUARDS, *LIMIT_NAMES)

_BOOLEAN = r"true|false|yes|no|on|off|[01yn]"
_NUMBER = r"\d[\d.,_]*(?: ?[a-z]{1,3})?"
_NAME_LIST = r"\[.*|(?:- +)?[\w.@+-]+(?: *, *[\w.@+-]+)*$"
_GUARD_VALUES = {
    **dict.fromkeys((*FLAGS, "writeOnly"), _BOOLEAN),
    **dict.fromkeys(("concurrency", "max_parallel", *LIMIT_NAMES), _NUMBER),
    "limits": r"\{.*|\w+ *[:=] *\d.*",
    "rate": r"\d+ *(?:/|per) *\d* *[smhd][a-z]*",
    "calls": _NAME_LIST,
    "approve": r".*\?|.*\$\{\{.*",
    "if": r"(?:\$\{\{|!?(?:has\(|steps\.|input\.)).*",
}
# Prose and other tools' fields use these names too, so they count only when spelt correctly, with a fitting value.
_OTHER_VALUES = {
    **dict.fromkeys(("name", "domain"), r"[\w.-]*\w"),
    **dict.fromkeys(("retries", "retry_delay_s"), _NUMBER),
    **dict.fromkeys(("tags", "aliases", "network", "secrets", "dependencies"), _NAME_LIST),
    **dict.fromkeys(("examples", "not_for"), r"\[.*\]"),
    "version": r"v?\d[\w.+-]*",
    "icon": r"\S+",
}
OTHER_FIELDS = tuple(_OTHER_VALUES)
_MAX_LINE_LENGTH = 300
_MAX_KEY_LENGTH = 24


def find_field_in_line(line: str, next_line: str, names: Collection[str]) -> str | None:
    """Return which of `names` the line looks like. `next_line` holds the value if `line` ends at its colon."""
    visible = "".join(char for char in line[:_MAX_LINE_LENGTH] if unicodedata.category(char) != "Cf")
    text = unicodedata.normalize("NFKC", visible).strip()
    if text.startswith("#") or re.fullmatch(r"""- +(["']).*\1""", text):
        return None  # A comment, or a list item that was quoted on purpose.
    if line.rstrip() in names or ("_" in text and text in names):
        return text
    text = re.sub(r"^[\W_]+|\s+#.*", "", text)
    # The key can end at any punctuation or space, because the colon itself may be missing or mistyped.
    for separator in re.finditer(r"[^\w\[{]+|(?=[\[{])|(?<=[a-z])(?=\d|true$)", text):
        if separator.start() > _MAX_KEY_LENGTH:
            break
        key, value = text[: separator.start()], text[separator.end() :]
        if "${{" in text and separator[0].endswith("$"):
            value = f"${value}"
        has_colon = bool(re.search("[:=\u2236\ua789]", separator[0]))
        if has_colon or (line[:1].isalpha() and " " not in value):
            name = _match_entry(key, value or next_line.strip(), names, has_colon)
        else:
            name = _match_entry_without_colon(key, value, names)
        if name or has_colon:
            return name
    return None


def find_field_at_end(text: str, names: Collection[str]) -> str | None:
    """Return the field that ends `text`, as when the line break before it is missing."""
    for name in names:
        if re.search(rf"{name}: +(?:{_GUARD_VALUES[name]})$", text[-_MAX_LINE_LENGTH:].rstrip()):
            return name
    return None


def find_flag_after_text(line: str) -> str | None:
    """Return the flag that ends the value on `line` without a space after its colon, which YAML reads as text."""
    value = unicodedata.normalize("NFKC", line.partition(":")[2][-_MAX_LINE_LENGTH:])
    match = re.search(rf"({'|'.join(FLAGS)}) *: *true\s*$", value, re.IGNORECASE)
    return match[1].lower() if match else None


def find_nested_fields(value: Any, path: KeyPath, names: Collection[str]) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path and name of each mapping entry under `value` that looks like one of `names`."""
    if is_example_input(path):
        return
    if isinstance(value, dict):
        for key, item in value.items():
            if name := find_field_in_entry(key, item, names):
                yield (*path, key), name
            yield from find_nested_fields(item, (*path, key), names)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from find_nested_fields(item, (*path, index), names)


def find_field_in_entry(key: Any, value: Any, names: Collection[str]) -> str | None:
    """Return which of `names` a parsed mapping entry looks like."""
    if value is None:
        return find_field_in_line(str(key), "", names)
    text = value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)
    return find_field_in_line(f"{key}: {text}", "", names)


def is_example_input(path: KeyPath) -> bool:
    """The input of an example is data, whose fields may have any name."""
    return path[2:3] == ("input",) and normalize_name(str(path[0])) == "examples"


def describe_stray_field(name: str, in_limits: bool = True) -> str:
    """Return the message for a line that looks like the field `name`. With `in_limits`, a limit goes under `limits`."""
    spelling = f"limits: {{{name}: …}}" if in_limits and name in LIMIT_NAMES else f"{name}: …"
    return (
        f'this line has no effect as it is written. Did you mean "{name}"? '
        f"Write `{spelling}` on a line of its own, aligned with the other fields. If it is text, reword it"
    )


def _match_entry(key: str, value: str, names: Collection[str], has_colon: bool) -> str | None:
    """Return which of `names` the entry `key: value` looks like."""
    value = value.strip("\"' ")
    for name in names:
        is_same_name = normalize_name(key) == normalize_name(name)
        if name in _OTHER_VALUES:
            is_field = has_colon and is_same_name and bool(re.fullmatch(_OTHER_VALUES[name], value))
        elif is_same_name and name != "if" and has_colon and (key == name or " " not in value):
            is_field = True
        else:
            is_field = _has_guard_value(name, value, whole=False) and _resembles_guard(key, name, value)
        if is_field:
            return name
    return None


def _match_entry_without_colon(key: str, value: str, names: Collection[str]) -> str | None:
    """Without a colon, prose such as `calls home` or `approve it?` must not count."""
    for name in names:
        if name in _OTHER_VALUES or name in ("approve", "if") or (name == "calls" and not value.startswith("[")):
            continue
        if _has_guard_value(name, value, whole=True) and _resembles_guard(key, name, value):
            return name
    return None


def _has_guard_value(name: str, value: str, whole: bool) -> bool:
    """Return whether `value` is, or unless `whole` begins with, a plausible value of the guard `name`."""
    ending = r"\W*$" if whole else r"(?!\w)"
    if re.match(rf"(?:{_GUARD_VALUES[name]}){ending}", value, re.IGNORECASE):
        return True
    return _GUARD_VALUES[name] == _BOOLEAN and find_similar_name(value, ["true"], max_edits=1) is not None


def _resembles_guard(key: str, name: str, value: str) -> bool:
    """Return whether `key` is a misspelling or a variant of the guard `name`."""
    if name == "if":
        return key.lower() == name
    # `rate_limit` and `needs_confirmation` name the guard as one of their words.
    if name in GUARDS and name != "calls" and re.search(rf"(?:^|[_-]){name}(?:ation)?(?:[_-]|$)", key.lower()):
        return True
    if name == "confirm" and re.search(r"(?:^|[_-])approv(?:e|al)(?:[_-]required)?$", key.lower()):
        return value.lower() in ("true", "yes")
    # Nearly any word is a possible value of `calls`, so its key must be closer.
    max_edits = 1 if name == "calls" and not value.startswith("[") else 2
    return find_similar_name(key, [name], max_edits) is not None
