"""Run jobs of one async function concurrently in one function process, supervised by one thread.

A job is stopped by cancelling its task. If it leaves anything running, the process stops that and retires: the runner
accepts no more jobs, and kills the process when the other jobs have ended. If the event loop is unresponsive or a job
cannot be stopped, the process is killed at once. The other jobs are then requeued, and their `attempts` does not
increase.
"""

import contextlib
import math
import os
import select
import threading
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

from skillq.jobs.leases import AttemptResult
from skillq.log_formatting import log_exception
from skillq.runtime.job_context import PROGRESS
from skillq_workers import celery_internals
from skillq_workers.execution import attempt_results, result_commit
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.functions.base_runner import POLL_INTERVAL_S, BaseFunctionRunner
from skillq_workers.functions.protocol import CANCEL_ACK, CONCURRENT_MODE, RESULT, RETIRING, STARTED, UNSTOPPABLE
from skillq_workers.worker_context import Lease, WorkerContext

if TYPE_CHECKING:
    from skillq_workers.functions.async_runner_pool import AsyncRunnerPool

_LOOP_RESPONSE_TIMEOUT_S = 1
_STOP_TIMEOUT_S = 3
_IDLE_TIMEOUT_S = 300


@dataclass(eq=False)
class AsyncJobState:
    job: ClaimedJob
    lease: Lease
    request: celery_internals.ActiveRequest
    started_at: float = 0
    """When the job started. Until `has_started`, when it was sent to the process."""
    has_started: bool = False
    stop_result: AttemptResult | None = None
    """Set when the job is told to stop. It is committed unless the job still succeeds."""
    stop_deadline: float = math.inf
    has_left_resources: bool = False

    def build_unstarted_result(self) -> AttemptResult:
        """Return the result that requeues the job without increasing its `attempts`."""
        return AttemptResult(self.job.job_id, "unstarted")


class AsyncRunner(BaseFunctionRunner):
    def __init__(
        self, worker: WorkerContext, pool: "AsyncRunnerPool", states: list[AsyncJobState], accepts_jobs: bool
    ) -> None:
        """Start a thread that runs `states`, and reports results to `pool`. `accepts_jobs` allows `add_jobs`."""
        super().__init__(worker, CONCURRENT_MODE)
        self._pool = pool
        self._pending_lock = threading.Lock()  # Guards the next two attributes.
        self._pending = states
        self._accepts_jobs = accepts_jobs
        self._running: dict[str, AsyncJobState] = {}
        self._finished: list[tuple[AsyncJobState, AttemptResult]] = []
        self._next_check_at = 0.0
        self._cancel_ack_deadline = math.inf
        self._is_retiring = False
        self._wakeup_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            threading.Thread(target=self._run_until_idle, daemon=True).start()
        except RuntimeError:
            os.close(self._wakeup_fd)
            raise

    def close(self) -> int | None:
        self._is_retiring = False
        self._cancel_ack_deadline = math.inf
        return super().close()

    def add_jobs(self, states: list[AsyncJobState]) -> bool:
        """Queue `states` to start. Return False if this runner accepts no more jobs."""
        with self._pending_lock:
            if self._accepts_jobs:
                self._pending = self._pending + states
                os.eventfd_write(self._wakeup_fd, 1)
            return self._accepts_jobs

    def _run_until_idle(self) -> None:
        while self._running or self._wait_for_pending_jobs():
            try:
                self._start_pending_jobs()
                self._poll_process()
            except Exception:
                log_exception("slot_failed")
                self._abort_running_jobs()
                time.sleep(1)
            if finished := self._finished:
                self._finished = []
                self._pool.commit_results(finished)
        self.close()
        os.close(self._wakeup_fd)

    def _wait_for_pending_jobs(self) -> bool:
        """Wait up to `_IDLE_TIMEOUT_S` for jobs. If none arrives, accept no more, and return False."""
        if self._accepts_jobs and not self._pending:
            poll = select.poll()
            poll.register(self._wakeup_fd, select.POLLIN)
            poll.poll(_IDLE_TIMEOUT_S * 1000)
        with self._pending_lock:
            if not self._pending:
                self._accepts_jobs = False
            return bool(self._pending)

    def _start_pending_jobs(self) -> None:
        with self._pending_lock, contextlib.suppress(BlockingIOError):
            pending = self._pending
            self._pending = []
            os.eventfd_read(self._wakeup_fd)
        was_idle = not self._running
        new_states = []
        for state in pending:
            state.started_at = time.monotonic()
            state.has_started = False
            if self._running.setdefault(state.job.job_id, state) is state:
                new_states.append(state)
            else:  # This worker lost the job and claimed it again, while the earlier attempt is still running.
                self._finished.append((state, state.build_unstarted_result()))
        if not new_states:
            return
        first_state = new_states[0]
        if was_idle and (start_failure := self._ensure_process(first_state.lease, first_state.job)):
            self._finish_job(first_state, start_failure)
            self._abort_running_jobs()
        elif first_state.job.attempt.digest not in self._worker.fork_server.digests:
            self._abort_running_jobs()  # The fork server was restarted, and found other code on disk.
        elif self._process:
            self._process.add_wakeup_fd(self._wakeup_fd)
            self._process.send_batch([self._build_request(state.lease, state.job) for state in new_states])

    def _poll_process(self) -> None:
        """Handle the lines that the process sends within POLL_INTERVAL_S, and stop the jobs that are due."""
        if not (self._running and self._process):
            return
        is_unstoppable = False
        for line in self._process.read_lines(POLL_INTERVAL_S):
            job_id, _, job_line = line.partition(b" ")
            if line == CANCEL_ACK:
                self._cancel_ack_deadline = math.inf
            elif line == UNSTOPPABLE:
                is_unstoppable = True
            elif state := self._running.get(job_id.decode()):
                self._handle_job_line(state, job_line)
        if is_unstoppable or not self._process:  # Handling the last result of a retiring process closes it.
            self._abort_running_jobs()
        elif self._process.has_exited:
            self._handle_crash(exit_code=self.close() or 0)
        elif (now := time.monotonic()) >= self._next_check_at:
            self._next_check_at = now + POLL_INTERVAL_S
            self._stop_due_jobs(now)

    def _handle_job_line(self, state: AsyncJobState, line: bytes) -> None:
        if line == STARTED:
            state.started_at = time.monotonic()
            state.has_started = True
        elif line.startswith(RESULT):
            self._handle_result_line(state, line)
        elif line == RETIRING:
            state.has_left_resources = True
            self._is_retiring = True
            with self._pending_lock:
                self._accepts_jobs = False
        elif line.startswith(PROGRESS):
            result_commit.report_progress(self._worker, state.lease, state.job, line.removeprefix(PROGRESS))

    def _handle_result_line(self, state: AsyncJobState, line: bytes) -> None:
        # A job can fail because it shared a connection or a subprocess with another job that was stopped.
        requeues_failure = self._is_retiring and not state.has_left_resources
        if self._is_retiring and len(self._running) == 1:
            self.close()  # Before the result is committed, so that the next attempt cannot overlap a blocked thread.
        # The second field of a result line (protocol.py) is 1 if the job used its working directory.
        used_workdir = line[:40].split(b" ")[1] == b"1"
        if used_workdir:  # Storing its files can take long, and must not delay the supervision of other jobs.
            del self._running[state.job.job_id]
            threading.Thread(target=self._commit_with_files, args=[state, line, requeues_failure], daemon=True).start()
        else:
            self._finish_job(state, self._choose_result(state, line, requeues_failure))

    def _choose_result(self, state: AsyncJobState, line: bytes, requeues_failure: bool) -> AttemptResult:
        """Return the result in `line`, unless it is a failure that stopping this or another job may have caused."""
        result = self._parse_result(state.lease, state.job, line)
        if result.kind == "success":
            return result
        return state.stop_result or (state.build_unstarted_result() if requeues_failure else result)

    def _commit_with_files(self, state: AsyncJobState, line: bytes, requeues_failure: bool) -> None:
        result = AttemptResult(state.job.job_id, "crashed", b"The worker could not read the job's files.")
        try:
            result = self._choose_result(state, line, requeues_failure)
        finally:
            self._pool.commit_results([(state, result)])

    def _stop_due_jobs(self, now: float) -> None:
        """Cancel the jobs that have timed out or were aborted. Kill the process if a cancellation is overdue."""
        assert self._process is not None
        if now > self._cancel_ack_deadline or any(now > state.stop_deadline for state in self._running.values()):
            self._abort_running_jobs()
            return
        job_ids = []
        for state in self._running.values():
            if not state.stop_result and (stop_result := self._get_stop_result(state, now)):
                state.stop_result = stop_result
                state.stop_deadline = now + _STOP_TIMEOUT_S
                job_ids.append(state.job.job_id)
        if job_ids:
            self._cancel_ack_deadline = min(self._cancel_ack_deadline, now + _LOOP_RESPONSE_TIMEOUT_S)
            self._process.send_batch(job_ids)  # A job id in place of a request cancels that job.

    def _get_stop_result(self, state: AsyncJobState, now: float) -> AttemptResult | None:
        """Return the job's result if it must stop, and otherwise None."""
        job = state.job
        if self._worker.must_abort_job(state.lease, job.job_id):
            return attempt_results.build_interrupted(job)
        elapsed_s = now - state.started_at
        timeout_s = self._get_config(job.manifest).timeout_s
        if state.has_started:
            return self._build_timeout_result(job, elapsed_s) if elapsed_s > timeout_s else None
        # Another job blocks the event loop.
        return state.build_unstarted_result() if elapsed_s > timeout_s + _LOOP_RESPONSE_TIMEOUT_S else None

    def _handle_crash(self, exit_code: int) -> None:
        """The process has died. If several jobs may have caused that, the pool runs them again in separate groups."""
        candidates = [state for state in self._running.values() if state.has_started and not state.stop_result]
        for state in candidates:
            del self._running[state.job.job_id]
            self._remove_workdir(state.job)
        self._abort_running_jobs()
        if len(candidates) == 1:
            self._finished.append((candidates[0], self._build_crash_result(candidates[0].job, exit_code)))
        else:
            self._pool.isolate_crash(candidates)

    def _abort_running_jobs(self) -> None:
        """Kill the process. Jobs that were told to stop get their `stop_result`, and the others are requeued."""
        self.close()
        for state in list(self._running.values()):
            self._remove_workdir(state.job)
            self._finish_job(state, state.stop_result or state.build_unstarted_result())

    def _finish_job(self, state: AsyncJobState, result: AttemptResult) -> None:
        del self._running[state.job.job_id]
        self._finished.append((state, result))
