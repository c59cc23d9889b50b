"""Build an `AttemptResult` from the reply of a skill's process. The reply is untrusted, and can be any bytes.

A reply is one type byte, DATA or ERROR, followed by JSON. A result's `outcome` is the JSON object that is stored, with
`data` or `error`, `files`, and the `extra_fields` that the runner adds, such as `stdout` and `usage`.
"""

import re
import signal
from collections.abc import Mapping
from typing import Any

import msgspec

from skillq import json_decoding
from skillq.errors import SkillqError
from skillq.files import file_content
from skillq.files.file_content import Content
from skillq.jobs.leases import Attempt, AttemptResult
from skillq.limits import MAX_FILES, MAX_FILES_MB
from skillq.results import JobError
from skillq.runtime.reply_encoding import DATA, ERROR
from skillq.schema import type_summary
from skillq_workers.execution.claimed_job import ClaimedJob

_ERROR_CODE_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")
_MAX_MESSAGE_LENGTH = 4000
_NO_FILES: Mapping[str, Any] = {}


def classify_reply(
    job: ClaimedJob,
    reply: bytes,
    runtime_s: float,
    extra_fields: dict[str, Any],
    files: Mapping[str, Content] = _NO_FILES,
) -> AttemptResult:
    """Return a success if `reply` holds data that matches the skill's output schema, and otherwise a failure."""
    reply_json = reply[1:]
    try:
        try:
            value = json_decoding.decode(reply_json)
        except ValueError as error:
            raise SkillqError("INVALID_OUTPUT", f"The result of {job.manifest.name} cannot be read: {error}.") from None
        if reply[:1] != DATA:
            message = f"{job.manifest.name} sent something other than its result."
            raise parse_reported_error(reply) or SkillqError("INVALID_OUTPUT", message)
        data = value
        if type(value) is dict and "status" in value and job.validator.unwraps_status_envelope:
            data = _unwrap_status_envelope(value)
        _validate_output(job, data)
    except SkillqError as error:
        return build_failure(job.attempt, error, runtime_s, extra_fields, files)
    fields = {"data": msgspec.Raw(reply_json) if data is value else data}
    outcome, stored_files = encode_outcome(job.attempt, fields, extra_fields, files)
    return AttemptResult(job.job_id, "success", outcome, runtime_s=runtime_s, files=stored_files)


def parse_reported_error(reply: bytes) -> SkillqError | None:
    """Return the error that `reply` reports, or None if it is not a well-formed error reply."""
    if reply[:1] != ERROR:
        return None
    try:
        error_fields = json_decoding.decode(reply[1:])
    except ValueError:
        return None
    return _build_skill_error(error_fields) if isinstance(error_fields, dict) else None


def build_failure(
    attempt: Attempt,
    error: SkillqError,
    runtime_s: float = 0,
    extra_fields: dict[str, Any] | None = None,
    files: Mapping[str, Content] = _NO_FILES,
) -> AttemptResult:
    outcome, stored_files = encode_outcome(
        attempt, {"error": JobError.from_exception(error)}, extra_fields or {}, files
    )
    return AttemptResult(
        job_id=attempt.job_id,
        kind="retryable" if error.retryable else "error",
        outcome=outcome,
        code=error.code,
        runtime_s=runtime_s,
        files=stored_files,
    )


def build_interrupted(job: ClaimedJob) -> AttemptResult:
    """Return the result of a job that the worker aborted. Redis ignores it if the job was cancelled or reassigned."""
    return AttemptResult(job.job_id, "interrupted", b"The worker was shut down.")


def make_too_many_files_error(skill_name: str) -> SkillqError:
    limit = f"{MAX_FILES:,} files, or {MAX_FILES_MB} MB that no file store takes,"
    return SkillqError("OUTPUT_LIMIT", f"{skill_name} left more than {limit} in its working directory.")


def describe_exit(exit_code: int) -> str:
    """Describe `exit_code` as the predicate of a sentence. A negative code is a signal number."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"


def add_deleted_files(extra_fields: dict[str, Any], names: list[str]) -> None:
    """Record the `names` of the input files that the job deleted or renamed, if any, for `files_from`.

    They are stored as the keys of an object, because `files_from` reads them from the trace, which truncates lists.
    """
    if names:
        extra_fields["deleted_files"] = dict.fromkeys(names, True)


def encode_outcome(
    attempt: Attempt, fields: dict[str, Any], extra_fields: dict[str, Any], files: Mapping[str, Content]
) -> tuple[bytes, Mapping[str, bytes]]:
    """Return the outcome JSON, and the packed `files` by their storage key."""
    if not files:
        return msgspec.json.encode(fields | extra_fields), _NO_FILES
    descriptions = [file_content.describe_file(name, content) for name, content in files.items()]
    key_field = get_file_key_field(attempt)
    stored_files = {getattr(file, key_field): file_content.pack_content(files[file.name]) for file in descriptions}
    return msgspec.json.encode(fields | {"files": descriptions} | extra_fields), stored_files


def get_file_key_field(attempt: Attempt) -> str:
    """Return the field of a file's description under which its content is stored. Workflow steps store by hash."""
    is_workflow_step = bool(attempt.inherited)
    return "sha256" if is_workflow_step else "name"


def _validate_output(job: ClaimedJob, data: Any) -> None:
    """Raise if `data` violates the output schema, with a comparison of the input, output and expected types."""
    try:
        job.validator.validate_output(data)
    except SkillqError as error:
        expected = type_summary.summarize_schema(job.validator.output_node)
        error.details["shapes"] = type_summary.build_comparison(msgspec.json.decode(job.attempt.input), data, expected)
        raise


def _unwrap_status_envelope(value: dict[str, Any]) -> Any:
    """Handle a skill that returns `{"status": ...}`: return the data of a success, and raise the error of a failure.

    Any other `value` is returned unchanged.
    """
    if value["status"] == "success" and value.keys() == {"status", "data"}:
        return value["data"]
    if value["status"] not in ("fail", "error", "timeout") or not value.keys() & {"code", "error"}:
        return value
    remaining_fields = {key: item for key, item in value.items() if key not in ("status", "error")}
    nested_error = value.get("error")
    if isinstance(nested_error, dict):
        remaining_fields |= nested_error
    elif nested_error is not None:
        remaining_fields["error" if remaining_fields.get("message") else "message"] = nested_error
    error_fields = {key: remaining_fields.pop(key, None) for key in ("code", "message", "retryable")}
    error_fields["code"] = error_fields["code"] or ("TIMEOUT" if value["status"] == "timeout" else "SKILL_ERROR")
    error_fields["details"] = (
        remaining_fields["details"] if remaining_fields.keys() == {"details"} else remaining_fields
    )
    raise _build_skill_error(error_fields)


def _build_skill_error(error_fields: dict[str, Any]) -> SkillqError:
    """Build an error from untrusted `error_fields`, whose values can have any JSON type."""
    code = str(error_fields.get("code"))
    message = str(error_fields.get("message") or "")[:_MAX_MESSAGE_LENGTH]
    retryable = error_fields.get("retryable")
    details = error_fields.get("details") or {}
    if not _ERROR_CODE_PATTERN.fullmatch(code):  # Codes appear in Flower and in metrics, which must not get free text.
        message = f"{code[:_MAX_MESSAGE_LENGTH]}: {message}".removesuffix(": ")
        code = "SKILL_ERROR"
    return SkillqError(
        code,
        message or f"The skill failed with the code {code}.",
        retryable=retryable if isinstance(retryable, bool) else None,
        details=details if isinstance(details, dict) else {"value": details},
    )
