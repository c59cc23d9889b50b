"""Ad-hoc workflows: definitions that are submitted for one run, and get a catalog name only if published later."""

from collections.abc import Mapping
from typing import Any

import msgspec

from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.catalog.bundle import Bundle
from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.catalog.manifest import ADHOC_NAME_PREFIX, ADHOC_SOURCE, Manifest
from skillq.errors import SkillqError
from skillq.gateway.gateway import Gateway
from skillq.gateway.router import VersionSelector
from skillq.gateway.skill_route import SkillRoute
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.jobs import job_queries
from skillq.limits import MAX_DOCUMENT_MB, MB
from skillq.loaders import workflow_file
from skillq.loaders.skill_collection import SkillCollection
from skillq.schema.violations import MAX_VIOLATIONS, format_problems
from skillq.storage import keys
from skillq.storage.operations import HashRead, Operation, ScriptCall
from skillq.text import sanitize_text
from skillq.workflows.validation.skill_resolver import SkillResolver
from skillq.workflows.validation.static_checks import validate_workflow

# Diagnostics need a path, and an ad-hoc definition has no file.
_DIAGNOSTIC_PATH = "workflow"


def register_workflow(
    gateway: Gateway, definition: str | Mapping[str, Any], caller: Principal
) -> Operation[SkillRoute]:
    """Validate `definition` (YAML text or a mapping), store it without a catalog name, and return its route."""
    if not isinstance(definition, str):
        definition = msgspec.json.format(to_json(definition, "workflow", MAX_DOCUMENT_MB * MB)).decode()
    try:
        skill = workflow_file.load_text(sanitize_text(definition).encode(), _DIAGNOSTIC_PATH)
    except SkillLoadError as error:
        raise _build_error([error.diagnostic]) from None
    if skill is None or skill.bundle is None:
        raise SkillqError("INVALID_INPUT", "A workflow needs `workflow: NAME` and `steps`.")
    manifest = skill.manifest
    manifest.name = ADHOC_NAME_PREFIX + manifest.name
    manifest.source = ADHOC_SOURCE
    manifest.digest = skill.bundle.compute_digest(manifest.name)

    resolver = SkillResolver(caller=caller)
    yield from resolver.resolve_references([manifest])
    if errors := validate_workflow(manifest, _DIAGNOSTIC_PATH, resolver).errors:
        raise _build_error(errors)
    yield from _save_adhoc_workflow(project=caller.project, manifest=manifest, bundle=skill.bundle)
    route = SkillRoute(SkillValidator(manifest), None)
    return (yield from gateway.pin_dependencies(route, VersionSelector(caller.project)))


def load_succeeded_workflow(job_id: str) -> Operation[SkillCollection]:
    """Load the ad-hoc workflow that the job `job_id` ran, for publishing. Raises CONFLICT unless the job succeeded."""
    job = yield from job_queries.get_job_info(job_id)
    if job.kind != "workflow" or not job.skill.startswith(ADHOC_NAME_PREFIX):
        raise SkillqError("INVALID_INPUT", f"Job {job_id} ran {job.skill}, which is not an ad-hoc workflow.")
    if job.status != "success":
        message = f"Only a workflow that has succeeded can be published. The status of job {job_id} is {job.status}."
        raise SkillqError("CONFLICT", message)
    digest: bytes = yield HashRead(keys.JOB_PREFIX + job_id, "digest")
    bundle = yield from catalog_queries.get_bundle(digest.decode())
    skill = workflow_file.load_text(bundle.files[workflow_file.FILE_NAME], f"job {job_id}")
    return SkillCollection(skills=[skill] if skill else [])


def _save_adhoc_workflow(*, project: str, manifest: Manifest, bundle: Bundle) -> Operation[None]:
    """Store the workflow under its digest. Raises FORBIDDEN unless `project` may run ad-hoc workflows."""
    policy_json = msgspec.json.encode(manifest.build_policy())
    manifest_json = msgspec.json.encode(manifest)
    yield ScriptCall("save_adhoc_workflow", [project, manifest.digest, policy_json, manifest_json, bundle.to_bytes()])


def _build_error(diagnostics: list[Diagnostic]) -> SkillqError:
    problems = [
        {"path": f"line {diagnostic.line}", "message": diagnostic.message}
        for diagnostic in diagnostics[:MAX_VIOLATIONS]
    ]
    summary = format_problems(problems)
    return SkillqError("INVALID_INPUT", f"The workflow is invalid: {summary}", details={"problems": problems})
