"""Turn the attempts of a claim into jobs that can run: check grants, approval and durability, and load input files."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

from skillq.catalog.manifest import PROJECT_SOURCE_PREFIX
from skillq.errors import SkillqError
from skillq.files.file_content import Content
from skillq.gateway.skill_validator import SkillValidator
from skillq.jobs import job_files, leases
from skillq.jobs.leases import Attempt, AttemptResult
from skillq.log_formatting import log_event
from skillq.storage import health
from skillq_workers.execution import result_commit
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.skill_calls import SkillCallHandler
from skillq_workers.worker_context import Lease, WorkerContext


class _SkillVersion(NamedTuple):
    """What all jobs of one skill version in one claim have in common."""

    validator: SkillValidator
    has_grants: bool
    needs_approval: bool


class JobPreparer:
    def __init__(
        self, worker: WorkerContext, set_call_depth: Callable[[int], None], must_requeue_jobs: Callable[[], bool]
    ) -> None:
        """`set_call_depth` is passed to each job's `SkillCallHandler`. While `must_requeue_jobs`, no job starts."""
        self._worker = worker
        self._set_call_depth = set_call_depth
        self._must_requeue_jobs = must_requeue_jobs

    def prepare_jobs(self, lease: Lease, attempts: list[Attempt]) -> tuple[list[ClaimedJob], list[AttemptResult]]:
        """Return the jobs that can start, and a result for each of the other `attempts`."""
        jobs: list[ClaimedJob] = []
        results: list[AttemptResult] = []
        versions: dict[str, _SkillVersion] = {}  # A claim is atomic, so all its attempts have one policy version.
        for attempt in attempts:
            version = versions.get(attempt.digest)
            try:
                if version is None:
                    version = versions[attempt.digest] = self._load_version(attempt)
                job = ClaimedJob(attempt, version.validator)
                if result := self._prepare_job(lease, job, version):
                    results.append(result)
                else:
                    jobs.append(job)
            except SkillqError as error:
                domain = version.validator.manifest.domain if version else ""
                results.append(result_commit.handle_worker_error(self._worker, attempt, error, domain))
        if self._must_requeue_jobs():
            return [], [*results, *(AttemptResult(job.job_id, "unstarted") for job in jobs)]
        return jobs, results

    def _load_version(self, attempt: Attempt) -> _SkillVersion:
        worker = self._worker
        validator = worker.run_with_retry(lambda: worker.gateway.get_validator(attempt.digest))
        manifest = validator.manifest
        needs_approval = worker.requires_approval(manifest.name, attempt.policy_version.decode())
        grant = worker.config.get_grant(manifest.name) if worker.config.grants else None
        has_grants = grant is not None and bool(grant.network or grant.secrets)
        if has_grants and manifest.source.startswith(PROJECT_SOURCE_PREFIX):
            raise SkillqError("FORBIDDEN", f"{manifest.name} has grants, so only the operator may publish it.")
        return _SkillVersion(validator=validator, has_grants=has_grants, needs_approval=needs_approval)

    def _prepare_job(self, lease: Lease, job: ClaimedJob, version: _SkillVersion) -> AttemptResult | None:
        """Complete `job` so that it can run. Return a result if it must not start."""
        worker = self._worker
        attempt = job.attempt
        if job.manifest.calls:
            job.calls = SkillCallHandler(worker, lease, job, self._set_call_depth)
        if attempt.inherited and (version.has_grants or version.needs_approval):
            job.remove_inherited_fields()
        if version.needs_approval and not attempt.approved:
            return AttemptResult(job.job_id, "unconfirmed")
        if attempt.file_count:
            job.files = self._load_input_files(job.job_id)
        if job.manifest.at_most_once:
            if not self._make_claim_durable(lease, job.manifest.domain):
                return AttemptResult(job.job_id, "unstarted")
            if worker.transport.run(leases.was_restored(job.job_id)):
                reason = b"Redis restarted from a snapshot, which may predate a start."
                return AttemptResult(job.job_id, "crashed", reason)
        return None

    def _load_input_files(self, job_id: str) -> Mapping[str, Content]:
        return self._worker.run_with_retry(lambda: job_files.get_input_files(job_id))

    def _make_claim_durable(self, lease: Lease, domain: str) -> bool:
        """Wait until the claim would survive a restart or a failover of Redis. Return False if that is not certain."""
        worker = self._worker
        transport = worker.transport
        if not transport.run(health.wait_until_durable(can_fail_over=bool(transport.config.sentinels))):
            message = "An at_most_once job cannot start, because Redis or a replica did not confirm a write in time."
            log_event("claim_not_durable", level=logging.WARNING, message=message)
            worker.record_domain_problem(domain, message)
            return False
        # If Redis has restarted or failed over meanwhile, the durable data may not include the claim.
        revoked_jobs = transport.run(leases.renew_leases([lease.token], lease_s=worker.config.worker.lease_s))
        return not revoked_jobs
