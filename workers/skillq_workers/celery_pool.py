"""The pool class that Celery starts, resizes and stops. It delegates to a `WorkerController`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from celery import signals

from skillq import log_formatting
from skillq.config import Config
from skillq.errors import SkillqError
from skillq.limits import raise_open_file_limit
from skillq_workers import celery_app, celery_internals
from skillq_workers.controller import WorkerController
from skillq_workers.worker_context import WorkerContext


class SlotPool(celery_internals.BasePool):
    app: Any
    limit: int
    """The number of slots, which Celery calls the concurrency."""
    _controller: WorkerController | None = None

    def on_start(self) -> None:
        report_fd = os.environ.pop("SKILLQ_REPORT_FD", None)  # In local mode, the supervisor waits for a report here.
        raise_open_file_limit()
        log_formatting.configure_log_format()
        log_formatting.logger.setLevel(os.environ.get("SKILLQ_LOG", "INFO"))
        try:
            worker = self._create_context(is_local=bool(report_fd))
            self._controller = WorkerController(worker)
            report = self._controller.start(self.limit)
        except SkillqError as error:
            if self._controller:
                self._controller.worker.scratch.close()
            print(f"skillq: {error}", file=sys.__stderr__)
            raise SystemExit(1) from None
        self.app.amqp.domains = worker.domains
        celery_internals.install_hooks(lambda job_ids: celery_app.cancel_jobs(self.app, job_ids))
        signals.worker_shutting_down.connect(lambda **_: worker.begin_shutdown(), weak=False)
        if report_fd:
            with open(int(report_fd), "w") as pipe:
                print(json.dumps(report._asdict()), file=pipe)

    def on_stop(self) -> None:
        """Warm shutdown: running jobs get the drain time to finish."""
        if self._controller:
            self._controller.stop()

    def on_terminate(self) -> None:
        """Cold shutdown: running jobs are interrupted at once."""
        if self._controller:
            self._controller.worker.interrupt_jobs()
            self._controller.stop()

    def grow(self, n: int = 1) -> None:
        self._set_slot_count(self.limit + n)

    def shrink(self, n: int = 1) -> None:
        if n >= self.limit:
            raise ValueError("A worker keeps at least one slot. Use cancel_consumer to pause it.")
        self._set_slot_count(self.limit - n)

    def _create_context(self, is_local: bool) -> WorkerContext:
        worker = WorkerContext(
            name=celery_internals.get_node_name(self),
            redis_config=self.app.redis_config,
            config=Config.load(Path.cwd()),
            domains=celery_internals.get_selected_domains(self.app),
            is_local=is_local,
        )
        # Celery's own autoscaler follows the number of prefetched messages, which is always zero here.
        if autoscale_range := os.environ.pop("SKILLQ_AUTOSCALE", None):
            min_slots, max_slots = map(int, autoscale_range.split(","))
            worker.autoscale_range = min_slots, max_slots
        return worker

    def _set_slot_count(self, slot_count: int) -> None:
        assert self._controller is not None
        self.limit = slot_count
        self._controller.resize_slots(slot_count)
