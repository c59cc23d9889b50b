"""Which of its project's records a token may see, given its `allow` and `domains`.

A job is visible to a restricted token if the token submitted its request, or allows its skill and the skills of all its
ancestors. storage/lua/lib/visibility.lua implements that rule, and the rules for all other records build on it.
"""

import hashlib
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING

import msgspec

from skillq.auth.audit_log import AuditEntry
from skillq.auth.catalog_filter import CatalogCache
from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import ADHOC_NAME_PREFIX
from skillq.errors import SkillqError
from skillq.gateway.submit_options import build_stored_key
from skillq.jobs.result_waiter import make_not_found_error
from skillq.results import Schedule
from skillq.storage.keys import JOB_PREFIX
from skillq.storage.operations import HashRead, Operation, ScriptCall

if TYPE_CHECKING:
    from skillq.analytics.traces import TraceEvent

MAX_COUNTED_JOBS = 5000
"""The limit of `count_visible_jobs`. No index exists by project and skill, so counting reads the job records."""


class Visibility(IntEnum):
    """What filter_visible_jobs.lua returns for a job id."""

    MISSING = -1
    HIDDEN = 0
    VISIBLE = 1


def get_project_scope(caller: Principal) -> str:
    """Return the project whose jobs `caller` may see, or "" for every project."""
    return "" if caller.has_permission("admin") else caller.project


def classify_jobs(caller: Principal, job_ids: Sequence[str]) -> Operation[dict[str, Visibility]]:
    """Return the visibility of each of `job_ids` for `caller`."""
    restricted_token_id = caller.id if caller.is_restricted else ""
    codes = yield ScriptCall("filter_visible_jobs", [get_project_scope(caller), restricted_token_id, *job_ids])
    return dict(zip(job_ids, map(Visibility, codes), strict=True))


def filter_job_ids(caller: Principal, job_ids: Sequence[str]) -> Operation[set[str]]:
    """Return the `job_ids` that `caller` may read."""
    if caller.has_permission("admin") and not caller.is_restricted:
        return set(job_ids)
    visibilities = yield from classify_jobs(caller, job_ids)
    return {job_id for job_id, visibility in visibilities.items() if visibility is Visibility.VISIBLE}


def check_job_visible(caller: Principal, job_id: str) -> Operation[None]:
    """Raise JOB_NOT_FOUND if `caller` may not see `job_id`."""
    if caller.is_restricted:
        # Most reads are of the token's own jobs, which need no script.
        token_id = yield HashRead(JOB_PREFIX + job_id, "bearer")
        is_visible = token_id == caller.id.encode() or bool((yield from filter_job_ids(caller, [job_id])))
    elif caller.has_permission("admin"):
        is_visible = True
    else:
        is_visible = (yield HashRead(JOB_PREFIX + job_id, "project")) == caller.project.encode()
    if not is_visible:
        raise make_not_found_error(job_id)


def count_visible_jobs(caller: Principal, status: str, project: str) -> Operation[tuple[int, int]]:
    """Count the jobs with `status` in `project` ("" for all) that the restricted `caller` may see.

    Return that count, and how many of those jobs have a pending approval request.
    """
    project_suffix = f"@{project}" if project else ""
    job_count, approval_count = yield ScriptCall(
        "count_visible_jobs", [caller.id, status, project_suffix, MAX_COUNTED_JOBS]
    )
    return job_count, approval_count


def build_private_key(caller: Principal, key: str) -> str:
    """Return the stored form of `key` that `caller` shares only with its project's tokens of equal restrictions."""
    shared_key = build_stored_key(caller, key)
    if not caller.is_restricted:
        return shared_key
    restrictions = msgspec.json.encode([sorted(caller.allow), sorted(caller.domains)])
    return f"{shared_key}/{hashlib.sha256(restrictions).hexdigest()[:16]}"


def resolve_key(caller: Principal, key_prefix: str, key: str) -> Operation[str]:
    """Return the stored form of an idempotency key or a content key, whose Redis key starts with `key_prefix`.

    A project's tokens share their keys. The key of a job that `caller` may not see must behave like an unused key, so
    `caller` then gets the private form.
    """
    shared_key = build_stored_key(caller, key)
    if not caller.is_restricted:
        return shared_key
    private_key = build_private_key(caller, key)
    is_private = yield ScriptCall("is_key_private", [caller.id, key_prefix + shared_key, key_prefix + private_key])
    return private_key if is_private else shared_key


def build_name_filter(caller: Principal, catalog: CatalogCache) -> Operation[Callable[[str], bool]]:
    """Return a predicate for the names of the published or removed skills that `caller` allows."""
    published_names = {skill.name for skill in (yield from catalog.list_visible_skills(caller))}
    return lambda name: name in published_names or _allows_removed_skill(caller, name)


def is_schedule_visible(caller: Principal, schedule: Schedule) -> Operation[bool]:
    """Return whether `caller` created `schedule`, which belongs to its project, or allows the scheduled skill."""
    if not caller.is_restricted or schedule.token == caller.id:
        return True
    try:
        return caller.allows_skill((yield from catalog_queries.find_manifest(schedule.skill, schedule.project)))
    except SkillqError as error:
        if error.code != "SKILL_NOT_FOUND":
            raise
        return _allows_removed_skill(caller, schedule.skill.partition("@")[0])


def filter_audit_entries(
    caller: Principal, catalog: CatalogCache, entries: list[AuditEntry]
) -> Operation[list[AuditEntry]]:
    """Return the `entries` of `caller` itself, and the calls, decisions and publications of the skills it allows."""
    allows_name = yield from build_name_filter(caller, catalog)
    visibilities = yield from classify_jobs(caller, [entry.job_id for entry in entries])

    def is_visible(entry: AuditEntry) -> bool:
        if entry.token == caller.id:
            return True
        if entry.kind in ("refusal", "token"):
            return False
        if visibilities[entry.job_id] is Visibility.MISSING:
            return allows_name(entry.skill.partition("/")[0])  # An approval step is named WORKFLOW/STEP.
        return visibilities[entry.job_id] is Visibility.VISIBLE

    return list(filter(is_visible, entries))


def find_hidden_jobs(caller: Principal, catalog: CatalogCache, events: Sequence["TraceEvent"]) -> Operation[set[str]]:
    """Return the ids of the jobs in `events` that `caller` may not see. For a deleted job, its skill decides."""
    skill_by_job_id = {event.job_id: event.skill for event in events if event.job_id}
    allows_name = yield from build_name_filter(caller, catalog)
    visibilities = yield from classify_jobs(caller, list(skill_by_job_id))
    return {
        job_id
        for job_id, visibility in visibilities.items()
        if visibility is Visibility.HIDDEN
        or (visibility is Visibility.MISSING and not allows_name(skill_by_job_id[job_id]))
    }


def _allows_removed_skill(caller: Principal, name: str) -> bool:
    """Return whether `caller` allows the skill `name`, which has no manifest and therefore no known domain."""
    return not caller.domains and caller.allows_name(name) and not name.startswith(ADHOC_NAME_PREFIX)
