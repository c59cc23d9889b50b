"""Mask secrets in results and progress reports. Those of every runner pass through here before they are stored.

Granted secrets are masked everywhere. Values of `writeOnly` fields are masked in errors, streams and progress; the data
and the files belong to the caller, and keep them.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from skillq import json_decoding
from skillq.errors import ERROR_CODES, SkillqError
from skillq.files import file_content
from skillq.files.file_content import Content
from skillq.gateway.masking import ValueMasker
from skillq.jobs.leases import AttemptResult
from skillq.results import JobError, Progress
from skillq.text import decode_utf8
from skillq_workers.execution import attempt_results
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.secret_masking import SecretMasker

_MAX_PROGRESS_BYTES = 4096
_NON_TEXT_FIELDS = frozenset({"data", "error", "files", "usage", "exit_code"})
_decode_outcome = msgspec.json.Decoder(float_hook=json_decoding.parse_number).decode


def mask_progress(job: ClaimedJob, report: bytes, secrets: SecretMasker) -> bytes | None:
    """Return the masked progress report, or None if `report` is malformed."""
    try:
        progress = msgspec.json.decode(report[:_MAX_PROGRESS_BYTES], type=Progress, strict=False)
    except (ValueError, RecursionError):
        return None
    progress.message = _build_write_only_masker(job).mask_message(secrets.mask_message(progress.message))
    return msgspec.json.encode(progress)


def mask_result(job: ClaimedJob, result: AttemptResult, secrets: SecretMasker) -> None:
    """Mask the granted `secrets` and the job's `writeOnly` values in `result`, in place."""
    write_only_masker = _build_write_only_masker(job)
    if not result.outcome.startswith(b"{"):  # A plain-text reason, as for a crash.
        result.outcome = write_only_masker.mask_message(secrets.mask_message(decode_utf8(result.outcome))).encode()
        return
    outcome = _decode_outcome(result.outcome)
    write_only_masker.mask_write_only_fields(outcome.get("data"), job.validator.output_node)  # Only to collect values.
    if write_only_masker.plain_values:
        result.secrets = msgspec.json.encode(sorted(write_only_masker.plain_values))
    for masker in filter(None, (secrets, write_only_masker)):
        for name in outcome.keys() - _NON_TEXT_FIELDS:
            outcome[name] = masker.mask_value(outcome[name], is_message=True)
        if error := outcome.get("error"):
            error |= {name: masker.mask_value(error[name], is_message=True) for name in ("message", "details")}
            if error["code"] not in ERROR_CODES and masker.mask_text(error["code"]) != error["code"]:
                result.code = error["code"] = "SKILL_ERROR"
    if secrets and "data" in outcome:
        outcome["data"] = secrets.mask_value(outcome["data"])
    if not (secrets and result.files):
        result.outcome = msgspec.json.encode(outcome)
        return
    try:
        files = _mask_files(job, outcome, result.files, secrets)
    except SkillqError as limit_error:
        files = {}
        outcome.pop("data", None)
        outcome["error"] = JobError.from_exception(limit_error)
        result.kind = "error"
        result.code = limit_error.code
    result.outcome, result.files = attempt_results.encode_outcome(job.attempt, outcome, {}, files)


def _mask_files(
    job: ClaimedJob, outcome: dict[str, Any], stored_files: Mapping[str, bytes], secrets: SecretMasker
) -> dict[str, Content]:
    """Remove `files` from `outcome`, and return the files with masked names and contents.

    Masking can damage a file, so each changed file is named in the outcome's `stderr`.
    """
    descriptions = outcome.pop("files")
    masked_names = secrets.mask_names([description["name"] for description in descriptions])
    key_field = attempt_results.get_file_key_field(job.attempt)
    files: dict[str, Content] = {}
    for name, description in zip(masked_names, descriptions, strict=True):
        content = file_content.unpack_content(stored_files[description[key_field]])
        if isinstance(content, bytes):
            files[name] = secrets.mask_file(content)
            is_changed = files[name] != content
        else:  # A blob was masked while it was uploaded.
            files[name] = content
            is_changed = content.url in job.masked_blob_urls
        notice = f'skillq: the output file "{name}" contained a granted secret, which was replaced by asterisks.\n'
        if is_changed and notice not in (stderr := outcome.get("stderr", "")):
            outcome["stderr"] = stderr + notice
    return files


def _build_write_only_masker(job: ClaimedJob) -> ValueMasker:
    """Return a masker for the `writeOnly` values of the job's input, of its request, and of the jobs that it called."""
    masker = ValueMasker.from_input(job.validator, job.attempt.input)
    masker.add_values(msgspec.json.decode(job.attempt.secrets or b"[]"))
    if job.calls:
        masker.add_values(job.calls.secret_values)
    return masker
