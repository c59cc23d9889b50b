"""Reads job records: one by its id, or those that match a filter."""

import math
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, TypedDict

import msgspec

from skillq.errors import SkillqError
from skillq.jobs.job_data import get_record_fields
from skillq.jobs.result_waiter import make_not_found_error
from skillq.results import FINAL_STATUSES, OPEN_STATUSES, JobInfo, Status
from skillq.storage.keys import JOB_DATA_PREFIX
from skillq.storage.operations import HashRead, Operation, ScriptCall
from skillq.storage.retry import Deadline

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_ALL_STATUSES = OPEN_STATUSES + FINAL_STATUSES
_STATUS_ALIASES = {"failed": "error", "failure": "error", "succeeded": "success", "canceled": "cancelled"}
_MATCHED_FIELDS = ("skill", "domain", "code", "parent", "project")
_MAX_PAGE_SIZE = 1000


class JobFilter(TypedDict, total=False):
    status: Status | None
    skill: str | None
    domain: str | None
    code: str | None
    project: str | None
    parent: str | None
    """Matches the steps and calls of the job with this id."""
    since: datetime | timedelta | None
    """Matches jobs that entered their status at or after this time. A timedelta counts back from now."""
    until: datetime | timedelta | None
    """Matches jobs that entered their status before this time."""


class ScopedJobFilter(JobFilter, total=False):
    visible_to: str
    """A token id. Matches only the jobs that this token may see."""


class JobDetails(NamedTuple):
    record_json: bytes
    data_fields: list[bytes]
    """The field names of its data hash."""
    approval_records: list[bytes]
    """As JSON, the records that `list_job_approvals` decodes."""


def to_microseconds(time: datetime) -> int:
    return (time - _EPOCH) // timedelta(microseconds=1)


def parse_microseconds(microseconds: str | bytes | float) -> datetime:
    return _EPOCH + timedelta(microseconds=int(float(microseconds)))


def get_job_details(job_id: str) -> Operation[JobDetails]:
    reply = yield ScriptCall("get_job", [job_id])
    if reply is None:
        raise make_not_found_error(job_id)
    return JobDetails(*reply)


def get_job_info(job_id: str) -> Operation[JobInfo]:
    return _decode_job_info((yield from get_job_details(job_id)).record_json)


def list_job_approvals(job_id: str) -> Operation[list[JobInfo]]:
    """Return `job_id` if it waits for approval, and otherwise up to 100 such descendants, the longest waiting first."""
    details = yield from get_job_details(job_id)
    return [_decode_job_info(record_json) for record_json in details.approval_records]


def get_root_workflow_id(job_id: str) -> Operation[str]:
    """Return the id of the outermost workflow that contains the step `job_id`. For any other job, return `job_id`."""
    (workflow_id,) = yield from get_record_fields(job_id, "home")
    return workflow_id or job_id


def get_workflow_pins(job_id: str) -> Operation[dict[str, str]]:
    """Return the digests that the workflow of `job_id` runs, by skill reference. Empty outside a workflow."""
    workflow_id = yield from get_root_workflow_id(job_id)
    pins_json = yield HashRead(JOB_DATA_PREFIX + workflow_id, "pins")
    return msgspec.json.decode(pins_json or "{}", type=dict[str, str])


def count_jobs(project: str = "") -> Operation[dict[str, int]]:
    """Return the number of jobs of `project`, or of all projects, by status. `schedules` counts all schedules."""
    counts = yield ScriptCall("count_jobs", [f"@{project}" if project else "", *_ALL_STATUSES])
    return dict(zip(("schedules", *_ALL_STATUSES), counts, strict=True))


def check_filter(job_filter: JobFilter) -> None:
    """Raise TypeError if `job_filter`, which holds a caller's keyword arguments, has an unknown key."""
    if unknown_keys := job_filter.keys() - JobFilter.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown_keys)!r}")


def list_jobs(job_filter: JobFilter, limit: int | None) -> Operation[list[JobInfo]]:
    """Return up to `limit` jobs that match `job_filter`, the most recently changed first."""
    jobs, _ = yield from list_jobs_page(job_filter, limit, math.inf)
    return jobs


def list_jobs_page(
    job_filter: JobFilter, limit: int | None, timeout_s: float
) -> Operation[tuple[list[JobInfo], datetime | None]]:
    """Like `list_jobs`, and also return the `until` of the next page, or None after the last page.

    After `timeout_s`, the page has fewer than `limit` jobs, and may be empty.
    """
    since_us = _format_time_bound(job_filter.get("since"), "-inf")
    until_us = float(_format_time_bound(job_filter.get("until"), "+inf"))
    # Each status has its own index. Its cursor is the time down to which that index has been read.
    cursors = dict.fromkeys(_resolve_statuses(job_filter), until_us)
    deadline = Deadline(timeout_s)
    jobs_by_id: dict[str, JobInfo] = {}
    while cursors:
        # Continue with the index that has the latest cursor. All matching jobs after that time are known.
        status = max(cursors, key=cursors.__getitem__)
        if cursors[status] < until_us:
            frontier = parse_microseconds(cursors[status])
            known_jobs = [job for job in jobs_by_id.values() if job.changed_at >= frontier] if limit else []
            if (limit and len(known_jobs) >= limit) or deadline.is_expired:
                return _build_page(known_jobs, limit, frontier)
        jobs, cursor = yield from _scan_status_index(job_filter, status, since_us, cursors.pop(status), limit)
        if cursor is not None:
            cursors[status] = cursor
        for job in jobs:
            # A job that changes its status during the scan appears in two indexes. The later record is kept.
            if job.job_id not in jobs_by_id or job.changed_at >= jobs_by_id[job.job_id].changed_at:
                jobs_by_id[job.job_id] = job
    return _build_page(list(jobs_by_id.values()), limit, None)


def _scan_status_index(
    job_filter: JobFilter, status: str, since_us: str, until_us: float, limit: int | None
) -> Operation[tuple[list[JobInfo], float | None]]:
    """Return one batch of the matching jobs with `status`, and the next `until_us`, or None at the end."""
    expected_fields = {name: str(value).lower() for name in _MATCHED_FIELDS if (value := job_filter.get(name))}
    token_id = str(job_filter.get("visible_to", ""))
    cursor, *records = yield ScriptCall(
        "list_jobs",
        [status, since_us, f"{until_us:.0f}", msgspec.json.encode(expected_fields), limit or _MAX_PAGE_SIZE, token_id],
    )
    return [_decode_job_info(record_json) for record_json in records], float(cursor) if cursor else None


def _build_page(
    jobs: list[JobInfo], limit: int | None, next_until: datetime | None
) -> tuple[list[JobInfo], datetime | None]:
    jobs.sort(key=lambda job: job.changed_at, reverse=True)
    if limit is not None and len(jobs) > limit:
        return jobs[:limit], jobs[limit - 1].changed_at
    return jobs, next_until


def _resolve_statuses(job_filter: JobFilter) -> tuple[str, ...]:
    """Return the statuses that a job which matches `job_filter` can have."""
    requested = job_filter.get("status")
    if not requested:
        return ("error", "cancelled") if job_filter.get("code") else _ALL_STATUSES
    status = _STATUS_ALIASES.get(requested.lower(), requested.lower())
    if status not in _ALL_STATUSES:
        raise SkillqError("INVALID_INPUT", f'"{requested}" is not a status. Use one of {", ".join(_ALL_STATUSES)}.')
    return (status,)


def _format_time_bound(bound: datetime | timedelta | None, default: str) -> str:
    """Return `bound` in microseconds, or `default` for None. A naive datetime is local time."""
    if bound is None:
        return default
    if isinstance(bound, timedelta):
        bound = datetime.now(UTC) - bound
    return str(to_microseconds(bound if bound.tzinfo else bound.astimezone()))


def _decode_job_info(record_json: bytes) -> JobInfo:
    """Convert a stored job record, whose fields storage/lua/lib/loaders.lua lists."""
    fields = msgspec.json.decode(record_json)
    fields |= {
        "job_id": fields["id"],
        "parent_id": fields.get("parent"),
        "root_id": fields.get("root"),
        "needs_approval": "asking" in fields,
        "created_at": parse_microseconds(fields["created"]),
        "changed_at": parse_microseconds(fields["changed"]),
    }
    if fields["status"] == "scheduled":
        fields["due_at"] = parse_microseconds(fields["due"])
    return msgspec.convert(fields, JobInfo, strict=False)
