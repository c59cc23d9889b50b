"""Apply a list of cleaning rules to a table, and to each of the tables that it was concatenated from."""

import json
from collections.abc import Callable
from typing import Any

from skillq import SkillError, tables

Rule = dict[str, Any]

TEXT_OPERATIONS = {"trim": lambda text: " ".join(text.split()), "lowercase": str.lower, "uppercase": str.upper}
REQUIRED_FIELDS = {"fill_null": "value", "rename": "names", "drop_columns": "columns", "keep_columns": "columns"}


def run(
    rules: list[Any],
    rows: list[dict[str, Any]] | None = None,
    file: str | None = None,
    sources: list[dict[str, Any]] | None = None,
    warnings: list[str] | None = None,
    currencies: dict[str, str] | None = None,
    **read_options: Any,
) -> dict[str, Any]:
    table = tables.load(rows, file, **read_options)
    table.warnings[:0] = warnings or []
    table.currencies = (currencies or {}) | table.currencies
    source_tables = tables.load_sources(sources or [])
    changes = []
    for rule in map(parse_rule, rules):
        changes.append({"op": rule["op"], "changed": apply_rule(table, rule)})
        for source_table in source_tables.values():
            apply_rule(source_table, restrict_rule(rule, source_table))
    result = tables.deliver(table, "cleaned.csv")
    if source_tables:
        result["sources"] = tables.deliver_sources(source_tables, "cleaned")
    return result | {"changes": changes}


def parse_rule(rule: Rule | str) -> Rule:
    if isinstance(rule, str):
        rule = {"op": rule}
    required_field = REQUIRED_FIELDS.get(rule["op"])
    if required_field and required_field not in rule:
        raise SkillError("INVALID_INPUT", f"The rule {rule['op']} needs {required_field}.")
    return rule


def restrict_rule(rule: Rule, table: tables.Records) -> Rule:
    """Return `rule` without the columns that `table` lacks."""
    known_names = {name.lower() for name in table.columns}
    if "names" in rule:
        return rule | {"names": {old: new for old, new in rule["names"].items() if old.strip().lower() in known_names}}
    columns = [name for name in rule.get("columns", table.columns) if name.strip().lower() in known_names]
    if rule["op"] == "drop_duplicates" and len(columns) < len(rule.get("columns", ())):
        columns = table.columns  # With only a part of the key, different rows would count as duplicates.
    return rule | {"columns": columns}


def apply_rule(table: tables.Records, rule: Rule) -> int:
    """Change `table` in place, and return the number of cells, rows or columns that changed."""
    operation = rule["op"]
    columns = [table.column(name) for name in rule.get("columns", table.columns)]
    if edit_text := TEXT_OPERATIONS.get(operation):
        return edit_cells(table, columns, lambda value: edit_text(value) if isinstance(value, str) else value)
    if operation == "fill_null":
        return edit_cells(table, columns, lambda value: rule["value"] if is_missing(value) else value)
    if operation in ("drop_null", "drop_duplicates"):
        row_count = len(table.rows)
        select_rows = select_complete_rows if operation == "drop_null" else select_unique_rows
        table.rows = select_rows(table, columns)
        return row_count - len(table.rows)
    if operation == "rename":
        new_names = {table.column(old): new for old, new in rule["names"].items()}
        return select_columns(table, {name: new_names.get(name, name) for name in table.columns})
    if operation == "drop_columns":
        columns = [name for name in table.columns if name not in columns]
    return select_columns(table, {name: name for name in columns})


def is_missing(value: Any) -> bool:
    return value is None or value == ""


def edit_cells(table: tables.Records, columns: list[str], edit: Callable[[Any], Any]) -> int:
    changed_count = 0
    for row in table.rows:
        for column in columns:
            new_value = edit(row[column])
            if new_value != row[column]:
                changed_count += 1
            row[column] = new_value
    return changed_count


def select_complete_rows(table: tables.Records, columns: list[str]) -> list[dict[str, Any]]:
    return [row for row in table.rows if not any(is_missing(row[column]) for column in columns)]


def select_unique_rows(table: tables.Records, columns: list[str]) -> list[dict[str, Any]]:
    """Return the first row for each combination of values in `columns`."""
    rows_by_key: dict[str, dict[str, Any]] = {}
    for row in table.rows:
        rows_by_key.setdefault(json.dumps([row[column] for column in columns], sort_keys=True), row)
    return list(rows_by_key.values())


def select_columns(table: tables.Records, new_names: dict[str, str]) -> int:
    """Keep the columns that are keys of `new_names`, and rename them. Return how many were dropped or renamed."""
    if len(set(new_names.values())) < len(new_names):
        raise SkillError("INVALID_INPUT", "Two columns would have the same name.")
    changed_count = sum(new_names.get(name) != name for name in table.columns)
    table.columns = list(new_names.values())
    table.currencies = {new_names[old]: currency for old, currency in table.currencies.items() if old in new_names}
    table.rows = [{new: row[old] for old, new in new_names.items()} for row in table.rows]
    return changed_count
