"""Collects the `writeOnly` values of a request, so that they stay masked in its views, retries and replays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from skillq.errors import SkillqError
from skillq.gateway.masking import ValueMasker
from skillq.gateway.router import VersionRouter
from skillq.gateway.skill_validator import SkillValidator
from skillq.gateway.submit_options import SubmitCommand
from skillq.jobs import job_data
from skillq.storage.operations import Operation, ScriptCall
from skillq.text import decode_utf8


@dataclass
class RecordedJob:
    record: dict[str, str]
    """Its stored fields, which storage/lua/lib/loaders.lua lists."""
    input: Any
    outcome: dict[str, Any]
    events: list[dict[str, Any]]
    """Its trace events: earlier attempts, approvals and decisions."""
    request: str


def read_jobs_and_secrets(
    router: VersionRouter, root_ids: Sequence[str], focus_id: str, only_secret_holders: bool
) -> Operation[tuple[list[RecordedJob], ValueMasker]]:
    """Return the jobs of the requests `root_ids` with their `writeOnly` fields masked, and a masker for those values.

    The job `focus_id` is always included, with its values at full size. `only_secret_holders` omits the other jobs that
    cannot contribute a secret.
    """
    jobs = []
    masker = ValueMasker()
    for job, secret_values in (yield from _get_trace_jobs(root_ids, focus_id, only_secret_holders)):
        jobs.append(job)
        masker.add_values(secret_values)
        for digest in job.record.get("pinned", "").split():
            if validator := (yield from _get_validator_with_secrets(router, digest)):
                masker.add_write_only_names(validator.input_node)
        for digest in (job.record["digest"], *job.record.get("hidden_by", "").split()):
            if validator := (yield from _get_validator_with_secrets(router, digest)):
                job.input = masker.mask_write_only_fields(job.input, validator.input_node)
                if "data" in job.outcome:
                    job.outcome["data"] = masker.mask_write_only_fields(job.outcome["data"], validator.output_node)
    return jobs, masker


def inherit_secrets(router: VersionRouter, old_job_id: str, command: SubmitCommand) -> Operation[None]:
    """Make the job of `command`, a retry or a replay, mask all that was secret in the request of `old_job_id`."""
    root_id, digest, earlier_digests = yield from job_data.get_record_fields(old_job_id, "root", "digest", "hidden_by")
    _, masker = yield from read_jobs_and_secrets(router, [root_id or old_job_id], old_job_id, only_secret_holders=True)
    if masker.plain_values:
        command.secrets = msgspec.json.encode(sorted(masker.plain_values)).decode()
    # A value that is too short to be searched for is masked only by its field, which the new version may not mark.
    masking_digests = set(earlier_digests.split())
    if digest and (yield from _get_validator_with_secrets(router, digest)):
        masking_digests.add(digest)
    command.masking_digests = " ".join(sorted(masking_digests)) or None


def _get_validator_with_secrets(router: VersionRouter, digest: str) -> Operation[SkillValidator | None]:
    """Return the validator of `digest` if that version still exists and has `writeOnly` fields."""
    try:
        validator = yield from router.get_validator(digest)
    except SkillqError as error:
        if error.code != "SKILL_NOT_FOUND":
            raise
        return None  # get_trace_jobs.lua has omitted the values that can no longer be masked.
    return validator if validator.has_secrets else None


def _get_trace_jobs(
    root_ids: Sequence[str], focus_id: str, only_secret_holders: bool
) -> Operation[list[tuple[RecordedJob, list[str]]]]:
    """Return each job, unmasked, with its stored secret values."""
    rows = yield ScriptCall("get_trace_jobs", [focus_id, int(only_secret_holders), *root_ids])
    jobs = []
    for record_json, input_json, outcome_json, events, request, secrets_json in rows:
        # An input or an outcome that the script omitted arrives as its size.
        if isinstance(outcome_json, int):
            outcome = {"data": _describe_omitted(outcome_json)} if outcome_json else {}
        else:
            outcome = msgspec.json.decode(outcome_json)
        job = RecordedJob(
            record=msgspec.json.decode(record_json),
            input=_describe_omitted(input_json) if isinstance(input_json, int) else msgspec.json.decode(input_json),
            outcome=outcome,
            # Lua truncates the logs of earlier attempts by bytes, which can split a character.
            events=[msgspec.json.decode(decode_utf8(event_json)) for event_json in events],
            request=(request or b"").decode(),
        )
        jobs.append((job, msgspec.json.decode(secrets_json or b"[]")))
    return jobs


def _describe_omitted(size: int) -> str:
    return f"({size:,} bytes, left out)"
