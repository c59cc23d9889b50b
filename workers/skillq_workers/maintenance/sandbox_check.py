"""Test whether this worker can create sandboxes. While it cannot, it does not claim sandboxed jobs."""

import logging
import time

from skillq.log_formatting import log_event
from skillq_sandbox import self_test
from skillq_sandbox.models import SandboxUnavailableError
from skillq_workers.worker_context import WorkerContext

_RECHECK_INTERVAL_S = 10


def run_self_test(worker: WorkerContext) -> bool:
    """Run one sandbox, record the result in `worker.sandbox_problem`, and return whether it worked."""
    try:
        self_test.run_self_test()
        problem = ""
    except (SandboxUnavailableError, OSError) as error:
        problem = str(error)
    if problem and problem != worker.sandbox_problem:
        log_event("sandbox_unavailable", level=logging.ERROR, message=problem)
    worker.sandbox_problem = problem
    return not problem


class SandboxRecheck:
    """Repeats the self-test while it fails."""

    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._recheck_at = time.monotonic() + _RECHECK_INTERVAL_S

    def run_once(self) -> None:
        if not self._worker.sandbox_problem or time.monotonic() < self._recheck_at:
            return
        self._recheck_at = time.monotonic() + _RECHECK_INTERVAL_S
        if run_self_test(self._worker):
            log_event("sandbox_available")
            self._worker.wake_slots()
