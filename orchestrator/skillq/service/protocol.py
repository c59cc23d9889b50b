"""The operations that a client can request over either transport, and what each one promises.

`Service` implements them on Redis, and `HttpService` by calling a server that runs `Service`. A job that the caller
may not see raises JOB_NOT_FOUND, like one that does not exist. A `reference` is a skill's name, an alias or
NAME@VERSION. A `timeout_s` of None waits without limit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from skillq.auth.audit_log import AuditEntry, AuditKind, DailyUsage
from skillq.catalog.manifest import Manifest
from skillq.files.file_content import Content
from skillq.gateway.gateway import SubmitOutcome
from skillq.gateway.submit_options import JobOptions
from skillq.jobs.blockers import BlockerExplanation
from skillq.jobs.control import Decision
from skillq.jobs.job_queries import JobFilter
from skillq.releases.publishing import PublishReport
from skillq.results import File, Inspection, JobInfo, Result, Schedule, SearchResults, StepInfo
from skillq.storage.operations import Operation

if TYPE_CHECKING:  # Most programs never need these modules, and should not pay for importing them.
    from skillq.analytics.replays import Replay
    from skillq.analytics.suggestions import Suggestion
    from skillq.analytics.traces import Trace, TraceEvent
    from skillq.loaders.skill_collection import SkillCollection
    from skillq.releases.history import History
    from skillq.releases.rollout import Release
    from skillq.search.feedback import LabelledRequest


@dataclass
class JobRequest:
    """A request to run one job."""

    skill: str
    input: Any = None
    options: JobOptions = field(default_factory=lambda: JobOptions())
    job_id: str | None = None
    """The id for the new job. Choosing it in advance makes the request safe to repeat."""
    is_script: bool = False
    """Whether `input` names a script, so that a skill without scripts must be refused."""
    definition: str | Mapping[str, Any] | None = None
    """An ad-hoc workflow to run instead of `skill`, as YAML text or as the parsed value."""

    @property
    def display_name(self) -> str:
        """The `skill` field of the result if the request is refused."""
        return "workflow" if self.definition is not None else self.skill


class SearchQuery(NamedTuple):
    """A skill search. A hit must have one of `tags` and be in one of `domains`; an empty sequence matches all."""

    text: str
    limit: int = 20
    tags: Sequence[str] = ()
    domains: Sequence[str] = ()


class ServiceProtocol(Protocol):
    """The operations on jobs, schedules, the catalog, notes and the audit log."""

    @property
    def analytics(self) -> "AnalyticsProtocol":
        """The operations on traces, replays, feedback, releases and tuning."""

    def submit_job(self, request: JobRequest) -> Operation[str]:
        """Submit `request` and return the job's id. Raise if the request is refused."""

    def run_job(self, request: JobRequest, timeout_s: float | None) -> Operation[Result]:
        """Submit `request` and wait as `wait_for_result` does. Raise only if the request is refused."""

    def map_inputs(self, skill: str, options: JobOptions, window: int, timeout_s: float | None) -> Operation[None]:
        """Read inputs from the transport, at most `window` ahead, and emit one result for each, in order."""

    def find_job_by_content_key(self, content_key: str) -> Operation[str | None]:
        """Return the id of the job that was submitted with `content_key`, or None."""

    def wait_for_result(self, job_id: str, timeout_s: float | None) -> Operation[Result]:
        """Return the job's result. After `timeout_s`, return its current state, whose status is not final."""

    def get_results(self, job_ids: Sequence[str], timeout_s: float) -> Operation[list[Result]]:
        """Wait up to `timeout_s` for the first of `job_ids`, then return the current state of each, in order.

        The list ends early if the results are large. A missing job is a JOB_NOT_FOUND result with no version.
        """

    def follow_job(self, job_id: str, timeout_s: float | None) -> Operation[None]:
        """Emit the job's state now and at each change of status or progress, until it ends or `timeout_s` passes."""

    def get_job_info(self, job_id: str) -> Operation[JobInfo]:
        """Return the job's status and metadata, without its input or result."""

    def list_steps(self, job_id: str) -> Operation[list[StepInfo]]:
        """Return the steps of a workflow that have started, in the order of their start."""

    def list_job_approvals(self, job_id: str) -> Operation[list[JobInfo]]:
        """Return the jobs with a pending approval request among this job and its descendants."""

    def list_blockers(self, job_id: str) -> Operation[list[BlockerExplanation]]:
        """Return the reasons why the job cannot start. For a started workflow, return those of one queued step."""

    def read_file(
        self, job_id: str, name: str, output_files: Sequence[File] = (), is_input: bool = False
    ) -> Operation[Content]:
        """Return the job's output file `name` or, with `is_input`, its input file.

        Passing the result's `output_files` can save a request.
        """

    def save_file(
        self, job_id: str, name: str, output_files: Sequence[File], is_input: bool, path: Path
    ) -> Operation[None]:
        """Stream the file that `read_file` selects to `path`, which is replaced atomically."""

    def list_jobs(self, where: JobFilter, limit: int | None) -> Operation[list[JobInfo]]:
        """Return up to `limit` jobs that match `where`, latest change first."""

    def decide_jobs(
        self, decision: Decision, job_ids: Sequence[str], by: str | None, reason: str
    ) -> Operation[list[int]]:
        """Cancel, approve or reject `job_ids` in the name of `by`.

        Return for each job 1 if it changed, 0 if the decision no longer applies, and -1 if it does not exist.
        """

    def retry_job(self, job_id: str) -> Operation[str]:
        """Submit the request of a failed or cancelled job again, and return the new job's id."""

    def retry_matching(self, where: JobFilter, limit: int | None) -> Operation[dict[str, SubmitOutcome]]:
        """Retry up to `limit` failed jobs that match `where`. Map each old id to the new id or to the error."""

    def set_schedule(self, schedule: Schedule) -> Operation[Schedule]:
        """Create or replace the schedule `schedule.name`. Return it as `list_schedules` would."""

    def delete_schedule(self, name: str) -> Operation[bool]:
        """Delete a schedule, and return whether it existed. The operator names a project's as PROJECT/NAME."""

    def list_schedules(self) -> Operation[list[Schedule]]:
        """Return the schedules, soonest first, with secret values masked."""

    def list_skills(self) -> Operation[list[Manifest]]:
        """Return the latest manifest of each skill that the caller may use, with its project's overrides."""

    def get_skill(self, reference: str) -> Operation[Manifest]:
        """Return the manifest that `reference` names, with the overrides of the caller's project."""

    def get_instructions(self, reference: str) -> Operation[str]:
        """Return the skill's SKILL.md without its front matter."""

    def list_resources(self, reference: str) -> Operation[list[str]]:
        """Return the paths of the skill's files."""

    def read_resource(self, reference: str, path: str) -> Operation[bytes]:
        """Return the content of the skill's file `path`."""

    def search_skills(self, query: SearchQuery) -> Operation[SearchResults]:
        """Return the skills that match `query` and that the caller may use, best first."""

    def publish_skills(
        self, collections: Mapping[str, "SkillCollection"], /, **options: Any
    ) -> Operation[PublishReport]:
        """Publish `collections`, which are keyed by source. `options` are those of `publishing.publish_skills`."""

    def publish_job(self, job_id: str) -> Operation[PublishReport]:
        """Publish the ad-hoc workflow that the job ran successfully."""

    def remove_skill(self, reference: str) -> Operation[str]:
        """Remove a skill, or with NAME@VERSION only that version. Return the name of what was removed."""

    def read_note(self, key: str, ttl_s: int) -> Operation[Any]:
        """Return the JSON value stored under `key`, or None. Reading a note resets its time to live to `ttl_s`."""

    def write_note(self, key: str, value: Any, ttl_s: int) -> Operation[None]:
        """Store the JSON `value` under `key` for `ttl_s` seconds. A `value` of None deletes the note."""

    def list_audit_entries(
        self, project: str | None, kind: AuditKind | None, limit: int, until: datetime | None
    ) -> Operation[list[AuditEntry]]:
        """Return up to `limit` audit entries before `until`, latest first. None selects every project or kind."""

    def get_usage(self, project: str | None, days: int) -> Operation[list[DailyUsage]]:
        """Return the usage of `project` for each of the last `days` days. None selects every visible project."""


class AnalyticsProtocol(Protocol):
    """The operations on traces, replays, feedback, releases and tuning."""

    def inspect_job(self, job_id: str) -> Operation[Inspection]:
        """Return the job's state, input, context and result, with `writeOnly` values masked."""

    def get_trace(self, trace_or_job_id: str) -> Operation["Trace"]:
        """Return the trace with this id, or the trace that contains the job with this id."""

    def save_trace(self, trace_id: str, events: Sequence["TraceEvent"], succeeded: bool) -> Operation[None]:
        """Store an agent's `events`. Unless the turn `succeeded`, they are retained as long as failed jobs."""

    def replay_job(self, job_id: str, version: str, confirmed: bool) -> Operation[str]:
        """Submit the job's input to `version` ("" for the latest), and return the new job's id.

        A skill that can have side effects requires `confirmed`.
        """

    def compare_replay(self, replay_id: str) -> Operation["Replay"]:
        """Return the differences between the job `replay_id` and the job that it replays."""

    def record_feedback(
        self, job_id: str, right: bool, should_be: str | None, note: str, request: str | None
    ) -> Operation["LabelledRequest"]:
        """Record whether the job ran the `right` skill for its request, and optionally which it `should_be`.

        `request` replaces the job's own request text, and is required if the job has none.
        """

    def save_labels(self, pairs: Sequence[tuple[str, Sequence[str]]]) -> Operation[None]:
        """Record `pairs` of a request text and the skills that are correct for it."""

    def list_labels(self) -> Operation[list["LabelledRequest"]]:
        """Return the feedback and the labelled requests of the caller's project."""

    def get_history(self, reference: str) -> Operation["History"]:
        """Return the skill's versions with their statistics, its canary and its release events."""

    def roll_back(self, reference: str, to: str | None, reason: str) -> Operation["Release"]:
        """Withdraw the skill's canary, or else its latest version. `to` defaults to the previous version."""

    def promote_canary(self, reference: str) -> Operation["Release"]:
        """Make the skill's canary its latest version. With NAME@VERSION, the canary must be that version."""

    def list_suggestions(
        self, reference: str | None = None, project: str | None = None
    ) -> Operation[list["Suggestion"]]:
        """Return the tuning suggestion for `reference`, or for every skill that has flags or changes.

        A `project` other than the caller's requires the admin permission.
        """

    def tune_skill(self, reference: str, project: str | None = None, reset: bool = False) -> Operation["Suggestion"]:
        """Apply the suggested overrides as an experiment or, with `reset`, undo all changes. Return the new state."""
