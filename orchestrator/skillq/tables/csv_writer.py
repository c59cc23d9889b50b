"""Turn records into a skill's result: always a CSV file, and also inline rows if the table is small."""

import csv
import json
import re
from collections.abc import Sequence
from typing import Any

from skillq.tables.amounts import PLAIN_NUMBER
from skillq.tables.records import Records, text_of
from skillq.tables.table import ABOVE_HEADER, ExcludedRow

INLINE_ROWS = 200
_INLINE_BYTES = 100_000
_PREVIEW_ROWS = 5
_PREVIEW_CHARACTERS = 200
_FORMULA = re.compile(r"'*\s*[=+@-]")
_INLINE_EXCLUDED_ROWS = 100


def write_csv(name: str, records: Records) -> None:
    """Write `records` to the file `name`, as UTF-8 with a byte order mark for spreadsheet programs."""
    with open(name, "w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_format_cell, records.columns))
        writer.writerows([_format_cell(row[column]) for column in records.columns] for row in records.rows)


def _format_cell(value: Any) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_file` removes."""
    text = text_of(value)
    return f"'{text}" if _FORMULA.match(text) and not PLAIN_NUMBER.fullmatch(text) else text


def deliver(records: Records, name: str) -> dict[str, Any]:
    """Write `records` to the CSV file `name`, and return the result fields that describe it.

    The result has `rows` only if all of them fit, so that a part is never mistaken for the whole table.
    """
    write_csv(name, records)
    result: dict[str, Any] = {"count": len(records.rows), "columns": records.columns, "file": name}
    if records.currencies:
        result["currencies"] = records.currencies
    result |= report_reading(records.excluded_rows, records.warnings, f"{name.removesuffix('.csv')}-excluded.csv")
    if len(records.rows) <= INLINE_ROWS and len(json.dumps(records.rows)) <= _INLINE_BYTES:
        return result | {"rows": records.rows}
    preview = [
        {column: text_of(value)[:_PREVIEW_CHARACTERS] for column, value in row.items()}
        for row in records.rows[:_PREVIEW_ROWS]
    ]
    # `decimal` and `keep_lines` are options for the skill that reads the file next.
    return result | {"decimal": ".", "keep_lines": "all", "preview": preview}


def deliver_sources(parts: dict[str, Records], stem: str) -> list[dict[str, Any]]:
    """Write each of the named tables in `parts` to a file `stem`-N.csv. `load_sources` reads the result back."""
    sources = []
    for number, (name, records) in enumerate(parts.items(), 1):
        result = deliver(records, f"{stem}-{number}.csv")
        fields = {key: result[key] for key in ("count", "file", "currencies", "warnings") if key in result}
        sources.append({"name": name} | fields)
    return sources


def report_reading(
    excluded_rows: Sequence[ExcludedRow], warnings: Sequence[str], overflow_file: str = "excluded.csv"
) -> dict[str, Any]:
    """Return the result fields that say what was left out or not read. A field that would be empty is absent.

    If there are too many excluded rows for a result, all of them are also written to `overflow_file`.
    """
    report: dict[str, Any] = {"warnings": list(dict.fromkeys(warnings))} if warnings else {}
    if not excluded_rows:
        return report
    if len(excluded_rows) > _INLINE_EXCLUDED_ROWS:
        write_csv(overflow_file, Records.of_rows(list(map(vars, excluded_rows))))
        report["excluded_file"] = overflow_file
        listed_rows = sorted(excluded_rows, key=lambda row: row.reason == ABOVE_HEADER)[:_INLINE_EXCLUDED_ROWS]
    else:
        listed_rows = list(excluded_rows)
    return report | {"excluded_count": len(excluded_rows), "excluded_rows": [dict(vars(row)) for row in listed_rows]}
