"""Find a job's file, and split a CSV file into cells."""

import importlib.util
import io
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from skillq.errors import SkillError, format_suggestion
from skillq.tables.cells import get_typed_indexes
from skillq.tables.header_detection import LayoutOptions, build_table
from skillq.tables.headers import SAMPLE_ROW_COUNT, choose_block, find_blocks, find_text_header, get_width
from skillq.tables.table import Table

_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\x1f"
_SAMPLE_LENGTHS = (20_000, 1_000_000)
_LINE_BREAK = re.compile(r"\r\n?|\n")


def _load_private_csv_module() -> Any:
    """The field size limit is state of the `_csv` module, so a second instance leaves the process's limit alone."""
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(min(sys.maxsize, 2**31 - 1))
    return module


_csv = _load_private_csv_module()


def find_file(name: str | None) -> str:
    """Return the path of the file `name` in the working directory, or of its only file if `name` is None."""
    paths = sorted(
        os.path.join(directory, file_name).removeprefix("./")
        for directory, _, file_names in os.walk(".")
        for file_name in file_names
    )
    if not paths:
        raise SkillError("NO_FILE", "No file came with the job. Send one with --file, or with files={…}.")
    if name is None:
        if len(paths) > 1:
            raise SkillError("NO_FILE", f"Say which file to read: {', '.join(paths[:20])}.")
        return paths[0]
    for candidate in (name, os.path.basename(name)):
        if candidate in paths:
            return candidate
    raise SkillError("NO_FILE", f'No file "{name}" came with the job.{format_suggestion(name, paths)}')


def read_csv(content: bytes, name: str, encoding: str, options: LayoutOptions) -> Table:
    """Decode `content` with `encoding`, and split it at commas, semicolons, tabs or bars."""
    not_text = f'{name} is not {encoding} text. Save it as "CSV UTF-8", or give its encoding.'
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        message = f'"{encoding}" is not an encoding. Examples are utf-8, cp1252, gbk and utf-16.'
        raise SkillError("INVALID_INPUT", message) from None
    except UnicodeError:
        raise SkillError("BAD_TABLE", not_text) from None
    if "\0" in text:
        raise SkillError("BAD_TABLE", not_text)
    # A removed first line leaves its line break, so that line numbers stay those of the file.
    if text.startswith("```"):  # A Markdown code block, as a model returns it.
        text = "\n" + text.partition("\n")[2].rstrip().removesuffix("```")
    if not text.strip(f"{_SEPARATORS} \r\n"):
        raise SkillError("BAD_TABLE", f"{name} is empty.")
    if declaration := re.match(r'(\n?)"?sep=([^"\r\n])"?[^\S\r\n]*(?=[\r\n])', text, re.IGNORECASE):
        separator = declaration[2]
        text = declaration[1] + text[declaration.end() :]
    else:
        separator = _choose_separator(text)
    rows, line_numbers = _split_rows(text, separator, name)
    return build_table(rows, line_numbers, name, options, separator)


def _make_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    return _csv.reader(lines, delimiter=separator, skipinitialspace=separator != " ", strict=strict)


def _split_rows(text: str, separator: str, name: str) -> tuple[list[list[str]], Sequence[int]]:
    """Return the rows with stripped cells, and the line on which each starts."""
    reader = _make_reader(io.StringIO(text, newline=""), separator)
    strip = str.strip
    if '"' not in text:
        rows = [list(map(strip, row)) for row in reader]
        return rows, range(1, len(rows) + 1)
    rows = []
    line_numbers = []
    multiline_ranges = []
    line = 1
    for row in reader:
        rows.append(list(map(strip, row)))
        line_numbers.append(line)
        if reader.line_num > line:
            multiline_ranges.append((line, reader.line_num))
        line = reader.line_num + 1
    if multiline_ranges:
        lines = _LINE_BREAK.split(text)
        for first, last in multiline_ranges:
            _check_quotes("\n".join(lines[first - 1 : last]), separator, f"Line {first} of {name}")
    return rows, line_numbers


def _check_quotes(record: str, separator: str, location: str) -> None:
    """A stray quotation mark would merge the following rows into one cell."""
    unpadded = re.sub(rf'" +(?={re.escape(separator)}|$)', '"', record)
    try:
        list(_make_reader([unpadded], separator, strict=True))
    except _csv.Error:
        raise SkillError("BAD_TABLE", f"{location} opens a quotation mark that is never closed.") from None


def _choose_separator(text: str) -> str:
    """Choose the separator that gives the most regular table."""
    for sample_length in _SAMPLE_LENGTHS:
        sample = text[:sample_length]
        lines = sample.splitlines()
        scores = {
            separator: _score_separator(sample, lines, separator) for separator in _SEPARATORS if separator in sample
        }
        best = max(scores, key=scores.__getitem__, default=_NO_SEPARATOR)
        has_transactions, *other_evidence = scores.get(best, (False,))
        if len(text) <= sample_length or (has_transactions and other_evidence):
            break
    return best if any(scores.get(best, ())) else _NO_SEPARATOR


def _score_separator(text: str, lines: list[str], separator: str) -> tuple[int, ...]:
    """Return the evidence for `separator`, strongest first. All of it is zero if the text is a single column."""

    def split_rows(lines: Iterable[str]) -> Iterator[list[str]]:
        return (list(map(str.strip, row)) for row in _make_reader(lines, separator))

    first_rows = list(islice(filter(any, split_rows(io.StringIO(text, newline=""))), SAMPLE_ROW_COUNT))
    if not first_rows:
        return (0,)
    first_width = len(first_rows[0])
    is_rectangular = first_width > 1 and 5 * sum(len(row) == first_width for row in first_rows) > 4 * len(first_rows)
    if is_rectangular and not any(other in text for other in _SEPARATORS if other != separator):
        return (1,)

    # Each line is split by itself here, so that a quotation mark in a preamble cannot hide the table.
    line_numbers = [number for number, line in enumerate(lines) if separator in line]
    blocks = find_blocks((next(split_rows([lines[number]])) for number in line_numbers), line_numbers)
    block = choose_block(blocks) if blocks else None
    has_header = block is not None and block.header is not None
    has_transactions = block is not None and block.has_transactions
    typed_cell_count = 0
    if block and (has_header or has_transactions):
        typed_cell_count = block.row_count * len(get_typed_indexes(block.signature))

    if line_numbers and line_numbers[0] > SAMPLE_ROW_COUNT // 2:
        first_rows = list(filter(any, split_rows(lines[line_numbers[0] - 1 :][:SAMPLE_ROW_COUNT])))
    width_score = _score_widths(first_rows) if first_rows else 0
    return has_transactions and has_header, is_rectangular, has_transactions, has_header, typed_cell_count, width_score


def _score_widths(rows: list[list[str]]) -> int:
    """Score a table of text by how many rows agree in width."""
    counts = Counter(len(row) for row in rows if len(row) > 1)
    if not counts or 2 * counts.total() < min(len(rows), 8) - 1:
        return 0
    if len(rows[0]) == 1 and get_width(rows[find_text_header(rows)]) == 1:
        return 0
    return max(counts.values()) + counts.total()
