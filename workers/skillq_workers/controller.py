"""Start, resize and stop a worker's threads: the slots, the workflow runner, and one for each periodic task."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from skillq.auth import projects
from skillq.errors import SkillqError
from skillq.files import blob_store, relocation
from skillq.local.processes import WorkerStartReport
from skillq.log_formatting import log_event, log_exception
from skillq.storage import health
from skillq_workers.functions.async_runner_pool import AsyncRunnerPool
from skillq_workers.maintenance import sandbox_check
from skillq_workers.maintenance.analytics_runner import AnalyticsRunner
from skillq_workers.maintenance.heartbeat import Heartbeat
from skillq_workers.maintenance.span_exporter import SpanExporter
from skillq_workers.maintenance.status_reporter import StatusReporter
from skillq_workers.maintenance.sweeper import Sweeper
from skillq_workers.sandboxed.runner import SandboxRunner
from skillq_workers.slots.nested_call_slot import NestedCallDispatcher
from skillq_workers.slots.short_job_slot import ShortJobSlot
from skillq_workers.slots.slot import SharedRunners, Slot
from skillq_workers.worker_context import WorkerContext
from skillq_workers.workflow_runner import WorkflowRunner

_PERIODIC_TASK_INTERVAL_S = 0.2
_REDIS_START_TIMEOUT_S = 10


class WorkerController:
    def __init__(self, worker: WorkerContext) -> None:
        self.worker = worker
        self._runners = SharedRunners(
            sandbox=SandboxRunner(worker), workflow=WorkflowRunner(worker), async_pool=AsyncRunnerPool(worker)
        )
        self._sweeper = Sweeper(worker, self._runners.sandbox)
        self._span_exporter = SpanExporter(worker)
        self._status_reporter = StatusReporter(worker, self.list_active_slots, self.resize_slots)
        self._slots: list[Slot] = []
        self._slots_lock = threading.Lock()
        self._short_job_slot = ShortJobSlot(
            worker, self._runners, NestedCallDispatcher(worker, self._runners), self.list_active_slots
        )
        self._periodic_threads: list[threading.Thread] = []
        self._stopped = threading.Event()

    def start(self, slot_count: int) -> WorkerStartReport:
        """Register the worker's settings and functions in Redis, and start all threads, with `slot_count` slots."""
        worker = self.worker
        self._wait_for_redis()
        self._store_settings()
        with ThreadPoolExecutor(max_workers=1) as executor:
            self_test = executor.submit(sandbox_check.run_self_test, worker)
            worker.fork_server.start()
            self_test.result()
        publish_report = self._sweeper.register_functions()
        self._sweeper.run_once()
        self._span_exporter.export_spans()
        self._runners.workflow.start()
        self.resize_slots(slot_count)
        self._short_job_slot.start()
        self._status_reporter.run_once()
        self._start_periodic_tasks()
        log_event(
            "ready",
            worker=worker.name,
            slots=slot_count,
            domains="all" if worker.domains.follows_catalog else ",".join(worker.domains.current),
            redis=worker.transport.config.display_url,
        )
        return WorkerStartReport(
            functions=[skill.name for skill in publish_report.skills],
            problems=[str(diagnostic) for diagnostic in publish_report.refused],
            files=worker.fork_server.source_files,
        )

    def list_active_slots(self) -> list[Slot]:
        return [slot for slot in self._slots if slot.is_alive() and not slot.is_retired]

    def resize_slots(self, slot_count: int) -> None:
        """Start or retire slots until `slot_count` are active. Idle ones retire first; a busy one finishes its job."""
        with self._slots_lock:
            self._slots = [slot for slot in self._slots if slot.is_alive()]
            active_slots = sorted(self.list_active_slots(), key=lambda slot: not slot.is_busy)
            for slot in active_slots[slot_count:]:
                slot.is_retired = True
            for _ in range(slot_count - len(active_slots)):
                slot = Slot(self.worker, self._runners, NestedCallDispatcher(self.worker, self._runners))
                self._slots.append(slot)
                slot.start()
            self.worker.slot_count = len(self._slots)
            if slot_count < len(active_slots):
                self.worker.wake_slots()

    def stop(self) -> None:
        """Let running jobs finish within the drain time, requeue the others, and release all resources."""
        if self._stopped.is_set():
            return
        worker = self.worker
        worker.begin_shutdown()
        log_event("draining", running=len(worker.leases), for_s=worker.config.worker.drain_s)
        worker.wake_slots()
        for thread in (*self._slots, self._short_job_slot, self._runners.workflow):
            if thread.is_alive():
                thread.join()
        self._runners.async_pool.join()
        self._stopped.set()
        for thread in self._periodic_threads:
            thread.join()
        self._span_exporter.export_spans()
        self._sweeper.register_worker(ttl_s=0)
        self._status_reporter.send_report(ttl_s=0)
        self._runners.sandbox.close()
        worker.fork_server.close()
        worker.scratch.close()
        worker.transport.close()

    def _wait_for_redis(self) -> None:
        """Wait until Redis answers and passes the configuration checks. Raise after `_REDIS_START_TIMEOUT_S`."""
        deadline = time.monotonic() + _REDIS_START_TIMEOUT_S
        while True:
            try:
                redis_info = self.worker.transport.run(health.check_redis())
                break
            except SkillqError as error:
                if not error.retryable or time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        if redis_info["aof_enabled"] != "1":
            message = "Redis loses jobs when it restarts. Set `appendonly yes`."
            log_event("no_aof", level=logging.WARNING, message=message)

    def _store_settings(self) -> None:
        """Store the parts of skillq.toml that apply to the whole cluster: policy, grant patterns and file store."""
        worker = self.worker
        config = worker.config
        run_operation = worker.transport.run
        run_operation(worker.policy.store_stated_settings(worker.is_local))
        granted_patterns = [pattern for pattern, grant in config.grants.items() if grant.network or grant.secrets]
        run_operation(projects.register_granted_patterns(granted_patterns))
        if url := config.files.url or os.environ.get("SKILLQ_FILES_URL"):
            store_url = run_operation(blob_store.configure_file_store(url, config.files.above_mb, worker.is_local))
            if worker.is_local:
                run_operation(relocation.relocate_blobs(store_url, Path.cwd()))

    def _start_periodic_tasks(self) -> None:
        """Give each task a thread of its own, so that no other task can delay a heartbeat."""
        for task in (
            Heartbeat(self.worker).renew_leases,
            self._sweeper.run_once,
            self._status_reporter.run_once,
            AnalyticsRunner(self.worker).run_once,
            self._delete_unreferenced_blobs,
            self._sweeper.resolve_stranded_jobs,
            sandbox_check.SandboxRecheck(self.worker).run_once,
            self._span_exporter.export_spans,
        ):
            thread = threading.Thread(target=self._repeat_task, args=[task], daemon=True)
            self._periodic_threads.append(thread)
            thread.start()

    def _delete_unreferenced_blobs(self) -> None:
        if "blobs" in self.worker.pending_maintenance:
            self.worker.try_operation(blob_store.delete_unreferenced_blobs())

    def _repeat_task(self, task: Callable[[], None]) -> None:
        while not self._stopped.wait(_PERIODIC_TASK_INTERVAL_S):
            try:
                task()
            except Exception:
                log_exception("tick_failed")
