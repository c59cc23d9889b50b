"""The manual release operations: roll back, promote, remove and pin a version."""

from skillq.auth.principal import OPERATOR, Principal
from skillq.catalog import catalog_queries
from skillq.catalog.catalog_queries import SkillVersions
from skillq.catalog.manifest import fold_name
from skillq.errors import SkillqError
from skillq.gateway import schedules
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.releases import pins, publishing, release_actions
from skillq.results import Record, Schedule
from skillq.storage.operations import Operation
from skillq.text import sanitize_text

_MAX_REASON_CHARS = 1000


class Release(Record):
    """The state of a skill after a rollback or a promotion."""

    name: str
    version: str
    """The latest version."""
    withdrawn: str | None = None
    """The version that was rolled back."""
    warnings: list[str] = []
    """Pins that keep their holders on another version, and workflows and schedules that are no longer compatible."""


def roll_back(
    name: str, target_version: str | None, reason: str, expected_version: str, principal: Principal
) -> Operation[Release]:
    """Withdraw the canary of `name` if it has one, and else its latest version.

    `target_version` becomes the latest version; the default is the previous one. If `expected_version` is set, raise
    CONFLICT unless that is the version to withdraw, or has been rolled back already.
    """
    versions = yield from catalog_queries.get_versions(name)
    name = versions.name
    expected_digest = versions.digests.get(expected_version, "")
    if expected_version and expected_digest != (versions.canary or versions.latest):
        if versions.withdrawn.get(expected_digest) != "rolled back":
            raise SkillqError("CONFLICT", f"{name} has moved on from {expected_version:.64}. Read its history again.")
        return (yield from _read_release(principal, versions, expected_digest))

    actor = publishing.build_release_actor(principal)
    detail = sanitize_text(reason[:_MAX_REASON_CHARS])
    target_digest = versions.resolve_pin(target_version) if target_version else None
    if versions.canary and target_digest != versions.canary:
        yield from release_actions.roll_back_version(name, versions.canary, actor, detail=detail)
        if target_digest in (None, versions.latest):
            return (yield from _read_release(principal, versions, versions.canary))

    target_digest = target_digest or _find_previous_digest(versions)
    if target_digest == versions.latest:
        return (yield from _read_release(principal, versions))
    yield from release_actions.roll_back_version(
        name, versions.latest, actor, target_digest=target_digest, detail=detail
    )
    release = yield from _read_release(principal, versions, versions.latest)
    release.warnings += yield from publishing.find_incompatible_workflows(name, principal)
    return release


def promote_canary(name: str, expected_version: str, principal: Principal) -> Operation[Release]:
    """Make the canary of `name` its latest version.

    If `expected_version` is set, raise CONFLICT unless that is the canary, or is the latest version already.
    """
    versions = yield from catalog_queries.get_versions(name)
    name = versions.name
    expected_digest = versions.digests.get(expected_version)
    if expected_version and expected_digest != versions.canary:
        if expected_digest != versions.latest:
            raise SkillqError(
                "CONFLICT", f"{expected_version:.64} is not the canary of {name}. Read its history again."
            )
        return (yield from _read_release(principal, versions))
    if not versions.canary:
        raise SkillqError("CONFLICT", f"{name} has no canary.")
    yield from release_actions.promote_canary(name, versions.canary, publishing.build_release_actor(principal))
    release = yield from _read_release(principal, versions)
    if versions.digests.get(release.version) != versions.canary:
        raise _build_concurrent_change_error(name)
    return release


def remove_version(reference: str, principal: Principal) -> Operation[str]:
    """Remove the version that `reference` names as NAME@VERSION, and return that reference with the canonical name.

    Raise CONFLICT if a pin of a project or a workflow matches no other version.
    """
    versions = yield from catalog_queries.get_versions(reference)
    name = versions.name
    version = reference.partition("@")[2]
    if version not in versions.digests:
        raise SkillqError("SKILL_NOT_FOUND", f'{name} has no version "{version}". Give the full version.')
    workflow_pins = []
    for workflow in (yield from catalog_queries.list_manifests(only_workflows=True)):
        for called_reference in workflow.calls:
            called_name, _, pin = called_reference.partition("@")
            if pin and called_name == name:
                workflow_pins.append(pin)
    project_pins = yield from pins.list_project_pins(name)
    other_versions = versions.digests.keys() - {version}
    for pin in [*workflow_pins, *project_pins.values()]:
        if not any(catalog_queries.matches_pin(other_version, pin) for other_version in other_versions):
            raise SkillqError("CONFLICT", f"A project or a workflow pins {name}@{pin}, which needs that version.")
    actor = publishing.build_release_actor(principal)
    yield from release_actions.remove_version(name, versions.digests[version], actor, project_pins=project_pins)
    return f"{name}@{version}"


def pin_version(project: str, reference: str) -> Operation[list[str]]:
    """Make `reference`, as NAME@VERSION, the default version for `project`. NAME@latest removes the pin.

    Return a warning for each of the project's schedules of that skill that would now fail.
    """
    versions = yield from catalog_queries.get_versions(reference)
    pin = reference.partition("@")[2]
    versions.resolve_pin(pin)  # Raises if no version matches.
    yield from release_actions.set_project_pin(versions.name, project, "" if pin == "latest" else pin)
    return (yield from _find_failing_schedules(versions, OPERATOR, only_project=project))


def _find_previous_digest(versions: SkillVersions) -> str:
    """Return the most recent former latest version that still exists and has not been withdrawn."""
    for digest in versions.previous_digests:
        if digest in versions.digests.values() and digest not in versions.withdrawn:
            return digest
    raise SkillqError("CONFLICT", f"{versions.name} has no earlier version to roll back to.")


def _read_release(principal: Principal, old_versions: SkillVersions, withdrawn_digest: str = "") -> Operation[Release]:
    """Read the state after a change. Raise CONFLICT if `withdrawn_digest` is still the latest version or the canary."""
    current = yield from catalog_queries.get_versions(old_versions.name)
    if withdrawn_digest and withdrawn_digest in (current.latest, current.canary):
        raise _build_concurrent_change_error(current.name)
    versions_by_digest = {digest: version for version, digest in (old_versions.digests | current.digests).items()}
    latest_version = versions_by_digest[current.latest]
    warnings = [
        f"The pin {current.name}@{pin.pin} keeps {pin.holder} on {pin.version}."
        for pin in (yield from pins.list_pins(current.name, principal))
        if pin.version != latest_version
    ]
    warnings += yield from _find_failing_schedules(old_versions, principal)
    return Release(
        name=current.name, version=latest_version, withdrawn=versions_by_digest.get(withdrawn_digest), warnings=warnings
    )


def _find_failing_schedules(
    old_versions: SkillVersions, principal: Principal, only_project: str | None = None
) -> Operation[list[str]]:
    """Return a warning for each schedule of a skill whose next firing would be rejected, as the catalog is now.

    `old_versions` were read before the change, since the version that replaced them may lack an alias.
    """
    old_latest = yield from catalog_queries.get_manifest(old_versions.latest)
    folded_names = {*map(fold_name, [old_latest.name, *old_latest.aliases])}
    warnings = []
    for schedule in (yield from schedules.list_schedules()):
        if fold_name(schedule.skill.partition("@")[0]) not in folded_names:
            continue
        if only_project not in (None, schedule.project):
            continue
        if problem := (yield from _find_schedule_problem(schedule)):
            if principal.has_permission("admin") or schedule.project == principal.project:
                warnings.append(f'The schedule "{schedule.key}" will fail. {problem}')
            else:
                warnings.append("Another project's schedule will fail.")
    return warnings


def _find_schedule_problem(schedule: Schedule) -> Operation[str | None]:
    """Return why the version that `schedule` now resolves to would reject its input, or None."""
    try:
        versions = yield from catalog_queries.get_versions(schedule.skill, schedule.project)
        digest = versions.resolve_pin(schedule.skill.partition("@")[2] or versions.project_pin)
        manifest = yield from catalog_queries.get_manifest(digest)
        SkillValidator(manifest).validate_input(to_json(schedule.input, "input"))
    except SkillqError as error:
        if error.retryable:
            raise
        return error.message
    return None


def _build_concurrent_change_error(name: str) -> SkillqError:
    return SkillqError("CONFLICT", f"{name} was changed at the same time. Read its history again.")
