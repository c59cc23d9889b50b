"""The job process: drop its privileges, wait for one request, run the program, and exit."""

import _signal  # type: ignore[import-not-found]  # The enum wrappers of `signal` cost page faults in every process.
import math
import os
import resource
import select
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from skillq_sandbox.constants import MAX_OPEN_FILES, THREADS_PER_PROCESS, WORKING_DIRECTORY
from skillq_sandbox.guest import finalization, seccomp, syscalls

Rlimits = list[tuple[int, tuple[int, int]]]
"""The arguments of each `resource.setrlimit` call."""

_CHANNEL_FD = 3
_MONITOR_FD = 4
_READ_BYTES = 1 << 16
_THREAD_STACK_MB = 8


class Program(Protocol):
    """What an entrypoint module's `prepare_program` creates in the init process. Each job process inherits it."""

    def prepare_process(self) -> None:
        """Do the setup that does not depend on the request, while the job process would otherwise be idle."""

    def handle_request(self, payload: bytes, send: Callable[[bytes], None], channel_fd: int) -> int:
        """Run the program on `payload`, and return its exit code, which is negative for a signal.

        `send` writes one line to the host. The host's responses can be read from `channel_fd`.
        """


def compute_rlimits(limits: dict[str, Any]) -> Rlimits:
    """Return the kernel limits that apply between the host's measurements.

    Each is above its value in `limits`, so that the host detects the violation first and can name the limit.
    """
    max_threads = limits["processes"] * THREADS_PER_PROCESS
    rlimits = []
    for kind, maximum in (
        (resource.RLIMIT_NPROC, max_threads + 2),
        (resource.RLIMIT_CPU, math.ceil(limits["cpu_s"]) + 1),
        (resource.RLIMIT_DATA, (2 * limits["memory_mb"] + 1024 + max_threads * _THREAD_STACK_MB) << 20),
        (resource.RLIMIT_FSIZE, (limits["disk_mb"] + 1) << 20),
        (resource.RLIMIT_NOFILE, MAX_OPEN_FILES),
        (resource.RLIMIT_CORE, 0),
    ):
        _, hard_limit = resource.getrlimit(kind)
        if not 0 <= hard_limit < maximum:  # Otherwise the worker's own limit is lower.
            rlimits.append((kind, (maximum, maximum)))
    return rlimits


def run_job_process(
    program: Program, rlimits: Rlimits, channel_fd: int, stdout_fd: int, stderr_fd: int, monitor_fd: int | None = None
) -> NoReturn:
    """Serve one request from `channel_fd` with `program`, in a newly forked process, and exit.

    `monitor_fd` is the socket of the host's `StreamPathMonitor`, in a sandbox that has no /proc/self.
    """
    try:
        for source_fd, target_fd in ((stdout_fd, 1), (stderr_fd, 2), (channel_fd, _CHANNEL_FD)):
            os.dup2(source_fd, target_fd)
        os.set_inheritable(_CHANNEL_FD, False)
        if monitor_fd is not None:
            os.dup2(monitor_fd, _MONITOR_FD)
        os.closerange(_MONITOR_FD if monitor_fd is None else _MONITOR_FD + 1, 1 << 20)
        _confine_process(rlimits)
        program.prepare_process()
        finalization.prefault_exit_path()
        if payload := _read_request():
            if monitor_fd is not None:
                _serve_monitor_request()
            finalization.exit_interpreter(program.handle_request(payload, _send_line, _CHANNEL_FD))
    except BaseException as error:
        os.write(2, f"{error!r}\n".encode())
    finally:
        os._exit(os.EX_SOFTWARE)


def _read_request() -> bytes:
    """Return the request's line, or b"" if the host has closed the channel.

    The host sends nothing else except in response to a message, so this cannot read too far.
    """
    chunks = []
    while chunk := os.read(_CHANNEL_FD, _READ_BYTES):
        chunks.append(chunk)
        if chunk[-1:] == b"\n":
            break
    return b"".join(chunks)


def _serve_monitor_request() -> None:
    """If the host has asked for it, send a listener for this process tree's path lookups. Close the socket."""
    readable_fds, _, _ = select.select([_MONITOR_FD], [], [], 0)
    if not readable_fds:
        os.close(_MONITOR_FD)
        return
    with socket.socket(fileno=_MONITOR_FD) as monitor_socket:
        monitor_socket.recv(1)
        listener_fd = syscalls.create_seccomp_listener(
            seccomp.get_seccomp_syscall_number(), seccomp.build_path_filter()
        )
        if listener_fd is not None:
            socket.send_fds(monitor_socket, [b"1"], [listener_fd])
            os.close(listener_fd)


def _confine_process(rlimits: Rlimits) -> None:
    """Drop all capabilities, apply `rlimits`, and reset the signal and random state that was inherited."""
    os.setsid()
    os.chdir(WORKING_DIRECTORY)
    # In a new user namespace RLIMIT_NPROC counts from zero. Without a uid mapping, no nested one can be created.
    syscalls.unshare_namespaces(syscalls.CLONE_NEWUSER)
    syscalls.set_capabilities(0)
    for kind, values in rlimits:
        resource.setrlimit(kind, values)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Otherwise every job process would draw the same numbers.


def _send_line(line: bytes) -> None:
    unsent = memoryview(line + b"\n")
    while unsent:
        unsent = unsent[os.write(_CHANNEL_FD, unsent) :]
