"""Read the backlog, throughput and workers of every domain, and list the jobs that await approval."""

import itertools
from datetime import datetime
from typing import NamedTuple

import msgspec

from skillq.analytics.outcome_stats import OutcomeStats
from skillq.errors import SkillqError
from skillq.jobs import job_queries
from skillq.monitoring.stalls import Stall, find_stalls
from skillq.monitoring.worker_status import WorkerReport
from skillq.results import JobInfo, Record
from skillq.storage.operations import Operation, ScriptCall
from skillq.storage.script_constants import HISTOGRAM_BOUNDS_S

MAX_METRIC_SAMPLES = 360
"""The number of samples that queue_metrics.lua keeps. It takes one every 5 seconds."""
_RATE_WINDOW_S = 60
_LONG_WAIT_S = 300

_MetricSample = tuple[int, dict[str, tuple[int, int, int]]]
"""The time in microseconds, and for each domain its queue depth and its total successes and errors."""


class Series(Record):
    """A domain's recent metrics. Each list has one value for each of `Overview.times`."""

    depth: list[int] = []
    success_per_s: list[float] = []
    error_per_s: list[float] = []


class DomainStatus(Record):
    name: str
    depth: int
    """The number of queued jobs, including those that a concurrency or rate limit delays."""
    oldest_s: float
    """How long the oldest queued job has waited."""
    running: int
    workers: int
    """The number of workers that are consuming this domain."""
    slots: int
    success: int
    error: int
    """Like `success`, the total since the domain was created."""
    success_per_s: float
    error_per_s: float
    """Like `success_per_s`, the mean over the last minute."""
    series: Series
    stalls: list[Stall] = []

    @property
    def is_unserved(self) -> bool:
        """Whether the domain has queued jobs and no worker."""
        return bool(self.depth and not self.workers)


class Overview(Record):
    domains: list[DomainStatus]
    times: list[datetime]
    workers: list[WorkerReport]
    jobs: dict[str, int]
    """The number of stored jobs, by status."""
    redis_bytes: int
    redis_max_bytes: int
    """Redis's `maxmemory`. 0 if it has no limit."""
    approvals: int = 0
    """The number of jobs that await approval, among the 2,000 jobs that have waited longest."""
    stalls: list[Stall] = []
    """The stalls that belong to no domain."""

    def list_all_stalls(self) -> list[Stall]:
        return [*self.stalls, *(stall for domain in self.domains for stall in domain.stalls)]


class _DomainCounters(NamedTuple):
    name: str
    depth: int
    oldest_queued_us: int
    stats: OutcomeStats


class _ClusterSnapshot(NamedTuple):
    now_us: int
    domains: list[_DomainCounters]
    workers: list[WorkerReport]
    samples: list[_MetricSample]
    used_bytes: int
    max_bytes: int


class _DomainSample(NamedTuple):
    time_us: int
    depth: int
    success_count: int
    error_count: int


def get_overview(
    sample_count: int, project: str = "", *, detailed: bool = False
) -> Operation[tuple[Overview, dict[str, OutcomeStats]]]:
    """Return the overview, with series from the last `sample_count` samples, and each domain's raw counters.

    With `project`, `jobs` and `approvals` count only its jobs. With `detailed`, stalls name skills and workers.
    """
    snapshot = yield from _get_cluster_snapshot(sample_count)
    domains = [_build_domain_status(counters, snapshot) for counters in snapshot.domains]
    job_counts = yield from job_queries.count_jobs(project)
    del job_counts["schedules"]
    approval_ids, _ = yield from _list_pending_approval_ids(project, after_us=0, limit=0)
    open_counts = {domain.name: domain.depth + domain.running for domain in domains}
    long_wait_counts = {domain.name: domain.depth for domain in domains if domain.oldest_s > _LONG_WAIT_S}
    stalls = yield from find_stalls(snapshot.workers, open_counts, long_wait_counts, detailed=detailed)
    for domain in domains:
        domain.stalls = [stall for stall in stalls if stall.domain == domain.name]
    overview = Overview(
        domains=domains,
        # A rate needs two samples, so the first sample has no point of its own.
        times=[job_queries.parse_microseconds(time_us) for time_us, _ in snapshot.samples[1:]],
        workers=snapshot.workers,
        jobs=job_counts,
        redis_bytes=snapshot.used_bytes,
        redis_max_bytes=snapshot.max_bytes,
        approvals=len(approval_ids),
        stalls=[stall for stall in stalls if not stall.domain],
    )
    return overview, {counters.name: counters.stats for counters in snapshot.domains}


def list_pending_approvals(project: str, after_us: int, limit: int) -> Operation[tuple[list[JobInfo], str | None]]:
    """Return up to `limit` jobs that await approval since after `after_us`, oldest first, and the next `after_us`.

    An empty `project` selects all projects. The cursor is None on the last page.
    """
    job_ids, cursor = yield from _list_pending_approval_ids(project, after_us=after_us, limit=limit)
    jobs = []
    for job_id in job_ids:
        try:
            jobs.append((yield from job_queries.get_job_info(job_id)))
        except SkillqError as error:
            if error.code != "JOB_NOT_FOUND":
                raise
    return [job for job in jobs if job.needs_approval], cursor


def get_bucket_counts(stats: OutcomeStats, group: str) -> list[int]:
    """Return a domain's count for each of `HISTOGRAM_BOUNDS_S` in `group`, and then the count above the last bound."""
    return [stats[group][str(bucket)] for bucket in range(1, len(HISTOGRAM_BOUNDS_S) + 2)]


def _get_cluster_snapshot(sample_count: int) -> Operation[_ClusterSnapshot]:
    """Read the cluster in one script call. Domains and workers are sorted by name, and expired reports are omitted."""
    now_us, domain_rows, report_jsons, sample_jsons, used_bytes, max_bytes = yield ScriptCall(
        "get_cluster_overview", [sample_count]
    )
    reports = [msgspec.json.decode(report_json) for report_json in report_jsons]
    workers = [msgspec.convert(report, WorkerReport) for report in reports if report["until_us"] > int(now_us)]
    return _ClusterSnapshot(
        now_us=int(now_us),
        domains=[
            _DomainCounters(
                name=name.decode(), depth=depth, oldest_queued_us=int(oldest_us), stats=OutcomeStats(counters)
            )
            for name, depth, oldest_us, counters in sorted(domain_rows)
        ],
        workers=sorted(workers, key=lambda worker: worker.name),
        samples=[msgspec.json.decode(sample_json, type=_MetricSample) for sample_json in sample_jsons],
        used_bytes=int(used_bytes),
        max_bytes=int(max_bytes),
    )


def _list_pending_approval_ids(project: str, *, after_us: int, limit: int) -> Operation[tuple[list[str], str | None]]:
    """Return the job ids and the cursor. A `limit` of 0 returns all that one script call scans."""
    cursor, job_ids = yield ScriptCall("list_pending_approvals", [project, after_us, limit])
    return [job_id.decode() for job_id in job_ids], cursor.decode() or None


def _build_domain_status(counters: _DomainCounters, snapshot: _ClusterSnapshot) -> DomainStatus:
    name = counters.name
    samples = [_DomainSample(time_us, *domains.get(name, (0, 0, 0))) for time_us, domains in snapshot.samples]
    series = Series()
    for earlier, later in itertools.pairwise(samples):
        success_per_s, error_per_s = _compute_rates(earlier, later)
        series.depth.append(later.depth)
        series.success_per_s.append(success_per_s)
        series.error_per_s.append(error_per_s)

    current = _DomainSample(
        time_us=snapshot.now_us,
        depth=counters.depth,
        success_count=sum(get_bucket_counts(counters.stats, "success")),
        error_count=sum(get_bucket_counts(counters.stats, "error")),
    )
    window_start_us = snapshot.now_us - _RATE_WINDOW_S * 1_000_000
    window_start = next((sample for sample in samples if sample.time_us >= window_start_us), current)
    success_per_s, error_per_s = _compute_rates(window_start, current)
    consumers = [worker for worker in snapshot.workers if name in worker.domains and not worker.problem]
    return DomainStatus(
        name=name,
        depth=counters.depth,
        oldest_s=round(max(snapshot.now_us - counters.oldest_queued_us, 0) / 1e6, 3),
        running=sum(worker.running.get(name, 0) for worker in snapshot.workers),
        workers=len(consumers),
        slots=sum(worker.slots for worker in consumers),
        success=current.success_count,
        error=current.error_count,
        success_per_s=success_per_s,
        error_per_s=error_per_s,
        series=series,
    )


def _compute_rates(earlier: _DomainSample, later: _DomainSample) -> tuple[float, float]:
    """Return the successes and the errors per second between two samples, over an interval of at least one second."""
    elapsed_s = max((later.time_us - earlier.time_us) / 1e6, 1)
    success_count = max(later.success_count - earlier.success_count, 0)
    error_count = max(later.error_count - earlier.error_count, 0)
    return round(success_count / elapsed_s, 3), round(error_count / elapsed_s, 3)
