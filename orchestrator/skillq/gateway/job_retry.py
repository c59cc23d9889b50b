"""Retries failed jobs. A retry is a new job that is linked to the old one."""

import msgspec

from skillq.auth import tokens
from skillq.auth.principal import Principal
from skillq.catalog.manifest import ADHOC_NAME_PREFIX
from skillq.errors import SkillqError
from skillq.gateway.gateway import Gateway, SubmitOutcome
from skillq.gateway.request_secrets import inherit_secrets
from skillq.gateway.router import VersionSelector
from skillq.gateway.skill_route import SkillRoute
from skillq.gateway.submit_options import SubmitCommand
from skillq.jobs import job_data, job_files, job_queries
from skillq.results import JobInfo
from skillq.storage.operations import Operation


def retry_job(gateway: Gateway, job_id: str, caller: Principal) -> Operation[str]:
    """Submit the failed or cancelled `job_id` again, and return the new id. A second call returns the same id.

    The retry uses the latest versions, which may contain a fix. A workflow resumes after its finished steps.
    """
    old_job = yield from job_queries.get_job_info(job_id)
    if old_job.status not in ("error", "cancelled"):
        raise SkillqError("CONFLICT", f"Job {job_id} has not failed. Its status is {old_job.status}.")
    if old_job.root_id:
        raise SkillqError("CONFLICT", f"Job {job_id} is a part of job {old_job.root_id}. Retry that one.")
    if old_job.retried_as:
        return old_job.retried_as
    input_json = yield from job_data.get_input(job_id)
    command = yield from build_rerun_command(old_job, (yield from get_rerun_principal(old_job, caller)))
    (webhook,) = yield from job_data.get_record_fields(job_id, "webhook")
    command.webhook = webhook or None
    command.retry_of = job_id
    yield from inherit_secrets(gateway, job_id, command)
    if old_job.kind == "workflow":
        command.route = yield from _resolve_resume_route(gateway, old_job)
        command.is_resume = True
    return (yield from gateway.submit(old_job.skill, msgspec.Raw(input_json), command))


def retry_matching_jobs(
    gateway: Gateway, job_filter: job_queries.JobFilter, limit: int | None, caller: Principal
) -> Operation[dict[str, SubmitOutcome]]:
    """Retry the oldest `limit` failed jobs that match `job_filter`. Return the new id or the error, by old id.

    Skip child jobs, jobs that were retried before and, unless the filter names that code, rejected jobs.
    """
    code = (job_filter.get("code") or "").upper()
    status = job_filter.get("status") or ("cancelled" if code == "CANCELLED" else "error")
    failed_jobs = yield from job_queries.list_jobs(job_filter | {"status": status}, None)
    retryable_jobs = [
        job
        for job in reversed(failed_jobs)
        if not job.retried_as and not job.root_id and (job.code != "REJECTED" or code == "REJECTED")
    ]
    outcomes: dict[str, SubmitOutcome] = {}
    for job in retryable_jobs[:limit]:
        if job.at_most_once and job.attempts:
            message = f"{job.skill} must never run twice, and this job started. Check its effect, then retry it by id."
            outcomes[job.job_id] = SkillqError("CONFLICT", message)
            continue
        try:
            outcomes[job.job_id] = yield from retry_job(gateway, job.job_id, caller)
        except SkillqError as error:
            if error.code == "UNAVAILABLE":
                raise
            outcomes[job.job_id] = error
    return outcomes


def get_rerun_principal(old_job: JobInfo, caller: Principal) -> Operation[Principal]:
    """Return who submits a retry or replay of `old_job`: `caller`, or for another project's job its original token."""
    if caller.project == old_job.project:
        return caller
    (token_id,) = yield from job_data.get_record_fields(old_job.job_id, "bearer")
    return (yield from tokens.get_principal(token_id))


def build_rerun_command(old_job: JobInfo, principal: Principal) -> Operation[SubmitCommand]:
    """Return a command for `principal` with the priority, context and input files of `old_job`."""
    context = yield from job_data.get_context(old_job.job_id)
    files = yield from job_files.get_input_files(old_job.job_id)
    command = SubmitCommand.from_options({"priority": old_job.priority, "context": context}, principal)
    command.files.update(files)
    return command


def _resolve_resume_route(gateway: Gateway, old_job: JobInfo) -> Operation[SkillRoute]:
    """Return the route on which the workflow `old_job` resumes: the latest version, if that has the same steps."""
    (digest,) = yield from job_data.get_record_fields(old_job.job_id, "digest")
    validator = yield from gateway.get_validator(digest)
    selector = VersionSelector(old_job.project)
    if not validator.manifest.name.startswith(ADHOC_NAME_PREFIX):
        latest = yield from gateway.select_manifest(old_job.skill, selector, digest)
        if latest.flow:
            validator = yield from gateway.get_validator(latest.digest)
    previous_pins = yield from job_queries.get_workflow_pins(old_job.job_id)
    return (yield from gateway.pin_dependencies(SkillRoute(validator, revision=None), selector, previous_pins))
