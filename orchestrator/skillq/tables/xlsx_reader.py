"""Read a sheet of an xlsx file as the text that its cells show."""

import datetime
import io
import re
from decimal import Decimal
from typing import Any

from skillq.errors import SkillError, format_suggestion
from skillq.tables.cells import DATE, classify_cell
from skillq.tables.header_detection import LayoutOptions, build_table
from skillq.tables.table import Table

_FORMULA_WITHOUT_VALUE = re.compile(
    rb'<c r="(\w+)"(?![^>]* t="str")[^>]*><f(?: [^>]*)?(?:/>|>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>'
)
_VERTICAL_MERGE = re.compile(rb'<mergeCell ref="([A-Z]+)(\d+):\1(\d+)"')


def read_xlsx(content: bytes, name: str, sheet: str | None, options: LayoutOptions) -> Table:
    """Read the worksheet named `sheet`, or the only visible one with content, from the file `name`."""
    import zipfile  # These are slow to import, and CSV files do not need them.

    import openpyxl
    from openpyxl.utils import column_index_from_string

    try:
        workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    except MemoryError:
        raise
    except Exception as error:
        raise SkillError("BAD_TABLE", f"{name} is not a readable xlsx file: {error}") from None
    worksheet = _select_worksheet(workbook, name, sheet)
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        xml = archive.read(worksheet._worksheet_path)
    if formula := _FORMULA_WITHOUT_VALUE.search(xml):  # openpyxl would read it as an empty cell.
        message = f"The formula in {formula[1].decode()} of {name} has no stored value."
        raise SkillError("BAD_TABLE", f"{message} Open the file in a spreadsheet program, and save it.")
    merged_ranges = [
        (column_index_from_string(column_name.decode()) - 1, int(first_row) - 1, int(last_row))
        for column_name, first_row, last_row in _VERTICAL_MERGE.findall(xml)
    ]
    del xml

    rows = []
    float_texts: set[str] = set()
    for cells in worksheet.iter_rows():
        rows.append([_format_cell(cell).strip() for cell in cells])
        float_texts.update(text for text, cell in zip(rows[-1], cells, strict=True) if type(cell.value) is float)
    for column, start, end in merged_ranges:
        _fill_merged_date(rows[start:end], column)
    return build_table(rows, range(1, len(rows) + 1), name, options, numbers=float_texts)


def _select_worksheet(workbook: Any, name: str, sheet: str | None) -> Any:
    worksheets = {worksheet.title: worksheet for worksheet in workbook.worksheets}
    for worksheet in worksheets.values():
        worksheet.reset_dimensions()  # Many programs write a wrong size, which would truncate the table.
    if sheet is None:
        filled_titles = [
            title
            for title, worksheet in worksheets.items()
            if worksheet.sheet_state == "visible" and any(map(any, worksheet.values))
        ]
        if len(filled_titles) > 1:
            raise SkillError("AMBIGUOUS", f"{name} has the sheets {', '.join(filled_titles)}. Set sheet.")
        sheet = next(iter(filled_titles or worksheets))
    if sheet not in worksheets:
        raise SkillError("BAD_TABLE", f'{name} has no sheet "{sheet}".{format_suggestion(sheet, worksheets)}')
    return worksheets[sheet]


def _fill_merged_date(rows: list[list[str]], column: int) -> None:
    """Copy a date that is merged across `rows` into each of them. A merged amount must count only once."""
    if not rows or column >= len(rows[0]) or classify_cell(rows[0][column]) != DATE:
        return
    for row in filter(any, rows[1:]):
        row += [""] * (column + 1 - len(row))
        row[column] = rows[0][column]


def _format_cell(cell: Any) -> str:
    """Return the cell's exact value, with the leading zeros or decimal places of its number format."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    if type(value) not in (int, float):
        return "" if value is None else str(value)
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # A spreadsheet has 15 digits.
    if re.fullmatch("00+", cell.number_format) and number == int(number):
        return str(int(number)).zfill(len(cell.number_format))
    decimals = re.search(r"0\.(0+)(?![0%E])", cell.number_format)
    if decimals and round(number, len(decimals[1])) == number:
        return f"{number:.{len(decimals[1])}f}"
    return f"{number:f}"
