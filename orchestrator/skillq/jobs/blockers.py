"""Explains why jobs cannot proceed, and what the operator can do about it."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from skillq.jobs.job_data import get_record_fields
from skillq.storage.health import FREE_MEMORY_HINT
from skillq.storage.operations import Operation, ScriptCall

BlockerReason = Literal[
    "no_worker",
    "no_function",
    "no_sandbox",
    "redis_full",
    "worker_error",
    "overdue",
    "schedule_failed",
    "version_at_risk",
    "approval",
    "long_wait",
]

_FUNCTION_FIX = "Start a worker with that code and read its log, or cancel the jobs and submit them again."
_MESSAGES: dict[BlockerReason, tuple[str, str]] = {
    "no_worker": ('No worker serves the domain "{domain}".', "skillq worker --domain {domain}"),
    "no_function": ("No worker has {function}.", _FUNCTION_FIX),
    "no_sandbox": ('No worker of the domain "{domain}" can create a sandbox.', "Run `skillq doctor` on those hosts."),
    "redis_full": ("Redis is nearly full, so workers claim nothing.", FREE_MEMORY_HINT),
    "worker_error": ('A worker cannot start or finish jobs of the domain "{domain}".', "Read that worker's log."),
    "overdue": ("No worker is processing due jobs, schedules, workflows and lost attempts.", "skillq worker"),
    "schedule_failed": ("A schedule's latest firing created no job.", "Correct or remove the schedule."),
    "version_at_risk": (
        "No worker has {function}, which open jobs will need. They move to a version that accepts their input, "
        "unless they pin this one.",
        _FUNCTION_FIX,
    ),
    "approval": ("Jobs have waited for approval for over a day.", "skillq jobs list --status waiting"),
    "long_wait": (
        'Jobs of the domain "{domain}" have been queued for over five minutes.',
        "Add workers, or raise the skill's `concurrency` or `rate`.",
    ),
}


class BlockerExplanation(msgspec.Struct, frozen=True):
    problem: str
    fix: str


class Blocker(msgspec.Struct):
    """One cause that keeps jobs from proceeding, as the Lua scripts report it."""

    reason: BlockerReason
    domain: str = ""
    skill: str = ""
    version: str = ""
    detail: str = ""
    job_count: int = 0

    def build_explanation(self) -> BlockerExplanation:
        """Return the problem and its fix as sentences for the operator."""
        function = f"version {self.version} of the function {self.skill}" if self.skill else "a version of a function"
        problem, fix = (text.format(domain=self.domain, function=function) for text in _MESSAGES[self.reason])
        return BlockerExplanation(f"{problem} {self.detail}".strip(), fix)


decode_blocker = msgspec.json.Decoder(Blocker).decode


def explain_version_blockers(digests: Sequence[str]) -> Operation[list[BlockerExplanation]]:
    """Return, without duplicates, what would keep a queued job of any of the versions `digests` from starting."""
    reply = yield ScriptCall("find_job_blockers", digests)
    return list(dict.fromkeys(decode_blocker(blocker_json).build_explanation() for blocker_json in reply))


def explain_job_blockers(job_id: str) -> Operation[list[BlockerExplanation]]:
    """Return what would keep `job_id` from starting while it is queued."""
    (digest,) = yield from get_record_fields(job_id, "digest")
    return (yield from explain_version_blockers([digest] if digest else []))
