"""The cluster policy: settings that are stored in Redis and apply to every worker.

A worker stores only the settings that its skillq.toml states, so a file that lacks a setting never changes it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from skillq.config import CanaryConfig, RetentionConfig, matches_confirm_pattern
from skillq.storage.operations import Argument, Operation, ScriptCall, decode_hash_reply

_CONFIRM_PREFIX = "confirm:"
_CANARY_PREFIX = "canary."


@dataclass
class ClusterPolicy:
    settings: dict[str, Any] = field(default_factory=dict)
    """The stored settings, named as by `Config.get_stated_policy`. The others have their defaults."""
    id: str = ""
    """Changes only if Redis has lost the policy. Empty if none is stored."""
    version: str = ""
    """Changes whenever a setting does."""

    def __post_init__(self) -> None:
        self.confirm_patterns = sorted(self._select_settings(_CONFIRM_PREFIX))
        self.canary = msgspec.convert(self._select_settings(_CANARY_PREFIX), CanaryConfig)
        self.recording = bool(self.settings.get("recording", True))
        self.retention = RetentionConfig(
            **{name: value for name, value in self.settings.items() if name in RetentionConfig.__struct_fields__}
        )

    def requires_approval(self, skill_name: str) -> bool:
        return any(matches_confirm_pattern(skill_name, pattern) for pattern in self.confirm_patterns)

    def to_dict(self) -> dict[str, Any]:
        return {
            "confirm": self.confirm_patterns,
            "recording": self.recording,
            "retention": msgspec.to_builtins(self.retention),
            "canary": msgspec.to_builtins(self.canary),
        }

    def _select_settings(self, prefix: str) -> dict[str, Any]:
        """Return the settings whose name starts with `prefix`, without it."""
        return {name.removeprefix(prefix): value for name, value in self.settings.items() if name.startswith(prefix)}


def get_policy() -> Operation[ClusterPolicy]:
    return _decode_policy((yield ScriptCall("get_policy")))


def set_policy(
    settings: Mapping[str, Any], mode: Literal["merge", "replace", "restore"] = "merge"
) -> Operation[ClusterPolicy]:
    """Store `settings`, and return the resulting policy.

    `replace` also resets every other setting to its default, and `restore` leaves stored settings as they are.
    """
    arguments: list[Argument] = [mode]
    for name, value in settings.items():
        if name.startswith(_CONFIRM_PREFIX) and not value:
            arguments += (name, "")  # An empty value deletes the setting.
        elif name == "recording":
            arguments += (name, int(value))
        else:
            arguments += (name, msgspec.json.encode(value))
    return _decode_policy((yield ScriptCall("set_policy", arguments)))


def _decode_policy(reply: list[bytes]) -> ClusterPolicy:
    fields = decode_hash_reply(reply)
    policy_id = fields.pop("policy_id", "")
    version = fields.pop("policy_version", "")
    fields.pop("spans_until", None)  # The span exporter keeps this in the same hash. It is not a setting.
    return ClusterPolicy({name: msgspec.json.decode(value) for name, value in fields.items()}, policy_id, version)
