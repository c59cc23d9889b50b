"""Build the job of a step, or of one `for_each` item: its validated input, its files and its record fields."""

from typing import Any

import msgspec

from skillq.catalog.workflow_definition import Step
from skillq.errors import SkillqError
from skillq.gateway import script_requests
from skillq.gateway.masking import ValueMasker
from skillq.gateway.skill_validator import to_json
from skillq.gateway.submit_options import check_file_name
from skillq.limits import MAX_FILES
from skillq.workflows import large_values
from skillq.workflows.compiled_workflow import CompiledWorkflow
from skillq.workflows.expression_scope import ExpressionScope
from skillq.workflows.failure_policy import StepInputError
from skillq.workflows.file_resolution import FileResolver, FilesByName
from skillq.workflows.input_inheritance import InputInheritance
from skillq.workflows.run_context import RunContext
from skillq.workflows.state import PreviousOutput
from skillq.workflows.state_update import StepJob

_MAX_QUESTION_LENGTH = 4000


class StepJobBuilder:
    def __init__(self, workflow: CompiledWorkflow, run: RunContext, scope: ExpressionScope) -> None:
        self._templates = workflow.templates
        self._run = run
        self._scope = scope
        self._file_resolver = FileResolver(run, scope)

    def build_approval_job(self, step: Step, result_key: str, question: str) -> StepJob:
        """Return a job that runs nothing, and succeeds when someone approves `question`."""
        fields = self._build_common_fields(step, result_key) | {
            "digest": self._run.digest,
            "kind": "approval",
            "skill": f"{self._run.name}/{step.id}",
            "question": self._run.secrets.mask_message(question)[:_MAX_QUESTION_LENGTH],
        }
        return StepJob(fields=fields)

    def build_skill_job(
        self,
        step: Step,
        result_key: str,
        previous: PreviousOutput,
        item_variables: dict[str, Any],
        is_substitute: bool,
    ) -> StepJob:
        """Return the job that runs the skill of `step`, or with `is_substitute` that of its `on_failure.use`.

        As at the gateway, a canary gets only an input that the stable version accepts too. Raises SkillqError.
        """

        def build_for_version(inheritance: InputInheritance) -> StepJob:
            return self._build_job(step, result_key, previous, item_variables, is_substitute, inheritance)

        reference = step.get_skill_reference(is_substitute)
        stable_inheritance = self._run.get_stable_inheritance(reference)
        if stable_inheritance is None:
            return build_for_version(self._run.get_inheritance(reference))

        stable_job = build_for_version(stable_inheritance)
        try:
            canary_job = build_for_version(self._run.get_inheritance(reference))
        except StepInputError:
            stable_job.fields["refused"] = 1  # The script counts this against the canary.
            return stable_job
        # If the canary is rolled back before the job runs, the job moves to the stable version with this input.
        canary_job.fields["spare"] = stable_inheritance.manifest.digest
        if stable_job.input_json != canary_job.input_json:
            canary_job.fields["spare_input"] = stable_job.input_json.decode()
        if "inherited" in stable_job.fields:
            canary_job.fields.setdefault("inherited", stable_job.fields["inherited"])
        return canary_job

    def _build_job(
        self,
        step: Step,
        result_key: str,
        previous: PreviousOutput,
        item_variables: dict[str, Any],
        is_substitute: bool,
        inheritance: InputInheritance,
    ) -> StepJob:
        """Build the job for the skill version of `inheritance`. Raises StepInputError if that rejects the input."""
        run = self._run
        template = self._templates[step.id, "params"]
        if is_substitute:
            template = self._templates.get((step.id, "on_failure.params"), template)
        params = self._scope.render_template(template, item_variables)
        previous_data = run.get_result(previous.data_key).get("data")
        inherited = {}
        if type(previous_data) is dict:
            names = inheritance.list_inherited_fields(params)
            inherited = {name: previous_data[name] for name in names if name in previous_data}

        for_each = self._templates.get((step.id, "for_each"))
        if files_template := self._templates.get((step.id, "files")):
            selection = self._scope.render_template(files_template, item_variables)
            files = self._file_resolver.select_files(files_template, selection, previous.files_key, for_each)
        else:
            files = self._file_resolver.get_files(previous.files_key)
        params, files = self._file_resolver.add_referenced_files(template, params, files, previous.files_key, for_each)
        _check_files(files)
        script_requests.check_script_request(inheritance.manifest, files, requires_script=False)
        input_json = _validate_input(inheritance, inherited, params)

        fields = self._build_common_fields(step, result_key)
        fields["digest"] = inheritance.manifest.digest
        if step.retries is not None:
            fields["retries"] = step.retries
        if inheritance.manifest.flow:
            # A substitute shares the result key of the job that it replaces, but needs its own prefix for its steps.
            suffix = "b" if is_substitute else ""
            fields["kind"] = "workflow"
            fields["path"] = f"{run.key_prefix}{result_key}{suffix}/"
        # A worker that finds the skill privileged by its own grants removes these fields from the input.
        if unmarked := [name for name in inherited if name not in inheritance.marked_fields]:
            fields["inherited"] = msgspec.json.encode(unmarked).decode()
        if inheritance.validator.has_secrets:
            run.secrets.add_values(ValueMasker.from_input(inheritance.validator, input_json).plain_values)
        if run.secrets:
            fields["secrets"] = msgspec.json.encode(run.secrets.select_for(input_json)).decode()
        if len(input_json) >= large_values.MIN_BYTES:
            fields["large_values"] = large_values.locate_large_values(input_json)
        if not files:
            return StepJob(fields=fields, input_json=input_json)
        fields["files"] = len(files)
        return StepJob(fields=fields, input_json=input_json, files_json=msgspec.json.encode(list(files.values())))

    def _build_common_fields(self, step: Step, result_key: str) -> dict[str, Any]:
        fields: dict[str, Any] = {"step": step.id, "slot": self._run.key_prefix + result_key}
        if step.timeout_s:
            fields["timeout_s"] = step.timeout_s
        return fields


def _check_files(files: FilesByName) -> None:
    if len(files) > MAX_FILES:
        message = f"A job takes at most {MAX_FILES:,} files, got {len(files):,}. Select some with `files`."
        raise SkillqError("TOO_LARGE", message)
    for name in files:
        check_file_name(name, files)


def _validate_input(inheritance: InputInheritance, inherited: dict[str, Any], params: dict[str, Any]) -> bytes:
    """Return the validated input JSON that combines the `inherited` fields and `params`. Raises StepInputError."""
    input_json = to_json(inherited | params, "input")
    try:
        return inheritance.validator.validate_input(input_json)
    except SkillqError as error:
        origin = f" The step inherited {', '.join(inherited)} from the previous step." if inherited else ""
        input_error = StepInputError(error.code, error.message + origin, details=error.details)
        input_error.input_json = input_json
        raise input_error from None
