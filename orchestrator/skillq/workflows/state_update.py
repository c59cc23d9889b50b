"""One atomic update of a workflow run, and the Redis operations that claim a run and commit its update."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from skillq.jobs.leases import ClaimRequest, ClaimResponse, parse_claim_response
from skillq.jobs.workflow_claims import WorkflowClaim, WorkflowRecord, parse_workflow_claim
from skillq.results import Progress
from skillq.storage.operations import Argument, Operation, ScriptCall

_MAX_TRACE_EVENTS = 100

_encode_json = msgspec.json.Encoder().encode


class StepJob(NamedTuple):
    """A job that an update creates."""

    fields: dict[str, Any]
    """Fields of its job record, and the instructions that commit_workflow_update.lua reads beside them."""
    input_json: bytes = b"{}"
    files_json: bytes = b""
    """Its input files, as references to contents that the run has already stored."""


@dataclass
class StateUpdate:
    state: bytes = b""
    """The new `RunState`, as JSON."""
    progress: Progress = field(default_factory=Progress)
    results: dict[str, bytes] = field(default_factory=dict)
    """The step results that the engine computed, by result key."""
    jobs_to_start: dict[str, StepJob] = field(default_factory=dict)
    """By job id."""
    jobs_to_cancel: list[str] = field(default_factory=list)
    trace_events: list[str] = field(default_factory=list)
    """The engine's decisions, each a JSON object."""
    has_more_work: bool = False
    """The update reached its size or time limit, so the run is due again at once."""
    end_status: str = ""
    """Empty while the run continues. Otherwise `success`, `error`, `retryable`, or `unconfirmed` to await approval."""
    error_code: str = ""
    outcome: bytes = b""
    """The run's data and files, or its error, as JSON."""
    secrets: list[str] = field(default_factory=list)
    """The `writeOnly` values that the run's input or outcome may hold."""

    def add_trace_event(self, step_id: str, summary: str) -> None:
        self.trace_events.append(_encode_json({"step": step_id, "summary": summary}).decode())

    def set_error(self, error: dict[str, Any]) -> None:
        """End the run with `error`, which has the fields of a `JobError`."""
        self.end_status = "retryable" if error["retryable"] else "error"
        self.error_code = error["code"]
        self.outcome = _encode_json({"error": error})


class UpdateReply(NamedTuple):
    status: bytes
    """`ok` if the update was applied, `stale` if it no longer applies, or `full` if Redis has no memory for it."""
    next_claim: WorkflowClaim | None
    claim_response: ClaimResponse | None
    """The jobs that were claimed, if a claim was requested and `next_claim` is None."""


def claim_workflow(lease_s: float) -> Operation[WorkflowClaim | None]:
    """Claim a workflow that is due for `lease_s` seconds. Return None if there is none."""
    return parse_workflow_claim((yield ScriptCall("claim_workflow", [lease_s])))


def commit_update(
    record: WorkflowRecord,
    update: StateUpdate,
    *,
    consumed_count: int,
    worker: str,
    lease_s: float,
    claim: ClaimRequest | None,
) -> Operation[UpdateReply]:
    """Apply `update`, unless the run has changed since `record` was read.

    `consumed_count` is how many of the claim's step results the update has processed. The same request claims the
    next due workflow unless `lease_s` is 0, and if it claims none, it claims jobs with `claim`.
    """
    header: dict[str, Any] = {
        "id": record.id,
        "revision": record.revision,
        "worker": worker,
        "consumed_count": consumed_count,
        "cancel": update.jobs_to_cancel,
        "trace_events": update.trace_events[:_MAX_TRACE_EVENTS],
        "result_count": len(update.results),
        "has_more_work": update.has_more_work,
        "progress": _encode_json(update.progress).decode(),
    }
    # JSON null is truthy in Lua, so an unset field is omitted.
    if update.secrets:
        header["secrets"] = _encode_json(update.secrets).decode()
    if claim:
        header["claim"] = claim
    if lease_s:
        header["lease_s"] = lease_s
    if update.end_status:
        header["end_status"] = update.end_status
        header["code"] = update.error_code

    arguments: list[Argument] = [_encode_json(header), update.state, update.outcome]
    for result_key, result_json in update.results.items():
        arguments += (record.key_prefix + result_key, result_json)
    for job_id, job in update.jobs_to_start.items():
        arguments += (job_id, _encode_json(job.fields), job.input_json, job.files_json)
    status, workflow_reply, claim_reply = yield ScriptCall("commit_workflow_update", arguments)
    return UpdateReply(
        status=status,
        next_claim=parse_workflow_claim(workflow_reply),
        claim_response=parse_claim_response(claim_reply) if claim_reply else None,
    )
