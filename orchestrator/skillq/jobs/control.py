"""Cancels, approves, rejects and purges jobs."""

import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple

from skillq.errors import SkillqError
from skillq.results import FINAL_STATUSES, Status
from skillq.storage.operations import Operation, ScriptCall
from skillq.text import sanitize_text

Decision = Literal["cancel", "approve", "reject"]

_MAX_JOBS_PER_CALL = 500
_MAX_TEXT_CHARS = 1000


class DecisionActor(NamedTuple):
    """Who makes a decision. The defaults describe the operator."""

    name: str = ""
    project: str = ""
    token: str = ""
    """The token's id."""
    has_all_projects: bool = True
    """The actor may decide for the jobs of every project, and not only of `project`."""


_OPERATOR = DecisionActor()


def apply_decisions(
    decision: Decision, job_ids: Sequence[str], actor: DecisionActor = _OPERATOR, reason: str = "", nonce: str = ""
) -> Operation[list[int]]:
    """Apply `decision` to each of `job_ids`. For each, return 1 if it applied, 0 if it was too late, -1 if not found.

    An id may be followed by a space and the time of an approval request in microseconds, to decide only that request.
    A call with the same `nonce` as an earlier one changes nothing, and returns the same.
    """
    texts = [sanitize_text(text[:_MAX_TEXT_CHARS]) for text in (actor.name, reason, nonce or secrets.token_hex(8))]
    arguments = [decision, *texts, actor.project, actor.token, "1" if actor.has_all_projects else "0"]
    outcomes: list[int] = []
    for start in range(0, len(job_ids), _MAX_JOBS_PER_CALL):
        outcomes += yield ScriptCall("apply_job_decisions", [*arguments, *job_ids[start : start + _MAX_JOBS_PER_CALL]])
    return outcomes


def purge_jobs(statuses: Sequence[Status] = FINAL_STATUSES, older_than_s: float = 0) -> Operation[int]:
    """Delete the jobs that have had one of the final `statuses` for `older_than_s`, and return their number.

    Jobs that an open request still needs are kept.
    """
    total_count = 0
    for status in statuses:
        if status not in FINAL_STATUSES:
            raise SkillqError("INVALID_INPUT", f"Only finished jobs can be deleted. Cancel the {status} ones first.")
        skipped_count = 0
        has_more = True
        while has_more:
            reply = yield ScriptCall("purge_jobs", [status, older_than_s, skipped_count])
            deleted_count, skipped_count, has_more = reply
            total_count += deleted_count
    return total_count
