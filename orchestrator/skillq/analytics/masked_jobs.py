"""Read stored jobs for display. Every job that this module returns has its `writeOnly` values masked."""

from collections.abc import Sequence
from typing import Any

from skillq.gateway.masking import ValueMasker
from skillq.gateway.request_secrets import RecordedJob, read_jobs_and_secrets
from skillq.gateway.router import VersionRouter
from skillq.jobs.result_waiter import make_not_found_error
from skillq.storage.keys import JOB_PREFIX
from skillq.storage.operations import HashRead, Operation


def read_masked_jobs(
    router: VersionRouter, root_ids: Sequence[str], focus_id: str, only_focus: bool = False
) -> Operation[tuple[list[RecordedJob], ValueMasker]]:
    """Return the jobs `root_ids` and their descendants, and the masker that holds their secret values.

    The job `focus_id` has its values at full size. With `only_focus`, only that job is returned, but the secrets of
    all the others are still masked in it.
    """
    jobs, masker = yield from read_jobs_and_secrets(router, root_ids, focus_id, only_focus)
    if only_focus:
        jobs = [job for job in jobs if job.record["id"] == focus_id]
    if masker:
        for job in jobs:
            _mask_job(job, masker)
    return jobs, masker


def read_masked_job(router: VersionRouter, job_id: str) -> Operation[tuple[RecordedJob, ValueMasker]]:
    """Return the job `job_id`, masked with the secrets of its whole request, and the masker. Raise JOB_NOT_FOUND."""
    stored_root_id = yield HashRead(JOB_PREFIX + job_id, "root")
    root_id = stored_root_id.decode() if stored_root_id else job_id
    jobs, masker = yield from read_masked_jobs(router, [root_id], job_id, only_focus=True)
    if not jobs:
        raise make_not_found_error(job_id)
    return jobs[0], masker


def _mask_job(job: RecordedJob, masker: ValueMasker) -> None:
    job.input = masker.mask_value(job.input)
    job.request = masker.mask_text(job.request)
    if "question" in job.record:
        job.record["question"] = masker.mask_text(job.record["question"])
    _mask_outcome(job.outcome, masker)
    for event in job.events:
        if "reason" in event:
            event["reason"] = masker.mask_text(event["reason"])
        if "outcome" in event:
            _mask_outcome(event["outcome"], masker)


def _mask_outcome(outcome: dict[str, Any], masker: ValueMasker) -> None:
    for field in ("data", "stdout", "stderr"):
        if field in outcome:
            outcome[field] = masker.mask_value(outcome[field])
    error = outcome.get("error", {})
    for field in ("message", "details"):
        if field in error:
            error[field] = masker.mask_value(error[field], is_message=True)
