"""The process that executes batches of function jobs, one job at a time. protocol.py defines its messages.

Each job after the first of a batch needs a start permit, which is one byte from a pipe. The worker takes back unstarted
jobs by emptying that pipe, so both sides agree on which jobs have started.
"""

import contextlib
import functools
import inspect
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import Any

import msgspec
import pydantic

from skillq.errors import SkillqError
from skillq.loaders.function_modules import LoadedFunction
from skillq.runtime import job_context, reply_encoding
from skillq.runtime.decorators import hooks
from skillq.runtime.job_context import CurrentJob
from skillq_workers.functions import job_resources
from skillq_workers.functions.job_resources import JobResources, current_resources
from skillq_workers.functions.protocol import BATCH_LENGTH_BYTES, READY, RESULT, RETIRING, FunctionRequest

_MAX_REPORTED_VIOLATIONS = 50

_decode_batch = msgspec.msgpack.Decoder(list[FunctionRequest | str]).decode


class FunctionProcess:
    def __init__(self, functions: dict[str, LoadedFunction], channel_fd: int, permit_fd: int) -> None:
        """`functions` are by digest."""
        self._functions = functions
        self._channel_fd = channel_fd
        self._permit_fd = permit_fd
        self._send_lock = threading.Lock()  # A job's threads can report progress.
        self._pid = os.getpid()

    def serve_requests(self) -> None:
        """Run the start hooks, then execute jobs until the worker closes the channel."""
        job_resources.track_threads_and_processes()
        try:
            for hook in hooks["start"]:
                self._call_blocking(hook)
        except Exception as error:
            traceback.print_exc()
            self._send_line(reply_encoding.encode_exception(error))
            return
        self._send_line(READY)
        self._process_batches()

    def _process_batches(self) -> None:
        for batch in self._read_batches():
            for index, request in enumerate(batch):
                if index > 0 and not self._acquire_permit():
                    break
                self._run_job(request)

    def _read_batches(self) -> Iterator[list[Any]]:
        with open(self._channel_fd, "rb", closefd=False) as stream:
            while length := stream.read(BATCH_LENGTH_BYTES):
                yield _decode_batch(stream.read(int.from_bytes(length)))

    def _acquire_permit(self) -> bool:
        try:
            return bool(os.read(self._permit_fd, 1))
        except BlockingIOError:
            return False

    def _run_job(self, request: FunctionRequest) -> None:
        job = self._create_job(request, self._send_line)
        job_context.set_current_job(job)
        resources = JobResources()
        calls = self._iter_calls(request, job, resources)
        if request.has_files:
            with contextlib.chdir(job.workdir):
                result_line = self._execute_calls(calls)
        else:
            result_line = self._execute_calls(calls)
        if resources.must_stop and resources.is_active():
            time.sleep(job_resources.GRACE_S)
            if resources.is_active():
                self._send_line(RETIRING + b"\n" + result_line)
                threading.Event().wait()  # The worker kills this process tree. No further job of the batch may start.
        job_context.set_current_job(None)
        self._send_line(result_line)

    def _create_job(self, request: FunctionRequest, send_line: Callable[[bytes], None]) -> CurrentJob:
        job_fields = msgspec.json.decode(request.job_fields)
        job_fields["id"] = request.job_id
        job_fields["skill"] = request.skill
        job_fields["attempt"] = request.attempt
        job_fields["workdir"] = request.workdir
        return CurrentJob(job_fields, send_line, self._channel_fd)

    def _iter_calls(
        self, request: FunctionRequest, job: CurrentJob, resources: JobResources
    ) -> Generator[Callable[[], Any], Any, bytes]:
        """Yield the job's calls (before hooks, function, after hooks), and return its RESULT line.

        The driver sends in each call's value or throws in its exception. So one implementation serves both this class,
        which blocks on a coroutine, and `AsyncFunctionProcess`, which awaits it.
        """
        function = self._functions[request.digest]
        job_error = None
        started_at = time.perf_counter()
        try:
            for hook in hooks["before"]:
                yield functools.partial(hook, job)
            arguments = _parse_arguments(function, request.input)
            current_resources.set(resources)
            try:
                value = yield functools.partial(function.call, **arguments)
            finally:
                current_resources.set(None)
            reply = reply_encoding.encode_result(function.convert_result(value))
        except BaseException as error:
            job_error = error
            reply = reply_encoding.encode_exception(error)
            resources.must_stop = True
        for hook in hooks["after"]:
            try:
                yield functools.partial(hook, job, job_error)
            except BaseException:
                traceback.print_exc()  # The function has run, so its result is kept.
        if os.getpid() != self._pid:  # The function has forked, and this is the child.
            os._exit(0)
        if len(reply) > request.max_reply_bytes:
            message = f"{request.skill} returned more than {request.max_reply_bytes >> 20} MB."
            reply = reply_encoding.encode_error("OUTPUT_LIMIT", message)
        sys.stdout.flush()
        return b"%b%f %d %b" % (RESULT, time.perf_counter() - started_at, job.used_workdir, reply)

    def _execute_calls(self, calls: Generator[Callable[[], Any], Any, bytes]) -> bytes:
        """Drive the generator of `_iter_calls`, and return the RESULT line."""
        try:
            call = next(calls)
            while True:
                try:
                    value = self._call_blocking(call)
                except BaseException as error:
                    call = calls.throw(error)
                else:
                    call = calls.send(value)
        except StopIteration as stop:
            result_line: bytes = stop.value
            return result_line

    def _call_blocking(self, function: Callable[[], Any]) -> Any:
        """Call `function`. If it returns a coroutine, run that to completion."""
        value = function()
        return self._loop.run_until_complete(value) if inspect.iscoroutine(value) else value

    @functools.cached_property
    def _loop(self) -> Any:
        """One event loop for all jobs, so that connection pools can be reused."""
        import asyncio

        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        job_resources.track_tasks(loop)
        return loop

    def _send_line(self, line: bytes) -> None:
        data = line + b"\n"
        with self._send_lock:
            sent_bytes = os.write(self._channel_fd, data)
            while sent_bytes < len(data):
                sent_bytes += os.write(self._channel_fd, memoryview(data)[sent_bytes:])


def _parse_arguments(function: LoadedFunction, input_json: bytes) -> dict[str, Any]:
    """Return the keyword arguments for `function`. Its validators can be stricter than its JSON Schema."""
    try:
        return function.read_arguments(input_json)
    except pydantic.ValidationError as error:
        violations = [
            {"path": ".".join(map(str, violation["loc"])), "message": violation["msg"]}
            for violation in error.errors()[:_MAX_REPORTED_VIOLATIONS]
        ]
        summary = " ".join(f"{violation['path']}: {violation['message']}." for violation in violations)
        raise SkillqError("INVALID_INPUT", f"Invalid input: {summary}", details={"problems": violations}) from None
