"""A claimed job, with everything that a runner needs to execute it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import msgspec

from skillq import trace_context
from skillq.errors import SkillqError
from skillq.files.file_content import Content
from skillq.gateway.skill_validator import SkillValidator
from skillq.jobs.leases import Attempt

if TYPE_CHECKING:
    from skillq_workers.execution.skill_calls import SkillCallHandler

_NO_FILES: Mapping[str, Content] = {}


class ClaimedJob:
    __slots__ = ("attempt", "calls", "files", "job_id", "manifest", "masked_blob_urls", "validator")

    def __init__(self, attempt: Attempt, validator: SkillValidator) -> None:
        self.attempt = attempt
        self.validator = validator
        self.job_id = attempt.job_id
        self.manifest = validator.manifest
        self.files = _NO_FILES
        """The input files, by name."""
        self.calls: SkillCallHandler | None = None
        """Serves `skillq.call`. None if the skill declares no calls."""
        self.masked_blob_urls: tuple[str, ...] = ()
        """The output files in which a secret was masked while they were uploaded to the file store."""

    @property
    def traceparent(self) -> str:
        """The traceparent of the job's own span, or "" if its caller was not in a trace."""
        if not self.attempt.traceparent:
            return ""
        return trace_context.build_job_traceparent(self.attempt.traceparent.decode(), self.job_id)

    def remove_inherited_fields(self) -> None:
        """Remove the input fields that this step inherited without `x-inherit`, and validate the input again.

        A skill with grants must not get such fields, but the worker that created the step may not know the grants.
        """
        inherited_names = msgspec.json.decode(self.attempt.inherited)
        if not inherited_names:
            return
        job_input = msgspec.json.decode(self.attempt.input)
        explicit_input = {name: value for name, value in job_input.items() if name not in inherited_names}
        try:
            self.attempt = self.attempt._replace(
                input=self.validator.validate_input(msgspec.json.encode(explicit_input))
            )
        except SkillqError as error:
            error.message += " It has grants, so it inherits only fields with x-inherit. Set the others in params."
            raise
