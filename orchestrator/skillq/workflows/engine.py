"""Compute a run's next state from its stored state and the results of the step jobs that have finished.

Nothing here writes to Redis: the outcome is a `StateUpdate`, which the caller commits atomically.
An unhandled failure leaves each branch at its current step, so that a retry can resume from there.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from skillq.catalog.workflow_definition import Step
from skillq.errors import SkillqError
from skillq.gateway.skill_validator import to_json
from skillq.limits import MAX_GATHERED_MB, MAX_ITEMS, MB
from skillq.results import Progress
from skillq.workflows import failure_policy
from skillq.workflows.compiled_workflow import OUTPUT_TEMPLATE_KEY, CompiledWorkflow
from skillq.workflows.expression_scope import ExpressionScope
from skillq.workflows.failure_policy import StepFailedError
from skillq.workflows.file_resolution import FileResolver, merge_files
from skillq.workflows.run_context import INPUT_KEY, RunContext, StepResult
from skillq.workflows.secret_values import find_secret_references
from skillq.workflows.state import (
    BranchState,
    PendingFallbackApproval,
    PreviousOutput,
    RunState,
    StepExecution,
    StepProgress,
)
from skillq.workflows.state_update import StateUpdate
from skillq.workflows.step_jobs import StepJobManager

_MAX_STEPS_IN_PROGRESS_MESSAGE = 20


class WorkflowEngine:
    """Computes one update, and modifies `state` in place. Create a new engine for each update."""

    def __init__(
        self,
        workflow: CompiledWorkflow,
        run: RunContext,
        state: RunState,
        step_results: dict[str, bytes],
        now_s: float,
    ) -> None:
        """`step_results` holds the results of the jobs that finished since the last update, by result key."""
        self._templates = workflow.templates
        self._graph = workflow.graph
        self._run = run
        self._state = state
        self._update = StateUpdate()
        self._scope = ExpressionScope(run, state, now_s)
        self._jobs = StepJobManager(workflow, run, state, self._scope, self._update, step_results)

    def compute_update(self, resuming: bool) -> StateUpdate:
        """Advance the run as far as possible. `resuming` is true for the first update of a retry of a failed run."""
        update = self._update
        is_first_update = resuming or not self._state.executions
        if is_first_update:
            self._mark_secret_inputs()
        if resuming:
            self._resume_run()
        try:
            if self._advance_branch(self._state.main):
                update.outcome = self._encode_output(self._state.main.previous)
                update.end_status = "success"
        except StepFailedError as failure:
            update.jobs_to_start.clear()
            masked = {name: self._run.secrets.mask_message(failure.error[name]) for name in ("message", "details")}
            update.set_error(failure.error | masked)
        if is_first_update or update.end_status:
            update.secrets = self._run.list_request_secrets(update.outcome)
        update.state = msgspec.json.encode(self._state)
        update.progress = self._compute_progress()
        return update

    def _mark_secret_inputs(self) -> None:
        """Mark the parts of the input and context that a step will take as `writeOnly`, before that step starts."""
        run = self._run
        variables = {"input": run.get_result(INPUT_KEY)["data"], "context": run.context}
        for step in self._graph.steps.values():
            if step.skill and (validator := run.get_validator(step.skill)).has_secrets:
                params = self._templates[step.id, "params"]
                run.secrets.add_values(find_secret_references(params, validator.input_node, variables))

    def _advance_branch(self, branch: BranchState, collects_failures: bool = False) -> bool:
        """Advance `branch` until it has to wait. Return whether it has reached the end of its block."""
        while branch.step_id is not None:
            step = self._graph.steps[branch.step_id]
            try:
                if not self._advance_step(step, branch):
                    return False
            except StepFailedError as failure:
                self._handle_failure(step, branch, failure, collects_failures)
        return True

    def _advance_step(self, step: Step, branch: BranchState) -> bool:
        """Make one transition of `step`, the current step of `branch`. Return False if the branch has to wait."""
        if branch.pending_approval:
            return self._apply_approval_result(step, branch, branch.pending_approval)
        if branch.progress is None:
            if self._jobs.must_pause():
                return False
            try:
                self._start_step(step, branch)
            except SkillqError as error:
                raise StepFailedError.from_result(step, failure_policy.build_error_result(error)) from None
            return True
        if step.kind in ("skill", "approve"):
            result_key = self._jobs.advance_jobs(step, branch, branch.progress)
        else:
            result_key = self._join_branches(step, branch, branch.progress)
        if result_key is None:
            return False
        self._finish_step(step, branch, result_key)
        return True

    def _start_step(self, step: Step, branch: BranchState) -> None:
        """Record a new execution of `step`, and evaluate its `if` and `for_each`. No job starts yet."""
        # Removing the earlier entry first keeps `executions` in the order in which they started.
        earlier = self._state.executions.pop(step.id, None)
        execution = self._state.executions[step.id] = StepExecution(
            number=earlier.number + 1 if earlier else 1,
            previous=branch.previous,
            sent_back_by=earlier.sent_back_by if earlier else None,
        )
        is_true = step.condition is None or self._scope.render_template(self._templates[step.id, "if"])
        if type(is_true) is not bool:
            raise _build_type_error(step.condition, "true or false", is_true)
        if step.kind == "if":
            execution.result_key = self._jobs.save_step_result(step, {"status": "success", "data": is_true})
            execution.status = "success"
            branch.step_id = self._graph.get_next_id(step, step.then if is_true else step.otherwise)
            summary = f"`{step.condition}` is {str(is_true).lower()}: on to {branch.step_id or 'the end'}."
            self._update.add_trace_event(step.id, summary)
            return
        if not is_true:
            self._update.add_trace_event(step.id, f"Skipped, because `{step.condition}` is false.")
            self._finish_step(step, branch, self._jobs.save_step_result(step, {"status": "skipped"}))
            return
        if step.for_each is not None:
            items = self._scope.render_template(self._templates[step.id, "for_each"])
            if type(items) is not list:
                raise _build_type_error(step.for_each, "a list", items)
            if len(items) > MAX_ITEMS:
                raise SkillqError("TOO_LARGE", f"for_each takes at most {MAX_ITEMS:,} items, got {len(items):,}.")
            self._jobs.save_items(step, items)
            execution.item_count = len(items)
            self._update.add_trace_event(step.id, f"It runs for each of {len(items):,} items.")
        first_steps = step.parallel or step.steps[:1]
        branches = {first.id: BranchState(step_id=first.id, previous=branch.previous) for first in first_steps}
        branch.progress = StepProgress(branches=branches)

    def _join_branches(self, step: Step, branch: BranchState, progress: StepProgress) -> str | None:
        """Advance the branches of a `parallel` or `steps` group. Return its result key once all have ended."""
        # This is a list, so that the branches after one that has to wait are advanced too.
        have_ended = [self._advance_branch(inner, step.collect_failures) for inner in progress.branches.values()]
        if not all(have_ended):
            return None
        joined: StepResult = {"status": "success"}
        if step.steps:
            (last_output,) = (inner.previous for inner in progress.branches.values())
            if last_output.data_key != branch.previous.data_key:
                joined["data"] = self._run.get_result(last_output.data_key)["data"]
            if last_output.files_key != branch.previous.files_key:
                joined["files"] = self._run.get_result(last_output.files_key)["files"]
        else:
            executions = self._state.executions
            results = {inner.id: self._run.get_result(executions[inner.id].result_key) for inner in step.parallel}
            joined["data"] = {step_id: result.get("data") for step_id, result in results.items()}
            joined["failures"] = [
                {"step": step_id, "error": result["error"]} for step_id, result in results.items() if "error" in result
            ]
            joined["files"] = merge_files(results, joined["data"])
        return self._jobs.save_step_result(step, joined)

    def _finish_step(self, step: Step, branch: BranchState, result_key: str) -> None:
        """Record the result of `step`, and move `branch` to the next step."""
        result = self._run.get_result(result_key)
        execution = self._state.executions[step.id]
        execution.status = result["status"]
        execution.result_key = result_key
        branch.previous = PreviousOutput(
            data_key=result_key if result.get("data") is not None else branch.previous.data_key,
            files_key=result_key if result.get("files") else branch.previous.files_key,
        )
        branch.step_id = self._graph.get_next_id(step)
        branch.progress = None

    def _handle_failure(
        self, step: Step, branch: BranchState, failure: StepFailedError, collects_failures: bool
    ) -> None:
        """Apply `fallback_to` or `continue` of `step`. Re-raise `failure` to the enclosing step if neither applies."""
        policy = step.on_failure
        error = failure.error
        execution = self._state.executions[step.id]
        execution.status = "error"
        execution.error_code = error["code"]

        if not failure.fallback_step and policy.fallback_to and failure_policy.allows_fallback(step, error):
            fallback_count = self._state.fallback_counts.get(step.id, 0)
            max_count = 1 if policy.max_retries is None else policy.max_retries
            if fallback_count < max_count and not failure.fallback_rejected:
                self._state.fallback_counts[step.id] = fallback_count + 1
                failure.fallback_step = step
        if failure.fallback_step:
            target = self._graph.steps[failure.fallback_step.on_failure.fallback_to or ""]
            if self._graph.block_by_step_id[target.id] is not self._graph.block_by_step_id[step.id]:
                raise failure  # The enclosing step that is in the target's block performs the fallback.
            self._cancel_jobs(branch)
            self._start_fallback(step, branch, failure.fallback_step, target, error)
            return

        if not (collects_failures or policy.continues_after(error["code"])):
            raise failure
        self._cancel_jobs(branch)
        self._update.add_trace_event(step.id, f"It failed with {error['code']}, and the workflow goes on.")
        details = error["details"]
        step_error = details["error"] if details["step"] == step.id else error
        result = {"status": "error", "error": step_error, "job_id": details["job_id"]}
        self._finish_step(step, branch, self._jobs.save_step_result(step, result))

    def _start_fallback(
        self, step: Step, branch: BranchState, failed_step: Step, target: Step, error: dict[str, Any]
    ) -> None:
        """Rewind `branch` to `target`, or request approval for that. `step` is `failed_step` or encloses it.

        Approval is required if `max_retries` is not set, or if an `at_most_once` skill would run again.
        """
        executions = self._state.executions
        at_most_once_skills = [
            reference
            for started in self._list_started_steps(target)
            if executions[started.id].status not in ("skipped", "undone")
            for reference in started.skills
            if self._run.get_inheritance(reference).at_most_once
        ]
        if failed_step.on_failure.max_retries is not None and not at_most_once_skills:
            self._rewind_branch(branch, target)
            return
        result_key = f"{self._jobs.get_execution_key(step)}.back{sum(self._state.fallback_counts.values())}"
        executions[step.id].status = "running"
        branch.pending_approval = PendingFallbackApproval(result_key=result_key, target_id=target.id, error=error)
        question = f'{error["message"][:2000]} Go back to "{target.id}"?'
        if at_most_once_skills:
            question += f" {at_most_once_skills[0]} must never run twice, and would."
        self._jobs.request_approval(msgspec.structs.replace(step, timeout_s=None), result_key, question)

    def _apply_approval_result(self, step: Step, branch: BranchState, approval: PendingFallbackApproval) -> bool:
        """Rewind `branch` if the fallback was approved, or raise the original failure. Return False if undecided."""
        result = self._jobs.get_approval_result(approval.result_key)
        if result is None:
            return False
        branch.pending_approval = None
        execution = self._state.executions[step.id]
        if result["status"] != "success":
            execution.decided_by = result.get("decided_by")
            raise StepFailedError(approval.error, fallback_rejected=True)
        execution.sent_back_by = result.get("decided_by")
        self._rewind_branch(branch, self._graph.steps[approval.target_id])
        return True

    def _rewind_branch(self, branch: BranchState, target: Step) -> None:
        """Move `branch` back to `target`, and discard the results of that step and of those after it."""
        executions = self._state.executions
        undone_ids = {step.id for step in self._list_started_steps(target)}
        summary = f"After its failure, the workflow goes back to {target.id}."
        self._update.add_trace_event(branch.step_id or "", summary)
        # This is the execution of the target, unless the run took a path that bypassed the target.
        first_execution = next(
            execution
            for step_id, execution in executions.items()
            if step_id in undone_ids and execution.status != "undone"
        )
        branch.step_id = target.id
        branch.previous = first_execution.previous
        branch.progress = None
        for step_id in undone_ids:
            executions[step_id].status = "undone"
            executions[step_id].result_key = ""

    def _list_started_steps(self, target: Step) -> list[Step]:
        """Return those of `target`, the steps that can follow it, and their nested steps, that have started."""
        steps = (inner for step in self._graph.list_reachable_steps(target) for inner in step.walk_steps())
        return [step for step in steps if step.id in self._state.executions]

    def _iterate_active_branches(self, branch: BranchState) -> Iterator[tuple[Step, BranchState]]:
        """Yield `branch` and its nested branches that have not ended, each with its current step."""
        if branch.step_id is None:
            return
        yield self._graph.steps[branch.step_id], branch
        if branch.progress:
            for inner in branch.progress.branches.values():
                yield from self._iterate_active_branches(inner)

    def _cancel_jobs(self, outer_branch: BranchState) -> None:
        """Cancel the unfinished step jobs and approval requests of `outer_branch` and its nested branches."""
        for step, branch in self._iterate_active_branches(outer_branch):
            if branch.progress:
                for index, is_substitute in branch.progress.open_items.items():
                    self._jobs.cancel_job(f"{self._jobs.get_execution_key(step)}.{index}", is_substitute)
            if branch.pending_approval:
                self._jobs.cancel_job(branch.pending_approval.result_key)
            execution = self._state.executions.get(step.id)
            if execution and execution.status == "running":
                execution.status = "cancelled"

    def _resume_run(self) -> None:
        """Prepare the state of a failed run for a retry. Fallback counts start again at zero."""
        self._state.resume_count += 1
        self._state.fallback_counts.clear()
        for step, branch in self._iterate_active_branches(self._state.main):
            branch.pending_approval = None
            if branch.progress:
                self._state.executions[step.id].status = "running"
                self._jobs.resume_step(step, branch.progress)

    def _encode_output(self, previous: PreviousOutput) -> bytes:
        """Return the run's data and files as JSON. Without an `output` template, the data is that of `previous`."""
        resolver = FileResolver(self._run, self._scope)
        files = resolver.get_files(previous.files_key) if previous.files_key else {}
        template = self._templates.get(OUTPUT_TEMPLATE_KEY)
        try:
            if template is None:
                data = self._run.get_result(previous.data_key)["data"] if previous.data_key else None
            else:
                rendered = self._scope.render_template(template)
                data, files = resolver.add_referenced_files(template, rendered, files, previous_key=None)
            data_json = to_json(data, "output", MAX_GATHERED_MB * MB)
        except SkillqError as error:
            raise StepFailedError.from_result(Step(id="output"), failure_policy.build_error_result(error)) from None
        return msgspec.json.encode({"data": msgspec.Raw(data_json), "files": list(files.values())})

    def _compute_progress(self) -> Progress:
        """Count the finished steps, and name the running ones in the message."""
        executions = self._state.executions
        labels = []
        for step_id, execution in executions.items():
            if execution.status != "running":
                continue
            if execution.item_count is None:
                labels.append(step_id)
            else:
                labels.append(f"{step_id} {execution.done_count:,}/{execution.item_count:,}")
        return Progress(
            done=sum(1 for execution in executions.values() if execution.result_key),
            total=len(self._graph.steps),
            message=", ".join(labels[:_MAX_STEPS_IN_PROGRESS_MESSAGE]),
        )


def _build_type_error(expression: Any, expected: str, value: Any) -> SkillqError:
    """Describe an `if` or `for_each` expression that evaluated to `value`, whose type is not the `expected` one."""
    source = str(expression).strip().removeprefix("${{").removesuffix("}}").strip()
    actual = msgspec.json.encode(value)[:60].decode(errors="ignore")  # Truncation can split the last character.
    message = f"`{source:.200}` must give {expected}, not {actual}."
    return SkillqError("INVALID_EXPRESSION", message, retryable=False, details={"expression": source})
