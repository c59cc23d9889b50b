"""Mask, commit and log the results of attempts."""

import logging
import time

from skillq.errors import SkillqError
from skillq.jobs import leases
from skillq.jobs.leases import Attempt, AttemptResult, CommitResponse
from skillq.log_formatting import log_event, logger
from skillq_workers.execution import attempt_results, result_masking
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.secret_masking import get_secret_masker
from skillq_workers.maintenance.analytics_runner import evaluate_canaries
from skillq_workers.worker_context import Lease, WorkerContext

_REQUEUE_DELAY_S = 0.2


def commit_results(
    worker: WorkerContext,
    lease: Lease,
    jobs: list[ClaimedJob],
    results: list[AttemptResult],
    release: bool,
    workflow_lease_s: float = 0,
) -> CommitResponse:
    """Finalize and commit `results`, retrying through an outage. `jobs` are those of them that were started.

    `release` ends `lease`. A workflow that the results make due is claimed for `workflow_lease_s`, unless that is 0.
    """
    finalize_results(worker, jobs, results)
    response = worker.run_with_retry(
        lambda: leases.commit_attempts(lease.token, results, release=release, workflow_lease_s=workflow_lease_s)
    )
    if response.rejected_count:
        log_event("commit_refused", jobs=response.rejected_count, reason="cancelled, or given to another worker")
    failures = [result for result in results if result.kind not in ("success", "unstarted")]
    for result in results if logger.isEnabledFor(logging.DEBUG) else failures:
        log_event(result.kind, job=result.job_id, code=result.code or "-", runtime_s=result.runtime_s)
    if failures:
        evaluate_canaries(worker)  # Now, because a busy skill runs many jobs between two periodic evaluations.
    return response


def finalize_results(worker: WorkerContext, jobs: list[ClaimedJob], results: list[AttemptResult]) -> None:
    """Mask secrets in the `results` of `jobs`, and add the input features of sampled jobs, in place."""
    results_by_job_id = {result.job_id: result for result in results}
    validator = None
    for job in jobs:
        result = results_by_job_id.get(job.job_id)
        if result is None:
            continue
        if job.validator is not validator:  # Consecutive jobs of a batch usually have the same skill version.
            validator = job.validator
            secrets = get_secret_masker(worker, job.manifest.name)
            skill_has_secrets = bool(secrets.variants) or validator.has_secrets
            is_sampling = worker.config.recording
        if skill_has_secrets or job.attempt.secrets or (job.calls and job.calls.secret_values):
            result_masking.mask_result(job, result, secrets)
        # The sampler is a rate limit, so after its first rejection it is not asked about the rest of the batch.
        is_sampling = is_sampling and worker.sampler.should_sample(job.attempt.digest)
        if is_sampling:
            result.input_features = worker.sampler.extract_features(job.validator, job.attempt.input, job.files)


def handle_worker_error(worker: WorkerContext, attempt: Attempt, error: SkillqError, domain: str = "") -> AttemptResult:
    """Return the result of an `attempt` that `error` kept from starting.

    If `error` is retryable, the job is requeued, its `attempts` does not increase, and the worker's status reports the
    error under `domain`.
    """
    if not error.retryable:
        return attempt_results.build_failure(attempt, error)
    if not worker.is_interrupted:
        worker.log_throttled_warning(error)
        if domain:
            worker.record_domain_problem(domain, error.message)
        time.sleep(_REQUEUE_DELAY_S)  # Otherwise this slot would claim the job again at once.
    return AttemptResult(attempt.job_id, "unstarted")


def report_progress(worker: WorkerContext, lease: Lease, job: ClaimedJob, report: bytes) -> None:
    """Mask the progress `report` of `job`, and add it to `lease` for the next heartbeat to store."""
    if progress := result_masking.mask_progress(job, report, get_secret_masker(worker, job.manifest.name)):
        lease.progress[job.job_id] = progress
