"""The state that all threads of a worker share: configuration, Redis transport, held leases and shutdown deadline."""

import contextlib
import logging
import math
import re
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from skillq.analytics.input_features import InputSampler
from skillq.config import Config
from skillq.errors import SkillqError
from skillq.gateway.gateway import Gateway
from skillq.jobs import maintenance
from skillq.log_formatting import log_event
from skillq.storage.operations import Operation, T
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport
from skillq_workers.domain_subscription import DomainSubscription
from skillq_workers.functions.fork_server_handle import FunctionForkServer
from skillq_workers.policy_cache import PolicyCache

_RETRY_AFTER_DRAIN_S = 3
"""How long operations are still retried after the drain deadline, so that interrupted jobs can be committed."""
_WARNING_INTERVAL_S = 15
_DOMAIN_PROBLEM_TTL_S = 15


@dataclass
class Lease:
    """The worker's right to run the jobs of one claim. The heartbeat renews it."""

    token: str
    revoked_job_ids: set[str] = field(default_factory=set)
    """The jobs that were cancelled or reassigned to another worker. An empty id means all jobs of the lease."""
    progress: dict[str, bytes] = field(default_factory=dict)
    """The latest progress report of each job, until the next heartbeat stores it."""
    commit_lock: threading.Lock = field(default_factory=threading.Lock)


class WorkerContext:
    def __init__(
        self, name: str, redis_config: RedisConfig, config: Config, domains: set[str] | None, is_local: bool
    ) -> None:
        """If `domains` is None, the worker serves every domain. `is_local` means that local mode started it."""
        self.name = re.sub(r"[^\w.@-]", "_", name, flags=re.ASCII)  # Lua scripts put it into JSON without escaping.
        self.config = config
        self.is_local = is_local
        self.transport = RedisTransport(redis_config, retry_timeout_s=0.1)
        self.gateway = Gateway()
        self.domains = DomainSubscription(domains, on_change=self.wake_slots)
        self.fork_server = FunctionForkServer(config.modules, Path.cwd())
        self.scratch = config.create_scratch_directory()
        self.sampler = InputSampler()
        self.policy = PolicyCache(config)
        self.leases: dict[str, Lease] = {}
        """The leases that this worker holds, by token."""
        self.slot_count = 0
        self.autoscale_range: tuple[int, int] | None = None
        """The minimum and maximum number of slots, if autoscaling is on."""
        self.pending_maintenance: list[str] = []
        """The Redis keys in which the latest sweep found work, such as `webhooks`."""
        self.sandbox_problem = ""
        """Why this worker cannot create a sandbox. Empty if it can."""
        self._counter_increments: deque[tuple[str, str]] = deque()
        self._domain_problems: dict[str, tuple[str, float]] = {}
        self._drain_deadline = math.inf
        self._next_warning_at_by_code: dict[str, float] = {}

    @property
    def is_stopping(self) -> bool:
        """Whether shutdown has begun. Running jobs may still finish."""
        return self._drain_deadline < math.inf

    @property
    def is_interrupted(self) -> bool:
        """Whether the drain time is over, so that running jobs must stop."""
        return time.monotonic() >= self._drain_deadline

    def must_abort_job(self, lease: Lease, job_id: str) -> bool:
        """Return whether the job was cancelled or reassigned, or the drain time is over."""
        return job_id in lease.revoked_job_ids or "" in lease.revoked_job_ids or self.is_interrupted

    def begin_shutdown(self) -> None:
        """Stop claiming, and start the drain time. Safe in a signal handler."""
        self._drain_deadline = min(self._drain_deadline, time.monotonic() + self.config.worker.drain_s)

    def interrupt_jobs(self) -> None:
        """End the drain time now. Safe in a signal handler."""
        self._drain_deadline = min(self._drain_deadline, time.monotonic())

    def requires_approval(self, skill_name: str, policy_version: str) -> bool:
        """Return whether the operator requires approval. `policy_version` is the one that came with the claim."""
        if policy_version != self.policy.current.version:
            self.run_with_retry(self.policy.reload_policy)
        if self.config.grants and self.config.get_grant(skill_name).confirm:
            return True
        return self.policy.current.requires_approval(skill_name)

    def record_domain_problem(self, domain: str, message: str) -> None:
        """Add to the next status reports that jobs of `domain` cannot start or finish, for the reason `message`."""
        self._domain_problems[domain] = message, time.monotonic() + _DOMAIN_PROBLEM_TTL_S

    def get_domain_problems(self) -> dict[str, str]:
        """Return the latest message of each domain that had a problem in the last `_DOMAIN_PROBLEM_TTL_S`."""
        now = time.monotonic()
        problems = self._domain_problems.copy()
        return {domain: message for domain, (message, expires_at) in problems.items() if now < expires_at}

    def increment_counter(self, domain: str, counter_name: str) -> None:
        """Increment a metric of `domain`. The next status report sends it to Redis."""
        self._counter_increments.append((domain, counter_name))

    def pop_counters(self) -> Counter[tuple[str, str]]:
        """Return and reset the increments, by domain and counter name."""
        return Counter(self._counter_increments.popleft() for _ in range(len(self._counter_increments)))

    def wake_slots(self) -> None:
        """Make idle slots check the queues, and whether they must stop."""
        with contextlib.suppress(SkillqError):  # Their wait also times out after one second.
            self.transport.run(maintenance.wake_worker(self.name, self.slot_count))

    def try_operation(self, operation: Operation[T]) -> T | None:
        """Run an operation that the caller repeats periodically. If it fails, log a warning and return None."""
        try:
            return self.transport.run(operation)
        except SkillqError as error:
            self.log_throttled_warning(error)
            return None

    def run_with_retry(self, create_operation: Callable[[], Operation[T]]) -> T:
        """Run an operation until it succeeds. Raise if its error is not retryable, or if the worker must exit."""
        while True:
            try:
                return self.transport.run(create_operation())
            except SkillqError as error:
                if not error.retryable or time.monotonic() > self._drain_deadline + _RETRY_AFTER_DRAIN_S:
                    raise
                self.log_throttled_warning(error)
                time.sleep(0.1)

    def log_throttled_warning(self, error: SkillqError) -> None:
        """Log `error` at most once in `_WARNING_INTERVAL_S` for each code, because every thread sees an outage."""
        now = time.monotonic()
        if now >= self._next_warning_at_by_code.get(error.code, 0):
            self._next_warning_at_by_code[error.code] = now + _WARNING_INTERVAL_S
            log_event("storage_trouble", level=logging.WARNING, code=error.code, message=error.message)
