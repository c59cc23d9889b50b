"""The stored state of a workflow run. Its JSON is part of the data format: `rename` holds the stored field names.

The state holds no step results, only their keys in the run's result hash. A result key is never reused. It is
STEP.EXECUTION for a result that the engine computed, and STEP.EXECUTION.ITEM for the result of a job.
"""

from typing import Any, Literal

import msgspec

from skillq.jobs import job_queries
from skillq.results import FINAL_STATUSES, StepInfo
from skillq.storage import keys
from skillq.storage.operations import HashRead, Operation


class PreviousOutput(msgspec.Struct, frozen=True, array_like=True):
    """The keys of a branch's latest results that had data and files. An empty key means the workflow's input."""

    data_key: str = ""
    files_key: str = ""


class StepExecution(
    msgspec.Struct,
    omit_defaults=True,
    rename={"result_key": "value", "done_count": "done", "item_count": "total", "error_code": "code"},
):
    """The latest execution of one step."""

    number: int
    """1 at first, and one more each time that a fallback repeats the step."""
    previous: PreviousOutput
    """The branch's previous output when the step started. A fallback restores it."""
    status: Literal["running", "success", "error", "skipped", "cancelled", "undone"] = "running"
    """`undone` means that a fallback discarded the result, and the step has not started again."""
    result_key: str = ""
    """Empty until the step has finished."""
    job_id: str | None = None
    done_count: int = 0
    item_count: int | None = None
    """None for a step without `for_each`."""
    decided_by: str | None = None
    error_code: str | None = None
    sent_back_by: str | None = None
    """Who last approved a fallback after this step's failure. Later executions keep it."""


class StepProgress(
    msgspec.Struct,
    omit_defaults=True,
    rename={
        "started_count": "started",
        "open_items": "open",
        "items_to_restart": "again",
        "possibly_executed_items": "in_doubt",
    },
):
    """The progress of a running step. Items are identified by index; a step without `for_each` has only item 0."""

    started_count: int = 0
    open_items: dict[int, bool] = {}
    """The items that have an unfinished job, and whether that job runs the substitute skill of `on_failure.use`."""
    items_to_restart: dict[int, None] = {}
    """An ordered set of the items that had not succeeded when the run was resumed."""
    possibly_executed_items: set[int] = set()
    """Items of an `at_most_once` skill that may have run. Each start needs approval, until one succeeds."""
    gathered_bytes: int = 0
    """The total size of the items' results so far."""
    branches: dict[str, "BranchState"] = {}
    """The branches of a `parallel` or `steps` group, by the id of their first step."""


class PendingFallbackApproval(msgspec.Struct, rename={"result_key": "slot", "target_id": "target"}):
    """A failure whose fallback to the step `target_id` is waiting for approval."""

    result_key: str
    """Where the approval job stores its result."""
    target_id: str
    error: dict[str, Any]


class BranchState(
    msgspec.Struct, omit_defaults=True, rename={"step_id": "at", "progress": "work", "pending_approval": "question"}
):
    """The position of the run in one block of steps."""

    step_id: str | None
    """The current step, or None once the block has ended."""
    previous: PreviousOutput = PreviousOutput()
    progress: StepProgress | None = None
    """None until the current step has started."""
    pending_approval: PendingFallbackApproval | None = None


class RunState(
    msgspec.Struct,
    omit_defaults=True,
    rename={"executions": "visits", "fallback_counts": "fallbacks", "resume_count": "resumed"},
):
    main: BranchState
    executions: dict[str, StepExecution] = {}
    """By step id, in the order in which they started."""
    fallback_counts: dict[str, int] = {}
    """How often each step's `fallback_to` has been used."""
    resume_count: int = 0
    """How often the run has been retried. It is hashed into job ids, so a restarted item gets a new job."""


decode_state = msgspec.json.Decoder(RunState).decode


def list_steps(job_id: str) -> Operation[list[StepInfo]]:
    """Return the steps of the job `job_id` in the order in which they started. Empty if it is not a workflow."""
    job = yield from job_queries.get_job_info(job_id)
    state_json = yield HashRead(keys.JOB_DATA_PREFIX + job_id, "state")
    approvals = yield from job_queries.list_job_approvals(job_id)
    if not state_json:
        return []
    waiting_step_ids = {approval.step for approval in approvals if approval.parent_id == job_id}
    steps = []
    for step_id, execution in decode_state(state_json).executions.items():
        if execution.status == "undone":
            continue
        step = StepInfo(
            id=step_id,
            status=execution.status,
            visits=execution.number,
            job_id=execution.job_id,
            done=None if execution.item_count is None else execution.done_count,
            total=execution.item_count,
            decided_by=execution.decided_by,
            code=execution.error_code if execution.status == "error" else None,
            sent_back_by=execution.sent_back_by,
        )
        if step.status == "running" and job.status in FINAL_STATUSES:
            step.status = "cancelled"
        elif step.status == "running" and step_id in waiting_step_ids:
            step.status = "waiting"
        steps.append(step)
    return steps
