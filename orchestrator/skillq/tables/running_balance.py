"""Find a running balance column, which proves of each row whether it is a transaction."""

from dataclasses import dataclass
from decimal import Decimal
from itertools import compress, count
from operator import eq, itemgetter

from skillq.tables.sums import ColumnValues

_SAMPLE_SIZE = 20
_MAX_NUMBER_COLUMNS = 8


@dataclass
class RunningBalance:
    """A column whose value changes from one row to the next by that row's amount."""

    rows: list[list[str]]
    column_values: ColumnValues
    column: int
    amount_columns: list[int]
    step: int
    """1 if the oldest row is first, and -1 if the newest is."""

    def is_posted(self, index: int) -> bool:
        """Return whether the row's amount changes the balance, which makes it a transaction."""
        change = self.get_change(index)
        return bool(change) and any(abs(amount) == change for amount in self._get_amounts(index))

    def repeats_balance(self, index: int) -> bool:
        """Return whether the row only states the balance, in the balance column or in an amount column."""
        row = self.rows[index]
        previous_balance = self._get_balance(index - self.step)
        if not any(row[column] for column in self.amount_columns):
            if not 0 <= index - self.step < len(self.rows):  # It may be the opening balance.
                return self.is_posted(index + self.step) or self.get_change(index + self.step) == 0
            return self.get_change(index) == 0
        if not previous_balance or set(filter(None, self._get_amounts(index))) != {previous_balance}:
            return False
        # In a column of unsigned debits, a row without a balance may be a pending withdrawal of everything.
        return self.get_change(index) == 0 if row[self.column] else len(self.amount_columns) == 1

    def find_repeating_rows(self) -> set[int]:
        """Return the indexes of the rows whose amount has the same text as their balance."""
        indexes: set[int] = set()
        for column in self.amount_columns:
            is_equal = map(eq, map(itemgetter(column), self.rows), map(itemgetter(self.column), self.rows))
            indexes.update(compress(count(), is_equal))
        return indexes

    def get_change(self, index: int) -> Decimal | None:
        """Return the absolute change of the balance at the row, or None if it or its predecessor has no balance."""
        balance = self._get_balance(index)
        previous_balance = self._get_balance(index - self.step)
        return None if balance is None or previous_balance is None else abs(balance - previous_balance)

    def _get_balance(self, index: int) -> Decimal | None:
        if 0 <= index < len(self.rows) and self.rows[index][self.column]:
            return self.column_values.get_values(self.column)[index]
        return None

    def _get_amounts(self, index: int) -> list[Decimal]:
        return [self.column_values.get_values(column)[index] for column in self.amount_columns]


def find_running_balance(
    rows: list[list[str]], column_values: ColumnValues, number_columns: list[int]
) -> RunningBalance | None:
    """Return the one of `number_columns` that is a running balance in most of the first rows, if there is one."""
    sample = rows[:_SAMPLE_SIZE]
    sample_values = ColumnValues(sample)
    number_columns = number_columns[-_MAX_NUMBER_COLUMNS:]
    best = None
    best_posted_count = 1
    for column in reversed(number_columns):
        amount_columns = [other for other in number_columns if other != column]
        for step in (1, -1):
            candidate = RunningBalance(sample, sample_values, column, amount_columns, step)
            posted_count = sum(map(candidate.is_posted, range(len(sample))))
            change_count = sum(bool(candidate.get_change(index)) for index in range(len(sample)))
            if posted_count > best_posted_count and 2 * posted_count >= change_count:
                best = RunningBalance(rows, column_values, column, amount_columns, step)
                best_posted_count = posted_count
    return best
