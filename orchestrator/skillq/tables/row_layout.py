"""Describe where each row lies in its table: among the regular rows, outside them, or after an empty line."""

from collections.abc import Callable, Iterable
from itertools import pairwise

from skillq.tables.structure import Structure, find_deviating_rows
from skillq.tables.table import Table

MAX_SUMMARY_ROWS = 2
"""How many of the last regular rows may be summaries that fit the columns."""


class RowLayout:
    """The attributes are indexes into `table.rows`. A regular row is one that does not deviate from `structure`."""

    def __init__(self, table: Table, structure: Structure) -> None:
        self._table = table
        rows = table.rows
        indexes = range(len(rows))
        self.deviating_indexes = find_deviating_rows(rows, structure)

        def is_regular(index: int) -> bool:
            return index not in self.deviating_indexes

        def has_date(index: int) -> bool:
            return structure.has_date(rows[index])

        self.first_regular = _find_index(is_regular, indexes, default=0)
        self.last_regular = _find_index(is_regular, reversed(indexes), default=len(rows))
        self.first_dated = _find_index(has_date, indexes, default=0) if structure.is_dated else 0
        self.last_dated = _find_index(has_date, reversed(indexes), default=0) if structure.is_dated else 0
        self.unlabeled_start = _find_index(lambda index: bool(rows[index][0]), reversed(indexes), len(rows) - 1) + 1
        """The first of the closing rows that leave the first column empty."""
        self._is_double_spaced = all(second > first + 1 for first, second in pairwise(table.line_numbers[:3]))

    def follows_gap(self, index: int) -> bool:
        """Return whether an empty line precedes the row."""
        if index == 0 or self._is_double_spaced:
            return False
        table = self._table
        line_break_count = sum(cell.count("\n") for cell in table.rows[index - 1]) if table.separator else 0
        return table.line_numbers[index] > table.line_numbers[index - 1] + 1 + line_break_count

    def is_set_apart(self, index: int) -> bool:
        """Return whether the row is among the few that follow an empty line at the end of the table."""
        if index > self.last_regular and self.follows_gap(index):
            return True
        tail_start = max(self.last_regular - MAX_SUMMARY_ROWS + 1, self.first_regular + 2)
        return any(map(self.follows_gap, range(tail_start, min(index, self.last_regular) + 1)))


def _find_index(predicate: Callable[[int], bool], indexes: Iterable[int], default: int) -> int:
    return next(filter(predicate, indexes), default)
