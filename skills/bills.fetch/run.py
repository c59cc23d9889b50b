"""Load the tables of the job's files or of a URL into one table, optionally for one period."""

import re
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from skillq import SkillError, tables, web

ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d\b|-\d\dT|$)")
TYPE_OPTIONS = ("decimal", "day_first", "negative_side")


class Source(NamedTuple):
    name: str
    content: bytes
    encoding: str | None = None
    """The charset that an HTTP server declared."""


def run(file: str | None = None, url: str | None = None, period: str | None = None, **options: Any) -> dict[str, Any]:
    records_by_name = {
        source.name: load_records(source, period, select_options(options, source.name))
        for source in read_sources(file, url)
    }
    result = {"sources": tables.deliver_sources(records_by_name, "fetched")} if len(records_by_name) > 1 else {}
    return tables.deliver(concatenate_tables(records_by_name), "fetched.csv") | result


def read_sources(file: str | None, url: str | None) -> list[Source]:
    """Download `url` or read `file`. With neither, read every file of the job."""
    if url and file:
        raise SkillError("INVALID_INPUT", "Give file or url, not both.")
    if url:
        response = web.request(url)
        name = Path(urlsplit(url).path).name or "the download"
        return [Source(name, response.content, response.headers.get_content_charset())]
    names = [] if file else sorted(str(path) for path in Path().rglob("*") if path.is_file())
    return [Source(name, Path(name).read_bytes()) for name in names or [tables.find_file(file)]]


def select_options(options: dict[str, Any], file_name: str) -> dict[str, Any]:
    """Return the `options` for one file. An option that is an object has a value for each file name."""
    return {
        name: value[file_name] if isinstance(value, dict) else value
        for name, value in options.items()
        if not isinstance(value, dict) or file_name in value
    }


def load_records(source: Source, period: str | None, options: dict[str, Any]) -> tables.Records:
    date_column = options.pop("date_column", None)
    type_options = {name: options.pop(name, None) for name in TYPE_OPTIONS}
    if source.encoding:
        options["encoding"] = source.encoding
    records = tables.Records.of_table(tables.read_file(source.content, source.name, **options), **type_options)
    if period and records.rows:
        select_period(records, source.name, period, find_date_column(records, source.name, period, date_column))
    return records


def concatenate_tables(records_by_name: dict[str, tables.Records]) -> tables.Records:
    """Return the rows of all tables, with the union of their columns. Names that differ only in case are merged."""
    (first_name, first), *others = records_by_name.items()
    columns = dict.fromkeys(first.columns)
    columns_by_lowercase = {column.lower(): column for column in first.columns}
    rows = list(first.rows)
    currencies = dict(first.currencies)
    for name, records in others:
        merged_names = {
            column: column if column in columns else columns_by_lowercase.setdefault(column.lower(), column)
            for column in records.columns
        }
        if len(set(merged_names.values())) < len(merged_names):
            raise SkillError("BAD_TABLE", f"The columns of {name} and {first_name} cannot be told apart. Set file.")
        for column, currency in records.currencies.items():
            earlier_currency = currencies.setdefault(merged_names[column], currency)
            if not tables.is_same_currency(earlier_currency, currency):
                message = f'"{column}" is in {currency} in {name}, and in {earlier_currency} in an earlier file.'
                raise SkillError("AMBIGUOUS", f"{message} Set file.")
        columns |= dict.fromkeys(merged_names.values())
        rows += [{merged_names[column]: value for column, value in row.items()} for row in records.rows]
    return tables.Records(
        columns=list(columns),
        rows=[columns | row for row in rows] if others else rows,
        currencies=currencies,
        excluded_rows=[row for records in records_by_name.values() for row in records.excluded_rows],
        warnings=[warning for records in records_by_name.values() for warning in records.warnings],
    )


def select_period(records: tables.Records, file_name: str, period: str, column: str) -> None:
    """Keep the rows whose date in `column` starts with `period`, and normalize dates such as 20300105."""
    dated_rows = [row for row in records.rows if row[column]]
    if undated_count := len(records.rows) - len(dated_rows):
        records.warnings.append(
            f'period excluded {undated_count:,} of the rows of {file_name}, because their "{column}" is empty.'
        )
    for row in dated_rows:
        row[column] = normalize_date(row[column])
    records.rows = [row for row in dated_rows if row[column].startswith(period)]
    if dated_rows and not records.rows:
        days = [row[column][:10] for row in dated_rows]
        records.warnings.append(
            f'No row of {file_name} is in the period {period}. Its "{column}" runs from {min(days)} to {max(days)}.'
        )


def normalize_date(text: str) -> str:
    return tables.parse_compact_date(text) or text


def find_date_column(records: tables.Records, file_name: str, period: str, requested_name: str | None) -> str:
    """Return the column that `period` applies to. Digits such as 20300105 count only if nothing else is a date."""
    names = [records.column(requested_name)] if requested_name else records.columns
    values = {name: dict.fromkeys(row[name] for row in records.rows if row[name]) for name in names}
    unread_columns = [records.unread_columns[name] for name in names if name in records.unread_columns]
    notes = {column.name: column.note for column in unread_columns if column.expected_kind == "date"}
    for is_date in (ISO_DATE.match, tables.parse_compact_date):
        # A column with a mistyped date is a candidate too, or another column would silently take its role.
        candidates = [name for name in names if name in notes or (values[name] and all(map(is_date, values[name])))]
        if not candidates:
            continue
        if len(candidates) > 1 and (notes or not is_selection_equal(records, candidates, period)):
            raise SkillError("AMBIGUOUS", f"In {file_name}, {' and '.join(candidates)} hold dates. Set date_column.")
        if candidates[0] in notes:
            raise SkillError("NO_COLUMN", f"period needs a column that holds only dates. {notes[candidates[0]]}")
        return candidates[0]
    other_values = {
        name: [value for value in values[name] if not ISO_DATE.match(normalize_date(value))] for name in names
    }
    closest = max(names, key=lambda name: len(values[name]) - len(other_values[name]))
    example = f' "{closest}" has "{other_values[closest][0]:.40}".' if other_values[closest] else ""
    raise SkillError("NO_COLUMN", f"period needs a column that holds only dates.{example}")


def is_selection_equal(records: tables.Records, columns: list[str], period: str) -> bool:
    """Return whether `period` selects the same rows in all of `columns`, such as a booking date and a value date."""
    return all(
        len({normalize_date(row[column] or "").startswith(period) for column in columns}) == 1 for row in records.rows
    )
