"""Validates a submission's inputs against the versions on its route, and assigns jobs to canaries."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

from skillq.errors import SkillqError
from skillq.gateway import script_requests
from skillq.gateway.skill_route import RoutePayload, SkillRoute
from skillq.gateway.skill_validator import SkillValidator
from skillq.gateway.submit_options import SubmitCommand
from skillq.storage.operations import Operation, ScriptCall

EncodedInput = bytes | SkillqError
"""An input as JSON, or the error that rejects it."""

_MAX_COMPARED_BYTES = 65536
_MAX_ADJUSTED_FIELDS_CHARS = 200
_MAX_COUNTED_PATH_DEPTH = 3


class CanaryAssignment(msgspec.Struct, omit_defaults=True):
    """What submit_jobs.lua does with a job that was drawn for a canary."""

    route_number: int | None = None
    """Its position among the canary routes, from 1. None if the canary rejected the input: the job then runs the
    stable version, and counts against the canary."""
    input: str | None = None
    """The input as the canary accepted it, if that differs from what the stable version accepted."""


def get_input_size(encoded_input: EncodedInput) -> int:
    return len(encoded_input) if isinstance(encoded_input, bytes) else 0


def validate_inputs(route: SkillRoute, inputs: Sequence[EncodedInput], command: SubmitCommand) -> list[EncodedInput]:
    """Return each of `inputs` as the stable version of `route` accepts it, or the error that rejects it."""
    return [_validate_input(route.validator, encoded_input, command, route.defaults) for encoded_input in inputs]


def assign_canaries(
    route: SkillRoute, command: SubmitCommand, jobs: Iterable[tuple[str, EncodedInput, bytes]]
) -> tuple[list[RoutePayload], dict[str, CanaryAssignment]]:
    """Return the canary routes of `route` that the caller may use, and by id the assignments of the drawn `jobs`.

    Each job is its id, its submitted input, and the input that the stable version accepted. The draw depends only on
    the id, so a repeated request gets the same version.
    """
    canaries = [
        (percent, canary) for percent, canary in route.canaries if not canary.list_forbidden_skills(command.caller)
    ]
    assignments = {}
    for job_id, submitted_input, stable_input in jobs:
        percentile = int(job_id[-8:], 16) * 100 / 16**8
        for route_number, (percent, canary) in enumerate(canaries, 1):
            if percentile >= percent:
                continue
            canary_input = _validate_input(canary.validator, submitted_input, command, route.defaults)
            if isinstance(canary_input, SkillqError):
                assignments[job_id] = CanaryAssignment()
            elif canary_input == stable_input:
                assignments[job_id] = CanaryAssignment(route_number=route_number)
            else:
                assignments[job_id] = CanaryAssignment(route_number=route_number, input=canary_input.decode())
            break
    return [canary.build_payload() for _, canary in canaries], assignments


def list_adjusted_fields(submitted_input: EncodedInput, accepted_input: bytes) -> str:
    """Return the names of the fields that validation filled in or converted, for the trace. Large inputs give ""."""
    if submitted_input is accepted_input or not isinstance(submitted_input, bytes):
        return ""
    if max(len(submitted_input), len(accepted_input)) > _MAX_COMPARED_BYTES:
        return ""
    submitted = msgspec.json.decode(submitted_input)
    if not isinstance(submitted, dict):
        submitted = {}
    accepted = msgspec.json.decode(accepted_input)
    names = [name for name, value in accepted.items() if name not in submitted or submitted[name] != value]
    return ", ".join(names)[:_MAX_ADJUSTED_FIELDS_CHARS]


def count_invalid_inputs(validator: SkillValidator, validated_inputs: Sequence[EncodedInput]) -> Operation[None]:
    """Add the INVALID_INPUT errors among `validated_inputs`, and their fields, to the statistics of the version."""
    errors = [error for error in validated_inputs if isinstance(error, SkillqError) and error.code == "INVALID_INPUT"]
    if not errors:
        return
    field_counts = Counter[str]()
    for error in errors:
        violations = error.details.get("problems", ())
        field_counts.update({_get_declared_path(validator, violation["path"]) for violation in violations})
    field_arguments = [str(argument) for pair in field_counts.items() for argument in pair]
    with contextlib.suppress(SkillqError):  # A failure here must not replace the validation errors.
        yield ScriptCall("count_invalid_inputs", [validator.manifest.digest, len(errors), *field_arguments])


def _get_declared_path(validator: SkillValidator, path: str) -> str:
    """Return the part of `path` that the schema declares. The rest is the caller's text, which others must not see."""
    node = validator.input_node
    declared_path = ""
    for segment in re.findall(r"\[\d+\]|[^.\[]+", path)[:_MAX_COUNTED_PATH_DEPTH]:
        if segment.startswith("["):
            node = node.items
            declared_path += "[]"
        elif segment in node.fields:
            node = node.fields[segment]
            declared_path += f".{segment}"
        else:
            declared_path += ".(other field)"
            break
    return declared_path.removeprefix(".") or "(the whole input)"


def _validate_input(
    validator: SkillValidator, encoded_input: EncodedInput, command: SubmitCommand, project_defaults: dict[str, Any]
) -> EncodedInput:
    try:
        if command.files or command.requires_script:
            script_requests.check_script_request(validator.manifest, command.files, command.requires_script)
        if isinstance(encoded_input, SkillqError):
            return encoded_input
        if project_defaults and isinstance(value := msgspec.json.decode(encoded_input), dict):
            with contextlib.suppress(SkillqError):  # A project's default must not make a valid input invalid.
                return validator.validate_input(msgspec.json.encode(project_defaults | value))
        return validator.validate_input(encoded_input)
    except SkillqError as error:
        return error
