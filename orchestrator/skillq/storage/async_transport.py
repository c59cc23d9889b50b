"""The asyncio Redis transport.

All concurrent operations share two connections: one for their requests, and one that reads their common result inbox.
"""

import asyncio
import functools
import itertools
from collections.abc import AsyncGenerator
from typing import Any

import redis.asyncio

from skillq.errors import SkillqError
from skillq.storage import operation_driver, result_inbox
from skillq.storage.auto_pipeline import AutoPipeline, make_closed_error
from skillq.storage.operations import Operation, ReceiveResults, RedisRequest, Request, T
from skillq.storage.redis_config import RedisConfig

_INBOX_READ_TIMEOUT_S = 1
_INBOX_RETRY_DELAY_S = 0.2


class _ResultBuffer:
    """The pushed (job id, result JSON) pairs that one operation has not received yet."""

    def __init__(self) -> None:
        self._results: list[tuple[str, bytes]] = []
        self._wakeup: asyncio.Future[None] | None = None

    def add_result(self, job_id: str, result_json: bytes) -> None:
        self._results.append((job_id, result_json))
        self._wake_receiver()

    async def take_results(self, timeout_s: float) -> list[tuple[str, bytes]]:
        """Remove and return all results. If there are none, wait up to `timeout_s` for one."""
        if not self._results:
            loop = asyncio.get_running_loop()
            self._wakeup = loop.create_future()
            timer = loop.call_later(timeout_s, self._wake_receiver)
            try:
                await self._wakeup
            finally:
                timer.cancel()
        results, self._results = self._results, []
        return results

    def _wake_receiver(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)


class AsyncRedisTransport:
    """An instance is bound to the event loop on which it is first used."""

    def __init__(self, config: RedisConfig, retry_timeout_s: float = 5) -> None:
        """Once Redis has responded, each request is retried through an outage of up to `retry_timeout_s`."""
        self.config = config
        self._pool = config.create_pool(redis.asyncio)
        self._request_pipeline = AutoPipeline(config, self._pool, retry_timeout_s)
        self._inbox_pipeline = AutoPipeline(config, self._pool, retry_timeout_s=0)
        self._inbox_id = result_inbox.generate_inbox_id()
        self._inbox_tags = itertools.count()
        self._buffers: dict[int, _ResultBuffer] = {}
        """By inbox tag, for each running operation that has requested its inbox address."""
        self._inbox_reader: asyncio.Task[None] | None = None
        self._is_closed = False

    async def run(self, operation: Operation[T]) -> T:
        """Run `operation` and return its result."""
        tag = next(self._inbox_tags)
        try:
            handle_request = functools.partial(self._handle_request, tag)
            result: T = await operation_driver.advance_operation(operation, handle_request)
            return result
        finally:
            self._buffers.pop(tag, None)

    async def stream_values(
        self, operation: Operation[None], source: operation_driver.AsyncInputSource | None = None
    ) -> AsyncGenerator[Any, None]:
        """Run `operation` and yield the values that it emits. `source` supplies the inputs that it reads."""
        tag = next(self._inbox_tags)
        try:
            handle_request = functools.partial(self._handle_request, tag)
            while emitted := await operation_driver.advance_operation(operation, handle_request, source):
                for value in emitted.values:
                    yield value
        finally:
            self._buffers.pop(tag, None)

    async def close(self) -> None:
        self._is_closed = True
        if self._inbox_reader:
            self._inbox_reader.cancel()
        await self._inbox_pipeline.close()
        await self._request_pipeline.close()
        if self.config.sentinels:
            for sentinel in self._pool.sentinel_manager.sentinels:
                await sentinel.aclose()

    async def _handle_request(self, tag: int, request: Request) -> Any:
        if self._is_closed:
            raise make_closed_error()
        if isinstance(request, RedisRequest):
            return await self._request_pipeline.send_request(request)
        if isinstance(request, ReceiveResults):
            if self._inbox_reader is None or self._inbox_reader.done():
                self._inbox_reader = asyncio.create_task(self._read_inbox())
            return await self._buffers[tag].take_results(request.timeout_s)
        self._buffers[tag] = _ResultBuffer()
        return result_inbox.format_inbox_address(self._inbox_id, tag)

    async def _read_inbox(self) -> None:
        """Distribute pushed results to the buffers, for as long as any operation has one."""
        command = result_inbox.build_inbox_read(self.config.prefix, self._inbox_id, _INBOX_READ_TIMEOUT_S)
        while self._buffers:
            try:
                reply = await self._inbox_pipeline.send_request(command)
            except SkillqError:
                await asyncio.sleep(_INBOX_RETRY_DELAY_S)  # Result waiters also poll, and get the error there.
                continue
            for tag, job_id, result_json in result_inbox.parse_inbox_entries(reply):
                if tag in self._buffers:
                    self._buffers[tag].add_result(job_id, result_json)
