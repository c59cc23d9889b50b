"""Find totals and balances among rows that fit the table, by arithmetic on their amounts and by their position.

Each number column is audited from top to bottom, and from bottom to top for totals that precede their rows and for
statements that list the newest row first. "Last row" and "above" refer to the direction of the audit.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from skillq.tables.amounts import get_signed_value, parse_amount
from skillq.tables.dates import is_month_end, is_month_start
from skillq.tables.labels import mentions_balance, parse_label
from skillq.tables.structure import Structure
from skillq.tables.sums import CONCLUSIVE_DIGIT_COUNT, ZERO, ColumnValues, count_significant_digits

_MAX_AUDITED_COLUMNS = 4
_MAX_SCANNED_ROWS = 20_000
"""A pattern of subtotals or balances shows within this many rows. The checks of the last rows use all rows."""
_MAX_CLOSING_ROWS = 4
_MAX_STATED_AMOUNTS = 200
_MAX_ROUNDING_UNITS = 3
_AMOUNT_WITH_CENTS = re.compile(r"(?<![\d.,])-?\d{1,3}(?:[., ']?\d{3})*[.,]\d\d(?![\d.,])")
_CENTS = re.compile(r"[.,]\d\d(?!\d)")

Action = Literal["exclude", "reject", "warn"]
"""`exclude` if rows are proven to be totals, `reject` if they are as likely data, and otherwise `warn`."""


class Suspicion(NamedTuple):
    row_indexes: list[int]
    action: Action
    description: str
    """What the rows may be, such as "a balance"."""
    is_reversed: bool
    """Whether the audit from bottom to top found it."""


@dataclass
class AuditInput:
    rows: list[list[str]]
    structure: Structure
    column_values: ColumnValues
    balance_column: int | None
    """The running balance, which is not audited."""
    kept_indexes: Sequence[int]
    excluded_indexes: list[int]
    last_total_index: int
    """The index of the last excluded total, or -1. That total confirms the rows above it as data."""
    excluded_texts: list[str]
    """The text of the excluded rows, including those above the header."""
    is_known_data: Callable[[int], bool]
    is_set_apart: Callable[[int], bool]


class _Subtotal(NamedTuple):
    position: int
    summand_count: int
    is_cumulative: bool
    """It adds up all data rows above it, across earlier subtotals."""


def audit_rows(audit: AuditInput) -> Iterator[Suspicion]:
    """Yield a suspicion for each group of kept rows that may summarize the others. Groups may overlap."""
    if len(audit.kept_indexes) < 2:
        return
    stated_amounts = _parse_stated_amounts(audit.excluded_texts)
    amount_columns = [column for column in audit.structure.number_columns if column != audit.balance_column]
    for column in amount_columns[-_MAX_AUDITED_COLUMNS:]:
        yield from _ColumnAudit(audit, column, stated_amounts, is_reversed=False).find_suspicions()
        if audit.last_total_index < 0:
            yield from _ColumnAudit(audit, column, stated_amounts, is_reversed=True).find_suspicions()


def _parse_stated_amounts(texts: list[str]) -> dict[Decimal, bool]:
    """Return the amounts with cents in `texts`, and for each whether its text names a balance."""
    amounts: dict[Decimal, bool] = {}
    for text in texts[:_MAX_STATED_AMOUNTS] + texts[-_MAX_STATED_AMOUNTS:]:
        for number in _AMOUNT_WITH_CENTS.findall(text):
            if (amount := parse_amount(number, number[-3])) and amount.value:
                value = get_signed_value(amount)
                amounts[value] = amounts.get(value, False) or mentions_balance([text])
    return amounts


class _ColumnAudit:
    """Audits one column in one direction. A position counts the kept rows in that direction."""

    def __init__(self, audit: AuditInput, column: int, stated_amounts: dict[Decimal, bool], is_reversed: bool) -> None:
        self._audit = audit
        self._structure = audit.structure
        self._column = column
        self._stated_amounts = stated_amounts
        self._is_reversed = is_reversed
        self._indexes = audit.kept_indexes[::-1] if is_reversed else audit.kept_indexes
        self._values = list(map(audit.column_values.get_values(column).__getitem__, self._indexes))
        self._last = len(self._values) - 1

    def find_suspicions(self) -> Iterator[Suspicion]:
        yield from self._check_subtotals()
        yield from self._check_periodic_balances()
        yield from self._check_side_totals()
        if self._may_be_summary(self._last) and (description := self._describe_last_row()):
            yield self._build_suspicion([self._last], "reject", description)
        yield from self._check_balance_mentions()
        if self._structure.is_dated and not self._is_reversed:
            yield from self._check_inner_balances()
        if self._may_be_opening_balance():
            yield self._build_suspicion([self._last], "warn", "an opening balance")

    def _check_subtotals(self) -> Iterator[Suspicion]:
        """Check for rows that equal the sum of all rows above them, or of the rows since the previous such row."""
        subtotals = self._find_subtotals(accepts_leading_repeat=False)
        if self._values[0] == self._values[1]:
            subtotals = max(subtotals, self._find_subtotals(accepts_leading_repeat=True), key=_count_true_sums)
        sums = [subtotal for subtotal in subtotals if subtotal.summand_count > 1]
        if not sums:
            return
        positions = [subtotal.position for subtotal in subtotals]
        digit_counts = [count_significant_digits(self._values[subtotal.position]) for subtotal in sums]
        conclusive_count = sum(map(self._is_conclusive, sums))
        is_dated = self._structure.is_dated
        ends_table = positions[-1] == self._last
        is_near_end = ends_table or (not is_dated and self._last - positions[-1] < _MAX_CLOSING_ROWS)
        is_labeled = all(map(self._has_total_label, positions))
        description = "the sum of the rows below" if self._is_reversed else "the sum of the rows above"

        is_monthly = all(is_month_end(self._get_date(position)) for position in positions)

        if is_dated:  # Total is also a payee, so a label needs more evidence here.
            is_proven = is_labeled and len(positions) > 1 and sum(digit_counts) >= CONCLUSIVE_DIGIT_COUNT
        elif self._audit.last_total_index >= 0:
            is_proven = (ends_table or is_labeled) and all(map(self._is_unlikely_chance, subtotals))
        else:
            is_proven = is_labeled and (len(positions) > 1 or ends_table) and sum(digit_counts) > 1
        if is_proven:
            yield self._build_suspicion(positions, "exclude", description)
        elif (
            (len(sums) > 1 and is_near_end and sum(digit_counts) - len(sums) >= CONCLUSIVE_DIGIT_COUNT)
            or (is_monthly and not self._is_reversed and (is_labeled or (ends_table and len(positions) > 1)))
            or (conclusive_count > 2 and positions[-1] < 100 * conclusive_count)
            or ((conclusive_count or is_labeled) and is_near_end and self._is_dated_like_summary(positions[-1]))
        ):
            yield self._build_suspicion(positions, "reject", description)
        else:
            is_at_boundary = self._is_at_month_boundary(self._last)
            for subtotal, digit_count in zip(sums, digit_counts, strict=True):
                is_rare = digit_count >= CONCLUSIVE_DIGIT_COUNT and 10**digit_count > 1000 * subtotal.position
                if is_rare or (subtotal.position == self._last and (subtotal.summand_count > 2 or is_at_boundary)):
                    yield self._build_suspicion([subtotal.position], "warn", description)

    def _find_subtotals(self, accepts_leading_repeat: bool) -> list[_Subtotal]:
        """A row that repeats the only row of its section counts after another subtotal, or if it may lead."""
        section_starts = {bisect_left(self._audit.kept_indexes, index) for index in self._audit.excluded_indexes}
        if self._is_reversed:
            section_starts = {len(self._values) - position for position in section_starts}
        subtotals: list[_Subtotal] = []
        total = section_total = ZERO
        row_count = section_row_count = 0
        for position, value in enumerate(self._values[:_MAX_SCANNED_ROWS]):
            if position in section_starts:
                section_total, section_row_count = ZERO, 0
            if value and value in (section_total, total):
                is_cumulative = value != section_total
                summand_count = row_count if is_cumulative else section_row_count
                if (summand_count > 1 or subtotals or accepts_leading_repeat) and self._may_be_summary(position):
                    subtotals.append(_Subtotal(position, summand_count, is_cumulative))
                    section_total, section_row_count = ZERO, 0
                    continue
            total += value
            section_total += value
            row_count += 1
            section_row_count += 1
        is_last_unscanned = self._last >= _MAX_SCANNED_ROWS and not subtotals
        if is_last_unscanned and self._values[-1] == self._sum_above_last and self._may_be_summary(self._last):
            return [_Subtotal(self._last, self._last, is_cumulative=True)]
        return subtotals

    def _is_conclusive(self, subtotal: _Subtotal) -> bool:
        """Return whether the amount has too many digits to equal the sum by chance. Many summands also reduce that."""
        is_long_sum = subtotal.summand_count > 2 and subtotal.position == self._last
        min_digit_count = CONCLUSIVE_DIGIT_COUNT - 1 if is_long_sum else CONCLUSIVE_DIGIT_COUNT
        return count_significant_digits(self._values[subtotal.position]) >= min_digit_count

    def _is_unlikely_chance(self, subtotal: _Subtotal) -> bool:
        if self._has_total_label(subtotal.position):
            return True
        has_enough_digits = count_significant_digits(self._values[subtotal.position]) > 2
        return subtotal.summand_count > 1 and (subtotal.is_cumulative or has_enough_digits)

    def _check_periodic_balances(self) -> Iterator[Suspicion]:
        """Check for rows with the same text, each of which equals the previous one plus the rows between them."""
        values = self._values[:_MAX_SCANNED_ROWS]
        prefix_sums = list(accumulate(values, initial=ZERO))
        positions_by_text = defaultdict(list)
        for position in range(len(values)):
            positions_by_text[tuple(self._get_texts(position))].append(position)
        for positions in positions_by_text.values():
            if len(positions) < (2 if positions[-1] == self._last else 3):
                continue
            if not all(values[end] == prefix_sums[end] - prefix_sums[start] for start, end in pairwise(positions)):
                continue
            balances = {values[position] for position in positions}
            digit_count = sum(count_significant_digits(value) - 1 for value in balances - {values[positions[0]]})
            if digit_count >= CONCLUSIVE_DIGIT_COUNT - 1 and all(map(self._may_be_summary, positions)):
                yield self._build_suspicion(positions, "reject", "a balance, which changes by the rows in between")

    def _check_side_totals(self) -> Iterator[Suspicion]:
        """Check the closing rows for the totals of the debits and of the credits."""
        first_start = max(len(self._values) - _MAX_CLOSING_ROWS - 1, 3)
        leading_values = self._values[:first_start]
        credit_total = sum(filter(ZERO.__lt__, leading_values), ZERO)
        debit_total = sum(filter(ZERO.__gt__, leading_values), ZERO)
        for start in range(first_start, len(self._values)):
            closing_positions = list(range(start, len(self._values)))
            if (
                self._are_side_totals(start, debit_total, credit_total)
                and len(set(map(self._get_date, closing_positions))) == 1
                and all(map(self._may_be_summary, closing_positions))
                and self._is_dated_like_summary(start)
            ):
                yield self._build_suspicion(closing_positions, "reject", "the total of the debits or of the credits")
                return
            credit_total += max(self._values[start], ZERO)
            debit_total += min(self._values[start], ZERO)

    def _are_side_totals(self, start: int, debit_total: Decimal, credit_total: Decimal) -> bool:
        """Return whether the one or two rows at `start` are the totals of the rows above, which are given."""
        pair = self._values[start : start + 2]
        has_both_sides = bool(debit_total and credit_total)
        min_digit_count = CONCLUSIVE_DIGIT_COUNT
        if has_both_sides and sorted(map(abs, pair)) == sorted([-debit_total, credit_total]):
            candidates = pair
            min_digit_count = 1 if self._has_cents(start) else 3
        elif len(pair) == 2 and all(pair) and sum(pair) == debit_total + credit_total != 0:
            candidates = pair  # The amounts are unsigned, and another column has their sides.
        elif has_both_sides and pair[0] in (debit_total, credit_total):
            candidates = pair[:1]
        else:
            return False
        # An amount that also occurs above is a recurring payment, and no evidence.
        earlier_amounts = set(map(abs, self._values[:start]))
        return any(
            abs(value) not in earlier_amounts and count_significant_digits(value) >= min_digit_count
            for value in candidates
        )

    def _describe_last_row(self) -> str | None:
        """Return what the last row may be other than data, or None."""
        value = self._values[-1]
        if not value or not self._is_dated_like_summary(self._last):
            return None
        if self._last == 1:
            return "the total of the only other row" if self._is_single_row_total(value) else None
        if self._is_closing_balance(value) or self._is_incomplete_outlier(value):
            return "a balance"
        if self._is_total_by_direction(value):
            return "the net sum, or the total of the debits or of the credits"
        if self._is_reversed:
            return None
        if self._is_row_count(value):
            return "a count or a page number"
        if not self._structure.is_dated and self._is_rounded_statistic(value):
            return "the rounded sum or the mean of the rows above"
        return None

    def _is_total_by_direction(self, value: Decimal) -> bool:
        """Return whether a text column divides the other rows in two groups, whose sum or difference is `value`."""
        if count_significant_digits(value) < CONCLUSIVE_DIGIT_COUNT or self._values.count(value) > 1:
            return False
        if not self._structure.is_dated or not self._is_at_month_boundary(self._last):
            return False
        for column in self._structure.text_columns:
            sums: dict[str, Decimal] = defaultdict(Decimal)
            for index, amount in zip(self._indexes[:-1], self._values, strict=False):
                sums[self._audit.rows[index][column]] += amount
                if len(sums) > 2:
                    break
            if len(sums) == 2 and self._last > 2:
                first, second = sums.values()
                if abs(value) in (first, second, abs(first - second)):
                    return True
        return False

    def _is_single_row_total(self, value: Decimal) -> bool:
        if value != self._values[0] or self._get_texts(0) == self._get_texts(1):
            return False
        is_at_month_end = is_month_end(self._get_date(1))
        label = parse_label(self._get_texts(1))
        if label and label.kind == "total" and (label.is_bare or not label.may_be_payee):
            return is_at_month_end or not self._is_reversed
        return is_at_month_end and count_significant_digits(value) >= CONCLUSIVE_DIGIT_COUNT

    def _is_closing_balance(self, value: Decimal) -> bool:
        """Return whether `value` is a balance stated outside the table, or an opening balance plus the other rows."""
        opening_balance = value - self._sum_above_last
        if not self._sum_above_last or not opening_balance:
            return False
        is_conclusive = count_significant_digits(value) >= CONCLUSIVE_DIGIT_COUNT
        if opening_balance in self._stated_amounts:
            return is_conclusive or self._stated_amounts[opening_balance]
        if not is_conclusive or self._values.count(value) > 1:
            return False
        if self._stated_amounts.get(value):
            return True
        # With a round opening balance, the last digits of the balance are those of the sum.
        modulus = 1000 if value == value.to_integral_value() else 100
        if not self._structure.is_dated or opening_balance % modulus or not self._is_outlier(self._last):
            return False
        return not any(other % modulus == value % modulus for other in self._values[:-1])

    def _may_be_opening_balance(self) -> bool:
        """A closing balance that equals the sum of all rows means that one is the opening balance, or that it is 0."""
        if not self._stated_amounts.get(self._sum_above_last + self._values[-1]):
            return False
        return is_month_start(self._get_date(self._last)) and self._may_be_summary(self._last)

    def _is_incomplete_outlier(self, value: Decimal) -> bool:
        """Return whether the last row differs in form from all others, and has the size of a balance."""
        if not self._has_cents(self._last) or self._values.count(value) > 1:
            return False
        rows = self._audit.rows
        index = self._indexes[-1]
        empty_columns = [
            column
            for column, cell in enumerate(rows[index])
            if not cell
            and (column == 0 or column in self._structure.text_columns)
            and all(rows[other][column] for other in self._indexes[:-1])
        ]
        if sum(bool(rows[index][column]) for column in self._structure.varying_text_columns) > 1:
            return False  # It has more than a label.
        if self._structure.is_dated:
            is_gap_unusual = self._last > 2 or not any(self._get_texts(self._last))
            is_irregular = (bool(empty_columns) and is_gap_unusual) or self._audit.is_set_apart(index)
            return is_irregular and self._is_at_month_boundary(self._last) and self._is_outlier(self._last)
        if 0 in empty_columns and not self._is_reversed:
            return True  # Every other row has an id, a name or a date in an unknown format there.
        return bool(empty_columns) and abs(value) > sum(map(abs, self._values[:-1]))

    def _is_row_count(self, value: Decimal) -> bool:
        """Return whether the last row has an integer where all others have cents, and is set apart or counts them."""
        is_suspect = value == self._last or self._audit.is_set_apart(self._indexes[-1])
        is_integer = self._audit.rows[self._indexes[-1]][self._column].isdigit()
        return is_suspect and is_integer and all(map(self._has_cents, range(self._last)))

    def _is_rounded_statistic(self, value: Decimal) -> bool:
        exponent = value.as_tuple().exponent
        if not isinstance(exponent, int) or exponent >= 0 or self._last < 3 or self._values.count(value) > 1:
            return False
        unit = Decimal(1).scaleb(exponent)
        total = self._sum_above_last
        if 0 < abs(value - total) <= unit * min(self._last // 2, _MAX_ROUNDING_UNITS):
            return abs(value) >= 5000 * unit
        spread = max(self._values) - min(self._values)
        is_mean = 2 * abs(value - total / self._last) <= unit
        return is_mean and spread >= 5000 * unit and count_significant_digits(value) >= CONCLUSIVE_DIGIT_COUNT

    def _check_balance_mentions(self) -> Iterator[Suspicion]:
        """Check the last row, and the closing rows of the same date, for text that may name a balance."""
        for position in range(self._last, max(self._last - _MAX_CLOSING_ROWS, 0), -1):
            if position < self._last and self._get_date(position) != (self._get_date(self._last) or None):
                return
            if not self._values[position] or not mentions_balance(self._get_texts(position)):
                continue
            if self._may_be_summary(position) and not self._is_transaction_like(position):
                action: Action = "reject" if self._has_size_of_balance(position) else "warn"
                yield self._build_suspicion([position], action, "a balance")

    def _check_inner_balances(self) -> Iterator[Suspicion]:
        """Check the inner rows at a month boundary for the text and the size of a balance."""
        positions = range(1, min(self._last, _MAX_SCANNED_ROWS))
        boundary_dates = {
            text for text in set(map(self._get_date, positions)) if is_month_end(text) or is_month_start(text)
        }
        suspects = {
            position
            for position in positions
            if self._get_date(position) in boundary_dates and mentions_balance(self._get_texts(position))
        }
        if not suspects:
            return
        largest_other = max(abs(value) for position, value in enumerate(self._values) if position not in suspects)
        balances = [position for position in suspects if self._values[position] > largest_other]
        if balances := list(filter(self._may_be_summary, balances)):
            yield self._build_suspicion(balances, "reject", "a balance")

    def _is_transaction_like(self, position: int) -> bool:
        """Return whether the row has a different running balance, or its text is also that of an inner row."""
        index = self._indexes[position]
        if self._audit.balance_column is not None:
            balance = self._audit.column_values.get_values(self._audit.balance_column)[index]
            if balance and abs(balance) != abs(self._values[position]):
                return True
        texts = self._get_texts(position)
        inner_positions = range(1, min(self._last - _MAX_CLOSING_ROWS, _MAX_SCANNED_ROWS))
        return any(self._get_texts(other) == texts for other in inner_positions)

    def _has_size_of_balance(self, position: int) -> bool:
        """Of a positive amount, an outlier and a date at a month boundary, two make a balance as likely as data."""
        if not self._structure.is_dated:
            return self._is_outlier(position)
        return sum([self._values[position] > 0, self._is_outlier(position), self._is_at_month_boundary(position)]) >= 2

    @cached_property
    def _sum_above_last(self) -> Decimal:
        return sum(self._values, ZERO) - self._values[-1]

    def _is_outlier(self, position: int) -> bool:
        """Return whether the amount is the largest, or at least as large as the net sum of the others."""
        value = self._values[position]
        net_sum = self._sum_above_last + self._values[-1] - value
        return abs(value) >= max(map(abs, self._values)) or abs(value) >= abs(net_sum) > 0

    def _may_be_summary(self, position: int) -> bool:
        index = self._indexes[position]
        if index < self._audit.last_total_index or self._audit.is_known_data(index):
            return False
        return not self._structure.has_id(self._audit.rows[index])

    def _is_dated_like_summary(self, position: int) -> bool:
        """A summary has no date, its neighbor's date or the first or last day of a month, or it is set apart."""
        if self._get_date(position) == self._get_date(position - 1) or self._is_at_month_boundary(position):
            return True
        return self._audit.is_set_apart(self._indexes[position])

    def _is_at_month_boundary(self, position: int) -> bool:
        text = self._get_date(position)
        return bool(text) and (is_month_end(text) or is_month_start(text))

    def _get_date(self, position: int) -> str:
        """Return the text of the row's date, or "" if the table has no dates."""
        row = self._audit.rows[self._indexes[position]]
        return row[self._structure.date_columns[0]] if self._structure.is_dated else ""

    def _get_texts(self, position: int) -> list[str]:
        return list(map(self._audit.rows[self._indexes[position]].__getitem__, self._structure.label_columns))

    def _has_total_label(self, position: int) -> bool:
        label = parse_label(self._get_texts(position))
        return label is not None and label.kind == "total"

    def _has_cents(self, position: int) -> bool:
        return _CENTS.search(self._audit.rows[self._indexes[position]][self._column]) is not None

    def _build_suspicion(self, positions: list[int], action: Action, description: str) -> Suspicion:
        return Suspicion(
            sorted(self._indexes[position] for position in positions), action, description, self._is_reversed
        )


def _count_true_sums(subtotals: list[_Subtotal]) -> int:
    return sum(subtotal.summand_count > 1 for subtotal in subtotals)
