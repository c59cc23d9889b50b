"""Replays a finished job's input on any version of its skill, and compares the two results."""

import dataclasses
import itertools
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

import msgspec

from skillq.auth import projects
from skillq.auth.principal import Principal
from skillq.catalog.manifest import ADHOC_NAME_PREFIX, Manifest
from skillq.errors import SkillqError
from skillq.gateway.gateway import Gateway
from skillq.gateway.job_retry import build_rerun_command, get_rerun_principal
from skillq.gateway.request_secrets import inherit_secrets
from skillq.gateway.skill_route import SkillRoute
from skillq.gateway.skill_validator import SkillValidator
from skillq.jobs import job_data, job_queries
from skillq.results import FINAL_STATUSES, Record, Result
from skillq.schema import type_summary
from skillq.storage.operations import Operation

_MAX_DIFFERENCES = 100
_ABSENT = "(absent)"


class Difference(Record):
    path: str
    before: Any
    after: Any


class Replay(Record):
    """Both results have their `writeOnly` values masked."""

    before: Result
    after: Result
    differences: list[Difference]
    """Empty if the results are equal, or the replay has not ended."""
    shapes: dict[str, type_summary.TypeSummary] | None = None
    """If the output's types have changed: summaries of the `input`, the `actual` output and the `expected` one."""


def start_replay(
    gateway: Gateway, job_id: str, version: str, confirmed: bool, new_id: str, caller: Principal
) -> Operation[str]:
    """Submit the input of `job_id` to `version` of its skill, or to the latest, and return the new job's id.

    A skill that may have side effects is replayed only if `confirmed`. `new_id` is the id to use, or empty.
    """
    old_job = yield from job_queries.get_job_info(job_id)
    if (
        old_job.status not in FINAL_STATUSES
        or old_job.kind == "approval"
        or old_job.skill.startswith(ADHOC_NAME_PREFIX)
    ):
        raise SkillqError("CONFLICT", "Only a job of a published skill or workflow can be replayed, once it has ended.")
    principal = yield from get_rerun_principal(old_job, caller)
    reference = f"{old_job.skill}@{version or 'latest'}"
    route = yield from gateway.resolve_route(reference, principal)
    # A replay neither goes to a canary nor counts for one.
    route = dataclasses.replace(route, canaries=[], compared_digests=[], revision=None)
    (old_digest,) = yield from job_data.get_record_fields(job_id, "digest")
    old_validator = yield from gateway.get_validator(old_digest)
    yield from gateway.authorize_route(principal, reference, route)
    if not confirmed and (
        reason := _find_confirmation_reason(route, (yield from projects.register_granted_patterns()))
    ):
        message = f"{reason}, so a replay may repeat what it did."
        raise SkillqError("CONFLICT", message, details={"needs_confirmation": True})

    input_json = _drop_obsolete_defaults((yield from job_data.get_input(job_id)), old_validator, route.validator)
    command = yield from build_rerun_command(old_job, principal)
    command.replay_of = job_id
    command.job_ids = [new_id] if new_id else ()
    command.route = route
    yield from inherit_secrets(gateway, job_id, command)
    return (yield from gateway.submit(reference, msgspec.Raw(input_json), command))


def compare_results(job_input: Any, before: Result, after: Result, secrets_differ: bool) -> Replay:
    """Compare the masked results `before` and `after`. `secrets_differ` says that their masked values are unequal."""
    differences = []
    if after.final:
        all_differences = _iter_differences("", _get_compared_fields(before), _get_compared_fields(after))
        differences = list(itertools.islice(all_differences, _MAX_DIFFERENCES))
    if secrets_differ and not differences:
        differences.append(Difference(path="data", before="a masked value", after="another masked value"))
    shapes = type_summary.find_type_drift(job_input, before.data, after.data) if before.ok and after.ok else None
    if after.error:
        shapes = after.error.details.get("shapes")
    return Replay(before=before, after=after, differences=differences, shapes=shapes or None)


def _drop_obsolete_defaults(input_json: bytes, old_validator: SkillValidator, new_validator: SkillValidator) -> bytes:
    """Remove from `input_json` the old version's default values for fields that the new version would reject."""
    new_node = new_validator.input_node
    if not new_node.is_closed:
        return input_json
    fields = msgspec.json.decode(input_json, type=dict[str, msgspec.Raw])
    for name, default in old_validator.input_node.defaults.items():
        if name in fields and name not in new_node.fields and msgspec.json.decode(fields[name]) == default:
            del fields[name]
    return msgspec.json.encode(fields)


def _find_confirmation_reason(route: SkillRoute, granted_patterns: list[str]) -> str | None:
    """Return why a skill on `route` may have side effects, or None if none does."""
    for manifest in (route.validator.manifest, *route.pins.values()):
        if risk := _describe_side_effect_risk(manifest, granted_patterns):
            return f"{manifest.name} {risk}"
    return None


def _describe_side_effect_risk(manifest: Manifest, granted_patterns: list[str]) -> str | None:
    if manifest.network or manifest.secrets or any(fnmatchcase(manifest.name, pattern) for pattern in granted_patterns):
        return "has grants"
    if manifest.confirm:
        return "needs approval"
    if manifest.at_most_once:
        return "must never run twice"
    if manifest.kind == "function":
        return "is a function, and not sandboxed"
    if manifest.calls and not manifest.flow:
        return "calls other skills"
    return None


def _get_compared_fields(result: Result) -> dict[str, Any]:
    return {
        "status": result.status,
        "error": result.error and {"code": result.error.code, "message": result.error.message},
        "data": result.data,
        "files": {file.name: f"{file.size:,} bytes, {file.sha256[:12]}" for file in result.files},
        "stdout": result.stdout,
        "exit_code": result.exit_code,
    }


def _iter_differences(path: str, before: Any, after: Any) -> Iterator[Difference]:
    """Yield the innermost differences between the JSON values `before` and `after`, which are at `path`."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            key_path = f"{path}.{key}".removeprefix(".")
            yield from _iter_differences(key_path, before.get(key, _ABSENT), after.get(key, _ABSENT))
    elif isinstance(before, list) and isinstance(after, list):
        for index, items in enumerate(itertools.zip_longest(before, after, fillvalue=_ABSENT)):
            yield from _iter_differences(f"{path}[{index}]", *items)
    elif before != after or isinstance(before, bool) != isinstance(after, bool):  # In Python, True equals 1.
        yield Difference(path=path, before=before, after=after)
