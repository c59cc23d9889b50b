"""Summarize a table: its row count, and the type and statistics of each column."""

from collections import Counter
from decimal import getcontext
from pathlib import Path
from typing import Any

from skillq import tables

DECIMAL_PRECISION = 150
MAX_VALUE_LENGTH = 200


def run(
    top: int,
    file: str | None = None,
    decimal: str | None = None,
    day_first: bool | None = None,
    negative_side: Any = None,
    **read_options: Any,
) -> dict[str, Any]:
    getcontext().prec = DECIMAL_PRECISION
    name = tables.find_file(file)
    table = tables.read_file(Path(name).read_bytes(), name, **read_options)
    columns = tables.read_columns(table, decimal, day_first, negative_side)
    return {
        "rows": len(table.rows),
        "duplicate_rows": len(table.rows) - len(set(map(tuple, table.rows))),
        "columns": [describe_column(column, top) for column in columns],
        **tables.report_reading(table.excluded_rows, tables.collect_warnings(table, columns)),
    }


def describe_column(column: tables.Column, top_count: int) -> dict[str, Any]:
    """Return the statistics of `column`. Those of text and booleans include the `top_count` most frequent values."""
    value_counts: Counter[Any] = Counter()
    for text, count in column.counts.items():
        value_counts[column.meanings[text]] += count
    missing_count = value_counts.pop(None, 0)
    profile = {"name": column.name, "type": column.kind, "missing": missing_count, "distinct": len(value_counts)}
    if column.kind in ("integer", "number", "date", "datetime"):
        profile |= {"min": min(value_counts), "max": max(value_counts)}
    elif value_counts:
        top_values = value_counts.most_common(top_count)
        profile["top"] = [{"value": truncate_value(value), "count": count} for value, count in top_values]
    if column.kind in ("integer", "number"):
        total = sum(value * count for value, count in value_counts.items())
        profile |= {"sum": total, "mean": round(total / value_counts.total(), 2 - total.as_tuple().exponent)}
    if column.sums_by_direction:
        profile["sums_by_direction"] = column.sums_by_direction
    if note := column.doubt or column.note:
        profile["note"] = note
    return profile


def truncate_value(value: Any) -> Any:
    return value[:MAX_VALUE_LENGTH] + "…" if isinstance(value, str) and len(value) > MAX_VALUE_LENGTH else value
