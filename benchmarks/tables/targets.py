"""skillq's speed targets, measured against the best peer."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import peers, skillq_target, workloads
from benchmarks.interfaces import COMMAND, run_command
from benchmarks.peers import with_celery
from benchmarks.rows import SKILLQ_COLUMN, Cell, Measure, Row, Table, TargetFactory
from benchmarks.tables.capacity import measure_queued_bytes
from benchmarks.timing import Target, measure_latency, measure_rate
from benchmarks.workloads import Call
from tests.harness import build_clean_environment

QUEUES: dict[str, TargetFactory] = {
    "Celery": with_celery.start,
    "Dramatiq": peers.lazy_factory("with_dramatiq"),
    "Huey": peers.lazy_factory("with_huey"),
    "Taskiq": peers.lazy_factory("with_taskiq"),
}
LOW_LATENCY_QUEUES = QUEUES | {"Huey": peers.lazy_factory("with_huey", notify=True)}
SANDBOXES: dict[str, TargetFactory] = {"Celery + bwrap": with_celery.start}
ENGINES: dict[str, TargetFactory] = {"Celery chain": with_celery.start, "DBOS": peers.lazy_factory("with_dbos")}


def build_cells(factories: dict[str, TargetFactory], measure: Measure, key: str = "") -> dict[str, Cell]:
    peer_cells = {name: Cell(target_factory, measure, key, peer=True) for name, target_factory in factories.items()}
    return {SKILLQ_COLUMN: Cell(skillq_target.start, measure, key), **peer_cells}


class Shell(Target):
    """A target whose calls are command lines and whose results are their parsed output."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._environment = directory, build_clean_environment()

    def run_argv(self, *argv: Any) -> str:
        return run_command([*argv], self._directory, self._environment)

    def run_one(self, call: Call) -> Any:
        return call.job_input["read"](self.run_argv(*call.job_input["argv"]))


@contextlib.contextmanager
def start_local_stack(directory: Path) -> Iterator[Shell]:
    shell = Shell(directory)
    shell.run_argv(COMMAND, "init")
    try:
        yield shell
    finally:
        shell.run_argv(COMMAND, "down")


def _build_command_cells(call: Call) -> dict[str, Cell]:
    measure = measure_latency(lambda _: call)
    return {
        SKILLQ_COLUMN: Cell(start_local_stack, measure, "p50"),
        "`python -c pass`": Cell(start_local_stack, _PASS, "p50"),
    }


_PASS = measure_latency(
    lambda _: Call("python", {"argv": [sys.executable, "-c", "pass"], "read": str}, ""), duration_factor=0.5
)
_HELP = Call("help", {"argv": [COMMAND, "--help"], "read": lambda text: "usage: skillq" in text}, True)
_COUNT = [COMMAND, "run", "text.count", "-p", "text=a a"]
_RUN = Call("run", {"argv": _COUNT, "read": json.loads}, {"words": 2, "top": {"a": 2}})
_ONE = measure_latency(workloads.make_add_call, duration_factor=3)

MAP, SUBMIT = (
    measure_rate(workloads.make_add_call, min_count=300),
    measure_rate(workloads.make_add_call, "run_individually", min_count=300),
)
LIGHT = measure_rate(workloads.make_light_call, min_count=10)

TARGETS = Table(
    "targets",
    "ratios",
    [
        Row("Trivial function through `map`, jobs/s", build_cells(QUEUES, MAP), at_least=3),
        Row("Trivial function, a `submit` for each, jobs/s", build_cells(QUEUES, SUBMIT), at_least=1.5),
        Row("One function job, p50 ms", build_cells(LOW_LATENCY_QUEUES, _ONE, "p50"), against=("Celery",), at_least=2),
        Row("One function job, p99 ms", build_cells(LOW_LATENCY_QUEUES, _ONE, "p99"), against=("Celery",), at_least=2),
        Row(
            "Sandboxed json/re/csv skill, p50 ms",
            build_cells(SANDBOXES, measure_latency(workloads.make_light_call), "p50"),
            at_least=10,
        ),
        Row("Sandboxed json/re/csv skill, jobs/s", build_cells(SANDBOXES, LIGHT), at_least=5),
        Row(
            "Sandboxed pandas skill, jobs/s",
            build_cells(SANDBOXES, measure_rate(workloads.make_pandas_call)),
            at_least=20,
        ),
        Row(
            "A workflow step, p50 ms",
            build_cells(ENGINES, measure_latency(workloads.make_sequence_call, steps=workloads.STEPS), "p50"),
            at_least=3,
        ),
        Row("`skillq --help`, p50 ms", _build_command_cells(_HELP), at_most=6),
        Row("`skillq run` on a warm local stack, p50 ms", _build_command_cells(_RUN), at_most=15),
        Row(
            "A queued job beside its input, bytes of Redis",
            {SKILLQ_COLUMN: Cell(skillq_target.start_idle, measure_queued_bytes)},
            at_most=1500,
        ),
    ],
)
HEADLINES = [row for row in TARGETS.rows if row.at_least and not row.against]
