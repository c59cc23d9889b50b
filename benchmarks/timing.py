"""Latency and throughput measurement. Building inputs and checking results are not timed."""

import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.rows import Measure
from benchmarks.workloads import Call, CallFactory

_GAP_SECONDS = 0.01
_numbers = itertools.count()  # Shared, so that round-robin workloads do not always start with the same skill.


class Target:
    """One interface of one system."""

    def run_one(self, call: Call) -> Any:
        return self.run_individually([call])[0]

    def run_individually(self, calls: list[Call]) -> list[Any]:
        """Submit each of `calls` separately, then return their results."""
        raise NotImplementedError

    def run_in_bulk(self, calls: list[Call]) -> list[Any]:
        """Run `calls` through the fastest API that the system documents."""
        return self.run_individually(calls)


def time_calls(run: Callable[[list[Call]], list[Any]], calls: list[Call]) -> float:
    started_at = time.perf_counter()
    answers = run(calls)
    elapsed_s = time.perf_counter() - started_at
    for call, actual in zip(calls, answers, strict=True):
        assert actual == call.expected, f"{call.skill} gave {actual!r:.300}"
    return elapsed_s


def time_one_call(caller: Target, call: Call) -> float:
    return time_calls(lambda _: [caller.run_one(call)], [call])


def measure_latency(make_call: CallFactory, duration_factor: float = 1, steps: int = 1) -> Measure:
    """Return a measure of `p50` and `p99` latency in ms, with 10 ms between calls."""

    def run_measure(caller: Target, seconds: float) -> dict[str, float]:
        gc.collect()
        time_one_call(caller, make_call(next(_numbers)))
        times: list[float] = []
        until = time.monotonic() + seconds * duration_factor
        while time.monotonic() < until or len(times) < 3:
            call = make_call(next(_numbers))
            time.sleep(_GAP_SECONDS)
            times.append(time_one_call(caller, call) * 1000 / steps)
        return {"p50": statistics.median(times), "p99": sorted(times)[math.ceil(len(times) * 0.99) - 1]}

    return run_measure


def measure_rate(make_call: CallFactory, method_name: str = "run_in_bulk", min_count: int = 4) -> Measure:
    """Return a measure of jobs per second. Batches grow from `min_count` until one takes most of the duration."""

    def run_measure(caller: Target, seconds: float) -> float:
        def time_batch(count: int) -> float:
            calls = [make_call(next(_numbers)) for _ in range(count)]
            gc.collect()  # Do not time the collection of the previous results, which is slow in Celery.
            return time_calls(getattr(caller, method_name), calls)

        time_batch(count := min_count)
        while (elapsed_s := time_batch(count)) < seconds * 0.6:
            count = 2 * math.ceil(count * min(seconds / elapsed_s, 50) / 2)  # Even, for two work processes.
        return count / elapsed_s

    return run_measure
