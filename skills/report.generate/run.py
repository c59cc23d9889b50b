"""Write a table and the totals of some of its columns as a Markdown report and an xlsx workbook."""

import decimal
import re
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from skillq import SkillError, tables

DECIMAL_PRECISION = 150
MAX_INLINE_CHARACTERS = 8000
MAX_SHEET_ROWS = 1_048_570
MAX_CELL_CHARACTERS = 32_767
MAX_CELL_DIGITS = 15
MAX_COLUMN_WIDTH = 60
WIDTH_SAMPLE_SIZE = 200
TOTAL_LABEL = "Total"


@dataclass
class Grid:
    """The cells of the report, as text."""

    columns: list[str]
    rows: list[list[str]]
    footer: list[str]
    """The row of totals, or empty."""
    is_numeric: list[bool]
    """For each column, whether a spreadsheet can hold all its cells exactly as numbers."""


def run(
    title: str,
    totals: list[str],
    formats: list[str],
    rows: list[dict[str, Any]] | None = None,
    file: str | None = None,
    summary: str = "",
    warnings: list[str] | None = None,
    **read_options: Any,
) -> dict[str, Any]:
    decimal.getcontext().prec = DECIMAL_PRECISION
    table = tables.load(rows, file, **read_options)
    sums = {name: sum_column(table, name) for name in map(table.column, totals)}
    grid = build_grid(table, sums)

    result: dict[str, Any] = {"count": len(grid.rows), "totals": sums, "files": []}
    result |= tables.report_reading(table.excluded_rows, [*(warnings or ()), *table.warnings])
    # Whoever reads only the report or the message must also learn what its totals exclude.
    all_warnings = result.get("warnings", [])
    result["text"] = " ".join([f"{title}: {summary or f'{len(grid.rows):,} rows.'}", *all_warnings])
    summary = " ".join(filter(None, [summary, *all_warnings]))
    if "markdown" in formats:
        markdown = format_markdown(title, summary, grid)
        Path("report.md").write_text(markdown, "utf-8")
        result["files"].append("report.md")
        if len(markdown) <= MAX_INLINE_CHARACTERS:
            result["markdown"] = markdown
    if "xlsx" in formats:
        write_workbook("report.xlsx", title, summary, grid)
        result["files"].append("report.xlsx")
    return result


def sum_column(table: tables.Records, column: str) -> str:
    """Return the exact sum of `column` as text. Raises NOT_A_NUMBER, or AMBIGUOUS if its signs are unknown."""
    if column in table.unread_columns:
        raise SkillError("NOT_A_NUMBER", str(table.unread_columns[column].note))
    if column in table.unsigned_columns:
        raise SkillError("AMBIGUOUS", str(table.unsigned_columns[column].note))
    total = Decimal(0)
    for row_number, row in enumerate(table.rows, 1):
        text = f"{Decimal(str(row[column])):f}" if type(row[column]) is float else tables.text_of(row[column])
        if text and not tables.PLAIN_NUMBER.fullmatch(text):
            raise SkillError("NOT_A_NUMBER", f'Row {row_number} has "{text[:60]}" in the column "{column}".')
        total += Decimal(text or 0)
    return f"{total:f}"


def build_grid(table: tables.Records, sums: dict[str, str]) -> Grid:
    columns = table.columns
    rows = [[tables.text_of(row[name]) for name in columns] for row in table.rows]
    footer = [sums.get(name, "") for name in columns] if sums else []
    all_rows = [*rows, footer] if footer else rows
    is_numeric = [
        bool(all_rows) and all(fits_number_cell(row[index]) for row in all_rows) for index in range(len(columns))
    ]
    if footer and all(footer):  # The label needs a cell, or the totals would look like one more row.
        columns = ["", *columns]
        rows = [["", *row] for row in rows]
        footer = ["", *footer]
        is_numeric = [False, *is_numeric]
    if footer:
        footer[footer.index("")] = TOTAL_LABEL
    return Grid(columns=columns, rows=rows, footer=footer, is_numeric=is_numeric)


def fits_number_cell(text: str) -> bool:
    return not text or (bool(tables.PLAIN_NUMBER.fullmatch(text)) and sum(map(str.isdigit, text)) <= MAX_CELL_DIGITS)


def format_markdown(title: str, summary: str, grid: Grid) -> str:
    rows = [*grid.rows, grid.footer] if grid.footer else grid.rows
    lines = [
        format_markdown_row(map(escape_markdown, grid.columns)),
        format_markdown_row("--:" if is_numeric else "---" for is_numeric in grid.is_numeric),
        *(format_markdown_row(map(escape_markdown, row)) for row in rows),
    ]
    table = "\n".join(lines) if rows else "There are no rows."
    return "\n\n".join(filter(None, [f"# {escape_markdown(title)}", escape_markdown(summary), table])) + "\n"


def escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(text.split()))


def format_markdown_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def write_workbook(path: str, title: str, summary: str, grid: Grid) -> None:
    if len(grid.rows) > MAX_SHEET_ROWS or any(len(text) > MAX_CELL_CHARACTERS for row in grid.rows for text in row):
        message = f"A sheet holds {MAX_SHEET_ROWS:,} rows, and a cell {MAX_CELL_CHARACTERS:,} characters."
        raise SkillError("TOO_LARGE", message)
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Report")
    bold = Font(bold=True)

    def create_cell(text: str, is_numeric: bool = False, font: Font | None = None) -> Any:
        if not text:
            return None
        if is_numeric and text != TOTAL_LABEL:
            cell = WriteOnlyCell(sheet, Decimal(text))
            decimal_count = len(text.partition(".")[2])
            cell.number_format = f"0.{'0' * decimal_count}".rstrip(".")
        else:
            cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text))
            cell.data_type = "s"  # Otherwise text that begins with = would be a formula.
        if font:
            cell.font = font
        return cell

    for index, name in enumerate(grid.columns):
        width = max(map(len, [name, *(row[index] for row in grid.rows[:WIDTH_SAMPLE_SIZE])]))
        sheet.column_dimensions[get_column_letter(index + 1)].width = min(width + 3, MAX_COLUMN_WIDTH)
    heading_rows = [[create_cell(title, font=bold)]]
    if summary:
        heading_rows.append([create_cell(summary)])
    heading_rows += [[], [create_cell(name, font=bold) for name in grid.columns]]
    sheet.freeze_panes = f"A{len(heading_rows) + 1}"
    for cells in heading_rows:
        sheet.append(cells)
    for row in grid.rows:
        sheet.append(list(map(create_cell, row, grid.is_numeric)))
    footer_cells = zip(grid.footer, grid.is_numeric, strict=False)
    sheet.append([create_cell(text, is_numeric, bold) for text, is_numeric in footer_cells])
    workbook.save(path)
