"""Apply what was learned from a skill's runs to its manifest: hints for every project, and one project's tuning.

The structs are stored as JSON under their field names. `skillq.analytics` writes them.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from skillq.catalog.manifest import Manifest
from skillq.results import Record
from skillq.storage import keys
from skillq.storage.operations import HashRead, Operation, ScriptCall

_MAX_LIST_LENGTH = 20


class ManifestOverrides(Record, omit_defaults=True):
    """Everything that tuning can change. It cannot change code."""

    description: str = ""
    """Appended to the author's description."""
    examples: list[str] = []
    not_for: list[str] = []
    defaults: dict[str, Any] = {}
    """Default values, by the name of an input field."""

    def __bool__(self) -> bool:
        return bool(self.description or self.examples or self.not_for or self.defaults)

    def merge_with(self, newer: "ManifestOverrides") -> "ManifestOverrides":
        """Return these overrides updated with `newer`. Each list keeps its last distinct entries."""
        return ManifestOverrides(
            description=newer.description or self.description,
            examples=list(dict.fromkeys(self.examples + newer.examples))[-_MAX_LIST_LENGTH:],
            not_for=list(dict.fromkeys(self.not_for + newer.not_for))[-_MAX_LIST_LENGTH:],
            defaults=self.defaults | newer.defaults,
        )


class CallStatistics(Record):
    calls: int
    successes: int
    rounds: float | None
    """The mean number of rounds, over the calls that a model chose."""


class TuningExperiment(Record):
    """One change, with the statistics of the calls before and after it."""

    at: datetime
    by: str
    edits: ManifestOverrides
    before: CallStatistics
    after: CallStatistics | None = None
    verdict: Literal["on probation", "kept", "undone"] = "on probation"


class Tuning(Record):
    """One project's tuning of one skill."""

    digest: str = ""
    """The version that the defaults were tried on. They apply to no other."""
    kept: ManifestOverrides = msgspec.field(default_factory=ManifestOverrides)
    """The merged overrides of the experiments that were kept."""
    changes: list[TuningExperiment] = []
    """Oldest first."""

    @classmethod
    def decode(cls, stored: bytes | None) -> "Tuning":
        """Decode the JSON `stored`. None gives an empty tuning."""
        return msgspec.json.decode(stored, type=cls) if stored else cls()

    @property
    def active_experiment(self) -> TuningExperiment | None:
        """The latest experiment, if it is still being evaluated."""
        if self.changes and self.changes[-1].verdict == "on probation":
            return self.changes[-1]
        return None

    def get_overrides(self, digest: str) -> ManifestOverrides:
        """Return the kept and experimental overrides that apply to the version `digest`."""
        overrides = self.kept.merge_with(self.active_experiment.edits) if self.active_experiment else self.kept
        return overrides if digest == self.digest else msgspec.structs.replace(overrides, defaults={})


class _StoredOverrides(NamedTuple):
    hints_by_digest: dict[str, bytes]
    tunings_by_name: dict[str, bytes]


def apply_overrides(skill: Manifest, project: str) -> Operation[Manifest]:
    """Return `skill` with its hints and the tuning of `project`."""
    hints_json = yield HashRead(keys.HINTS_KEY, skill.digest)
    tuning_json = yield HashRead(keys.TUNINGS_PREFIX + project, skill.name)
    return _merge_overrides(skill, hints_json, tuning_json)


def apply_overrides_to_all(skills: list[Manifest], project: str) -> Operation[list[Manifest]]:
    """Return `skills` with their hints and the tunings of `project`, which one request reads."""
    stored = yield from _get_manifest_overrides(project)
    return [
        _merge_overrides(skill, stored.hints_by_digest.get(skill.digest), stored.tunings_by_name.get(skill.name))
        for skill in skills
    ]


def list_tunings(project: str) -> Operation[dict[str, Tuning]]:
    """Return the tunings of `project`, by skill name."""
    stored = yield from _get_manifest_overrides(project)
    return {name: Tuning.decode(tuning_json) for name, tuning_json in stored.tunings_by_name.items()}


def _get_manifest_overrides(project: str) -> Operation[_StoredOverrides]:
    hints, tunings = yield ScriptCall("get_manifest_overrides", [project])
    return _StoredOverrides(hints_by_digest=_to_dict(hints), tunings_by_name=_to_dict(tunings))


def _to_dict(reply: Sequence[bytes]) -> dict[str, bytes]:
    """Convert an HGETALL reply, leaving its values as bytes."""
    return {name.decode(): value for name, value in zip(reply[::2], reply[1::2], strict=True)}


def _merge_overrides(skill: Manifest, hints_json: bytes | None, tuning_json: bytes | None) -> Manifest:
    if hints_json:
        skill = msgspec.structs.replace(skill, hints=msgspec.json.decode(hints_json))
    if not tuning_json or not (overrides := Tuning.decode(tuning_json).get_overrides(skill.digest)):
        return skill
    input_schema = skill.input
    if overrides.defaults:
        properties = input_schema.get("properties", {})
        tuned = {name: properties[name] | {"default": value} for name, value in overrides.defaults.items()}
        input_schema = input_schema | {"properties": properties | tuned}
    return msgspec.structs.replace(
        skill,
        description=f"{skill.description.strip()} {overrides.description}".strip(),
        examples=[*skill.examples, *overrides.examples],
        not_for=[*reversed(overrides.not_for), *skill.not_for],
        input=input_schema,
    )
