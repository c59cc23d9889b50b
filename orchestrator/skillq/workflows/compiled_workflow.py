"""A workflow definition together with its control-flow graph and its compiled expressions."""

from collections.abc import Iterator
from typing import Any

from skillq.catalog.workflow_definition import Step, WorkflowDefinition
from skillq.expressions import Template
from skillq.workflows.step_graph import StepGraph

OUTPUT_TEMPLATE_KEY = ("", "output")
"""The key of the workflow's `output` in `CompiledWorkflow.templates`. It belongs to no step."""


class CompiledWorkflow:
    def __init__(self, definition: WorkflowDefinition) -> None:
        self.definition = definition
        self.graph = StepGraph(definition)
        self.templates = {
            (step.id, field_name): Template(value)
            for step in definition.walk_steps()
            for field_name, value in _iterate_template_fields(step)
        }
        """By step id and field name, such as `("load", "params")`."""
        if definition.output is not None:
            self.templates[OUTPUT_TEMPLATE_KEY] = Template(definition.output)


def _iterate_template_fields(step: Step) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each field of `step` that is set and may contain expressions."""
    fields = {
        "if": _add_expression_braces(step.condition),
        "for_each": _add_expression_braces(step.for_each),
        "params": step.params if step.skill else None,
        "files": step.files,
        "approve": step.approve,
        "on_failure.params": step.on_failure.params,
    }
    return ((name, value) for name, value in fields.items() if value is not None)


def _add_expression_braces(value: Any) -> Any:
    """Wrap a string in `${{ }}`, which `if` and `for_each` may omit. The line break ends a trailing `//` comment."""
    if isinstance(value, str) and not value.lstrip().startswith("${{"):
        return "${{" + value + "\n}}"
    return value
