"""The query parameters and the bodies of the HTTP API. The server validates with them, and builds OpenAPI from them."""

from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from typing import Annotated, Any, NamedTuple, cast, get_type_hints

import msgspec
from msgspec import Meta

from skillq.auth.audit_log import AuditKind
from skillq.catalog.overrides import ManifestOverrides
from skillq.gateway.submit_options import BatchOptions, JobOptions
from skillq.jobs.control import Decision
from skillq.limits import MAX_DELAY_S, MAX_FILES
from skillq.results import JobInfo, Result, SearchHit

MAX_WAIT_S = 300
MAX_BATCH_SIZE = 1000

ShortText = Annotated[str, Meta(max_length=1000)]
NewJobId = Annotated[
    str,
    Meta(
        pattern="^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$",
        max_length=36,
        description="A random UUID that the client chooses, which makes the request safe to repeat",
    ),
]
_Timestamp = Annotated[datetime, Meta(tz=True)]
_DelayOrTimestamp = Annotated[
    Annotated[float, Meta(ge=0, le=MAX_DELAY_S)] | _Timestamp | None,
    Meta(description="Seconds from now, or a timestamp with a time zone"),
]
_PageSize = Annotated[int, Meta(ge=1, le=1000)]
_Cursor = Annotated[int, Meta(ge=0, le=2**53, description="The cursor of the previous page")]
_JobIds = Annotated[list[Annotated[str, Meta(max_length=100)]], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]
_CommaSeparated = Annotated[str, Meta(description="Separated by commas. Percent-encode a comma inside an item")]


class RequestMessage(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    """The base of all query parameters and JSON request bodies."""


class StreamedBody(NamedTuple):
    """A binary request body that is never whole in memory. The server's handler reads it from the connection."""

    iter_chunks: Callable[[], Iterator[bytes]]
    """Called again for each attempt to send the request."""


# Job submission

_OPTION_FIELDS: dict[str, tuple[Any, Any]] = {
    "priority": (Annotated[int, Meta(ge=0, le=9, description="0 is the highest priority")], 5),
    "delay": (_DelayOrTimestamp, None),
    "start_by": (_DelayOrTimestamp, None),
    "context": (Annotated[dict[str, Any] | None, Meta(description="Data that the skill reads beside its input")], None),
    "webhook": (Annotated[str | None, Meta(description="A URL that receives the signed result")], None),
    "idempotency_key": (Annotated[str | None, Meta(description="The header Idempotency-Key overrides it")], None),
    "request": (Annotated[str | None, Meta(description="The user's request that led to this job")], None),
    "rounds": (Annotated[int | None, Meta(description="The rounds that a model needed to select the skill")], None),
    "trace": (Annotated[ShortText | None, Meta(description="The id of the trace that the job belongs to")], None),
}
"""The type and the default of each option that has constraints or a description over HTTP."""


def _define_options_base(class_name: str, options_type: type, excluded_names: Iterable[str] = ()) -> Any:
    """Return a base class with one field for each option in the TypedDict `options_type`.

    An option that `_OPTION_FIELDS` does not list keeps its Python type, and defaults to null.
    """
    fields: list[Any] = [
        (name, *_OPTION_FIELDS.get(name, (annotation | None, None)))
        for name, annotation in get_type_hints(options_type).items()
        if name not in excluded_names
    ]
    return msgspec.defstruct(class_name, fields, bases=(RequestMessage,), kw_only=True)


_JobOptionsBase: Any = _define_options_base("_JobOptionsBase", JobOptions, excluded_names=["files"])
_BatchOptionsBase: Any = _define_options_base("_BatchOptionsBase", BatchOptions)


def extract_job_options(body: "SubmitJobBody | SubmitBatchBody") -> JobOptions:
    """Return the options that `body` sets, except for its files."""
    options_base = _JobOptionsBase if isinstance(body, SubmitJobBody) else _BatchOptionsBase
    options = {name: value for name in options_base.__struct_fields__ if (value := getattr(body, name)) is not None}
    return cast(JobOptions, options)


class InputFile(RequestMessage, kw_only=True):
    """The content of an input file. Exactly one field must be set."""

    text: str | None = None
    base64: bytes | None = None
    id: Annotated[str, Meta(pattern="^[0-9a-f]{64}$", description="The id from POST /v1/files")] | None = None


class SubmitJobBody(_JobOptionsBase, kw_only=True):  # type: ignore[misc, call-arg]  # The base is built at run time.
    """One job, with its options."""

    skill: Annotated[str, Meta(description="A name, an alias or NAME@VERSION", examples=["python.run"])] = ""
    input: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"null"))
    files: Annotated[dict[str, InputFile], Meta(max_length=MAX_FILES)] = msgspec.field(default_factory=dict)
    workflow: Annotated[str | dict[str, Any] | None, Meta(description="An ad-hoc workflow, instead of skill")] = None
    job_id: NewJobId | None = None
    is_script: Annotated[bool, Meta(description="Refuse a skill that has no scripts")] = False


class SubmitBatchBody(_BatchOptionsBase, kw_only=True):  # type: ignore[misc, call-arg]  # The base is built at run time.
    """One job for each input, all with the same options."""

    skill: str
    inputs: Annotated[list[msgspec.Raw], Meta(min_length=1, max_length=MAX_BATCH_SIZE)]
    job_ids: list[NewJobId] = msgspec.field(default_factory=list)


class UploadResponse(msgspec.Struct):
    id: str
    size: int


# Reading and controlling jobs


class WaitParams(RequestMessage, kw_only=True):
    wait: Annotated[float, Meta(ge=0, description=f"Seconds to wait for the job to end, capped at {MAX_WAIT_S}")] = 0

    @property
    def timeout_s(self) -> float:
        return min(self.wait, MAX_WAIT_S)


class JobIdsBody(RequestMessage, kw_only=True):
    job_ids: _JobIds


class ResultsResponse(msgspec.Struct):
    results: list[Result]


class JobFilterParams(RequestMessage, kw_only=True):
    status: ShortText | None = None
    skill: ShortText | None = None
    domain: ShortText | None = None
    code: ShortText | None = None
    parent: ShortText | None = None
    project: ShortText | None = None
    since: _Timestamp | None = None
    until: _Timestamp | None = None
    limit: _PageSize = 100


class JobListParams(JobFilterParams, kw_only=True):
    cursor: _Cursor | None = None


class ApprovalListParams(RequestMessage, kw_only=True):
    cursor: _Cursor = 0
    limit: Annotated[int, Meta(ge=1, le=100)] = 20


class JobPage(msgspec.Struct):
    jobs: list[JobInfo]
    cursor: Annotated[str | None, Meta(description="Null on the last page")]


class DecisionBody(RequestMessage, kw_only=True):
    by: Annotated[ShortText | None, Meta(description="Who decides. The audit log also records the token")] = None
    reason: ShortText = ""
    nonce: Annotated[ShortText, Meta(description="A request with the nonce of an earlier one is a repeat")] = ""
    asked_at: Annotated[
        _Timestamp | None, Meta(description="Decide only the approval request that has this `changed_at`")
    ] = None


class BatchDecisionBody(DecisionBody, kw_only=True):
    decision: Decision
    job_ids: _JobIds


# The catalog, schedules, notes and the audit log


class SearchParams(RequestMessage, kw_only=True):
    q: str = ""
    limit: _PageSize = 20
    tags: _CommaSeparated = ""
    domains: _CommaSeparated = ""


class SearchResponse(msgspec.Struct):
    skills: list[SearchHit]
    domains: list[str]


class CatalogParams(RequestMessage, kw_only=True):
    q: Annotated[str, Meta(description="Ranks the skills as a search does. Without it they are sorted by name")] = ""
    domain: ShortText = ""
    offset: Annotated[int, Meta(ge=0, le=10**9)] = 0
    limit: _PageSize = 60


class PublishParams(RequestMessage, kw_only=True):
    source: Annotated[ShortText, Meta(description="The name of the source, whose other skills prune removes")] = (
        "upload"
    )
    namespace: ShortText | None = None
    dry_run: bool = False
    prune: bool = False
    take_over: bool = False
    canary: Annotated[float | None, Meta(description="The percentage of calls that new versions get at first")] = None


class ScheduleBody(RequestMessage, kw_only=True):
    skill: str
    cron: Annotated[str, Meta(max_length=500)]
    timezone: ShortText = "UTC"
    input: msgspec.Raw = msgspec.field(default_factory=lambda: msgspec.Raw(b"null"))
    priority: int = 5
    context: dict[str, Any] | None = None


class NoteTtlParams(RequestMessage, kw_only=True):
    keep_s: Annotated[int, Meta(ge=1, le=400 * 86400, description="The note's time to live, from now")] = 3600


class NoteBody(RequestMessage, kw_only=True):
    value: Annotated[Any, Meta(description="Null deletes the note")] = None


class AuditParams(RequestMessage, kw_only=True):
    project: ShortText | None = None
    kind: AuditKind | None = None
    limit: _PageSize = 100
    until: _Timestamp | None = None


class UsageParams(RequestMessage, kw_only=True):
    project: ShortText | None = None
    days: Annotated[int, Meta(ge=1, le=400)] = 30


# Replays, feedback, releases and tuning


class ReplayBody(RequestMessage, kw_only=True):
    version: Annotated[ShortText, Meta(description="The default is the latest version")] = ""
    confirmed: Annotated[bool, Meta(description="Required for a skill that can have side effects")] = False
    job_id: NewJobId | None = None


class FeedbackBody(RequestMessage, kw_only=True):
    right: Annotated[bool, Meta(description="Whether the job ran the correct skill")] = False
    should_be: ShortText | None = None
    note: str = ""
    request: Annotated[str | None, Meta(description="Required if the job was submitted without one")] = None


class LabelBody(RequestMessage, kw_only=True):
    request: str
    skills: Annotated[list[ShortText], Meta(max_length=MAX_BATCH_SIZE)]


class LabelBatchBody(RequestMessage, kw_only=True):
    pairs: Annotated[list[LabelBody], Meta(max_length=MAX_BATCH_SIZE)]


class RollbackBody(RequestMessage, kw_only=True):
    to: Annotated[ShortText | None, Meta(description="The default is the previous version")] = None
    reason: ShortText = ""
    expect: Annotated[ShortText, Meta(description="The version to withdraw. It makes the request safe to repeat")] = ""


class ProjectParams(RequestMessage, kw_only=True):
    project: Annotated[ShortText | None, Meta(description="Another project requires the admin permission")] = None


class SuggestionParams(ProjectParams, kw_only=True):
    skill: ShortText | None = None


class TuningBody(RequestMessage, kw_only=True):
    proposal: Annotated[ManifestOverrides | None, Meta(description="Refuse the request if the proposal differs")] = None


class TuningResetParams(ProjectParams, kw_only=True):
    last_change_at: Annotated[_Timestamp | None, Meta(description="Refuse the reset if a later change exists")] = None
