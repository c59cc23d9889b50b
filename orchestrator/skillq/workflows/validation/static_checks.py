"""Validate a workflow before it runs: its graph, its expressions and the skills that it refers to."""

import graphlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import Manifest
from skillq.catalog.workflow_definition import END, Step, WorkflowDefinition
from skillq.errors import format_suggestion
from skillq.expressions.compiler import VariableReference
from skillq.expressions.templates import TemplatePath
from skillq.gateway.skill_route import iter_reachable_skills
from skillq.workflows import expression_scope
from skillq.workflows.compiled_workflow import OUTPUT_TEMPLATE_KEY, CompiledWorkflow
from skillq.workflows.step_graph import StepGraph
from skillq.workflows.validation.data_flow import DataFlowAnalyzer, ValidationIssue
from skillq.workflows.validation.skill_resolver import SkillResolver


@dataclass
class ValidationReport:
    errors: list[Diagnostic] = field(default_factory=list)
    """In line order."""
    warnings: list[Diagnostic] = field(default_factory=list)
    flows: dict[str, list[str]] = field(default_factory=dict)
    """For each step with a skill, where its fields come from."""


def validate_workflow(manifest: Manifest, path: str, resolver: SkillResolver) -> ValidationReport:
    """Validate the workflow `manifest`, whose references `resolver` has resolved. The diagnostics name `path`."""
    assert manifest.flow is not None
    workflow = CompiledWorkflow(manifest.flow)
    report = ValidationReport()
    issues = [*_check_skill_references(manifest, workflow.graph, resolver), *_check_expression_syntax(workflow)]
    if graph_issues := list(_check_jump_targets(workflow.graph)) or list(_check_cycles(workflow.graph)):
        issues += graph_issues  # The remaining checks need a valid graph.
    else:
        analyzer = DataFlowAnalyzer(manifest, workflow, resolver)
        issues += _check_reachability(workflow.graph)
        issues += _check_variable_references(workflow, analyzer)
        issues += analyzer.find_issues()
        report.flows = analyzer.describe_flows()

    for issue in issues:
        message = f'step "{issue.step.id}": {issue.message}' if issue.step else issue.message
        diagnostic = Diagnostic(path, message, _find_issue_line(issue, manifest.flow))
        diagnostics = report.errors if issue.is_error else report.warnings
        if diagnostic not in diagnostics:
            diagnostics.append(diagnostic)
    report.errors.sort(key=lambda error: error.line or 0)
    return report


def _find_issue_line(issue: ValidationIssue, definition: WorkflowDefinition) -> int:
    """Return the line of the issue's field, or else of its parent field, or else of its step's id."""
    lines = issue.step.lines if issue.step else definition.lines
    names = issue.field.split(".")
    candidates = (".".join(names[:2]), names[0], "id")  # Lines are recorded for two levels of fields.
    return next((lines[candidate] for candidate in candidates if candidate in lines), 1)


def _check_skill_references(manifest: Manifest, graph: StepGraph, resolver: SkillResolver) -> Iterator[ValidationIssue]:
    """Report skills that are missing, that run `manifest` again, or that are `at_most_once` and have `retries`."""
    for step in graph.steps.values():
        for field_name, reference in zip(("skill", "on_failure.use"), step.skills, strict=False):
            if "${{" in reference:
                message = "a skill's name cannot be an expression. Choose between steps with `if`."
                yield ValidationIssue(step, field_name, message)
                continue
            if (skill := resolver.manifests.get(reference)) is None:
                yield ValidationIssue(step, field_name, resolver.get_missing_reason(reference))
                continue
            nested = iter_reachable_skills(skill, resolver.manifests, through_skills=False)
            if any(inner.digest == manifest.digest for inner in nested):
                message = f"{reference} leads back to {manifest.name}, which is a cycle."
                yield ValidationIssue(step, field_name, message)
            elif (
                step.retries
                and not skill.flow
                and any(inner.at_most_once for inner in iter_reachable_skills(skill, resolver.manifests))
            ):
                yield ValidationIssue(step, "retries", f"{reference} must never run twice, so it cannot have retries.")


def _check_expression_syntax(workflow: CompiledWorkflow) -> Iterator[ValidationIssue]:
    for (step_id, field_name), template in workflow.templates.items():
        for path, error in template.errors:
            yield ValidationIssue(workflow.graph.steps.get(step_id), _join_path(field_name, path), str(error))


def _check_jump_targets(graph: StepGraph) -> Iterator[ValidationIssue]:
    """Report targets that do not exist, and jumps that leave their block. Only `fallback_to` may do that."""
    for step in graph.steps.values():
        jumps = {"next": step.next, "then": step.then, "else": step.otherwise}
        for field_name, target in (jumps | {"on_failure.fallback_to": step.on_failure.fallback_to}).items():
            if target is None or (target == END and field_name in jumps):
                continue
            if target not in graph.steps:
                hint = format_suggestion(target, [*graph.steps, END])
                yield ValidationIssue(step, field_name, f'there is no step "{target}".{hint}')
            elif field_name in jumps and graph.block_by_step_id[target] is not graph.block_by_step_id[step.id]:
                message = f'{field_name} cannot lead into or out of a branch, as it would to "{target}".'
                yield ValidationIssue(step, field_name, message)


def _check_cycles(graph: StepGraph) -> Iterator[ValidationIssue]:
    """Report one cycle for each block that has any, at the jump of the cycle's last step."""
    for block in graph.blocks:
        try:
            graph.sort_block(block)
        except graphlib.CycleError as error:
            cycle = error.args[1]
            last_step = next(step for step in reversed(block) if step.id in cycle)
            field_name = next((name for name in ("next", "then", "else") if name in last_step.lines), "id")
            message = f"{' → '.join(cycle)} is a cycle. To go back a bounded number of times, use fallback_to."
            yield ValidationIssue(last_step, field_name, message)


def _check_reachability(graph: StepGraph) -> Iterator[ValidationIssue]:
    """Report unreachable steps, and each `fallback_to` whose target does not lead to the failing step."""
    for block in graph.blocks:
        reachable_ids = {step.id for step in graph.list_reachable_steps(block[0])}
        for step in block:
            if step.id not in reachable_ids:
                yield ValidationIssue(step, "id", "it is unreachable: no step leads to it.")
    for step in graph.steps.values():
        if target := step.on_failure.fallback_to:
            reachable_ids = {later.id for later in graph.list_reachable_steps(graph.steps[target])}
            if not any(enclosing.id in reachable_ids for enclosing in graph.iterate_enclosing_steps(step)):
                message = f'fallback_to takes a step that leads to this one, and "{target}" does not.'
                yield ValidationIssue(step, "on_failure.fallback_to", message)


def _check_variable_references(workflow: CompiledWorkflow, analyzer: DataFlowAnalyzer) -> Iterator[ValidationIssue]:
    """Report expressions that read something undefined, and text around the expression of `if` or `for_each`."""
    steps = workflow.graph.steps
    predecessors = workflow.graph.find_predecessors()
    for (step_id, field_name), template in workflow.templates.items():
        step = steps.get(step_id)
        variables: tuple[str, ...] = expression_scope.VARIABLES
        if step and step.for_each is not None and field_name not in ("if", "for_each"):
            variables += expression_scope.ITEM_VARIABLES
        finished_ids = set(steps) if (step_id, field_name) == OUTPUT_TEMPLATE_KEY else predecessors[step_id]
        for path, expression in template.expressions:
            for reference in expression.references:
                message = _describe_undefined_reference(reference, variables, steps, finished_ids)
                if message := message or analyzer.describe_missing_field(reference):
                    yield ValidationIssue(step, _join_path(field_name, path), f"`{expression.source:.200}`: {message}")
        needs_one_expression = step and (
            field_name == "if" or (field_name == "for_each" and isinstance(step.for_each, str))
        )
        if needs_one_expression and () not in template.whole_expressions and not template.errors:
            yield ValidationIssue(step, field_name, f"{field_name} takes one expression, with no text around it.")


def _describe_undefined_reference(
    reference: VariableReference, variables: tuple[str, ...], steps: dict[str, Step], finished_ids: set[str]
) -> str | None:
    """Return an error message unless `reference` reads one of `variables`, or a result of a step in `finished_ids`."""
    name, *keys = reference.path
    if name not in variables:
        if name in expression_scope.ITEM_VARIABLES:
            hint = " It needs for_each."
        elif name in steps:
            hint = f' Did you mean "steps.{name}.data"?'
        else:
            hint = format_suggestion(name, variables) or f" The variables are {', '.join(variables)}."
        return f'"{name}" is not defined.{hint}'
    if name != "steps":
        return None
    if not keys:
        return "the step id must be a literal, as in steps.load.data."
    step_id = keys[0]
    if step_id not in steps:
        return f'there is no step "{step_id}".{format_suggestion(str(step_id), steps)}'
    if step_id not in finished_ids:
        return f'the step "{step_id}" cannot have ended by then.'
    if len(keys) > 1 and keys[1] not in expression_scope.STEP_FIELDS:
        return f'a step has no field "{keys[1]}". Its output is under steps.{step_id}.data.'
    return None


def _join_path(field_name: str, path: TemplatePath) -> str:
    return ".".join(map(str, (field_name, *path)))
