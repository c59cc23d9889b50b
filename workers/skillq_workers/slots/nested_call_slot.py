"""Run child jobs while a slot's job waits in `skillq.call`.

A job's call depth is the number of running jobs that wait for it. While a job of depth N waits, an additional slot
claims only jobs of a depth above N. So calls cannot deadlock, and the chain of additional slots is no longer than the
maximum call depth.
"""

import threading

from skillq.jobs.leases import ClaimRequest
from skillq.limits import MAX_CALL_DEPTH
from skillq_workers.slots.slot import SharedRunners, Slot
from skillq_workers.worker_context import WorkerContext

_MAX_WAIT_S = 0.1


class NestedCallDispatcher:
    """Owns the `NestedCallSlot` of one slot, and starts it on the first call."""

    def __init__(self, worker: WorkerContext, runners: SharedRunners) -> None:
        self._worker = worker
        self._runners = runners
        self._slot: NestedCallSlot | None = None

    def set_call_depth(self, call_depth: int) -> None:
        """Run jobs whose call depth is at least `call_depth`. 0 suspends claiming."""
        if self._slot is None:
            self._slot = NestedCallSlot(self._worker, self._runners)
            self._slot.start()
        self._slot.request_call_depth(call_depth)

    def close(self) -> None:
        """Wait until the slot has finished its current job and exited."""
        if self._slot:
            self._slot.is_retired = True
            self._slot.request_call_depth(0)
            self._slot.join()


class NestedCallSlot(Slot):
    def __init__(self, worker: WorkerContext, runners: SharedRunners) -> None:
        super().__init__(worker, runners, NestedCallDispatcher(worker, runners))
        self._requested_depth = 0
        """0 while no job waits for a call."""
        self._min_call_depth = 0
        """The latest requested depth that was not 0."""
        self._has_received_wakeup = False
        self._depth_changed = threading.Condition()

    def request_call_depth(self, call_depth: int) -> None:
        with self._depth_changed:
            self._requested_depth = call_depth
            self._depth_changed.notify()

    def _wait_until_needed(self) -> bool:
        """The slot continues while the worker drains, because the waiting job cannot finish without it."""
        with self._depth_changed:
            # BLPOP gives a wake-up signal to one consumer. After receiving one, claim once, or the signal is lost.
            self._depth_changed.wait_for(lambda: self._requested_depth or self._has_received_wakeup or self.is_retired)
            self._min_call_depth = self._requested_depth or self._min_call_depth
            self._has_received_wakeup = False
        return not self.is_retired and not self._worker.is_interrupted

    def _can_claim(self) -> bool:
        return False

    def _must_requeue_jobs(self) -> bool:
        return self._worker.is_interrupted

    def _wait_for_job(self, timeout_s: float) -> None:
        depths = range(self._min_call_depth, MAX_CALL_DEPTH + 1)
        # A job of call depth N signals on the channel `DOMAIN^N`. Nothing signals on `^`.
        channels = [f"{domain}^{depth}" for domain in self._worker.domains.current for depth in depths]
        self._has_received_wakeup = self._wait_for_wakeup(channels or ["^"], min(timeout_s, _MAX_WAIT_S))

    def _build_claim_request(self) -> ClaimRequest:
        request = super()._build_claim_request()
        request.min_call_depth = self._min_call_depth
        return request
