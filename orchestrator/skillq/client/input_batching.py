"""Read the inputs of `map` in batches: large ones while the source is fast, and small ones while it is slow."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterable, Iterable
from typing import Any

from skillq.gateway.gateway import encode_job_input
from skillq.gateway.input_validation import EncodedInput, get_input_size
from skillq.limits import MB
from skillq.storage.operations import ReadInputs

INPUT_NOT_READY = object()
"""A blocking source yields this when its next input is not available yet."""

_MAX_BATCH_S = 0.005
_MAX_BATCH_BYTES = 4 * MB
_ASYNC_READ_TIMEOUT_S = 0.02


class InputBatcher:
    """Reads `inputs` in the caller's own thread, because a database cursor may belong to that thread.

    Nothing can be submitted while the source blocks. The batch size therefore starts at 1, doubles while batches are
    read within _MAX_BATCH_S, and halves otherwise.
    """

    def __init__(self, inputs: Iterable[Any]) -> None:
        self._inputs = iter(inputs)
        self._batch_size = 1

    def read_batch(self, request: ReadInputs) -> list[EncodedInput] | None:
        """Return up to `request.max_count` encoded inputs, possibly none, or None once the source is exhausted."""
        batch: list[EncodedInput] = []
        batch_bytes = 0
        slow_after = time.monotonic() + _MAX_BATCH_S
        for value in self._inputs:
            if value is INPUT_NOT_READY:
                return batch
            batch.append(encode_job_input(value))
            batch_bytes += get_input_size(batch[-1])
            if time.monotonic() > slow_after:
                self._batch_size = max(len(batch) // 2, 1)
                break
            if len(batch) >= min(request.max_count, self._batch_size) or batch_bytes >= _MAX_BATCH_BYTES:
                self._batch_size = min(2 * self._batch_size, request.max_count)
                break
        return batch or None


class AsyncInputBatcher:
    """Reads async `inputs` in a task of its own, so that jobs and results flow while the source waits."""

    def __init__(self, inputs: Iterable[Any] | AsyncIterable[Any]) -> None:
        self._inputs = inputs
        self._blocking_batcher = None if isinstance(inputs, AsyncIterable) else InputBatcher(inputs)
        self._reader: asyncio.Task[None] | None = None
        self._buffer: list[EncodedInput] = []
        self._max_count = 0
        self._has_inputs = asyncio.Event()
        self._has_capacity = asyncio.Event()

    async def read_batch(self, request: ReadInputs) -> list[EncodedInput] | None:
        """Return the inputs that have arrived, possibly none, or None once the source is exhausted."""
        if self._blocking_batcher:
            return self._blocking_batcher.read_batch(request)
        self._max_count = request.max_count
        self._reader = self._reader or asyncio.create_task(self._fill_buffer())
        self._has_capacity.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ASYNC_READ_TIMEOUT_S):
                await self._has_inputs.wait()
        self._has_inputs.clear()
        batch = self._buffer
        self._buffer = []
        if not batch and self._reader.done():
            self._reader.result()  # Raises the source's exception, if it had one.
            return None
        return batch

    def close(self) -> None:
        """Stop reading the source."""
        if self._reader:
            self._reader.cancel()

    async def _fill_buffer(self) -> None:
        assert isinstance(self._inputs, AsyncIterable)
        buffered_bytes = 0
        async for value in self._inputs:
            self._buffer.append(encode_job_input(value))
            self._has_inputs.set()
            buffered_bytes += get_input_size(self._buffer[-1])
            if len(self._buffer) >= self._max_count or buffered_bytes >= _MAX_BATCH_BYTES:
                self._has_capacity.clear()
                await self._has_capacity.wait()
                buffered_bytes = 0
        self._has_inputs.set()
