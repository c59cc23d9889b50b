"""The asyncio client, `AsyncClient`, and its handle on a job, `AsyncJob`. sync_client.py documents their methods."""

import asyncio
import math
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from skillq.catalog.manifest import Manifest
from skillq.client.backend import ClientBackend, WorkflowSource
from skillq.client.input_batching import AsyncInputBatcher
from skillq.client.result_prefetch import ResultPrefetcher
from skillq.errors import SkillqError
from skillq.gateway import batch_map, script_requests
from skillq.gateway.submit_options import BatchOptions, JobOptions
from skillq.jobs.job_queries import JobFilter
from skillq.releases.publishing import PublishReport
from skillq.results import Inspection, JobInfo, Result, Schedule, SearchResults, Status, StepInfo
from skillq.service import JobRequest, arguments, job_actions
from skillq.storage.async_transport import AsyncRedisTransport
from skillq.storage.operations import Operation, T

if TYPE_CHECKING:
    from skillq.analytics.replays import Replay
    from skillq.analytics.suggestions import Suggestion
    from skillq.analytics.traces import Trace
    from skillq.http_client.transport import AsyncHttpTransport
    from skillq.llm_tools.definitions import Tools
    from skillq.releases.history import History
    from skillq.releases.rollout import Release
    from skillq.search.feedback import LabelledRequest


class AsyncClient:
    """The asyncio form of `Client`, with the same parameters and methods.

    One instance may be used on several event loops, in several threads, and across a fork.
    """

    def __init__(self, url: str | None = None, *, token: str | None = None, prefix: str | None = None) -> None:
        self._backend = ClientBackend(url, token, prefix)
        self.service = self._backend.service
        self._transports: dict[asyncio.AbstractEventLoop, AsyncRedisTransport | AsyncHttpTransport] = {}

    async def run(
        self, skill: str, input: Any = None, *, timeout: float | None = None, **options: Unpack[JobOptions]
    ) -> Result:
        return await self._run_request(JobRequest(skill, input, options), timeout)

    async def run_script(
        self,
        skill: str,
        script: str,
        args: Sequence[str] = (),
        *,
        stdin: str | bytes = "",
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Result:
        script_input = script_requests.build_script_input(script, args, stdin)
        return await self._run_request(JobRequest(skill, script_input, options, is_script=True), timeout)

    async def submit(self, skill: str, input: Any = None, **options: Unpack[JobOptions]) -> "AsyncJob":
        job_id = await self.run_operation(self.service.submit_job(JobRequest(skill, input, options)))
        return AsyncJob(self, job_id, self._backend.create_prefetcher(job_id))

    async def run_workflow(
        self,
        definition: WorkflowSource,
        input: Any = None,
        *,
        timeout: float | None = None,
        **options: Unpack[JobOptions],
    ) -> Result:
        return await self._run_request(JobRequest("", input, options, definition=definition), timeout)

    async def submit_workflow(
        self, definition: WorkflowSource, input: Any = None, **options: Unpack[JobOptions]
    ) -> "AsyncJob":
        request = JobRequest("", input, options, definition=definition)
        return AsyncJob(self, await self.run_operation(self.service.submit_job(request)))

    def map(
        self,
        skill: str,
        inputs: Iterable[Any] | AsyncIterable[Any],
        *,
        window: int = batch_map.DEFAULT_WINDOW,
        timeout: float | None = None,
        **options: Unpack[BatchOptions],
    ) -> AsyncIterator[Result]:
        operation = self._backend.map_inputs(skill, cast(JobOptions, options), window, timeout)
        return self._stream_results(operation, AsyncInputBatcher(inputs))

    def job(self, job_id: str) -> "AsyncJob":
        return AsyncJob(self, arguments.check_job_id(job_id))

    async def jobs(self, *, limit: int | None = 100, **where: Unpack[JobFilter]) -> list[JobInfo]:
        where = arguments.normalize_filter(where)
        return await self.run_operation(self.service.list_jobs(where, arguments.check_limit(limit)))

    async def retry_failed(
        self, *, limit: int | None = None, **where: Unpack[JobFilter]
    ) -> dict[str, "AsyncJob | SkillqError"]:
        where = arguments.normalize_filter(where)
        outcomes = await self.run_operation(self.service.retry_matching(where, arguments.check_limit(limit)))
        return {
            old_job_id: AsyncJob(self, outcome) if isinstance(outcome, str) else outcome
            for old_job_id, outcome in outcomes.items()
        }

    async def schedule(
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
        schedule = Schedule(
            name=name,
            skill=skill,
            cron=cron,
            timezone=timezone,
            input=input,
            priority=priority,
            context=dict(context) if context else None,
        )
        return await self.run_operation(self._backend.set_schedule(schedule))

    async def unschedule(self, name: str) -> bool:
        return await self.run_operation(self.service.delete_schedule(arguments.check_identifier("name", name)))

    async def schedules(self) -> list[Schedule]:
        return await self.run_operation(self.service.list_schedules())

    async def publish(
        self,
        source: str | os.PathLike[str],
        *,
        namespace: str | None = None,
        dry_run: bool = False,
        prune: bool = False,
        take_over: bool = False,
        canary: float | None = None,
    ) -> PublishReport:
        operation = await asyncio.to_thread(
            self._backend.publish_source,
            source,
            namespace,
            dry_run=dry_run,
            prune=prune,
            take_over=take_over,
            canary=canary,
        )
        return await self.run_operation(operation)

    async def history(self, skill: str) -> "History":
        return await self.run_operation(self.service.analytics.get_history(skill))

    async def rollback(self, skill: str, to: str | None = None, reason: str = "") -> "Release":
        return await self.run_operation(self._backend.roll_back(skill, to, reason))

    async def promote(self, skill: str) -> "Release":
        return await self.run_operation(self.service.analytics.promote_canary(skill))

    async def suggest(self, skill: str | None = None) -> "list[Suggestion]":
        reference = arguments.check_optional_identifier("skill", skill)
        return await self.run_operation(self.service.analytics.list_suggestions(reference))

    async def confirm(self, request: str, *skills: str) -> None:
        await self.run_operation(self._backend.confirm_skills(request, skills))

    async def trace(self, trace_or_job_id: str) -> "Trace":
        return await self.run_operation(self.service.analytics.get_trace(arguments.check_job_id(trace_or_job_id)))

    async def skills(self) -> list[Manifest]:
        return await self.run_operation(self.service.list_skills())

    async def search(
        self, query: str, limit: int = 20, *, tags: Sequence[str] = (), domains: Sequence[str] = ()
    ) -> SearchResults:
        return await self.run_operation(self._backend.search_skills(query, limit, tags, domains))

    async def tools(
        self, skills: Sequence[str] = (), *, tags: Sequence[str] = (), domains: Sequence[str] = ()
    ) -> "Tools":
        return await self.run_operation(self._backend.build_tools(skills, tags, domains))

    async def run_tool_calls(
        self, tools: "Tools", reply: Any, *, context: Mapping[str, Any] | None = None, timeout: float = 60
    ) -> list[Any]:
        return await self.run_operation(self._backend.run_tool_calls(tools, reply, context, timeout))

    async def skill(self, name: str) -> Manifest:
        return await self.run_operation(self.service.get_skill(name))

    async def instructions(self, skill: str) -> str:
        return await self.run_operation(self.service.get_instructions(skill))

    async def resources(self, skill: str) -> list[str]:
        return await self.run_operation(self.service.list_resources(skill))

    async def read_resource(self, skill: str, path: str) -> bytes:
        return await self.run_operation(self.service.read_resource(skill, arguments.check_identifier("path", path)))

    async def run_operation(self, operation: Operation[T]) -> T:
        transport = await self._get_transport()
        return await transport.run(operation)

    async def close(self) -> None:
        """Close the connections of the running event loop."""
        if transport := self._transports.pop(asyncio.get_running_loop(), None):
            await transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run_request(self, request: JobRequest, timeout: float | None) -> Result:
        """Run `request`, and return a refusal as a result."""
        try:
            return await self.run_operation(self._backend.run_job(request, timeout))
        except SkillqError as error:
            return Result.from_exception(request.display_name, error)

    async def _get_transport(self) -> "AsyncRedisTransport | AsyncHttpTransport":
        """Return the transport of the running event loop. In local mode, bring the stack up to date first."""
        local_stack = self._backend.local_stack
        if local_stack and local_stack.is_stale():
            await asyncio.to_thread(local_stack.ensure_current)
        loop = asyncio.get_running_loop()
        if loop not in self._transports:
            for other_loop in list(self._transports):
                if other_loop.is_closed():
                    self._transports.pop(other_loop, None)
            self._transports[loop] = self._backend.create_async_transport()
        return self._transports[loop]

    async def _stream_results(
        self, operation: Operation[None], batcher: AsyncInputBatcher | None = None
    ) -> AsyncIterator[Result]:
        """Yield the results that `operation` emits. `batcher` supplies its inputs, and is closed at the end."""
        try:
            transport = await self._get_transport()
            async with aclosing(transport.stream_values(operation, batcher.read_batch if batcher else None)) as results:
                async for result in results:
                    yield result
        finally:
            if batcher:
                batcher.close()


class AsyncJob:
    """The asyncio form of `Job`, with the same methods."""

    def __init__(self, client: AsyncClient, job_id: str, prefetcher: ResultPrefetcher | None = None) -> None:
        self.id = job_id
        self._client = client
        self._service = client.service
        self._prefetcher = prefetcher or ResultPrefetcher(job_id)

    def __repr__(self) -> str:
        return f"AsyncJob({self.id!r})"

    async def status(self) -> Status:
        return (await self.info()).status

    async def info(self) -> JobInfo:
        return await self._client.run_operation(self._service.get_job_info(self.id))

    async def result(self, timeout: float | None = None) -> Result:
        return await self._client.run_operation(
            self._prefetcher.get_result(self._service, arguments.check_timeout(timeout))
        )

    def follow(self, timeout: float | None = None) -> AsyncIterator[Result]:
        return self._client._stream_results(self._service.follow_job(self.id, arguments.check_timeout(timeout)))

    async def steps(self) -> list[StepInfo]:
        return await self._client.run_operation(self._service.list_steps(self.id))

    async def approvals(self) -> list[JobInfo]:
        return await self._client.run_operation(self._service.list_job_approvals(self.id))

    async def publish(self) -> PublishReport:
        return await self._client.run_operation(self._service.publish_job(self.id))

    async def cancel(self, reason: str = "") -> bool:
        return await self._client.run_operation(job_actions.cancel_job(self._service, self.id, reason))

    async def approve(self, by: str | None = None) -> None:
        await self._client.run_operation(job_actions.decide_approval(self._service, "approve", self.id, by))

    async def reject(self, reason: str = "", by: str | None = None) -> None:
        await self._client.run_operation(job_actions.decide_approval(self._service, "reject", self.id, by, reason))

    async def retry(self) -> "AsyncJob":
        return AsyncJob(self._client, await self._client.run_operation(self._service.retry_job(self.id)))

    async def inspect(self) -> Inspection:
        return await self._client.run_operation(self._service.analytics.inspect_job(self.id))

    async def trace(self) -> "Trace":
        return await self._client.trace(self.id)

    async def replay(self, version: str = "", *, confirmed: bool = False, timeout: float | None = None) -> "Replay":
        operation = job_actions.replay_and_compare(self._service, self.id, version, confirmed, timeout)
        return await self._client.run_operation(operation)

    async def feedback(
        self, *, right: bool = False, should_be: str | None = None, note: str = "", request: str | None = None
    ) -> "LabelledRequest":
        return await self._client.run_operation(
            self._client._backend.send_feedback(self.id, right, should_be, note, request)
        )

    async def read_file(self, name: str) -> bytes:
        name = arguments.check_identifier("name", name)
        return await self._client.run_operation(job_actions.load_file(self._service, self.id, name, math.inf))

    async def save_files(self, folder: str | os.PathLike[str], *, given: bool = False) -> list[Path]:
        return await self._client.run_operation(self._client._backend.save_files(self.id, folder, given))
