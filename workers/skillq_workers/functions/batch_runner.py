"""Run a batch of function jobs one after another in a slot's function process, and enforce each job's timeout.

A batch is expected to be short. If it takes longer than POLL_INTERVAL_S, its unstarted jobs are requeued and its
results so far are committed, so that no job waits behind a slow one. A job that has input files or may call other
skills is always alone in its batch.
"""

import time

from skillq.errors import SkillqError
from skillq.jobs import leases
from skillq.jobs.leases import AttemptResult
from skillq.runtime.job_context import CALL, PROGRESS
from skillq_workers.execution import attempt_results, result_commit
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.file_transfer import TransferCancelledError
from skillq_workers.execution.secret_masking import get_secret_masker
from skillq_workers.functions.base_runner import POLL_INTERVAL_S, BaseFunctionRunner
from skillq_workers.functions.process_handle import FunctionProcessHandle
from skillq_workers.functions.protocol import RESULT, RETIRING, SEQUENTIAL_MODE
from skillq_workers.worker_context import Lease, WorkerContext


class BatchRunner(BaseFunctionRunner):
    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(worker, SEQUENTIAL_MODE)

    def run_batch(self, lease: Lease, jobs: list[ClaimedJob]) -> list[AttemptResult]:
        """Run `jobs`, and return the results that have not been committed yet."""
        try:
            if start_failures := self._start_batch(lease, jobs):
                return start_failures
            assert self._process is not None
            return self._collect_results(lease, jobs, self._process)
        finally:
            has_unanswered_call = jobs[0].calls is not None and jobs[0].calls.close()
            if has_unanswered_call:
                self.close()  # The thread that waits for the answer would read the next batch instead.

    def _start_batch(self, lease: Lease, jobs: list[ClaimedJob]) -> list[AttemptResult]:
        """Send `jobs` to the function process. If that fails, return a result for each of them."""
        first_job = jobs[0]
        if start_failure := self._ensure_process(lease, first_job):
            return [start_failure, *_build_unstarted_results(jobs[1:])]
        if not self._worker.fork_server.digests.issuperset([job.attempt.digest for job in jobs]):
            return _build_unstarted_results(jobs)  # The fork server was restarted, and found other code on disk.
        assert self._process is not None
        try:
            self._process.send_batch([self._build_request(lease, job) for job in jobs], permit_count=len(jobs) - 1)
        except TransferCancelledError:
            self._remove_workdir(first_job)
            return _build_unstarted_results(jobs)
        except (SkillqError, OSError) as error:  # The input files could not be downloaded or written.
            self._remove_workdir(first_job)
            message = f"The worker cannot hold the files of {first_job.manifest.name}: {error}"
            cause = error if isinstance(error, SkillqError) else SkillqError("DISK_LIMIT", message)
            return [
                result_commit.handle_worker_error(self._worker, first_job.attempt, cause, first_job.manifest.domain)
            ]
        return []

    def _collect_results(
        self, lease: Lease, jobs: list[ClaimedJob], process: FunctionProcessHandle
    ) -> list[AttemptResult]:
        results: list[AttemptResult] = []
        index = 0  # Of the running job.
        job_started_at = time.monotonic()
        next_check_at = job_started_at + POLL_INTERVAL_S
        is_retiring = False
        while index < len(jobs):
            previous_index = index
            for line in process.read_lines(max(next_check_at - time.monotonic(), 0)):
                if line.startswith(RESULT):
                    if is_retiring:  # Kill what the job left running before its files are collected.
                        self.close()
                        results.append(self._parse_result(lease, jobs[index], line))
                        return results + _build_unstarted_results(jobs[index + 1 :])
                    results.append(self._parse_result(lease, jobs[index], line))
                    index += 1
                elif line == RETIRING:
                    is_retiring = True
                elif line.startswith(CALL) and jobs[0].calls:
                    secrets = get_secret_masker(self._worker, jobs[0].manifest.name)
                    jobs[0].calls.handle_request(line[1:], process.fileno(), secrets)
                elif line.startswith(PROGRESS) and index < len(jobs):
                    result_commit.report_progress(self._worker, lease, jobs[index], line[1:])
            now = time.monotonic()
            if index > previous_index:
                job_started_at = now
            if index == len(jobs) or (now < next_check_at and not process.has_exited):
                continue

            # The batch is slow, or the process has died.
            next_check_at = now + POLL_INTERVAL_S
            started_count = len(jobs) - process.revoke_permits()
            results += _build_unstarted_results(jobs[started_count:])
            jobs = jobs[:started_count]
            # If a later job has started, then the result of jobs[index] is in the channel, and is read next.
            if index < started_count and (process.has_exited or index == started_count - 1):
                if stop_result := self._stop_job_if_due(lease, jobs[index], now - job_started_at):
                    return [*results, stop_result, *_build_unstarted_results(jobs[index + 1 :])]
                if results and self._try_commit(lease, jobs, results):
                    results = []
        return results

    def _try_commit(self, lease: Lease, jobs: list[ClaimedJob], results: list[AttemptResult]) -> bool:
        """Commit `results` without retrying, because the running job must still be supervised. Return if it worked."""
        result_commit.finalize_results(self._worker, jobs, results)
        return self._worker.try_operation(leases.commit_attempts(lease.token, results, release=False)) is not None

    def _stop_job_if_due(self, lease: Lease, job: ClaimedJob, runtime_s: float) -> AttemptResult | None:
        """If the running `job` has crashed, was aborted or has timed out, kill its process and return its result."""
        assert self._process is not None
        has_crashed = self._process.has_exited
        is_aborted = self._worker.must_abort_job(lease, job.job_id)
        if not (has_crashed or is_aborted or runtime_s > self._get_config(job.manifest).timeout_s):
            return None
        exit_code = self.close()
        self._remove_workdir(job)
        if has_crashed:
            return self._build_crash_result(job, exit_code)
        if is_aborted:
            return attempt_results.build_interrupted(job)
        return self._build_timeout_result(job, runtime_s)


def _build_unstarted_results(jobs: list[ClaimedJob]) -> list[AttemptResult]:
    """Return results that requeue `jobs` without increasing their `attempts`."""
    return [AttemptResult(job.job_id, "unstarted") for job in jobs]
