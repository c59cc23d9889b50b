"""Capacity: scaling with workers, the Redis cost of a job, and large fan-outs."""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import skillq_target, workloads
from benchmarks.peers import with_celery
from benchmarks.rows import Cell, Measure, Row, Table
from benchmarks.skillq_target import SLOTS, SkillqTarget
from benchmarks.timing import Target, measure_rate, time_calls, time_one_call

_SLEEP_SECONDS = 0.05


def _read_redis_usage(target: SkillqTarget) -> tuple[float, int]:
    """Return the CPU seconds of Redis, and its used bytes excluding buffers."""
    info = target.redis.info()
    stored = info["used_memory"] - info["mem_not_counted_for_evict"] - info["mem_clients_normal"]
    return info["used_cpu_user"] + info["used_cpu_sys"], stored


def measure_queued_bytes(target: SkillqTarget, _: float) -> float:
    calls, before = [workloads.make_add_call(n) for n in range(5000)], _read_redis_usage(target)[1]
    for call in calls:
        target.client.submit(call.skill, call.job_input)
    inputs = sum(len(json.dumps(call.job_input, separators=(",", ":"))) for call in calls)
    return (_read_redis_usage(target)[1] - before - inputs) / len(calls)


def _measure_with_workers(count: int) -> Measure:
    def run_measure(target: SkillqTarget, seconds: float) -> dict[str, float]:
        target.scale_workers(count)
        jobs_per_s = measure_rate(workloads.make_sleep_call(_SLEEP_SECONDS), min_count=4 * SLOTS * count)(
            target, seconds
        )
        assert isinstance(jobs_per_s, float)
        return {
            "Jobs/s": jobs_per_s,
            "Per cent of the slots' limit": 100 * jobs_per_s * _SLEEP_SECONDS / (SLOTS * count),
        }

    return run_measure


def _measure_redis_cost(make_call: workloads.CallFactory, count: int, in_bulk: bool, jobs_each: int = 1) -> Measure:
    def run_measure(target: SkillqTarget, _: float) -> dict[str, float]:
        run: Callable[..., Any] = target.run_in_bulk if in_bulk else lambda calls: [*map(target.run_one, calls)]
        time_calls(run, [make_call(n) for n in range(10)])
        before = _read_redis_usage(target)
        time_calls(run, [make_call(n) for n in range(count)])
        cpu_seconds, stored = (
            (new - old) / (count * jobs_each) for old, new in zip(before, _read_redis_usage(target), strict=True)
        )
        return {"CPU, µs": cpu_seconds * 1e6, "Jobs/s that fill a core": 1 / cpu_seconds, "Bytes kept": stored}

    return run_measure


def _measure_fan_out(items: int) -> Measure:
    def run_measure(target: SkillqTarget, _: float) -> dict[str, float]:
        time_one_call(target, workloads.make_fan_out_call(10))
        redis_before, worker_before = target.redis.info()["used_memory"], _read_peak_mb(target)
        seconds = time_one_call(target, workloads.make_fan_out_call(items))
        return {
            "Seconds": seconds,
            "Redis grows by, MB": (target.redis.info()["used_memory_peak"] - redis_before) / 2**20,
            "The worker's peak grows by, MB": _read_peak_mb(target) - worker_before,
        }

    return run_measure


def _build_chord_cell(items: int) -> Cell:
    def run_measure(caller: Target, _: float) -> float:
        time_one_call(caller, workloads.make_fan_out_call(10))
        return time_one_call(caller, workloads.make_fan_out_call(items))

    return Cell(with_celery.start, run_measure, peer=True)


def _read_peak_mb(target: SkillqTarget) -> float:
    return int(Path(f"/proc/{target.workers[0].pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _build_table(name: str, columns: list[str], measures: dict[str, Measure], fresh: bool = True) -> Table:
    """Build a table with a row for each of `measures`. With `fresh`, each row gets its own Redis and worker."""
    rows = []
    for label, measure in measures.items():
        target_factory = functools.partial(skillq_target.start) if fresh else skillq_target.start
        rows.append(Row(label, {column: Cell(target_factory, measure, column) for column in columns}))
    return Table(name, "columns", rows, once=True)


WORKERS = _build_table(
    "workers",
    ["Jobs/s", "Per cent of the slots' limit"],
    {f"{count} worker{'s' * (count > 1)}": _measure_with_workers(count) for count in (1, 2, 4, 8)},
    fresh=False,
)
REDIS = _build_table(
    "redis",
    ["CPU, µs", "Jobs/s that fill a core", "Bytes kept"],
    {
        "A function, one call after another": _measure_redis_cost(workloads.make_add_call, 2000, in_bulk=False),
        "A function through `map`": _measure_redis_cost(workloads.make_add_call, 10_000, in_bulk=True),
        "A sandboxed skill through `map`": _measure_redis_cost(workloads.make_light_call, 600, in_bulk=True),
        "A workflow step": _measure_redis_cost(
            workloads.make_sequence_call, 40, in_bulk=False, jobs_each=workloads.STEPS
        ),
    },
)
FAN_OUT = _build_table(
    "fan-out",
    ["Seconds", "Redis grows by, MB", "The worker's peak grows by, MB"],
    {f"{items:,} items": _measure_fan_out(items) for items in (1000, 10_000, 100_000)},
)
for row, items in zip(FAN_OUT.rows, (1000, 10_000), strict=False):
    row.cells["A Celery chord, seconds"] = _build_chord_cell(items)
