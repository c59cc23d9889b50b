"""A table whose cells are still the text that was saved."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

ABOVE_HEADER = "above the header"

_MAX_EXCERPT_LENGTH = 120
_MAX_SUMMARIZED_LINES = 10


@dataclass(frozen=True)
class ExcludedRow:
    """A non-empty row of the file that is neither the header nor a row of the table."""

    line: int
    """The line of a CSV file or the row of a sheet, from 1."""
    reason: str
    text: str
    file: str


@dataclass
class Table:
    columns: list[str]
    rows: list[list[str]]
    """Each as long as `columns`."""
    separator: str = ""
    numbers: set[str] = field(default_factory=set)
    """The texts of cells that the file itself marked as numbers. Their decimal mark is a point."""
    name: str = ""
    """The name of the file, for messages."""
    line_numbers: Sequence[int] = ()
    """The line on which each row starts. Empty if the rows did not come from lines."""
    excluded_rows: list[ExcludedRow] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    """Messages about rows that were kept although they may not be data."""

    def with_rows(self, rows: list[list[str]]) -> "Table":
        return replace(self, rows=rows, line_numbers=())

    def list_warnings(self) -> list[str]:
        """Return `warnings`, after a sentence that names the lines excluded below the header, if there are any."""
        lines = [row.line for row in self.excluded_rows if row.reason != ABOVE_HEADER]
        if not lines:
            return list(self.warnings)
        return [f"Excluded as not data: {format_lines(lines, _MAX_SUMMARIZED_LINES)} of {self.name}.", *self.warnings]

    def describe_location(self, row_index: int) -> str:
        """Return text such as "line 7 of bank.csv", or "row 6" if line numbers are unknown."""
        has_lines = len(self.line_numbers) == len(self.rows)
        location = f"line {self.line_numbers[row_index]}" if has_lines else f"row {row_index + 1}"
        return f"{location} of {self.name}" if self.name else location


def format_excerpt(cells: Sequence[str]) -> str:
    """Join the non-empty cells of a row for a message."""
    text = " | ".join(filter(None, cells))
    return text if len(text) <= _MAX_EXCERPT_LENGTH else text[:_MAX_EXCERPT_LENGTH] + "…"


def format_lines(lines: Sequence[int], max_count: int) -> str:
    """Return text such as "line 5" or "lines 5, 9 and 3 more", which lists at most `max_count` of `lines`."""
    listed = ", ".join(map(str, lines[:max_count]))
    if len(lines) > max_count:
        listed += f" and {len(lines) - max_count:,} more"
    return f"lines {listed}" if len(lines) > 1 else f"line {listed}"
