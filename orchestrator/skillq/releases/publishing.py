"""Publish loaded skills to the catalog, and remove skills from it.

A source is the directory, URL or project from which a skill was published. A name belongs to its source.
"""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from skillq.auth import projects
from skillq.auth.principal import OPERATOR, Principal
from skillq.catalog import catalog_queries, manifest_diff
from skillq.catalog.diagnostics import Diagnostic
from skillq.catalog.manifest import FUNCTIONS_SOURCE, PROJECT_SOURCE_PREFIX, STARTERS_SOURCE, Manifest
from skillq.catalog.manifest_diff import ManifestChange
from skillq.errors import SkillqError
from skillq.gateway import schedules
from skillq.results import Record
from skillq.storage.operations import Argument, Operation, ScriptCall

if TYPE_CHECKING:  # Clients import this module, and the loaders are slow to import.
    from skillq.loaders.skill_collection import SkillCollection
    from skillq.loaders.skill_directory import LoadedSkill
    from skillq.workflows.validation.compatibility import CompatibilityReport

_BLOCKED_STATUSES = ("conflict", "taken", "reserved", "invalid canary", "guarded", "rolled back")
"""The statuses, described in publish_skills.lua, with which a skill cannot go live."""


class PublishedSkill(Record):
    name: str
    version: str
    kind: str
    domain: str
    change: Literal["new", "updated", "unchanged", "canary", "rolled back"]
    appears_to: list[str]
    """The capabilities that its code appears to use."""
    undeclared: list[str]
    """Those of `appears_to` that it does not declare."""
    changes: list[ManifestChange] = []
    """The differences from the previous latest version."""


class PublishReport(Record):
    """The outcome of a publish: the accepted skills, the errors of the rejected ones, and the pruned names."""

    skills: list[PublishedSkill] = []
    refused: list[Diagnostic] = []
    warnings: list[Diagnostic] = []
    removed: list[str] = []


class _ScriptOptions(msgspec.Struct, omit_defaults=True):
    """The options of publish_skills.lua, which describes them."""

    actor: dict[str, str]
    project_source: str | None = None
    dry_run: bool = False
    take_over: bool = False
    is_worker_start: bool = False
    canary_percent: float | None = None
    removed_names: Sequence[str] = ()


class _SkillOutcome(msgspec.Struct):
    skill: "LoadedSkill"
    status: Any
    owner_source: str
    """The source that has the name, if `status` is "taken"."""


def publish_skills(
    collections: Mapping[str, "SkillCollection"],
    *,
    dry_run: bool = False,
    prune: bool = False,
    take_over: bool = False,
    replace: bool = False,
    starting: bool = False,
    protect: bool = True,
    canary: float | None = None,
    principal: Principal = OPERATOR,
) -> Operation[PublishReport]:
    """Publish the valid skills of `collections`, which are keyed by source, in one atomic step.

    - `dry_run` reports what would change, and writes nothing.
    - `prune` removes the sources' other skills, unless a skill was rejected: a typing error must not remove a skill.
    - `take_over` allows a name to move from another source.
    - `replace` gives changed content under a published version a derived version, and does not reject it.
    - `starting` is set by a worker that registers its functions. It never replaces a newer deployment.
    - `protect` rejects changes that break published workflows or schedules.
    - `canary` is the percentage of the calls that new versions get at first.
    """
    if canary is not None and not (isinstance(canary, int | float) and 0 < canary < 100):
        raise SkillqError("INVALID_INPUT", f"canary must be a percentage above 0 and below 100, got {canary!r:.50}.")
    options = _build_script_options(principal)
    options.dry_run = bool(dry_run)
    options.take_over = bool(take_over)
    options.is_worker_start = starting
    options.canary_percent = canary

    report = PublishReport()
    skills = _collect_skills(collections, report)
    if principal.id:
        skills = yield from _reject_unauthorized_skills(skills, principal, report)
    if prune and not report.refused:
        report.removed = yield from _find_pruned_names(skills, collections.keys() - {FUNCTIONS_SOURCE}, principal)
    yield from _restore_published_input_schemas(skills)
    if replace:
        yield from _derive_conflicting_versions(skills, options)
    if protect:
        skills = yield from _reject_skills_that_break_schedules(skills, principal, report)
    protected_workflows = (yield from _list_protected_workflows(principal)) if protect else []
    if protected_workflows or any(skill.manifest.flow for skill in skills):
        skills = yield from _reject_incompatible_skills(skills, protected_workflows, options, principal, report)

    changed_manifests = yield from _find_changed_manifests([skill.manifest for skill in skills])
    changes_by_name = {new.name: manifest_diff.compare_manifests(old, new) for old, new in changed_manifests}
    options.removed_names = report.removed
    # Only the bundles that Redis lacks are packed and sent. The script writes nothing until it has them all.
    bundles: dict[str, bytes] = {}
    while True:
        outcomes = yield from _run_publish_script(options, skills, bundles, changes_by_name)
        incomplete_skills = [outcome.skill for outcome in outcomes if outcome.status == "missing bundle"]
        if not incomplete_skills:
            break
        bundles |= {skill.manifest.digest: skill.bundle.to_bytes() for skill in incomplete_skills if skill.bundle}
    for outcome in outcomes:
        _add_outcome(report, outcome, changes_by_name.get(outcome.skill.manifest.name, []))
    return report


def remove_skills(names: Sequence[str], protect: bool = True, principal: Principal = OPERATOR) -> Operation[None]:
    """Remove the skills `names` from the catalog. Jobs that were already accepted still run.

    With `protect`, raise CONFLICT if a published workflow or a schedule needs one of them.
    """
    if protect:
        if protected_workflows := (yield from _list_protected_workflows(principal)):
            compatibility = yield from _check_compatibility([], names, protected_workflows, principal)
            if compatibility.refused:
                raise SkillqError("CONFLICT", compatibility.refused[0].message)
        if reasons_by_name := (yield from schedules.find_broken_schedules([], names, principal)):
            raise SkillqError("CONFLICT", next(iter(reasons_by_name.values())))
    options = _build_script_options(principal)
    options.removed_names = names
    yield from _run_publish_script(options, [])


def find_incompatible_workflows(name: str, principal: Principal) -> Operation[list[str]]:
    """Validate the published workflows that call the skill `name` against the current catalog. Return the errors."""
    from skillq.loaders.skill_directory import LoadedSkill

    workflows = [
        LoadedSkill(workflow, workflow.name)
        for workflow in (yield from _list_protected_workflows(principal))
        if name in workflow.calls and principal.allows_skill(workflow)
    ]
    compatibility = yield from _check_compatibility(workflows, [], [], principal)
    return [*map(str, compatibility.refused)]


def is_published_by(principal: Principal, skill: Manifest) -> bool:
    """Return whether the project of the token `principal` published `skill`."""
    return skill.source.startswith(qualify_source(principal, "") + "/")


def qualify_source(principal: Principal, source: str) -> str:
    """Prefix `source` with the project of `principal`, so that projects share no source. The operator has no prefix."""
    if not principal.id:
        return source
    return f"{PROJECT_SOURCE_PREFIX}{principal.project}/{source}".removesuffix("/")


def build_release_actor(principal: Principal) -> dict[str, str]:
    """Return the fields that identify `principal` in the release history and the audit log."""
    if not principal.id:
        return {"by": principal.display_name}
    return {"by": principal.display_name, "project": principal.project, "bearer": principal.id}


def _build_script_options(principal: Principal) -> _ScriptOptions:
    project_source = qualify_source(principal, "") if principal.id else None
    return _ScriptOptions(actor=build_release_actor(principal), project_source=project_source)


def _collect_skills(collections: Mapping[str, "SkillCollection"], report: PublishReport) -> list["LoadedSkill"]:
    """Set each skill's source, and return the skills with unique names. Add the load diagnostics to `report`."""
    skills = []
    for source, collection in collections.items():
        report.refused += collection.errors
        report.warnings += collection.notes
        for skill in collection.skills:
            report.warnings += skill.warnings
            skill.manifest.source = FUNCTIONS_SOURCE if skill.manifest.kind == "function" else source
            skills.append(skill)
    name_counts = Counter(skill.manifest.name for skill in skills)
    for name, count in name_counts.items():
        if count > 1:
            paths = [skill.path for skill in skills if skill.manifest.name == name]
            message = f'the name "{name}" is used by {" and ".join(paths)}. Rename one.'
            report.refused += [Diagnostic(path, message) for path in paths]
    return [skill for skill in skills if name_counts[skill.manifest.name] == 1]


def _reject_unauthorized_skills(
    skills: list["LoadedSkill"], principal: Principal, report: PublishReport
) -> Operation[list["LoadedSkill"]]:
    """Return the `skills` that the token `principal` may publish, and add an error to `report` for each other one."""
    granted_patterns = yield from projects.register_granted_patterns()
    allowed_skills = []
    for skill in skills:
        manifest = skill.manifest
        if not principal.allows_skill(manifest):
            message = f"this token may not publish {manifest.name} in the domain {manifest.domain}."
            report.refused.append(Diagnostic(skill.path, message))
        elif any(fnmatchcase(manifest.name, pattern) for pattern in granted_patterns):
            message = f"{manifest.name} has grants, so only the operator may publish it."
            report.refused.append(Diagnostic(skill.path, message))
        else:
            allowed_skills.append(skill)
    return allowed_skills


def _find_pruned_names(skills: list["LoadedSkill"], sources: set[str], principal: Principal) -> Operation[list[str]]:
    """Return the names that were published from `sources` and are not among `skills`."""
    names = {skill.manifest.name for skill in skills}
    return [
        published.name
        for published in (yield from catalog_queries.list_manifests())
        if published.source in sources and published.name not in names and principal.allows_skill(published)
    ]


def _restore_published_input_schemas(skills: list["LoadedSkill"]) -> Operation[None]:
    """Keep the input schema of a published version, even if this release derives a stricter one from the same code."""
    typed_manifests = [skill.manifest for skill in skills if skill.manifest.kind == "typed"]
    for old, new in (yield from _find_changed_manifests(typed_manifests)):
        if old.digest == new.digest:
            new.input = old.input


def _derive_conflicting_versions(skills: list["LoadedSkill"], options: _ScriptOptions) -> Operation[None]:
    """Change the version to VERSION+DIGEST for each of `skills` whose version is published with other content."""
    for outcome in (yield from _run_publish_script(msgspec.structs.replace(options, dry_run=True), skills)):
        if outcome.status == "conflict":
            manifest = outcome.skill.manifest
            manifest.version = f"{manifest.version[:51]}+{manifest.digest[:12]}"  # A version has 64 characters at most.
            manifest.derived = True


def _reject_skills_that_break_schedules(
    skills: list["LoadedSkill"], principal: Principal, report: PublishReport
) -> Operation[list["LoadedSkill"]]:
    """Return the `skills` that break no schedule. If a change breaks one, report that and cancel the pruning."""
    manifests = [skill.manifest for skill in skills]
    reasons_by_name = yield from schedules.find_broken_schedules(manifests, report.removed, principal)
    if reasons_by_name:
        paths_by_name = {skill.manifest.name: skill.path for skill in skills}
        report.refused += [
            Diagnostic(paths_by_name.get(name, name), reason) for name, reason in reasons_by_name.items()
        ]
        report.removed = []
    return [skill for skill in skills if skill.manifest.name not in reasons_by_name]


def _reject_incompatible_skills(
    skills: list["LoadedSkill"],
    protected_workflows: list[Manifest],
    options: _ScriptOptions,
    principal: Principal,
    report: PublishReport,
) -> Operation[list["LoadedSkill"]]:
    """Return the `skills` with which the new workflows and `protected_workflows` are valid, and report the others."""
    # A dry run first excludes the skills that cannot go live, so that no workflow is validated against them.
    candidates = []
    for outcome in (yield from _run_publish_script(msgspec.structs.replace(options, dry_run=True), skills)):
        if outcome.status in _BLOCKED_STATUSES:
            _add_outcome(report, outcome, [])
        else:
            candidates.append(outcome.skill)
    accepted, removed_names, errors, warnings = yield from _check_compatibility(
        candidates, report.removed, protected_workflows, principal
    )
    report.refused += errors
    report.warnings += warnings
    report.removed = [] if errors else removed_names
    return accepted


def _list_protected_workflows(principal: Principal) -> Operation[list[Manifest]]:
    """Return the published workflows that a change by `principal` must not break.

    Starter workflows are not protected, because anyone may take their names. Another project's workflows cannot block
    a token.
    """
    return [
        workflow
        for workflow in (yield from catalog_queries.list_manifests(only_workflows=True))
        if workflow.source != STARTERS_SOURCE
        and (
            not principal.id
            or is_published_by(principal, workflow)
            or not workflow.source.startswith(PROJECT_SOURCE_PREFIX)
        )
    ]


def _check_compatibility(
    skills: list["LoadedSkill"], removed_names: Sequence[str], protected_workflows: list[Manifest], principal: Principal
) -> Operation["CompatibilityReport"]:
    from skillq.workflows.validation.compatibility import check_compatibility  # It imports the loaders.

    return check_compatibility(skills, removed_names, protected_workflows, principal)


def _add_outcome(report: PublishReport, outcome: _SkillOutcome, changes: list[ManifestChange]) -> None:
    """Add the entry or the diagnostic for `outcome` to `report`. `changes` are those since the latest version."""
    manifest = outcome.skill.manifest
    path = outcome.skill.path
    status = outcome.status
    if status == "conflict":
        message = f"{manifest.name} {manifest.version} is already published with other content. Raise its version."
        report.refused.append(Diagnostic(path, message))
    elif status == "invalid canary":
        message = f"{manifest.name} changes its domain, or into or from a workflow, so it cannot be a canary."
        report.refused.append(Diagnostic(path, message))
    elif status == "guarded":
        message = (
            f"{manifest.name} keeps a guard or limit that this code lacks, so the published version is not replaced. "
            "`skillq publish` replaces it and removes the guard."
        )
        report.warnings.append(Diagnostic(path, message))
    elif status in ("taken", "reserved"):
        owner = outcome.owner_source if status == "taken" else "someone else"
        message = f'the name "{manifest.name}" belongs to {owner}.'
        if manifest.source == STARTERS_SOURCE:
            report.warnings.append(Diagnostic(path, f"{message} It stays."))
        elif status == "taken":
            report.refused.append(Diagnostic(path, f"{message} Use --namespace to keep both, or --take-over."))
        else:
            report.refused.append(Diagnostic(path, f"{message} Use --namespace to keep both."))
    else:
        report.skills.append(
            PublishedSkill(
                name=manifest.name,
                version=manifest.version,
                kind=manifest.kind,
                domain=manifest.domain,
                change=status,
                appears_to=manifest.appears_to,
                undeclared=["network"] if "network" in manifest.appears_to and not manifest.network else [],
                changes=changes if status in ("updated", "canary") else [],
            )
        )
        if status == "rolled back":
            message = (
                f"{manifest.name} {manifest.version} was rolled back, and stays so. "
                f"Publish a fix, or run `skillq skills rollback {manifest.name} --to {manifest.version}`."
            )
            report.warnings.append(Diagnostic(path, message))


def _find_changed_manifests(manifests: list[Manifest]) -> Operation[list[tuple[Manifest, Manifest]]]:
    """Return (latest published, new) for each of `manifests` that differs from the latest version of its name."""
    arguments = []
    for manifest in manifests:
        manifest_hash = hashlib.sha1(msgspec.json.encode(manifest), usedforsecurity=False).hexdigest()[:20]
        arguments += [manifest.name, manifest_hash]
    old_jsons = yield ScriptCall("find_changed_manifests", arguments)
    return [
        (msgspec.json.decode(old_json, type=Manifest), new)
        for old_json, new in zip(old_jsons, manifests, strict=True)
        if old_json
    ]


def _run_publish_script(
    options: _ScriptOptions,
    skills: list["LoadedSkill"],
    bundles: Mapping[str, bytes] = {},
    changes_by_name: Mapping[str, list[ManifestChange]] = {},
) -> Operation[list[_SkillOutcome]]:
    """Return one outcome for each of `skills`. `bundles` are keyed by digest, and may omit those that Redis has."""
    arguments: list[Argument] = [msgspec.json.encode(options)]
    for skill in skills:
        manifest = skill.manifest
        arguments += [
            manifest.digest,
            msgspec.json.encode(manifest.build_policy()),
            msgspec.json.encode(manifest),
            bundles.get(manifest.digest, b""),
            msgspec.json.encode(changes_by_name.get(manifest.name, [])),
        ]
    rows = yield ScriptCall("publish_skills", arguments)
    return [
        _SkillOutcome(skill=skill, status=status.decode(), owner_source=owner_source.decode())
        for skill, (status, owner_source) in zip(skills, rows, strict=True)
    ]
