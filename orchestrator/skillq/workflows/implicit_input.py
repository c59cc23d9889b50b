"""Infer the input fields of a workflow that has no `input` schema, from what its steps read of the input."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from skillq.catalog.workflow_definition import Step, WorkflowDefinition
from skillq.schema.introspection import SchemaIndex, SchemaNode
from skillq.workflows.compiled_workflow import CompiledWorkflow
from skillq.workflows.step_graph import StepGraph

if TYPE_CHECKING:
    from skillq.workflows.input_inheritance import InputInheritance

_ANY_VALUE = SchemaIndex({}).root


@dataclass
class ImplicitInput:
    fields: dict[str, SchemaNode] = field(default_factory=dict)
    required: set[str] = field(default_factory=set)
    inheritable: set[str] = field(default_factory=set)
    """The fields that reach steps only by inheritance, where each step's own rules apply."""
    reads_whole_input: bool = False
    """Whether an expression reads `input` as a whole, so that `fields` may be incomplete."""


def infer_input(
    definition: WorkflowDefinition, get_inheritance: Callable[[str], "InputInheritance | None"]
) -> ImplicitInput:
    """Return the input fields that the steps of `definition` inherit or refer to.

    `get_inheritance` returns the inheritance rules for a skill reference, or None if that skill is unknown.
    Raises CycleError if the jumps of `definition` form a cycle, and KeyError if one names no step.
    """
    workflow = CompiledWorkflow(definition)
    graph = workflow.graph
    for block in graph.blocks:
        graph.sort_block(block)  # Only for its errors: the code below assumes a valid graph.
    skills = {
        reference: inheritance
        for reference in definition.list_skill_references()
        if (inheritance := get_inheritance(reference))
    }
    first_steps: list[Step] = []
    _collect_first_steps(graph, definition.steps, skills, first_steps)
    certain_ids = {step.id for step in _iterate_certain_steps(graph, definition.steps)}

    inferred = ImplicitInput()
    for step in first_steps:
        substitute_params = step.params if step.on_failure.params is None else step.on_failure.params
        for skill_reference, params in zip(step.skills, (step.params, substitute_params), strict=False):
            if (inheritance := skills.get(skill_reference)) is None:
                continue
            for name in inheritance.list_inherited_fields(params):
                is_certain = step.id in certain_ids
                inferred.fields.setdefault(name, inheritance.fields[name] if is_certain else _ANY_VALUE)
                if is_certain and name in inheritance.required:
                    inferred.required.add(name)
    inferred.inheritable = set(inferred.fields)

    for (step_id, step_field), template in workflow.templates.items():
        for _, expression in template.expressions:
            for path in (reference.path for reference in expression.references if reference.path[0] == "input"):
                if len(path) == 1:  # The expression can read any field.
                    inferred.reads_whole_input = True
                    inferred.inheritable.clear()
                    continue
                inferred.fields.setdefault(path[1], _ANY_VALUE)
                inferred.inheritable.discard(path[1])
                if step_id in certain_ids and step_field == "params" and expression.path:
                    inferred.required.add(path[1])
    return inferred


def _collect_first_steps(
    graph: StepGraph, block: list[Step], skills: Mapping[str, "InputInheritance"], first_steps: list[Step]
) -> bool:
    """Append to `first_steps` the steps of `block` whose previous data can be the workflow's input.

    Return whether the previous data can still be the input after the block.
    """
    reached_ids: set[str | None] = {block[0].id}
    for step in graph.sort_block(block):
        if step.id not in reached_ids:
            continue
        first_steps.append(step)
        for branch in step.parallel:
            _collect_first_steps(graph, [branch], skills, first_steps)
        if step.steps:
            may_return_no_data = _collect_first_steps(graph, step.steps, skills, first_steps)
        elif step.kind == "skill" and step.for_each is None:
            output_types = [skills[name].validator.output_node.types for name in step.skills if name in skills]
            may_return_no_data = any(types is None or "null" in types for types in output_types)
        else:
            may_return_no_data = step.kind in ("approve", "if")
        if may_return_no_data or step.condition or step.on_failure.continue_on:
            reached_ids.update(graph.list_next_ids(step))
    return None in reached_ids


def _iterate_certain_steps(graph: StepGraph, block: list[Step]) -> Iterator[Step]:
    """Yield the skill steps of `block` that always get the input, and whose failure fails the workflow."""
    step = block[0]
    while step.kind == "approve" and (next_id := graph.get_next_id(step)):
        step = graph.steps[next_id]
    if step.condition or step.on_failure.continue_on or step.on_failure.use or step.collect_failures:
        return
    if step.kind == "skill" and step.for_each is None:
        yield step
    for inner_block in step.inner_blocks:
        yield from _iterate_certain_steps(graph, inner_block)
