"""Classify cells by their form, which is all that the search for a table's structure needs."""

import functools
import re
from collections.abc import Iterable, Sequence
from itertools import compress, count

from skillq.tables.amounts import MAX_AMOUNT_LENGTH, parse_amount
from skillq.tables.dates import is_day_and_month, parse_compact_date, parse_date

EMPTY = "E"
TEXT = "T"
NUMBER = "N"
DATE = "D"

MISSING_VALUES = frozenset(["", "n/a", "#n/a", "na", "null", "none", "nan", "-", "--", "/", "\u2013", "\u2014"])
SPREADSHEET_ERROR = re.compile(r"#[A-ZÜ/0]+[!?]|#NV|#{3,}|Err:\d+")

_TO_SHAPE = bytes.maketrans(b"023456789", b"111111111")
_DATA = re.compile(r"(?!(19|20)\d\d$)[-+($€£¥]*\d[\d.,/: -]*[)$€£¥%]?")
_YEAR = re.compile(r"(19|20)\d\d")
_DIGIT = re.compile(r"\d")


def get_shapes(cells: Iterable[str]) -> list[bytes]:
    """Return each cell with every digit replaced by 1. A column of a million amounts has only a few shapes."""
    return "\0".join(cells).encode(errors="replace").translate(_TO_SHAPE).split(b"\0")


def classify_cell(text: str) -> str:
    """Return EMPTY, TEXT, NUMBER or DATE. An id made of digits is a NUMBER, and an impossible date is a DATE."""
    return TEXT if len(text) > MAX_AMOUNT_LENGTH else _classify_short_cell(text)


@functools.lru_cache(maxsize=4096)
def _classify_short_cell(text: str) -> str:
    if not _DIGIT.search(text):
        return EMPTY if text.lower() in MISSING_VALUES else TEXT
    if text[:8].isdigit() and parse_compact_date(text):
        return DATE
    return _classify_shape(text.encode(errors="replace").translate(_TO_SHAPE))


def classify_row(row: Iterable[str]) -> str:
    """Return the row's signature: one class for each cell, without trailing EMPTY cells."""
    return "".join(map(classify_cell, row)).rstrip(EMPTY)


def count_filled(signature: str) -> int:
    return len(signature) - signature.count(EMPTY)


def get_typed_indexes(signature: str) -> list[int]:
    return [index for index, cell_class in enumerate(signature) if cell_class in (NUMBER, DATE)]


def find_other_cells(cells: Sequence[str], expected_class: str, allow_empty: bool) -> list[int]:
    """Return the indexes of the cells that are not of `expected_class`, which is NUMBER or DATE."""
    shapes = get_shapes(cells)
    allowed = (expected_class, EMPTY) if allow_empty else (expected_class,)
    other_shapes = {shape for shape in set(shapes) if _classify_shape(shape) not in allowed}
    if not other_shapes:
        return []
    indexes = list(compress(count(), map(other_shapes.__contains__, shapes[: len(cells)])))
    if expected_class == DATE:  # The shape of 20300105 is that of a number.
        dates = {text for text in {cells[index] for index in indexes} if classify_cell(text) == DATE}
        return [index for index in indexes if cells[index] not in dates]
    return indexes


def holds_data(row: list[str]) -> bool:
    """Return whether a cell is a number or a date. A year does not count, because it may be a column's title."""
    return any(
        _DATA.fullmatch(cell) or (classify_cell(cell) in (NUMBER, DATE) and not _YEAR.fullmatch(cell)) for cell in row
    )


def _classify_shape(shape: bytes) -> str:
    return TEXT if len(shape) > 3 * MAX_AMOUNT_LENGTH else _classify_short_shape(shape)


@functools.lru_cache(maxsize=4096)
def _classify_short_shape(shape: bytes) -> str:
    text = shape.decode()
    if text.lower() in MISSING_VALUES:
        return EMPTY
    if parse_amount(text, ".") or parse_amount(text, ",") or text.isdigit():
        return NUMBER
    return DATE if parse_date(text, "dmy") or is_day_and_month(text) else TEXT
