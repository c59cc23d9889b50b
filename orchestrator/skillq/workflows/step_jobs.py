"""Start the jobs of `skill` and `approve` steps, and record their results, as part of one state update."""

import time
from typing import Any

import msgspec

from skillq.catalog.workflow_definition import Step
from skillq.errors import SkillqError
from skillq.expressions.templates import to_text
from skillq.gateway.masking import mask_input
from skillq.limits import MAX_GATHERED_MB, MB
from skillq.workflows import failure_policy
from skillq.workflows.compiled_workflow import CompiledWorkflow
from skillq.workflows.expression_scope import ExpressionScope
from skillq.workflows.failure_policy import StepFailedError, StepInputError
from skillq.workflows.file_resolution import merge_files
from skillq.workflows.run_context import RunContext, StepResult
from skillq.workflows.state import BranchState, RunState, StepProgress
from skillq.workflows.state_update import StateUpdate, StepJob
from skillq.workflows.step_job_builder import StepJobBuilder

# The limits of one update. The next update continues where it stopped.
_MAX_UPDATE_S = 0.2
_MAX_UPDATE_JOBS = 1000
_MAX_UPDATE_BYTES = 8 * MB


class StepJobManager:
    def __init__(
        self,
        workflow: CompiledWorkflow,
        run: RunContext,
        state: RunState,
        scope: ExpressionScope,
        update: StateUpdate,
        step_results: dict[str, bytes],
    ) -> None:
        """`step_results` holds the results of the jobs that finished since the last update, by result key."""
        self._templates = workflow.templates
        self._run = run
        self._state = state
        self._scope = scope
        self._update = update
        self._step_results = step_results
        self._builder = StepJobBuilder(workflow, run, scope)
        self._deadline = time.monotonic() + _MAX_UPDATE_S
        self._update_bytes = 0

    def must_pause(self) -> bool:
        """Return whether the update has reached one of its limits, and if so mark the run as due again."""
        update = self._update
        is_full = len(update.jobs_to_start) >= _MAX_UPDATE_JOBS or self._update_bytes > _MAX_UPDATE_BYTES
        # The deadline applies from the second call on, so that even a slow update makes progress.
        if is_full or (self._update_bytes > 0 and time.monotonic() > self._deadline):
            update.has_more_work = True
        self._update_bytes += 1
        return update.has_more_work

    def get_execution_key(self, step: Step) -> str:
        """Return STEP.EXECUTION, the key of the step's own result and the prefix of its jobs' result keys."""
        return f"{step.id}.{self._state.executions[step.id].number}"

    def save_step_result(self, step: Step, result: StepResult) -> str:
        """Add `result` to the update as the result of `step`, and return its key."""
        result_key = self.get_execution_key(step)
        self._save_result(result_key, result)
        return result_key

    def save_items(self, step: Step, items: list[Any]) -> None:
        """Add the evaluated `for_each` list of `step` to the update, so that later updates see the same items."""
        self._save_result(f"{self.get_execution_key(step)}.items", {"data": items})

    def advance_jobs(self, step: Step, branch: BranchState, progress: StepProgress) -> str | None:
        """Record the finished jobs of `step` and start more. Return its result key once every item is done.

        Raises StepFailedError.
        """
        execution = self._state.executions[step.id]
        execution_key = self.get_execution_key(step)
        if self._step_results:
            for index in list(progress.open_items):
                if result_json := self._step_results.get(f"{execution_key}.{index}"):
                    self._record_item_result(step, branch, progress, index, result_json)

        item_count = 1 if execution.item_count is None else execution.item_count
        while (
            len(progress.open_items) < step.max_parallel
            and (progress.items_to_restart or progress.started_count < item_count)
            and self._may_start_job()
        ):
            index = next(iter(progress.items_to_restart), progress.started_count)
            progress.started_count = max(progress.started_count, index + 1)
            progress.items_to_restart.pop(index, None)
            self._start_item(step, branch, progress, index, is_substitute=False)

        if execution.done_count < item_count:
            return None
        if execution.item_count is None:
            return f"{execution_key}.0"
        return self.save_step_result(step, self._gather_item_results(execution_key, item_count))

    def request_approval(self, step: Step, result_key: str, question: str) -> None:
        self._add_job(result_key, self._builder.build_approval_job(step, result_key, question), is_substitute=False)

    def get_approval_result(self, result_key: str) -> StepResult | None:
        """Return the result of the approval job `result_key`, or None if it is still waiting."""
        return msgspec.json.decode(self._step_results[result_key]) if result_key in self._step_results else None

    def cancel_job(self, result_key: str, is_substitute: bool = False) -> None:
        """Cancel the job of `result_key`. If this update was going to start it, only remove it from the update."""
        job_id = self._run.derive_job_id(result_key, is_substitute, self._state.resume_count)
        if self._update.jobs_to_start.pop(job_id, None) is None:
            self._update.jobs_to_cancel.append(job_id)

    def resume_step(self, step: Step, progress: StepProgress) -> None:
        """Mark the open items of `step` for a restart, except those that succeeded before the run recorded it."""
        open_items = list(progress.open_items.items())
        result_keys = [f"{self.get_execution_key(step)}.{index}" for index, _ in open_items]
        stored_results = self._run.read_stored_results(result_keys)
        for (index, is_substitute), result_key, result_json in zip(
            open_items, result_keys, stored_results, strict=True
        ):
            result = msgspec.json.decode(result_json or b"{}")
            if result_json and result["status"] == "success":
                self._step_results[result_key] = result_json
                continue
            del progress.open_items[index]
            progress.items_to_restart[index] = None
            if step.skill:
                inheritance = self._run.get_inheritance(step.get_skill_reference(is_substitute))
                if failure_policy.may_have_had_effect(inheritance, result):
                    progress.possibly_executed_items.add(index)

    def _may_start_job(self) -> bool:
        """At its job capacity the run is not marked as due: it continues when one of its jobs finishes."""
        capacity = self._run.job_capacity
        return (capacity is None or len(self._update.jobs_to_start) < capacity) and not self.must_pause()

    def _save_result(self, result_key: str, result: StepResult) -> None:
        result_json = self._run.encode_result(result)
        self._update.results[result_key] = result_json
        self._run.cache_result(result_key, result, len(result_json))
        self._update_bytes += len(result_json)

    def _add_job(self, result_key: str, job: StepJob, is_substitute: bool) -> str:
        """Add `job` to the update, and return its id."""
        job_id = self._run.derive_job_id(result_key, is_substitute, self._state.resume_count)
        self._update.jobs_to_start[job_id] = job
        self._update_bytes += len(job.input_json) + len(job.files_json)
        return job_id

    def _start_item(
        self, step: Step, branch: BranchState, progress: StepProgress, index: int, is_substitute: bool
    ) -> None:
        """Start the job of item `index`. If the job cannot be built, record that error as the item's result."""
        execution = self._state.executions[step.id]
        execution_key = self.get_execution_key(step)
        result_key = f"{execution_key}.{index}"
        progress.open_items[index] = is_substitute
        try:
            if step.skill:
                item_variables = {}
                if execution.item_count is not None:
                    items = self._run.get_result(f"{execution_key}.items")["data"]
                    item_variables = {"item": items[index], "index": index}
                job = self._builder.build_skill_job(step, result_key, branch.previous, item_variables, is_substitute)
            else:
                question = to_text(self._scope.render_template(self._templates[step.id, "approve"]))
                job = self._builder.build_approval_job(step, result_key, question)
        except SkillqError as error:
            result_json = msgspec.json.encode(failure_policy.build_error_result(error))
            self._update.results[result_key] = result_json
            input_json = error.input_json if isinstance(error, StepInputError) else None
            self._record_item_result(step, branch, progress, index, result_json, input_json)
            return
        if index in progress.possibly_executed_items:
            job.fields["question"] = f'Step "{step.id}" must never run twice, and may have run already. Run it again?'
        job_id = self._add_job(result_key, job, is_substitute)
        execution.job_id = job_id if execution.item_count is None else None

    def _record_item_result(
        self,
        step: Step,
        branch: BranchState,
        progress: StepProgress,
        index: int,
        result_json: bytes,
        input_json: bytes | None = None,
    ) -> None:
        """Count item `index` as done, start its substitute, or raise StepFailedError.

        `input_json` is the rejected input of an item that failed without a job.
        """
        execution = self._state.executions[step.id]
        result = self._run.decode_result(result_json)
        has_items = execution.item_count is not None
        if not has_items:
            execution.decided_by = result.get("decided_by")
        if result["status"] != "success":
            error_code = result["error"]["code"]
            is_substitute = progress.open_items[index]
            has_substitute = step.on_failure.use and not is_substitute
            if has_substitute and failure_policy.allows_substitute(
                self._run.get_inheritance(step.skills[0]), error_code
            ):
                summary = f"It failed with {error_code}, so {step.on_failure.use} is used."
                self._update.add_trace_event(step.id, summary)
                self._start_item(step, branch, progress, index, is_substitute=True)
                return
            if not step.collect_failures:
                if not input_json and "job_id" in result:
                    input_json = self._run.read_job_input(result["job_id"])
                input_json = self._mask_input(step, is_substitute, input_json)
                raise StepFailedError.from_result(step, result, index if has_items else None, input_json)
        if has_items and progress.gathered_bytes + len(result_json) > MAX_GATHERED_MB * MB:
            message = f"The results of its items exceed {MAX_GATHERED_MB} MB in total. Have them write files."
            too_large = failure_policy.build_error_result(SkillqError("TOO_LARGE", message))
            raise StepFailedError.from_result(step, too_large)
        del progress.open_items[index]
        progress.possibly_executed_items.discard(index)
        progress.gathered_bytes += len(result_json)
        execution.done_count += 1
        if not has_items:
            self._run.cache_result(f"{self.get_execution_key(step)}.0", result, len(result_json))

    def _mask_input(self, step: Step, is_substitute: bool, input_json: bytes | None) -> bytes | None:
        """Return `input_json` with the `writeOnly` fields of the step's skill masked, for an error's details."""
        if not input_json or not step.skill:
            return input_json
        validator = self._run.get_inheritance(step.get_skill_reference(is_substitute)).validator
        if not validator.has_secrets:
            return input_json
        return msgspec.json.encode(mask_input(validator, msgspec.json.decode(input_json)))

    def _gather_item_results(self, execution_key: str, item_count: int) -> StepResult:
        """Return the result of a `for_each` step: its items' data in order, their failures and their files."""
        result_keys = [f"{execution_key}.{index}" for index in range(item_count)]
        data = []
        failures = []
        results_with_files = {}
        for index, stored_json in enumerate(self._run.read_stored_results(result_keys)):
            # A result that this update wrote is not in Redis yet.
            result = self._run.decode_result(self._update.results.get(result_keys[index]) or stored_json or b"")
            data.append(result.get("data"))
            if result["status"] != "success":
                failures.append({"item": index, "job_id": result.get("job_id"), "error": result["error"]})
            elif result.get("files"):
                results_with_files[index] = {"data": result.get("data"), "files": result["files"]}
        files = merge_files(results_with_files, data)
        return {"status": "success", "data": data, "failures": failures, "files": files}
