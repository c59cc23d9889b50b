"""Cluster-wide maintenance that every worker performs.

A sweep requeues the jobs of expired leases, releases delayed jobs and fires schedules. It also reports whether the
catalog or the policy has changed. The sweeper keeps this worker and its functions registered, too.
"""

import logging
import time
from pathlib import Path

from skillq.catalog import catalog_queries
from skillq.catalog.manifest import FUNCTIONS_SOURCE
from skillq.errors import format_suggestion
from skillq.gateway import schedules, stranded_jobs
from skillq.jobs import maintenance
from skillq.jobs.maintenance import SweepResult
from skillq.loaders.skill_collection import load_collection
from skillq.log_formatting import log_event
from skillq.releases import publishing
from skillq_workers.maintenance.webhook_sender import WebhookSender
from skillq_workers.sandboxed.runner import SandboxRunner
from skillq_workers.worker_context import WorkerContext

_REGISTRATION_INTERVAL_S = 2
_MAX_CONSECUTIVE_SWEEPS = 50
_MIN_STRANDED_CHECK_INTERVAL_S = 0.5
_MAX_STRANDED_CHECK_INTERVAL_S = 10
_STRANDED_CHECK_DUTY_CYCLE = 0.05


class Sweeper:
    def __init__(self, worker: WorkerContext, sandbox_runner: SandboxRunner) -> None:
        self._worker = worker
        self._sandbox_runner = sandbox_runner
        self._webhook_sender = WebhookSender(worker)
        self._is_first_sweep = True
        self._catalog_revision: bytes | None = None
        self._next_registration_at = 0.0
        self._next_stranded_check_at = 0.0

    def register_functions(self) -> publishing.PublishReport:
        """Publish the worker's functions. In local mode, the code on disk always replaces the published version."""
        worker = self._worker
        if worker.config.grants:
            self._check_grant_patterns()
        report = worker.transport.run(
            publishing.publish_skills(
                {FUNCTIONS_SOURCE: worker.fork_server.skill_collection},
                starting=not worker.is_local,
                replace=worker.is_local,
                take_over=worker.is_local,
                protect=not worker.is_local,
            )
        )
        for diagnostic in report.refused:
            log_event("function_refused", level=logging.ERROR, message=str(diagnostic))
        for diagnostic in report.warnings:
            log_event("function_warning", level=logging.WARNING, message=str(diagnostic))
        return report

    def run_once(self) -> None:
        worker = self._worker
        lease_s = worker.config.worker.lease_s
        self._sandbox_runner.trim_pool()
        for _ in range(_MAX_CONSECUTIVE_SWEEPS):
            sweep = worker.try_operation(maintenance.process_due_timers(lease_s=lease_s, is_first=self._is_first_sweep))
            if sweep is None:
                return
            self._is_first_sweep = False
            self._handle_sweep(sweep)
            if not sweep.has_more_due:
                break
        if time.monotonic() >= self._next_registration_at:
            self._next_registration_at = time.monotonic() + _REGISTRATION_INTERVAL_S
            self.register_worker(ttl_s=max(lease_s, 3 * _REGISTRATION_INTERVAL_S))

    def register_worker(self, ttl_s: float) -> None:
        """Record for `ttl_s` which domains and functions this worker serves. 0 removes the registration."""
        worker = self._worker
        are_functions_published = worker.try_operation(
            maintenance.register_worker(
                worker.name,
                worker.domains.current,
                worker.fork_server.digests,
                ttl_s=ttl_s,
                sandbox_problem=worker.sandbox_problem,
            )
        )
        if are_functions_published is False and ttl_s:
            # Redis has lost its data. Rejected functions were logged at startup, so the report is not needed.
            worker.try_operation(
                publishing.publish_skills({FUNCTIONS_SOURCE: worker.fork_server.skill_collection}, starting=True)
            )

    def resolve_stranded_jobs(self) -> None:
        """Move or fail queued jobs that no worker can run. A pass reads all of them, so the interval grows with it."""
        started_at = time.monotonic()
        if started_at < self._next_stranded_check_at:
            return
        self._worker.try_operation(stranded_jobs.resolve_stranded_jobs(self._worker.gateway))
        interval_s = (time.monotonic() - started_at) / _STRANDED_CHECK_DUTY_CYCLE
        interval_s = min(max(interval_s, _MIN_STRANDED_CHECK_INTERVAL_S), _MAX_STRANDED_CHECK_INTERVAL_S)
        self._next_stranded_check_at = started_at + interval_s

    def _check_grant_patterns(self) -> None:
        """Reject each function that a misspelt grant pattern would leave without its guards."""
        worker = self._worker
        published_names = worker.transport.run(catalog_queries.list_skill_names())
        # On a first start, the project's directory skills are not published yet.
        directory_skills = load_collection(worker.config.get_skill_directories(Path.cwd())).skills
        other_names = [*published_names, *(skill.manifest.name for skill in directory_skills)]
        worker.config.check_grant_patterns([worker.fork_server.skill_collection], other_names)

    def _handle_sweep(self, sweep: SweepResult) -> None:
        worker = self._worker
        worker.pending_maintenance = sweep.pending_maintenance
        if sweep.policy_version != worker.policy.current.version:
            worker.try_operation(worker.policy.reload_policy())
        if "webhooks" in sweep.pending_maintenance:
            self._webhook_sender.start_delivery_thread()
        for due_at_s, schedule_json in sweep.firings:
            failure = worker.try_operation(
                schedules.fire_schedule(worker.gateway, schedule_json, due_at_s, sweep.now_s)
            )
            if failure:
                schedule_key, error = failure
                log_event("schedule_failed", level=logging.WARNING, schedule=schedule_key, code=error.code)
        if sweep.catalog_revision != self._catalog_revision:
            self._handle_catalog_change(sweep.catalog_revision)

    def _handle_catalog_change(self, revision: bytes) -> None:
        worker = self._worker
        published_domains = worker.try_operation(catalog_queries.list_domains())
        if published_domains is None:
            return
        is_first_revision = self._catalog_revision is None
        self._catalog_revision = revision
        self._next_registration_at = 0
        worker.gateway.clear_validators()  # A function's policy can change while its digest stays the same.
        if worker.domains.follows_catalog:
            worker.domains.add_published_domains(published_domains)
        elif is_first_revision and published_domains:
            for domain in sorted({*worker.domains.current} - published_domains):
                message = f'Nothing is published in "{domain}".{format_suggestion(domain, published_domains)}'
                log_event("unknown_domain", level=logging.WARNING, message=message)
        self._sandbox_runner.installer.schedule_preinstall()
