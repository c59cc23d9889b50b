"""The process that executes jobs of an async function concurrently, each as a task on one event loop."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from skillq.limits import raise_open_file_limit
from skillq.runtime import job_context
from skillq_workers.functions.function_process import FunctionProcess
from skillq_workers.functions.job_resources import GRACE_S, JobResources, close_coroutine
from skillq_workers.functions.protocol import CANCEL_ACK, RETIRING, STARTED, UNSTOPPABLE, FunctionRequest

_MAX_THREADS = 2048
_CLEANUP_TIMEOUT_S = 1
_STOP_INTERVAL_S = 0.4


class _JobTask:
    """The state of one running job."""

    task: asyncio.Task[None]

    def __init__(self) -> None:
        self.resources = JobResources()
        self.coroutine: Any = None
        """The coroutine of the function or hook that the task is awaiting."""
        self.is_cancelled = False
        self.is_aborted = False
        """Whether the coroutine was closed, because it continued after the cancellation."""


class AsyncFunctionProcess(FunctionProcess):
    def _process_batches(self) -> None:
        raise_open_file_limit()
        self._job_tasks: dict[str, _JobTask] = {}
        if self._loop._default_executor is None:  # A start hook may have set its own.
            # With asyncio's small default pool, jobs that hang in `to_thread` would block all the others.
            self._loop.set_default_executor(ThreadPoolExecutor(_MAX_THREADS, "asyncio"))
        threading.Thread(target=self._forward_batches, args=[self._loop], daemon=True).start()
        self._loop.run_forever()

    def _forward_batches(self, loop: asyncio.AbstractEventLoop) -> None:
        """Pass each batch to `loop`. This runs in a thread, so that the worker can send while a job blocks the loop."""
        for batch in self._read_batches():
            loop.call_soon_threadsafe(self._handle_batch, batch)
        os._exit(0)

    def _handle_batch(self, batch: list[FunctionRequest | str]) -> None:
        """Start the jobs of a batch of requests, or cancel those of a batch of job ids."""
        for message in batch:
            if isinstance(message, FunctionRequest):
                job_task = self._job_tasks[message.job_id] = _JobTask()
                job_task.task = self._loop.create_task(self._run_async_job(message, job_task))
            elif message in self._job_tasks:
                # Deferred, because a task that is cancelled before its first step would send no result.
                self._loop.call_soon(self._cancel_job, message, self._job_tasks[message])
        if isinstance(batch[0], str):
            self._send_line(CANCEL_ACK)

    def _cancel_job(self, job_id: str, job_task: _JobTask) -> None:
        """Cancel the job's task. If it is still running after `_CLEANUP_TIMEOUT_S`, close its coroutine."""
        if self._job_tasks.get(job_id) is not job_task:
            return
        if job_task.is_cancelled:
            job_task.is_aborted = True
            close_coroutine(job_task.coroutine)
        job_task.is_cancelled = True
        job_task.resources.must_stop = True
        job_task.task.cancel()
        delay_s = _STOP_INTERVAL_S if job_task.is_aborted else _CLEANUP_TIMEOUT_S
        self._loop.call_later(delay_s, self._cancel_job, job_id, job_task)

    async def _run_async_job(self, request: FunctionRequest, job_task: _JobTask) -> None:
        def send_job_line(line: bytes) -> None:
            self._send_line(b"%b %b" % (request.job_id.encode(), line))

        job = self._create_job(request, send_job_line)
        job_context.task_job.set(job)
        send_job_line(STARTED)
        calls = self._iter_calls(request, job, job_task.resources)
        try:
            call = next(calls)
            while True:
                try:
                    value = call()
                    if inspect.iscoroutine(value):
                        job_task.coroutine = value
                        value = await value
                except BaseException as error:
                    call = calls.throw(asyncio.CancelledError() if job_task.is_aborted else error)
                else:
                    call = calls.send(value)
        except StopIteration as stop:
            result_line = stop.value
        del self._job_tasks[request.job_id]
        if job_task.resources.must_stop:
            await self._release_resources(job_task, send_job_line)
        send_job_line(result_line)

    async def _release_resources(self, job_task: _JobTask, send_job_line: Callable[[bytes], None]) -> None:
        """Stop what a failed or cancelled job has left running. If there is anything, the process retires."""
        resources = job_task.resources
        if resources.is_active():
            await asyncio.sleep(0.01 if job_task.is_cancelled else GRACE_S)
        if job_task.is_aborted or resources.is_active():
            send_job_line(RETIRING)
            self._stop_resources(resources)
            await asyncio.sleep(0.05)  # Lets the stopped tasks run their cleanup code.

    def _stop_resources(self, resources: JobResources) -> None:
        """Repeat the request to stop until `resources` have ended, or report that they ignore it."""
        if not resources.is_active():
            return
        if resources.stop():
            self._loop.call_later(_STOP_INTERVAL_S, self._stop_resources, resources)
        else:
            self._send_line(UNSTOPPABLE)
