"""`HttpService`: the operations of `ServiceProtocol` as requests to `skillq serve`, which authorizes them.

service/protocol.py documents the methods. The transport repeats a request whose response is lost, so requests that
change something carry a job id or a nonce.
"""

import functools
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from skillq.api import endpoints, messages
from skillq.api.messages import MAX_BATCH_SIZE, InputFile, WaitParams
from skillq.auth.audit_log import AuditEntry, AuditKind, DailyUsage
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.files import file_content
from skillq.files.file_content import Content, LocalFile
from skillq.gateway.gateway import SubmitOutcome, new_job_id
from skillq.gateway.skill_validator import to_json
from skillq.gateway.submit_options import JobOptions, encode_options, read_files
from skillq.http_client import map_stream, polling
from skillq.http_client.endpoint_calls import call_endpoint, quote_segment, to_skill_segment
from skillq.jobs.blockers import BlockerExplanation
from skillq.jobs.control import Decision
from skillq.jobs.job_queries import JobFilter
from skillq.limits import MB
from skillq.releases.publishing import PublishReport
from skillq.results import File, JobInfo, Result, Schedule, SearchResults, StepInfo
from skillq.service import JobRequest, SearchQuery, ServiceProtocol, arguments
from skillq.service.arguments import MAX_TEXT_LENGTH
from skillq.storage.operations import Operation
from skillq.storage.retry import Deadline
from skillq.text import sanitize_text

if TYPE_CHECKING:  # Methods import these modules on first use, because most programs never need them.
    from skillq.http_client.analytics import HttpAnalyticsService
    from skillq.loaders.skill_collection import SkillCollection

_MAX_INLINE_FILE_BYTES = MB
"""The total for one job. Files beyond it are uploaded in requests of their own."""
_MAX_SUBMIT_WAIT_S = 1
_MAX_QUERY_LENGTH = 4000
_TIME_RESOLUTION = timedelta(microseconds=1)


class HttpService(ServiceProtocol):
    @property
    def analytics(self) -> "HttpAnalyticsService":
        from skillq.http_client.analytics import HttpAnalyticsService

        return HttpAnalyticsService()

    # Jobs

    def submit_job(self, request: JobRequest) -> Operation[str]:
        return (yield from _post_job(request, WaitParams())).job_id or ""

    def run_job(self, request: JobRequest, timeout_s: float | None) -> Operation[Result]:
        deadline = Deadline(timeout_s)
        result = yield from _post_job(request, polling.build_wait_params(deadline, _MAX_SUBMIT_WAIT_S))
        if result.final or deadline.is_expired:
            return result
        return (yield from polling.poll_result(result.job_id or "", deadline))

    def map_inputs(self, skill: str, options: JobOptions, window: int, timeout_s: float | None) -> Operation[None]:
        return map_stream.map_inputs(skill, options, window, timeout_s)

    def find_job_by_content_key(self, content_key: str) -> Operation[str | None]:
        return (yield from call_endpoint(endpoints.FIND_JOB_BY_CONTENT_KEY, content_key))["job_id"]

    def wait_for_result(self, job_id: str, timeout_s: float | None) -> Operation[Result]:
        return polling.poll_result(job_id, Deadline(timeout_s))

    def get_results(self, job_ids: Sequence[str], timeout_s: float) -> Operation[list[Result]]:
        body = messages.JobIdsBody(job_ids=list(job_ids))
        return (yield from call_endpoint(endpoints.GET_RESULTS, query=WaitParams(wait=timeout_s), body=body)).results

    def follow_job(self, job_id: str, timeout_s: float | None) -> Operation[None]:
        yield from polling.follow_job(job_id, Deadline(timeout_s))  # The timeout starts with the iteration.

    def get_job_info(self, job_id: str) -> Operation[JobInfo]:
        return call_endpoint(endpoints.GET_JOB_INFO, job_id)

    def list_steps(self, job_id: str) -> Operation[list[StepInfo]]:
        return call_endpoint(endpoints.LIST_STEPS, job_id)

    def list_job_approvals(self, job_id: str) -> Operation[list[JobInfo]]:
        return call_endpoint(endpoints.LIST_JOB_APPROVALS, job_id)

    def list_blockers(self, job_id: str) -> Operation[list[BlockerExplanation]]:
        return call_endpoint(endpoints.LIST_BLOCKERS, job_id)

    def read_file(
        self, job_id: str, name: str, output_files: Sequence[File] = (), is_input: bool = False
    ) -> Operation[Content]:
        endpoint = endpoints.DOWNLOAD_INPUT_FILE if is_input else endpoints.DOWNLOAD_OUTPUT_FILE
        return call_endpoint(endpoint, job_id, name)

    def save_file(
        self, job_id: str, name: str, output_files: Sequence[File], is_input: bool, path: Path
    ) -> Operation[None]:
        endpoint = endpoints.DOWNLOAD_INPUT_FILE if is_input else endpoints.DOWNLOAD_OUTPUT_FILE
        with file_content.open_atomic_write(path) as file:
            yield from call_endpoint(endpoint, job_id, name, response_sink=file)

    def list_jobs(self, where: JobFilter, limit: int | None) -> Operation[list[JobInfo]]:
        jobs: list[JobInfo] = []
        query = messages.JobListParams(**_encode_filter(where))
        while page_size := _get_page_size(limit, len(jobs)):
            query.limit = page_size
            page = yield from call_endpoint(endpoints.LIST_JOBS, query=query)
            jobs += page.jobs
            if page.cursor is None:
                break
            query.cursor = int(page.cursor)
        return jobs

    def decide_jobs(
        self, decision: Decision, job_ids: Sequence[str], by: str | None, reason: str
    ) -> Operation[list[int]]:
        outcomes = []
        for start in range(0, len(job_ids), MAX_BATCH_SIZE):
            body = messages.BatchDecisionBody(
                decision=decision,
                job_ids=list(job_ids[start : start + MAX_BATCH_SIZE]),
                by=by and by[:MAX_TEXT_LENGTH],
                reason=reason[:MAX_TEXT_LENGTH],
                nonce=secrets.token_hex(8),
            )
            outcomes += yield from call_endpoint(endpoints.DECIDE_JOBS, body=body)
        return outcomes

    def retry_job(self, job_id: str) -> Operation[str]:
        return (yield from call_endpoint(endpoints.RETRY_JOB, job_id)).job_id or ""

    def retry_matching(self, where: JobFilter, limit: int | None) -> Operation[dict[str, SubmitOutcome]]:
        outcomes: dict[str, SubmitOutcome] = {}
        latest_matches = yield from self.list_jobs(where, 1)
        if not latest_matches:
            return outcomes
        # Each request retries the oldest matches. `until` excludes the new jobs, and `since` the earlier pages.
        where = where | {"until": latest_matches[0].changed_at + _TIME_RESOLUTION}
        while page_size := _get_page_size(limit, len(outcomes)):
            body = messages.JobFilterParams(**_encode_filter(where), limit=page_size)
            page = yield from call_endpoint(endpoints.RETRY_MATCHING_JOBS, body=body)
            for old_job_id, result in page.items():
                outcomes[old_job_id] = result.job_id or SkillqError(**result.error.to_dict() if result.error else {})
            if len(page) < page_size:
                break
            last_job = yield from self.get_job_info(next(reversed(page)))
            where["since"] = last_job.changed_at + _TIME_RESOLUTION
        return outcomes

    # Schedules

    def set_schedule(self, schedule: Schedule) -> Operation[Schedule]:
        body = messages.ScheduleBody(
            skill=schedule.skill,
            cron=schedule.cron,
            timezone=schedule.timezone,
            input=_encode_field("input", schedule.input),
            priority=schedule.priority,
            context=_encode_field("context", schedule.context),
        )
        return call_endpoint(endpoints.SET_SCHEDULE, schedule.name, body=body)

    def delete_schedule(self, name: str) -> Operation[bool]:
        return call_endpoint(endpoints.DELETE_SCHEDULE, name)

    def list_schedules(self) -> Operation[list[Schedule]]:
        return call_endpoint(endpoints.LIST_SCHEDULES)

    # The catalog

    def list_skills(self) -> Operation[list[Manifest]]:
        return call_endpoint(endpoints.LIST_SKILLS)

    def get_skill(self, reference: str) -> Operation[Manifest]:
        return call_endpoint(endpoints.GET_SKILL, to_skill_segment(reference))

    def get_instructions(self, reference: str) -> Operation[str]:
        return call_endpoint(endpoints.GET_INSTRUCTIONS, to_skill_segment(reference))

    def list_resources(self, reference: str) -> Operation[list[str]]:
        return call_endpoint(endpoints.LIST_RESOURCES, to_skill_segment(reference))

    def read_resource(self, reference: str, path: str) -> Operation[bytes]:
        return call_endpoint(endpoints.DOWNLOAD_RESOURCE, to_skill_segment(reference), path)

    def search_skills(self, query: SearchQuery) -> Operation[SearchResults]:
        params = messages.SearchParams(
            q=sanitize_text(query.text[:_MAX_QUERY_LENGTH]),
            limit=min(query.limit, MAX_BATCH_SIZE),
            tags=",".join(map(quote_segment, query.tags)),
            domains=",".join(map(quote_segment, query.domains)),
        )
        return SearchResults((yield from call_endpoint(endpoints.SEARCH_SKILLS, query=params)).skills)

    def publish_skills(
        self, collections: Mapping[str, "SkillCollection"], /, **options: Any
    ) -> Operation[PublishReport]:
        from skillq.http_client import publishing

        return publishing.publish_skills(collections, options)

    def publish_job(self, job_id: str) -> Operation[PublishReport]:
        return call_endpoint(endpoints.PUBLISH_JOB, job_id)

    def remove_skill(self, reference: str) -> Operation[str]:
        return call_endpoint(endpoints.REMOVE_SKILL, to_skill_segment(reference))

    # Notes, the audit log and usage

    def read_note(self, key: str, ttl_s: int) -> Operation[Any]:
        return (yield from call_endpoint(endpoints.READ_NOTE, key, query=messages.NoteTtlParams(keep_s=ttl_s))).value

    def write_note(self, key: str, value: Any, ttl_s: int) -> Operation[None]:
        body = messages.NoteBody(value=_encode_field("note", value))
        yield from call_endpoint(endpoints.WRITE_NOTE, key, query=messages.NoteTtlParams(keep_s=ttl_s), body=body)

    def list_audit_entries(
        self, project: str | None, kind: AuditKind | None, limit: int, until: datetime | None
    ) -> Operation[list[AuditEntry]]:
        query = messages.AuditParams(project=project, kind=kind, limit=limit, until=until)
        return call_endpoint(endpoints.LIST_AUDIT_ENTRIES, query=query)

    def get_usage(self, project: str | None, days: int) -> Operation[list[DailyUsage]]:
        return call_endpoint(endpoints.GET_USAGE, query=messages.UsageParams(project=project, days=days))


def _post_job(request: JobRequest, query: WaitParams) -> Operation[Result]:
    """Validate and submit `request`, and return the job's state after the wait that `query` asks for."""
    options = encode_options(request.options)
    files = read_files(request.options.get("files") or {})
    if request.definition is None:
        arguments.check_skill_reference(request.skill)
    body = messages.SubmitJobBody(
        skill=request.skill,
        input=_encode_field("input", {} if request.input is None else request.input),
        workflow=None if request.definition is None else _encode_field("workflow", request.definition),
        job_id=request.job_id or new_job_id(),
        is_script=request.is_script,
        **options,
    )
    body.files = yield from _inline_or_upload_files(files)
    return (yield from call_endpoint(endpoints.SUBMIT_JOB, query=query, body=body))


def _inline_or_upload_files(files: Mapping[str, Content | LocalFile]) -> Operation[dict[str, InputFile]]:
    """Return the `files` field of a job's body: the first small files inline, and upload ids for the others."""
    input_files = {}
    total_bytes = 0
    for name, content in files.items():
        if isinstance(content, bytes):
            total_bytes += len(content)
            if total_bytes <= _MAX_INLINE_FILE_BYTES:
                input_files[name] = InputFile(base64=content)
                continue
        body = messages.StreamedBody(functools.partial(file_content.iter_content_chunks, content))
        upload = yield from call_endpoint(endpoints.UPLOAD_FILE, body=body)
        input_files[name] = InputFile(id=upload.id)
    return input_files


def _encode_field(name: str, value: Any) -> Any:
    """Return the user's `value` as raw JSON, encoded and validated exactly as it is over Redis."""
    return msgspec.Raw(to_json(value, name))


def _encode_filter(where: JobFilter) -> dict[str, Any]:
    """Return `where` as fields of `JobFilterParams`."""
    return dict(arguments.normalize_filter(where))


def _get_page_size(limit: int | None, received_count: int) -> int:
    """Return how many items the next request should ask for; 0 once `received_count` has reached `limit`."""
    return MAX_BATCH_SIZE if limit is None else max(min(limit - received_count, MAX_BATCH_SIZE), 0)
