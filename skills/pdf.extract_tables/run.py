"""Extract the tables of a PDF file, and join those that continue on the next page."""

from dataclasses import replace
from typing import Any

import pdfplumber
from pdfplumber.utils.exceptions import PdfminerException

from skillq import SkillError, tables

MAX_INLINE_ROWS = 400


def run(borders: bool, file: str | None = None, pages: list[int] | None = None, **line_options: Any) -> dict[str, Any]:
    name = tables.find_file(file)
    try:
        with pdfplumber.open(name) as pdf:
            if pages and max(pages) > len(pdf.pages):
                raise SkillError("BAD_PDF", f"{name} has no page {max(pages)}. It has {len(pdf.pages)}.")
            page_tables = read_pages(
                [page for page in pdf.pages if not pages or page.page_number in pages], borders, name
            )
    except PdfminerException as error:
        raise SkillError("BAD_PDF", f"{name} is not a PDF file, or is locked: {error!r}") from None

    results = []
    inline_row_count = 0
    warnings = []
    for number, (page, table) in enumerate(page_tables, 1):
        tables.exclude_rows(table, is_header_explicit=True, **line_options)
        warnings += table.list_warnings()
        rows = [dict(zip(table.columns, (cell or None for cell in row), strict=True)) for row in table.rows]
        records = tables.Records(table.columns, rows, excluded_rows=table.excluded_rows)
        result = {"page": page} | tables.deliver(records, f"table-{number}.csv")
        inline_row_count += len(result.get("rows", result.get("preview", ())))
        if inline_row_count > MAX_INLINE_ROWS:
            result.pop("rows", None)
            result.pop("preview", None)
        results.append(result)
    return {"tables": results} | tables.report_reading([], warnings)


def read_pages(pages: list[Any], borders: bool, name: str) -> list[tuple[int, tables.Table]]:
    """Return each table of `pages`, with the number of the page on which it starts."""
    strategy = "lines" if borders else "text"
    page_tables: list[tuple[int, tables.Table]] = []
    has_text = False
    last_page = 0
    line_count = 0
    for page in pages:
        has_text |= bool(page.chars)
        for grid in page.extract_tables({"vertical_strategy": strategy, "horizontal_strategy": strategy}):
            cells = [[" ".join((cell or "").split()) for cell in row] for row in grid]
            cells = list(filter(any, cells))
            if not cells:
                continue
            table = build_table(cells, name, line_count)
            previous_table = page_tables[-1][1] if page_tables and last_page == page.page_number - 1 else None
            if previous_table and previous_table.columns == table.columns:
                previous_table.rows += table.rows
                previous_table.line_numbers = [*previous_table.line_numbers, *table.line_numbers]
                previous_table.excluded_rows += table.excluded_rows
            elif previous_table and len(cells[0]) == len(previous_table.columns) and tables.holds_data(cells[0]):
                previous_table.rows += cells
                previous_table.line_numbers = [
                    *previous_table.line_numbers,
                    *range(line_count + 1, line_count + len(cells) + 1),
                ]
            else:
                page_tables.append((page.page_number, table))
            line_count += len(cells)
            last_page = page.page_number
        page.close()
    if not page_tables:
        reason = "Try borders: false." if borders else ""
        if not has_text:
            reason = "It has no text, so it may be a scan."
        raise SkillError("NO_TABLES", f"No table was found in {name}. {reason}".strip())
    return page_tables


def build_table(cells: list[list[str]], name: str, line_offset: int) -> tables.Table:
    """Return the table in `cells`, with its rows numbered from `line_offset` + 1."""
    try:
        table = tables.from_rows(cells, name)
    except SkillError:  # The header is ambiguous. A first row with an amount or a date must not become column names.
        table = tables.from_rows(cells, name, header_row=0 if tables.holds_data(cells[0]) else 1)
    table.line_numbers = [line + line_offset for line in table.line_numbers]
    table.excluded_rows = [replace(row, line=row.line + line_offset) for row in table.excluded_rows]
    return table
