"""Find the header: the row above the block of rows that agree in width and column types."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from skillq.errors import SkillError
from skillq.tables.cells import DATE, EMPTY, NUMBER, TEXT, classify_row, count_filled, get_typed_indexes, holds_data
from skillq.tables.table import Table

SET_HEADER_ROW = "Set header_row to the header's number among the rows that are not empty, or to 0 if there is none."
SAMPLE_ROW_COUNT = 60

_MAX_SCANNED_ROWS = 5000  # For each number of filled cells. Lines of plain text do not count.
_PROSE = re.compile(r"\d|[:.\uff1a\u3002]$")


class _Row(NamedTuple):
    position: int
    cells: list[str]
    signature: str
    follows_gap: bool
    """An empty line or a row with a single cell precedes it."""


@dataclass
class Block:
    """Consecutive rows that hold numbers or dates, and the rows of text above them."""

    text_rows: list[_Row]
    first_row: _Row
    signatures: Counter[str] = field(default_factory=Counter)

    @property
    def signature(self) -> str:
        """The most typical signature. Rows with a date and an amount outweigh a footer of any length."""
        return max(self.signatures, key=lambda key: (_is_transaction(key), self.signatures[key], len(key)))

    @property
    def row_count(self) -> int:
        signature = self.signature
        return sum(count for other, count in self.signatures.items() if _signatures_agree(other, signature))

    @property
    def is_key_value_list(self) -> bool:
        return self.signature in (TEXT + NUMBER, TEXT + DATE)

    @property
    def has_transactions(self) -> bool:
        return _is_transaction(self.signature)

    @cached_property
    def header(self) -> _Row | None:
        """Read this only once the block is complete."""
        signature = self.signature
        typed_indexes = get_typed_indexes(signature)

        def rank_row(row: _Row) -> tuple[int, int, bool]:
            is_dense = 2 * count_filled(row.signature) > len(signature)
            return _count_titles(row, typed_indexes), min(len(row.signature), len(signature)), is_dense

        best_rank = max(map(rank_row, self.text_rows), default=None)
        if best_rank is None or (best_rank[1] < len(signature) and not holds_data(self.first_row.cells)):
            return None  # The first row has years for titles.
        if not best_rank[0] and self.text_rows[-1].position != self.first_row.position - 1:
            return None
        # Of equally good rows the first is the header, and the others may be data with words for numbers.
        header, *later_rows = (row for row in self.text_rows if rank_row(row) == best_rank)
        for row in later_rows:
            is_set_apart = row.follows_gap and not self.first_row.follows_gap and row is later_rows[-1]
            is_prose = any(map(_PROSE.search, header.cells)) or len(header.signature) > len(row.signature)
            if (best_rank[0] > 1 and (row.follows_gap or is_prose)) or (is_set_apart and self.row_count > 1):
                header = row
        return header


def find_blocks(rows: Iterable[list[str]], line_numbers: Iterable[int]) -> list[Block]:
    """Scan `rows` until one block is clearly a table. `rows` has no empty rows."""
    blocks: list[Block] = []
    text_rows: list[_Row] = []
    previous_line = 0
    row_counts_by_width: Counter[int] = Counter()
    for position, (cells, line) in enumerate(zip(rows, line_numbers, strict=False)):
        width = len(cells) - cells.count("")
        if width < 2 or row_counts_by_width[width] >= _MAX_SCANNED_ROWS:
            continue
        row_counts_by_width[width] += 1
        row = _Row(position, cells, classify_row(cells), follows_gap=line > previous_line + 1)
        previous_line = line
        if NUMBER not in row.signature and DATE not in row.signature:
            text_rows.append(row)
            continue
        if not blocks or _starts_block(row, text_rows, blocks[-1]):
            blocks.append(Block(text_rows, row))
        text_rows = []
        blocks[-1].signatures[row.signature] += 1
        if blocks[-1].signatures[row.signature] >= SAMPLE_ROW_COUNT and not blocks[-1].is_key_value_list:
            break
    return blocks


def choose_block(blocks: list[Block]) -> Block:
    return max(blocks, key=lambda block: (block.has_transactions, not block.is_key_value_list, block.row_count))


def find_header(rows: list[list[str]], line_numbers: Sequence[int], name: str) -> int:
    """Return the header's index in `rows`. Raise AMBIGUOUS if the file has two tables of similar weight."""
    blocks = find_blocks(rows, line_numbers)
    if not blocks:
        return find_text_header(rows)
    block = choose_block(blocks)
    if not block.has_transactions and (block.header is None or block.row_count == 1):
        text_header = find_text_header(rows)
        is_wider = len(classify_row(rows[text_header])) > len(block.signature)
        if is_wider or text_header < block.first_row.position:
            return text_header
    if block.header is None:
        signature = block.signature
        positions = range(block.first_row.position, len(rows))
        return next(position for position in positions if len(classify_row(rows[position])) >= len(signature))
    for other in blocks:
        if (
            other is not block
            and other.header
            and other.header.cells != block.header.cells
            and _is_alternative_table(other, block)
        ):
            first, second = sorted([block.header.position, other.header.position])
            message = f"{name} has tables that start on lines {line_numbers[first]} and {line_numbers[second]}."
            raise SkillError("AMBIGUOUS", f"{message} Set header_row to {first + 1} or {second + 1}.")
    # A header that is repeated on every page counts from its first occurrence.
    position = rows.index(block.header.cells)
    is_adjacent = position > 0 and line_numbers[position - 1] == line_numbers[position] - 1
    if is_adjacent and _may_be_real_header(rows[position - 1], block.header.cells, block):
        message = f"Line {line_numbers[position - 1]} or line {line_numbers[position]} of {name} may be the header."
        raise SkillError("AMBIGUOUS", f"{message} Set header_row to {position} or {position + 1}.")
    return position


def find_text_header(rows: list[list[str]]) -> int:
    """Find the header by width alone: rows above it are titles if they are narrower than the table."""
    rows = rows[:_MAX_SCANNED_ROWS]
    widths = list(map(get_width, rows))
    first_wide = next((index for index, width in enumerate(widths) if width > 1), 0)
    counts = Counter(widths[max(first_wide - 1, 0) :][:SAMPLE_ROW_COUNT])
    usual_width = max(counts, key=lambda width: (counts[width], width))
    # With mostly empty last cells the usual row is short, but the header is still the first of the widest.
    start = next(index for index, width in enumerate(widths) if width >= min(max(usual_width, 2), max(counts)))
    if not start:
        return 0
    if usual_width == 1 and start > 3 and counts.total() - counts[1] < 2:
        return 0  # A single column, with a stray cell beside it.
    # In a table of nothing but text, a row that lacks one cell is as likely the header as a title.
    is_nearly_as_wide = 2 <= widths[start - 1] == widths[start] - 1
    if is_nearly_as_wide and not any(map(holds_data, rows[start - 1 : start + SAMPLE_ROW_COUNT])):
        return start - 1
    return start - 1 if holds_data(rows[start]) else start


def get_width(row: list[str]) -> int:
    """Return the number of cells up to the last one that is not empty."""
    width = len(row)
    while width and not row[width - 1]:
        width -= 1
    return width


def check_header(table: Table, header: list[str], line: int) -> None:
    """Raise AMBIGUOUS if `header` looks like data, or the row below it looks like a second header."""
    may_be_data = holds_data(header)
    may_have_second_header = len(table.rows) >= 3 and not any(re.search(r"\d", cell) for cell in table.rows[0])
    if not table.rows or not (may_be_data or may_have_second_header):
        return
    header_signature, *signatures = (
        classify_row(row).ljust(len(header), EMPTY) for row in [header, *table.rows[:SAMPLE_ROW_COUNT]]
    )
    column_classes = {}
    for index, classes in enumerate(zip(*signatures, strict=True)):
        for cell_class in (NUMBER, DATE):
            if classes.count(cell_class) > classes[1:].count(TEXT) + classes.count(
                DATE if cell_class == NUMBER else NUMBER
            ):
                column_classes[index] = cell_class
    if (
        may_be_data
        and column_classes
        and all(header_signature[index] in (cell_class, EMPTY) for index, cell_class in column_classes.items())
    ):
        message = f"Line {line} of {table.name} looks like data, and not like a header."
        raise SkillError("AMBIGUOUS", f"{message} {SET_HEADER_ROW}")
    titled = [index for index in column_classes if signatures[0][index] == TEXT]
    if not may_have_second_header or NUMBER not in map(column_classes.get, titled):
        return
    # One word such as "pending" in an otherwise ordinary row is data.
    if len(titled) > 1 or not all(table.rows[0]) or any(re.search(r"\d|:$", title) for title in header):
        cell = f'"{table.rows[0][titled[0]]}" in {table.describe_location(0)}'
        message = f"{cell} is above a column of numbers or dates, like a second header."
        raise SkillError("AMBIGUOUS", f"{message} {SET_HEADER_ROW}")


def _may_be_real_header(row_above: list[str], header: list[str], block: Block) -> bool:
    """Return whether `header` may be a data row with words for numbers, and `row_above` the header of `block`."""
    if get_width(row_above) != get_width(header) or not all(row_above[1 : get_width(header)]):
        return False
    if holds_data(row_above) or any(cell.endswith((":", "\uff1a")) for cell in row_above):
        return False
    titles = list(filter(None, header))
    return not block.has_transactions or 2 * len(set(titles)) <= len(titles)


def _is_transaction(signature: str) -> bool:
    return DATE in signature and NUMBER in signature


def _signatures_agree(first: str, second: str) -> bool:
    """Return whether two signatures share a number or a date, and neither has a date where the other has text."""
    pairs = set(map(str.__add__, first, second))
    return not pairs.isdisjoint((NUMBER * 2, DATE * 2)) and pairs.isdisjoint((DATE + TEXT, TEXT + DATE))


def _count_titles(row: _Row, typed_indexes: list[int]) -> int:
    return sum(row.signature[index : index + 1] == TEXT for index in typed_indexes)


def _starts_block(row: _Row, text_rows: list[_Row], block: Block) -> bool:
    if not text_rows and row.signature in block.signatures:
        return False
    block_width = max(
        len(other.signature if text_rows else other.cells) for other in [*block.text_rows[-3:], block.first_row]
    )
    agrees = _signatures_agree(row.signature, block.signature)
    if not text_rows:
        return len(row.signature) > block_width and not agrees and not block.has_transactions
    typed_indexes = get_typed_indexes(row.signature)
    header = max(reversed(text_rows), key=lambda text_row: _count_titles(text_row, typed_indexes))
    title_count = _count_titles(header, typed_indexes)
    if not title_count:
        return False
    if not block.text_rows or min(len(header.signature), len(row.signature)) > block_width:
        return not (agrees and row.signature in block.signatures and block.signatures.total() > 1)
    is_set_apart = header.follows_gap and not row.follows_gap
    if block.has_transactions and row.signature in block.signatures:
        return False  # A page header, or a second table with the same column types. The row filter tells which.
    return is_set_apart or (
        title_count > 1 and (not agrees or _is_transaction(row.signature) != block.has_transactions)
    )


def _is_alternative_table(other: Block, block: Block) -> bool:
    """Return whether `other` could be the table that the caller means, rather than a summary of `block`."""
    if other.is_key_value_list and not block.is_key_value_list:
        is_uniform = other.row_count == other.signatures.total()
        return is_uniform and other.row_count > 2 * block.row_count + 10 and not block.has_transactions
    if other.has_transactions:
        return other.row_count > 1 or block.row_count == 1
    return other.row_count >= block.row_count and (not block.has_transactions or other.row_count > block.row_count + 5)
