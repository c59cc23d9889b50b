"""Assign jobs of async functions to `AsyncRunner`s. A slot claims such jobs, passes them here, and claims again.

The pool takes over the slot's lease, and releases it when the last job of that lease is committed.
"""

import contextlib
import threading
import time
from collections.abc import Iterator

from skillq.jobs.leases import AttemptResult
from skillq.log_formatting import log_exception
from skillq_workers import celery_internals
from skillq_workers.execution import result_commit
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.functions.async_runner import AsyncJobState, AsyncRunner
from skillq_workers.worker_context import Lease, WorkerContext

_CRASH_GROUP_COUNT = 8
_REQUEUE_DELAY_S = 0.5


class AsyncRunnerPool:
    def __init__(self, worker: WorkerContext) -> None:
        self.free_capacity = worker.config.worker.async_jobs
        """How many more async jobs the worker may run."""
        self._worker = worker
        self._condition = threading.Condition()
        self._runners: dict[tuple[str, bool], AsyncRunner] = {}
        """By function digest, and whether the runner is for attempts after the first."""
        self._running_count_by_token: dict[str, int] = {}

    def start_jobs(self, lease: Lease, jobs: list[ClaimedJob], results: list[AttemptResult]) -> None:
        """Take over `lease`, start `jobs`, which all have one function, and commit the `results` of its other jobs.

        If this raises, the caller still owns `lease`.
        """
        states = [AsyncJobState(job, lease, celery_internals.ActiveRequest(job, self._worker)) for job in jobs]
        with self._condition:  # Two slots may have claimed against the same free capacity.
            excess_states = states[self.free_capacity :]
            states = states[: self.free_capacity]
            self.free_capacity -= len(states)
            self._running_count_by_token[lease.token] = len(states)
        results += [state.build_unstarted_result() for state in excess_states]
        if results or not states:
            self._commit_lease_results(lease, [], results)
        # A job on a later attempt may be one that crashes its process, so it does not share one with first attempts.
        for is_retry in (False, True):
            if group := [state for state in states if (state.job.attempt.number > 1) == is_retry]:
                self._assign_to_runner((jobs[0].attempt.digest, is_retry), group)

    def isolate_crash(self, candidates: list[AsyncJobState]) -> None:
        """Run `candidates`, one of which has crashed their process, again in separate groups.

        The group that crashes is split again, until the job that causes it runs alone.
        """
        for offset in range(_CRASH_GROUP_COUNT):
            if group := candidates[offset::_CRASH_GROUP_COUNT]:
                with self._requeue_on_error(group):
                    AsyncRunner(self._worker, self, group, accepts_jobs=False)

    def commit_results(self, finished: list[tuple[AsyncJobState, AttemptResult]]) -> None:
        """Commit the `finished` jobs, which can belong to several leases, and free their capacity."""
        celery_internals.mark_finished(state.request for state, _ in finished)
        finished_by_token: dict[str, list[tuple[AsyncJobState, AttemptResult]]] = {}
        for state, result in finished:
            finished_by_token.setdefault(state.lease.token, []).append((state, result))
        for group in finished_by_token.values():
            first_state, _ = group[0]
            jobs = [state.job for state, _ in group]
            self._commit_lease_results(first_state.lease, jobs, [result for _, result in group])

    def join(self) -> None:
        """Wait until all jobs are committed. Call this after the slots have exited."""
        with self._condition:
            self._condition.wait_for(lambda: not self._running_count_by_token)

    def _assign_to_runner(self, key: tuple[str, bool], states: list[AsyncJobState]) -> None:
        with self._requeue_on_error(states):
            celery_internals.mark_accepted(state.request for state in states)
            with self._condition:
                runner = self._runners.get(key)
                if runner is None or not runner.add_jobs(states):
                    self._runners[key] = AsyncRunner(self._worker, self, states, accepts_jobs=True)

    @contextlib.contextmanager
    def _requeue_on_error(self, states: list[AsyncJobState]) -> Iterator[None]:
        """Requeue `states` if the block raises. Starting a runner fails if no thread or file descriptor is left."""
        try:
            yield
        except Exception as error:
            log_exception("slot_failed")
            self._worker.record_domain_problem(states[0].job.manifest.domain, f"Async jobs cannot start: {error}")
            time.sleep(_REQUEUE_DELAY_S)
            self.commit_results([(state, state.build_unstarted_result()) for state in states])

    def _commit_lease_results(self, lease: Lease, jobs: list[ClaimedJob], results: list[AttemptResult]) -> None:
        """Commit `results` under `lease`. `jobs` are those of them that occupied capacity."""
        with lease.commit_lock:  # Otherwise the lease could be released before another thread's results are committed.
            is_last_commit = self._running_count_by_token[lease.token] == len(jobs)
            try:
                result_commit.commit_results(self._worker, lease, jobs, results, release=is_last_commit)
            except Exception:  # The jobs are requeued when the lease ends.
                log_exception("slot_failed")
            with self._condition:
                was_full = self.free_capacity == 0
                self.free_capacity += len(jobs)
                self._running_count_by_token[lease.token] -= len(jobs)
                if is_last_commit:
                    del self._running_count_by_token[lease.token]
                    del self._worker.leases[lease.token]
                    self._condition.notify_all()
        if was_full and jobs:
            self._worker.wake_slots()
