"""Apply a project's overrides to a skill as an experiment, and keep them only if the following calls are no worse.

Users see a running experiment as a change that is "on probation".
"""

import statistics
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

import msgspec

from skillq.catalog.overrides import CallStatistics, ManifestOverrides, Tuning, TuningExperiment
from skillq.errors import SkillqError
from skillq.jobs.job_queries import parse_microseconds
from skillq.storage.operations import Operation, RedisCommand, ScriptCall

COMPARED_CALL_COUNT = 100
"""An experiment compares this many calls before the change with as many after it."""
_MAX_STORED_EXPERIMENTS = 20


class LoggedCall(NamedTuple):
    """One finished job in a project's call log for a skill."""

    job_id: str
    ok: bool
    rounds: int
    """The rounds that a model took to select the skill. 0 if the job came without a request."""
    request: str


class TuningStatus(NamedTuple):
    """A project's tuning of one skill, and its calls of that skill."""

    tuning_json: bytes
    """`tuning` as it is stored, for a compare-and-set. Empty if none is stored."""
    tuning: Tuning
    calls: list[LoggedCall]
    """The latest calls, oldest first."""
    experiment_calls: list[LoggedCall]
    """The calls since the active experiment started."""


def get_tuning_status(project: str, name: str) -> Operation[TuningStatus]:
    """Return the tuning and the logged calls of the skill `name` in `project`."""
    tuning_json, call_entries, experiment_entries = yield ScriptCall("get_tuning", [project, name])
    return TuningStatus(
        tuning_json=tuning_json,
        tuning=Tuning.decode(tuning_json),
        calls=[_parse_logged_call(entry) for entry in call_entries],
        experiment_calls=[_parse_logged_call(entry) for entry in experiment_entries],
    )


def list_called_skills(project: str, names: Sequence[str]) -> Operation[list[str]]:
    """Return those of the skill `names` for which `project` has a call log."""
    called_names = yield ScriptCall("list_called_skills", [project, *names])
    return [name.decode() for name in called_names]


def start_experiment(
    project: str, name: str, digest: str, status: TuningStatus, overrides: ManifestOverrides, actor_name: str
) -> Operation[None]:
    """Apply `overrides` to the version `digest` of the skill `name` in `project`.

    Raise CONFLICT if an experiment is active, or if the tuning has changed since `status` was read.
    """
    tuning = status.tuning
    if tuning.active_experiment:
        raise SkillqError("CONFLICT", f"The last change to {name} is still on probation.")
    now_s, _ = yield RedisCommand(["TIME"])
    experiment = TuningExperiment(
        at=parse_microseconds(int(now_s) * 1e6),
        by=actor_name,
        edits=overrides,
        before=compute_call_statistics(status.calls[-COMPARED_CALL_COUNT:]),
    )
    new_tuning = Tuning(
        digest=digest,
        kept=tuning.get_overrides(digest),
        changes=[*tuning.changes, experiment][-_MAX_STORED_EXPERIMENTS:],
    )
    if not (yield from _save_tuning(project, name, new_tuning, expected_json=status.tuning_json)):
        raise SkillqError("CONFLICT", f"Another caller has just changed {name}. Read its suggestions again.")


def reset_tuning(project: str, name: str, last_change_at: datetime | None) -> Operation[None]:
    """Remove all overrides of the skill `name` in `project`. Raise CONFLICT for a change after `last_change_at`."""
    while True:
        status = yield from get_tuning_status(project, name)
        if last_change_at and any(change.at > last_change_at for change in status.tuning.changes):
            raise SkillqError("CONFLICT", f"{name} has a newer change. Read its suggestions again.")
        if (yield from _save_tuning(project, name, Tuning(), expected_json=status.tuning_json)):
            return


def conclude_experiments() -> Operation[None]:
    """Keep or undo each active experiment that has had `COMPARED_CALL_COUNT` calls."""
    for project, name in (yield from _list_active_tunings()):
        status = yield from get_tuning_status(project, name)
        tuning = status.tuning
        experiment = tuning.active_experiment
        if not experiment or len(status.experiment_calls) < COMPARED_CALL_COUNT:
            continue
        experiment.after = compute_call_statistics(status.experiment_calls[:COMPARED_CALL_COUNT])
        is_kept = _is_no_worse(experiment.before, experiment.after)
        experiment.verdict = "kept" if is_kept else "undone"
        if is_kept:
            tuning.kept = tuning.kept.merge_with(experiment.edits)
        yield from _save_tuning(project, name, tuning, expected_json=status.tuning_json)


def compute_call_statistics(calls: Sequence[LoggedCall]) -> CallStatistics:
    round_counts = [call.rounds for call in calls if call.rounds]
    return CallStatistics(
        calls=len(calls),
        successes=sum(call.ok for call in calls),
        rounds=round(statistics.mean(round_counts), 3) if round_counts else None,
    )


def _is_no_worse(before: CallStatistics, after: CallStatistics) -> bool:
    """The mean rounds are compared only if a model selected the skill in both periods."""
    if after.successes < before.successes:
        return False
    return not before.rounds or not after.rounds or after.rounds <= before.rounds


def _list_active_tunings() -> Operation[list[tuple[str, str]]]:
    """Return the project and the skill name of each active experiment."""
    members = yield ScriptCall("list_active_tunings")
    return [(project, name) for project, name in (member.decode().split() for member in members)]


def _save_tuning(project: str, name: str, tuning: Tuning, *, expected_json: bytes) -> Operation[bool]:
    """Store `tuning` if the stored value is still `expected_json`. Return whether `tuning` is stored now."""
    has_experiment = int(tuning.active_experiment is not None)
    is_saved = yield ScriptCall(
        "save_tuning", [project, name, expected_json, msgspec.json.encode(tuning), has_experiment]
    )
    return bool(is_saved)


def _parse_logged_call(entry: bytes) -> LoggedCall:
    _created_us, job_id, ok, rounds, request = entry.decode().split(" ", 4)
    return LoggedCall(job_id=job_id, ok=ok == "1", rounds=int(rounds), request=request)
