"""What a skill reference resolves to: one version and, for a workflow, the versions of every skill that it can run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from skillq.auth.principal import Principal
from skillq.catalog.manifest import ADHOC_NAME_PREFIX, Manifest
from skillq.gateway.skill_validator import SkillValidator

FALLBACK_PIN_PREFIX = "~"
"""Among a workflow's pins, `~REFERENCE` is the stable version to fall back to if REFERENCE is pinned to a canary."""


class RoutePayload(msgspec.Struct, omit_defaults=True):
    """The part of a `SkillRoute` that submit_jobs.lua reads. Lists of digests are separated by spaces."""

    digest: str
    reason: str | None = None
    pin: str | None = None
    compared_digests: str | None = None
    pinned_digests: str | None = None
    at_most_once: bool = False
    """One of `pinned_digests` is at-most-once."""
    pins: str | None = None
    """For a workflow: a JSON object from skill reference to digest."""


@dataclass
class SkillRoute:
    validator: SkillValidator
    revision: str | None
    """The catalog revision at which the route was resolved. With None, it is valid at any revision."""
    pins: dict[str, Manifest] = field(default_factory=dict)
    """For a workflow: the version of each skill reference that it can reach."""
    reason: str = ""
    """Why this version was chosen, for the trace. Empty if it is simply the latest."""
    pin: str = ""
    """The version that the call or its project names, such as `1` or `1.2.0`."""
    compared_digests: list[str] = field(default_factory=list)
    """The canaries and stable versions on this route whose outcomes are being compared."""
    canaries: list[tuple[float, "SkillRoute"]] = field(default_factory=list)
    """(percent, route) in ascending order. A job takes the first route whose percent exceeds the job's percentile."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The project's default values for input fields."""

    @property
    def identity(self) -> str:
        """The skill's part of a request fingerprint. The name of an ad-hoc workflow does not identify its steps."""
        manifest = self.validator.manifest
        return manifest.digest if manifest.name.startswith(ADHOC_NAME_PREFIX) else manifest.name

    def list_forbidden_skills(self, caller: Principal) -> list[Manifest]:
        """Return the skill and the steps on this route that `caller` may not run."""
        if not caller.is_restricted:
            return []
        manifests = iter_reachable_skills(self.validator.manifest, self.pins, through_skills=False)
        return [manifest for manifest in manifests if not caller.allows_skill(manifest)]

    def build_payload(self) -> RoutePayload:
        manifest = self.validator.manifest
        payload = RoutePayload(digest=manifest.digest, reason=self.reason or None, pin=self.pin or None)
        if self.compared_digests:
            payload.compared_digests = " ".join(self.compared_digests)
        if self.pins:
            payload.pinned_digests = " ".join({pinned.digest for pinned in self.pins.values()})
            payload.at_most_once = any(pinned.at_most_once for pinned in self.pins.values())
        if manifest.flow:
            digests = {reference: pinned.digest for reference, pinned in self.pins.items()}
            payload.pins = msgspec.json.encode(digests).decode()
        return payload


def iter_reachable_skills(
    manifest: Manifest, manifests: Mapping[str, Manifest], through_skills: bool = True
) -> Iterator[Manifest]:
    """Yield `manifest` and, breadth first, each version that it can run. `manifests` resolves skill references.

    Without `through_skills`, follow only the steps of workflows, and not the `calls` of other skills.
    """
    queue = [manifest]
    seen_digests = {manifest.digest}
    for caller in queue:  # The loop appends to the queue.
        yield caller
        if not (caller.flow or through_skills):
            continue
        for reference in caller.calls:
            callee = manifests.get(reference)
            if callee and callee.digest not in seen_digests:
                seen_digests.add(callee.digest)
                queue.append(callee)
