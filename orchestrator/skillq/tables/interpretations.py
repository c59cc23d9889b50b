"""List the ways in which all the distinct texts of a column can be read as amounts or as dates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Any

from skillq.tables.amounts import (
    MAX_AMOUNT_LENGTH,
    PLAIN_NUMBER,
    SIDES_BY_MARKER,
    Amount,
    Side,
    get_signed_value,
    parse_amount,
)
from skillq.tables.currencies import is_same_currency
from skillq.tables.dates import DateOrder, has_two_digit_year, parse_date

Meanings = dict[str, Any]

_SPACED_ID = re.compile(r"\d{3}( \d{3})+")
_PHONE_NUMBER = re.compile(r"\+[\d ]{7,}")
_SHORT_PHONE_NUMBER = re.compile(r"\+[\d ]{4,}")
_EAST_ASIAN_TEXT = re.compile(r"[\u3040-\u9fff\uac00-\ud7af]")
_MIDNIGHT = re.compile(r".{10}([T ]00:00(:00(\.0+)?)?)?")


@dataclass
class Readings:
    """Empty if some text cannot be read."""

    by_style: dict[str, Meanings] = field(default_factory=dict)
    """The meaning of every text, for each decimal mark or date order that fits them all."""
    currency: str = ""
    note: str | None = None
    """What a caller should know about the reading, or why amounts were not read."""
    doubt: str | None = None

    def choose_reading(self, evidence: set[str]) -> Meanings | None:
        """Return the only reading, or that of the only style in `evidence`. Return None if it is ambiguous."""
        first, *others = self.by_style.values()
        if all(other == first for other in others):
            return first
        return self.by_style.get(min(evidence)) if len(evidence) == 1 else None


def read_amounts(texts: list[str], marks: Sequence[str], column_name: str, negative_side: Side | None) -> Readings:
    readings = Readings()
    if not texts or _are_identifiers(texts):
        return readings
    is_plain = all(map(PLAIN_NUMBER.fullmatch, texts)) and max(map(len, texts)) <= MAX_AMOUNT_LENGTH
    for mark in marks:
        if is_plain and (mark == "." or "." not in "".join(texts)):
            readings.by_style[mark] = readings.by_style.get(".") or dict(zip(texts, map(Decimal, texts), strict=True))
        elif amounts := _parse_amounts(texts, mark):
            _add_amounts(readings, mark, amounts, column_name, negative_side)
    return readings


def read_dates(texts: list[str], day_first: bool | None, column_name: str) -> Readings:
    """The values are all dates, or all timestamps as text if one has a time other than midnight."""
    if not texts:
        return Readings()
    orders: list[DateOrder] = ["dmy", "mdy"] if day_first is None else ["dmy" if day_first else "mdy"]
    if all(text[:4].isdigit() for text in texts):
        dates = _parse_dates(texts, "ymd")
        return Readings(dict.fromkeys(orders, dates) if dates else {})
    by_order: dict[str, Meanings] = {order: dates for order in orders if (dates := _parse_dates(texts, order))}
    if not day_first and all(map(has_two_digit_year, texts)) and (year_first := _parse_dates(texts, "ymd")):
        is_year_first_closer = all(
            _is_year_first_plausible(year_first, dates, column_name) for dates in by_order.values()
        )
        if is_year_first_closer and by_order and day_first is None:
            return Readings({"year last": next(iter(by_order.values())), "year first": year_first})
        if is_year_first_closer and (day_first is False or _count_years(year_first) <= 1):
            return Readings({"year first": year_first})
    return Readings(by_order)


def _are_identifiers(texts: list[str]) -> bool:
    """Return whether the texts are ids or phone numbers, such as "100 200" and "+4912", that parse as integers."""
    if all(map(_SPACED_ID.fullmatch, texts)) or all(map(_SHORT_PHONE_NUMBER.fullmatch, texts)):
        return True
    joined = "".join(texts)
    return "+" in joined and not any(char in joined for char in "-.,") and any(map(_PHONE_NUMBER.fullmatch, texts))


def _parse_amounts(texts: list[str], mark: str) -> dict[str, Amount]:
    amounts = {}
    for text in texts:
        amount = parse_amount(text, mark)
        if amount is None:
            return {}
        amounts[text] = amount
    return amounts


def _add_amounts(
    readings: Readings, mark: str, amounts: dict[str, Amount], column_name: str, negative_side: Side | None
) -> None:
    examples = {amount.currency: text for text, amount in amounts.items() if amount.currency}
    if not is_same_currency(*examples):
        listed = " and ".join(f'"{text}"' for text in list(examples.values())[:3])
        readings.note = f'The column "{column_name}" was not read as numbers, because it mixes currencies: {listed}.'
        return
    readings.currency = next(iter(examples), "")
    markers = {amount.marker: text for text, amount in amounts.items() if amount.marker}
    if not markers:
        readings.by_style[mark] = {text: amount.value for text, amount in amounts.items()}
        return

    sides = {SIDES_BY_MARKER[marker] for marker in markers}
    example = f'"{next(iter(markers.values()))}" in the column "{column_name}"'
    unmarked = {text for text, amount in amounts.items() if not amount.marker and amount.value}
    if negative_side is None and len(sides) == 1 and len(min(markers, key=len).encode()) == 1:
        readings.note = f"{example} may have a unit, or a debit or credit marker. Set negative_side if it is a marker."
        return
    if unmarked and (len(sides) == 2 or any(amounts[text].value < 0 for text in unmarked)):
        readings.note = (
            f'{example} has a debit or credit marker, but "{min(unmarked)}" has none, so its sign is unknown.'
        )
        return
    if negative_side is None and unmarked and sides == {"credit"}:
        # A card statement marks only its credits, and nothing says which side its reader counts as negative.
        readings.doubt = f"{example} is a credit, and its sign is unknown. Set negative_side to debit or credit."
        return
    if negative_side is None:
        readings.note = f'Debits in the column "{column_name}" were read as negative. Set negative_side to change that.'
    negative_side = negative_side or "debit"
    values = {text: get_signed_value(amount, negative_side) for text, amount in amounts.items()}
    if negative_side not in sides:  # The amounts without a marker are on the other side.
        values |= {text: values[text].copy_negate() for text in unmarked}
    readings.by_style[mark] = values


def _parse_dates(texts: list[str], order: DateOrder) -> Meanings:
    values = {}
    for text in texts:
        value = parse_date(text, order)
        if value is None:
            return {}
        values[text] = value
    if str not in set(map(type, values.values())):
        return values
    if all(_MIDNIGHT.fullmatch(str(value)) for value in values.values()):
        return {text: date.fromisoformat(str(value)[:10]) for text, value in values.items()}
    return dict(zip(values, map(str, values.values()), strict=True))


def _is_year_first_plausible(year_first: Meanings, year_last: Meanings, column_name: str) -> bool:
    """30/01/05 and 30/01/20 are either 15 days or 15 years apart. Year last is the default if its dates are close."""
    if _EAST_ASIAN_TEXT.search(column_name) and _count_years(year_first) <= max(_count_years(year_last), 1):
        return True  # Year first is the convention in these languages.
    if _count_years(year_last) > max(_count_years(year_first), 1):
        return True
    return _count_years(year_last) > 0 and _count_days(year_last) > 4 * max(_count_days(year_first), 31)


def _count_days(dates: Meanings) -> int:
    """Return the number of days between the earliest date and the latest."""
    days = {str(value)[:10] for value in dates.values()}
    return (date.fromisoformat(max(days)) - date.fromisoformat(min(days))).days


def _count_years(dates: Meanings) -> int:
    """Return the difference between the latest year and the earliest."""
    years = {int(str(value)[:4]) for value in dates.values()}
    return max(years) - min(years)
