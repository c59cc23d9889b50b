"""Export the cluster overview as Prometheus metrics. `domain` is the only label whose values are not a fixed set."""

import itertools
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from skillq.analytics.outcome_stats import OutcomeStats
from skillq.jobs.blockers import BlockerReason
from skillq.monitoring.overview import Overview, get_bucket_counts
from skillq.results import FINAL_STATUSES
from skillq.storage.script_constants import HISTOGRAM_BOUNDS_S

# Metric name: (field of DomainStatus, help text).
_DOMAIN_GAUGES = {
    "skillq_queue_depth": ("depth", "Queued jobs, including those that a concurrency or rate limit delays"),
    "skillq_queue_oldest_age_seconds": ("oldest_s", "How long the oldest queued job has waited"),
    "skillq_jobs_running": ("running", "Jobs that workers are running"),
    "skillq_workers": ("workers", "Workers that are consuming"),
    "skillq_slots": ("slots", "Slots of the workers that are consuming"),
}
# Metric name: (the counter groups that it sums, help text).
_DOMAIN_HISTOGRAMS = {
    "skillq_job_wait_seconds": (("wait",), "Time from being queued to being claimed"),
    "skillq_job_run_seconds": (("success", "error"), "Run time of each job's last attempt"),
}


class MetricsCollector(Collector):
    """The metrics of one `get_overview` call. Only the domains in `overview` are exported."""

    def __init__(self, overview: Overview, stats_by_domain: Mapping[str, OutcomeStats]) -> None:
        self._overview = overview
        self._stats_by_domain = {domain.name: stats_by_domain[domain.name] for domain in overview.domains}

    def render_text(self) -> bytes:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._collect_domain_gauges()
        yield from self._collect_domain_counters()
        yield from self._collect_domain_histograms()
        yield from self._collect_cluster_gauges()

    def _collect_domain_gauges(self) -> Iterator[Metric]:
        for name, (field, help_text) in _DOMAIN_GAUGES.items():
            gauge = GaugeMetricFamily(name, help_text, labels=["domain"])
            for domain in self._overview.domains:
                gauge.add_metric([domain.name], domain[field])
            yield gauge

    def _collect_domain_counters(self) -> Iterator[Metric]:
        finished_jobs = CounterMetricFamily("skillq_jobs", "Jobs that have finished", labels=["domain", "status"])
        sandbox_starts = CounterMetricFamily("skillq_sandbox_starts", "Sandboxed calls", labels=["domain", "start"])
        for domain, stats in self._stats_by_domain.items():
            for status in FINAL_STATUSES:
                finished_jobs.add_metric([domain, status], sum(get_bucket_counts(stats, status)))
            for start in ("warm", "cold", "failed"):
                sandbox_starts.add_metric([domain, start], stats["sandbox"][start])
        yield finished_jobs
        yield sandbox_starts

    def _collect_domain_histograms(self) -> Iterator[Metric]:
        upper_bounds = [*(str(float(bound)) for bound in HISTOGRAM_BOUNDS_S), "+Inf"]
        for name, (groups, help_text) in _DOMAIN_HISTOGRAMS.items():
            histogram = HistogramMetricFamily(name, help_text, labels=["domain"])
            for domain, stats in self._stats_by_domain.items():
                counts_by_group = [get_bucket_counts(stats, group) for group in groups]
                bucket_counts = [sum(counts) for counts in zip(*counts_by_group, strict=True)]
                buckets = list(zip(upper_bounds, itertools.accumulate(bucket_counts), strict=True))
                total_s = sum(stats[group]["us"] for group in groups) / 1e6
                histogram.add_metric([domain], buckets, total_s)
            yield histogram

    def _collect_cluster_gauges(self) -> Iterator[Metric]:
        overview = self._overview
        stored_jobs = GaugeMetricFamily("skillq_jobs_stored", "Jobs that are stored in Redis", labels=["status"])
        for status, job_count in overview.jobs.items():
            stored_jobs.add_metric([status], job_count)
        yield stored_jobs

        stalled_jobs = GaugeMetricFamily("skillq_jobs_stalled", "Jobs that cannot proceed", labels=["reason"])
        stalls = overview.list_all_stalls()
        for reason in get_args(BlockerReason):
            stalled_jobs.add_metric([reason], sum(stall.job_count for stall in stalls if stall.reason == reason))
        yield stalled_jobs

        no_sandbox_count = sum(bool(worker.sandbox_problem) for worker in overview.workers)
        yield GaugeMetricFamily(
            "skillq_workers_without_sandbox", "Workers that cannot create a sandbox", no_sandbox_count
        )
        stalled_count = sum(bool(worker.problem) for worker in overview.workers)
        yield GaugeMetricFamily("skillq_workers_stalled", "Workers that are alive and not consuming", stalled_count)
        yield GaugeMetricFamily("skillq_redis_memory_bytes", "Memory that Redis uses", overview.redis_bytes)
        yield GaugeMetricFamily("skillq_redis_memory_max_bytes", "Redis's maxmemory, or 0", overview.redis_max_bytes)
