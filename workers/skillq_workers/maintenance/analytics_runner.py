"""Evaluate canaries and tuning experiments, and profile inputs. It is safe for all workers to do this concurrently."""

import time

from skillq.analytics import input_profiling, tuning
from skillq.log_formatting import log_event
from skillq.releases import canary_analysis
from skillq_workers.worker_context import WorkerContext

_MIN_ANALYSIS_INTERVAL_S = 1
_ANALYSIS_DUTY_CYCLE = 0.02
"""The largest fraction of the time that tuning and profiling may take."""


class AnalyticsRunner:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._next_analysis_at = 0.0

    def run_once(self) -> None:
        worker = self._worker
        started_at = time.monotonic()
        evaluate_canaries(worker)
        if started_at < self._next_analysis_at:
            return
        if "tuning" in worker.pending_maintenance:
            worker.try_operation(tuning.conclude_experiments())
        if "profiling" in worker.pending_maintenance:
            worker.try_operation(input_profiling.profile_next_version())
        duration_s = time.monotonic() - started_at
        self._next_analysis_at = started_at + max(_MIN_ANALYSIS_INTERVAL_S, duration_s / _ANALYSIS_DUTY_CYCLE)


def evaluate_canaries(worker: WorkerContext) -> None:
    """If any canary is running, evaluate all of them and log each decision."""
    if "trials" not in worker.pending_maintenance:  # The Redis key that lists the canaries.
        return
    decisions = worker.try_operation(canary_analysis.evaluate_canaries(worker.policy.current.canary, worker.gateway))
    for skill_name, decision in decisions or ():
        log_event("canary", skill=skill_name, action=decision.action, reason=decision.reason)
