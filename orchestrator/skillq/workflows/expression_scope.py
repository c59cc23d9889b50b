"""The variables that a step's expressions can read."""

from datetime import UTC, datetime
from typing import Any

from skillq.errors import SkillqError
from skillq.expressions import ExpressionError, Template
from skillq.workflows.run_context import INPUT_KEY, RunContext, StepResult
from skillq.workflows.state import RunState

VARIABLES = ("input", "steps", "files", "context", "now")
ITEM_VARIABLES = ("item", "index")
"""These exist only in a step with `for_each`."""

_RESULT_DEFAULTS: StepResult = {
    "status": None,
    "data": None,
    "error": None,
    "files": [],
    "failures": [],
    "job_id": None,
    "decided_by": None,
    "attempts": 0,
    "stdout": "",
    "stderr": "",
    "exit_code": None,
}
STEP_FIELDS = tuple(_RESULT_DEFAULTS)
"""The fields of `steps.STEP_ID`."""


class ExpressionScope:
    def __init__(self, run: RunContext, state: RunState, now_s: float) -> None:
        self._run = run
        self._executions = state.executions
        self._now_s = now_s

    def render_template(self, template: Template, item_variables: dict[str, Any] | None = None) -> Any:
        """Evaluate `template`, reading only the step results that it refers to. Raises INVALID_EXPRESSION."""
        steps = {}
        for _, expression in template.expressions:
            for reference in expression.references:
                variable, *keys = reference.path
                if variable == "steps" and (result_key := self.get_result_key(keys[0])):
                    steps[keys[0]] = _RESULT_DEFAULTS | self._run.get_result(result_key)
        run_input = self._run.get_result(INPUT_KEY)
        variables = {
            "input": run_input["data"],
            "files": run_input["files"],
            "steps": steps,
            "context": self._run.context,
            "now": datetime.fromtimestamp(self._now_s, UTC),
            **(item_variables or {}),
        }
        try:
            return template.render_value(variables)
        except ExpressionError as error:
            raise SkillqError("INVALID_EXPRESSION", str(error), details={"expression": error.source}) from None

    def get_result_key(self, step_id: str) -> str:
        """Return the key of the latest result of the step `step_id`, or an empty string if it has no result."""
        execution = self._executions.get(step_id)
        return execution.result_key if execution else ""
