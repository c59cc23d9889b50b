"""The blocking Redis transport. It is safe to use from several threads and after a fork."""

import contextlib
import functools
import os
import time
from collections.abc import Generator
from typing import Any

import redis

from skillq.storage import operation_driver, result_inbox
from skillq.storage.operations import Operation, ReceiveResults, RedisCommand, RedisRequest, Request, T
from skillq.storage.redis_config import MIN_BYTES_PER_S, RedisConfig
from skillq.storage.retry import RetryPolicy
from skillq.storage.sentinel import SentinelMasterMonitor

_SEND_CHUNK_BYTES = 1 << 20


class _PooledConnection:
    """A redis-py connection and a result inbox, which one operation uses at a time."""

    def __init__(self, connection: Any) -> None:
        self.connection = connection
        self.inbox_id = result_inbox.generate_inbox_id()
        self.inbox_tag = 0
        """Differs for each operation, so that it ignores the results that were pushed for an earlier one."""
        self.pid = os.getpid()


class RedisTransport:
    def __init__(self, config: RedisConfig, retry_timeout_s: float = 5) -> None:
        """Once Redis has responded, each request is retried through an outage of up to `retry_timeout_s`."""
        self.config = config
        self._retry_timeout_s = retry_timeout_s
        self._has_connected = False
        self._pool = config.create_pool(redis)
        self._master_monitor = SentinelMasterMonitor()
        self._idle_connections: list[_PooledConnection] = []

    def run(self, operation: Operation[T]) -> T:
        """Run `operation` and return its result."""
        return operation_driver.run_to_completion(self.stream_values(operation))

    def stream_values(
        self, operation: Operation[T], source: operation_driver.InputSource | None = None
    ) -> Generator[Any, None, T]:
        """Run `operation` and yield the values that it emits. `source` supplies the inputs that it reads."""
        pooled = self._acquire_connection()
        try:
            handle_request = functools.partial(self._handle_request, pooled)
            return (yield from operation_driver.drive_operation(operation, handle_request, source))
        finally:
            self._idle_connections.append(pooled)

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().connection.disconnect()
        if self.config.sentinels:
            for sentinel in self._pool.sentinel_manager.sentinels:
                sentinel.close()

    def _acquire_connection(self) -> _PooledConnection:
        while True:
            try:
                pooled = self._idle_connections.pop()
            except IndexError:
                pooled = _PooledConnection(self._pool.connection_class(**self._pool.connection_kwargs))
            if pooled.pid == os.getpid():
                pooled.inbox_tag += 1
                return pooled
            pooled.connection.disconnect()  # After a fork, this closes our descriptor and leaves the parent's open.

    def _handle_request(self, pooled: _PooledConnection, request: Request) -> Any:
        if isinstance(request, RedisRequest):
            return self._send_request(pooled.connection, request)
        if isinstance(request, ReceiveResults):
            command = result_inbox.build_inbox_read(self.config.prefix, pooled.inbox_id, request.timeout_s)
            entries = result_inbox.parse_inbox_entries(self._send_request(pooled.connection, command))
            return [(job_id, result_json) for tag, job_id, result_json in entries if tag == pooled.inbox_tag]
        return result_inbox.format_inbox_address(pooled.inbox_id, pooled.inbox_tag)

    def _connect_to_master(self, connection: Any) -> None:
        """Reconnect `connection` unless it leads to the master that Sentinel names."""
        monitor = self._master_monitor
        if monitor.is_check_due():
            with contextlib.suppress(redis.ConnectionError):
                monitor.record_master(self._pool.sentinel_manager.discover_master(self.config.master_name))
        if monitor.is_stale_connection(connection) or not connection.is_connected:
            connection.disconnect()
            connection.connect()  # This also queries Sentinel.
            monitor.record_master((connection.host, connection.port))

    def _send_request(self, connection: Any, request: RedisRequest) -> Any:
        """Return the reply to `request`, with retries. Raise SkillqError if it fails."""
        block_timeout_s = request.block_timeout_s if isinstance(request, RedisCommand) else 0
        # A blocking command is not retried, because its caller has a deadline and polls before it blocks again.
        retry_policy = RetryPolicy(0 if block_timeout_s else self._retry_timeout_s, self._has_connected)
        include_source = False
        while True:
            try:
                if self.config.sentinels:
                    self._connect_to_master(connection)
                packed = memoryview(self.config.pack_request(request, include_source))
                # A socket timeout covers a whole send call, so a large request is sent in chunks.
                chunks = [
                    packed[start : start + _SEND_CHUNK_BYTES] for start in range(0, len(packed), _SEND_CHUNK_BYTES)
                ]
                connection.send_packed_command(chunks, check_health=False)
                timeout_s = connection.socket_timeout + block_timeout_s + len(packed) / MIN_BYTES_PER_S
                reply = connection.read_response(timeout=timeout_s)
            except redis.exceptions.NoScriptError:
                include_source = True
            except (redis.RedisError, OSError) as cause:
                error = self.config.translate_error(cause)
                if error.code == "UNAVAILABLE":
                    connection.disconnect()
                time.sleep(retry_policy.get_retry_delay(error, cause))
            except BaseException:
                connection.disconnect()  # After an interrupt, the unread reply must not be taken for the next one.
                raise
            else:
                self._has_connected = True
                return reply
