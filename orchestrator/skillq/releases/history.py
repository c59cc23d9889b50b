"""Read a skill's release events and the run statistics of its versions, as one principal may see them."""

import re
from collections import Counter
from collections.abc import Container
from datetime import datetime
from typing import Any, NamedTuple

import msgspec

from skillq.analytics.outcome_stats import OutcomeStats
from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import Manifest
from skillq.catalog.manifest_diff import ManifestChange
from skillq.errors import ERROR_CODES
from skillq.jobs.job_queries import parse_microseconds
from skillq.releases import canary_analysis, publishing, release_actions
from skillq.results import Record
from skillq.storage.keys import HINTS_KEY
from skillq.storage.operations import HashRead, Operation, ScriptCall

_MAX_LISTED_COUNTS = 10
_LEGACY_ERROR_CODE_DETAIL = re.compile("the new code .*")
"""Entries that earlier releases stored have no `private_detail`, and name an undeclared error code in `detail`."""


class ReleaseEvent(Record):
    at: datetime
    event: str
    """published, canary, widened, promoted, rolled back or removed."""
    version: str
    by: str = ""
    detail: str = ""
    changes: list[ManifestChange] = []


class RunStatistics(Record):
    calls: int
    success: int
    error: int
    cancelled: int
    refused: int
    """The number of inputs that failed validation, and so did not become jobs."""
    codes: dict[str, int]
    """The most frequent error codes, with their counts."""
    p50_s: float | None
    p95_s: float | None
    p99_s: float | None
    invalid_fields: dict[str, int]
    """The fields that failed validation most often, with their counts."""
    rounds: float | None
    """The mean number of rounds that a model took to select the skill."""

    @classmethod
    def from_outcome_stats(cls, stats: OutcomeStats, visible_codes: Container[str] | None) -> "RunStatistics":
        """Summarize `stats`. Codes that are not in `visible_codes` are counted as OTHER; None shows every code."""
        code_counts = Counter[str]()
        for code, count in stats["code"].items():
            code_counts[code if visible_codes is None or code in visible_codes else "OTHER"] += count
        selection_count = stats["rounds"].total()
        total_rounds = sum(int(rounds) * count for rounds, count in stats["rounds"].items())
        return cls(
            calls=stats.call_count + stats["cancelled"].total(),
            success=stats["success"].total(),
            error=stats["error"].total(),
            cancelled=stats["cancelled"].total(),
            refused=stats["refused"].total(),
            codes=dict(code_counts.most_common(_MAX_LISTED_COUNTS)),
            p50_s=stats.estimate_percentile_s(50),
            p95_s=stats.estimate_percentile_s(95),
            p99_s=stats.estimate_percentile_s(99),
            invalid_fields=dict(stats["field"].most_common(_MAX_LISTED_COUNTS)),
            rounds=round(total_rounds / selection_count, 2) if selection_count else None,
        )


class VersionSummary(Record):
    version: str
    state: str
    """latest, canary, available, rolled back, superseded or gone."""
    runs: RunStatistics
    hints: list[str] = []


class CanarySummary(Record):
    version: str
    percent: float
    since: datetime
    """The start of the current stage. `new` and `old` cover only that stage."""
    new: RunStatistics
    old: RunStatistics


class History(Record):
    """The versions and release events of a skill, both latest first."""

    name: str
    versions: list[VersionSummary]
    events: list[ReleaseEvent]
    canary: CanarySummary | None = None


class _StoredHistory(NamedTuple):
    entries: list[dict[str, Any]]
    stats_by_version: dict[str, OutcomeStats]


def get_history(skill: Manifest, principal: Principal) -> Operation[History]:
    """Return the history of `skill`.

    An undeclared error code may have been built from another project's input. Only an administrator and the project
    that published the skill see such codes.
    """
    versions = yield from catalog_queries.get_versions(skill.name)
    is_trusted = principal.has_permission("admin") or publishing.is_published_by(principal, skill)
    visible_codes = None if is_trusted else {*ERROR_CODES, *skill.errors}
    stored = yield from _get_skill_history(versions.name)
    events = [_decode_event(entry, principal, is_trusted) for entry in stored.entries]
    history = History(name=versions.name, versions=[], events=events)

    states_by_digest = {**versions.withdrawn, versions.latest: "latest", versions.canary: "canary"}
    digests = [versions.digests.get(version, "") for version in stored.stats_by_version]
    hint_jsons = yield HashRead(HINTS_KEY, digests)
    for (version, stats), digest, hints_json in zip(stored.stats_by_version.items(), digests, hint_jsons, strict=True):
        history.versions.append(
            VersionSummary(
                version=version,
                state=states_by_digest.get(digest, "available") if digest else "gone",
                runs=RunStatistics.from_outcome_stats(stats, visible_codes),
                hints=msgspec.json.decode(hints_json or "[]"),
            )
        )
    for status in (yield from canary_analysis.list_canaries([versions.name])):
        history.canary = CanarySummary(
            version=next(
                (version for version, digest in versions.digests.items() if digest == status.record.canary), ""
            ),
            percent=status.record.percent,
            since=parse_microseconds(status.record.since),
            new=RunStatistics.from_outcome_stats(status.canary_stats, visible_codes),
            old=RunStatistics.from_outcome_stats(status.stable_stats, visible_codes),
        )
    return history


def _get_skill_history(name: str) -> Operation[_StoredHistory]:
    entry_jsons, version_rows = yield ScriptCall("get_skill_history", [name])
    return _StoredHistory(
        entries=[msgspec.json.decode(entry_json) for entry_json in entry_jsons],
        stats_by_version={version.decode(): OutcomeStats(counters) for version, counters in version_rows},
    )


def _decode_event(entry: dict[str, Any], principal: Principal, is_trusted: bool) -> ReleaseEvent:
    """Convert a stored `entry`, omitting the names and reasons of other projects' actors."""
    event = msgspec.convert(entry | {"at": parse_microseconds(entry["us"])}, ReleaseEvent)
    if is_trusted:
        event.detail = entry.get("private_detail") or event.detail
    else:
        event.detail = _LEGACY_ERROR_CODE_DETAIL.sub("a new code.", event.detail)
    is_automatic = event.by == release_actions.AUTOMATIC_ACTOR["by"]
    if not (is_automatic or principal.has_permission("admin") or event.by.startswith(principal.key_prefix)):
        event.by = ""
        if event.event != "canary":  # The detail of that event is generated, and states only the percentage.
            event.detail = ""
    return event
