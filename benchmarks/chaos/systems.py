"""The systems under test: skillq and stock Celery."""

import contextlib
import sys
from pathlib import Path
from typing import Any

import redis
from celery import Celery

import skillq
from benchmarks import celery_baseline
from tests.harness import SKILLQ, Cluster, Process

HERE = Path(__file__).parent
SLOTS = "2"

Outcome = tuple[str, Any]
"""A final status, and the data or the error code."""


class SkillqSystem:
    def __init__(self, cluster: Cluster, lease_s: float) -> None:
        self.cluster, self.client = cluster, cluster.client
        cluster.write_config(f"[worker]\nlease_s = {lease_s}\ndrain_s = 1", HERE / "work.py")
        cluster.add_skill(
            "boxed", "import os, time\ndef run(label, seconds=0): time.sleep(seconds); return os.urandom(8).hex()"
        )
        assert cluster.run_cli("publish").returncode == 0
        self.worker_argv = [*SKILLQ, "worker", "--concurrency", SLOTS]
        self.variables: dict[str, Any] = {}

    def submit_job(self, kind: str, label: str, seconds: float) -> str | None:
        """Return the job id, or None if the submission was rejected."""
        try:
            return self.client.submit(kind, {"label": label, "seconds": seconds}).id
        except skillq.SkillqError as error:
            assert error.retryable, error
            return None

    def get_outcome(self, job_id: str) -> Outcome | None:
        try:
            result = self.client.job(job_id).result(timeout=0)
        except skillq.SkillqError as error:
            return ("missing", None) if error.code == "JOB_NOT_FOUND" else None
        return (result.status, result.error.code if result.error else result.data) if result.final else None

    def cancel_job(self, job_id: str) -> None:
        with contextlib.suppress(skillq.SkillqError):
            self.client.job(job_id).cancel()

    def kill_worker(self, worker: Process) -> None:
        worker.kill()  # Its descendants must exit by themselves.


def create_celery_app(url: str, visibility_s: float) -> Celery:
    """Create an app with every setting that Celery's manual offers against task loss."""
    return celery_baseline.make_app(
        url,
        task_reject_on_worker_lost=True,
        worker_prefetch_multiplier=1,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        result_backend_always_retry=True,
        worker_cancel_long_running_tasks_on_connection_loss=True,
        broker_transport_options={"visibility_timeout": visibility_s},
    )


class CelerySystem:
    def __init__(self, cluster: Cluster, visibility_s: float) -> None:
        self.cluster, self._app = cluster, create_celery_app(cluster.url, visibility_s)
        self.worker_argv = [sys.executable, "-m", "celery", "-A", "benchmarks.chaos.work:app", "worker", "-c", SLOTS]
        self.worker_argv += ["--without-gossip", "--without-mingle"]
        self.variables = {"STOCK_URL": cluster.url, "STOCK_VISIBILITY_S": visibility_s, "PYTHONPATH": HERE.parents[1]}

    def submit_job(self, kind: str, label: str, seconds: float) -> str | None:
        try:
            self._app.send_task("work", [label, seconds], task_id=label)
        except Exception:
            return None
        return label

    def get_outcome(self, job_id: str) -> Outcome | None:
        try:
            meta = self._app.backend.get_task_meta(job_id, cache=False)
        except redis.RedisError:
            return None
        if meta["status"] not in ("SUCCESS", "FAILURE", "REVOKED"):
            return None
        return ("success", meta["result"]) if meta["status"] == "SUCCESS" else ("error", meta["status"])

    def kill_worker(self, worker: Process) -> None:
        for process in worker.list_process_tree():  # Simulate a host failure; its children would survive otherwise.
            process.kill()
        worker.kill()


System = SkillqSystem | CelerySystem
