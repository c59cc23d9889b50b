"""A backlog of a million trivial jobs: submit rate, drain rate, and the latency of an urgent job."""

import json
import time
import uuid
from collections.abc import Callable
from typing import Any

from benchmarks import skillq_target, workloads
from benchmarks.interfaces import via_interface
from benchmarks.peers import with_celery
from benchmarks.rows import Cell, Row, Table
from benchmarks.timing import measure_latency

JOBS = 1_000_000
_BATCH = [workloads.make_add_call(n) for n in range(1000)]
_INTERFACES = ("Python", "Python, async", "CLI", "HTTP")  # MCP's tools take no priority.
_URGENT = measure_latency(workloads.make_add_call)

BatchWaiter = Callable[[], Any]
"""Waits for the last job of a batch and returns its result."""


def _measure_skillq(target: skillq_target.SkillqTarget, seconds: float) -> dict[str, float]:
    started_at = time.perf_counter()
    waiters = [target.enqueue_calls(_BATCH) for _ in range(JOBS // len(_BATCH))]
    figures = {"submit": JOBS / (time.perf_counter() - started_at)}
    target.scale_workers(1)
    figures["drain"], target.priority = _measure_drain_rate(waiters, seconds), 0
    return figures | {name: _get_p50(via_interface(name, _URGENT)(target, seconds)) for name in _INTERFACES}


def _measure_celery(target: with_celery.CeleryTarget, seconds: float) -> dict[str, float]:
    """Measure Celery. Sending every task would take many minutes, so most are message copies with new ids."""
    target.priority, waiters = 6, []
    for _ in range(JOBS // len(_BATCH)):
        waiters.append(target.enqueue_calls(_BATCH[-1:]))
        (queue,) = target.redis.keys("celery*")
        message = target.redis.lindex(queue, 0)
        fields = json.loads(message)
        message = message.replace(fields["properties"]["delivery_tag"], old := fields["headers"]["id"])
        target.redis.lpush(queue, *(message.replace(old, str(uuid.uuid4())) for _ in _BATCH[1:]))
    started_at = time.perf_counter()
    target.enqueue_calls(_BATCH)
    figures = {"submit": len(_BATCH) / (time.perf_counter() - started_at)}
    target.add_worker(prefetch=1)  # As its guide advises where priorities matter.
    figures["drain"], target.priority = _measure_drain_rate(waiters, seconds), 0
    return figures | {"urgent": _get_p50(_URGENT(target, seconds))}


def _measure_drain_rate(waiters: list[BatchWaiter], seconds: float) -> float:
    """Return the jobs per second at the head of the queue, measured for twice `seconds`."""
    assert waiters[0]() == _BATCH[-1].expected
    started_at = time.perf_counter()
    for batches, wait_for_batch in enumerate(waiters[1:], 1):
        assert wait_for_batch() == _BATCH[-1].expected
        if (elapsed_s := time.perf_counter() - started_at) > 2 * seconds:
            return batches * len(_BATCH) / elapsed_s
    raise AssertionError("The backlog is gone. Give fewer seconds.")


def _get_p50(figures: Any) -> float:
    return float(figures["p50"])


def _build_row(name: str, keys: dict[str, str], peer_key: str) -> Row:
    cells = {column: Cell(skillq_target.start_idle, _measure_skillq, key) for column, key in keys.items()}
    return Row(name, cells | {"Celery": Cell(with_celery.start_without_worker, _measure_celery, peer_key, peer=True)})


BACKLOG = Table(
    "backlog",
    "columns",
    [
        _build_row("Submitting in bulk, jobs/s", {"Python": "submit"}, "submit"),
        _build_row("Draining, jobs/s", {"Python": "drain"}, "drain"),
        _build_row("An urgent job, p50 ms", {name: name for name in _INTERFACES}, "urgent"),
    ],
    once=True,
)
