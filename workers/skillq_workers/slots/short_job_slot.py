"""An additional slot that runs only short jobs, and only while slow jobs occupy all regular slots."""

import time
from collections.abc import Callable, Sequence

from skillq.jobs.leases import ClaimRequest
from skillq.storage.script_constants import SLOW_RUNTIME_S
from skillq_workers.slots.slot import NestedCallRunner, SharedRunners, Slot
from skillq_workers.worker_context import WorkerContext

_POLL_INTERVAL_S = 0.1
_RECENT_SLOW_RUNTIME_S = 1


class ShortJobSlot(Slot):
    def __init__(
        self,
        worker: WorkerContext,
        runners: SharedRunners,
        nested_calls: NestedCallRunner,
        list_regular_slots: Callable[[], Sequence[Slot]],
    ) -> None:
        super().__init__(worker, runners, nested_calls)
        self._list_regular_slots = list_regular_slots

    def _wait_until_needed(self) -> bool:
        while self._is_active() and not self._can_claim():
            time.sleep(_POLL_INTERVAL_S)
        return self._is_active()

    def _can_claim(self) -> bool:
        regular_slots = self._list_regular_slots()
        if len(regular_slots) <= 1:  # The operator has asked for one job at a time.
            return False
        return all(map(_is_running_slow_jobs, regular_slots)) and self._is_active()

    def _wait_for_job(self, timeout_s: float) -> None:
        # A short job signals on the channel `DOMAIN!`. Nothing signals on `!`.
        channels = [f"{domain}!" for domain in self._worker.domains.current]
        self._wait_for_wakeup(channels or ["!"], min(timeout_s, SLOW_RUNTIME_S))

    def _build_claim_request(self) -> ClaimRequest:
        request = super()._build_claim_request()
        request.short_jobs_only = True
        return request


def _is_running_slow_jobs(slot: Slot) -> bool:
    """Return whether `slot` is running a slow job, or finished one in the last `_RECENT_SLOW_RUNTIME_S`."""
    now = time.monotonic()
    return now - slot.last_slow_job_at < _RECENT_SLOW_RUNTIME_S or now - (slot.busy_since or now) > SLOW_RUNTIME_S
