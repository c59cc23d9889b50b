"""Describe what the data rows of a table have in common, and find the rows that deviate from it."""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import compress, count, pairwise
from operator import itemgetter, not_

from skillq.tables.cells import (
    DATE,
    EMPTY,
    NUMBER,
    SPREADSHEET_ERROR,
    TEXT,
    classify_cell,
    classify_row,
    count_filled,
    find_other_cells,
    get_shapes,
)
from skillq.tables.labels import PAYMENT_METHOD_TITLE

_SAMPLE_SIZE = 200
_SMALL_TABLE_SIZE = 20
_MAX_PAIRED_COLUMNS = 12
_CENTS = re.compile(r"[.,]\d\d(?!\d)")
_YEAR_AND_MONTH = re.compile(r"\d{4}[-/.年]\d\d?月?|\d\d?[-/.]\d{4}")
_SERIAL_DATE = re.compile(r"[3-5]\d{4}([.,]\d+)?")  # A spreadsheet's day number, from 1982 to 2064.


@dataclass
class Structure:
    date_columns: list[int]
    number_columns: list[int]
    text_columns: list[int]
    label_columns: list[int]
    """The text columns that may name a total or a balance."""
    required_columns: list[int]
    """The columns that nearly every data row fills."""
    alternative_columns: list[int]
    """Two number columns of which a data row fills one, such as debit and credit; or empty. Neither is required."""
    varying_text_columns: list[int]
    """The required text columns that are not constant, as a currency is."""
    is_dated: bool
    """Whether the data rows have a date, so that a row without one deviates."""
    has_cents: bool
    """Whether most data rows have a number with two decimal places."""
    id_shapes: set[bytes]
    """The shapes of the first column's cells, if that column holds ids such as INV-001."""

    def has_date(self, row: list[str]) -> bool:
        """A damaged date counts, so that its row is kept and the column's note names the cell."""
        return any(classify_cell(row[index]) == DATE or _is_damaged_date(row[index]) for index in self.date_columns)

    def get_label_cells(self, row: list[str]) -> list[str]:
        """Return the cells that may name a total or a balance. A summary row has its label in a column of any type."""
        ignored_columns = set(self.text_columns).difference(self.label_columns)
        return [cell for index, cell in enumerate(row) if index not in ignored_columns]

    def find_amount_columns(self, row: list[str]) -> list[int]:
        return [index for index in self.number_columns if classify_cell(row[index]) in (NUMBER, DATE)]

    def find_gaps(self, row: list[str]) -> list[int]:
        """Return the required columns, other than dates, that `row` leaves empty."""
        gaps = [index for index in self.required_columns if not row[index] and index not in self.date_columns]
        return gaps if any(row[index] for index in self.alternative_columns) else gaps + self.alternative_columns

    def has_id(self, row: list[str]) -> bool:
        return bool(self.id_shapes) and get_shapes(row[:1])[0] in self.id_shapes


def infer_structure(rows: list[list[str]], titles: list[str]) -> Structure:
    """Infer the structure from a sample of `rows`, which are as wide as the header `titles`."""
    width = len(rows[0])
    half = _SAMPLE_SIZE // 2
    sample = rows if len(rows) <= _SAMPLE_SIZE else rows[:half] + rows[half :: len(rows) // half]
    signatures = [classify_row(row).ljust(width, EMPTY) for row in sample]
    typical = _select_typical_signatures(Counter(signatures))
    typical_rows = [row for row, signature in zip(sample, signatures, strict=True) if signature in typical]
    # In a table of a few rows, one total is already a large share.
    required_share = 0.6 if len(typical_rows) < _SMALL_TABLE_SIZE else 0.9

    columns_by_class: dict[str, list[int]] = {DATE: [], NUMBER: [], TEXT: []}
    required_columns = []
    for index in range(width):
        class_counts = dict.fromkeys((NUMBER, DATE, TEXT, EMPTY), 0)
        for signature, row_count in typical.items():
            class_counts[signature[index]] += row_count
        if len(typical_rows) - class_counts.pop(EMPTY) >= required_share * len(typical_rows):
            required_columns.append(index)
        cell_class = max(class_counts, key=class_counts.__getitem__)
        if class_counts[cell_class]:
            columns_by_class[cell_class].append(index)
        elif _holds_undated_amounts(signatures, index):
            columns_by_class[NUMBER].append(index)

    alternative_columns = _find_alternative_columns(sample, typical_rows, columns_by_class[NUMBER])
    required_columns = [index for index in required_columns if index not in alternative_columns]
    date_columns = columns_by_class[DATE]
    first_cells = [row[0] for row in typical_rows]
    first_shapes = set(get_shapes(first_cells))
    has_ids = (
        0 not in date_columns
        and len(set(first_cells)) > 1
        and all(b"1" in shape and not re.search(rb"1[.,]11$", shape) for shape in first_shapes)
        and any(index > 0 for index in columns_by_class[NUMBER])
    )
    cents_row_count = sum(any(_CENTS.search(row[index]) for index in columns_by_class[NUMBER]) for row in typical_rows)
    return Structure(
        date_columns=date_columns,
        number_columns=[index for index in columns_by_class[NUMBER] if index > 0 or not has_ids],
        text_columns=columns_by_class[TEXT],
        label_columns=[index for index in columns_by_class[TEXT] if not PAYMENT_METHOD_TITLE.search(titles[index])],
        required_columns=required_columns,
        alternative_columns=alternative_columns,
        varying_text_columns=[
            index
            for index in columns_by_class[TEXT]
            if index in required_columns and len(set(map(itemgetter(index), typical_rows))) > 1
        ],
        is_dated=bool(date_columns) and all(DATE in signature for signature in typical),
        has_cents=2 * cents_row_count > len(typical_rows),
        id_shapes=first_shapes if has_ids else set(),
    )


def find_deviating_rows(rows: list[list[str]], structure: Structure) -> set[int]:
    """Return the indexes of the rows with a gap in a required column, or with text among numbers or dates."""
    indexes: set[int] = set()
    for column in range(len(rows[0])):
        cells = map(itemgetter(column), rows)
        is_required = column in structure.required_columns
        if column in structure.date_columns:
            is_only_date = structure.is_dated and column == structure.date_columns[0]
            indexes.update(find_other_cells(list(cells), DATE, allow_empty=not (is_required or is_only_date)))
        elif column in structure.number_columns:
            indexes.update(find_other_cells(list(cells), NUMBER, allow_empty=not is_required))
        elif is_required:
            indexes.update(compress(count(), map(not_, cells)))
    if structure.alternative_columns:
        first, second = structure.alternative_columns
        indexes.update(index for index, row in enumerate(rows) if bool(row[first]) == bool(row[second]))
    return indexes


def _holds_undated_amounts(signatures: list[str], column: int) -> bool:
    """Return whether `column` has amounts between dated rows, as the credits of a journal with one date per entry."""
    last_dated = max((index for index, signature in enumerate(signatures) if DATE in signature), default=0)
    return any(signature[column] == NUMBER for signature in signatures[1:last_dated])


def _find_alternative_columns(
    sample: list[list[str]], typical_rows: list[list[str]], number_columns: list[int]
) -> list[int]:
    """Return two adjacent `number_columns` that both occur alone, and of which nearly every row fills exactly one."""
    for first, second in pairwise(number_columns[:_MAX_PAIRED_COLUMNS]):
        occurs_alone = {(True, False), (False, True)} <= {(bool(row[first]), bool(row[second])) for row in sample}
        other_count = sum(bool(row[first]) == bool(row[second]) for row in typical_rows)
        if occurs_alone and 4 * other_count <= len(typical_rows):
            return [first, second]
    return []


def _select_typical_signatures(counts: Counter[str]) -> Counter[str]:
    """Select the signatures of data rows: those with a date if dates are usual, else those with a number."""
    dated = Counter({signature: row_count for signature, row_count in counts.items() if DATE in signature})
    if dated:
        usual = max(dated, key=lambda signature: (NUMBER in signature, dated[signature], count_filled(signature)))
        date_columns = [index for index, cell_class in enumerate(usual) if cell_class == DATE]
        dated = Counter(
            {key: value for key, value in dated.items() if any(key[index] == DATE for index in date_columns)}
        )
        # Count the rows that would be complete if they had a date. Many of them make the date optional.
        other_columns = [index for index, cell_class in enumerate(usual) if cell_class not in (DATE, EMPTY)]
        undated_count = sum(
            row_count
            for signature, row_count in counts.items()
            if signature not in dated and all(signature[index] == usual[index] for index in other_columns)
        )
        max_undated_count = 3 * dated.total() + 3 if date_columns[0] == 0 else dated.total() + 3
        if undated_count <= max_undated_count and (NUMBER in usual or 2 * dated.total() >= counts.total()):
            return dated
    numeric = Counter({signature: row_count for signature, row_count in counts.items() if NUMBER in signature})
    if numeric and 4 * numeric.total() >= sum(counts[key] for key in counts if count_filled(key) > 1):
        usual = max(
            numeric, key=lambda signature: (numeric[signature] * count_filled(signature), -signature.count(EMPTY))
        )
        return Counter({key: value for key, value in numeric.items() if 2 * count_filled(key) > count_filled(usual)})
    return Counter({key: value for key, value in counts.items() if count_filled(key) > 1}) or counts


def _is_damaged_date(text: str) -> bool:
    """Return whether `text` is a mistyped date, or what a spreadsheet shows for a date that it cannot format."""
    if SPREADSHEET_ERROR.fullmatch(text) or _SERIAL_DATE.fullmatch(text):
        return True
    if _YEAR_AND_MONTH.fullmatch(text):  # The label of a monthly total.
        return False
    digit_count = sum(map(str.isdigit, text))
    return digit_count >= 5 and 2 * digit_count > len(text) and text[0].isdigit() and classify_cell(text) == TEXT
