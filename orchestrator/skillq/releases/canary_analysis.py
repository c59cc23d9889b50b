"""Compare each canary with the stable version over the calls of its current stage, and widen, promote or roll it back.

A stage is the period during which a canary gets one fixed percentage of the calls.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec

from skillq.analytics.fisher_test import compute_p_value
from skillq.analytics.outcome_stats import OutcomeStats
from skillq.gateway.router import VersionRouter
from skillq.releases import release_actions
from skillq.storage.operations import Operation, ScriptCall

if TYPE_CHECKING:
    from skillq.config import CanaryConfig

_ROLLBACK_P_VALUE = 0.001
"""A canary is evaluated after every failure, so a rollback needs a much lower p-value than the usual 5%."""
_INCONCLUSIVE_P_VALUE = 0.15
_INCONCLUSIVE_CALL_FACTOR = 5
"""While a regression has a p-value below `_INCONCLUSIVE_P_VALUE`, the stage needs this many times `min_calls`."""
_MIN_STABLE_CALLS = 20
_MIN_SLOWDOWN_S = 0.01
_MIN_INVALID_INPUT_RATE_INCREASE = 0.1


class CanaryDecision(NamedTuple):
    action: Literal["widen", "promote", "rollback", "pause"]
    reason: str
    """The explanation for the release history, which every project may read."""
    percent: float = 0
    """The percentage of the next stage, for `widen`."""
    private_reason: str = ""
    """A version of `reason` that names an undeclared error code. Such a code can contain a caller's data."""


class CanaryRecord(msgspec.Struct):
    """A canary as it is stored."""

    canary: str
    """The digest of the new version."""
    stable: str
    """The digest of the latest version."""
    percent: float
    since: str
    """The start of the current stage, in microseconds. It also identifies the stage."""


class CanaryStatus(NamedTuple):
    name: str
    record: CanaryRecord
    canary_stats: OutcomeStats
    stable_stats: OutcomeStats
    """Like `canary_stats`, it covers only the current stage."""
    stable_error_codes: Collection[str]
    """Every code that the stable version has failed with, including before this stage."""
    age_s: float
    """The duration of the current stage."""
    is_abandoned: bool
    """Whether the canary is a function whose workers have all stopped."""


class _Regression(NamedTuple):
    p_value: float
    reason: str
    private_reason: str = ""


def list_canaries(names: Sequence[str] = ()) -> Operation[list[CanaryStatus]]:
    """Return the canaries of the skills `names`, or all canaries if `names` is empty."""
    now_us, *rows = yield ScriptCall("list_canaries", names)
    canaries = []
    for name, record_json, stage_counters, stable_counters, is_abandoned in rows:
        record = msgspec.json.decode(record_json, type=CanaryRecord)
        canaries.append(
            CanaryStatus(
                name=name.decode(),
                record=record,
                canary_stats=OutcomeStats(stage_counters, field_prefix="new "),
                stable_stats=OutcomeStats(stage_counters, field_prefix="old "),
                stable_error_codes=OutcomeStats(stable_counters)["code"],
                age_s=(int(now_us) - int(record.since)) / 1e6,
                is_abandoned=bool(is_abandoned),
            )
        )
    return canaries


def evaluate_canaries(config: "CanaryConfig", router: VersionRouter) -> Operation[list[tuple[str, CanaryDecision]]]:
    """Evaluate every canary and apply the decisions. Return (skill name, decision) for those that this call applied."""
    applied = []
    for status in (yield from list_canaries()):
        decision: CanaryDecision | None
        if status.is_abandoned:
            decision = CanaryDecision("pause", "No worker has this version of the function now.")
        else:
            validator = yield from router.get_validator(status.record.canary)
            known_codes = {*status.stable_error_codes, *validator.manifest.errors}
            decision = evaluate_canary(
                config, status.record.percent, status.canary_stats, status.stable_stats, known_codes, status.age_s
            )
        if decision and (yield from _apply_decision(status, decision)):
            applied.append((status.name, decision))
    return applied


def evaluate_canary(
    config: "CanaryConfig",
    percent: float,
    canary: OutcomeStats,
    stable: OutcomeStats,
    known_codes: Collection[str],
    age_s: float,
) -> CanaryDecision | None:
    """Decide on a stage that has run at `percent` for `age_s` seconds. Return None if it needs more calls or time.

    `known_codes` are the error codes that do not count as new.
    """
    if not _count_requests(canary) or not _count_requests(stable):
        return None
    worst = min(_find_regressions(config, canary, stable, known_codes), default=_Regression(p_value=1, reason=""))
    if worst.p_value < _ROLLBACK_P_VALUE:
        return CanaryDecision("rollback", worst.reason, private_reason=worst.private_reason)
    min_canary_calls = config.min_calls
    if worst.p_value < _INCONCLUSIVE_P_VALUE:
        min_canary_calls *= _INCONCLUSIVE_CALL_FACTOR
    min_stable_calls = min(_MIN_STABLE_CALLS, config.min_calls)
    if canary.call_count < min_canary_calls or stable.call_count < min_stable_calls or age_s < config.min_s:
        return None
    comparison = _compare_failures(canary, stable)
    if next_percent := min((stage for stage in config.stages if stage > percent), default=None):
        return CanaryDecision("widen", f"It gets {next_percent:g}% of the calls. {comparison}", percent=next_percent)
    return CanaryDecision("promote", comparison)


def _apply_decision(status: CanaryStatus, decision: CanaryDecision) -> Operation[bool]:
    """Return False if the stage that `status` describes has ended, for example because another worker decided first."""
    name = status.name
    digest = status.record.canary
    stage = status.record.since
    actor = release_actions.AUTOMATIC_ACTOR
    if decision.action == "pause":
        return release_actions.pause_canary(name, digest, stage=stage)
    if decision.action == "widen":
        return release_actions.widen_canary(name, decision.percent, actor, stage=stage, detail=decision.reason)
    if decision.action == "promote":
        return release_actions.promote_canary(name, digest, actor, stage=stage, detail=decision.reason)
    return release_actions.roll_back_version(
        name, digest, actor, stage=stage, detail=decision.reason, private_detail=decision.private_reason
    )


def _find_regressions(
    config: "CanaryConfig", canary: OutcomeStats, stable: OutcomeStats, known_codes: Collection[str]
) -> Iterator[_Regression]:
    """Yield each measure on which `canary` is worse than `config` allows, with the p-value of the difference."""
    # Callers' mistakes affect both versions equally. If the canary reports far more of them, it is at fault.
    canary_invalid = canary["refused"].total()
    stable_invalid = stable["refused"].total()
    canary_requests = _count_requests(canary)
    stable_requests = _count_requests(stable)
    invalid_rate_increase = canary_invalid / canary_requests - stable_invalid / stable_requests
    if invalid_rate_increase > max(config.success_drop, _MIN_INVALID_INPUT_RATE_INCREASE):
        yield _Regression(
            compute_p_value(canary_invalid, canary_requests, stable_invalid, stable_requests),
            f"Calls that it ended with INVALID_INPUT: {canary_invalid:,} of {canary_requests:,}, "
            f"against {stable_invalid:,} of {stable_requests:,}.",
        )
    if not canary.call_count or not stable.call_count:
        return

    canary_errors = canary["error"].total()
    stable_errors = stable["error"].total()
    if canary_errors / canary.call_count - stable_errors / stable.call_count > config.success_drop:
        p_value = compute_p_value(canary_errors, canary.call_count, stable_errors, stable.call_count)
        yield _Regression(p_value, _compare_failures(canary, stable))

    canary_p95_s = canary.estimate_percentile_s(95)
    stable_p95_s = stable.estimate_percentile_s(95)
    if canary_p95_s and stable_p95_s:
        max_p95_s = max(stable_p95_s * config.slowdown, stable_p95_s + _MIN_SLOWDOWN_S)
        if canary_p95_s > max_p95_s:
            p_value = compute_p_value(
                canary.count_slower_than(max_p95_s),
                canary.get_duration_histogram().total(),
                stable.count_slower_than(max_p95_s),
                stable.get_duration_histogram().total(),
            )
            yield _Regression(p_value, f"Its p95 duration is {canary_p95_s:g} s, against {stable_p95_s:g} s.")

    if config.new_codes:
        for code, count in canary["code"].items():
            if code not in known_codes and code not in stable["code"]:
                yield _Regression(
                    p_value=compute_p_value(count, canary.call_count, 0, stable.call_count),
                    reason=f"{count} of {canary.call_count} calls failed with a new code.",
                    private_reason=f"{count} of {canary.call_count} calls failed with the new code {code}.",
                )


def _count_requests(stats: OutcomeStats) -> int:
    """Return the number of calls, including those that ended with INVALID_INPUT."""
    return stats.call_count + stats["refused"].total()


def _compare_failures(canary: OutcomeStats, stable: OutcomeStats) -> str:
    return (
        f"{canary['error'].total():,} of {canary.call_count:,} calls failed, "
        f"against {stable['error'].total():,} of {stable.call_count:,} calls failed."
    )
