"""Check the data that passes between a workflow's steps, as far as their schemas describe it.

A schema that lists properties and allows no others is assumed to list them all. Nothing is assumed of other data.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from skillq.catalog.manifest import Manifest
from skillq.catalog.workflow_definition import Step
from skillq.errors import format_suggestion
from skillq.expressions import Template
from skillq.expressions.compiler import VariableReference
from skillq.schema import violations
from skillq.schema.introspection import SchemaIndex, SchemaNode, list_type_names
from skillq.workflows.compiled_workflow import CompiledWorkflow
from skillq.workflows.input_inheritance import InputInheritance
from skillq.workflows.validation.skill_resolver import SkillResolver

SchemasBySource = dict[str, SchemaNode]
"""The schemas that some data can have, by the label of its source: a step id, its substitute, or "the input"."""

_ANY_VALUE = SchemaIndex({}).root


class ValidationIssue(NamedTuple):
    step: Step | None
    """None for an issue in the workflow's `output`."""
    field: str
    """The dotted path of the field within the step, which determines the reported line."""
    message: str
    is_error: bool = True
    """False for a warning: the workflow can still succeed, at least on some paths."""


class _SkillUse(NamedTuple):
    """A skill that a step runs, with the params that it gets."""

    step: Step
    field: str
    """`skill` or `on_failure.use`."""
    inheritance: InputInheritance
    params: dict[str, Any]
    template: Template


class DataFlowAnalyzer:
    def __init__(self, manifest: Manifest, workflow: CompiledWorkflow, resolver: SkillResolver) -> None:
        """The graph of `workflow` must have no cycle and no jump to an unknown step."""
        self._templates = workflow.templates
        self._graph = workflow.graph
        self._resolver = resolver
        self._input_node = SchemaIndex({"type": "object"} | manifest.input).root
        self._output_schemas = {step.id: self._get_output_schemas(step) for step in self._graph.steps.values()}
        self._previous_schemas: dict[str, SchemasBySource] = {}
        """What the previous data of each reachable step can be."""
        self._propagate_schemas(workflow.definition.steps, {"the input": self._input_node})

    def describe_missing_field(self, reference: VariableReference) -> str | None:
        """Return why the field that `reference` reads can never exist, or None if it can, or is inside `has()`."""
        reasons = [_resolve_keys(node, keys)[1] for node, keys in self._find_source_schemas(reference.path)]
        if reference.is_presence_test or not reasons or not all(reasons):
            return None
        return reasons[0]

    def find_issues(self) -> Iterator[ValidationIssue]:
        """Yield each param and inherited field that does not fit the input schema of its skill."""
        for use in self._iterate_skill_uses():
            yield from self._check_params(use)
            yield from self._check_inherited_fields(use)

    def describe_flows(self) -> dict[str, list[str]]:
        """Return, for each step with a skill, lines such as `rows ← load` that say where its fields come from."""
        flows: dict[str, list[str]] = {}
        for use in self._iterate_skill_uses():
            lines = flows.setdefault(use.step.id, [])
            suffix = "" if use.field == "skill" else f" (for {use.inheritance.manifest.name})"
            for name in use.params:
                if sources := [expression.source for path, expression in use.template.expressions if path[0] == name]:
                    lines.append(f"{name} ← {', '.join(sources)}{suffix}")
            inherited_names = use.inheritance.list_inherited_fields(use.params)
            for source, node in self._previous_schemas.get(use.step.id, {}).items():
                for presence, qualifier in ((True, ""), (None, ", if it has them")):
                    if names := [name for name in inherited_names if _has_field(node, name) is presence]:
                        lines.append(f"{', '.join(names)} ← {source}{qualifier}{suffix}")
        return flows

    def _get_output_schemas(self, step: Step) -> SchemasBySource:
        """Return the schemas of the data of `step`. Empty for `approve`, `if` and `steps`."""
        if step.parallel:
            return {step.id: SchemaIndex({"properties": {branch.id: {} for branch in step.parallel}}).root}
        if step.for_each is not None:
            return {step.id: SchemaIndex({"type": "array"}).root}
        manifests = self._resolver.manifests
        nodes = [SchemaIndex(manifests[name].output).root if name in manifests else _ANY_VALUE for name in step.skills]
        return dict(zip((step.id, f"the substitute of {step.id}"), nodes, strict=False))

    def _propagate_schemas(self, block: list[Step], entry_schemas: SchemasBySource) -> SchemasBySource:
        """Fill `_previous_schemas` for the steps of `block`. Return what the previous data can be at its end."""
        incoming: dict[str | None, SchemasBySource] = {block[0].id: entry_schemas}
        for step in self._graph.sort_block(block):
            if step.id not in incoming:
                continue
            previous = self._previous_schemas[step.id] = incoming[step.id]
            for branch in step.parallel:
                self._propagate_schemas([branch], previous)
            outputs = self._propagate_schemas(step.steps, previous) if step.steps else self._output_schemas[step.id]
            outgoing = {source: node for source, node in outputs.items() if node.types != {"null"}}
            may_return_null = any("null" in (node.types or ()) for node in outputs.values())
            # A step that is skipped, fails, or returns no data passes the previous data on.
            if not outgoing or may_return_null or step.condition or step.on_failure.continue_on:
                outgoing = previous | outgoing
            for next_id in self._graph.list_next_ids(step):
                incoming[next_id] = incoming.get(next_id, {}) | outgoing
        return incoming.get(None, {})

    def _find_source_schemas(self, path: tuple[Any, ...]) -> list[tuple[SchemaNode, tuple[Any, ...]]]:
        """For `input.KEYS` or `steps.ID.data.KEYS`, return each schema that the data can have, with the KEYS."""
        if path[0] == "input":
            return [(self._input_node, path[1:])]
        if path[0] != "steps" or path[2:3] != ("data",) or path[1] not in self._output_schemas:
            return []
        step = self._graph.steps[path[1]]
        keys = path[3:]
        if keys and keys[0] in [branch.id for branch in step.parallel]:
            return self._find_source_schemas(("steps", keys[0], "data", *keys[1:]))
        if step.steps:
            inner_paths = [("steps", inner.id, "data", *keys) for inner in step.steps]
            return [source for inner_path in inner_paths for source in self._find_source_schemas(inner_path)]
        return [(node, keys) for node in self._output_schemas[step.id].values()]

    def _iterate_skill_uses(self) -> Iterator[_SkillUse]:
        for step in self._graph.steps.values():
            for field, reference in zip(("skill", "on_failure.use"), step.skills, strict=False):
                if (inheritance := self._resolver.get_inheritance(reference)) is None:
                    continue
                if field == "skill" or step.on_failure.params is None:
                    params, template = step.params, self._templates[step.id, "params"]
                else:
                    params, template = step.on_failure.params, self._templates[step.id, "on_failure.params"]
                yield _SkillUse(step=step, field=field, inheritance=inheritance, params=params, template=template)

    def _check_params(self, use: _SkillUse) -> Iterator[ValidationIssue]:
        """Validate the literal params of `use`, and compare the types of those that only refer to a variable."""
        skill_name = use.inheritance.manifest.name
        computed_paths = {path for path, _ in (*use.template.expressions, *use.template.errors)}
        for violation in use.inheritance.validator.find_violations(msgspec.json.encode(use.params)):
            path = tuple(violation.path)
            if not path or path[0] not in use.params:
                continue  # The field may be inherited.
            # An expression's value is unknown here, but an unknown field name is an error whatever its value is.
            is_computed = any(computed[: len(path)] == path for computed in computed_paths)
            if not is_computed or violation.kind == violations.UNKNOWN_FIELD:
                field = f"params.{path[0]}" if use.field == "skill" else use.field
                message = f"for {skill_name}, {violations.format_path(path)}: {violation.message}"
                yield ValidationIssue(use.step, field, message)

        for name, expected in use.inheritance.fields.items():
            expression = use.template.whole_expressions.get((name,))
            if not expression or not expression.path:
                continue
            actual_nodes = [_resolve_keys(node, keys)[0] for node, keys in self._find_source_schemas(expression.path)]
            if actual_nodes and all(_are_types_incompatible(actual, expected) for actual in actual_nodes):
                message = (
                    f"{skill_name} takes {name} as {_format_types(expected)}, "
                    f"and `{expression.source}` is {_format_types(actual_nodes[0])}."
                )
                yield ValidationIssue(use.step, f"params.{name}", message)

    def _check_inherited_fields(self, use: _SkillUse) -> Iterator[ValidationIssue]:
        """Check that the previous data supplies the required fields that the params omit, with compatible types."""
        sources = self._previous_schemas.get(use.step.id)
        if not sources:  # The step is unreachable.
            return
        skill_name = use.inheritance.manifest.name
        inherited_names = use.inheritance.list_inherited_fields(use.params)

        if use.inheritance.reads_undeclared_input and not use.params:
            message = (
                f"{skill_name} reads its whole `input` and has no input schema, so it inherits only "
                f"{', '.join(inherited_names) or 'an empty object'}. Give it an input schema, or set params here."
            )
            yield ValidationIssue(use.step, use.field, message, is_error=False)

        for name in sorted(use.inheritance.required - use.params.keys()):
            requirement = f'{skill_name} requires "{name}"'
            lacking = [source for source, node in sources.items() if _has_field(node, name) is False]
            if name not in inherited_names:
                reason = "It inherits only fields that its schema marks x-inherit, so add it to params"
                yield ValidationIssue(use.step, use.field, f"{requirement}, which nothing supplies. {reason}.")
            elif len(lacking) == len(sources):
                reason = f"It is not in params, nor in what comes from {' or '.join(lacking)}"
                yield ValidationIssue(use.step, use.field, f"{requirement}, which nothing supplies. {reason}.")
            elif lacking:
                message = f"{requirement}, which is missing if the step follows {lacking[0]}."
                yield ValidationIssue(use.step, use.field, message, is_error=False)

        for name in inherited_names:
            expected = use.inheritance.fields[name]
            conflicting = [
                source for source, node in sources.items() if _are_types_incompatible(node.fields.get(name), expected)
            ]
            if conflicting:
                actual = sources[conflicting[0]].fields[name]
                message = (
                    f"{skill_name} takes {name} as {_format_types(expected)}, "
                    f"and {conflicting[0]} returns {_format_types(actual)}. Set it in params."
                )
                yield ValidationIssue(use.step, use.field, message, is_error=len(conflicting) == len(sources))


def _has_field(node: SchemaNode, name: Any) -> bool | None:
    """Return True if `node` declares the field `name`, False if it excludes it, and None if it does neither."""
    if name in node.fields:
        return True
    if node.is_closed or (node.types is not None and "object" not in node.types):
        return False
    return None


def _resolve_keys(node: SchemaNode, keys: tuple[Any, ...]) -> tuple[SchemaNode, str | None]:
    """Return the schema of the value at `keys` below `node`, and a message if the schema excludes one of the keys."""
    for key in keys:
        if type(key) is not str:
            node = _ANY_VALUE if node.prefix_items else node.items
        elif _has_field(node, key) is False:
            field_list = f" It has {', '.join(list(node.fields)[:20])}." if node.fields else ""
            return _ANY_VALUE, f'the schema has no "{key}" there.{format_suggestion(key, node.fields) or field_list}'
        else:
            node = node.fields.get(key, _ANY_VALUE)
    return node, None


def _are_types_incompatible(actual: SchemaNode | None, expected: SchemaNode) -> bool:
    """Return whether no value of `actual` has a type of `expected`. A string can be coerced to any type."""
    if actual is None or actual.types is None or expected.types is None or actual.types <= {"null"}:
        return False
    return "string" not in actual.types and not (actual.types - {"null"}) & expected.types


def _format_types(node: SchemaNode) -> str:
    return " or ".join(list_type_names(node.types or set()))
