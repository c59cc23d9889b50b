"""Wait for a job, and report on stderr its progress, its workflow steps and the reason for any delay."""

import time

from skillq.cli import output
from skillq.client.sync_client import Client, Job
from skillq.errors import TransientConnectionError
from skillq.results import Result, StepInfo

_POLL_INTERVAL_S = 0.25
_EXPLAIN_QUEUE_AFTER_S = 2
_ITEM_COUNT_INTERVAL_S = 1
_STATUS_SYMBOLS = {"running": "…", "waiting": "?", "success": "✓", "error": "✗", "skipped": "-", "cancelled": "-"}


def wait_with_progress(client: Client, job: Job, timeout_s: float | None) -> Result:
    """Return the result of `job` when it finishes, or its current status after `timeout_s`. None waits indefinitely."""
    started_at = time.monotonic()
    step_printer = _StepPrinter(job)
    outage_message = (
        f"{'Redis' if client.redis_config else 'The server'} is unreachable. Still waiting for job {job.id}."
    )
    last_message = ""
    while True:
        remaining_s = _POLL_INTERVAL_S if timeout_s is None else started_at + timeout_s - time.monotonic()
        result = job.result(timeout=max(min(remaining_s, _POLL_INTERVAL_S), 0))
        message = outage_message
        if result.version is not None:  # During an outage, `job.result` returns a result without a version.
            try:
                step_printer.print_changes()
                message = _describe_status(client, job, result, step_printer.is_workflow, time.monotonic() - started_at)
            except TransientConnectionError:
                message = outage_message
        if result.final or remaining_s < _POLL_INTERVAL_S:
            return result
        if message and message != last_message:
            output.print_diagnostic(message)
            last_message = message


def describe_wait_reason(client: Client, job: Job, explain_queue: bool = True) -> str:
    """Describe the approval that `job` awaits or, with `explain_queue`, why no worker can start it. Else return ""."""
    if approvals := job.approvals():
        first = approvals[0]
        question = first.question or ("" if first.job_id == job.id else f"May {first.skill} run?")
        others = f" ({len(approvals) - 1} more are waiting)" if len(approvals) > 1 else ""
        return f"{question}\nWaiting for approval{others}: skillq jobs approve {first.job_id}".lstrip()
    if not explain_queue:
        return ""
    info = job.info()
    if info.status != "queued" and info.kind != "workflow":
        return ""
    blockers = client.run_operation(client.service.list_blockers(job.id))
    return "\n".join(f"{blocker.problem} To fix it: {blocker.fix}" for blocker in blockers)


def format_step(step: StepInfo) -> str:
    details = []
    if step.total is not None:
        details.append(f"{step.done:,}/{step.total:,}")
    if step.visits > 1:
        details.append(f"visit {step.visits}")
    if step.status in ("skipped", "cancelled"):
        details.append(step.status)
    if step.decided_by:
        details.append(f"decided by {step.decided_by}")
    if step.code:
        details.append(step.code)
    if step.sent_back_by:
        details.append(f"sent back by {step.sent_back_by}")
    return f"{_STATUS_SYMBOLS[step.status]} {step.id}  {', '.join(details)}".rstrip()


def _describe_status(client: Client, job: Job, result: Result, is_workflow: bool, elapsed_s: float) -> str:
    if result.final:
        return ""
    if reason := describe_wait_reason(client, job, explain_queue=elapsed_s > _EXPLAIN_QUEUE_AFTER_S):
        return reason
    if result.status == "running" and (progress := result.progress) and not is_workflow:
        amounts = "/".join(f"{amount:,.10g}" for amount in (progress.done, progress.total) if amount is not None)
        return f"{amounts} {progress.message}".strip()
    return ""


class _StepPrinter:
    """Prints a line when a workflow step changes its status, and at most once a second when only its counts change."""

    def __init__(self, job: Job) -> None:
        self.is_workflow = False
        self._job = job
        self._has_read_kind = False
        self._printed_steps: dict[str, StepInfo] = {}
        self._printed_at = 0.0

    def print_changes(self) -> None:
        if not self._has_read_kind:
            self.is_workflow = self._job.info().kind == "workflow"
            self._has_read_kind = True
        if not self.is_workflow:
            return
        is_count_due = time.monotonic() - self._printed_at > _ITEM_COUNT_INTERVAL_S
        for step in self._job.steps():
            printed = self._printed_steps.get(step.id)
            has_new_status = not printed or (printed.status, printed.visits) != (step.status, step.visits)
            if has_new_status or (printed != step and is_count_due):
                self._printed_steps[step.id] = step
                self._printed_at = time.monotonic()
                output.print_diagnostic(format_step(step))
