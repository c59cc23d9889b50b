"""Exclude the rows below the header that are not data: totals, balances, notes and page headers.

Only rows that deviate from the table's structure are examined one by one. Each is kept, kept with a warning, excluded
with a reason, or makes the table AMBIGUOUS. summary_audit.py then checks the arithmetic of the rows that remain. No row
is removed without an entry in `Table.excluded_rows`.
"""

import decimal
from collections.abc import Collection, Sequence
from itertools import compress, filterfalse
from typing import Literal, NoReturn

from skillq.errors import SkillError
from skillq.tables.cells import DATE, EMPTY, NUMBER, classify_cell, classify_row, count_filled, get_typed_indexes
from skillq.tables.dates import is_month_end
from skillq.tables.headers import SET_HEADER_ROW, get_width
from skillq.tables.labels import Label, find_labeled_rows, mentions_balance, parse_label
from skillq.tables.misalignment import find_misaligned_rows, has_shifted_amount
from skillq.tables.row_layout import MAX_SUMMARY_ROWS, RowLayout
from skillq.tables.running_balance import find_running_balance
from skillq.tables.structure import infer_structure
from skillq.tables.summary_audit import AuditInput, audit_rows
from skillq.tables.sums import EXACT_CONTEXT, ColumnValues, RunningSums, SumMatch
from skillq.tables.table import ExcludedRow, Table, format_excerpt, format_lines

_TOTAL = "a total of the rows above"
_LEADING_TOTAL = "a total of the rows below"
_BALANCE = "a balance"
_SUMMARIES = (_TOTAL, _BALANCE)
_REPEATED_HEADER = "a repeated header"
_NOTE = "text that does not fit the columns"
_NO_DATE = "no date, unlike the other rows"
_FOOTER = "below the end of the table"

_MAX_WARNINGS = 10
_MAX_CLOSING_ROWS = 10
_MAX_LISTED_LINES = 20


def exclude_rows(
    table: Table,
    *,
    keep_lines: Collection[int] | Literal["all"] = (),
    skip_lines: Collection[int] = (),
    short_lines: Collection[int] = (),
    is_header_explicit: bool = False,
) -> None:
    """Move the rows that are not data from `table.rows` to `table.excluded_rows`.

    `short_lines` had fewer separators than the header. If `is_header_explicit`, the header of a second table ends this
    table; otherwise it is AMBIGUOUS.
    """
    if len(table.line_numbers) != len(table.rows):
        table.line_numbers = range(2, len(table.rows) + 2)
    if skip_lines:
        skipped_lines = set(skip_lines)
        skipped_indexes = [index for index, line in enumerate(table.line_numbers) if line in skipped_lines]
        _remove_rows(table, dict.fromkeys(skipped_indexes, "listed in skip_lines"))
    if table.rows and not isinstance(keep_lines, str):
        with decimal.localcontext(EXACT_CONTEXT):
            reasons = _RowFilter(table, set(keep_lines), short_lines, is_header_explicit).find_exclusions()
        _remove_rows(table, reasons)


def _remove_rows(table: Table, reasons: dict[int, str]) -> None:
    if not reasons:
        return
    is_kept = [True] * len(table.rows)
    for index, reason in reasons.items():
        is_kept[index] = False
        excerpt = format_excerpt(table.rows[index])
        table.excluded_rows.append(ExcludedRow(table.line_numbers[index], reason, excerpt, table.name))
    table.excluded_rows.sort(key=lambda row: row.line)
    table.rows = list(compress(table.rows, is_kept))
    table.line_numbers = list(compress(table.line_numbers, is_kept))


class _RowFilter:
    """Decides on the rows of one table. `_reasons` and `_warnings` hold the decisions so far, by row index."""

    def __init__(self, table: Table, keep_lines: set[int], short_lines: Collection[int], is_header_explicit: bool):
        self._table = table
        self._rows = table.rows
        self._lines = table.line_numbers
        self._keep_lines = keep_lines
        self._short_lines = short_lines
        self._is_header_explicit = is_header_explicit
        self._header_width = get_width(table.columns) or len(table.columns)
        self._structure = infer_structure(table.rows, table.columns)
        self._column_values = ColumnValues(table.rows)
        self._sums = RunningSums(self._column_values)
        self._running_balance = None
        if self._structure.is_dated:
            self._running_balance = find_running_balance(
                table.rows, self._column_values, self._structure.number_columns
            )
        self._reasons: dict[int, str] = {}
        self._warnings: dict[int, str] = {}
        self._undated_indexes: list[int] = []
        self._undated_sum_indexes: set[int] = set()
        self._has_undated_data = False
        self._layout = RowLayout(table, self._structure)
        self._labeled_indexes = set[int]()
        if self._structure.number_columns:
            self._labeled_indexes = find_labeled_rows(table.rows, self._structure.label_columns)

    def find_exclusions(self) -> dict[int, str]:
        """Return the reason for each row index to exclude, and add the warnings to the table. Raises AMBIGUOUS."""
        if self._table.separator:
            for index, problem in find_misaligned_rows(self._rows, self._structure, self._table.separator):
                if self._lines[index] not in self._keep_lines:
                    self._raise_ambiguous([index], problem)
        for index in sorted(self._find_candidates()):
            if index in self._reasons or self._lines[index] in self._keep_lines:
                continue
            if reason := self._examine_row(index):
                self._exclude_row(index, reason)
        self._resolve_undated_rows()
        self._resolve_balance_labels()
        self._exclude_incomplete_closing_rows()
        self._audit_kept_rows()
        self._check_rows_below_last_total()
        self._report_warnings()
        return self._reasons

    def _find_candidates(self) -> set[int]:
        """Return the indexes of the rows to examine one by one."""
        indexes = range(len(self._rows))
        candidates = {0} | self._layout.deviating_indexes | self._labeled_indexes
        candidates.update(indexes[: self._layout.last_regular + 1][-MAX_SUMMARY_ROWS:])
        candidates.update(indexes[self._layout.unlabeled_start :][:_MAX_CLOSING_ROWS])
        if self._running_balance:
            candidates |= self._running_balance.find_repeating_rows()
        if len(self._table.columns) > 1:
            candidates.update(compress(indexes, map(self._table.columns.__eq__, self._rows)))
        return candidates

    def _report_warnings(self) -> None:
        indexes = sorted(self._warnings.keys() - self._reasons.keys())
        for index in indexes[:_MAX_WARNINGS]:
            self._table.warnings.append(f"{self._describe_row(index)} was kept, but {self._warnings[index]}.")
        if len(indexes) > _MAX_WARNINGS:
            remaining_count = len(indexes) - _MAX_WARNINGS
            self._table.warnings.append(
                f"{remaining_count:,} more rows of {self._table.name} were kept despite doubts."
            )

    def _exclude_row(self, index: int, reason: str) -> None:
        self._reasons[index] = reason
        self._sums.exclude_row(index)

    def _examine_row(self, index: int) -> str | None:
        """Return the reason to exclude the row, or None to keep it."""
        row = self._rows[index]
        structure = self._structure
        if row == self._table.columns and len(row) > 1:
            return _REPEATED_HEADER
        amount_columns = structure.find_amount_columns(row)
        has_date = structure.has_date(row)
        if not amount_columns and not has_date:
            return self._examine_text_row(index)
        if not amount_columns:
            has_lone_date = (
                structure.number_columns and not structure.has_id(row) and index in self._layout.deviating_indexes
            )
            if has_lone_date and self._is_in_footer(index):
                return _FOOTER
            if (
                index in self._layout.deviating_indexes
                and structure.number_columns
                and has_shifted_amount(row, structure)
            ):
                self._raise_ambiguous([index], "has its amount in a text column, so a cell may be missing")
            if has_lone_date and self._is_page_footer(index):
                return _NOTE
            if has_lone_date and index > self._layout.last_regular and structure.find_gaps(row):
                self._warnings[index] = "it may be a note, because it has no amount"
            return None
        if structure.is_dated and not has_date:
            return self._examine_undated_row(index, amount_columns)
        if get_width(row) > self._header_width and self._table.separator:
            return None  # The width check reports it, unless the header merely lacks a title.
        return self._examine_amount_row(index, amount_columns)

    def _examine_text_row(self, index: int) -> str | None:
        """Examine a row that has no date and no amount in the columns for them."""
        row = self._rows[index]
        structure = self._structure
        signature = classify_row(row)
        if self._is_second_header(index, signature):
            self._exclude_second_table(index)
            return None
        if len(signature) > self._header_width and self._table.separator:
            # An unquoted separator may have shifted the cells of a data row. The width check then reports it.
            is_shifted = NUMBER in signature and (DATE in signature or not structure.is_dated)
            if is_shifted or not (structure.number_columns or structure.is_dated or self._is_in_footer(index)):
                return None
            return _NOTE
        if index not in self._layout.deviating_indexes or structure.has_id(row) or self._header_width == 1:
            return None
        typed_columns = structure.number_columns + structure.date_columns
        has_misplaced_text = any(classify_cell(row[column]) != EMPTY for column in typed_columns)
        has_labels = all(row[column] for column in structure.required_columns if column not in typed_columns)
        is_statement = structure.is_dated and bool(structure.number_columns)
        if is_statement and (structure.date_columns[0] == 0 or count_filled(signature) == 1 or not has_labels):
            if not self._may_be_sparse_record(index):
                return _NOTE
            self._warnings[index] = "it may be a note, because it has a single cell"
            return None
        if has_misplaced_text and structure.find_gaps(row):
            is_below_statement = is_statement and index > self._layout.last_regular
            return _NOTE if count_filled(signature) == 1 or is_below_statement or self._is_in_footer(index) else None
        is_lone_cell = count_filled(signature) == 1
        if (
            is_lone_cell
            and self._lines[index] in self._short_lines
            and (typed_columns or index > self._layout.last_regular)
        ):
            return _NOTE
        if self._is_in_footer(index) and (is_lone_cell or typed_columns):
            return _FOOTER
        if is_lone_cell and index > self._layout.last_regular and len(structure.required_columns) > 2:
            self._warnings[index] = "it may be a note, because it has a single cell"
        return None

    def _examine_undated_row(self, index: int, amount_columns: list[int]) -> str | None:
        """Examine a row that has an amount but no date, in a table whose rows have dates."""
        row = self._rows[index]
        structure = self._structure
        label_cells = structure.get_label_cells(row)
        label = parse_label(label_cells)
        gaps = structure.find_gaps(row)
        if (structure.has_id(row) and not gaps) or self._is_posted(index):
            self._warnings[index] = "it has no date"
            return None
        match = self._sums.match_row(index, amount_columns)
        if match and (label or gaps or match.row_count > 1):
            return _BALANCE if label and label.kind == "balance" else _TOTAL
        if (label and label.kind == "balance") or mentions_balance(label_cells):
            return _BALANCE
        is_inside = self._layout.first_dated < index < self._layout.last_dated
        if is_inside:  # A balance is often printed only once a day, like the date.
            gaps = [column for column in gaps if column in structure.text_columns]
        if (
            label
            or gaps
            or self._is_in_footer(index)
            or (self._layout.follows_gap(index) and index < self._layout.first_regular)
        ):
            return _NO_DATE
        if len(structure.varying_text_columns) > 1 and (is_inside or structure.date_columns[0] > 0):
            self._has_undated_data |= is_inside
            self._warnings[index] = "it has no date"
            return None
        self._undated_indexes.append(index)
        if match:
            self._undated_sum_indexes.add(index)
        return _NO_DATE

    def _examine_amount_row(self, index: int, amount_columns: list[int]) -> str | None:
        """Examine a row that has an amount, and a date if the table has dates."""
        row = self._rows[index]
        structure = self._structure
        label = None
        if index in self._labeled_indexes or index in self._layout.deviating_indexes:
            label = parse_label(structure.get_label_cells(row))
        gaps = structure.find_gaps(row)
        lacks_id = bool(structure.id_shapes) and not structure.has_id(row)
        is_incomplete = bool(gaps) or lacks_id
        if self._is_posted(index):
            return None
        if self._running_balance and self._running_balance.repeats_balance(index):
            return _BALANCE
        if (
            label
            and label.kind == "balance"
            and (is_incomplete or (label.is_bare and self._layout.is_set_apart(index)))
        ):
            return _BALANCE
        is_last = index >= self._layout.last_regular
        if not label and is_incomplete and not is_last and structure.has_id(row):
            return None
        match = self._sums.match_row(index, amount_columns)
        if match and self._is_total(index, match, label, is_incomplete):
            return _BALANCE if label and label.kind == "balance" else _TOTAL
        if is_incomplete and self._is_in_footer(index) and (index - 1 in self._reasons or not structure.is_dated):
            return _FOOTER
        if not structure.is_dated and index > self._layout.unlabeled_start and index - 1 in self._reasons:
            return _FOOTER  # Such as the tax between an invoice's subtotal and its total.
        if label and label.is_bare and not label.may_be_payee and self._reasons.get(index - 1) in (_TOTAL, _BALANCE):
            return _BALANCE if label.kind == "balance" else _TOTAL  # Such as the year's total below the month's.
        self._check_kept_row(index, match, label, is_incomplete)
        return None

    def _check_kept_row(self, index: int, match: SumMatch | None, label: Label | None, is_incomplete: bool) -> None:
        """Raise AMBIGUOUS if the row is as likely a summary as data. Record a warning if the evidence is weaker."""
        row = self._rows[index]
        structure = self._structure
        is_last = index >= self._layout.last_regular
        has_only_label = sum(bool(row[column]) for column in structure.text_columns) <= 1
        if label and label.kind == "total" and not structure.is_dated and has_only_label and not structure.has_id(row):
            if index > 0 and is_last and (label.is_bare or match):
                self._raise_ambiguous([index], "may be data or the sum of the rows above")
            if is_incomplete or not label.may_be_payee:
                self._warnings[index] = "it may be a total, although it is not the sum of the rows above"
        is_unlikely_chance = match and (match.is_conclusive or (match.row_count > 2 and not structure.has_id(row)))
        if match and match.row_count > 1 and (label or is_incomplete or is_unlikely_chance):
            if structure.is_dated:
                is_suspect = self._is_dated_like_summary(index)
            else:  # The rows below a total are decided together, after this pass.
                is_suspect = match.is_conclusive and _TOTAL not in self._reasons.values()
            if is_suspect and is_last and not structure.has_id(row):
                self._raise_ambiguous([index], "may be data or the sum of the rows above")
            self._warnings[index] = "its amount equals the sum of the rows above"
        elif label and label.kind == "total" and not label.may_be_payee and (is_last or is_incomplete):
            self._warnings[index] = "it may be a total, although it is not the sum of the rows above"
        elif self._layout.is_set_apart(index) and not structure.has_id(row):
            self._warnings[index] = "it may be a summary, because it is set apart from the table"
        elif index > self._layout.last_regular and any(
            column in structure.text_columns for column in structure.find_gaps(row)
        ):
            self._warnings[index] = "it may be a summary, because it lacks cells that the other rows have"

    def _is_dated_like_summary(self, index: int) -> bool:
        """A summary has the date of the row above it or of a month's last day, or is set apart."""
        column = self._structure.date_columns[0]
        text = self._rows[index][column]
        return text == self._rows[index - 1][column] or is_month_end(text) or self._layout.is_set_apart(index)

    def _is_total(self, index: int, match: SumMatch, label: Label | None, is_incomplete: bool) -> bool:
        """Decide whether a row whose amount equals a sum of the rows above is a total, and no coincidence."""
        row = self._rows[index]
        structure = self._structure
        has_other_text = sum(bool(row[column]) for column in structure.varying_text_columns) > 1
        if label is None:
            has_text = any(row[column] for column in structure.text_columns) or structure.has_id(row)
            return is_incomplete and match.row_count > 1 and (match.is_conclusive or not has_text)
        if label.may_be_payee and structure.is_dated and match.row_count == 1 and index < self._layout.last_regular:
            return False  # A payment to Total that equals the one before it.
        if label.may_be_payee and not is_incomplete:
            return not structure.is_dated and not has_other_text and not structure.has_id(row) and match.row_count > 1
        return match.row_count > 1 or is_incomplete or not has_other_text

    def _is_posted(self, index: int) -> bool:
        return self._running_balance is not None and self._running_balance.is_posted(index)

    def _is_page_footer(self, index: int) -> bool:
        """Return whether a row with a date and no amount precedes a repeated header, or is a short closing line."""
        if index + 1 < len(self._rows) and self._rows[index + 1] == self._table.columns:
            return True
        is_dated_statement = self._structure.date_columns[:1] == [0] and self._structure.find_gaps(self._rows[index])
        return (
            bool(is_dated_statement) and index > self._layout.last_regular and self._lines[index] in self._short_lines
        )

    def _may_be_sparse_record(self, index: int) -> bool:
        """Return whether a row has only a name, like the record of a list whose other rows also lack cells."""
        row = self._rows[index]
        if not row[0] or 0 not in self._structure.text_columns or self._structure.has_cents or parse_label(row):
            return False
        return self._lines[index] not in self._short_lines and not self._is_in_footer(index) and not any(row[1:])

    def _is_second_header(self, index: int, signature: str) -> bool:
        if (
            NUMBER in signature
            or DATE in signature
            or index + 1 == len(self._rows)
            or index <= self._layout.first_regular
        ):
            return False
        row = self._rows[index]
        typed_indexes = get_typed_indexes(classify_row(self._rows[index + 1]))
        if not typed_indexes or count_filled(signature) < 2 or not all(row[column] for column in typed_indexes):
            return False
        shares_title = not set(filter(None, row)).isdisjoint(self._table.columns)
        is_set_apart = self._layout.follows_gap(index) or index - 1 in self._reasons
        return shares_title or (
            is_set_apart and not self._layout.follows_gap(index + 1) and index + 1 > self._layout.last_regular
        )

    def _exclude_second_table(self, start: int) -> None:
        """Exclude the header at `start` and the rows below it, up to a repetition of this table's header."""
        header_indexes = (index for index in range(start, len(self._rows)) if self._rows[index] == self._table.columns)
        end = next(header_indexes, len(self._rows))
        has_similar_rows = any(self._structure.has_date(row) for row in self._rows[start + 1 : end]) or any(
            index not in self._layout.deviating_indexes for index in range(start + 1, end)
        )
        if has_similar_rows and not self._is_header_explicit:
            message = f"{self._describe_row(start)} starts a second table. {SET_HEADER_ROW}"
            titles = self._rows[start]
            if all(titles[column] == self._table.columns[column] for column in self._structure.number_columns):
                message += " To read both as one, add the line to skip_lines."
            raise SkillError("AMBIGUOUS", message)
        self._exclude_row(start, "the header of another table")
        for index in range(start + 1, end):
            if self._lines[index] not in self._keep_lines:
                self._exclude_row(index, "in another table")

    def _resolve_undated_rows(self) -> None:
        """Reconsider the excluded rows whose only fault is a missing date. They may be transactions."""
        undated_indexes = self._undated_indexes
        has_summaries = bool(self._undated_sum_indexes or {_TOTAL, _BALANCE} & {*self._reasons.values()})
        if self._structure.date_columns[:1] != [0] and len(undated_indexes) > 1:
            if has_summaries:
                self._raise_ambiguous(undated_indexes, "has no date, and may be data or a summary")
            for index in undated_indexes:
                del self._reasons[index]
                self._warnings[index] = "it has no date"
            return
        summary_texts = {self._get_texts(index) for index, reason in self._reasons.items() if reason in _SUMMARIES}
        doubtful_indexes = [
            index
            for index in undated_indexes
            if self._get_texts(index) not in summary_texts and self._may_be_undated_transaction(index)
        ]
        if doubtful_indexes or len(undated_indexes) > max(len(self._rows) - len(self._reasons), 4):
            self._raise_ambiguous(undated_indexes, "has no date, and may be data or a summary")

    def _may_be_undated_transaction(self, index: int) -> bool:
        """Some banks print a date once a day, or a word such as "Pending" in its place."""
        row = self._rows[index]
        if index in self._undated_sum_indexes:
            return False
        if index > min(self._layout.last_dated, self._layout.last_regular):
            return self._has_undated_data
        if index < self._layout.first_dated:
            return bool(row[self._structure.date_columns[0]])
        is_beside_page_break = any(self._reasons.get(index + step) in (_NOTE, _REPEATED_HEADER) for step in (-1, 1))
        amounts = [row[column] for column in self._structure.find_amount_columns(row)]
        is_page_number = self._structure.has_cents and all(map(str.isdigit, amounts))
        return not is_page_number and not (is_beside_page_break and self._is_carried_over(index))

    def _is_carried_over(self, index: int) -> bool:
        """Return whether a nearby excluded row has the same amounts, as on both sides of a page break."""
        columns = self._structure.number_columns
        nearby_indexes = set(range(index - _MAX_CLOSING_ROWS, index + _MAX_CLOSING_ROWS)) - {index}
        return any(
            all(self._rows[other][column] == self._rows[index][column] for column in columns)
            for other in nearby_indexes
            if other in self._reasons
        )

    def _resolve_balance_labels(self) -> None:
        """A complete row that is labeled as a balance is excluded only if the sums prove that it is one."""
        for index in sorted(self._labeled_indexes - self._reasons.keys()):
            row = self._rows[index]
            label = parse_label(list(self._get_texts(index)))
            if not label or label.kind != "balance" or self._is_known_data(index):
                continue
            if not self._structure.find_amount_columns(row) or self._structure.has_id(row):
                continue
            is_financial = (
                self._structure.is_dated or self._structure.has_cents or " " in "".join(self._get_texts(index))
            )
            if index == self._layout.first_regular and self._reasons.get(self._layout.last_regular) == _BALANCE:
                self._reasons[index] = _BALANCE  # The closing balance equals this row plus the rows between them.
            elif is_financial and (label.is_bare or index in (self._layout.first_regular, self._layout.last_regular)):
                self._raise_ambiguous([index], "may be data or a balance")
            else:
                self._warnings[index] = "it may be a balance"

    def _exclude_incomplete_closing_rows(self) -> None:
        """Exclude the rows below a total, such as its tax, if each lacks a cell that all rows above the total have."""
        first_total = min((index for index, reason in self._reasons.items() if reason == _TOTAL), default=0)
        if self._structure.is_dated or first_total < 2 or len(self._rows) - first_total > _MAX_CLOSING_ROWS:
            return
        data_rows = [self._rows[index] for index in range(first_total) if index not in self._reasons]
        filled_columns = [column for column in self._structure.text_columns if all(row[column] for row in data_rows)]
        closing_indexes = self._list_undecided_rows(first_total)
        if not any(all(self._rows[index][column] for column in filled_columns) for index in closing_indexes):
            self._reasons |= dict.fromkeys(closing_indexes, _FOOTER)

    def _audit_kept_rows(self) -> None:
        excluded_indexes = sorted(self._reasons)
        excluded_texts = [row.text for row in self._table.excluded_rows]
        excluded_texts += [format_excerpt(self._rows[index]) for index in excluded_indexes]
        audit = AuditInput(
            rows=self._rows,
            structure=self._structure,
            column_values=self._column_values,
            balance_column=self._running_balance.column if self._running_balance else None,
            kept_indexes=list(filterfalse(self._reasons.__contains__, range(len(self._rows)))),
            excluded_indexes=excluded_indexes,
            last_total_index=self._find_last_total(),
            excluded_texts=excluded_texts,
            is_known_data=self._is_known_data,
            is_set_apart=self._layout.is_set_apart,
        )
        suspicions = list(audit_rows(audit))
        for suspicion in suspicions:
            if suspicion.action == "exclude":
                reason = _LEADING_TOTAL if suspicion.is_reversed else _TOTAL
                self._reasons |= dict.fromkeys(suspicion.row_indexes, reason)
        for suspicion in suspicions:
            indexes = [index for index in suspicion.row_indexes if index not in self._reasons]
            if indexes and suspicion.action == "reject":
                self._raise_ambiguous(indexes, f"may be data or {suspicion.description}")
            for index in indexes:
                self._warnings.setdefault(index, f"it may be {suspicion.description}")

    def _check_rows_below_last_total(self) -> None:
        """Without dates or ids, a few rows that no total includes may as well be derived from it, like an average."""
        last_total = self._find_last_total()
        if self._structure.is_dated or last_total < 0:
            return
        indexes = [
            index
            for index in self._list_undecided_rows(last_total)
            if self._structure.find_amount_columns(self._rows[index]) and not self._structure.has_id(self._rows[index])
        ]
        if 0 < len(indexes) <= _MAX_CLOSING_ROWS:
            self._raise_ambiguous(indexes, "follows the last total, and may be data or a summary")

    def _find_last_total(self) -> int:
        """Return the index of the last row that is excluded as a total of the rows above it, or -1."""
        return max((index for index, reason in self._reasons.items() if reason == _TOTAL), default=-1)

    def _list_undecided_rows(self, start: int) -> list[int]:
        """Return the indexes from `start` on of the rows that are neither excluded nor known to be data."""
        indexes = range(start, len(self._rows))
        return [index for index in indexes if index not in self._reasons and not self._is_known_data(index)]

    def _is_known_data(self, index: int) -> bool:
        return self._lines[index] in self._keep_lines or self._is_posted(index)

    def _get_texts(self, index: int) -> tuple[str, ...]:
        return tuple(self._rows[index][column] for column in self._structure.label_columns)

    def _is_in_footer(self, index: int) -> bool:
        """Return whether the row is below the last regular row, and after an empty line or an excluded row."""
        return index > self._layout.last_regular and (self._layout.follows_gap(index) or index - 1 in self._reasons)

    def _describe_row(self, index: int) -> str:
        location = self._table.describe_location(index)
        return f'{location[0].upper()}{location[1:]} ("{format_excerpt(self._rows[index])}")'

    def _raise_ambiguous(self, indexes: Sequence[int], problem: str) -> NoReturn:
        """Raise an error that quotes the first of the rows at `indexes`, and lists the lines of the others."""
        message = f"{self._describe_row(indexes[0])} {problem}."
        if len(indexes) == 1:
            advice = "Add the line to keep_lines if it is data, or to skip_lines if it is not."
        else:
            message += f" So may {format_lines([self._lines[index] for index in indexes[1:]], _MAX_LISTED_LINES)}."
            advice = (
                'Add the lines that are data to keep_lines, and the others to skip_lines. keep_lines also takes "all".'
            )
        raise SkillError("AMBIGUOUS", f"{message} {advice}")
