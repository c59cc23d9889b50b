"""The records that the client and the HTTP API return. Their field names are public, and are also the JSON keys."""

from datetime import datetime
from typing import Any, Literal

import msgspec

from skillq.errors import SkillqError

Status = Literal["scheduled", "queued", "running", "waiting", "success", "error", "cancelled"]
OPEN_STATUSES: tuple[Status, ...] = ("scheduled", "queued", "running", "waiting")
FINAL_STATUSES: tuple[Status, ...] = ("success", "error", "cancelled")
OPERATOR_PROJECT = "operator"
"""The project of callers that connect with the Redis URL, and not with a token."""


class Record(msgspec.Struct):
    """The base of all returned records. A field can be read as `record.name` or as `record["name"]`."""

    def __getitem__(self, name: str) -> Any:
        if name not in self.__struct_fields__:
            raise KeyError(name)
        return getattr(self, name)

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON-compatible built-in values."""
        fields: dict[str, Any] = msgspec.to_builtins(self)
        return fields


class JobError(Record):
    """The reason why a job failed or a request was rejected."""

    code: str
    """One of skillq's error codes, or a code that the skill raised."""
    message: str = ""
    retryable: bool = False
    """Whether the same request may succeed later."""
    details: dict[str, Any] = {}

    @classmethod
    def from_exception(cls, error: SkillqError) -> "JobError":
        return cls(code=error.code, message=error.message, retryable=error.retryable, details=error.details)


class File(Record):
    """An output file of a job."""

    name: str
    size: int
    """In bytes."""
    sha256: str


class Progress(Record):
    """The latest values that a running job passed to `skillq.progress`."""

    done: float | None = None
    total: float | None = None
    message: str = ""


class Result(Record):
    """The outcome of a job, or its current status if it has not finished."""

    job_id: str | None
    """None if the request was rejected before a job was created."""
    skill: str
    version: str | None
    status: Status
    data: Any = None
    """The skill's return value."""
    error: JobError | None = None
    files: list[File] = []
    """The output files."""
    stdout: str = ""
    stderr: str = ""
    exit_code: int | None = None
    attempts: int = 0
    usage: dict[str, float] = {}
    """The resources that the job used."""
    progress: Progress | None = None

    @property
    def ok(self) -> bool:
        """Whether the status is `success`."""
        return self.status == "success"

    @property
    def final(self) -> bool:
        """Whether the status is `success`, `error` or `cancelled`, and so can no longer change."""
        return self.status in FINAL_STATUSES

    @classmethod
    def from_exception(cls, skill: str, error: SkillqError, job_id: str | None = None) -> "Result":
        """Return the result of a request for `skill` that was rejected with `error`."""
        return cls(job_id=job_id, skill=skill, version=None, status="error", error=JobError.from_exception(error))


class JobInfo(Record):
    """The status and metadata of a job, without its input and result."""

    job_id: str
    skill: str
    version: str
    domain: str
    status: Status
    priority: int
    created_at: datetime
    changed_at: datetime
    """The time of the latest status change."""
    attempts: int = 0
    code: str | None = None
    """The error code, if the job failed."""
    worker: str | None = None
    due_at: datetime | None = None
    """The time at which a scheduled job will be queued."""
    retry_of: str | None = None
    """The id of the failed job that this job retries."""
    retried_as: str | None = None
    """The id of the job that retries this job."""
    schedule: str | None = None
    """The name of the schedule that submitted the job."""
    decided_by: str | None = None
    """Who approved or rejected the job."""
    at_most_once: bool = False
    project: str = OPERATOR_PROJECT
    webhook_status: str | None = None
    kind: Literal["skill", "workflow", "approval"] = "skill"
    parent_id: str | None = None
    """The id of the workflow that this job is a step of, or of the job that called it."""
    root_id: str | None = None
    """The id of this job's top-level ancestor."""
    step: str | None = None
    """The id of the workflow step that this job runs."""
    replay_of: str | None = None
    """The id of the job that this job replays."""
    needs_approval: bool = False
    """Whether this job itself awaits approval. False for a workflow that waits only because one of its steps does."""
    question: str | None = None
    """The text to show to the approver. None for a skill that only declares `confirm`."""


class Inspection(Record):
    """The details of a job for display, with the values of `writeOnly` fields masked."""

    info: JobInfo
    result: Result
    input: Any
    context: Any
    files: list[str]
    """The names of the input files."""


class StepInfo(Record):
    """The latest execution of one workflow step."""

    id: str
    status: Literal["running", "waiting", "success", "error", "skipped", "cancelled"]
    visits: int
    """How many times the workflow has entered this step."""
    job_id: str | None = None
    done: int | None = None
    """The number of finished items, if the step has `for_each`."""
    total: int | None = None
    """The number of items, if the step has `for_each`."""
    decided_by: str | None = None
    code: str | None = None
    sent_back_by: str | None = None
    """Who last approved the step's `fallback_to`."""


class Schedule(Record):
    """A cron schedule that submits a job at each firing."""

    name: str
    skill: str
    cron: str
    timezone: str
    input: Any
    priority: int = 5
    context: dict[str, Any] | None = None
    next_at: datetime | None = None
    last: str | None = None
    """The id of the job of the latest firing, or the error with which that firing was rejected."""
    project: str = OPERATOR_PROJECT
    token: str = ""
    """The id of the token whose permissions and limits apply to the schedule's jobs."""

    @property
    def key(self) -> str:
        """The name that identifies the schedule across all projects."""
        return f"{self.project}/{self.name}" if self.token else self.name


class SearchHit(Record):
    """A skill that matches a search query."""

    name: str
    description: str
    kind: str
    domain: str
    score: float


class SearchResults(list[SearchHit]):
    """The hits of a search, highest score first."""

    @property
    def domains(self) -> list[str]:
        """The distinct domains of the hits, in the order of each domain's best hit."""
        return list(dict.fromkeys(hit.domain for hit in self))
