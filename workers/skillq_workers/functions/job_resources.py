"""Track the tasks, threads and processes that a function starts, to stop them if its job does not succeed."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import asyncio

GRACE_S = 0.25
"""How long the resources of a failed job may take to end by themselves."""

_TAG_VARIABLE = "SKILLQ_JOB_TAG"
_MAX_STOP_ATTEMPTS = 3

current_resources: ContextVar["JobResources | None"] = ContextVar("resources", default=None)


class JobStopped(BaseException):
    """Raised in a thread whose job has failed, timed out or been cancelled."""


class JobResources:
    """What one job has started. The wrappers in this module add to the instance in `current_resources`."""

    def __init__(self) -> None:
        self.must_stop = False
        """Set if the job fails or is cancelled. What a successful job has started may keep running."""
        self.tasks: set[asyncio.Task[Any]] = set()
        self.futures: set[Future[Any]] = set()
        self.thread_calls: set[_ThreadCall] = set()
        self.pids: set[int] = set()
        self._stop_count = 0

    @functools.cached_property
    def tag(self) -> str:
        """Marks the environment of subprocesses, which identifies those that have lost their parent."""
        return os.urandom(8).hex()

    def is_active(self) -> bool:
        return bool(self.tasks or self.futures or self.thread_calls or self._list_processes())

    def stop(self) -> bool:
        """Stop everything; call it again while `is_active`. Returns False if something ignores these requests."""
        self._stop_count += 1
        for future in list(self.futures):
            future.cancel()
        calls = list(self.thread_calls)
        for call in calls:
            call.interrupt_thread()
        self._kill_processes()
        for task in list(self.tasks):
            if self._stop_count > 1:
                close_coroutine(task.get_coro())
            task.cancel()
        if self.tasks and self._stop_count > _MAX_STOP_ATTEMPTS:
            return False
        return all(call.interrupt_count < _MAX_STOP_ATTEMPTS for call in calls)

    def _kill_processes(self) -> None:
        # SIGSTOP first, so that no process forks between the scan and SIGKILL.
        stopped_pids: set[int] = set()
        while new_pids := self._list_processes() - stopped_pids:
            _send_signal(new_pids, signal.SIGSTOP)
            stopped_pids |= new_pids
        _send_signal(stopped_pids, signal.SIGKILL)

    def _list_processes(self) -> set[int]:
        """Return the live processes that the job has started, and their descendants."""
        root_pids = self.pids.copy()
        for call in list(self.thread_calls):  # `os.system` is not tracked, but it blocks its thread.
            root_pids.update(map(int, _read_proc(f"self/task/{call.native_id}/children").split()))
        if not root_pids:
            return set()
        tag = f"{_TAG_VARIABLE}={self.tag}".encode()
        pids: set[int] = set()
        for pid in _list_descendants(os.getppid()):  # The parent is the subreaper.
            if pid in root_pids or tag in _read_proc(f"{pid}/environ"):
                pids.update([pid], _list_descendants(pid))
        return {pid for pid in pids if _read_proc(f"{pid}/stat").rpartition(b") ")[2][:1] not in (b"", b"Z")}


class _ThreadCall:
    """A function that a job runs in another thread, which may belong to a pool. It can be interrupted."""

    def __init__(self, resources: JobResources, function: Callable[..., Any]) -> None:
        self._resources = resources
        self._function = function
        self._lock = threading.Lock()
        self._thread_id: int | None = None
        self._is_interrupted = False
        self.native_id = 0
        self.interrupt_count = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        token = current_resources.set(self._resources)
        try:
            try:
                self.native_id = threading.get_native_id()
                self._thread_id = threading.get_ident()
                if self._is_interrupted:
                    raise JobStopped
                return self._function(*args, **kwargs)
            finally:
                self._release_thread()
        finally:
            self._release_thread()  # JobStopped may have been raised inside the first call.
            current_resources.reset(token)

    def interrupt_thread(self) -> None:
        """Raise JobStopped at the thread's next Python instruction. A blocking call has to return first."""

        def count_delivery(_: BaseException) -> None:
            self.interrupt_count += 1

        exception_class = type("JobStopped", (JobStopped,), {"__init__": count_delivery})
        with self._lock:
            self._is_interrupted = True
            if self._thread_id is not None:
                thread_id = ctypes.c_ulong(self._thread_id)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(exception_class))

    def _release_thread(self) -> None:
        with self._lock:
            self._thread_id = None
        self._resources.thread_calls.discard(self)


def close_coroutine(coroutine: Any) -> None:
    """Stop a coroutine that ignores cancellation."""
    with contextlib.suppress(Exception):  # Its cleanup may raise, or try to await.
        coroutine.close()


def track_tasks(loop: "asyncio.AbstractEventLoop") -> None:
    """Add each task that a job creates on `loop` to its `JobResources`."""
    import asyncio

    def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coroutine, loop=loop, **options)
        if resources := current_resources.get():
            resources.tasks.add(task)
            task.add_done_callback(resources.tasks.discard)
        return task

    loop.set_task_factory(create_task)


def track_threads_and_processes() -> None:
    """Wrap the standard library's methods that start threads and processes. Call this once in a function process."""
    for cls, name, wrapper in (
        (threading.Thread, "start", _start_thread),
        (ThreadPoolExecutor, "submit", _submit_call),
        (ProcessPoolExecutor, "submit", _submit_call),
        (subprocess.Popen, "__init__", _start_subprocess),
        (BaseProcess, "start", _start_process),
    ):
        setattr(cls, name, _wrap_method(getattr(cls, name), wrapper))


def _wrap_method(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Return a method that calls `wrapper(resources, method, ...)` inside a job, and `method` outside."""

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        resources = current_resources.get()
        return wrapper(resources, method, *args, **kwargs) if resources else method(*args, **kwargs)

    return call


def _start_thread(resources: JobResources, start: Callable[..., None], thread: Any, /) -> None:
    call = _ThreadCall(resources, thread.run)

    def run() -> None:
        del thread.run  # Breaks the reference cycle.
        with contextlib.suppress(JobStopped):
            call()

    thread.run = run
    resources.thread_calls.add(call)
    try:
        start(thread)
    except RuntimeError:
        resources.thread_calls.discard(call)
        raise


def _submit_call(
    resources: JobResources, submit: Callable[..., Any], executor: Any, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    call = _ThreadCall(resources, function)
    is_thread_pool = isinstance(executor, ThreadPoolExecutor)
    token = current_resources.set(None)  # The pool's workers may serve other jobs too.
    try:
        future = submit(executor, call if is_thread_pool else function, *args, **kwargs)
    finally:
        current_resources.reset(token)

    def forget_call(_: object) -> None:
        resources.futures.discard(future)
        resources.thread_calls.discard(call)

    resources.futures.add(future)
    resources.thread_calls.add(call)
    future.add_done_callback(forget_call)
    return future


def _start_subprocess(
    resources: JobResources, initialize: Callable[..., None], process: Any, /, *args: Any, **kwargs: Any
) -> None:
    if len(args) <= 10 and kwargs.get("env") is None:  # `env` is the eleventh parameter.
        kwargs["env"] = os.environ | {_TAG_VARIABLE: resources.tag}
    initialize(process, *args, **kwargs)
    resources.pids.add(process.pid)


def _start_process(resources: JobResources, start: Callable[..., None], process: Any, /) -> None:
    start(process)
    resources.pids.add(process.pid)


def _list_descendants(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for thread_id in os.listdir(f"/proc/{pid}/task"):
            for child_pid in map(int, _read_proc(f"{pid}/task/{thread_id}/children").split()):
                yield child_pid
                yield from _list_descendants(child_pid)


def _read_proc(path: str) -> bytes:
    try:
        return Path("/proc", path).read_bytes()
    except OSError:  # The process or thread has ended.
        return b""


def _send_signal(pids: set[int], signal_number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal_number)
