"""Find a column that says whether each row is a debit or a credit, and the unsigned amounts that it applies to."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from skillq.tables.amounts import SIDES_BY_MARKER, Side
from skillq.tables.labels import PAYMENT_METHOD_TITLE
from skillq.tables.running_balance import find_running_balance
from skillq.tables.sums import ColumnValues

_DEBIT_WORDS = (
    "支出 支 借方 出 转出 支取 付款 出账 dbit débit debet debito débito cargo dare addebito belastung ausgang ausgabe "
    "out outflow outgoing expense withdrawal -"
)
_CREDIT_WORDS = (
    "收入 收 贷方 貸 貸方 入 进 转入 存入 收款 入账 crdt crédit kredit credito crédito abono avere accredito "
    "gutschrift eingang einnahme in inflow incoming income deposit +"
)
_SIDES_BY_WORD: dict[str, Side] = {
    **SIDES_BY_MARKER,
    **dict.fromkeys(_DEBIT_WORDS.split(), "debit"),
    **dict.fromkeys(_CREDIT_WORDS.split(), "credit"),
}
_LETTER_PAIRS = ({"s", "h"}, {"d", "c"}, {"+", "-"})
_MAX_DISTINCT_TEXTS = 30
_BALANCE_SAMPLE_SIZE = 500
_LETTER_COLUMN_TITLE = re.compile(r"\b(s\W?h|d\W?c|c\W?d|dr|cr)\b|soll|debit|sign|direction|\+", re.IGNORECASE)
_FILLER_WORD = re.compile(r"^(money |paid |已)|\.$")
_AMOUNT_TITLE = re.compile(r"amount|amt|betrag|umsatz|bedrag|montant|import[eo]|valor|金[额額]|发生额", re.IGNORECASE)
_BALANCE_TITLE = re.compile(r"\bbal|saldo|solde|kontostand|[余餘][额額]", re.IGNORECASE)
_ONE_SIDED_TITLE = re.compile(r"debit|credit|soll|haben|[借贷貸]方|收入|支出", re.IGNORECASE)


def parse_directions(title: str, text_counts: Mapping[str, int]) -> dict[str, Side]:
    """Return the side of each text of a direction column, or {} if the column named `title` is not one.

    Other texts may occur too, such as that for a transfer between one's own accounts.
    """
    if len(text_counts) > _MAX_DISTINCT_TEXTS or PAYMENT_METHOD_TITLE.search(title):
        return {}
    words = {text: _FILLER_WORD.sub("", text.lower()) for text in text_counts}
    sides = {text: _SIDES_BY_WORD[word] for text, word in words.items() if word in _SIDES_BY_WORD}
    single_characters = {words[text] for text in sides if len(words[text].encode()) == 1}
    if single_characters and not _LETTER_COLUMN_TITLE.search(title) and {*words.values()} - {""} not in _LETTER_PAIRS:
        # Single letters are as likely grades or sizes, and a dash is as likely a missing value.
        sides = {text: side for text, side in sides.items() if words[text] not in single_characters}
    if len(sides) == 1 and text_counts.keys() - sides.keys() == {""} and words[min(sides)] in ("cr", "dr"):
        sides[""] = "debit" if "credit" in sides.values() else "credit"  # Only the rarer side is marked.
    directed_count = sum(text_counts[text] for text in sides)
    min_share = 4 if len(set(sides.values())) == 2 else 2
    return sides if min_share * directed_count >= sum(text_counts.values()) else {}


def infer_directions(
    rows: list[list[str]], number_columns: list[int], text_columns: list[int]
) -> tuple[int, dict[str, Side]] | None:
    """Return the one of `text_columns` whose texts predict whether a running balance rises, and each text's side."""
    sample = rows[:_BALANCE_SAMPLE_SIZE]
    column_values = ColumnValues(sample)
    balance = find_running_balance(sample, column_values, number_columns)
    if balance is None:
        return None
    balances = column_values.get_values(balance.column)
    sides_by_row: dict[int, Side] = {
        index: "credit" if balances[index] > balances[index - balance.step] else "debit"
        for index in filter(balance.is_posted, range(len(sample)))
    }
    for column in text_columns:
        sides = {sample[index][column]: side for index, side in sides_by_row.items()}
        is_consistent = all(sides[sample[index][column]] == side for index, side in sides_by_row.items())
        if is_consistent and len(sides) == len(set(sides.values())) == 2:
            return column, sides
    return None


def select_amount_columns(
    titles: Sequence[str], direction_column: int, decimal_columns: list[int], integer_columns: list[int]
) -> list[int]:
    """Return the number columns that `direction_column` applies to: those titled as amounts, or else the nearest."""

    def is_eligible(column: int) -> bool:
        return not _BALANCE_TITLE.search(titles[column]) and not _ONE_SIDED_TITLE.search(titles[column])

    if _BALANCE_TITLE.search(titles[direction_column]):
        return []
    titled_columns = [column for column in decimal_columns + integer_columns if _AMOUNT_TITLE.search(titles[column])]
    if titled_columns:
        return list(filter(is_eligible, titled_columns))
    candidates = list(filter(is_eligible, decimal_columns or integer_columns))
    return sorted(candidates, key=lambda column: abs(column - direction_column))[:1]


def is_signed(sign_counts: Counter[tuple[Side, bool]]) -> bool:
    """Return whether most amounts of one side are negative. `sign_counts` counts them by side and by that sign.

    A few negative amounts among unsigned ones are reversals.
    """
    sides: tuple[Side, Side] = ("debit", "credit")
    return any(sign_counts[side, True] > sign_counts[side, False] for side in sides)
