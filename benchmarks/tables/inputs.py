"""Each interface, on large and awkward inputs."""

import contextlib
import functools
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import skillq_target, workloads
from benchmarks.interfaces import INTERFACES, via_interface
from benchmarks.peers import with_celery
from benchmarks.rows import Cell, Measure, Row, Table, TargetFactory
from benchmarks.timing import measure_latency, measure_rate, time_calls

_SLOW = workloads.make_sleep_call(0.3)(0)._replace(domain="slow")
_SLOW_JOBS = 1000


def build_interface_row(
    name: str,
    factories: tuple[TargetFactory, TargetFactory | None],
    measure: Measure,
    key: str = "",
    without: tuple[str, ...] = (),
) -> Row:
    """Build a row with a cell for each interface. `factories` are skillq's and Celery's."""
    cells = {
        interface: Cell(factories[0], via_interface(interface, measure), key)
        for interface in INTERFACES
        if interface not in without
    }
    return Row(name, cells | ({"Celery": Cell(factories[1], measure, key, peer=True)} if factories[1] else {}))


def _create_factories(**options: int) -> tuple[TargetFactory, TargetFactory]:
    """Return new factory objects, so that a row with large inputs shares no system with other rows."""
    return functools.partial(skillq_target.start, **options), functools.partial(with_celery.start, **options)


def _measure_copy_ms(caller: Any, _: float) -> float:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for size in (1000, 100_000_000):  # The first warms up.
            (directory / "in").write_bytes(content := random.randbytes(size))
            (directory / "out").unlink(missing_ok=True)
            started_at = time.perf_counter()
            caller.copy_file(directory / "in", directory)
            elapsed_s = time.perf_counter() - started_at
            assert (directory / "out").read_bytes() == content[::-1]
    return elapsed_s * 1000


@contextlib.contextmanager
def _start_skillq_spread(directory: Path) -> Iterator[skillq_target.SkillqTarget]:
    with skillq_target.start(directory, copies=workloads.SPREAD) as target:
        time_calls(target.run_in_bulk, [workloads.make_spread_call(n) for n in range(workloads.SPREAD)])
        yield target


@contextlib.contextmanager
def _start_celery_spread(directory: Path) -> Iterator[with_celery.CeleryTarget]:
    with with_celery.start(directory) as target:
        target.add_sandboxed(workloads.write_copies(directory / "copies", workloads.SPREAD))
        yield target


@contextlib.contextmanager
def _start_skillq_mixed(directory: Path) -> Iterator[skillq_target.SkillqTarget]:
    with skillq_target.start(directory) as target:
        time_calls(target.run_in_bulk, [_SLOW] * 4)  # Lets the worker measure the skill's run time.
        target.enqueue_calls([_SLOW] * _SLOW_JOBS)
        yield target


@contextlib.contextmanager
def _start_celery_mixed(directory: Path) -> Iterator[with_celery.CeleryTarget]:
    """Start Celery as its guide advises: one queue and one single-process worker for each kind of task."""
    with with_celery.start_without_worker(directory) as target:
        target.add_worker(processes=1)
        target.add_worker(["slow"], processes=1, prefetch=1)
        target.run_one(_SLOW)
        target.enqueue_calls([_SLOW] * _SLOW_JOBS)
        yield target


_PLAIN, _SPREAD, _MIXED = (
    _create_factories(),
    (_start_skillq_spread, _start_celery_spread),
    (_start_skillq_mixed, _start_celery_mixed),
)
_OWN_SKILLS = 10  # Those in functions.py and skills/, and the two workflows.
_FIFTY = _create_factories(domains=50)

INPUTS = Table(
    "inputs",
    "columns",
    [
        build_interface_row(
            "1 KB in and out, p50 ms",
            _PLAIN,
            measure_latency(workloads.make_echo_call(1000), duration_factor=0.5),
            "p50",
        ),
        build_interface_row(
            "1 KB in and out, jobs/s", _PLAIN, measure_rate(workloads.make_echo_call(1000), min_count=100)
        ),
        build_interface_row(
            "5 MB in and out, p50 ms",
            _create_factories(),
            measure_latency(workloads.make_echo_call(5_000_000), duration_factor=0.5),
            "p50",
        ),
        build_interface_row(
            "A 100 MB file in and out, ms",
            (_create_factories()[0], None),
            _measure_copy_ms,
            without=("MCP", "MCP on stdio"),
        ),
        build_interface_row(
            "A sandboxed pandas skill, p50 ms",
            _PLAIN,
            measure_latency(workloads.make_pandas_call, duration_factor=0.5),
            "p50",
        ),
        build_interface_row(
            "A skill's script, p50 ms", _PLAIN, measure_latency(workloads.make_script_call, duration_factor=0.5), "p50"
        ),
        build_interface_row(
            f"A workflow of {workloads.STEPS} steps, p50 ms",
            _PLAIN,
            measure_latency(workloads.make_sequence_call, duration_factor=0.5),
            "p50",
        ),
        build_interface_row(
            "10 skills in 1 domain, p50 ms",
            _PLAIN,
            measure_latency(workloads.make_add_call, duration_factor=0.5),
            "p50",
        ),
        build_interface_row(
            "10,000 skills, p50 ms",
            _create_factories(copies=10_000 - _OWN_SKILLS),
            measure_latency(workloads.make_add_call, duration_factor=0.5),
            "p50",
        ),
        build_interface_row(
            "Calls over 50 domains, p50 ms",
            _FIFTY,
            measure_latency(workloads.make_domain_calls(50), duration_factor=0.7),
            "p50",
        ),
        build_interface_row(
            "Calls in 1 domain, each sent alone, jobs/s",
            _PLAIN,
            measure_rate(workloads.make_add_call, "run_individually"),
        ),
        build_interface_row(
            "Calls over 50 domains, each sent alone, jobs/s",
            _FIFTY,
            measure_rate(workloads.make_domain_calls(50), "run_individually"),
        ),
        build_interface_row(
            "Calls over 200 sandboxed skills, p50 ms",
            _SPREAD,
            measure_latency(workloads.make_spread_call, duration_factor=0.7),
            "p50",
        ),
        build_interface_row(
            "Calls over 200 sandboxed skills, jobs/s", _SPREAD, measure_rate(workloads.make_spread_call)
        ),
        build_interface_row(
            "A quick job among slow ones, p50 ms", _MIXED, measure_latency(workloads.make_add_call), "p50"
        ),
    ],
    once=True,
)
