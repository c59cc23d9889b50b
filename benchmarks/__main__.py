"""Benchmark skillq and its peers, and write the tables and the chart of docs/performance.md."""

import argparse
import compileall
import signal
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path

from benchmarks import markdown_report, rounds
from benchmarks.rows import Table
from benchmarks.tables import TABLES
from benchmarks.tables.targets import HEADLINES, TARGETS

ROOT = Path(__file__).parents[1]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument(
        "--only",
        metavar="TEXT",
        action="append",
        help=f"the rows whose 'TABLE: ROW' contains this; may be repeated. Tables: {', '.join(t.name for t in TABLES)}",
    )
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--rounds", type=int, default=3, help="for the tables with ratios (default: 3)")
    parser.add_argument("--seconds", type=float, default=1, help="for each figure in each round (default: 1)")
    parser.add_argument("--page", type=Path, help="write into this page. Otherwise --only and --alone write nothing")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds <= 0:
        parser.error("--rounds and --seconds must be above zero")
    if not select_tables(args.only, args.alone):
        parser.error("no row contains that text")
    return args


def select_tables(only: list[str] | None, alone: bool) -> list[Table]:
    selected_tables = []
    for table in TABLES:
        rows = [
            replace(row, cells={name: cell for name, cell in row.cells.items() if not (alone and cell.peer)})
            for row in table.rows
            if not only or any(text.lower() in f"{table.name}: {row.name}".lower() for text in only)
        ]
        selected_tables += [replace(table, rows=rows)] if rows else []
    return selected_tables


def main() -> int:
    args = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up servers and directories on SIGTERM.
    tables, is_full_run = select_tables(args.only, args.alone), not (args.only or args.alone)
    # A sandbox cannot write bytecode, so without this Celery's would compile pandas on every call.
    for code in (sysconfig.get_path("purelib"), ROOT / "benchmarks", *ROOT.glob("*/skillq*")):
        compileall.compile_dir(code, quiet=2)
    for table in tables:
        rounds.measure_table(table, args.rounds, args.seconds)
        for name, block in markdown_report.render_blocks([table]).items():
            print(f"\n{name}\n\n{block}", flush=True)
    if target := args.page or (is_full_run and ROOT / "docs" / "performance.md"):
        markdown_report.rewrite_page(
            target,
            markdown_report.render_blocks(tables)
            | {"machine": markdown_report.describe_machine(args.rounds, args.seconds)},
        )
        if is_full_run:
            from benchmarks import chart  # Only this needs matplotlib.

            chart.draw_chart(TARGETS.rows, target.with_suffix(".svg"))
            markdown_report.rewrite_page(ROOT / "README.md", {"headlines": markdown_report.render_headlines(HEADLINES)})
    failures = [
        f"Failed: {table.name}: {row.name} ({name}): {cell.error}"
        for table in tables
        for row in table.rows
        for name, cell in row.cells.items()
        if cell.error
    ]
    print(*failures, sep="\n", file=sys.stderr)
    return 1 if failures else 0


sys.exit(main())
