"""Recognize the text that names a total or a balance.

A label never excludes a row by itself. It confirms a sum or a missing cell, or makes the table ambiguous.
"""

import re
from itertools import compress, count
from operator import itemgetter
from typing import Literal, NamedTuple

_MAX_LABEL_LENGTH = 80
_LABEL_STEMS = "tota sum gesamt 计 計 balance sald solde kontostand forward bertrag 余额 餘額 结 承前 过次".split()  # noqa: SIM905
_TOTAL_LABEL = re.compile(
    r"\b(sub-?|sous-)?tota(ls?|le|al|ux)\b|\bsum\b|summe\b|\bgesamt|[合总總小累共][计計]", re.IGNORECASE
)
_BALANCE_LABEL = re.compile(
    r"((opening|closing|beginning|starting|ending|previous|final|statement) balance|balance( [bc]/[fd]| forward)?"
    r"|(balance )?(brought|carried) forward|(anfangs|end|eind|begin|schluss)?saldo( (ini[cz]iale?|finale?|anterior))?"
    r"|(alter |neuer )?kontostand|übertrag|(ancien |nouveau )?solde( initial| final)?"
    r"|(期初|期末|上期|本期|账户)?[余餘][额額]|上[期年月]结[转余]|承前页|过次页)"
    r"( (as of|as at|on|at|am|vom|per|au|al))?[\W\d]*",
    re.IGNORECASE,
)
_BALANCE_PHRASE = re.compile(
    r"((opening|closing|beginning|starting|ending|previous|final|available|current|account|ledger) balance|saldo)\b",
    re.IGNORECASE,
)
# "Balance" is the head of the phrase in "New balance" and "Balance at close", but not in "Balance transfer" or
# "Interest on balance".
_BALANCE_AS_HEAD_NOUN = re.compile(
    r"(?<! on )(?<! of )(?<! to )(?<! for )(?<! from )\bbal(ance)?\b"
    r"([\W\d]*$|\W+([bc]/?[fd]|as|at|on|in|of|for|from|end|due|after|before|brought|carried|forward|fwd)\b)"
    r"|saldo\b|\bsolde\b|kontostand|bestand\W*$|(?<![到至入])[余餘结結][额額余餘存][\W\d]*$",
    re.IGNORECASE,
)
PAYMENT_METHOD_TITLE = re.compile(r"method|funding|card type|方式|渠道", re.IGNORECASE)
"""In such a column, "Balance" is how a transaction was paid, and "Debit" is a kind of card."""
_PAYEE_NAMED_TOTAL = re.compile(r"total\b", re.IGNORECASE)
_BARE_TOTAL = re.compile(rf"(grand |本[日月年期页])?({_TOTAL_LABEL.pattern})\W*", re.IGNORECASE)


class Label(NamedTuple):
    kind: Literal["total", "balance"]
    may_be_payee: bool
    """It starts with "Total", as the names of companies do."""
    is_bare: bool
    """It has no other words."""


def parse_label(cells: list[str]) -> Label | None:
    """Return the label in the first of `cells` that has one."""
    for cell in cells:
        if not cell or len(cell) > _MAX_LABEL_LENGTH:
            continue
        if _BALANCE_LABEL.fullmatch(cell):
            return Label("balance", may_be_payee=False, is_bare=True)
        if _BALANCE_PHRASE.match(cell):
            return Label("balance", may_be_payee=False, is_bare=False)
        if _TOTAL_LABEL.search(cell):
            return Label(
                "total", may_be_payee=bool(_PAYEE_NAMED_TOTAL.match(cell)), is_bare=bool(_BARE_TOTAL.fullmatch(cell))
            )
    return None


def mentions_balance(cells: list[str]) -> bool:
    """Return whether a cell may name a balance. This is weaker than a label: a shop is called New Balance."""
    return any(len(cell) <= _MAX_LABEL_LENGTH and _BALANCE_AS_HEAD_NOUN.search(cell) for cell in cells)


def find_labeled_rows(rows: list[list[str]], text_columns: list[int]) -> set[int]:
    """Return the indexes of the rows that have a label in one of `text_columns`."""
    indexes: set[int] = set()
    for column in text_columns:
        texts = set(map(itemgetter(column), rows))
        joined = "\0".join(texts).lower()
        stems = [stem for stem in _LABEL_STEMS if stem in joined]
        if stems:
            has_stem = re.compile("|".join(stems)).search
            labels = {text for text in texts if has_stem(text.lower()) and parse_label([text])}
            indexes.update(compress(count(), map(labels.__contains__, map(itemgetter(column), rows))))
    return indexes
