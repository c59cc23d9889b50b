"""One asyncio Redis connection that many tasks share. Concurrent requests are sent in one pipelined batch."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass
from typing import Any

import redis

from skillq.errors import SkillqError
from skillq.storage.operations import HashRead, RedisCommand, RedisRequest
from skillq.storage.redis_config import MIN_BYTES_PER_S, SOCKET_TIMEOUT_S, RedisConfig
from skillq.storage.retry import RetryPolicy
from skillq.storage.sentinel import SentinelMasterMonitor

_MAX_BATCH_SIZE = 200
_HASH_READ_TIMEOUT_S = 130  # Long enough for the largest stored file at MIN_BYTES_PER_S.


@dataclass(slots=True)
class _PendingRequest:
    request: RedisRequest
    futures: list["asyncio.Future[Any]"]
    """One for each task that waits for the reply."""
    retry_policy: RetryPolicy
    include_source: bool = False
    """Send the script's source instead of its SHA-1."""


def make_closed_error() -> SkillqError:
    return SkillqError("UNAVAILABLE", "The client was closed.", retryable=False)


class AutoPipeline:
    def __init__(self, config: RedisConfig, pool: Any, retry_timeout_s: float) -> None:
        """`pool` is the redis-py pool that creates the connection."""
        self._config = config
        self._pool = pool
        self._retry_timeout_s = retry_timeout_s
        self._connection = pool.make_connection()
        self._connection.socket_timeout = None  # One timer for each batch is cheaper than one for each reply.
        self._master_monitor = SentinelMasterMonitor()
        self._has_connected = False
        self._unsent: dict[object, _PendingRequest] = {}
        self._sender: asyncio.Task[None] | None = None

    def send_request(self, request: RedisRequest) -> "asyncio.Future[Any]":
        """Queue `request` for the next batch. The future gets its reply, or a SkillqError."""
        future = asyncio.get_running_loop().create_future()
        # Equal hash reads share one reply. A script or a command may write, so each one is sent.
        key = self._config.build_command(request) if isinstance(request, HashRead) else future
        if key not in self._unsent:
            self._unsent[key] = _PendingRequest(request, [], RetryPolicy(self._retry_timeout_s, self._has_connected))
        self._unsent[key].futures.append(future)
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send_pending_requests())
        return future

    async def close(self) -> None:
        # A timeout that fires in the same iteration of the event loop absorbs a cancellation, so cancel repeatedly.
        while self._sender and self._sender.cancel():
            await asyncio.wait([self._sender], timeout=0.01)
        await self._connection.disconnect()

    async def _send_pending_requests(self) -> None:
        batch: list[_PendingRequest] = []
        try:
            while batch or self._unsent:
                for key in list(itertools.islice(self._unsent, _MAX_BATCH_SIZE - len(batch))):
                    batch.append(self._unsent.pop(key))
                awaited = [pending for pending in batch if not all(future.done() for future in pending.futures)]
                batch = await self._send_batch(awaited)
        except BaseException as error:
            is_cancelled = not isinstance(error, Exception)
            for pending in (*batch, *self._unsent.values()):
                _resolve_futures(pending, make_closed_error() if is_cancelled else error)
            self._unsent.clear()
            await self._connection.disconnect(nowait=True)
            if is_cancelled:
                raise

    async def _ensure_connected(self) -> None:
        monitor = self._master_monitor
        if self._config.sentinels and monitor.is_check_due():
            with contextlib.suppress(redis.ConnectionError):
                monitor.record_master(await self._pool.sentinel_manager.discover_master(self._config.master_name))
            if monitor.is_stale_connection(self._connection):
                await self._connection.disconnect(nowait=True)
        if not self._connection.is_connected:
            await self._connection.connect()

    async def _send_batch(self, batch: list[_PendingRequest]) -> list[_PendingRequest]:
        """Send `batch` once, and resolve the requests that succeed or fail for good. Return those to retry."""
        replies = await self._fetch_replies(batch)
        retries: list[_PendingRequest] = []
        retry_delay_s = None
        for pending, reply in zip(batch, replies, strict=True):
            if isinstance(reply, redis.exceptions.NoScriptError):
                pending.include_source = not retries  # The first request loads the script for the others.
                retries.append(pending)
            elif isinstance(reply, Exception):
                try:
                    retry_delay_s = pending.retry_policy.get_retry_delay(self._config.translate_error(reply), reply)
                    retries.append(pending)
                except SkillqError as error:
                    _resolve_futures(pending, error)
            else:
                self._has_connected = True
                _resolve_futures(pending, reply)
        if retry_delay_s is not None or any(isinstance(reply, redis.ReadOnlyError) for reply in replies):
            await self._connection.disconnect(nowait=True)
            await asyncio.sleep(retry_delay_s or 0)
        return retries

    async def _fetch_replies(self, batch: list[_PendingRequest]) -> list[Any]:
        """Return the reply or the exception for each request of `batch`."""
        packed = b"".join(self._config.pack_request(pending.request, pending.include_source) for pending in batch)
        extra_timeout_s = max((_get_extra_timeout_s(pending.request) for pending in batch), default=0)
        replies: list[Any] = []
        try:
            async with asyncio.timeout(SOCKET_TIMEOUT_S + len(packed) / MIN_BYTES_PER_S + extra_timeout_s):
                await self._ensure_connected()
                await self._connection.send_packed_command(packed, check_health=False)
                for _ in batch:
                    try:
                        replies.append(await self._connection.read_response())
                    except redis.ResponseError as error:
                        replies.append(error)
        except (redis.RedisError, OSError) as error:
            replies += [error] * (len(batch) - len(replies))
            await self._connection.disconnect(nowait=True)
        return replies


def _get_extra_timeout_s(request: RedisRequest) -> float:
    if isinstance(request, RedisCommand):
        return request.block_timeout_s
    return _HASH_READ_TIMEOUT_S if isinstance(request, HashRead) else 0


def _resolve_futures(pending: _PendingRequest, reply: Any) -> None:
    for future in pending.futures:
        if future.done():
            continue
        if isinstance(reply, BaseException):
            future.set_exception(reply)
        else:
            future.set_result(reply)
