"""Turn rows of cells into a table: find the header, name the columns and exclude the rows that are not data."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, compress
from operator import itemgetter
from typing import Literal

from skillq.errors import SkillError
from skillq.tables.exclusion import exclude_rows
from skillq.tables.headers import SET_HEADER_ROW, check_header, find_header, get_width
from skillq.tables.table import ABOVE_HEADER, ExcludedRow, Table, format_excerpt

# Wrappers that keep a spreadsheet from converting a cell: the apostrophe that csv_writer.py adds before a formula
# character, ="007", and the backtick of WeChat Pay's merchant bills.
_GUARDED = re.compile(r"""'('*\s*[=+@-].*)|="([^"]*)\"""", re.DOTALL)
_GUARD_PREFIX = re.compile(r"""\0(?:'+\s*[=+@-]|="|`)""")


@dataclass(frozen=True)
class LayoutOptions:
    header_row: int | None = None
    """The header's number among the non-empty rows; 0 if there is none; None to find it."""
    keep_lines: Collection[int] | Literal["all"] = ()
    """Lines below the header that are data, whatever they look like."""
    skip_lines: Collection[int] = ()
    """Lines below the header that are not data."""


def from_rows(
    cells: Iterable[list[str]],
    name: str,
    header_row: int | None = None,
    separator: str = "",
    numbers: Iterable[str] = (),
) -> Table:
    """Return a table with every row below the header. `exclude_rows` then removes totals and notes.

    With a `separator`, a row that is wider than the header is an error, because a cell may have been split.
    """
    rows = [list(map(str.strip, row)) for row in cells]
    options = LayoutOptions(header_row, keep_lines="all")
    return build_table(rows, range(1, len(rows) + 1), name, options, separator, numbers)


def build_table(
    rows: list[list[str]],
    line_numbers: Sequence[int],
    name: str,
    options: LayoutOptions,
    separator: str = "",
    numbers: Iterable[str] = (),
) -> Table:
    """The cells of `rows` must be stripped of whitespace. The table takes over the lists, and changes them."""
    _remove_guards(rows)
    is_filled = list(map(any, rows))
    if not all(is_filled):
        rows = list(compress(rows, is_filled))
        line_numbers = list(compress(line_numbers, is_filled))
    if len(rows) < (options.header_row or 1):
        raise SkillError("BAD_TABLE", f"{name} has only {len(rows)} rows." if rows else f"{name} is empty.")
    start = find_header(rows, line_numbers, name) if options.header_row is None else options.header_row - 1
    header = rows[start] if start >= 0 else []
    table = Table(header, rows[start + 1 :], separator, set(numbers), name, line_numbers[start + 1 :])
    table.excluded_rows = [
        ExcludedRow(line, ABOVE_HEADER, format_excerpt(row), name)
        for row, line in zip(rows[: max(start, 0)], line_numbers, strict=False)
    ]

    header_width = len(header)
    width = max(map(len, chain([header], table.rows)))
    short_lines = set()
    if header_width < width or min(map(len, table.rows), default=width) < width:
        titled_width = get_width(header)
        for row, line in zip(table.rows, table.line_numbers, strict=True):
            if separator and len(row) < titled_width:
                short_lines.add(line)
            row += [""] * (width - len(row))
        header += [""] * (width - header_width)
    if options.header_row is None:
        check_header(table, header, line_numbers[start])
    exclude_rows(
        table,
        keep_lines=options.keep_lines,
        skip_lines=options.skip_lines,
        short_lines=short_lines,
        is_header_explicit=options.header_row is not None,
    )
    if separator and 0 < header_width < width:
        _check_widths(table, header_width)
    _remove_empty_columns(table)
    table.columns = _name_columns(table.columns)
    return table


def _remove_guards(rows: list[list[str]]) -> None:
    batch_size = 1000
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        if not _GUARD_PREFIX.search("\0" + "\0".join(chain.from_iterable(batch))):
            continue
        for row in batch:
            if len(row) > 1 and all(cell.startswith("`") for cell in row):
                row[:] = [cell[1:] for cell in row]
            else:
                row[:] = [match[1] or match[2] if (match := _GUARDED.fullmatch(cell)) else cell for cell in row]


def _check_widths(table: Table, header_width: int) -> None:
    for index, row in enumerate(table.rows):
        if any(row[header_width:]):
            location = f"Row {index + 1} of {table.name} has {get_width(row)} cells"
            message = f"{location}, and the header has {header_width} (line {table.line_numbers[index]})."
            raise SkillError("BAD_TABLE", f"{message} Quote the cells that hold the separator. Or: {SET_HEADER_ROW}")


def _remove_empty_columns(table: Table) -> None:
    is_used = [bool(title) or any(map(itemgetter(index), table.rows)) for index, title in enumerate(table.columns)]
    for index in reversed(range(len(is_used))):
        if not is_used[index]:
            for row in (table.columns, *table.rows):
                del row[index]


def _name_columns(header: list[str]) -> list[str]:
    names: dict[str, None] = {}
    for index, title in enumerate(header, 1):
        name = " ".join(title.split()) or f"column {index}"
        while name in names:
            name += f" {index}"
        names[name] = None
    return list(names)
