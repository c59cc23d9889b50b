"""The exception classes, and the stable error codes that the client, the HTTP API, MCP and the CLI all report.

Sandboxes import this module, so it imports only the standard library.
"""

from collections.abc import Iterable
from typing import Any

ERROR_CODES = {
    "SKILL_NOT_FOUND": "No skill has the requested name or version. Nothing was queued.",
    "JOB_NOT_FOUND": "No job has the requested id, or its retention period has ended.",
    "INVALID_INPUT": "The input or an option failed validation.",
    "TOO_LARGE": "An input, a file or a request exceeds a size limit.",
    "CONFLICT": "The request conflicts with the current state, such as an idempotency key that has another input.",
    "OVERLOADED": "Redis is nearly full, so new work is rejected.",
    "RATE_LIMITED": "A token has reached its rate limit or its limit of unfinished jobs.",
    "UNAVAILABLE": "Redis or the server is unreachable, or is misconfigured. Only the first case is retryable.",
    "UNAUTHORIZED": "The token or the Redis credentials are missing or invalid.",
    "FORBIDDEN": "The caller lacks a permission, or a skill called another skill that it does not declare.",
    "SKILL_ERROR": "The skill raised an exception.",
    "INVALID_OUTPUT": "The skill's result is not JSON, or does not match its output schema.",
    "INVALID_EXPRESSION": "An expression in a workflow failed to evaluate.",
    "TIMEOUT": "The job exceeded its time limit.",
    "CPU_LIMIT": "The job exceeded its `cpu_s` limit.",
    "MEMORY_LIMIT": "The job exceeded its `memory_mb` limit.",
    "DISK_LIMIT": "The job exceeded its `disk_mb` limit, or the limit on the number of files.",
    "PROCESS_LIMIT": "The job exceeded its `processes` limit.",
    "OUTPUT_LIMIT": "The job's stdout, stderr and result exceeded `output_mb`, or its output files are too large.",
    "NETWORK_DENIED": "The skill tried to reach a host that it has not been granted.",
    "ACCESS_DENIED": "The skill tried to use a file or an operation that its sandbox does not allow.",
    "MISSING_DEPENDENCY": "A required package or program is not installed.",
    "SANDBOX_UNAVAILABLE": "No worker could create a sandbox. The message contains the fix.",
    "VERSION_UNAVAILABLE": "No worker had a version of the function that could run the job.",
    "WORKER_LOST": "The worker stopped during the job, and the job could not be run again.",
    "EXPIRED": "The job did not start before its deadline.",
    "REJECTED": "The job required approval, and was rejected.",
    "CANCELLED": "The job was cancelled.",
}
"""Every code that skillq itself reports, with a one-line description. A skill may add its own with `SkillError`."""

RETRYABLE_CODES = frozenset({"TIMEOUT", "RATE_LIMITED", "OVERLOADED", "UNAVAILABLE"})
"""The codes for which `SkillqError.retryable` defaults to True."""


class SkillqError(Exception):
    """skillq rejected a request, or could not complete it.

    `code` is one of `ERROR_CODES`, and `message` explains the error to a person. `retryable` is True if the same
    request may succeed later; it defaults to whether `code` is in `RETRYABLE_CODES`. `details` holds JSON values.
    """

    def __init__(
        self,
        code: str,
        message: str = "",
        retryable: bool | None = None,
        details: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(code, message, retryable, details)
        self.code = code
        self.message = message
        self.retryable = code in RETRYABLE_CODES if retryable is None else retryable
        self.details = details or {}

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


class SkillError(SkillqError):
    """Raise this in a skill to fail the job with an error code of your own."""


class TransientConnectionError(SkillqError):
    """A Redis or an HTTP server that responded earlier is unreachable now, so the request is worth retrying."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return ' Did you mean "X"?' for the one of `known_names` that is closest to `name`, or "" if none is close."""
    from difflib import get_close_matches  # Sandboxes import this module and never need difflib.

    names_by_casefold = {known_name.casefold(): known_name for known_name in known_names}
    matches = get_close_matches(name.casefold()[:200], names_by_casefold, n=1, cutoff=0.65)
    return f' Did you mean "{names_by_casefold[matches[0]]}"?' if matches else ""
