"""The blocking client, `Client`, and its handle on a job, `Job`."""

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from skillq.catalog.manifest import Manifest
from skillq.client.backend import ClientBackend, WorkflowSource
from skillq.client.input_batching import InputBatcher
from skillq.client.result_prefetch import ResultPrefetcher
from skillq.errors import SkillqError
from skillq.gateway import batch_map, script_requests
from skillq.gateway.submit_options import BatchOptions, JobOptions
from skillq.jobs.job_queries import JobFilter
from skillq.releases.publishing import PublishReport
from skillq.results import Inspection, JobInfo, Result, Schedule, SearchResults, Status, StepInfo
from skillq.service import JobRequest, arguments, job_actions
from skillq.storage.operations import Operation, T

if TYPE_CHECKING:
    from skillq.analytics.replays import Replay
    from skillq.analytics.suggestions import Suggestion
    from skillq.analytics.traces import Trace
    from skillq.llm_tools.definitions import Tools
    from skillq.releases.history import History
    from skillq.releases.rollout import Release
    from skillq.search.feedback import LabelledRequest


class Client:
    """A connection to a skillq cluster. It connects on first use, and is safe to share between threads and forks.

    `url` is a Redis URL, or the URL of `skillq serve` together with a `token`. `prefix` is the Redis key prefix. They
    default to SKILLQ_URL, SKILLQ_TOKEN and SKILLQ_PREFIX. With no URL, the client starts a local stack for the working
    directory.

    A `skill` parameter takes a name, an alias or NAME@VERSION. A `timeout` is in seconds, and None waits without limit.
    """

    def __init__(self, url: str | None = None, *, token: str | None = None, prefix: str | None = None) -> None:
        self._backend = ClientBackend(url, token, prefix)
        self.service = self._backend.service
        self.redis_config = self._backend.redis_config
        self._transport = self._backend.create_transport()

    def run(
        self, skill: str, input: Any = None, *, timeout: float | None = None, **options: Unpack[JobOptions]
    ) -> Result:
        """Submit a job and wait for its result. A refused request and a failed job are results too, not exceptions.

        `timeout` limits the wait, not the job: when it expires, the result's status is not final.
        """
        return self._run_request(JobRequest(skill, input, options), timeout)

    def run_script(
        self,
        skill: str,
        script: str,
        args: Sequence[str] = (),
        *,
        stdin: str | bytes = "",
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Result:
        """Run the skill's Python, shell or Node `script` with `args` and `stdin`, and wait as `run` does."""
        script_input = script_requests.build_script_input(script, args, stdin)
        return self._run_request(JobRequest(skill, script_input, options, is_script=True), timeout)

    def submit(self, skill: str, input: Any = None, **options: Unpack[JobOptions]) -> "Job":
        """Submit a job, and return its handle once Redis has stored it. Raise SkillqError if it is refused."""
        job_id = self.run_operation(self.service.submit_job(JobRequest(skill, input, options)))
        return Job(self, job_id, self._backend.create_prefetcher(job_id))

    def run_workflow(
        self,
        definition: WorkflowSource,
        input: Any = None,
        *,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Result:
        """Run the unpublished workflow `definition`, as `run` does. The project must allow ad-hoc workflows."""
        return self._run_request(JobRequest("", input, options, definition=definition), timeout)

    def submit_workflow(self, definition: WorkflowSource, input: Any = None, **options: Unpack[JobOptions]) -> "Job":
        """Submit the unpublished workflow `definition`, as `submit` does. The project must allow ad-hoc workflows."""
        request = JobRequest("", input, options, definition=definition)
        return Job(self, self.run_operation(self.service.submit_job(request)))

    def map(
        self,
        skill: str,
        inputs: Iterable[Any],
        *,
        window: int = batch_map.DEFAULT_WINDOW,
        timeout: float | None = None,
        **options: Unpack[BatchOptions],
    ) -> Iterator[Result]:
        """Run one job for each of `inputs`, and yield the results in the same order.

        `inputs` is read lazily, at most `window` items ahead of the results. `timeout` applies to the whole call.
        """
        self._refresh_local_stack()
        operation = self._backend.map_inputs(skill, cast(JobOptions, options), window, timeout)
        return self._transport.stream_values(operation, InputBatcher(inputs).read_batch)

    def job(self, job_id: str) -> "Job":
        """Return a handle on the job `job_id`, without checking that the job exists."""
        return Job(self, arguments.check_job_id(job_id))

    def jobs(self, *, limit: int | None = 100, **where: Unpack[JobFilter]) -> list[JobInfo]:
        """Return up to `limit` jobs that match every filter in `where`, latest change first."""
        where = arguments.normalize_filter(where)
        return self.run_operation(self.service.list_jobs(where, arguments.check_limit(limit)))

    def retry_failed(self, *, limit: int | None = None, **where: Unpack[JobFilter]) -> dict[str, "Job | SkillqError"]:
        """Retry up to `limit` failed jobs that match `where`. Map each old id to the new job, or to the error."""
        where = arguments.normalize_filter(where)
        outcomes = self.run_operation(self.service.retry_matching(where, arguments.check_limit(limit)))
        return {
            old_job_id: Job(self, outcome) if isinstance(outcome, str) else outcome
            for old_job_id, outcome in outcomes.items()
        }

    def schedule(
        self,
        name: str,
        skill: str,
        input: Any = None,
        *,
        cron: str,
        timezone: str = "UTC",
        priority: int = 5,
        context: Mapping[str, Any] | None = None,
    ) -> Schedule:
        """Create or replace the schedule `name`, which submits a job at each time that `cron` matches in `timezone`.

        Setting an identical schedule again changes nothing.
        """
        schedule = Schedule(
            name=name,
            skill=skill,
            cron=cron,
            timezone=timezone,
            input=input,
            priority=priority,
            context=dict(context) if context else None,
        )
        return self.run_operation(self._backend.set_schedule(schedule))

    def unschedule(self, name: str) -> bool:
        """Delete the schedule `name`, and return whether it existed."""
        return self.run_operation(self.service.delete_schedule(arguments.check_identifier("name", name)))

    def schedules(self) -> list[Schedule]:
        """Return the schedules, soonest first, with secret values masked."""
        return self.run_operation(self.service.list_schedules())

    def publish(
        self,
        source: str | os.PathLike[str],
        *,
        namespace: str | None = None,
        dry_run: bool = False,
        prune: bool = False,
        take_over: bool = False,
        canary: float | None = None,
    ) -> PublishReport:
        """Publish the skills in `source`: a directory tree, a zip file or a git repository.

        `namespace` prefixes their names. `dry_run` only reports the changes. `prune` removes the source's other skills.
        `take_over` replaces skills that another source published. With `canary`, new versions at first get only that
        percentage of the calls.
        """
        operation = self._backend.publish_source(
            source, namespace, dry_run=dry_run, prune=prune, take_over=take_over, canary=canary
        )
        return self.run_operation(operation)

    def history(self, skill: str) -> "History":
        """Return the skill's versions with their statistics, its canary and its release events."""
        return self.run_operation(self.service.analytics.get_history(skill))

    def rollback(self, skill: str, to: str | None = None, reason: str = "") -> "Release":
        """Withdraw the skill's canary, or else its latest version. `to` defaults to the previous version.

        Publishing the withdrawn version again does not restore it.
        """
        return self.run_operation(self._backend.roll_back(skill, to, reason))

    def promote(self, skill: str) -> "Release":
        """Make the skill's canary its latest version, which then gets every call."""
        return self.run_operation(self.service.analytics.promote_canary(skill))

    def suggest(self, skill: str | None = None) -> "list[Suggestion]":
        """Return the tuning suggestion for `skill`, or by default for every skill that has one."""
        reference = arguments.check_optional_identifier("skill", skill)
        return self.run_operation(self.service.analytics.list_suggestions(reference))

    def confirm(self, request: str, *skills: str) -> None:
        """Record that `skills` are the correct ones for the text `request`. This improves the project's search."""
        self.run_operation(self._backend.confirm_skills(request, skills))

    def trace(self, trace_or_job_id: str) -> "Trace":
        """Return the trace with this id, or the trace that contains the job with this id."""
        return self.run_operation(self.service.analytics.get_trace(arguments.check_job_id(trace_or_job_id)))

    def skills(self) -> list[Manifest]:
        """Return the latest manifest of every skill that this client may use."""
        return self.run_operation(self.service.list_skills())

    def search(
        self, query: str, limit: int = 20, *, tags: Sequence[str] = (), domains: Sequence[str] = ()
    ) -> SearchResults:
        """Return up to `limit` skills that match `query`, best first. The result's `.domains` ranks their domains.

        If `tags` or `domains` is set, a skill must have one of those tags, and be in one of those domains.
        """
        return self.run_operation(self._backend.search_skills(query, limit, tags, domains))

    def tools(self, skills: Sequence[str] = (), *, tags: Sequence[str] = (), domains: Sequence[str] = ()) -> "Tools":
        """Return tool definitions for a model: one for each skill that matches `skills`, `tags` or `domains`.

        With no arguments, return seven general tools that give access to the whole catalog.
        """
        return self.run_operation(self._backend.build_tools(skills, tags, domains))

    def run_tool_calls(
        self, tools: "Tools", reply: Any, *, context: Mapping[str, Any] | None = None, timeout: float = 60
    ) -> list[Any]:
        """Run the tool calls in a model's `reply` in parallel, each with the job option `context`.

        Return the messages to append to the conversation. The list is empty if the model called no tool.
        """
        return self.run_operation(self._backend.run_tool_calls(tools, reply, context, timeout))

    def skill(self, name: str) -> Manifest:
        """Return the manifest of the skill `name`, with its description and schemas."""
        return self.run_operation(self.service.get_skill(name))

    def instructions(self, skill: str) -> str:
        """Return the skill's SKILL.md without its front matter."""
        return self.run_operation(self.service.get_instructions(skill))

    def resources(self, skill: str) -> list[str]:
        """Return the paths of the skill's files."""
        return self.run_operation(self.service.list_resources(skill))

    def read_resource(self, skill: str, path: str) -> bytes:
        """Return the content of the skill's file `path`."""
        return self.run_operation(self.service.read_resource(skill, arguments.check_identifier("path", path)))

    def run_operation(self, operation: Operation[T]) -> T:
        """Run an internal `operation` on this client's transport. This is not part of the public API."""
        self._refresh_local_stack()
        return self._transport.run(operation)

    def close(self) -> None:
        """Close the connections. Submitted jobs continue."""
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_transport"):  # `__init__` may have raised.
            self.close()

    def _run_request(self, request: JobRequest, timeout: float | None) -> Result:
        """Run `request`, and return a refusal as a result."""
        try:
            return self.run_operation(self._backend.run_job(request, timeout))
        except SkillqError as error:
            return Result.from_exception(request.display_name, error)

    def _refresh_local_stack(self) -> None:
        """In local mode, start the stack if necessary, and publish the files that have changed."""
        local_stack = self._backend.local_stack
        if local_stack and local_stack.is_stale():
            local_stack.ensure_current()


class Job:
    """A handle on the job `id`. Its methods raise JOB_NOT_FOUND once the job's retention period has passed."""

    def __init__(self, client: Client, job_id: str, prefetcher: ResultPrefetcher | None = None) -> None:
        self.id = job_id
        self._client = client
        self._service = client.service
        self._prefetcher = prefetcher or ResultPrefetcher(job_id)

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def status(self) -> Status:
        """Return the job's current status."""
        return self.info().status

    def info(self) -> JobInfo:
        """Return the job's status and metadata, without its input or result."""
        return self._client.run_operation(self._service.get_job_info(self.id))

    def result(self, timeout: float | None = None) -> Result:
        """Wait for the job to end, and return its result. When `timeout` expires, the result's status is not final."""
        return self._client.run_operation(self._prefetcher.get_result(self._service, arguments.check_timeout(timeout)))

    def follow(self, timeout: float | None = None) -> Iterator[Result]:
        """Yield the job's state now and at each change of status or progress, until it ends or `timeout` expires."""
        self._client._refresh_local_stack()
        return self._client._transport.stream_values(
            self._service.follow_job(self.id, arguments.check_timeout(timeout))
        )

    def steps(self) -> list[StepInfo]:
        """Return the steps of a workflow that have started, in the order of their start."""
        return self._client.run_operation(self._service.list_steps(self.id))

    def approvals(self) -> list[JobInfo]:
        """Return the pending approvals of this job and its descendants. `approve` and `reject` decide the first."""
        return self._client.run_operation(self._service.list_job_approvals(self.id))

    def publish(self) -> PublishReport:
        """Publish the ad-hoc workflow that this job ran successfully."""
        return self._client.run_operation(self._service.publish_job(self.id))

    def cancel(self, reason: str = "") -> bool:
        """Cancel the job, with `reason` in its error message. Return False if it had already ended."""
        return self._client.run_operation(job_actions.cancel_job(self._service, self.id, reason))

    def approve(self, by: str | None = None) -> None:
        """Approve the first pending approval in the name of `by`. Raise CONFLICT if there is none."""
        self._client.run_operation(job_actions.decide_approval(self._service, "approve", self.id, by))

    def reject(self, reason: str = "", by: str | None = None) -> None:
        """Reject the first pending approval for `reason`, in the name of `by`. Raise CONFLICT if there is none."""
        self._client.run_operation(job_actions.decide_approval(self._service, "reject", self.id, by, reason))

    def retry(self) -> "Job":
        """Submit a failed or cancelled job's request again, as a new job. A workflow resumes where it stopped."""
        return Job(self._client, self._client.run_operation(self._service.retry_job(self.id)))

    def inspect(self) -> Inspection:
        """Return the job's state, input and result for display, with the values of `writeOnly` fields masked."""
        return self._client.run_operation(self._service.analytics.inspect_job(self.id))

    def trace(self) -> "Trace":
        """Return the trace of the whole request that this job belongs to."""
        return self._client.trace(self.id)

    def replay(self, version: str = "", *, confirmed: bool = False, timeout: float | None = None) -> "Replay":
        """Run the job's input again on `version`, by default the latest, and compare the two results.

        A skill that can have side effects requires `confirmed`.
        """
        operation = job_actions.replay_and_compare(self._service, self.id, version, confirmed, timeout)
        return self._client.run_operation(operation)

    def feedback(
        self, *, right: bool = False, should_be: str | None = None, note: str = "", request: str | None = None
    ) -> "LabelledRequest":
        """Record whether the job ran the `right` skill for its request, and optionally which skill it `should_be`.

        `request` is required if the job was submitted without one.
        """
        return self._client.run_operation(self._client._backend.send_feedback(self.id, right, should_be, note, request))

    def read_file(self, name: str) -> bytes:
        """Return the content of the output file `name`."""
        name = arguments.check_identifier("name", name)
        return self._client.run_operation(job_actions.load_file(self._service, self.id, name, math.inf))

    def save_files(self, folder: str | os.PathLike[str], *, given: bool = False) -> list[Path]:
        """Write the output files, or with `given` the input files, into the directory `folder`. Return their paths."""
        return self._client.run_operation(self._client._backend.save_files(self.id, folder, given))
