"""Decode untrusted JSON, with a limit on its nesting depth."""

import math
import re
from decimal import Decimal
from typing import Any

import msgspec

from skillq.limits import MAX_DEPTH

# A float represents every decimal number of this many digits exactly enough to print it back.
_FLOAT_DIGITS = 15
_MAX_EXPONENT_LENGTH = 8
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_BRACES_TO_BRACKETS = bytes.maketrans(b"{}", b"[]")


class NestingTooDeepError(ValueError):
    """The JSON has more than MAX_DEPTH levels of arrays and objects."""

    def __str__(self) -> str:
        return f"it is nested more than {MAX_DEPTH} levels deep"


def decode(text: bytes) -> Any:
    """Decode the JSON `text`. Raises NestingTooDeepError, or another ValueError if it is malformed."""
    check_depth(text)
    return msgspec.json.decode(text)


def decode_exact(text: bytes) -> Any:
    """Like `decode`, but a number that a float would round becomes `msgspec.Raw`. For JSON that is encoded again."""
    check_depth(text)
    return _decode_exact(text)


def parse_number(literal: str) -> float | msgspec.Raw:
    """A `float_hook`: return a float if it prints as the same number as `literal`, and otherwise the literal."""
    number = float(literal)
    if len(literal) <= _FLOAT_DIGITS and "e" not in literal and "E" not in literal:
        return number
    if math.isinf(number) or len(literal.lower().partition("e")[2]) > _MAX_EXPONENT_LENGTH:
        raise ValueError(f"the number {literal[:40]} is out of range")
    if repr(number) == literal or Decimal(repr(number)) == Decimal(literal):
        return number
    return msgspec.Raw(literal.encode())


_decode_exact = msgspec.json.Decoder(float_hook=parse_number).decode


def check_depth(text: bytes) -> None:
    """Raise NestingTooDeepError if the JSON `text` is nested more than MAX_DEPTH levels deep, without decoding it."""
    if len(text) <= MAX_DEPTH or text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    # Reduce the text to its brackets: remove escapes, then all but brackets and quotation marks, and then strings.
    if b"\\" in text:
        text = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = text.translate(_BRACES_TO_BRACKETS, _NON_STRUCTURAL_BYTES)
    brackets = re.sub(rb'"[^"]*"', b"", structure.replace(b'""', b""))
    for _ in range(MAX_DEPTH):  # Each pass removes the innermost level.
        if not (brackets := brackets.replace(b"[]", b"")):
            return
    # Brackets that are only unbalanced are left for the decoder to report.
    if b"[]" in brackets or b"[" * MAX_DEPTH in brackets:
        raise NestingTooDeepError
