"""Read the catalog: resolve skill references to versions, and fetch manifests and bundles.

A reference is `NAME`, `ALIAS` or `NAME@PIN`. A pin is an exact version, a version prefix such as `1.2`, or `latest`.
"""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec

from skillq.catalog.bundle import Bundle
from skillq.catalog.manifest import Manifest, fold_name
from skillq.errors import SkillqError, format_suggestion
from skillq.runtime.skill_paths import expand_skill_directory, to_bundle_path
from skillq.storage import keys
from skillq.storage.operations import HashRead, Operation, ScriptCall, decode_hash_reply

_MAX_REFERENCE_LENGTH = 300
_MAX_LISTED_VERSIONS = 10


class SkillVersions(NamedTuple):
    """The versions of one skill, and all that determines which of them runs for one project."""

    name: str
    revision: str
    """The catalog revision at which this was read."""
    latest: str
    """The digest of the latest version."""
    digests: dict[str, str]
    """By version."""
    withdrawn: dict[str, str]
    """By digest, why a version runs only if it is pinned: it was rolled back, or superseded as a canary."""
    previous_digests: list[str]
    """The digests that were the latest before, most recent first."""
    project_pin: str
    """Empty if the project has not pinned the skill."""
    canary: str
    """The digest of the canary, or an empty string."""
    percent: float
    """The canary's share of calls."""
    tuning: bytes | None
    """The project's `Tuning`, as JSON."""

    def resolve_pin(self, pin: str) -> str:
        """Return the digest that `pin` selects. A prefix prefers stable versions. Raises SKILL_NOT_FOUND."""
        if pin in ("", "latest") or self._is_latest_a_local_edit_of(pin):
            return self.latest
        if pin in self.digests:
            return self.digests[pin]
        stable_versions = [
            version
            for version, digest in self.digests.items()
            if digest not in self.withdrawn and digest != self.canary
        ]
        version = _find_newest_release(stable_versions, pin) or _find_newest_release(self.digests, pin)
        if version is None:
            newest = ", ".join(sorted(self.digests, key=_get_version_key)[-_MAX_LISTED_VERSIONS:])
            raise SkillqError("SKILL_NOT_FOUND", f'{self.name} has no version "{pin}". It has {newest}.')
        return self.digests[version]

    def _is_latest_a_local_edit_of(self, pin: str) -> bool:
        """Local mode publishes an edit of 1.0.0 as 1.0.0+DIGEST, and the files on disk take precedence."""
        version = next((version for version, digest in self.digests.items() if digest == self.latest), "")
        is_edit = version.endswith(f"+{self.latest[:12]}") and not version.startswith("0+")
        return is_edit and matches_pin(version.rpartition("+")[0], pin)


def get_versions(reference: str, project: str = "") -> Operation[SkillVersions]:
    """Return the versions of the skill that `reference` names. Raises SKILL_NOT_FOUND, also for an ambiguous alias."""
    if not isinstance(reference, str) or len(reference) > _MAX_REFERENCE_LENGTH or not reference.isprintable():
        message = f"A skill reference must be one line of at most {_MAX_REFERENCE_LENGTH} characters"
        raise SkillqError("SKILL_NOT_FOUND", f"{message}, got {reference!r:.60}.")
    name = reference.partition("@")[0]
    revision, matching_names, *details = yield ScriptCall("resolve_skill", [name, fold_name(name), project])
    if len(matching_names) > 1:
        choices = " or ".join(sorted(match.decode() for match in matching_names))
        raise SkillqError("SKILL_NOT_FOUND", f'"{name}" could mean {choices}. Use the full name.')
    if not matching_names:
        names = yield from list_skill_names()
        hint = " Nothing is published yet."
        if names:
            hint = format_suggestion(name, names) or " `skillq skills list` shows them all."
        raise SkillqError("SKILL_NOT_FOUND", f'No skill is named "{name}".{hint}')

    latest, digests, release, project_pin, canary, percent, tuning = details
    # The release hash has a field for each withdrawn digest, and the field `before`.
    withdrawn = decode_hash_reply(release)
    previous_digests = withdrawn.pop("before", "").split()
    return SkillVersions(
        name=matching_names[0].decode(),
        revision=revision.decode(),
        latest=latest.decode(),
        digests=decode_hash_reply(digests),
        withdrawn=withdrawn,
        previous_digests=previous_digests,
        project_pin=project_pin.decode(),
        canary=canary.decode(),
        percent=float(percent),
        tuning=tuning,
    )


def matches_pin(version: str, pin: str) -> bool:
    """Return whether `pin` can select `version`."""
    return pin in ("", "latest", version) or _find_newest_release([version], pin) is not None


def find_manifest(reference: str, project: str = "") -> Operation[Manifest]:
    """Return the version that `reference` selects for `project`. That is a canary only if a pin selects it."""
    versions = yield from get_versions(reference, project)
    pin = reference.partition("@")[2] or versions.project_pin
    return (yield from get_manifest(versions.resolve_pin(pin)))


def get_manifest(digest: str) -> Operation[Manifest]:
    return msgspec.json.decode((yield from _read_skill_field(digest, "manifest")), type=Manifest)


def get_bundle(digest: str) -> Operation[Bundle]:
    return Bundle.from_bytes((yield from _read_skill_field(digest, "bundle")))


def get_resources(skill: Manifest) -> Operation[dict[str, bytes]]:
    """Return the files of `skill`, by path. A function has none."""
    if skill.kind == "function":
        return {}
    return (yield from get_bundle(skill.digest)).files


def get_resource(skill: Manifest, path: str) -> Operation[bytes]:
    """Return the file `path` of `skill`. Raises SKILL_NOT_FOUND."""
    files = yield from get_resources(skill)
    if (content := files.get(to_bundle_path(path))) is None:
        raise SkillqError("SKILL_NOT_FOUND", f'{skill.name} has no file "{path:.200}".{format_suggestion(path, files)}')
    return content


def get_instructions(skill: Manifest) -> Operation[str]:
    """Return the SKILL.md of `skill` without its front matter, or the description of a function."""
    if skill.kind == "function":
        return skill.description
    return expand_skill_directory((yield from get_bundle(skill.digest)).instructions)


def get_catalog_revision() -> Operation[bytes]:
    """Return a value that changes whenever the catalog does."""
    revision: bytes = yield ScriptCall("get_catalog_revision")
    return revision


def list_skill_names() -> Operation[list[str]]:
    return [name.decode() for name in (yield ScriptCall("list_skill_names"))]


def list_domains() -> Operation[set[str]]:
    return {domain.decode() for domain in (yield ScriptCall("list_domains"))}


def list_manifests(only_workflows: bool = False) -> Operation[list[Manifest]]:
    """Return the latest version of each skill, sorted by name."""
    reply = yield ScriptCall("list_manifests", [int(only_workflows)])
    manifests = [msgspec.json.decode(manifest_json, type=Manifest) for manifest_json in reply]
    return sorted(manifests, key=lambda manifest: manifest.name)


def list_manifest_hashes() -> Operation[dict[str, str]]:
    """Return the digest of each latest version, keyed by a hash that changes whenever its manifest does."""
    words = (yield ScriptCall("list_manifest_hashes")).decode().split()
    return dict(zip(words[::2], words[1::2], strict=True))


def get_manifests_by_hash(manifest_hashes: list[str], digests: dict[str, str]) -> Operation[dict[str, Manifest]]:
    """Return the manifests of `manifest_hashes` that still exist. `digests` is the result of `list_manifest_hashes`."""
    reply = yield ScriptCall("get_manifests", [digests[manifest_hash] for manifest_hash in manifest_hashes])
    return {
        manifest_hash: msgspec.json.decode(manifest_json, type=Manifest)
        for manifest_hash, manifest_json in zip(manifest_hashes, reply, strict=True)
        if manifest_json
    }


def _read_skill_field(digest: str, field_name: Literal["manifest", "bundle"]) -> Operation[bytes]:
    value: bytes | None = yield HashRead(keys.SKILL_PREFIX + digest, field_name)
    if value is None:
        raise SkillqError("SKILL_NOT_FOUND", "This version of the skill is no longer in the catalog.")
    return value


def _find_newest_release(versions: Iterable[str], pin: str) -> str | None:
    """Return the highest numeric version with the prefix `pin`: `1` matches `1` and `v1.2`, but not `10`."""
    prefix = pin.lower().removeprefix("v") + "."
    matches = [
        version
        for version in versions
        if re.fullmatch(r"[vV]?[\d.]+", version) and f"{version.lower().removeprefix('v')}.".startswith(prefix)
    ]
    return max(matches, key=_get_version_key, default=None)


def _get_version_key(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
