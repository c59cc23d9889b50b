"""Every use of Celery's private Python API. tests/workers/test_celery.py fails when that API changes."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

from celery.app.amqp import AMQP
from celery.concurrency.base import BasePool
from celery.worker import control as _control
from celery.worker import state as _state
from kombu import Queue

from skillq_workers.domain_subscription import DomainSubscription
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.worker_context import WorkerContext

__all__ = ["BasePool"]

# Celery's type stubs omit the members that are used here.
_worker_state: Any = _state
_worker_control: Any = _control

_QUEUE_PREFIX = "skillq."
_state_lock = threading.Lock()  # Serializes the slots' updates of Celery's counters.


def get_queue_name(domain: str) -> str:
    return _QUEUE_PREFIX + domain


def get_queue_domain(queue_name: str) -> str:
    return queue_name.removeprefix(_QUEUE_PREFIX).lower()


def get_node_name(pool: Any) -> str:
    """Return the name of the worker that owns `pool`, such as `celery@host`."""
    node_name: str = pool.options["initargs"][1]
    return node_name


def get_selected_domains(app: Any) -> set[str] | None:
    """Return the domains of the worker's -Q option, or None if the option is absent."""
    queue_names = app.amqp.queues._consume_from
    return None if queue_names is None else {*map(get_queue_domain, queue_names)}


class Amqp(AMQP):
    """Makes Celery use a `_ConsumerStub` instead of a kombu consumer."""

    domains: DomainSubscription

    def TaskConsumer(self, *args: Any, **kwargs: Any) -> Any:
        return _ConsumerStub(self.domains)


class _ConsumerStub:
    """Consumes nothing, and applies Celery's add_consumer and cancel_consumer commands to the worker's domains.

    kombu pops a message and records it in two steps, so a crash between them loses it. Slots therefore pop messages
    atomically, in job_claim.lua.
    """

    def __init__(self, domains: DomainSubscription) -> None:
        self._domains = domains

    @property
    def queues(self) -> list[Queue]:
        return [Queue(name, routing_key=name) for name in map(get_queue_name, self._domains.current)]

    def consuming_from(self, queue: str) -> bool:
        return get_queue_domain(queue) in self._domains.current

    def add_queue(self, queue: Queue) -> None:
        self._domains.add_domain(get_queue_domain(queue.name))

    def cancel_by_queue(self, queue: str) -> None:
        self._domains.remove_domain(get_queue_domain(queue))

    def _do_nothing(self, **_: Any) -> None:
        pass

    consume = cancel = close = qos = _do_nothing


class ActiveRequest:
    """A running job, with the interface of Celery's Request that `inspect active` uses. It has no job data."""

    task = SimpleNamespace(acks_late=False)

    def __init__(self, job: ClaimedJob, worker: WorkerContext) -> None:
        self.id = job.job_id
        self.name = job.manifest.name
        self.domain = job.manifest.domain
        self._worker = worker
        self._started_at = time.time()

    def info(self, safe: bool = False) -> dict[str, Any]:
        return {
            "id": self.id,
            "name": self.name,
            "type": "skillq.run",
            "args": [],
            "kwargs": {},
            "hostname": self._worker.name,
            "time_start": self._started_at,
            "acknowledged": True,
            "delivery_info": {"routing_key": get_queue_name(self.domain)},
            "worker_pid": None,
        }

    def cancel(self, pool: object, emit_retry: bool = False) -> None:
        """Celery calls this on a cold shutdown."""
        self._worker.interrupt_jobs()


def list_active_requests() -> list[ActiveRequest]:
    return list(_worker_state.active_requests)


def mark_accepted(requests: Iterable[ActiveRequest]) -> None:
    """Add `requests` to Celery's active requests. Celery references them weakly, so the caller must keep them."""
    with _state_lock:
        for request in requests:
            _worker_state.task_accepted(request)


def mark_finished(requests: Iterable[ActiveRequest]) -> None:
    with _state_lock:
        for request in requests:
            _worker_state.task_ready(request)


class _SnapshotIterSet(set[Any]):
    """A set that one thread can iterate over while other threads change it."""

    def __iter__(self) -> Iterator[Any]:
        return iter(self.copy())


def install_hooks(cancel_jobs: Callable[[list[str]], None]) -> None:
    """Make the revoke and terminate commands call `cancel_jobs`, and make Celery's request sets thread-safe."""

    def revoke(panel: Any, task_id: str | list[str], **_: Any) -> Any:
        job_ids = [task_id] if isinstance(task_id, str) else task_id
        cancel_jobs(job_ids)
        return _worker_control.ok(f"cancelled {', '.join(job_ids)}")

    _worker_control.Panel.data.update(revoke=revoke, terminate=revoke)
    for requests in (_worker_state.active_requests, _worker_state.reserved_requests):
        requests.data = _SnapshotIterSet(requests.data)
