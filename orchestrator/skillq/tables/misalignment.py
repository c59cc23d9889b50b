"""Find rows of a CSV file whose cells a missing separator, an extra separator or a stray quotation mark has moved."""

import re
from collections.abc import Iterator
from operator import itemgetter

from skillq.tables.cells import DATE, NUMBER, classify_cell
from skillq.tables.structure import Structure

_AMOUNT_WITH_CENTS = re.compile(r"\D{0,3}\d[\d.,' ]*[.,]\d\d\D{0,4}")
_THOUSANDS_PREFIX = re.compile(r"[-+($€£¥]*[1-9]\d{0,2}")
_THOUSANDS_REMAINDER = re.compile(r"\0\d{3}\.\d\d\)?(?=\0)")


def has_shifted_amount(row: list[str], structure: Structure) -> bool:
    """Return whether a text column of `row`, which has no amount, holds one."""
    cells = (row[column] for column in structure.text_columns)
    return any(_AMOUNT_WITH_CENTS.fullmatch(cell) and classify_cell(cell) == NUMBER for cell in cells)


def find_misaligned_rows(rows: list[list[str]], structure: Structure, separator: str) -> Iterator[tuple[int, str]]:
    """Yield the index of each row that has the table's width only by accident, with a description of the problem."""
    if not structure.number_columns:
        return
    for column in structure.text_columns:
        joined = "\0".join(["", *map(itemgetter(column), rows), ""])
        if "\n" in joined:
            for index, row in enumerate(rows):
                if "\n" in row[column] and _contains_row(row[column], column, structure, separator):
                    yield index, "has other rows inside one cell, so a quotation mark may be unmatched"
        if separator == "," and column - 1 in structure.number_columns and _THOUSANDS_REMAINDER.search(joined):
            for index, row in enumerate(rows):
                if _THOUSANDS_PREFIX.fullmatch(row[column - 1]) and _THOUSANDS_REMAINDER.match(f"\0{row[column]}\0"):
                    yield index, f'may have the amount "{row[column - 1]},{row[column]}" without quotation marks'


def _contains_row(cell: str, column: int, structure: Structure, separator: str) -> bool:
    """Return whether `cell` holds the end of one data row and the start of another."""
    first_line, *_, last_line = cell.split("\n")
    ending_cells = [""] * column + first_line.strip().split(separator)
    starting_cells = last_line.split(separator)
    if len(starting_cells) != column + 1:
        return False
    later_numbers = [index for index in structure.number_columns if column < index < len(ending_cells)]
    has_amount = any(classify_cell(ending_cells[index].strip()) == NUMBER for index in later_numbers)
    earlier_dates = [index for index in structure.date_columns if index < column]
    return has_amount and all(classify_cell(starting_cells[index].strip()) == DATE for index in earlier_dates)
