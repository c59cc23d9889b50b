"""A slot is a thread that repeatedly claims jobs, runs them and commits their results.

The thread only waits: a function process or a sandbox executes the job. One claim is either one sandboxed job, a batch
of function jobs, or a batch of async function jobs, which the slot passes on to the `AsyncRunnerPool`.
"""

import math
import secrets
import threading
import time
from typing import NamedTuple, Protocol

from skillq.errors import SkillqError
from skillq.jobs import leases, maintenance
from skillq.jobs.leases import AttemptResult, ClaimRequest, ClaimResponse, CommitResponse
from skillq.log_formatting import log_exception
from skillq.storage import health
from skillq.storage.script_constants import SLOW_RUNTIME_S
from skillq_workers import celery_internals
from skillq_workers.execution import result_commit
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.functions.async_runner_pool import AsyncRunnerPool
from skillq_workers.functions.batch_runner import BatchRunner
from skillq_workers.maintenance import sandbox_check
from skillq_workers.sandboxed.runner import SandboxRunner
from skillq_workers.slots.job_preparation import JobPreparer
from skillq_workers.worker_context import Lease, WorkerContext
from skillq_workers.workflow_runner import WorkflowRunner

_BATCHING_DELAY_S = 0.008
_MIN_SHORT_JOB_PERIOD_S = 1.0


class SharedRunners(NamedTuple):
    """The runners of which a worker has one. Each slot has its own `BatchRunner`."""

    sandbox: SandboxRunner
    workflow: WorkflowRunner
    async_pool: AsyncRunnerPool


class NestedCallRunner(Protocol):
    """Runs other jobs while the slot's job waits in `skillq.call`. nested_call_slot.py implements it."""

    def set_call_depth(self, call_depth: int) -> None: ...
    def close(self) -> None: ...


class Slot(threading.Thread):
    def __init__(self, worker: WorkerContext, runners: SharedRunners, nested_calls: NestedCallRunner) -> None:
        super().__init__(daemon=True)
        self.is_retired = False
        """Set to make the slot exit after its current claim."""
        self.busy_since: float | None = None
        self.last_slow_job_at = -math.inf
        self.last_claim_at = time.monotonic()
        """When Redis last allowed the slot to claim, whether or not there was a job."""
        self._worker = worker
        self._runners = runners
        self._nested_calls = nested_calls
        self._batch_runner = BatchRunner(worker)
        self._preparer = JobPreparer(worker, nested_calls.set_call_depth, self._must_requeue_jobs)
        # The token changes only after a successful claim. Repeating a claim whose reply was lost returns the same jobs.
        self._lease_token = secrets.token_hex(8)
        self._prefer_short_jobs_until = time.monotonic() + _MIN_SHORT_JOB_PERIOD_S

    @property
    def is_busy(self) -> bool:
        return self.busy_since is not None

    def run(self) -> None:
        while self._wait_until_needed():
            try:
                self._run_claim_cycle()
            except Exception:  # The claimed jobs are requeued when their lease expires.
                log_exception("slot_failed")
                self._batch_runner.close()
                time.sleep(1)
        self._batch_runner.close()
        self._nested_calls.close()

    # Subclasses override the next five methods.

    def _wait_until_needed(self) -> bool:
        """Block until the slot should claim. Return False if it must exit instead."""
        return self._is_active()

    def _can_claim(self) -> bool:
        """Return whether the slot may claim or wait for a job now, without calling `_wait_until_needed` first."""
        return self._is_active()

    def _must_requeue_jobs(self) -> bool:
        """Return whether claimed jobs must be requeued instead of started."""
        return self._worker.is_stopping

    def _wait_for_job(self, timeout_s: float) -> None:
        self._wait_for_wakeup([f"@{self._worker.name}", *self._worker.domains.current], timeout_s)

    def _build_claim_request(self) -> ClaimRequest:
        worker = self._worker
        return ClaimRequest(
            token=self._lease_token,
            worker=worker.name,
            lease_s=worker.config.worker.lease_s,
            domains=" ".join(worker.domains.current),
            functions=" ".join(worker.fork_server.digests),
            prefer_slow=time.monotonic() > self._prefer_short_jobs_until,
            async_functions=" ".join(worker.fork_server.async_digests) if worker.config.worker.async_jobs else "",
            async_capacity=self._runners.async_pool.free_capacity,
            has_sandbox=not worker.sandbox_problem,
        )

    def _is_active(self) -> bool:
        return not self.is_retired and not self._worker.is_stopping

    def _wait_for_wakeup(self, channels: list[str], timeout_s: float) -> bool:
        """Wait up to `timeout_s` for a wake-up signal on one of `channels`, and return whether one arrived."""
        prefix = self._worker.transport.config.prefix
        return bool(self._worker.try_operation(maintenance.wait_for_wakeup(prefix, channels, timeout_s)))

    def _run_claim_cycle(self) -> None:
        """Claim and execute jobs. If there are none, wait until there may be some."""
        worker = self._worker
        response = worker.try_operation(leases.claim_jobs(self._build_claim_request()))
        if response is None:
            time.sleep(0.2)
        elif response.wait_s >= 0:
            self.last_claim_at = time.monotonic()
        while response and response.attempts:
            response = self._execute_claim(response)
        if response is None:
            return
        if response.wait_s < 0:
            message = f"Redis is nearly full, so no job is claimed. {health.FREE_MEMORY_HINT}"
            worker.log_throttled_warning(SkillqError("OVERLOADED", message))
            time.sleep(0.5)
        elif response.wait_s > 0:
            self._wait_for_job(max(response.wait_s, 0.002))
        self._prefer_short_jobs_until = time.monotonic() + _MIN_SHORT_JOB_PERIOD_S

    def _execute_claim(self, response: ClaimResponse) -> ClaimResponse | None:
        """Run and commit the jobs of `response`. Return the response to the next claim, if it is already known."""
        worker = self._worker
        lease = Lease(self._lease_token)
        self._lease_token = secrets.token_hex(8)
        worker.leases[lease.token] = lease
        started_at = self.busy_since = time.monotonic()
        owns_lease = True
        try:
            jobs, results = self._preparer.prepare_jobs(lease, response.attempts)
            if response.attempts[0].shares_process:
                self._runners.async_pool.start_jobs(lease, jobs, results)
                owns_lease = False
                return None
            commit = self._run_and_commit(lease, jobs, results)
        finally:
            if owns_lease:
                worker.leases.pop(lease.token, None)
            self.busy_since = None
            ended_at = self.last_claim_at = time.monotonic()

        duration_s = ended_at - started_at
        if duration_s > SLOW_RUNTIME_S:
            # Short jobs now have priority for as long as this claim took, so that neither kind starves the other.
            self._prefer_short_jobs_until = ended_at + max(duration_s, _MIN_SHORT_JOB_PERIOD_S)
            self.last_slow_job_at = ended_at
        if commit.workflow_claim:
            next_request = self._build_claim_request() if self._can_claim() else None
            return self._runners.workflow.advance_workflow(commit.workflow_claim, next_request)
        if not commit.has_queued_jobs and self._can_claim():
            return ClaimResponse(attempts=[], wait_s=1)  # The next job sends a wake-up signal, so skip an empty claim.
        # If short function jobs that nobody waits for arrive as fast as they are claimed, let a batch accumulate.
        emptied_queue = response.wait_s != 0
        if emptied_queue and not commit.was_awaited and duration_s < _BATCHING_DELAY_S and _are_function_jobs(jobs):
            time.sleep(_BATCHING_DELAY_S)
        return None

    def _run_and_commit(self, lease: Lease, jobs: list[ClaimedJob], results: list[AttemptResult]) -> CommitResponse:
        """Run `jobs`, commit their results together with `results`, and release `lease`."""
        worker = self._worker
        requests = [celery_internals.ActiveRequest(job, worker) for job in jobs]
        celery_internals.mark_accepted(requests)
        try:
            if _are_function_jobs(jobs):
                results += self._batch_runner.run_batch(lease, jobs)
            else:
                results += [self._run_in_sandbox(lease, job) for job in jobs]
        finally:
            celery_internals.mark_finished(requests)
        return result_commit.commit_results(
            worker, lease, jobs, results, release=True, workflow_lease_s=worker.config.worker.lease_s
        )

    def _run_in_sandbox(self, lease: Lease, job: ClaimedJob) -> AttemptResult:
        result = self._runners.sandbox.run_job(lease, job)
        # A skill can raise this code itself, so only the self-test decides that the job never started.
        if result.code == "SANDBOX_UNAVAILABLE" and not sandbox_check.run_self_test(self._worker):
            return AttemptResult(job.job_id, "unstarted")
        return result


def _are_function_jobs(jobs: list[ClaimedJob]) -> bool:
    """The jobs of one claim are all of the same kind."""
    return bool(jobs) and jobs[0].manifest.kind == "function"
