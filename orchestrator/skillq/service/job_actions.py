"""Actions on one job that combine several operations of a `ServiceProtocol`, over either transport."""

from typing import TYPE_CHECKING

from skillq.errors import SkillqError
from skillq.files import file_content
from skillq.jobs.control import Decision
from skillq.jobs.result_waiter import make_not_found_error
from skillq.limits import MAX_FILES_MB
from skillq.service import arguments
from skillq.service.protocol import ServiceProtocol
from skillq.storage.operations import Operation

if TYPE_CHECKING:
    from skillq.analytics.replays import Replay

JOB_CHANGED = 1
JOB_UNCHANGED = 0
JOB_MISSING = -1
"""The values that `ServiceProtocol.decide_jobs` returns for each job."""


def cancel_job(service: ServiceProtocol, job_id: str, reason: str = "") -> Operation[bool]:
    """Cancel the job. Return False if it had already ended."""
    (outcome,) = yield from service.decide_jobs("cancel", [job_id], None, arguments.normalize_text("reason", reason))
    if outcome == JOB_MISSING:
        raise make_not_found_error(job_id)
    return outcome == JOB_CHANGED


def decide_approval(
    service: ServiceProtocol, decision: Decision, job_id: str, by: str | None, reason: str = ""
) -> Operation[None]:
    """Approve or reject the job in the name of `by`. Raise CONFLICT if it has no pending approval request."""
    by = arguments.normalize_text("by", by)
    (outcome,) = yield from service.decide_jobs(decision, [job_id], by, arguments.normalize_text("reason", reason))
    yield from check_decided(service, job_id, outcome)


def check_decided(service: ServiceProtocol, job_id: str, outcome: int) -> Operation[None]:
    """Raise unless `outcome`, from `decide_jobs`, says that the job was approved or rejected."""
    if outcome == JOB_MISSING:
        raise make_not_found_error(job_id)
    if outcome == JOB_UNCHANGED:
        job = yield from service.get_job_info(job_id)
        if job.status == "waiting":
            raise SkillqError("CONFLICT", f"Job {job_id} now waits for a different approval. Read it again.")
        raise SkillqError("CONFLICT", f"Job {job_id} is not waiting for approval. Its status is {job.status}.")


def load_file(service: ServiceProtocol, job_id: str, name: str, max_mb: float = MAX_FILES_MB) -> Operation[bytes]:
    """Return the bytes of the job's output file `name`. A file in the file store may have at most `max_mb` MB."""
    content = yield from service.read_file(job_id, name)
    return (yield from file_content.load_content(content, max_mb))


def replay_and_compare(
    service: ServiceProtocol, job_id: str, version: str, confirmed: bool, timeout_s: float | None
) -> Operation["Replay"]:
    """Replay the job on `version`, wait up to `timeout_s` for the new job, and compare the two."""
    arguments.check_timeout(timeout_s)
    version = arguments.check_optional_identifier("version", version) or ""
    replay_id = yield from service.analytics.replay_job(job_id, version, bool(confirmed))
    yield from service.wait_for_result(replay_id, timeout_s)
    return (yield from service.analytics.compare_replay(replay_id))
