"""Read a column's cells as numbers, dates or booleans, where all of them agree on one reading."""

import re
from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice
from operator import itemgetter
from typing import Literal

from skillq.tables.amounts import Side, parse_amount
from skillq.tables.cells import DATE, MISSING_VALUES, NUMBER, SPREADSHEET_ERROR, classify_cell
from skillq.tables.currencies import CURRENCY_CODES
from skillq.tables.dates import DateOrder, parse_date, resembles_code
from skillq.tables.directions import infer_directions, is_signed, parse_directions, select_amount_columns
from skillq.tables.interpretations import Meanings, Readings, read_amounts, read_dates
from skillq.tables.sums import EXACT_CONTEXT
from skillq.tables.table import Table

Kind = Literal["integer", "number", "date", "datetime", "boolean", "text", "empty"]

_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}
_SAMPLE_SIZE = 100
_MAX_NAMED_CELLS = 5
_MAX_MISSING_LENGTH = max(map(len, MISSING_VALUES))
_AMOUNT_WITH_UNKNOWN_AFFIX = re.compile(r"\D{0,6}\d[\d.,' ]*[.,]\d\d[^\d%]{0,6}|[-+]?[\d.,]+[万亿]元?|\d{1,3}( \d{3})+")
_EUROPEAN_CELL = re.compile(r"€|EUR|^\d\d?\.\d\d?\.\d\d")


@dataclass
class Column:
    name: str
    kind: Kind
    counts: Counter[str]
    """How often each cell's text occurs."""
    meanings: Meanings
    """What each text stands for: a Decimal, a date, a bool, text, or None if it is missing.

    In a datetime column it is text that starts with an ISO date."""
    doubt: str | None = None
    """Why the column stayed text, if it can be read in two ways."""
    currency: str = ""
    """The symbol or code that its amounts had."""
    note: str | None = None
    """Why a column of amounts or dates stayed text, or which convention was applied to read it."""
    expected_kind: Literal["number", "date"] | None = None
    """What most cells are, if `invalid_texts` kept the column from being read."""
    invalid_texts: list[str] = field(default_factory=list)
    sums_by_direction: dict[str, Decimal] = field(default_factory=dict)
    """If another column marks these unsigned amounts as debits and credits: their sum for each text of that column."""
    is_signed_by_direction: bool = False
    """Whether `negative_side` and such a column gave these amounts their signs."""


def read_columns(
    table: Table, decimal: str | None = None, day_first: bool | None = None, negative_side: Side | None = None
) -> list[Column]:
    """`decimal` is "." or ",". Where it and `day_first` are not given, the table's own cells decide.

    `negative_side` says whether amounts marked as "debit" or as "credit" are negative. If the marks are in a column of
    their own, the signed amounts replace the unsigned cells of `table`.
    """
    counts = [Counter(map(itemgetter(index), table.rows)) for index in range(len(table.columns))]
    texts = [
        [text for text in counter if len(text) > _MAX_MISSING_LENGTH or text.lower() not in MISSING_VALUES]
        for counter in counts
    ]
    is_native = [bool(table.numbers) and not table.numbers.isdisjoint(column_texts) for column_texts in texts]
    marks = ["." if native else decimal or ".," for native in is_native]
    amounts = [
        read_amounts(column_texts, column_marks, name, negative_side)
        for column_texts, column_marks, name in zip(texts, marks, table.columns, strict=True)
    ]
    dates = [
        Readings() if readings.by_style else read_dates(column_texts, day_first, name)
        for column_texts, readings, name in zip(texts, amounts, table.columns, strict=True)
    ]
    _discard_codes(dates, texts)
    mark_evidence = _collect_evidence(
        [readings for readings, native in zip(amounts, is_native, strict=True) if not native]
    )
    if not _may_have_decimal_commas(table):
        mark_evidence.add(".")
    order_evidence = _collect_evidence(dates)

    columns = []
    for index, name in enumerate(table.columns):
        column = Column(name, "text", counts[index], {}, doubt=amounts[index].doubt, note=amounts[index].note)
        meanings = None
        if not texts[index]:
            column.kind = "text" if counts[index].keys() - {""} else "empty"
        elif amounts[index].by_style:
            if meanings := amounts[index].choose_reading(mark_evidence):
                is_whole = not any("." in str(value) for value in meanings.values())
                column.kind = "integer" if is_whole else "number"
                column.currency = amounts[index].currency
                if "#N/A" in column.counts and not column.note:
                    (location,) = _locate_texts(table, index, ["#N/A"])
                    column.note = f'"#N/A" in the column "{name}" ({location}) was read as a missing value.'
            else:
                column.doubt = _describe_doubt(table, index, amounts[index], "decimal")
        elif dates[index].by_style:
            if meanings := dates[index].choose_reading(order_evidence):
                column.kind = "datetime" if isinstance(meanings[texts[index][0]], str) else "date"
            else:
                column.doubt = _describe_doubt(table, index, dates[index], "day_first")
        elif all(text.lower() in _BOOLEANS for text in texts[index]):
            column.kind = "boolean"
            meanings = {text: _BOOLEANS[text.lower()] for text in texts[index]}
        elif not column.note and not column.doubt:
            _explain_text_column(column, table, index, texts[index], marks[index], day_first)
        if not meanings:
            column.meanings = {text: text or None for text in column.counts}
        else:
            has_missing_values = len(meanings) < len(column.counts)
            column.meanings = dict.fromkeys(column.counts) | meanings if has_missing_values else meanings
        columns.append(column)
    _apply_directions(table, columns, negative_side)
    return columns


def collect_warnings(table: Table, columns: list[Column]) -> list[str]:
    """Return the messages about `table` and its `columns` that belong in a skill's result."""
    warnings = [*table.list_warnings(), *filter(None, (column.doubt or column.note for column in columns))]
    if any(column.kind == "number" for column in columns):
        warnings += [
            f'The column "{column.name}" lists the currencies {", ".join(sorted(codes))}. A sum of all rows mixes them.'
            for column in columns
            if len(column.counts) <= len(CURRENCY_CODES)
            and len(codes := set(map(str.upper, column.counts)) - {""}) > 1
            and codes <= CURRENCY_CODES
        ]
    return warnings


def _apply_directions(table: Table, columns: list[Column], negative_side: Side | None) -> None:
    """Sign the amounts beside a direction column if `negative_side` is given, or note that their sum mixes sides."""
    decimal_columns = [index for index, column in enumerate(columns) if column.kind == "number"]
    integer_columns = [index for index, column in enumerate(columns) if column.kind == "integer"]
    sides_by_column = {index: parse_directions(column.name, column.counts) for index, column in enumerate(columns)}
    if not any(sides_by_column.values()):  # The words may be of another language.
        text_columns = [
            index for index, column in enumerate(columns) if column.kind == "text" and len(column.counts) == 2
        ]
        if text_columns and (inferred := infer_directions(table.rows, decimal_columns, text_columns)):
            sides_by_column = dict([inferred])
    handled_columns = set()
    for direction_index, sides in sides_by_column.items():
        if not sides:
            continue
        for index in select_amount_columns(table.columns, direction_index, decimal_columns, integer_columns):
            if index not in handled_columns:  # A second direction column usually belongs to the balance.
                handled_columns.add(index)
                _apply_direction(table, columns[index], columns[direction_index].name, sides, negative_side)


def _apply_direction(
    table: Table, column: Column, direction_name: str, sides: dict[str, Side], negative_side: Side | None
) -> None:
    amount_index = table.columns.index(column.name)
    direction_index = table.columns.index(direction_name)
    sums: dict[str, Decimal] = {}
    sign_counts: Counter[tuple[Side, bool]] = Counter()
    for direction, text in map(itemgetter(direction_index, amount_index), table.rows):
        if value := column.meanings[text]:
            sums[direction] = EXACT_CONTEXT.add(sums.get(direction, 0), value)
            if direction in sides:
                sign_counts[sides[direction], value < 0] += 1
    if not sign_counts or is_signed(sign_counts):
        return
    if negative_side is None:
        if len({sides.get(direction) for direction in sums}) > 1:
            column.sums_by_direction = sums
            column.note = (
                f'The column "{column.name}" has no signs, and the column "{direction_name}" gives each amount\'s '
                "direction, so a sum of all rows mixes directions. Set negative_side to debit or credit to apply signs."
            )
        return

    signed_meanings: Meanings = {}
    for row in table.rows:
        value = column.meanings[row[amount_index]]
        if value is not None:
            if value and sides.get(row[direction_index]) == negative_side:
                value = value.copy_negate()
            row[amount_index] = f"{value:f}"
            table.numbers.add(row[amount_index])
        signed_meanings[row[amount_index]] = value
    column.is_signed_by_direction = True
    column.meanings = signed_meanings
    column.counts = Counter(map(itemgetter(amount_index), table.rows))
    if other_directions := [direction for direction in sums if direction not in sides]:
        listed = " or ".join(f'"{direction}"' for direction in other_directions[:_MAX_NAMED_CELLS])
        column.note = (
            f'Where "{direction_name}" is {listed}, the sign of "{column.name}" is unknown and was left as written.'
        )


def _may_have_decimal_commas(table: Table) -> bool:
    """If not, a decimal comma in one column settles nothing about another."""
    if table.separator in (";", ","):
        return table.separator == ";"
    return any(_EUROPEAN_CELL.search(cell) for row in table.rows[:3] for cell in row)


def _discard_codes(dates: list[Readings], texts: list[list[str]]) -> None:
    """Beside a column of unmistakable dates, a column such as 20-11-45 stays text."""
    is_code = {
        index: all(map(resembles_code, texts[index])) for index, readings in enumerate(dates) if readings.by_style
    }
    for index in is_code:
        is_version = is_code[index] and "." in texts[index][0] and len(texts[index]) == 1
        if is_version or (is_code[index] and not all(is_code.values())):
            dates[index] = Readings()


def _collect_evidence(column_readings: list[Readings]) -> set[str]:
    """Return the styles of the columns that have only one reading."""
    return {style for readings in column_readings if len(readings.by_style) == 1 for style in readings.by_style}


def _describe_doubt(table: Table, index: int, readings: Readings, option: str) -> str:
    first, second = readings.by_style.values()
    text = next(text for text in first if first[text] != second[text])
    (location,) = _locate_texts(table, index, [text])
    subject = f'"{text}" in the column "{table.columns[index]}" ({location})'
    hint = " to false if the year is first, or else to true" if "year first" in readings.by_style else ""
    return f"{subject} may mean {first[text]} or {second[text]}. Set {option}{hint}."


def _explain_text_column(
    column: Column, table: Table, index: int, texts: list[str], marks: str, day_first: bool | None
) -> None:
    """Name the cells that kept a column of mostly numbers or mostly dates from being read."""
    sample = [text for text in texts[:: len(texts) // _SAMPLE_SIZE + 1] if not SPREADSHEET_ERROR.fullmatch(text)]
    class_counts: Counter[str] = Counter()
    for text in sample:
        class_counts[classify_cell(text)] += column.counts[text]
    invalid_texts: list[str] = []
    if not sample:
        column.expected_kind = "number"
        invalid_texts = texts
    elif 2 * class_counts[NUMBER] >= class_counts.total():
        if any(len(text) > 1 and text[0] == "0" and text.isdigit() for text in sample):
            return  # Ids with leading zeros.
        column.expected_kind = "number"
        mark = max(marks, key=lambda mark: sum(parse_amount(text, mark) is not None for text in sample))
        invalid_texts = [text for text in texts if parse_amount(text, mark) is None]
    elif 2 * class_counts[DATE] >= class_counts.total() and not any(map(resembles_code, sample)):
        orders: list[DateOrder] = ["dmy", "mdy"] if day_first is None else ["dmy" if day_first else "mdy"]
        order = max(orders, key=lambda order: sum(parse_date(text, order) is not None for text in sample))
        column.expected_kind = "date"
        invalid_texts = [text for text in texts if parse_date(text, order) is None]
        if len(invalid_texts) == len(texts) and not any(parse_date(text, "dmy") for text in sample):
            invalid_texts = []  # Dates without a year, or fractions.

    if invalid_texts:
        column.invalid_texts = invalid_texts
        named_texts = invalid_texts[:_MAX_NAMED_CELLS]
        locations = _locate_texts(table, index, named_texts)
        cells = ", ".join(f'"{text:.60}" in {location}' for text, location in zip(named_texts, locations, strict=True))
        remaining_count = sum(map(column.counts.__getitem__, invalid_texts)) - len(named_texts)
        remainder = f", and {remaining_count:,} more" if remaining_count else ""
        column.note = (
            f'The column "{column.name}" was not read as {column.expected_kind}s, because of {cells}{remainder}.'
        )
        return
    column.expected_kind = None
    lookalikes = [text for text in sample if _AMOUNT_WITH_UNKNOWN_AFFIX.fullmatch(text)]
    if lookalikes and 2 * len(lookalikes) >= len(sample):
        text = next((text for text in lookalikes if classify_cell(text) != NUMBER), lookalikes[0])
        (location,) = _locate_texts(table, index, [text])
        column.note = f'The column "{column.name}" was not read as numbers, because of "{text}" in {location}.'


def _locate_texts(table: Table, index: int, texts: list[str]) -> list[str]:
    """Return where each text first occurs in the column. `texts` must be in order of first occurrence."""
    locations = []
    row_index = 0
    for text in texts:
        rows = enumerate(islice(table.rows, row_index, None), row_index)
        row_index = next(position for position, row in rows if row[index] == text)
        locations.append(table.describe_location(row_index))
    return locations
