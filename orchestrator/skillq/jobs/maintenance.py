"""A worker's periodic Redis calls: the timer sweep, its registration, and wake-up signals."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from skillq.storage.keys import WAKEUP_PREFIX
from skillq.storage.operations import Operation, RedisCommand, ScriptCall


class SweepResult(NamedTuple):
    has_more_due: bool
    """The sweep reached its batch limit, and should run again at once."""
    catalog_revision: bytes
    now_s: float
    """Redis's time, in seconds since the epoch."""
    pending_maintenance: list[str]
    """The keys that hold work for any worker: `webhooks`, `blobs`, `trials` (canaries), `profiling` and `tuning`."""
    policy_version: str
    firings: list[tuple[int, bytes]]
    """For each schedule that is due: the time of the firing in seconds, and the schedule as JSON."""


def process_due_timers(*, lease_s: float, is_first: bool = False) -> Operation[SweepResult]:
    """Revoke expired leases, queue delayed jobs, and enforce deadlines, timeouts and retention.

    `lease_s` is also the grace period after an outage. `is_first` marks a worker's first sweep.
    """
    reply = yield ScriptCall("process_due_timers", [lease_s, int(is_first)])
    has_more_due, catalog_revision, now_us, maintenance_keys, policy_version, *firings = reply
    return SweepResult(
        has_more_due=bool(has_more_due),
        catalog_revision=catalog_revision,
        now_s=int(now_us) / 1e6,
        pending_maintenance=maintenance_keys.decode().split(),
        policy_version=policy_version.decode(),
        firings=[(round(float(firing_us) / 1e6), schedule_json) for firing_us, schedule_json in firings],
    )


def register_worker(
    worker: str, domains: Iterable[str], functions: Iterable[str], *, ttl_s: float, sandbox_problem: str = ""
) -> Operation[bool]:
    """Record for `ttl_s` that `worker` serves `domains` and has the function digests `functions`. 0 unregisters it.

    `sandbox_problem` says why it cannot create a sandbox. Return False if the catalog lacks one of `functions`.
    """
    arguments = [worker, str(ttl_s), " ".join(domains), sandbox_problem, *functions]
    unknown_count: int = yield ScriptCall("register_worker", arguments)
    return unknown_count == 0


def wait_for_wakeup(prefix: str, channels: Sequence[str], timeout_s: float) -> Operation[bool]:
    """Wait up to `timeout_s` for a signal on one of `channels`, and return whether one came.

    A signal only says that there may be work. It holds no job, so a frozen worker that receives one loses no job.
    `prefix` is the key prefix. storage/lua/lib/prelude.lua lists the channels.
    """
    keys = [f"{prefix}{WAKEUP_PREFIX}{channel}" for channel in channels]
    return bool((yield RedisCommand(["BLPOP", *keys, timeout_s], block_timeout_s=timeout_s)))


def wake_worker(worker: str, slot_count: int) -> Operation[None]:
    """Signal `slot_count` idle slots of `worker`, and its workflow runner."""
    yield ScriptCall("wake_worker", [worker, slot_count])
