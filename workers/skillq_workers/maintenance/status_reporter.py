"""Store this worker's status report in Redis, and scale its number of slots to the backlog."""

import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Sequence

from skillq.log_formatting import log_event
from skillq.monitoring import worker_status
from skillq.monitoring.worker_status import RunningJob, WorkerReport
from skillq_workers import celery_internals
from skillq_workers.slots.slot import Slot
from skillq_workers.worker_context import WorkerContext

_REPORT_INTERVAL_S = 1
_MAX_REPORTED_JOBS = 16
_DEMAND_WINDOW_S = 10
_STALL_TIMEOUT_S = 10


class StatusReporter:
    def __init__(
        self, worker: WorkerContext, list_slots: Callable[[], Sequence[Slot]], resize_slots: Callable[[int], None]
    ) -> None:
        self._worker = worker
        self._list_slots = list_slots
        self._resize_slots = resize_slots
        self._next_report_at = 0.0
        self._demand_samples: list[tuple[float, int]] = []
        """The time of each recent report, and the number of slots that were needed then."""

    def run_once(self) -> None:
        if time.monotonic() < self._next_report_at:
            return
        worker = self._worker
        self._next_report_at = time.monotonic() + _REPORT_INTERVAL_S
        queued_count = self.send_report(ttl_s=max(worker.config.worker.lease_s, 3 * _REPORT_INTERVAL_S))
        if queued_count is not None and worker.autoscale_range and not worker.is_stopping:
            self._scale_slots(queued_count, *worker.autoscale_range)

    def send_report(self, ttl_s: float) -> int | None:
        """Store a report that expires after `ttl_s`. Return the backlog of the worker's domains, or None on failure."""
        worker = self._worker
        requests = celery_internals.list_active_requests()
        report = WorkerReport(
            name=worker.name,
            host=socket.gethostname(),
            domains=list(worker.domains.current),
            slots=len(self._list_slots()),
            pid=os.getpid(),
            running=Counter(request.domain for request in requests),
            jobs=[RunningJob(request.id, request.name) for request in requests[:_MAX_REPORTED_JOBS]],
            problem=self._describe_problem(),
            sandbox_problem=worker.sandbox_problem,
            setbacks=worker.get_domain_problems(),
        )
        return worker.try_operation(worker_status.report_worker_status(report, ttl_s, worker.pop_counters()))

    def _describe_problem(self) -> str:
        """Return why the worker is not claiming jobs, or "" if it is."""
        if self._worker.is_stopping:
            return "It is shutting down."
        if self._worker.domains.is_paused:
            return "Its consumers were cancelled."
        now = time.monotonic()
        if not any(slot.is_busy or now - slot.last_claim_at < _STALL_TIMEOUT_S for slot in self._list_slots()):
            return f"No slot has been able to claim for {_STALL_TIMEOUT_S} s. Redis may be full; see the worker's log."
        return ""

    def _scale_slots(self, queued_count: int, min_slots: int, max_slots: int) -> None:
        """Resize to the peak demand of the last `_DEMAND_WINDOW_S`. Queued jobs count only while every slot is busy."""
        slots = self._list_slots()
        now = time.monotonic()
        busy_count = sum(slot.is_busy for slot in slots)
        current_demand = busy_count + queued_count if busy_count >= len(slots) else busy_count
        self._demand_samples = [sample for sample in self._demand_samples if now - sample[0] < _DEMAND_WINDOW_S]
        self._demand_samples.append((now, current_demand))
        peak_demand = max(demand for _, demand in self._demand_samples)
        slot_count = min(max(min_slots, peak_demand), max_slots)
        if slot_count != len(slots):
            log_event("autoscale", slots=slot_count, was=len(slots), queued=queued_count)
            self._resize_slots(slot_count)
