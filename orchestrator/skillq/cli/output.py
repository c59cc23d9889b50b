"""Print text, tables and JSON. Results go to stdout and diagnostics to stderr, with control characters escaped."""

import itertools
import json
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from skillq.errors import SkillqError

if TYPE_CHECKING:
    from skillq.results import Result

_COLOR_SEQUENCE = re.compile(r"\x1b\[[0-9;]*m")
# C0 and C1 controls except tab and newline, bidirectional overrides, and surrogates.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_COLUMN_SEPARATOR = "  "
_MIN_LAST_COLUMN_WIDTH = 24


def escape_control_characters(text: str) -> str:
    """Replace control characters with \\uXXXX, which is valid JSON, so that a skill cannot control the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text.replace("\r\n", "\n"))


def print_text(text: str) -> None:
    print(escape_control_characters(text))


def print_diagnostic(text: str) -> None:
    """Print `text` on stderr, after any output that stdout has buffered."""
    sys.stdout.flush()
    print(escape_control_characters(text), file=sys.stderr)


def print_json(value: Any, indent: int | None = 2) -> None:
    import msgspec

    print_text(json.dumps(msgspec.to_builtins(value), indent=indent, ensure_ascii=False))


def print_error(error: SkillqError, as_json: bool) -> None:
    """Print `error` on stderr, or with `as_json` on stdout in the shape of a failed result."""
    if as_json:
        fields = {"code": error.code, "message": error.message, "retryable": error.retryable, "details": error.details}
        print_json({"status": "error", "error": fields})
    else:
        _print_error_text(error.code, error.message, error.details)


def print_result(result: "Result", as_json: bool) -> int:
    """Print `result`, and return the exit code for it. Without `as_json`, only its data goes to stdout."""
    exit_code = 0 if result.ok else 1
    if as_json:
        print_json(result)
        return exit_code
    for log in (result.stdout, result.stderr):
        if log:
            print_diagnostic(log.removesuffix("\n"))
    if result.ok:
        print_json(result.data)
    elif result.error:
        _print_error_text(result.error.code, result.error.message, result.error.details)
    else:
        print_diagnostic(f"Job {result.job_id} is {result.status}. `skillq jobs follow {result.job_id}` waits for it.")
    return exit_code


def print_streams(result: "Result") -> None:
    """Copy a script's stdout and stderr to those of this process. They are escaped only for a terminal."""
    for stream, text in ((sys.stdout, result.stdout), (sys.stderr, result.stderr)):
        stream.write(escape_control_characters(_COLOR_SEQUENCE.sub("", text)) if stream.isatty() else text)
        stream.flush()


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]], empty_message: str = "") -> None:
    """Print aligned columns, or `empty_message` if there are no `rows`. On a terminal, truncate the last column."""
    if not rows:
        print_diagnostic(empty_message)
        return
    max_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else None
    print("\n".join(_format_table_lines(header, rows, max_width)))


def print_fields(fields: dict[str, Any]) -> None:
    """Print one line for each of `fields` that is not empty."""
    values_by_name = {name: value for name, value in fields.items() if value not in (None, "", [], {})}
    name_width = max(map(len, values_by_name))
    for name, value in values_by_name.items():
        print(f"{name:<{name_width}}  {format_cell(value)}")


def print_written_files(written_paths: list[str], kept_paths: list[str], as_json: bool, next_step: str) -> None:
    """Report the files that a command created, and those that it left unchanged because they existed."""
    if as_json:
        print_json({"written": written_paths, "kept": kept_paths})
        return
    for path in written_paths:
        print_text(f"Wrote {path}")
    for path in kept_paths:
        print_text(f"Kept {path}")
    print_text(f"\n{next_step}")


def format_shapes(shapes: Mapping[str, Mapping[str, str]]) -> str:
    """Tabulate the `input`, `actual` and `expected` entries of `shapes`, each of which maps JSON paths to types."""
    actual = shapes.get("actual", {})
    expected = shapes.get("expected", {})
    input_cells = [f"{path}: {type_name}" for path, type_name in shapes.get("input", {}).items()]
    output_cell_pairs = [
        [f"{path}: {types[path]}" if path in types else "-" for types in (actual, expected)]
        for path in {**expected, **actual}
    ]
    rows = [
        [input_cell or "", *(output_cells or ["", ""])]
        for input_cell, output_cells in itertools.zip_longest(input_cells, output_cell_pairs)
    ]
    return "\n".join(_format_table_lines(["input", "actual", "expected"], rows, None))


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_cell(value: Any) -> str:
    """Return `value` as escaped text on one line. A time is shown in the local time zone."""
    if value is None:
        return ""
    if isinstance(value, datetime):
        return value.astimezone().strftime("%Y-%m-%d %H:%M:%S")
    if isinstance(value, list):
        return ", ".join(map(format_cell, value))
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
    return escape_control_characters(" ".join(text.split()))


def _print_error_text(code: str, message: str, details: dict[str, Any]) -> None:
    """A skill can put any value in `details`, so the type of each entry is checked."""
    problems = details.get("problems")
    if isinstance(problems, list) and len(problems) > 1 and all(isinstance(problem, dict) for problem in problems):
        lines = [f"{problem.get('path')}: {problem.get('message')}".removeprefix(": ") for problem in problems]
        message = "\n  ".join([message.partition(": ")[0] + ":", *lines])
    traceback = details.get("traceback")
    if isinstance(traceback, list):
        message += "".join(f"\n  at {frame}" for frame in reversed(traceback))
    print_diagnostic(f"{code}: {message}")
    shapes = details.get("shapes")
    if isinstance(shapes, dict) and all(isinstance(types, dict) for types in shapes.values()):
        print_diagnostic(f"\n{format_shapes(shapes)}")


def _format_table_lines(header: Sequence[str], rows: Sequence[Sequence[Any]], max_width: int | None) -> Iterator[str]:
    text_rows = [[name.upper() for name in header], *([format_cell(value) for value in row] for row in rows)]
    # The last column is not padded, so it has no entry here.
    widths = [max(_measure_width(row[index]) for row in text_rows) for index in range(len(header) - 1)]
    used_width = sum(widths) + len(_COLUMN_SEPARATOR) * len(widths)
    last_width = max(max_width - used_width, _MIN_LAST_COLUMN_WIDTH) if max_width else None
    for *cells, last_cell in text_rows:
        if last_width and len(last_cell) > last_width:
            last_cell = last_cell[: last_width - 1] + "…"
        padded_cells = [cell + " " * (width - _measure_width(cell)) for cell, width in zip(cells, widths, strict=True)]
        yield _COLUMN_SEPARATOR.join([*padded_cells, last_cell]).rstrip()


def _measure_width(text: str) -> int:
    """Return the number of terminal columns that `text` occupies. A wide East Asian character takes two."""
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(character) in ("W", "F") else 1 for character in text)
