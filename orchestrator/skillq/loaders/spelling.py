"""Recognize a known name that was typed with another case, other separators or a wrong letter."""

import functools
import re
import unicodedata
from collections.abc import Iterable
from fnmatch import fnmatchcase, translate


def normalize_name(text: str) -> str:
    """Return only the letters and digits of `text`, in lower case."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def find_similar_name(text: str, names: Iterable[str], max_edits: int = 2) -> str | None:
    """Return the closest of `names` that is at most `max_edits` from `text`, both normalized."""
    normalized_text = normalize_name(text)
    edit_counts = {
        name: _count_edits(normalized_text, normalized)
        for name in names
        if abs(len(normalized := normalize_name(name)) - len(normalized_text)) <= max_edits
    }
    closest = min(edit_counts, key=edit_counts.__getitem__, default=None)
    return closest if closest is not None and edit_counts[closest] <= max_edits else None


def matches_loosely(name: str, pattern: str) -> bool:
    """Return whether `name` matches the glob `pattern` when case and word separators are ignored."""
    return fnmatchcase(name, pattern) or _compile_loose_pattern(pattern).fullmatch(name) is not None


@functools.lru_cache(maxsize=1024)
def _compile_loose_pattern(pattern: str) -> re.Pattern[str]:
    """A separator beside a wildcard stays required: `pay.*` matches `pay_out`, but not `payroll`."""
    expression = ""
    for token in re.findall(r"\[[^]]+\]|[-_.\s]+(?=[*?[])|(?<=[]*?])[-_.\s]+|[^-_.\s]", pattern.strip()):
        if token[0] in "-_." or token.isspace():
            expression += "[-_.]"
        else:
            expression += "[-_.]*" + translate(token).removesuffix(r"\Z").removesuffix(r"\z")
    return re.compile(expression + "[-_.]*", re.IGNORECASE)


def _count_edits(first: str, second: str) -> int:
    """Count insertions, deletions, substitutions and transpositions (optimal string alignment distance)."""
    rows = [list(range(len(second) + 1))]
    for i, letter in enumerate(first, 1):
        row = [i]
        for j, other in enumerate(second, 1):
            cost = min(rows[-1][j] + 1, row[-1] + 1, rows[-1][j - 1] + (letter != other))
            if i > 1 and j > 1 and letter == second[j - 2] and other == first[i - 2]:
                cost = min(cost, rows[-2][j - 2] + 1)
            row.append(cost)
        rows.append(row)
    return rows[-1][-1]
