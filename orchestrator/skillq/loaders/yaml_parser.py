"""Parse YAML into JSON types, and record the line of each value.

Only true, false, null and numbers in canonical form are converted, so `no`, `007`, `1.10` and dates remain the
strings that were written. Nesting depth and alias expansion are bounded.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import yaml

from skillq.limits import MAX_DEPTH

KeyPath = tuple[str | int, ...]
LineNumbers = dict[KeyPath, int]
"""The line, counted from 1, on which the value at each path begins."""

_MAX_VALUES = 100_000
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}


class YamlError(ValueError):
    def __init__(self, message: str, line: int) -> None:
        super().__init__(message)
        self.line = line


class YamlTooLargeError(YamlError):
    """The document exceeds the limit on nesting depth or on the number of values."""


class DuplicateKeyError(YamlError):
    def __init__(self, key: str, line: int) -> None:
        super().__init__(f'"{key}" appears twice', line)


def parse_yaml(text: str) -> tuple[Any, LineNumbers]:
    """Return the value of the single YAML document `text`, and its line numbers. Raises YamlError."""
    try:
        events = yaml.parse(text, yaml.CBaseLoader)
        builder = _ValueBuilder(events)
        root_event = next((event for event in events if isinstance(event, yaml.NodeEvent)), None)
        value = builder.build_value(root_event, ()) if root_event else None
        for event in events:
            if isinstance(event, yaml.NodeEvent) and getattr(event, "value", None) != "":
                raise YamlError("a second document begins here. Give each its own file", _get_line_number(event))
        return value, builder.lines
    except yaml.MarkedYAMLError as error:
        index = error.problem_mark.line if error.problem_mark else 0
        has_tab = "".join(split_lines(text)[index : index + 1]).lstrip(" ").startswith("\t")
        hint = ". Indent with spaces, not tabs" if has_tab else ""
        raise YamlError(f"{error.problem or 'bad YAML'}{hint}", index + 1) from None
    except yaml.YAMLError as error:
        raise YamlError(str(error).splitlines()[0], 1) from None


def normalize_key(key: str) -> str:
    """Return the field name that `key` stands for: `On-Failure` and `on failure` are both `on_failure`."""
    return key.strip().lower().replace("-", "_").replace(" ", "_")


def split_lines(text: str) -> list[str]:
    """Split at the characters that YAML counts as line breaks, so that line numbers agree."""
    return re.split("\r\n|[\r\n\x85\u2028\u2029]", text)


def iterate_lines(text: str, lines: LineNumbers) -> Iterator[tuple[int, str, str, KeyPath]]:
    """Yield the number of each line, its text, the next line's text, and the path of the last value begun so far."""
    path_by_line = {number: path for path, number in lines.items()}
    path: KeyPath = ()
    for number, (line, next_line) in enumerate(itertools.pairwise([*split_lines(text), ""]), 1):
        path = path_by_line.get(number, path)
        yield number, line, next_line, path


class _ValueBuilder:
    """Builds values from the parser's events. PyYAML's own composer would neither bound them nor keep their lines."""

    def __init__(self, events: Iterator[Any]) -> None:
        self.lines: LineNumbers = {}
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        """The value and the size of each anchor."""
        self._size = 0
        """The size so far with aliases expanded: 1 for a collection, 2 for a scalar, and 1 for each 100 characters."""

    def build_value(self, event: Any, path: KeyPath) -> Any:
        """Return the value at `path`, which begins with `event`, and consume the rest of its events."""
        line = _get_line_number(event)
        self.lines.setdefault(path, line)
        if len(path) > MAX_DEPTH:
            raise YamlTooLargeError(f"nested more than {MAX_DEPTH} levels deep", line)
        size_before = self._size
        value: Any
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise YamlError(f"the alias *{event.anchor} has no anchor", line)
            value, size = self._anchors[event.anchor]
            self._size += size
        elif isinstance(event, yaml.ScalarEvent):
            value = event.value if event.style or event.tag else _convert_plain_scalar(event.value)
            self._size += 1 + len(event.value) // 100
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self.build_value(item, (*path, index)) for index, item in enumerate(self._iterate_members())]
        else:
            value = self._build_mapping(path)
        self._size += 1
        if self._size > 2 * _MAX_VALUES:
            raise YamlTooLargeError(f"more than {_MAX_VALUES:,} values once aliases are expanded", line)
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self._anchors[event.anchor] = (value, self._size - size_before)
        return value

    def _build_mapping(self, path: KeyPath) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key_event in self._iterate_members():
            line = _get_line_number(key_event)
            if not isinstance(key_event, yaml.ScalarEvent):
                raise YamlError("a key must be text", line)
            key = key_event.value
            if key in mapping:
                raise DuplicateKeyError(key, line)
            self.lines[*path, key] = line
            mapping[key] = self.build_value(next(self._events), (*path, key))
        if isinstance(mapping.get("<<"), dict):  # The merge key.
            mapping = mapping.pop("<<") | mapping
        return mapping

    def _iterate_members(self) -> Iterator[Any]:
        """Yield the first event of each item or key, up to the end of the current collection."""
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event


def _get_line_number(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _convert_plain_scalar(text: str) -> Any:
    """Return the constant or number that the unquoted `text` spells. A number must print back as `text`."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if re.fullmatch(r"-?(0|[1-9]\d{0,30})(\.\d+)?", text):
        number = float(text) if "." in text else int(text)
        if str(number) == text:
            return number
    return text
