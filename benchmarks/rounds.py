"""Run a table's measurements. One system runs at a time, and a failure affects only its own cells."""

import contextlib
import signal
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rows import Cell, Measure, Table, TargetFactory

_START_SECONDS, _MEASURE_SECONDS = 90, 240


def measure_table(table: Table, rounds: int, seconds: float) -> None:
    started_at = time.monotonic()
    for number in range(1 if table.once else rounds):
        factories = list(_group_by_factory(table).items())
        # Alternate the order, so that drift in machine speed favors no system.
        for target_factory, measures in reversed(factories) if number % 2 else factories:
            while measures:
                _run_measures(target_factory, measures, seconds)
    print(f"{table.name} took {time.monotonic() - started_at:.0f} s", file=sys.stderr)


def _group_by_factory(table: Table) -> dict[TargetFactory, dict[Measure, list[Cell]]]:
    factories: dict[TargetFactory, dict[Measure, list[Cell]]] = defaultdict(lambda: defaultdict(list))
    for row in table.rows:
        for cell in row.cells.values():
            if not cell.error:
                factories[cell.target_factory][cell.measure].append(cell)
    return factories


def _run_measures(target_factory: TargetFactory, measures: dict[Measure, list[Cell]], seconds: float) -> None:
    """Start `target_factory` and pop and run `measures` until one fails. The rest then need a new target."""
    affected_cells = [cell for cells in measures.values() for cell in cells]
    try:
        with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
            with _limit_duration(_START_SECONDS):
                target = stack.enter_context(target_factory(Path(directory)))
            for measure in list(measures):
                affected_cells = measures.pop(measure)
                with _limit_duration(_MEASURE_SECONDS + 10 * seconds):
                    figures = measure(target, seconds)
                for cell in affected_cells:
                    cell.figures.append(figures[cell.key] if isinstance(figures, dict) else figures)
    except Exception as error:
        traceback.print_exc()
        for cell in affected_cells:
            cell.error = f"{type(error).__name__}: {str(error).strip():.300}"
            measures.pop(cell.measure, None)


@contextlib.contextmanager
def _limit_duration(seconds: float) -> Iterator[None]:
    def raise_timeout(*_: object) -> None:
        raise RuntimeError(f"no end after {seconds:.0f} s")  # Clients would retry a TimeoutError.

    signal.signal(signal.SIGALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
