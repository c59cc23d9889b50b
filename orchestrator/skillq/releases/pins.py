"""Find the projects, workflows and schedules that pin a version of a skill."""

import contextlib

from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import fold_name
from skillq.errors import SkillqError
from skillq.gateway import schedules
from skillq.results import Record
from skillq.storage.operations import Operation, ScriptCall, decode_hash_reply


class Pin(Record):
    holder: str
    """Such as "project shop". A holder that the caller may not see is not named."""
    pin: str
    """The text after the @, such as "1" or "1.2.0"."""
    version: str
    """The version that `pin` resolves to."""


def list_project_pins(name: str) -> Operation[dict[str, str]]:
    """Return the pins of the skill `name`, by project."""
    return decode_hash_reply((yield ScriptCall("list_project_pins", [name])))


def list_pins(name: str, principal: Principal) -> Operation[list[Pin]]:
    """Return every pin of the skill `name` that resolves to a version, naming only holders that `principal` may see."""
    versions = yield from catalog_queries.get_versions(name)
    skill = yield from catalog_queries.get_manifest(versions.latest)
    is_admin = principal.has_permission("admin")
    references: set[tuple[str, str]] = set()
    for project, pin in (yield from list_project_pins(skill.name)).items():
        holder = f"project {project}" if is_admin or project == principal.project else "another project"
        references.add((holder, f"{skill.name}@{pin}"))
    for workflow in (yield from catalog_queries.list_manifests(only_workflows=True)):
        holder = f"workflow {workflow.name}" if principal.allows_skill(workflow) else "another workflow"
        references.update((holder, reference) for reference in workflow.calls)
    for schedule in (yield from schedules.list_schedules()):
        is_visible = is_admin or schedule.project == principal.project
        references.add((f"schedule {schedule.key}" if is_visible else "another project's schedule", schedule.skill))

    folded_names = {*map(fold_name, [skill.name, *skill.aliases])}
    versions_by_digest = {digest: version for version, digest in versions.digests.items()}
    pins = []
    for holder, reference in sorted(references):
        pinned_name, _, pin = reference.partition("@")
        if pin not in ("", "latest") and fold_name(pinned_name) in folded_names:
            with contextlib.suppress(SkillqError):  # No version matches the pin.
                pins.append(Pin(holder=holder, pin=pin, version=versions_by_digest[versions.resolve_pin(pin)]))
    return pins
