"""Read a column of each table so that their cells can be compared, or raise an error that names the cell."""

import re
from decimal import Decimal
from typing import Any

from skillq import SkillError, tables

Value = Decimal | str

IDENTIFIER = re.compile(r"[\w/-]*\d[\w/-]*")
POSSIBLE_THOUSANDS = re.compile(r"-?\d{1,3}(\.\d{3})?")
FAMILIES_BY_KIND = {"integer": "numbers", "number": "numbers", "date": "dates", "datetime": "dates"}


def read_column_pair(
    sides: list[tuple[tables.Records, str, str]], is_key: bool, **options: Any
) -> list[dict[str, Value]]:
    """Return, for each side's table, column name and label, the value of every text in that column."""
    columns = [table.read_column(name, **options) for table, name, _ in sides]
    currencies = [
        column.currency or table.currencies.get(name) for column, (table, name, _) in zip(columns, sides, strict=True)
    ]
    if not tables.is_same_currency(*currencies):
        message = f'"{columns[0].name}" is in different currencies on the two sides. Leave it out of compare.'
        raise SkillError("AMBIGUOUS", message)
    families = {FAMILIES_BY_KIND.get(column.kind) for column in columns}
    if "dates" not in families and all(holds_identifiers(column, is_key) for column in columns):
        return [{text: parse_plain_value(text) for text in column.counts} for column in columns]

    advice = "Correct the cell, or leave the column out of keys and compare."
    values = []
    for column, (_, _, label) in zip(columns, sides, strict=True):
        texts = [text for text in column.counts if re.search(r"\w\w|\d", text) and text.lower() != "n/a"]
        if column.doubt:
            raise SkillError("AMBIGUOUS", f"In {label}: {column.doubt}")
        if "dates" in families and texts and all(map(tables.parse_compact_date, texts)):
            values.append({text: tables.parse_compact_date(text) or "" for text in column.counts})
        elif column.kind == "text" and column.note:
            raise SkillError("BAD_TABLE", f"In {label}: {column.note} {advice}")
        elif column.kind not in FAMILIES_BY_KIND and texts and (family := max(families - {None}, default=None)):
            problem = f'"{texts[0]:.60}" in the column "{column.name}" of {label} cannot be compared with {family}.'
            raise SkillError("BAD_TABLE", f"{problem} {advice}")
        elif column.kind in FAMILIES_BY_KIND:
            values.append({text: to_value(meaning) for text, meaning in column.meanings.items()})
        else:
            values.append({text: parse_plain_value(text) for text in column.counts})
    return values


def find_misread_separator(name: str, left_values: dict[str, Value], right_values: dict[str, Value]) -> str | None:
    """Return a message if amounts such as 1.500 match the other side better with the dot as a thousands separator."""
    for values, other_values in ((left_values, right_values), (right_values, left_values)):
        numbers = {text: value for text, value in values.items() if isinstance(value, Decimal)}
        if not all(map(POSSIBLE_THOUSANDS.fullmatch, numbers)):
            continue
        other_numbers = set(other_values.values())
        dotted = {text: value for text, value in numbers.items() if "." in text}
        matching_texts = [text for text, value in dotted.items() if value and value * 1000 in other_numbers]
        if len(matching_texts) > sum(value in other_numbers for value in dotted.values()):
            text = matching_texts[0]
            return f'"{text}" in the column "{name}" may mean {text.replace(".", "")}, which the other table has.'
    return None


def holds_identifiers(column: tables.Column, is_key: bool) -> bool:
    """Return whether the cells are like 1001, 007 and A-7, which are compared as text. A key may also be a word."""
    if column.expected_kind == "date":
        return False
    if is_key and column.kind == "text" and not column.doubt:
        # Invalid cells among plain numbers do not change how those numbers are read.
        valid_texts = column.counts.keys() - {"", *column.invalid_texts}
        return not column.note or all(map(str.isdigit, valid_texts))
    return all(IDENTIFIER.fullmatch(text) for text in column.counts if text)


def parse_plain_value(text: str) -> Value:
    return Decimal(text) if tables.PLAIN_NUMBER.fullmatch(text) else text


def to_value(meaning: Any) -> Value:
    if isinstance(meaning, Decimal):
        return meaning
    return "" if meaning is None else re.sub(r"(?<=\d)T(?=\d)", " ", str(meaning))
