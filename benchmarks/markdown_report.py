"""Render tables as Markdown, and write them between a page's `<!-- NAME -->` and `<!-- /NAME -->` markers."""

import os
import platform
import re
import statistics
import subprocess
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.rows import SKILLQ_COLUMN, Cell, Row, Table

_PACKAGES = ["Celery", "Dramatiq", "Huey", "Taskiq", "DBOS"]


def render_blocks(tables: list[Table]) -> dict[str, str]:
    """Return Markdown by marker name. Rows with several peers also get a NAME-peers table with each peer's figure."""
    blocks_by_marker = {}
    for table in tables:
        blocks_by_marker[table.name] = (
            _render_ratio_table(table.rows) if table.layout == "ratios" else _render_column_table(table.rows)
        )
        if table.layout == "ratios" and (contested := [row for row in table.rows if len(row.cells) > 2]):
            blocks_by_marker[f"{table.name}-peers"] = _render_column_table(contested)
    return blocks_by_marker


def render_headlines(rows: list[Row]) -> str:
    """Return the README's summary table of `rows`."""
    return _render_table(
        ["Work", "Best peer", "Its figure", SKILLQ_COLUMN, "Ratio"],
        [_build_ratio_row(row)[:5] for row in rows],
        text_column_count=2,
    )


def rewrite_page(page: Path, blocks: dict[str, str]) -> None:
    text = page.read_text()
    for name, block in blocks.items():
        before, opening, rest = text.partition(f"<!-- {name} -->\n")
        _, closing, after = rest.partition(f"<!-- /{name} -->\n")
        if not closing:
            raise ValueError(f"{page} needs the lines <!-- {name} --> and <!-- /{name} -->.")
        text = f"{before}{opening}\n{block}\n\n{closing}{after}"
    page.write_text(text)


def describe_machine(rounds: int, seconds: float) -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    redis = re.findall(r"v=(\S+)", subprocess.check_output(["redis-server", "--version"], text=True))[0]
    versions = [
        f"Linux {platform.release().partition('-')[0]}",
        f"Python {platform.python_version()}",
        f"Redis {redis}",
    ]
    versions += [
        f"{name} {distribution.version}"
        for name in _PACKAGES
        for distribution in [*metadata.distributions(name=name)][:1]
    ]
    return (
        f"Measured with `--rounds {rounds} --seconds {seconds:g}` on {len(os.sched_getaffinity(0))} cores ({names[0]}) "
        f"and {psutil.virtual_memory().total / 2**30:.0f} GB of memory.\n{', '.join(versions)}."
    )


def is_met(row: Row) -> bool:
    return _compute_shortfall(row) <= 0


def _compute_shortfall(row: Row) -> float:
    """Return by which fraction `row` misses its target; zero or less if the target is met."""
    reached = statistics.median(row.ratios or row.cells[SKILLQ_COLUMN].figures)
    return 1 - reached / row.at_least if row.at_least else reached / row.at_most - 1 if row.at_most else 0


def _render_ratio_table(rows: list[Row]) -> str:
    head = ["Work", "Against", "Its figure", SKILLQ_COLUMN, "Ratio", "Worst round", "Target", "Met"]
    width = len(head) if any(row.at_least or row.at_most for row in rows) else len(head) - 2
    return _render_table(head[:width], [_build_ratio_row(row)[:width] for row in rows], text_column_count=2)


def _build_ratio_row(row: Row) -> list[str]:
    line = [
        row.name,
        row.best_peer or "",
        _format_figure(row.cells.get(row.best_peer or "")),
        _format_figure(row.cells[SKILLQ_COLUMN]),
    ]
    worst = max if row.at_most else min
    line += [_format_ratio(statistics.median(row.ratios)), _format_ratio(worst(row.ratios))] if row.ratios else ["", ""]
    absolute = row.at_most is not None and len(row.cells) == 1
    target = f"{row.at_least:g}x" if row.at_least else f"within {row.at_most or 0:,g}{'' if absolute else 'x'}"
    if any(cell.error for cell in row.cells.values()):
        return [*line, target, "failed"]
    if not (row.cells[SKILLQ_COLUMN].figures if absolute else row.ratios):
        return [*line, target, ""]
    missed = f"no, {max(_compute_shortfall(row), 0.01):.0%} {'short' if row.at_least else 'over'}"
    return [*line, target, "yes" if is_met(row) else missed]


def _render_column_table(rows: list[Row]) -> str:
    fullest_first = sorted(rows, key=lambda row: -len(row.cells))
    names = list(dict.fromkeys(name for row in fullest_first for name in row.cells))
    lines = [[row.name, *(_format_figure(row.cells.get(name)) for name in names)] for row in rows]
    return _render_table(["Work", *names], lines, text_column_count=1)


def _render_table(head: list[str], lines: list[list[str]], text_column_count: int) -> str:
    """Return a Markdown table whose columns after the first `text_column_count` are right-aligned."""
    first, *rest = (f"| {' | '.join(line)} |" for line in [head, *lines])
    return "\n".join([first, "|" + "---|" * text_column_count + "--:|" * (len(head) - text_column_count), *rest])


def _format_figure(cell: Cell | None) -> str:
    if cell is None or (figure := cell.figure) is None:
        return "failed" if cell and cell.error else ""
    return f"{figure:,.{0 if figure >= 100 else 1 if figure >= 10 else 2}f}"


def _format_ratio(ratio: float) -> str:
    return f"{ratio:.{1 if ratio >= 2 else 2}f}x"
