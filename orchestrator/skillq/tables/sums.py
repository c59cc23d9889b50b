"""Parse the number columns of a table provisionally, and compare a row's amounts with sums of the rows above it."""

import decimal
import re
from decimal import Decimal
from operator import itemgetter
from typing import NamedTuple

from skillq.tables.amounts import MAX_AMOUNT_LENGTH, get_signed_value, parse_amount

ZERO = Decimal(0)
EXACT_CONTEXT = decimal.Context(prec=200)
CONCLUSIVE_DIGIT_COUNT = 4
"""An amount with this many significant digits is unlikely to equal a sum by chance."""

_SAMPLE_SIZE = 50
_TO_PLAIN_NUMBER = {".": str.maketrans("", "", ", $€£¥"), ",": str.maketrans(",", ".", ". $€£¥")}
_NOT_PLAIN = re.compile(r"[^-+0-9.\0]")


class SumMatch(NamedTuple):
    row_count: int
    """How many rows add up to the row's amount."""
    is_conclusive: bool
    """Several columns match, or the amount has too many digits to match by chance."""


class ColumnValues:
    """The value of each cell, parsed when its column is first requested. A cell that is not an amount is zero."""

    def __init__(self, rows: list[list[str]]) -> None:
        self._rows = rows
        self._values_by_column: dict[int, list[Decimal]] = {}

    def get_values(self, column: int) -> list[Decimal]:
        if column not in self._values_by_column:
            self._values_by_column[column] = _parse_cells(list(map(itemgetter(column), self._rows)))
        return self._values_by_column[column]


class RunningSums:
    """Sums of the data rows above a row, for rows that are visited from top to bottom."""

    def __init__(self, column_values: ColumnValues) -> None:
        self._column_values = column_values
        self._excluded_indexes: list[int] = []
        self._column_sums: dict[int, _ColumnSum] = {}

    def exclude_row(self, row_index: int) -> None:
        self._excluded_indexes.append(row_index)

    def match_row(self, row_index: int, columns: list[int]) -> SumMatch | None:
        """Return how the row's amounts in `columns` match sums of the rows above it, or None if none does."""
        row_counts = []
        digit_count = 0
        for column in columns:
            values = self._column_values.get_values(column)
            if column not in self._column_sums:
                self._column_sums[column] = _ColumnSum(values)
            if row_count := self._column_sums[column].count_summands(row_index, self._excluded_indexes):
                row_counts.append(row_count)
                digit_count += count_significant_digits(values[row_index])
        if not row_counts:
            return None
        row_count = max(row_counts)
        return SumMatch(row_count, is_conclusive=row_count > 1 and digit_count >= CONCLUSIVE_DIGIT_COUNT)


def count_significant_digits(value: Decimal) -> int:
    """Return the number of digits without trailing zeros: 1 for 800.00, and 4 for 804.50."""
    return len(value.normalize(EXACT_CONTEXT).as_tuple().digits)


class _ColumnSum:
    def __init__(self, values: list[Decimal]) -> None:
        self._values = values
        self._total = ZERO
        self._row_count = 0
        self._next_index = 0
        self._seen_exclusion_count = 0
        # For each point at which a sum may start: the total up to it, and the number of data rows up to it.
        self._row_counts_by_start = {ZERO: 0}

    def count_summands(self, row_index: int, excluded_indexes: list[int]) -> int:
        """Return how many data rows directly above `row_index` add up to its value, or 0."""
        for index in excluded_indexes[self._seen_exclusion_count :]:
            self._add_rows_until(index)
            self._next_index = index + 1
            # A subtotal starts after an excluded row. A closing balance also includes an opening balance.
            self._row_counts_by_start.setdefault(self._total, self._row_count)
            self._row_counts_by_start.setdefault(self._total - self._values[index], self._row_count)
        self._seen_exclusion_count = len(excluded_indexes)
        self._add_rows_until(row_index)
        value = self._values[row_index]
        if not value:
            return 0
        return self._row_count - self._row_counts_by_start.get(self._total - value, self._row_count)

    def _add_rows_until(self, end_index: int) -> None:
        self._total += sum(self._values[self._next_index : end_index], ZERO)
        self._row_count += end_index - self._next_index
        self._next_index = end_index


def _parse_cells(cells: list[str]) -> list[Decimal]:
    """Parse `cells` with the decimal mark that fits most of a sample. Type inference makes the strict decision."""
    texts = list(dict.fromkeys(cells))
    sample = texts[:_SAMPLE_SIZE]
    mark = "."
    if "," in "".join(sample):
        mark = max(".,", key=lambda mark: sum(bool(parse_amount(text, mark)) for text in sample))
    # One translation of the whole column is several times faster than `parse_amount` for each cell.
    plain_texts = "\0".join(texts).translate(_TO_PLAIN_NUMBER[mark]).split("\0")
    values_by_text = {}
    for text, plain_text in zip(texts, plain_texts, strict=False):
        try:
            is_plain = len(plain_text) <= MAX_AMOUNT_LENGTH and not _NOT_PLAIN.search(plain_text)
            values_by_text[text] = Decimal(plain_text) if is_plain else _parse_cell(text, mark)
        except decimal.InvalidOperation:
            values_by_text[text] = _parse_cell(text, mark)
    return list(map(values_by_text.__getitem__, cells))


def _parse_cell(text: str, mark: str) -> Decimal:
    amount = parse_amount(text, mark)
    return get_signed_value(amount) if amount else ZERO
