"""A table as a list of objects, from a skill's input or from a file."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Any, Literal

from skillq.errors import SkillError, format_suggestion
from skillq.tables.amounts import PLAIN_NUMBER, Side
from skillq.tables.csv_reader import find_file, read_csv
from skillq.tables.directions import parse_directions
from skillq.tables.header_detection import LayoutOptions
from skillq.tables.table import ExcludedRow, Table
from skillq.tables.type_inference import Column, collect_warnings, read_columns
from skillq.tables.xlsx_reader import read_xlsx

_MAX_LISTED_COLUMNS = 30
_MAX_EXPONENT = 60


@dataclass
class Records:
    columns: list[str]
    rows: list[dict[str, Any]]
    """Each has every column. A missing value is None."""
    currencies: dict[str, str] = field(default_factory=dict)
    """The currency symbol or code that was removed from the amounts of each column."""
    excluded_rows: list[ExcludedRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unread_columns: dict[str, Column] = field(default_factory=dict, repr=False)
    """The columns of a file that look like amounts or dates, but stayed text. Each has a `note`."""
    unsigned_columns: dict[str, Column] = field(default_factory=dict, repr=False)
    """The columns that mix debits and credits, whose direction is in another column. Each has a `note`."""

    @classmethod
    def of_rows(cls, rows: list[dict[str, Any]]) -> "Records":
        """Return `rows` unchanged, except that each gets None for the keys that only other rows have."""
        empty_row = {name: None for row in rows for name in row}
        return cls(columns=list(empty_row), rows=[empty_row | row for row in rows])

    @classmethod
    def of_table(
        cls, table: Table, decimal: str | None = None, day_first: bool | None = None, negative_side: Side | None = None
    ) -> "Records":
        """Normalize the numbers and dates of `table` to text such as 1234.50 and 2030-01-31.

        The options are those of `read_columns`. Raises AMBIGUOUS if a column has two readings.
        """
        columns = read_columns(table, decimal, day_first, negative_side)
        for column in columns:
            if column.doubt:
                raise SkillError("AMBIGUOUS", column.doubt)
        normalized_texts = list(map(_normalize_texts, columns))
        normalized_rows = (map(dict.__getitem__, normalized_texts, row) for row in table.rows)
        return cls(
            columns=table.columns,
            rows=[dict(zip(table.columns, row, strict=True)) for row in normalized_rows],
            currencies={column.name: column.currency for column in columns if column.currency},
            excluded_rows=list(table.excluded_rows),
            warnings=collect_warnings(table, columns),
            unread_columns={column.name: column for column in columns if column.kind == "text" and column.note},
            unsigned_columns={column.name: column for column in columns if column.sums_by_direction},
        )

    def read_column(
        self, name: str, decimal: str | None = None, day_first: bool | None = None, negative_side: Side | None = None
    ) -> Column:
        """Read one column, also of rows that were passed in. Look up a value's meaning by `text_of(value).strip()`."""
        if name in self.unread_columns:
            return self.unread_columns[name]
        return read_columns(self._build_table([name]), decimal, day_first, negative_side)[0]

    def column(self, name: str) -> str:
        """Return the name of the column that `name` refers to, ignoring case. Raises NO_COLUMN."""
        if name in self.columns or not (self.rows or self.columns):
            return name
        matches = [column for column in self.columns if column.lower() == name.strip().lower()]
        if len(matches) == 1:
            return matches[0]
        hint = format_suggestion(name, self.columns) or f" There are {', '.join(self.columns[:_MAX_LISTED_COLUMNS])}."
        raise SkillError("NO_COLUMN", f'There is no column "{name}".{hint}')

    def _build_table(self, names: list[str]) -> Table:
        """Return the columns `names` as text."""
        table = Table(names, [[text_of(row.get(name)).strip() for name in names] for row in self.rows])
        for index in range(len(names)):
            texts = {row[index] for row in table.rows} - {""}
            # JSON numbers and the amounts of `of_table` have a decimal point, whatever the file had.
            if all(map(PLAIN_NUMBER.fullmatch, texts)):
                table.numbers |= texts
        return table

    def _read_directions(self, decimal: str | None, negative_side: Side | None) -> None:
        """Do for rows that were passed in what `of_table` does about a direction column."""
        text_counts = {
            name: Counter(row[name].strip() if isinstance(row[name], str) else "" for row in self.rows)
            for name in self.columns
        }
        if not any(map(parse_directions, text_counts, text_counts.values())):
            return
        table = self._build_table(self.columns)
        for index, column in enumerate(read_columns(table, decimal, negative_side=negative_side)):
            if column.sums_by_direction:
                self.unsigned_columns[column.name] = column
            if column.is_signed_by_direction:
                for row, cells in zip(self.rows, table.rows, strict=True):
                    row[column.name] = None if column.meanings[cells[index]] is None else cells[index]
                if column.currency:
                    self.currencies[column.name] = column.currency
            if column.note and (column.sums_by_direction or column.is_signed_by_direction):
                self.warnings.append(column.note)


def load(
    rows: list[dict[str, Any]] | None,
    file: str | None,
    *,
    decimal: str | None = None,
    day_first: bool | None = None,
    negative_side: Side | None = None,
    **read_options: Any,
) -> Records:
    """Return `rows` as records, or if it is None, read the job's `file` with the `read_options` of `read_file`.

    The values of `rows` stay as they are, unless `negative_side` signs the amounts beside a direction column.
    """
    if rows is not None:
        records = Records.of_rows(rows)
        records._read_directions(decimal, negative_side)
        return records
    name = find_file(file)
    return Records.of_table(read_file(Path(name).read_bytes(), name, **read_options), decimal, day_first, negative_side)


def load_sources(sources: list[dict[str, Any]]) -> dict[str, Records]:
    """Read the tables that `deliver_sources` wrote, and return them by name."""
    records_by_name = {}
    for source in sources:
        records = load(None, source["file"], decimal=".", header_row=1, keep_lines="all")
        records.currencies |= source.get("currencies", {})
        records.warnings = source.get("warnings", records.warnings)
        records_by_name[source["name"]] = records
    return records_by_name


def text_of(value: Any) -> str:
    """Return a string unchanged, None as "", and any other value as JSON."""
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def read_file(
    content: bytes,
    name: str,
    encoding: str = "utf-8",
    sheet: str | None = None,
    header_row: int | None = None,
    keep_lines: Collection[int] | Mapping[str, Collection[int]] | Literal["all"] = (),
    skip_lines: Collection[int] | Mapping[str, Collection[int]] = (),
) -> Table:
    """Read CSV, xlsx, or JSON objects in an array or on lines.

    Rows of a CSV or xlsx file that are not data go to `Table.excluded_rows`. `keep_lines` and `skip_lines` override
    that decision for lines below the header. Each lists line numbers, or maps file names to such lists.
    """
    if isinstance(keep_lines, Mapping):
        keep_lines = keep_lines.get(name, ())
    if isinstance(skip_lines, Mapping):
        skip_lines = skip_lines.get(name, ())
    options = LayoutOptions(header_row, keep_lines, skip_lines)
    if content.startswith(b"PK\3\4"):
        return read_xlsx(content, name, sheet, options)
    start = content[:200].lstrip(b"\xef\xbb\xbf \t\r\n")
    if start.lower().startswith((b"%pdf", b"<!doctype", b"<html", b"<?xml", b"\xd0\xcf\x11\xe0")):
        raise SkillError("BAD_TABLE", f"{name} is a PDF, a web page or an old .xls file. Give CSV, xlsx or JSON.")
    if name.lower().endswith(".json") or b"".join(start.split()).startswith((b"[{", b"[]", b'{"')):
        return _read_json(content, name)
    return read_csv(content, name, encoding, options)


def _read_json(content: bytes, name: str) -> Table:
    """Read an array of objects, an object with one such array, or one object on each line."""
    float_texts: set[str] = set()

    def format_float(literal: str) -> str:
        value = Decimal(literal)
        text = f"{value:f}" if abs(value.adjusted()) < _MAX_EXPONENT else literal
        float_texts.add(text)
        return text

    lines = [line for line in content.splitlines() if line.strip()]
    is_json_lines = name.lower().endswith((".jsonl", ".ndjson")) or (
        len(lines) > 1 and lines[0].rstrip().endswith(b"}") and lines[1].startswith(b"{")
    )
    documents = lines if is_json_lines else [content]
    try:
        values = [json.loads(document, parse_float=format_float, parse_int=str) for document in documents]
    except (ValueError, RecursionError) as error:
        raise SkillError("BAD_TABLE", f"{name} is not valid JSON: {error}.") from None
    rows = values if is_json_lines else values[0]
    if isinstance(rows, dict) and len(arrays := [value for value in rows.values() if isinstance(value, list)]) == 1:
        (rows,) = arrays
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise SkillError("BAD_TABLE", f"{name} must hold one array of objects.")
    records = Records.of_rows(rows)
    cells = [list(map(text_of, row.values())) for row in records.rows]
    return Table(records.columns, cells, numbers=float_texts, name=name)


def _normalize_texts(column: Column) -> dict[str, str | None]:
    """Map each cell text of `column` to its normalized text, or to None if it is a missing value."""
    meanings = column.meanings
    if column.kind in ("integer", "number"):
        return {text: None if value is None else f"{value:f}" for text, value in meanings.items()}
    if column.kind == "date":
        return {text: None if value is None else date.isoformat(value) for text, value in meanings.items()}
    if column.kind == "boolean":
        return {text: None if value is None else text for text, value in meanings.items()}
    return meanings
