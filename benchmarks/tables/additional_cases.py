"""Additional comparisons with stock Celery, and the cost of recording."""

import functools

from benchmarks import skillq_target, workloads
from benchmarks.interfaces import via_interface
from benchmarks.peers import with_celery
from benchmarks.rows import SKILLQ_COLUMN, Cell, Measure, Row, Table, TargetFactory
from benchmarks.tables.targets import LIGHT, MAP, SANDBOXES, SUBMIT, build_cells
from benchmarks.timing import Target, measure_latency, measure_rate, time_one_call

CELERY: dict[str, TargetFactory] = {"Celery": with_celery.start}
FASTAPI: dict[str, TargetFactory] = {"FastAPI + Celery": with_celery.start}
CHORD: dict[str, TargetFactory] = {"Celery chord": with_celery.start}


def _create_fan_out_measure(items: int) -> Measure:
    def measure_fan_out(caller: Target, _: float) -> float:
        time_one_call(caller, workloads.make_fan_out_call(10))
        return items / time_one_call(caller, workloads.make_fan_out_call(items))

    return measure_fan_out


_GATHERED = build_cells(CELERY, SUBMIT) | {
    SKILLQ_COLUMN: Cell(skillq_target.start, via_interface("Python, async", SUBMIT))
}

ADDITIONAL_CASES = Table(
    "narrower",
    "ratios",
    [
        Row(
            "Sandboxed skill on 20,000 rows, jobs/s",
            build_cells(SANDBOXES, measure_rate(workloads.make_light_large_call)),
        ),
        Row(
            "Python script with argv and stdin, p50 ms",
            build_cells(SANDBOXES, measure_latency(workloads.make_script_call), "p50"),
        ),
        Row("`AsyncClient.run` gathered, jobs/s", _GATHERED),
        Row(
            "HTTP, 64 connections, requests/s",
            build_cells(FASTAPI, via_interface("HTTP", measure_rate(workloads.make_add_call, min_count=200))),
        ),
        Row(
            "HTTP, one connection, p50 ms",
            build_cells(FASTAPI, via_interface("HTTP", measure_latency(workloads.make_add_call)), "p50"),
        ),
        Row("Fan-out over 1,000 items, items/s", build_cells(CHORD, _create_fan_out_measure(1000))),
    ],
)

_OFF = functools.partial(skillq_target.start, toml="recording = false")

RECORDING = Table(
    "recording",
    "ratios",
    [
        Row(
            name,
            {
                SKILLQ_COLUMN: Cell(skillq_target.start, measure),
                "`recording = false`": Cell(_OFF, measure),
            },
            at_least=0.85,
        )
        for name, measure in {
            "Trivial function through `map`, jobs/s": MAP,
            "Trivial function, a `submit` for each, jobs/s": SUBMIT,
            "Sandboxed json/re/csv skill, jobs/s": LIGHT,
        }.items()
    ],
)
