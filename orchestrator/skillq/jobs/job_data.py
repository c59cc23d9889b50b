"""Reads a job's record fields and its stored input, context and secret values. Nothing here is masked."""

from collections.abc import Sequence
from typing import Any

import msgspec

from skillq.errors import SkillqError
from skillq.jobs.result_waiter import make_not_found_error
from skillq.storage.keys import JOB_DATA_PREFIX, JOB_PREFIX
from skillq.storage.operations import HashRead, Operation, ScriptCall


def get_record_fields(job_id: str, *names: str) -> Operation[list[str]]:
    """Return the fields `names` of the record of `job_id`, with "" for an absent one.

    storage/lua/lib/loaders.lua lists the fields.
    """
    values = yield HashRead(JOB_PREFIX + job_id, list(names))
    return [value.decode() if value else "" for value in values]


def get_fields(job_id: str, names: Sequence[str]) -> Operation[list[bytes | None]]:
    """Return the JSON fields `names` of the data of `job_id`, with the values that steps share filled in."""
    values: list[bytes | None] | None = yield ScriptCall("get_job_data", [job_id, *names])
    if values is None:
        raise make_not_found_error(job_id)
    return values


def get_input(job_id: str) -> Operation[bytes]:
    """Return the input of `job_id` as JSON, exactly as it was accepted."""
    (is_dropped,) = yield from get_record_fields(job_id, "input_dropped")
    if is_dropped:
        message = f"The input of job {job_id} was not kept, because Redis was over half full. Replay its workflow."
        raise SkillqError("CONFLICT", message)
    (input_json,) = yield from get_fields(job_id, ["input"])
    if input_json is None:
        raise make_not_found_error(job_id)
    return input_json


def get_context(job_id: str) -> Operation[Any]:
    """Return the decoded context of `job_id`, or None."""
    (context_json,) = yield from get_fields(job_id, ["context"])
    return msgspec.json.decode(context_json or b"null")


def get_secret_values(job_id: str) -> Operation[list[str]]:
    """Return the `writeOnly` values that the input or the result of `job_id` may hold."""
    secrets_json = yield HashRead(JOB_DATA_PREFIX + job_id, "secrets")
    return msgspec.json.decode(secrets_json or b"[]", type=list[str])
