"""Checks that Redis is configured to keep jobs, and waits until writes are durable."""

import functools

from skillq.errors import SkillqError
from skillq.storage.operations import Operation, RedisCommand, ScriptCall, Sleep
from skillq.storage.retry import Deadline

FREE_MEMORY_HINT = "Raise its maxmemory, or run `skillq jobs purge`."

_DURABILITY_TIMEOUT_S = 4
_FSYNC_INTERVAL_S = 1.2  # `appendfsync everysec`, with a margin.
_FSYNC_POLL_INTERVAL_S = 0.01


def get_redis_info() -> Operation[dict[str, str]]:
    """Return the fields of Redis's INFO command."""
    return _parse_info((yield RedisCommand(["INFO"])))


def check_redis() -> Operation[dict[str, str]]:
    """Return Redis's INFO. Raise SkillqError if Redis is unsupported, may evict jobs, or holds a newer format."""
    redis_info = yield from get_redis_info()
    if _parse_version(redis_info) < (7, 0):
        raise _make_config_error(f"skillq needs Redis 7.0 or later, and this is {redis_info['redis_version']}.")
    if redis_info.get("cluster_enabled") == "1":
        raise _make_config_error("Redis Cluster is not supported. Use one Redis, or Sentinel.")
    if redis_info["maxmemory_policy"] != "noeviction":
        raise _make_config_error(
            f"Redis has maxmemory-policy {redis_info['maxmemory_policy']}, so it may evict jobs when it is full. "
            "Set `maxmemory-policy noeviction` in its configuration."
        )
    yield from _write_format_version(redis_info)
    return redis_info


def wait_until_durable(can_fail_over: bool) -> Operation[bool]:
    """Wait until every earlier write is on Redis's disk and on each replica. Return False on a timeout.

    `can_fail_over` requires at least one replica, because under Sentinel a master without one may have been replaced.
    Raise SkillqError if Redis is configured so that a restart could restore a state from before the writes.
    """
    redis_info = yield from get_redis_info()
    has_append_only_file = redis_info["aof_enabled"] == "1"
    if not has_append_only_file and (yield from _get_config_value("save")):
        raise _make_config_error(
            "Redis keeps only snapshots, so a restart could repeat this job. Set `appendonly yes`."
        )
    replica_count = max(int(redis_info["connected_slaves"]), 1 if can_fail_over else 0)
    timeout_ms = _DURABILITY_TIMEOUT_S * 1000
    # WAIT and WAITAOF cover the last write of this connection, and so every write before it.
    yield from _write_format_version(redis_info)
    if replica_count:
        acknowledged_count = yield RedisCommand(["WAIT", replica_count, timeout_ms], _DURABILITY_TIMEOUT_S)
        if acknowledged_count < replica_count:
            return False
    if not has_append_only_file:
        return True  # If a restart loads a snapshot nevertheless, `leases.was_restored` detects it.
    if _parse_version(redis_info) < (7, 2):
        return (yield from _wait_for_fsync(redis_info["run_id"]))
    local_sync_count, _ = yield RedisCommand(["WAITAOF", 1, 0, timeout_ms], _DURABILITY_TIMEOUT_S)
    return bool(local_sync_count)


def _wait_for_fsync(run_id: str) -> Operation[bool]:
    """Emulate WAITAOF, which Redis 7.0 lacks. Return False on a timeout, or if Redis is no longer the run `run_id`.

    Once no fsync is pending, the next one starts within a second. So wait for none to be pending, wait for that
    interval, and wait for none to be pending again.
    """
    fsync_policy = yield from _get_config_value("appendfsync")
    if fsync_policy == b"always":
        return True
    if fsync_policy != b"everysec":
        raise _make_config_error("Redis never syncs its append-only file. Set `appendfsync everysec`.")
    deadline = Deadline(_DURABILITY_TIMEOUT_S)
    for delay_s in (_FSYNC_INTERVAL_S, 0):
        while (redis_info := (yield from get_redis_info()))["aof_pending_bio_fsync"] != "0":
            if deadline.is_expired:
                return False
            yield Sleep(_FSYNC_POLL_INTERVAL_S)
        yield Sleep(delay_s)
    return redis_info["run_id"] == run_id


def _write_format_version(redis_info: dict[str, str]) -> Operation[None]:
    """Store the format version and, for a Redis without an append-only file, its run id."""
    yield ScriptCall("write_format_version", [] if redis_info["aof_enabled"] == "1" else [redis_info["run_id"]])


def _get_config_value(name: str) -> Operation[bytes]:
    reply: list[bytes] = yield RedisCommand(["CONFIG", "GET", name])
    return reply[1]


@functools.lru_cache(maxsize=1)  # The first calls of a new async client, which may be thousands, get equal replies.
def _parse_info(reply: bytes) -> dict[str, str]:
    return dict(line.split(":", 1) for line in reply.decode().splitlines() if ":" in line)


def _parse_version(redis_info: dict[str, str]) -> tuple[int, ...]:
    """Return the major and the minor version of Redis."""
    return tuple(int(part) for part in redis_info["redis_version"].split(".")[:2])


def _make_config_error(message: str) -> SkillqError:
    return SkillqError("UNAVAILABLE", message, retryable=False)
