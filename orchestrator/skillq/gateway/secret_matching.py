"""Find the occurrences of a secret in text or bytes.

A long secret matches anywhere. A short one also occurs by chance inside other words and numbers, so it matches only as
a whole token.
"""

import re
from collections.abc import Iterable, Iterator
from typing import AnyStr

from skillq.text import decode_utf8

Span = tuple[int, int]

CONTEXT_LENGTH = 64
"""A match depends on at most this many characters or bytes on each side of it."""

_MIN_LONG_SECRET = 8
_MIN_LONG_WORD = 12
_MAX_DISTINCT_TEXT_BYTES = 85  # 128 random bytes have about 101 distinct values, and text has fewer than 70.
# Latin, Greek and Cyrillic. Scripts that are written without spaces delimit a token.
_WORD = r"[0-9A-Za-z_\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]"
_ESCAPE_AT_END = re.compile(r"(?:\\[bfnrt0]|\\x[0-9a-f]{2}|\\u00[0-7][0-9a-f]|%[0-9a-f]{2}|\x1b\[[0-9;]*m)\Z", re.I)
_WORD_BEFORE = re.compile(rf"{_WORD}\|{_WORD}|[0-9][.-]\|[0-9]")
_WORD_AFTER = re.compile(rf"{_WORD}\|{_WORD}|[0-9]\|(?:[.-][0-9]|-[0-9a-f]{{4}}-)")  # Decimals, dates and UUIDs.


def is_short(secret: str | bytes) -> bool:
    """Return whether `secret` has under 8 characters, or under 12 if it is a plain word or number."""
    is_plain = secret.isdigit() or (secret.isalpha() and (secret.islower() or secret.istitle() or secret.isupper()))
    return len(secret) < (_MIN_LONG_WORD if is_plain else _MIN_LONG_SECRET)


def find_spans(content: AnyStr, secret: AnyStr) -> Iterator[Span]:
    """Yield the (start, end) of each occurrence of `secret` in `content`. Occurrences may overlap."""
    needs_delimiters = is_short(secret)
    start = -1
    while (start := content.find(secret, start + 1)) >= 0:
        end = start + len(secret)
        before = content[max(start - CONTEXT_LENGTH, 0) : start]
        after = content[end : end + CONTEXT_LENGTH]
        if not needs_delimiters or _is_whole_token(before, secret, after):
            yield start, end


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Return `spans` in order, with overlapping ones joined."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _is_whole_token(before: AnyStr, secret: AnyStr, after: AnyStr) -> bool:
    """Return whether `secret` continues no word or number in `before` and `after`. In the patterns, | is its edge."""
    if isinstance(before, bytes):
        is_compressed_data = len({*before, *after}) > _MAX_DISTINCT_TEXT_BYTES
        decoded = map(decode_utf8, (before, secret, after))
        return not is_compressed_data and _is_whole_token(*decoded)
    if _WORD_AFTER.match(f"{secret[-1]}|{after}"):
        return False
    continues_word = any(_WORD_BEFORE.fullmatch(f"{before[-count:]}|{secret[0]}") for count in (1, 2))
    return not continues_word or _ESCAPE_AT_END.search(before) is not None
