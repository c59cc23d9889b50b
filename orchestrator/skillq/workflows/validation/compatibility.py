"""Keep published workflows runnable: reject invalid workflows, and skill changes that would break valid ones."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from skillq.auth.principal import Principal
from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import Manifest
from skillq.gateway.skill_route import iter_reachable_skills
from skillq.storage.operations import Operation
from skillq.workflows.validation.skill_resolver import SkillResolver
from skillq.workflows.validation.static_checks import validate_workflow

if TYPE_CHECKING:
    from skillq.loaders.skill_directory import LoadedSkill


class CompatibilityReport(NamedTuple):
    skills: list["LoadedSkill"]
    """The skills that may be published."""
    removed: list[str]
    """The names that may be removed."""
    refused: list[Diagnostic]
    """Why the other changes were rejected."""
    warnings: list[Diagnostic]


def check_compatibility(
    skills: Sequence["LoadedSkill"], removed: Sequence[str], published: Sequence[Manifest], caller: Principal
) -> Operation[CompatibilityReport]:
    """Return which of `skills` can be published and which `removed` names removed.

    A change is rejected if it is an invalid workflow, or if it breaks one of the workflows in `published`.
    """
    accepted_skills = list(skills)
    accepted_removals = list(removed)
    rejections: list[Diagnostic] = []
    current_resolver = SkillResolver()
    yield from current_resolver.resolve_references(published)

    while True:  # Rejecting one change can invalidate another, so repeat until none is rejected.
        skills_by_name = {skill.manifest.name: skill for skill in accepted_skills}
        changed_names = {*skills_by_name, *accepted_removals}
        manifests = [skill.manifest for skill in accepted_skills]
        unchanged_workflows = [workflow for workflow in published if workflow.name not in changed_names]
        new_resolver = SkillResolver(manifests, accepted_removals)
        yield from new_resolver.resolve_references(unchanged_workflows)

        # A new workflow may use only the skills that its publisher can see.
        new_workflows = [skill for skill in accepted_skills if skill.manifest.flow]
        caller_resolver = SkillResolver(manifests, accepted_removals, caller)
        yield from caller_resolver.resolve_references(skill.manifest for skill in new_workflows)
        reports = {
            skill.manifest.name: validate_workflow(skill.manifest, skill.path, caller_resolver)
            for skill in new_workflows
        }
        errors_by_name = {name: report.errors for name, report in reports.items() if report.errors}

        if not errors_by_name:
            for workflow in unchanged_workflows:
                reasons = _find_breaking_changes(workflow, current_resolver, new_resolver, changed_names)
                for name, reason in reasons.items():
                    if not caller.allows_skill(workflow):
                        reason = f"a workflow of the operator's needs {name} as it is."
                    path = skills_by_name[name].path if name in skills_by_name else name
                    errors_by_name.setdefault(name, []).append(Diagnostic(path, reason))
        if not errors_by_name:
            warnings = [warning for report in reports.values() for warning in report.warnings]
            return CompatibilityReport(
                skills=accepted_skills, removed=accepted_removals, refused=rejections, warnings=warnings
            )
        rejections += [error for errors in errors_by_name.values() for error in errors]
        accepted_skills = [skill for skill in accepted_skills if skill.manifest.name not in errors_by_name]
        accepted_removals = [name for name in accepted_removals if name not in errors_by_name]


def _find_breaking_changes(
    workflow: Manifest, current_resolver: SkillResolver, new_resolver: SkillResolver, changed_names: set[str]
) -> dict[str, str]:
    """Return those of `changed_names` that add a validation error to `workflow`, each with the reason."""
    names_before = _map_reachable_digests(workflow, current_resolver)
    names_after = _map_reachable_digests(workflow, new_resolver)
    names_by_digest = names_before | names_after
    candidates = {names_by_digest[digest] for digest in names_before.keys() ^ names_after.keys()} & changed_names
    if not candidates:
        return {}
    known_error_lines = {error.line for error in validate_workflow(workflow, "", current_resolver).errors}

    def list_new_errors(resolver: SkillResolver) -> list[Diagnostic]:
        errors = validate_workflow(workflow, "", resolver).errors
        return [error for error in errors if error.line not in known_error_lines]

    new_errors = list_new_errors(new_resolver)
    if not new_errors:
        return {}
    if len(candidates) > 1:
        # Report the changes that break the workflow on their own. If none does, they break it in combination.
        breaking_alone = {
            name for name in candidates if list_new_errors(current_resolver.with_skill_from(new_resolver, name))
        }
        candidates = breaking_alone or candidates

    remaining_names = {skill.name for skill in new_resolver.manifests.values()}
    reasons = {}
    for name in candidates:
        if name in remaining_names:
            reasons[name] = (
                f"this version of {name} would break the workflow {workflow.name}, at {new_errors[0].message} "
                "Publish an updated workflow with it, or pin a version in the workflow."
            )
        else:
            reasons[name] = f"the workflow {workflow.name} still uses {name}."
    return reasons


def _map_reachable_digests(workflow: Manifest, resolver: SkillResolver) -> dict[str, str]:
    """Return the name of each skill version that `workflow` can run, by digest."""
    return {skill.digest: skill.name for skill in iter_reachable_skills(workflow, resolver.manifests)}
