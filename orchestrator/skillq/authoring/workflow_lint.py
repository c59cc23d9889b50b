"""Validate workflow files against the skills that they could run: the project's, and the cluster's or the starters."""

from pathlib import Path

from skillq.catalog.manifest import Manifest
from skillq.client.sync_client import Client
from skillq.config import Config
from skillq.loaders.skill_collection import SkillCollection, get_starters_directory, load_collection
from skillq.loaders.skill_directory import LoadedSkill
from skillq.settings import Settings
from skillq.workflows.validation.skill_resolver import SkillResolver
from skillq.workflows.validation.static_checks import ValidationReport, validate_workflow


def lint_workflows(
    workflows: list[LoadedSkill], collection: SkillCollection, project_directory: Path
) -> dict[str, ValidationReport]:
    """Return the report of each of `workflows`, by name. `collection` holds the skills that were loaded with them."""
    project_skills = Config.load(project_directory).load_skills(project_directory).skills
    settings = Settings.load()
    other_manifests: list[Manifest] = []
    if settings.is_remote:
        with Client() as client:
            other_manifests = client.skills()
    elif not settings.url:  # Local mode publishes the starters.
        other_manifests = [skill.manifest for skill in load_collection([get_starters_directory()]).skills]

    # Of several skills with one name, the last takes precedence.
    resolver = SkillResolver([*other_manifests, *(skill.manifest for skill in (*project_skills, *collection.skills))])
    has_redis = settings.url is not None and not settings.is_remote
    operation = resolver.resolve_references([workflow.manifest for workflow in workflows], use_catalog=has_redis)
    if has_redis:
        with Client() as client:
            client.run_operation(operation)
    else:
        next(operation, None)  # It yields no request, so this runs it to completion.
    return {
        workflow.manifest.name: validate_workflow(workflow.manifest, workflow.path, resolver) for workflow in workflows
    }
