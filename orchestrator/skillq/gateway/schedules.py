"""Stores cron schedules and fires them. Any worker may fire a schedule, and submit_jobs.lua lets only one succeed."""

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from skillq.auth import tokens
from skillq.auth.principal import Principal
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import NAME_PATTERN, Manifest, fold_name
from skillq.errors import SkillqError
from skillq.gateway.cron import compute_next_firing, normalize_timezone
from skillq.gateway.gateway import Gateway
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.gateway.submit_options import ScheduleFiring, SubmitCommand
from skillq.jobs.job_queries import parse_microseconds
from skillq.limits import MAX_INPUT_MB, MB
from skillq.results import OPERATOR_PROJECT, Schedule
from skillq.storage.operations import Operation, RedisCommand, ScriptCall

# These limits apply to tokens, and not to the operator.
_MAX_PROJECT_SCHEDULES = 200
_MAX_PROJECT_INPUT_BYTES = 64 * 1024


class _StoredSchedule(NamedTuple):
    schedule_json: bytes
    next_firing_us: bytes
    last_outcome: bytes | None
    """The id of its latest job, or the error of its latest firing."""


class _StoredInput(msgspec.Struct):
    input: msgspec.Raw


def set_schedule(gateway: Gateway, schedule: Schedule, caller: Principal) -> Operation[Schedule]:
    """Validate `schedule`, and add it or replace the one of that name in the project of `caller`. Return it."""
    if not re.fullmatch(NAME_PATTERN, schedule.name):
        message = f"A schedule's name takes letters, digits and . _ -, got {schedule.name!r:.80}."
        raise SkillqError("INVALID_INPUT", message)
    schedule.timezone = normalize_timezone(schedule.timezone)
    schedule.project = caller.project
    schedule.token = caller.id
    schedule.next_at = None
    schedule.last = None
    if caller.id:
        other_keys = set((yield from _list_schedule_keys(caller.key_prefix))) - {schedule.key}
        if len(other_keys) >= _MAX_PROJECT_SCHEDULES:
            raise SkillqError("TOO_LARGE", f"A project can have {_MAX_PROJECT_SCHEDULES:,} schedules.")

    command = _build_command(schedule, caller)
    max_input_bytes = _MAX_PROJECT_INPUT_BYTES if caller.id else MAX_INPUT_MB * MB
    input_json = to_json({} if schedule.input is None else schedule.input, "input", max_input_bytes)
    route = yield from gateway.resolve_route(schedule.skill, caller)
    yield from gateway.authorize_route(caller, schedule.skill, route)
    route.validator.validate_input(input_json)

    schedule.context = msgspec.json.decode(command.context or "null")
    yield from _store_schedule(schedule, input_json)
    return next(stored for stored in (yield from list_schedules(schedule.key)) if stored.key == schedule.key)


def delete_schedule(name: str) -> Operation[bool]:
    """Delete the schedule `name`, which includes its project's key prefix. Return whether it existed."""
    return bool((yield ScriptCall("delete_schedule", [name])))


def list_schedules(scope: str = "") -> Operation[list[Schedule]]:
    """Return the schedules whose key starts with `scope`, in the order of their next firing."""
    schedules = []
    for stored in (yield from _list_stored_schedules(scope)):
        schedule = _decode_schedule(stored.schedule_json)
        schedule.next_at = parse_microseconds(stored.next_firing_us)
        schedule.last = None if stored.last_outcome is None else stored.last_outcome.decode()
        schedules.append(schedule)
    return schedules


def fire_schedule(
    gateway: Gateway, schedule_json: bytes, at_s: int, now_s: float
) -> Operation[tuple[str, SkillqError] | None]:
    """Submit the job for the firing at `at_s`. Return the schedule's key and the error if this call recorded one.

    Firings that were missed while no worker ran result in one job. After a retryable error the firing is
    postponed, and after any other it is skipped.
    """
    schedule = _decode_schedule(schedule_json)
    next_at_s = compute_next_firing(schedule.cron, schedule.timezone, max(now_s, at_s))
    firing = ScheduleFiring(schedule_key=schedule.key, at_s=at_s, next_at_s=next_at_s)
    try:
        command = _build_command(schedule, (yield from tokens.get_principal(schedule.token, must_be_valid=True)))
        command.firing = firing
        yield from gateway.submit(schedule.skill, _extract_input(schedule_json), command)
    except SkillqError as error:
        if error.retryable:
            firing.next_at_s = math.floor(max(now_s, at_s)) + 1
        if (yield from _record_failed_firing(firing, error)):
            return schedule.key, error
    return None


def find_broken_schedules(
    manifests: Sequence[Manifest], removed_names: Collection[str], caller: Principal
) -> Operation[dict[str, str]]:
    """Return, by skill name, why publishing `manifests` or removing `removed_names` would break a working schedule.

    A project's publication is blocked only by its own schedules and the operator's.
    """
    replacements = {manifest.name: manifest for manifest in manifests}
    reasons: dict[str, str] = {}
    for stored in (yield from _list_stored_schedules("")):
        schedule = _decode_schedule(stored.schedule_json)
        if caller.id and schedule.project not in (caller.project, OPERATOR_PROJECT):
            continue
        input_json = bytes(_extract_input(stored.schedule_json))
        try:
            yield from tokens.get_principal(schedule.token, must_be_valid=True)
            versions = yield from catalog_queries.get_versions(schedule.skill, schedule.project)
            if versions.name not in replacements and versions.name not in removed_names:
                continue
            pin = schedule.skill.partition("@")[2] or versions.project_pin
            current_manifest = yield from catalog_queries.get_manifest(versions.resolve_pin(pin))
            SkillValidator(current_manifest).validate_input(input_json)
        except SkillqError as error:
            if error.retryable:
                raise
            continue  # This schedule already fails.
        is_visible = not caller.id or schedule.project == caller.project
        subject = f'the schedule "{schedule.key}"' if is_visible else "a schedule of the operator's"
        replacement = replacements.get(versions.name)
        if replacement is None:
            reasons[versions.name] = f"{subject} still uses {versions.name}. Remove the schedule first."
        elif problem := _explain_incompatibility(replacement, schedule.skill, pin, input_json):
            reasons[versions.name] = (
                f"this version of {versions.name} would break {subject}. {problem if is_visible else ''} "
                "Pin a version in the schedule or remove it, publish, and then set it again."
            )
    return reasons


def _explain_incompatibility(manifest: Manifest, reference: str, pin: str, input_json: bytes) -> str | None:
    """Return why a schedule of `reference` with `input_json` would fail on `manifest`, or None if it would not."""
    name = reference.partition("@")[0]
    if not catalog_queries.matches_pin(manifest.version, pin):
        return None
    if fold_name(name) not in map(fold_name, [manifest.name, *manifest.aliases]):
        return f'It lacks the alias "{name}".'
    try:
        SkillValidator(manifest).validate_input(input_json)
    except SkillqError as error:
        return error.message
    return None


def _store_schedule(schedule: Schedule, input_json: bytes) -> Operation[None]:
    now_s = int((yield RedisCommand(["TIME"]))[0])
    schedule_json = msgspec.json.encode(msgspec.structs.replace(schedule, input=msgspec.Raw(input_json)))
    first_if_new_s = compute_next_firing(schedule.cron, schedule.timezone, now_s, is_new=True)
    first_if_changed_s = compute_next_firing(schedule.cron, schedule.timezone, now_s)
    yield ScriptCall("set_schedule", [schedule.key, schedule_json, first_if_new_s, first_if_changed_s])


def _list_stored_schedules(key_prefix: str) -> Operation[list[_StoredSchedule]]:
    return [_StoredSchedule(*row) for row in (yield ScriptCall("list_schedules", [key_prefix]))]


def _list_schedule_keys(key_prefix: str) -> Operation[list[str]]:
    return [key.decode() for key in (yield ScriptCall("list_schedule_keys", [key_prefix]))]


def _record_failed_firing(firing: ScheduleFiring, error: SkillqError) -> Operation[bool]:
    """Return False if another worker has handled `firing`."""
    arguments = [firing.schedule_key, str(firing.at_s), str(firing.next_at_s), str(error)]
    return bool((yield ScriptCall("record_failed_firing", arguments)))


def _extract_input(schedule_json: bytes) -> msgspec.Raw:
    """Return the input exactly as stored, with its key order and its number literals."""
    return msgspec.json.decode(schedule_json, type=_StoredInput).input


def _build_command(schedule: Schedule, caller: Principal) -> SubmitCommand:
    return SubmitCommand.from_options({"priority": schedule.priority, "context": schedule.context}, caller)


def _decode_schedule(schedule_json: bytes) -> Schedule:
    return msgspec.json.decode(schedule_json, type=Schedule)
