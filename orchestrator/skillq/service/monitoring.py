"""`MonitoringService`: the read-only views behind the console and the metrics, limited to what the caller may see."""

from collections import Counter

import msgspec

from skillq.analytics.outcome_stats import OutcomeStats
from skillq.auth.principal import Permission
from skillq.catalog import catalog_queries
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.jobs import job_queries
from skillq.monitoring import overview
from skillq.monitoring.overview import DomainStatus, Overview
from skillq.releases import canary_analysis
from skillq.results import JobInfo
from skillq.service import restrictions
from skillq.service.base import ServiceBase
from skillq.service.protocol import SearchQuery
from skillq.service.service import Service
from skillq.settings import Settings
from skillq.storage.keys import JOB_PREFIX
from skillq.storage.operations import HashRead, Operation
from skillq.workflows import visualization

_SAMPLES_PER_MINUTE = 13
"""Metric samples are about 5 s apart, so this many span a minute."""
_APPROVAL_PAGE_SIZE = 100
_MAX_APPROVAL_PAGES = 20
_MAX_SEARCH_HITS = 200
_MAX_DESCRIPTION_LENGTH = 300


class TokenInfo(msgspec.Struct):
    """The caller's identity and permissions."""

    project: str
    name: str
    rights: list[Permission]
    flower_url: str


class SkillSummary(msgspec.Struct):
    """A skill without its schemas."""

    name: str
    icon: str
    version: str
    kind: str
    domain: str
    description: str
    tags: list[str]
    canary_percent: float | None


class CatalogPage(msgspec.Struct):
    """One page of skills. `total` counts the matches of all pages, and `domains` all visible skills by domain."""

    skills: list[SkillSummary]
    total: int
    domains: dict[str, int]


class ReleasePermission(msgspec.Struct):
    """Whether the caller may promote a skill and roll it back, and the reason if it may not."""

    may_release: bool
    reason: str = msgspec.field(default="", name="obstacle")


class MonitoringService(ServiceBase):
    def get_token_info(self) -> TokenInfo:
        """Return the caller's identity, and the URL of Flower for the console to link to."""
        caller = self.caller
        flower_url = Settings.load().flower_url
        return TokenInfo(project=caller.project, name=caller.name, rights=caller.rights, flower_url=flower_url)

    def get_overview(self, sample_count: int) -> Operation[Overview]:
        """Return the cluster's state with `sample_count` metric samples. Only an admin gets the workers."""
        summary, _ = yield from self._read_overview(sample_count, restrictions.get_project_scope(self.caller))
        return summary if self.caller.has_permission("admin") else msgspec.structs.replace(summary, workers=[])

    def get_domain_status(self, name: str) -> Operation[DomainStatus]:
        """Return the backlog and the throughput of the domain `name` over the last minute."""
        summary = yield from self.get_overview(_SAMPLES_PER_MINUTE)
        for domain in summary.domains:
            if domain.name == name.lower():
                return domain
        raise SkillqError("SKILL_NOT_FOUND", f'Nothing is published in the domain "{name:.200}".')

    def get_metrics(self) -> Operation[tuple[Overview, dict[str, OutcomeStats]]]:
        """Return the overview and each domain's statistics. They cover all projects unless the caller is restricted."""
        project = restrictions.get_project_scope(self.caller) if self.caller.is_restricted else ""
        return self._read_overview(1, project)

    def list_approvals(self, after_us: int, limit: int) -> Operation[tuple[list[JobInfo], str | None]]:
        """Return up to `limit` jobs that requested approval after `after_us`, oldest first, and the next cursor."""
        project = restrictions.get_project_scope(self.caller)
        if not self.caller.is_restricted:
            return (yield from overview.list_pending_approvals(project, after_us, limit))
        jobs: list[JobInfo] = []
        for _ in range(_MAX_APPROVAL_PAGES):
            page, cursor = yield from overview.list_pending_approvals(project, after_us, _APPROVAL_PAGE_SIZE)
            visible_ids = yield from restrictions.filter_job_ids(self.caller, [job.job_id for job in page])
            jobs += [job for job in page if job.job_id in visible_ids]
            if len(jobs) > limit:
                return jobs[:limit], str(job_queries.to_microseconds(jobs[limit - 1].changed_at))
            if cursor is None:
                break
            after_us = int(cursor)
        return jobs, cursor

    def get_catalog_page(self, search_text: str, domain: str, offset: int, limit: int) -> Operation[CatalogPage]:
        """Return a page of the skills in `domain` ("" for all), ranked for `search_text` or else sorted by name."""
        visible_skills = yield from self._list_visible_skills()
        skills = [skill for skill in visible_skills if domain.lower() in ("", skill.domain)]
        if search_text := search_text.strip():
            skills = yield from self._rank_skills(skills, search_text, domain)
        canaries = yield from canary_analysis.list_canaries()
        canary_percents = {canary.name: canary.record.percent for canary in canaries}
        return CatalogPage(
            skills=[
                _summarize_skill(skill, canary_percents.get(skill.name)) for skill in skills[offset : offset + limit]
            ],
            total=len(skills),
            domains=dict(Counter(skill.domain for skill in visible_skills)),
        )

    def get_release_permission(self, reference: str) -> Operation[ReleasePermission]:
        """Return whether the caller may promote and roll back the skill. Raise if it may not even see the skill."""
        yield from self._find_visible_skill(reference)
        try:
            yield from self._authorize_release(reference)
        except SkillqError as error:
            if error.code != "FORBIDDEN":
                raise
            return ReleasePermission(may_release=False, reason=error.message)
        return ReleasePermission(may_release=True)

    def get_skill_graph(self, reference: str) -> Operation[visualization.Graph]:
        """Return the step graph of a workflow. It is empty for any other skill."""
        return _build_graph((yield from self._find_visible_skill(reference)))

    def get_job_graph(self, job_id: str) -> Operation[visualization.Graph]:
        """Return the step graph of the version that the job runs."""
        yield from self._run_if_visible(job_id, job_queries.get_job_info(job_id))  # Raises if the job does not exist.
        digest = yield HashRead(JOB_PREFIX + job_id, "digest")
        return _build_graph((yield from catalog_queries.get_manifest((digest or b"").decode())))

    def _read_overview(self, sample_count: int, project: str) -> Operation[tuple[Overview, dict[str, OutcomeStats]]]:
        """Read the overview with the job counts of `project` ("" for all), and apply the caller's restrictions."""
        caller = self.caller
        is_detailed = caller.has_permission("admin") and not caller.is_restricted
        summary, stats_by_domain = yield from overview.get_overview(sample_count, project, detailed=is_detailed)
        if caller.is_restricted:
            allowed_domains = {skill.domain for skill in (yield from self._list_visible_skills())}
            summary.domains = [domain for domain in summary.domains if domain.name in allowed_domains]
            summary.approvals = 0
            for status in [status for status, job_count in summary.jobs.items() if job_count]:
                job_count, approval_count = yield from restrictions.count_visible_jobs(caller, status, project)
                summary.jobs[status] = job_count
                summary.approvals += approval_count
        return summary, stats_by_domain

    def _rank_skills(self, skills: list[Manifest], search_text: str, domain: str) -> Operation[list[Manifest]]:
        """Return the `skills` whose name contains `search_text`, followed by those that the search finds."""
        query = SearchQuery(text=search_text, limit=_MAX_SEARCH_HITS, domains=[domain] if domain else [])
        hits = yield from Service(self._cache, self.caller).search_skills(query)
        skills_by_name = {skill.name: skill for skill in skills}
        names = [name for name in skills_by_name if search_text.lower() in name.lower()]
        names += [hit.name for hit in hits if hit.name in skills_by_name]
        return [skills_by_name[name] for name in dict.fromkeys(names)]


def _summarize_skill(skill: Manifest, canary_percent: float | None) -> SkillSummary:
    return SkillSummary(
        name=skill.name,
        icon=skill.icon,
        version=skill.version,
        kind=skill.kind,
        domain=skill.domain,
        description=skill.description[:_MAX_DESCRIPTION_LENGTH],
        tags=skill.tags,
        canary_percent=canary_percent,
    )


def _build_graph(skill: Manifest) -> visualization.Graph:
    return visualization.build_graph(skill.flow) if skill.flow else visualization.Graph([], [])
