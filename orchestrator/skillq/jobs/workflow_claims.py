"""A worker's claim on a workflow run that is due, as `claim_due_workflow` in job_hierarchy.lua returns it.

A claim only keeps other workers from doing the same work. The revision check in commit_workflow_update.lua is what
guarantees that one update is applied for each revision.
"""

from typing import NamedTuple

import msgspec


class WorkflowRecord(msgspec.Struct, rename={"root_workflow_id": "home", "key_prefix": "path", "job_capacity": "room"}):
    """The fields of a workflow's job record that the engine reads."""

    id: str
    skill: str
    digest: str
    status: str
    revision: int = 0
    root_workflow_id: str = ""
    """The outermost workflow, whose hash holds the step results. Empty if that is this workflow."""
    key_prefix: str = ""
    """The prefix of a nested workflow's result keys in that hash."""
    decided_by: str | None = None
    job_capacity: int | None = None
    """How many jobs the run may start now. None unless its token has a limit or Redis is nearly full."""
    root: str = ""
    """The id of the outermost job, if this one has a parent."""
    policy_version: str = ""


class WorkflowClaim(NamedTuple):
    record: WorkflowRecord
    state_json: bytes
    """The run's `RunState`. Empty before its first update."""
    now_s: float
    """The time in Redis, in seconds since the epoch."""
    step_results: dict[str, bytes]
    """The result JSON of each step job that has finished since the last update, by result key without `key_prefix`."""
    result_count: int
    """How many entries of the run's queue of finished steps that covers. A key can occur in it more than once."""


_decode_record = msgspec.json.Decoder(WorkflowRecord, strict=False).decode


def parse_workflow_claim(reply: list[bytes] | None) -> WorkflowClaim | None:
    """Convert the reply of `claim_due_workflow`, which is None if no workflow is due."""
    if not reply:
        return None
    record_json, state_json, now_us, *keys_and_results = reply
    record = _decode_record(record_json)
    step_results = {
        key.decode().removeprefix(record.key_prefix): result_json
        for key, result_json in zip(keys_and_results[::2], keys_and_results[1::2], strict=True)
    }
    return WorkflowClaim(
        record=record,
        state_json=state_json,
        now_s=int(now_us) / 1e6,
        step_results=step_results,
        result_count=len(keys_and_results) // 2,
    )
