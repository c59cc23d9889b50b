"""Parse an amount as banks and spreadsheets write it, for a given decimal mark."""

import functools
import re
import unicodedata
from decimal import Decimal
from typing import Literal, NamedTuple

from skillq.tables.currencies import CODES_BY_CURRENCY, is_same_currency

Side = Literal["debit", "credit"]

PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
MAX_AMOUNT_LENGTH = 70
SIDES_BY_MARKER: dict[str, Side] = {
    **dict.fromkeys(["dr", "db", "debit", "soll", "af", "借", "d", "s"], "debit"),
    **dict.fromkeys(["cr", "credit", "haben", "bij", "贷", "c", "h"], "credit"),
}

_PUNCTUATION = str.maketrans("\u2212\u2013\u2014\u2010\u2011\u2019", "-----'", "\u200e\u200f\u202a\u202c")
_NEEDS_NORMALIZING = re.compile(r"[^\0-\x7f£¥€元]")
# A mark that follows a letter ends an abbreviation, as in "Rs.500".
_PARTS = re.compile(r"(\D*?)((?:(?<![A-Za-z])[.,])?\d(?:[\d.,' ]*\d)?)([eE][-+]\d\d?)?(\D*)", re.ASCII)
_DIGITS = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}(?:[{group}' ]\d{{3}})+|[1-9]\d?(?:[{comma}]\d\d)+[{comma}]\d{{3}})(?:[{mark}](\d+))?"
    )
    # The last alternative is Indian grouping, which exists only with a decimal point.
    for mark, group, comma in ((".", ",", ","), (",", ".", "\0"))
}
_AFFIX_TOKEN = re.compile(r"[-+()#]|[A-Z]{0,2}[$¥]|[^\W\d]+\.?|\S")
_IS_NEGATIVE_BY_SIGNS = {"#": False, "+#": False, "#+": False, "-#": True, "#-": True, "(#)": True, "(-#)": True}


class Amount(NamedTuple):
    value: Decimal
    """Not negative if there is a `marker`."""
    currency: str = ""
    marker: str = ""
    """A key of SIDES_BY_MARKER, or empty."""


class _Affixes(NamedTuple):
    is_negative: bool
    currency: str
    marker: str
    needs_fraction: bool


def normalize_text(text: str) -> str:
    """Replace full-width characters, special spaces and dashes by their ASCII forms."""
    if text.isascii() or not _NEEDS_NORMALIZING.search(text):
        return text
    # NFKC would turn a footnote mark or a unit, as in "5²", into another digit.
    if any(superscript in text for superscript in "¹²³"):
        return text
    normalized = unicodedata.normalize("NFKC", text)
    return normalized if normalized.isascii() else normalized.translate(_PUNCTUATION)


def parse_amount(text: str, mark: str) -> Amount | None:
    """Return None if `text` is not an amount whose decimal mark is `mark`."""
    if len(text) > MAX_AMOUNT_LENGTH:
        return None
    text = normalize_text(text)
    parts = _PARTS.fullmatch(text)
    if parts is None:
        return _parse_accounting_zero(text)
    prefix, number, exponent, suffix = parts.groups()
    digits = _DIGITS[mark].fullmatch(number)
    if digits is None:
        return None
    whole, fraction = digits.groups()
    if not fraction and suffix.startswith(f"{mark}-"):  # "5,-" is five, with no cents.
        suffix = suffix[1:].lstrip("-")
    affixes = _parse_affixes(prefix, suffix)
    if affixes is None or (affixes.needs_fraction and not fraction):
        return None
    if len(whole) > 1 and whole[0] == "0" and not (fraction and (prefix or len(whole) > 5)):
        return None  # Leading zeros mark an id, except in a fixed-width amount such as +0000012,50.
    if exponent and len(whole) != 1:
        return None
    if not whole.isdigit():
        whole = whole.replace(",", "").replace(".", "").replace(" ", "").replace("'", "") or "0"
    sign = "-" if affixes.is_negative else ""
    value = Decimal(f"{sign}{whole}.{fraction}" if fraction else sign + whole)
    if exponent:
        value = Decimal(f"{Decimal(f'{value:f}{exponent}'):f}")
    return Amount(value, affixes.currency, affixes.marker)


def get_signed_value(amount: Amount, negative_side: Side = "debit") -> Decimal:
    if amount.marker and amount.value and SIDES_BY_MARKER[amount.marker] == negative_side:
        return amount.value.copy_negate()
    return amount.value


def _parse_accounting_zero(text: str) -> Amount | None:
    """The accounting format of spreadsheets shows zero as a dash beside the currency."""
    currency = text.replace("-", "", 1).strip()
    return Amount(Decimal(0), currency) if "-" in text and currency in CODES_BY_CURRENCY else None


@functools.lru_cache(maxsize=1024)
def _parse_affixes(prefix: str, suffix: str) -> _Affixes | None:
    """Parse the text before and after the digits: signs, parentheses, currencies and a debit or credit marker."""
    signs = ""
    currencies = []
    marker = ""
    for token in _AFFIX_TOKEN.findall(f"{prefix}#{suffix}"):
        if token in "-+()#":
            signs += token
        elif token in CODES_BY_CURRENCY:
            currencies.append(token)
        elif not marker and token.lower().rstrip(".") in SIDES_BY_MARKER:
            marker = token.lower().rstrip(".")
        else:
            return None
    if marker:
        signs = signs.replace("#()", "#")  # "5.00 (Dr)"
    is_negative = _IS_NEGATIVE_BY_SIGNS.get(signs)
    if is_negative is None or len(currencies) > 2 or not is_same_currency(*currencies):
        return None
    if marker and is_negative and SIDES_BY_MARKER[marker] == "credit":
        return None
    return _Affixes(
        is_negative=is_negative and not marker,
        currency=min(currencies, key=lambda currency: len(CODES_BY_CURRENCY[currency]), default=""),
        marker=marker,
        # Without a fraction, "CAD100", "CR-7" and "12 H" are more likely ids or quantities.
        needs_fraction=bool(re.search(r"[A-Za-z]-?$", prefix)) or len(marker) == 1 or marker in prefix.lower().split(),
    )
