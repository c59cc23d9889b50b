"""`Service`: the operations of `ServiceProtocol` on Redis, each authorized for one caller.

A client with the Redis URL runs them as the operator. The HTTP and MCP servers run them for the holder of a token.
protocol.py documents the methods that have no docstring here.
"""

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import msgspec

from skillq import json_decoding
from skillq.auth import audit_log, tokens
from skillq.auth.principal import OPERATOR, Principal
from skillq.catalog import catalog_queries, overrides
from skillq.catalog.manifest import ADHOC_SOURCE, Manifest, fold_name
from skillq.errors import SkillqError
from skillq.files import file_content
from skillq.files.file_content import Content
from skillq.gateway import batch_map, job_retry, schedules
from skillq.gateway.gateway import SubmitOutcome, encode_job_input
from skillq.gateway.submit_options import JobOptions, SubmitCommand
from skillq.jobs import blockers, control, job_files, job_queries, result_waiter
from skillq.jobs.job_queries import JobFilter
from skillq.limits import MAX_INPUT_MB, MB
from skillq.releases import publishing
from skillq.results import File, JobInfo, Result, Schedule, SearchResults, StepInfo
from skillq.service import arguments, notes, restrictions
from skillq.service.base import ServiceBase, ServiceCache
from skillq.service.protocol import JobRequest, SearchQuery, ServiceProtocol
from skillq.service.schedule_masking import mask_schedule
from skillq.storage.keys import CONTENT_KEY_PREFIX, IDEMPOTENCY_KEY_PREFIX
from skillq.storage.operations import GetInboxAddress, Operation, RunInThread, ScriptCall
from skillq.workflows import state

if TYPE_CHECKING:  # Methods import these modules on first use, because most programs never need them.
    from skillq.loaders.skill_collection import SkillCollection
    from skillq.search.index import IndexedSkill
    from skillq.service.analytics import AnalyticsService
    from skillq.service.monitoring import MonitoringService
    from skillq.service.uploads import UploadService

_MIN_CHANGES_TO_INDEX = 100
"""A publication that changes this many skills also updates the search index, so that no search waits for that."""


class Service(ServiceBase, ServiceProtocol):
    def __init__(self, cache: ServiceCache, caller: Principal = OPERATOR, replace: bool = False) -> None:
        """With `replace`, changed content that is published under an existing version gets a derived version."""
        super().__init__(cache, caller)
        self._replace = replace

    @property
    def analytics(self) -> "AnalyticsService":
        from skillq.service.analytics import AnalyticsService

        return AnalyticsService(self._cache, self.caller)

    @property
    def monitoring(self) -> "MonitoringService":
        """The operations behind the console and the metrics."""
        from skillq.service.monitoring import MonitoringService

        return MonitoringService(self._cache, self.caller)

    @property
    def uploads(self) -> "UploadService":
        """The operations on files that are sent before their job."""
        from skillq.service.uploads import UploadService

        return UploadService(self._cache, self.caller)

    def authorize_api_access(self) -> None:
        """Raise FORBIDDEN if the caller may only read the metrics. A server calls this for every other request."""
        if self.caller.rights == ["monitor"]:
            raise SkillqError("FORBIDDEN", "This token can only read /metrics.")

    def authorize_publishing(self) -> None:
        """Raise FORBIDDEN unless the caller may publish."""
        self.caller.require_permission("publish")

    def check_token_valid(self) -> Operation[None]:
        """Raise UNAUTHORIZED if the caller's token has expired or was revoked since it was authenticated."""
        yield from tokens.get_principal(self.caller.id, must_be_valid=True)

    # Jobs

    def submit_job(self, request: JobRequest, inbox: str | None = None) -> Operation[str]:
        """Submit `request` and return the job's id. A new job pushes its result to the address `inbox`."""
        caller = self.caller
        command = SubmitCommand.from_options(request.options, caller)
        command.job_ids = [request.job_id] if request.job_id else ()
        command.requires_script = request.is_script
        if request.definition is not None:
            from skillq.workflows import adhoc

            command.route = yield from adhoc.register_workflow(self._gateway, request.definition, caller)
        if caller.is_restricted:
            yield from self._resolve_keys(request.options, command)
        (outcome,) = yield from self._gateway.submit_batch(
            request.skill, [_encode_input(request.input)], command, inbox
        )
        if isinstance(outcome, SkillqError):
            raise outcome
        # A repeated request returns an existing job. That job can be hidden from the caller only if it is ad hoc,
        # is in another domain, or was found by a content key, which matches a job of any skill.
        if caller.is_restricted and (request.definition is not None or caller.domains or command.content_key):
            visibilities = yield from restrictions.classify_jobs(caller, [outcome])
            if visibilities[outcome] is restrictions.Visibility.HIDDEN:
                raise SkillqError("CONFLICT", "The job_id or key of this request belongs to another request.")
        return outcome

    def run_job(self, request: JobRequest, timeout_s: float | None) -> Operation[Result]:
        waiter = result_waiter.ResultWaiter((yield GetInboxAddress()), timeout_s)
        job_id = yield from self.submit_job(request, waiter.address)
        # An id or a key can return an existing job, which does not push its result to this inbox.
        may_exist = request.job_id or request.options.keys() & {"idempotency_key", "content_key"}
        waiter.add_job(job_id, request.skill, is_subscribed=not may_exist)
        return (yield from waiter.take_result(job_id))

    def submit_batch(
        self, request: JobRequest, inputs: Sequence[Any], job_ids: Sequence[str] = ()
    ) -> Operation[list[SubmitOutcome]]:
        """Submit `request` once for each of `inputs`. Return a job id or an error for each."""
        command = SubmitCommand.from_options(request.options, self.caller)
        command.job_ids = job_ids
        return (yield from self._gateway.submit_batch(request.skill, list(map(_encode_input, inputs)), command))

    def map_inputs(self, skill: str, options: JobOptions, window: int, timeout_s: float | None) -> Operation[None]:
        assert not self.caller.id  # This runs as the operator. A token's client uses `submit_batch` over HTTP.
        return batch_map.map_inputs(self._gateway, skill, options, window, timeout_s)

    def find_job_by_content_key(self, content_key: str) -> Operation[str | None]:
        stored_key = yield from restrictions.resolve_key(self.caller, CONTENT_KEY_PREFIX, content_key)
        job_id: bytes | None = yield ScriptCall("get_job_by_content_key", [stored_key])
        return job_id.decode() if job_id else None

    def wait_for_result(self, job_id: str, timeout_s: float | None) -> Operation[Result]:
        return self._run_if_visible(job_id, result_waiter.wait_for_result(job_id, timeout_s))

    def get_results(self, job_ids: Sequence[str], timeout_s: float) -> Operation[list[Result]]:
        visible_ids = yield from restrictions.filter_job_ids(self.caller, job_ids)
        if job_ids[0] in visible_ids and timeout_s:
            waiter = result_waiter.ResultWaiter((yield GetInboxAddress()), timeout_s)
            waiter.add_job(job_ids[0], "", is_subscribed=False)
            yield from waiter.take_result(job_ids[0])
        results = yield from result_waiter.get_results([job_id if job_id in visible_ids else "" for job_id in job_ids])
        return [
            result or Result.from_exception("", result_waiter.make_not_found_error(job_id), job_id)
            for job_id, result in zip(job_ids, results, strict=False)
        ]

    def follow_job(self, job_id: str, timeout_s: float | None) -> Operation[None]:
        return self._run_if_visible(job_id, result_waiter.follow_job(job_id, timeout_s))

    def get_job_info(self, job_id: str) -> Operation[JobInfo]:
        return self._run_if_visible(job_id, job_queries.get_job_info(job_id))

    def list_steps(self, job_id: str) -> Operation[list[StepInfo]]:
        return self._run_if_visible(job_id, state.list_steps(job_id))

    def list_job_approvals(self, job_id: str) -> Operation[list[JobInfo]]:
        jobs = yield from self._run_if_visible(job_id, job_queries.list_job_approvals(job_id))
        visible_ids = yield from restrictions.filter_job_ids(self.caller, [job.job_id for job in jobs])
        return [job for job in jobs if job.job_id in visible_ids]

    def list_blockers(self, job_id: str) -> Operation[list[blockers.BlockerExplanation]]:
        job = yield from self.get_job_info(job_id)
        if job.kind == "workflow" and job.status != "queued":
            queued_steps = yield from self.list_jobs({"status": "queued", "parent": job_id}, 1)
            if not queued_steps:
                return []
            job = queued_steps[0]
        return (yield from blockers.explain_job_blockers(job.job_id))

    def read_file(
        self, job_id: str, name: str, output_files: Sequence[File] = (), is_input: bool = False
    ) -> Operation[Content]:
        if is_input:
            return self._run_if_visible(job_id, job_files.get_input_file(job_id, name))
        return self._run_if_visible(job_id, job_files.get_output_file(job_id, name, output_files))

    def save_file(
        self, job_id: str, name: str, output_files: Sequence[File], is_input: bool, path: Path
    ) -> Operation[None]:
        content = yield from self.read_file(job_id, name, output_files, is_input)
        with file_content.open_atomic_write(path) as file:
            yield RunInThread(functools.partial(file.writelines, file_content.iter_content_chunks(content)))

    def list_jobs(self, where: JobFilter, limit: int | None) -> Operation[list[JobInfo]]:
        jobs, _ = yield from self.list_job_page(where, limit, math.inf)
        return jobs

    def list_job_page(
        self, where: JobFilter, limit: int | None, timeout_s: float
    ) -> Operation[tuple[list[JobInfo], datetime | None]]:
        """Return the matching jobs that are found within `timeout_s`, and the `until` of the next page, if any."""
        if self._names_other_project(where):
            return [], None
        return (yield from job_queries.list_jobs_page(self._scope_filter(where), limit, timeout_s))

    def decide_jobs(
        self,
        decision: control.Decision,
        job_ids: Sequence[str],
        by: str | None,
        reason: str,
        nonce: str = "",
        asked_at: datetime | None = None,
    ) -> Operation[list[int]]:
        """Cancel, approve or reject `job_ids`. Return 1 (changed), 0 (no longer applies) or -1 (missing) for each.

        A request with the `nonce` of an earlier one is a repeat. With `asked_at`, decide only a job's own approval
        request of that time, and never a descendant's.
        """
        caller = self.caller
        if decision != "cancel":
            if not caller.has_permission("approve"):
                for job_id in job_ids:  # JOB_NOT_FOUND takes precedence over FORBIDDEN.
                    yield from restrictions.check_job_visible(caller, job_id)
            caller.require_permission("approve")
            by = by or caller.display_name
        if asked_at:
            job_ids = [f"{job_id} {job_queries.to_microseconds(asked_at)}" for job_id in job_ids]
        actor = control.DecisionActor(by or "", caller.project, caller.id, caller.has_permission("admin"))
        return (yield from control.apply_decisions(decision, job_ids, actor, reason, nonce))

    def retry_job(self, job_id: str) -> Operation[str]:
        return self._run_if_visible(job_id, job_retry.retry_job(self._gateway, job_id, self.caller))

    def retry_matching(self, where: JobFilter, limit: int | None) -> Operation[dict[str, SubmitOutcome]]:
        where = arguments.normalize_filter(where)
        if self._names_other_project(where):
            return {}
        return (yield from job_retry.retry_matching_jobs(self._gateway, self._scope_filter(where), limit, self.caller))

    def _resolve_keys(self, options: JobOptions, command: SubmitCommand) -> Operation[None]:
        """Replace the keys of `command` with those that a restricted caller must use."""
        if key := options.get("idempotency_key"):
            command.idempotency_key = yield from restrictions.resolve_key(self.caller, IDEMPOTENCY_KEY_PREFIX, key)
        if key := options.get("content_key"):
            command.content_key = yield from restrictions.resolve_key(self.caller, CONTENT_KEY_PREFIX, key)

    def _names_other_project(self, where: JobFilter) -> bool:
        """Return whether `where` selects a project whose jobs the caller may not see."""
        return where.get("project") not in (None, self.caller.project) and not self.caller.has_permission("admin")

    def _scope_filter(self, where: JobFilter) -> job_queries.ScopedJobFilter:
        """Return a copy of `where` that matches only the jobs that the caller may see."""
        job_queries.check_filter(where)
        scoped_filter = cast(job_queries.ScopedJobFilter, where.copy())
        if not self.caller.has_permission("admin"):
            scoped_filter["project"] = self.caller.project
        if self.caller.is_restricted:
            scoped_filter["visible_to"] = self.caller.id
        return scoped_filter

    # Schedules

    def set_schedule(self, schedule: Schedule) -> Operation[Schedule]:
        if (yield from self._is_schedule_hidden(schedule.name)):
            raise SkillqError("CONFLICT", f'The schedule name "{schedule.name}" is taken. Choose another name.')
        stored_schedule = yield from schedules.set_schedule(self._gateway, schedule, self.caller)
        return (yield from mask_schedule(self._gateway, stored_schedule))

    def delete_schedule(self, name: str) -> Operation[bool]:
        if (yield from self._is_schedule_hidden(name)):
            return False
        return (yield from schedules.delete_schedule(self.caller.key_prefix + name))

    def list_schedules(self) -> Operation[list[Schedule]]:
        visible_schedules = []
        for schedule in (yield from schedules.list_schedules(self.caller.key_prefix)):
            if (yield from restrictions.is_schedule_visible(self.caller, schedule)):
                visible_schedules.append((yield from mask_schedule(self._gateway, schedule)))
        return visible_schedules

    def _is_schedule_hidden(self, name: str) -> Operation[bool]:
        """Return whether the caller's project has a schedule `name` that the caller may not see."""
        if not self.caller.is_restricted:
            return False
        key = self.caller.key_prefix + name
        for schedule in (yield from schedules.list_schedules(key)):
            if schedule.key == key:
                return not (yield from restrictions.is_schedule_visible(self.caller, schedule))
        return False

    # The catalog

    def list_skills(self) -> Operation[list[Manifest]]:
        skills = yield from (self._list_visible_skills() if self.caller.id else catalog_queries.list_manifests())
        skills = yield from overrides.apply_overrides_to_all(skills, self.caller.project)
        return list(map(self._redact_source, skills))

    def get_skill(self, reference: str) -> Operation[Manifest]:
        skill = yield from self._find_visible_skill(reference)
        return self._redact_source((yield from overrides.apply_overrides(skill, self.caller.project)))

    def get_instructions(self, reference: str) -> Operation[str]:
        skill = yield from self.get_skill(reference)
        return (yield from catalog_queries.get_instructions(skill))

    def list_resources(self, reference: str) -> Operation[list[str]]:
        skill = yield from self.get_skill(reference)
        return list((yield from catalog_queries.get_resources(skill)))

    def read_resource(self, reference: str, path: str) -> Operation[bytes]:
        skill = yield from self.get_skill(reference)
        return (yield from catalog_queries.get_resource(skill, path))

    def search_skills(self, query: SearchQuery) -> Operation[SearchResults]:
        if query.limit < 1:
            raise SkillqError("INVALID_INPUT", f"limit must be at least 1, got {query.limit}.")
        caller = self.caller
        tags = frozenset(map(fold_name, query.tags))
        domains = frozenset(map(str.lower, query.domains))

        def is_candidate(skill: "IndexedSkill") -> bool:
            if domains and skill.domain not in domains:
                return False
            if tags and tags.isdisjoint(map(fold_name, skill.tags)):
                return False
            return caller.allows_skill(skill)

        index = yield from self._cache.index_cache.get_index(caller.project)
        predicate = is_candidate if tags or domains or caller.is_restricted else None
        predicate_cache_key = (caller.id, tags, domains)
        search = functools.partial(index.search, query.text, query.limit, predicate, predicate_cache_key)
        # Only an embedding model is slow enough to block an event loop.
        hits: SearchResults = (yield RunInThread(search)) if self._cache.search_model else search()
        return hits

    def publish_skills(
        self, collections: Mapping[str, "SkillCollection"], /, **options: Any
    ) -> Operation[publishing.PublishReport]:
        self.authorize_publishing()
        qualified = {
            publishing.qualify_source(self.caller, source): collection for source, collection in collections.items()
        }
        report = yield from publishing.publish_skills(
            qualified, replace=self._replace, principal=self.caller, **options
        )
        change_count = sum(skill.change != "unchanged" for skill in report.skills)
        if change_count >= _MIN_CHANGES_TO_INDEX and not options.get("dry_run"):
            with contextlib.suppress(SkillqError):  # The next search raises the same error to its own caller.
                yield from self._cache.index_cache.get_index(self.caller.project)
        return report

    def publish_job(self, job_id: str) -> Operation[publishing.PublishReport]:
        from skillq.workflows import adhoc

        collection = yield from self._run_if_visible(job_id, adhoc.load_succeeded_workflow(job_id))
        return (yield from self.publish_skills({ADHOC_SOURCE: collection}))

    def remove_skill(self, reference: str) -> Operation[str]:
        name = yield from self._authorize_change(reference)
        if version := reference.partition("@")[2]:
            from skillq.releases import rollout

            return (yield from rollout.remove_version(f"{name}@{version}", self.caller))
        yield from publishing.remove_skills([name], principal=self.caller)
        return name

    def _redact_source(self, skill: Manifest) -> Manifest:
        """Hide `skill.source` from all but admins, because it can be a path on the operator's machine."""
        return skill if self.caller.has_permission("admin") else msgspec.structs.replace(skill, source="")

    # Notes, the audit log and usage

    def read_note(self, key: str, ttl_s: int) -> Operation[Any]:
        return notes.read_note(self.caller, key, ttl_s)

    def write_note(self, key: str, value: Any, ttl_s: int) -> Operation[None]:
        return notes.write_note(self.caller, key, value, ttl_s)

    def list_audit_entries(
        self, project: str | None, kind: audit_log.AuditKind | None, limit: int, until: datetime | None
    ) -> Operation[list[audit_log.AuditEntry]]:
        projects = yield from self._resolve_projects(project)
        if not self.caller.is_restricted:
            return (yield from audit_log.list_audit_entries(projects, kind, limit, until))
        filter_entries = functools.partial(restrictions.filter_audit_entries, self.caller, self._gateway.catalog_cache)
        return (yield from audit_log.list_audit_entries(projects, kind, limit, until, filter_entries))

    def get_usage(self, project: str | None, days: int) -> Operation[list[audit_log.DailyUsage]]:
        projects = yield from self._resolve_projects(project)
        # A restricted token gets only its own usage, because the project's includes other skills.
        token_id = self.caller.id if self.caller.is_restricted else ""
        return (yield from audit_log.get_daily_usage(projects, days, token_id))

    def _resolve_projects(self, project: str | None) -> Operation[list[str]]:
        """Return the projects whose audit log the caller may read: all of them, or only `project`."""
        if not self.caller.has_permission("admin"):
            return [self.caller.project] if project in (None, self.caller.project) else []
        projects = {OPERATOR.project, audit_log.ANONYMOUS.project}
        projects.update(token.project for token in (yield from tokens.list_tokens()))
        return sorted(projects if project is None else projects & {project.lower()})


def _encode_input(value: Any) -> bytes | SkillqError:
    """Return `value` as JSON. JSON text from an HTTP body is not decoded, so its numbers keep every digit."""
    if not isinstance(value, msgspec.Raw):
        return encode_job_input(value)
    text = msgspec.json.format(value, indent=-1)
    if len(text) > MAX_INPUT_MB * MB:
        return SkillqError("TOO_LARGE", f"The input is larger than {MAX_INPUT_MB} MB. Send large data as a file.")
    try:
        json_decoding.check_depth(text)
    except json_decoding.NestingTooDeepError as error:
        return SkillqError("TOO_LARGE", f"The input cannot be sent: {error}.")
    return b"{}" if text == b"null" else text
