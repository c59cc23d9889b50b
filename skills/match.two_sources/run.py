"""Pair the rows of two tables by their keys, and report the pairs that differ and the rows without a partner."""

import decimal
import re
from collections import defaultdict, deque
from decimal import Decimal
from typing import Any, NamedTuple

from comparison import Value, find_misread_separator, read_column_pair

from skillq import SkillError, tables

Row = dict[str, Any]

DECIMAL_PRECISION = 150
MAX_LISTED_COLUMNS = 30
KEY_COLUMN_NAME = re.compile(r"(?i)(^|[ _.-])(id|no\.?|nr\.?|number|ref|reference|invoice|bill|order|key)$")


class Finding(NamedTuple):
    description: str
    left_row: Row | None
    right_row: Row | None


class Side:
    """One of the two tables, and the progress of pairing its rows."""

    def __init__(self, table: tables.Records, keys: list[str], label: str) -> None:
        self.table = table
        self.label = label
        self.keys = [table.column(name) for name in keys]
        self.compared_columns: list[str] = []
        self.unpaired_rows = list(table.rows)
        self.values_by_column: dict[str, dict[str, Value]] = {}
        """For each key column and compared column, the value of every text in it."""

    def get_value(self, row: Row, column: str) -> Value:
        return self.values_by_column[column][tables.text_of(row[column]).strip()]

    def get_compared_values(self, row: Row) -> list[Value]:
        return [self.get_value(row, name) for name in self.compared_columns]

    def get_pairing_key(self, row: Row, include_values: bool) -> tuple[Value, ...] | None:
        """Return None if every key cell of `row` is empty, because such a row pairs with nothing."""
        key = [self.get_value(row, name) for name in self.keys]
        if all(part == "" for part in key):
            return None
        return (*key, *self.get_compared_values(row)) if include_values else tuple(key)

    def sort_unpaired_rows(self) -> None:
        """Sort by the compared values, numbers before text."""
        self.unpaired_rows.sort(
            key=lambda row: [(isinstance(value, str), value) for value in self.get_compared_values(row)]
        )

    def get_unpaired_records(self) -> tables.Records:
        """Return the unpaired rows in their original order."""
        unpaired_ids = set(map(id, self.unpaired_rows))
        return tables.Records(self.table.columns, [row for row in self.table.rows if id(row) in unpaired_ids])


def run(
    tolerance: str | float,
    keys: list[str] | None = None,
    sources: list[dict[str, Any]] | None = None,
    labels: list[str] | None = None,
    left: list[Row] | None = None,
    right: list[Row] | None = None,
    left_file: str | None = None,
    right_file: str | None = None,
    right_keys: list[str] | None = None,
    compare: list[str] | None = None,
    warnings: list[str] | None = None,
    left_currencies: dict[str, str] | None = None,
    right_currencies: dict[str, str] | None = None,
    **read_options: Any,
) -> dict[str, Any]:
    decimal.getcontext().prec = DECIMAL_PRECISION
    if (left is not None or left_file) and (right is not None or right_file):
        tables_by_name = {
            "left": tables.load(left, left_file, **read_options),
            "right": tables.load(right, right_file, **read_options),
        }
    elif len(sources or ()) == 2 and left is right is left_file is right_file is None:
        tables_by_name = tables.load_sources(sources or [])
    else:
        raise SkillError("INVALID_INPUT", "Give left or left_file, and right or right_file; or exactly two sources.")
    left_table, right_table = tables_by_name.values()
    left_table.currencies |= left_currencies or {}
    right_table.currencies |= right_currencies or {}
    warnings = [*(warnings or ()), *left_table.warnings, *right_table.warnings]

    keys = keys or [find_key_column(left_table, right_table)]
    if right_keys and len(right_keys) != len(keys):
        raise SkillError("INVALID_INPUT", "right_keys must have as many columns as keys.")
    left_label, right_label = labels or tables_by_name
    left_side = Side(left_table, keys, left_label)
    right_side = Side(right_table, right_keys or keys, right_label)
    if compare is None:
        shared_names = {name.lower() for name in right_table.columns if name not in right_side.keys}
        compare = [name for name in left_table.columns if name.lower() in shared_names and name not in left_side.keys]
        if not compare and len(left_table.columns) > len(keys) < len(right_table.columns):
            warnings.append("Only the keys were compared, because the tables share no other column name.")
    for side in (left_side, right_side):
        side.compared_columns = [side.table.column(name) for name in compare]
    warnings += read_values(left_side, right_side, read_options)

    result = compare_sides(left_side, right_side, Decimal(str(tolerance)))
    return result | tables.report_reading(left_table.excluded_rows + right_table.excluded_rows, warnings)


def find_key_column(left: tables.Records, right: tables.Records) -> str:
    """Return `id`, or of the shared columns that are named like a key, the one with the most distinct values."""
    shared_names = [name for name in left.columns if name.lower() in map(str.lower, right.columns)]
    if not left.columns or not right.columns:  # An empty list of rows has no columns.
        shared_names = left.columns or right.columns or ["id"]
    if "id" in map(str.lower, shared_names):
        return "id"
    distinct_counts = {
        name: len({tables.text_of(row.get(name)) for row in left.rows})
        for name in shared_names
        if KEY_COLUMN_NAME.search(name)
    }
    best_names = [name for name, count in distinct_counts.items() if count == max(distinct_counts.values())]
    if len(best_names) != 1:
        hint = "They share none, so set right_keys too."
        if shared_names:
            hint = f"Both have {', '.join(shared_names[:MAX_LISTED_COLUMNS])}."
        raise SkillError("AMBIGUOUS", f"Set keys to the columns that identify a row. {hint}")
    return best_names[0]


def read_values(left: Side, right: Side, read_options: dict[str, Any]) -> list[str]:
    """Fill `values_by_column` of both sides, and return warnings about how the columns were read."""
    options = {name: read_options.get(name) for name in ("decimal", "day_first", "negative_side")}
    warnings = []
    column_pairs = zip(left.keys + left.compared_columns, right.keys + right.compared_columns, strict=True)
    for left_name, right_name in column_pairs:
        values = read_column_pair(
            [(left.table, left_name, left.label), (right.table, right_name, right.label)],
            is_key=left_name in left.keys,
            **options,
        )
        left.values_by_column[left_name], right.values_by_column[right_name] = values
        if problem := find_misread_separator(left_name, *values):
            if options["decimal"] is None:
                raise SkillError("AMBIGUOUS", f"{problem} Set decimal.")
            warnings.append(problem)
    return warnings


def compare_sides(left: Side, right: Side, tolerance: Decimal) -> dict[str, Any]:
    """Pair the rows, write the result files, and return the result fields that describe them."""
    matched_count = len(pair_rows(left, right, include_values=True))
    # The remaining rows of each key pair up in order of their values, so that similar amounts meet.
    left.sort_unpaired_rows()
    right.sort_unpaired_rows()
    differences = []
    findings = []
    for left_row, right_row in pair_rows(left, right, include_values=False):
        row_differences = [
            {key: left_row[key] for key in left.keys}
            | {"(column)": left_name, "(left)": left_row[left_name], "(right)": right_row[right_name]}
            for left_name, right_name in zip(left.compared_columns, right.compared_columns, strict=True)
            if not is_within_tolerance(
                left.get_value(left_row, left_name), right.get_value(right_row, right_name), tolerance
            )
        ]
        if row_differences:
            differences += row_differences
            names = ", ".join(difference["(column)"] for difference in row_differences)
            findings.append(Finding(f"{names} differs", left_row, right_row))
        else:
            matched_count += 1

    only_left = left.get_unpaired_records()
    only_right = right.get_unpaired_records()
    summary = (
        f"By {' and '.join(left.keys)}: {matched_count:,} matched, {len(findings):,} different, "
        f"{len(only_left.rows):,} only in {left.label}, {len(only_right.rows):,} only in {right.label}."
    )
    findings += [Finding(f"only in {left.label}", row, None) for row in only_left.rows]
    findings += [Finding(f"only in {right.label}", None, row) for row in only_right.rows]
    difference_records = tables.Records([*left.keys, "(column)", "(left)", "(right)"], differences)
    return {
        "rate": matched_count / (matched_count + len(findings)) if findings else 1.0,
        "matched": matched_count,
        "summary": summary,
        **tables.deliver(tabulate_findings(findings, left, right), "findings.csv"),
        "different": tables.deliver(difference_records, "different.csv"),
        "only_left": tables.deliver(only_left, "only_left.csv"),
        "only_right": tables.deliver(only_right, "only_right.csv"),
    }


def pair_rows(left: Side, right: Side, include_values: bool) -> list[tuple[Row, Row]]:
    """Return the pairs of rows with equal pairing keys, and remove them from both sides' `unpaired_rows`."""
    right_rows_by_key: dict[Any, deque[Row]] = defaultdict(deque)
    for row in right.unpaired_rows:
        right_rows_by_key[right.get_pairing_key(row, include_values)].append(row)
    pairs = []
    unpaired_rows = []
    for row in left.unpaired_rows:
        key = left.get_pairing_key(row, include_values)
        if key and right_rows_by_key.get(key):
            pairs.append((row, right_rows_by_key[key].popleft()))
        else:
            unpaired_rows.append(row)
    left.unpaired_rows = unpaired_rows
    right.unpaired_rows = [row for rows in right_rows_by_key.values() for row in rows]
    return pairs


def is_within_tolerance(left: Value, right: Value, tolerance: Decimal) -> bool:
    if isinstance(left, Decimal) and isinstance(right, Decimal):
        return abs(left - right) <= tolerance
    return left == right


def tabulate_findings(findings: list[Finding], left: Side, right: Side) -> tables.Records:
    """Return one row for each finding, with its key and each compared column of both sides."""
    value_columns = [f"{name} ({side.label})" for name in left.compared_columns for side in (left, right)]
    columns = ["(finding)", *left.keys, *value_columns]
    rows = []
    for description, left_row, right_row in findings:
        key = [left_row[name] for name in left.keys] if left_row else [(right_row or {})[name] for name in right.keys]
        cells = [description, *key]
        for left_name, right_name in zip(left.compared_columns, right.compared_columns, strict=True):
            cells += [left_row[left_name] if left_row else None, right_row[right_name] if right_row else None]
        rows.append(dict(zip(columns, cells, strict=True)))
    return tables.Records(columns, rows)
