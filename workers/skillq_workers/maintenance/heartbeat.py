"""Renew a worker's leases, store its jobs' progress, and record which jobs were cancelled or reassigned."""

from skillq.jobs import leases
from skillq_workers.worker_context import WorkerContext


class Heartbeat:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker

    def renew_leases(self) -> None:
        worker = self._worker
        leases_by_token = worker.leases.copy()
        if not leases_by_token:
            return
        progress_reports = [
            (token, job_id, lease.progress.pop(job_id))
            for token, lease in leases_by_token.items()
            for job_id in list(lease.progress)
        ]
        revoked_jobs = worker.try_operation(
            leases.renew_leases(leases_by_token, lease_s=worker.config.worker.lease_s, progress=progress_reports)
        )
        for token, job_id in revoked_jobs or ():
            leases_by_token[token].revoked_job_ids.add(job_id)
