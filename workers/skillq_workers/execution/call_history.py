"""Keeps a later attempt or a retry of a calling skill from repeating its at-most-once calls.

A call that matches an earlier one gets that job's result. A call that could repeat an earlier one, because its
input differs or the earlier outcome is unknown, waits for approval.
"""

from typing import NamedTuple

import msgspec

from skillq.catalog.manifest import fold_name
from skillq.jobs.call_records import CallRecord, list_call_records, save_call_record
from skillq.jobs.job_data import get_record_fields
from skillq.storage.operations import Operation
from skillq.workflows.failure_policy import EFFECT_UNKNOWN_CODES


class CallPlan(NamedTuple):
    record: CallRecord
    is_reused: bool = False
    """`record.job_id` is an existing job, whose result answers the call."""
    question: str | None = None
    """If set, the new job must wait for approval with this question."""


def plan_call(origin_id: str, call: CallRecord) -> Operation[CallPlan]:
    """Decide how to serve `call`, given the at-most-once calls recorded for the outermost caller `origin_id`."""
    history = yield from list_call_records(origin_id)
    if same_call := next((record for record in history if record.key == call.key), None):
        (status,) = yield from get_record_fields(same_call.job_id, "status")
        is_own_child = same_call.caller_id == call.caller_id
        if status == "success" or (is_own_child and status not in ("", "cancelled")):
            reused = msgspec.structs.replace(call, job_id=same_call.job_id, is_in_doubt=same_call.is_in_doubt)
            yield from save_call_record(origin_id, reused)
            return CallPlan(reused, is_reused=True)
        repeated_calls = [same_call]
    else:
        skill_name = fold_name(call.skill)
        repeated_calls = [
            record for record in history if fold_name(record.skill) == skill_name and call.is_rerun_of(record)
        ]
    for record in repeated_calls:
        if (yield from _may_have_taken_effect(record)):
            question = (
                f"{call.skill} must never run twice, and an earlier attempt may have run it already. Run it again?"
            )
            return CallPlan(msgspec.structs.replace(call, is_in_doubt=True), question=question)
    return CallPlan(call)


def _may_have_taken_effect(record: CallRecord) -> Operation[bool]:
    """Return False only if the job of `record` is known to have never started, or to have failed without effect."""
    status, code, attempts, has_children = yield from get_record_fields(
        record.job_id, "status", "code", "attempts", "has_children"
    )
    if record.is_in_doubt or not status:
        return True
    has_failed_cleanly = status == "error" and code not in EFFECT_UNKNOWN_CODES and not has_children
    return int(attempts or 0) > 0 and not has_failed_cleanly
