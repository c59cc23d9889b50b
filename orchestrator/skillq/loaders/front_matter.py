"""Split a SKILL.md into its YAML front matter and its Markdown instructions.

A text field that is invalid YAML, such as an unquoted sentence with a colon, is accepted as plain text. But a line
that looks like one of skillq's fields is never read as text: see `stray_fields`.
"""

import contextlib
import io
import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from skillq.catalog.manifest import SkillDeclaration
from skillq.loaders import stray_fields, yaml_parser
from skillq.loaders.stray_fields import GUARDS, OTHER_FIELDS, SKILL_GUARDS
from skillq.loaders.yaml_parser import DuplicateKeyError, YamlError, YamlTooLargeError

_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_ENTRY_START = re.compile(r"^(?=[A-Za-z_][\w -]*:(?:\s|$))", re.MULTILINE)
_TEXT_FIELDS = ("name", "description", "icon", "tags", "aliases", "examples", "not_for")
_CODE_FENCE = re.compile(r"\s*(```|~~~)")


class StrayFieldError(YamlError):
    """A line looks like a field, and would not be read as one."""


@dataclass
class SkillDocument:
    fields: dict[str, Any] = field(default_factory=dict)
    """The front matter, with its top-level keys normalized."""
    lines: dict[str, int] = field(default_factory=dict)
    """The line number of each of `fields`."""
    body: str = ""
    lines_by_path: yaml_parser.LineNumbers = field(default_factory=dict)
    """The line on which each value begins, at any depth, by its keys as they were written."""


def parse_document(content: bytes) -> SkillDocument:
    """Parse the `content` of a SKILL.md. Raises YamlError or UnicodeDecodeError."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()  # This also normalizes line breaks.
    match = _FRONT_MATTER.match(text)
    if match is None:
        if text.lstrip().startswith("---"):
            raise YamlError("the front matter has no closing --- line", 1)
        _check_text_without_front_matter(text)
        return SkillDocument(body=text)
    body = text[match.end() :]
    document = SkillDocument(body=body.lstrip("\n"))
    line_offset = _count_line_breaks(text[: match.start(1)])
    try:
        _add_yaml(document, match[1], line_offset)
    except YamlTooLargeError:
        raise
    except YamlError:
        # The usual cause is a sentence with a colon. Parsing each entry separately confines the error to it.
        document = SkillDocument(body=document.body)
        for entry in _ENTRY_START.split(match[1]):
            _add_entry(document, entry, line_offset)
            line_offset += _count_line_breaks(entry)
    _check_front_matter(document, text[: match.end(1)])
    _check_start_of_body(body, _count_line_breaks(text[: match.end()]))
    return document


def _add_yaml(document: SkillDocument, text: str, line_offset: int) -> None:
    """Add the fields of the YAML mapping `text`, which follows `line_offset` lines of the file. Raises YamlError."""
    try:
        fields, lines = yaml_parser.parse_yaml(text)
    except YamlError as error:
        error.line += line_offset
        raise
    if not isinstance(fields, dict | None):
        message = "the front matter must be `key: value` lines, with an ASCII space after the colon"
        raise YamlError(message, line_offset + 1)
    for key, value in (fields or {}).items():
        _set_field(document, key, value, lines.get((key,), 1) + line_offset)
    document.lines_by_path |= {path: number + line_offset for path, number in lines.items() if path}


def _add_entry(document: SkillDocument, entry: str, line_offset: int) -> None:
    """Add one top-level `entry`. If it is invalid YAML, read its value as plain text where that is safe."""
    try:
        _add_yaml(document, entry, line_offset)
    except YamlError as error:
        key, _, value = entry.partition(":")
        for line_number, line in enumerate(yaml_parser.split_lines(value), line_offset + 1):
            if name := stray_fields.find_field_at_end(line, GUARDS):
                raise StrayFieldError(stray_fields.describe_stray_field(name), line_number) from None
        is_declared_field = yaml_parser.normalize_key(key) in SkillDeclaration.__struct_fields__
        is_text = key.lower() == "description" or re.match(r" +[^\s\[{&]", value)
        if not _ENTRY_START.match(entry) or isinstance(error, DuplicateKeyError) or (is_declared_field and not is_text):
            raise
        with contextlib.suppress(ValueError):  # JSON escapes an emoji as a surrogate pair, which YAML rejects.
            value = msgspec.json.decode(value, type=str)
        _set_field(document, key, " ".join(value.split()), line_offset + 1)
        document.lines_by_path[key,] = line_offset + 1


def _set_field(document: SkillDocument, key: str, value: Any, line_number: int) -> None:
    """Raise DuplicateKeyError if `document` has another value under any spelling of `key`."""
    name = yaml_parser.normalize_key(key)
    if document.fields.get(name, value) != value:
        raise DuplicateKeyError(name, line_number)
    document.fields[name] = value
    document.lines[name] = line_number


def _check_front_matter(document: SkillDocument, text: str) -> None:
    """Raise StrayFieldError for a line of `text` that looks like a field and was not read as one."""
    field_lines = {number for name, number in document.lines.items() if name in SkillDeclaration.__struct_fields__}
    key_lines = {number for path, number in document.lines_by_path.items() if isinstance(path[-1], str)}
    for number, line, next_line, path in yaml_parser.iterate_lines(text, document.lines_by_path):
        parent = yaml_parser.normalize_key(str(path[0])) if path else ""
        if number in field_lines and parent in _TEXT_FIELDS and (flag := stray_fields.find_flag_after_text(line)):
            raise StrayFieldError(stray_fields.describe_stray_field(flag), number)
        if number in field_lines or stray_fields.is_example_input(path) or (parent == "limits" and path[1:]):
            continue
        # Other tools have keys such as `metadata.version`, and a list item may begin with any word.
        is_continuation = number not in key_lines and len(path) == 1
        names = (*SKILL_GUARDS, *OTHER_FIELDS) if is_continuation else SKILL_GUARDS
        if name := stray_fields.find_field_in_line(line, next_line, names):
            raise StrayFieldError(stray_fields.describe_stray_field(name), number)


def _check_start_of_body(body: str, line_offset: int) -> None:
    """Check the lines that a misplaced `---` cuts off: those before a second `---`, or else before the first prose."""
    lines = list(itertools.takewhile(lambda line: not _CODE_FENCE.match(line), yaml_parser.split_lines(body)))
    end = 0
    for index, (previous, line) in enumerate(itertools.pairwise(["", *lines])):
        starts_paragraph = end and not previous.strip() and line.strip()
        if starts_paragraph and not re.match(r"\s|[\w-]+ *[:\uff1a=]|---", line):
            break
        if line.strip():
            end = index + 1
    fence_index = next((index for index, line in enumerate(lines) if line.rstrip() == "---"), 0)
    if fence_index and lines[fence_index - 1].strip():  # A horizontal rule has an empty line above it.
        end = max(end, fence_index)
    _check_markdown(lines[:end], line_offset)


def _check_text_without_front_matter(text: str) -> None:
    """A mistyped opening `---`, or a line above it, must not turn the guards into instructions."""
    lines = yaml_parser.split_lines(text)
    fence_indexes = [index for index, line in enumerate(lines) if index and _CODE_FENCE.match(line)]
    _check_markdown(lines[: min(fence_indexes, default=len(lines))], 0)


def _check_markdown(lines: list[str], line_offset: int) -> None:
    """Raise StrayFieldError if one of `lines`, which are outside the front matter, looks like a guard."""
    for number, (line, next_line) in enumerate(itertools.pairwise([*lines, ""]), line_offset + 1):
        if re.match(r"\s*([-*+>|] |\*\*|`)", line):
            continue  # Markdown that describes a parameter.
        if name := stray_fields.find_field_in_line(line, next_line, GUARDS):
            message = f'"{name}" is in no front matter, so it has no effect. Put it between two --- lines'
            raise StrayFieldError(f"{message} at the start of the file", number)


def _count_line_breaks(text: str) -> int:
    return len(yaml_parser.split_lines(text)) - 1
