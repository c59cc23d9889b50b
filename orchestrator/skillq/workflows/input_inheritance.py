"""Which fields of the previous step's data a skill receives without being listed in the step's `params`.

An ordinary skill inherits every field that its schema declares, except those with `x-inherit: false`. A privileged
skill inherits only those with `x-inherit: true`, so that upstream data cannot choose a URL or a program for it.
"""

from collections.abc import Container, Mapping
from graphlib import CycleError

from skillq.catalog.manifest import Manifest
from skillq.gateway.skill_route import iter_reachable_skills
from skillq.gateway.skill_validator import SkillValidator
from skillq.workflows.implicit_input import ImplicitInput, infer_input

# Each run builds the rules of its steps, and inference parses every expression of a workflow, so it is cached.
_implicit_inputs: dict[tuple[str, ...], ImplicitInput] = {}
_MAX_CACHED_INPUTS = 1024


class InputInheritance:
    """The inheritance rules of one skill version."""

    def __init__(
        self, validator: SkillValidator, manifests: Mapping[str, Manifest], enclosing_digests: tuple[str, ...] = ()
    ) -> None:
        """`manifests` holds, by reference, the skills that this one can call.

        `enclosing_digests` are the workflows whose input is being inferred from this skill.
        """
        self.validator = validator
        self.manifest = validator.manifest
        reachable = list(iter_reachable_skills(self.manifest, manifests))
        self.is_privileged = any(map(_is_privileged, reachable))
        self.at_most_once = any(skill.at_most_once for skill in reachable)
        """Whether this skill, or one that it can call, is `at_most_once`."""

        schema = validator.input_node
        self.fields = schema.fields
        self.required = schema.required - schema.defaults.keys()
        self.marked_fields = {name for name, node in self.fields.items() if node.get_keyword("x-inherit") is True}
        """The fields with `x-inherit: true`."""
        self.reads_undeclared_input = False
        """Whether this is a workflow with no input schema that reads `input` as a whole."""
        if self.manifest.flow and not schema.fields and not schema.is_closed:
            inferred = _get_implicit_input(self.manifest, reachable, manifests, enclosing_digests)
            self.fields = inferred.fields
            self.required = inferred.required
            self.reads_undeclared_input = inferred.reads_whole_input
            self.marked_fields = {
                name for name in inferred.inheritable if self.fields[name].get_keyword("x-inherit") is True
            }
            self._inheritable = [name for name in self.fields if not self.is_privileged or name in inferred.inheritable]
        elif self.is_privileged:
            self._inheritable = [name for name in self.fields if name in self.marked_fields]
        else:
            self._inheritable = [
                name for name, node in self.fields.items() if node.get_keyword("x-inherit") is not False
            ]
        self._overridden_by_field = {
            name: overridden for name, node in self.fields.items() if (overridden := node.get_keyword("x-overrides"))
        }

    def list_inherited_fields(self, params: Container[str]) -> list[str]:
        """Return the inheritable fields, except those in `params` and those that their `x-overrides` lists."""
        overridden = [other for name, others in self._overridden_by_field.items() if name in params for other in others]
        return [name for name in self._inheritable if name not in params and name not in overridden]


def _get_implicit_input(
    workflow: Manifest, reachable: list[Manifest], manifests: Mapping[str, Manifest], enclosing_digests: tuple[str, ...]
) -> ImplicitInput:
    """Return the inferred input of `workflow`, cached by its digest and those of the skills that it can run."""

    def get_inheritance(reference: str) -> InputInheritance | None:
        if (skill := manifests.get(reference)) is None:
            return None
        return InputInheritance(SkillValidator(skill), manifests, (*enclosing_digests, workflow.digest))

    if workflow.flow is None or workflow.digest in enclosing_digests:  # `validate_workflow` reports the cycle.
        return ImplicitInput()
    references = (reference for manifest in reachable for reference in manifest.calls)
    digests = (manifests[reference].digest if reference in manifests else "" for reference in references)
    cache_key = (workflow.digest, *digests)
    if (inferred := _implicit_inputs.get(cache_key)) is None:
        try:
            inferred = infer_input(workflow.flow, get_inheritance)
        except (CycleError, KeyError):  # `validate_workflow` also reports a jump that loops or has no target.
            return ImplicitInput()
        if len(_implicit_inputs) >= _MAX_CACHED_INPUTS:
            _implicit_inputs.clear()
        _implicit_inputs[cache_key] = inferred
    return inferred


def _is_privileged(skill: Manifest) -> bool:
    """Return whether `skill` has network access or secrets, requires approval, or may execute its input."""
    may_execute_input = skill.kind == "script" or {"dynamic code", "subprocesses"} & {*skill.appears_to}
    return bool(skill.network or skill.secrets or skill.confirm or may_execute_input)
