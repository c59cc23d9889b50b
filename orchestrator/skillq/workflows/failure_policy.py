"""How a step's failure is reported, and which kinds of recovery it allows."""

from typing import Any

import msgspec

from skillq.catalog.workflow_definition import Step
from skillq.errors import SkillqError
from skillq.results import JobError
from skillq.workflows.input_inheritance import InputInheritance
from skillq.workflows.run_context import StepResult

EFFECT_UNKNOWN_CODES = ("WORKER_LOST", "TIMEOUT", "CANCELLED")
"""After these errors, the skill may or may not have had its side effect."""

_MAX_REPORTED_INPUT_BYTES = 64 * 1024
# A person stopped the job, or did not approve it in time.
_DECISION_CODES = ("REJECTED", "CANCELLED", "EXPIRED")


class StepFailedError(Exception):
    """Propagates from a failed step through its enclosing steps, until an `on_failure` handles it or the run fails."""

    def __init__(self, error: dict[str, Any], fallback_rejected: bool = False) -> None:
        self.error = error
        """The `error` field of the run's result, if nothing handles the failure."""
        self.fallback_rejected = fallback_rejected
        """A fallback was offered for approval and not approved, so none is offered again."""
        self.fallback_step: Step | None = None
        """The step whose `fallback_to` applies, while the error propagates to the block of the target."""

    @classmethod
    def from_result(
        cls, step: Step, result: StepResult, item_index: int | None = None, input_json: bytes | None = None
    ) -> "StepFailedError":
        """Wrap the error in `result`, adding the step, its input, and for a `for_each` step the index of the item."""
        error = result["error"]
        details = {"step": step.id, "job_id": result.get("job_id"), "input": None, "error": error}
        if input_json and len(input_json) > _MAX_REPORTED_INPUT_BYTES:
            excerpt = input_json[:2000].decode(errors="ignore")  # Truncation can split the last character.
            details["input"] = f"{excerpt}… ({len(input_json):,} bytes)"
        elif input_json:
            details["input"] = msgspec.json.decode(input_json)
        subject = f'Step "{step.id}"'
        if item_index is not None:
            subject = f'Item {item_index} of step "{step.id}"'
            details["item"] = item_index
        job_error = JobError(
            code=error["code"],
            message=f"{subject} failed: {error.get('message', '')}",
            retryable=error.get("retryable", False),
            details=details,
        )
        return cls(job_error.to_dict())


class StepInputError(SkillqError):
    """A step's input violates the input schema of its skill."""

    input_json: bytes | None = None


def build_error_result(error: SkillqError) -> StepResult:
    """Return the result of a step that failed without a job. Re-raise an outage, which is not the step's failure."""
    if error.code in ("UNAVAILABLE", "OVERLOADED"):
        raise error
    return {"status": "error", "error": JobError.from_exception(error).to_dict()}


def allows_substitute(inheritance: InputInheritance, error_code: str) -> bool:
    """Return whether `on_failure.use` may run after the skill of `inheritance` failed with `error_code`.

    A substitute must not bypass a person's decision, or repeat an `at_most_once` effect that may have happened.
    """
    if error_code in _DECISION_CODES:
        return False
    return not (inheritance.at_most_once and _is_effect_unknown(inheritance, error_code))


def allows_fallback(step: Step, error: dict[str, Any]) -> bool:
    """Return whether `fallback_to` applies to `error`. Only an `approve` step falls back after rejection or expiry."""
    return error["code"] not in _DECISION_CODES or (step.kind == "approve" and error["code"] != "CANCELLED")


def may_have_had_effect(inheritance: InputInheritance, result: StepResult) -> bool:
    """Return whether the failed job with `result` may have had an `at_most_once` effect.

    This is false for a nested workflow, which resumes and requests approval for its own steps.
    """
    if not inheritance.at_most_once or inheritance.manifest.flow or not result.get("attempts"):
        return False
    return _is_effect_unknown(inheritance, result["error"]["code"])


def _is_effect_unknown(inheritance: InputInheritance, error_code: str) -> bool:
    """A skill that calls other skills can fail with any code after one of those has succeeded."""
    return error_code in EFFECT_UNKNOWN_CODES or bool(inheritance.manifest.calls)
