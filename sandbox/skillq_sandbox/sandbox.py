"""The host's handle on one sandbox: execute one request at a time, and enforce the program's limits on it.

The init process (guest/init_process.py) is at the other end of the control socket. For each execution it sends a
sequence number with the `_JobDescriptors` of a new job process, and later an exit report. The host sends that number
back to have the job process killed.
"""

import contextlib
import dataclasses
import errno
import os
import signal
import socket
import struct
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from skillq_sandbox import file_transfer, ipc, resource_usage, scratch
from skillq_sandbox.constants import BACKGROUND_GRACE_S, MB, WORKING_DIRECTORY
from skillq_sandbox.fork_server_handle import NAMESPACE_ADVICE, START_TIMEOUT_S, ForkServerHandle
from skillq_sandbox.models import (
    ExecutionRequest,
    ExecutionResult,
    ProgramSpec,
    SandboxUnavailableError,
    StreamedFile,
    TerminationReason,
)
from skillq_sandbox.stream_path_monitor import StreamPathMonitor, contains_stream_path
from skillq_sandbox.streams import JobStreams

_MEASUREMENT_INTERVAL_S = 0.01
_LATE_MEASUREMENT_INTERVAL_S = 0.03
"""Applies after an execution's first second."""
_IDLE_MB = 4
"""The approximate memory of an init process and its waiting job process, beyond what they share with their server."""
_FILE_OVERHEAD_BYTES = 4096
_KILLED_WARNING = f"skillq: killed background processes {BACKGROUND_GRACE_S} s after the program's exit.\n".encode()


class SandboxLostError(Exception):
    """Something other than this handle terminated the sandbox. `started` is whether the request may have run."""

    def __init__(self, *, started: bool) -> None:
        self.started = started


class _JobDescriptors(NamedTuple):
    """The host's file descriptors for one job process, in the order in which the init process sends them."""

    channel: int
    stdout: int
    stderr: int
    proxy_listener: int
    working_directory: int
    monitor_socket: int | None = None
    """Present only if the sandbox has no /proc/self."""


class Sandbox:
    def __init__(self, server: ForkServerHandle, program: ProgramSpec) -> None:
        """Fork a sandbox from `server`, and load `program` into it. Raises SandboxUnavailableError."""
        self.program = program
        self._reaped_cpu_s = 0.0
        self._reaped_fault_count = 0
        program_files = program.load_files()
        self._contains_stream_path = contains_stream_path(program_files.values())
        scratch_directory = program.server_spec.scratch_directory
        self._disk_directory = scratch_directory and scratch.create_sandbox_directory(scratch_directory)
        program_bytes = sum(len(content) + _FILE_OVERHEAD_BYTES for content in program_files.values())
        self._disk_bytes = program.limits.disk_mb * MB + (program_bytes if program.select_working_files else 0)
        self._program_files = program_files if program.select_working_files else {}
        self.memory_mb = _IDLE_MB + (program_bytes + sum(map(len, self._program_files.values()))) / MB
        self._resources = contextlib.ExitStack()
        self._socket_lock = threading.Lock()
        self._disk_quota: scratch.DiskQuota | None = None
        self._next_job_process: tuple[int, list[int]] | None = None  # Its sequence number and its descriptors.
        self._control_socket, guest_socket = ipc.create_socket_pair()
        try:
            self._start_init_process(server, guest_socket)
            self._load_program(program_files)
        except (OSError, EOFError) as error:
            self.close()
            raise SandboxUnavailableError(
                f"The sandbox could not create its namespaces ({error!r}).", NAMESPACE_ADVICE
            ) from error

    def run(self, request: ExecutionRequest) -> ExecutionResult:
        """Execute `request` in the waiting job process. Raises SandboxLostError."""
        started = False
        fds: list[int] = []
        monitor = None
        try:
            sequence_number, fds = self._next_job_process or ipc.receive_message(self._control_socket)
            self._next_job_process = None
            if ipc.is_readable(self._control_socket):  # An exit report: the job process died while it waited.
                raise EOFError
            started = True
            descriptors = _JobDescriptors(*fds)
            monitor = self._start_stream_path_monitor(request, descriptors.monitor_socket)
            if self._disk_directory is None:
                return self._execute_request(request, sequence_number, descriptors, monitor)
            job_directory = self._disk_directory / str(sequence_number)
            self._disk_quota = scratch.DiskQuota(job_directory, self._disk_bytes, self._init_pid)
            result = self._execute_request(request, sequence_number, descriptors, monitor)
            scratch.remove_tree(job_directory)
            return result
        except (ConnectionError, TimeoutError, EOFError) as error:
            raise SandboxLostError(started=started) from error
        finally:
            if monitor:
                monitor.close()
            for fd in fds:
                os.close(fd)

    def accept_job_process(self) -> bool:
        """Receive the descriptors of the next job process. Return False if they have not arrived yet.

        They must not stay queued, because Linux counts descriptors in flight against all the user's processes.
        """
        if not ipc.is_readable(self._control_socket):
            return False
        with contextlib.suppress(OSError, EOFError):  # The next `run` detects the lost sandbox.
            self._next_job_process = ipc.receive_message(self._control_socket)
        return True

    def close(self) -> None:
        if self._next_job_process:
            _, fds = self._next_job_process
            self._next_job_process = None
            for fd in fds:
                os.close(fd)
        if self._disk_directory and self._control_socket.fileno() >= 0:
            with contextlib.suppress(OSError):  # Until the init process exits, it may create more directories.
                self._control_socket.shutdown(socket.SHUT_WR)
                while self._control_socket.recv(4096):
                    pass
            scratch.remove_tree(self._disk_directory)
        self._control_socket.close()
        self._resources.close()

    def _start_init_process(self, server: ForkServerHandle, guest_socket: socket.socket) -> None:
        self._control_socket.settimeout(START_TIMEOUT_S)
        self._control_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with guest_socket:
            server.fork_sandbox(guest_socket)
        self._init_pid = self._receive_init_pid()
        if not os.path.exists(f"/proc/{self._init_pid}/task/{self._init_pid}/children"):
            self.close()
            raise SandboxUnavailableError(
                "The limits cannot be enforced, because /proc does not show the sandbox's process tree.",
                "Use a kernel with CONFIG_PROC_CHILDREN, as the major distributions have.",
            )
        with contextlib.suppress(OSError):  # If the host runs out of memory, the kernel kills a job, not the worker.
            Path(f"/proc/{self._init_pid}/oom_score_adj").write_text("1000")

    def _receive_init_pid(self) -> int:
        """Return the pid in the credentials of the first message, which the kernel translates into our namespace."""
        credentials = struct.Struct("3i")
        data, ancillary_data, _, _ = self._control_socket.recvmsg(4096, socket.CMSG_SPACE(credentials.size))
        if data != b'"hello"':  # The fork server sent an error message instead.
            raise EOFError(data.decode())
        self._control_socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 0)
        pid: int = credentials.unpack(ancillary_data[0][2])[0]
        return pid

    def _load_program(self, program_files: Mapping[str, bytes]) -> None:
        """Write `program_files` to /skill, send the settings, and wait until the init process has prepared them."""
        _, (directory_fd,) = ipc.receive_message(self._control_socket)
        try:
            file_transfer.write_files(directory_fd, program_files, mode=0o755)
        finally:
            os.close(directory_fd)
        self._socket_requests, guest_socket = ipc.create_socket_pair()
        self._resources.enter_context(self._socket_requests).settimeout(START_TIMEOUT_S)
        settings = {
            "limits": dataclasses.asdict(self.program.limits),
            "options": self.program.options,
            "disk_bytes": self._disk_bytes,
            "disk_directory_name": self._disk_directory and self._disk_directory.name,
        }
        with guest_socket:
            ipc.send_message(self._control_socket, settings, [guest_socket.fileno()])
        ipc.receive_message(self._control_socket)

    def _create_socket(self, family: socket.AddressFamily) -> socket.socket:
        """Implements `SocketFactory`. The proxy's threads call it."""
        with self._socket_lock, contextlib.suppress(EOFError):
            ipc.send_message(self._socket_requests, family)
            _, fds = ipc.receive_message(self._socket_requests)
            if fds:
                return socket.socket(fileno=fds[0])
        raise OSError(f"The sandbox did not create a socket of family {family.name}.")

    def _start_stream_path_monitor(self, request: ExecutionRequest, socket_fd: int | None) -> StreamPathMonitor | None:
        """Return None if the sandbox has /proc/self, or if neither the program nor `request` names a stream's path."""
        if socket_fd is None:
            return None
        if self._contains_stream_path or contains_stream_path([request.payload, *request.files.values()]):
            return StreamPathMonitor(socket_fd)
        return None

    def _execute_request(
        self, request: ExecutionRequest, sequence_number: int, fds: _JobDescriptors, monitor: StreamPathMonitor | None
    ) -> ExecutionResult:
        limits = self.program.limits
        streams = JobStreams(
            request,
            channel_fd=fds.channel,
            stdout_fd=fds.stdout,
            stderr_fd=fds.stderr,
            proxy_fd=fds.proxy_listener,
            control_fd=self._control_socket.fileno(),
            max_bytes=int(limits.output_mb * MB),
            create_socket=self._create_socket,
        )
        working_files = self._select_working_files(request)
        result = ExecutionResult()
        reason = self._write_working_directory(fds.working_directory, working_files, request.files)
        started_at = time.monotonic()
        reason = reason or self._monitor_execution(request, streams, result, fds.working_directory, started_at)
        if reason:
            ipc.send_message(self._control_socket, sequence_number)  # The request to kill the job process.
        exit_report, _ = ipc.receive_message(self._control_socket)  # It is sent once the whole process tree is dead.
        streams.read_remaining()

        result.wall_s = time.monotonic() - started_at
        result.exit_code = exit_report["exit_code"]
        result.cpu_s = exit_report["cpu_s"]
        result.memory_mb = max(result.memory_mb, exit_report["memory_mb"])
        result.reply = streams.reply
        result.stdout = streams.stdout
        result.stderr = streams.stderr
        self._reaped_cpu_s += result.cpu_s
        self._reaped_fault_count += exit_report["fault_count"]

        # The kernel's totals reveal a limit that was exceeded between two measurements, whatever the program replied.
        total_usage = resource_usage.ResourceUsage(
            cpu_s=result.cpu_s, memory_mb=result.memory_mb, process_count=exit_report["process_count"]
        )
        reason = reason or total_usage.find_exceeded_limit(limits)
        reason = reason or self._find_output_or_disk_violation(streams, fds.working_directory, pids=None)
        if reason is None and result.exit_code == -signal.SIGXFSZ:
            reason = TerminationReason.DISK
        followed_descriptors = exit_report["followed_descriptors"]
        are_links_correct = monitor.has_verified(followed_descriptors) if monitor else not followed_descriptors
        if reason is None and not are_links_correct:
            reason = TerminationReason.NO_PROC
        result.termination_reason = reason
        if reason is None:
            if exit_report["killed_count"]:
                result.stderr += _KILLED_WARNING
            _collect_output_files(fds.working_directory, {**working_files, **request.files}, request, result)
        return result

    def _select_working_files(self, request: ExecutionRequest) -> dict[str, bytes]:
        """Return the program's files for the working directory. An input file replaces one of the same name."""
        if self.program.select_working_files is None:
            return {}
        names = self.program.select_working_files(request)
        return {name: self._program_files[name] for name in names if name not in request.files}

    def _write_working_directory(
        self, directory_fd: int, working_files: Mapping[str, bytes], input_files: Mapping[str, bytes | StreamedFile]
    ) -> TerminationReason | None:
        """Write both sets of files, or return the reason why they cannot be written."""
        if not working_files and not input_files:
            return None
        if sum(map(len, input_files.values())) > self.program.limits.disk_mb * MB:
            return TerminationReason.DISK  # Checked first, so that streamed files are not downloaded in vain.
        try:
            file_transfer.write_files(directory_fd, working_files, mode=0o755)
            file_transfer.write_files(directory_fd, input_files)
        except OSError as error:
            if error.errno == errno.ENOSPC:
                return TerminationReason.DISK
            if error.errno in (errno.EISDIR, errno.ENOTDIR):
                return TerminationReason.NAME_CONFLICT
            raise
        return None

    def _monitor_execution(
        self,
        request: ExecutionRequest,
        streams: JobStreams,
        result: ExecutionResult,
        directory_fd: int,
        started_at: float,
    ) -> TerminationReason | None:
        """Serve `streams` until the exit report arrives, or return the reason to kill the program.

        Records the peak memory in `result`.
        """
        limits = self.program.limits
        next_measurement_at = started_at + _MEASUREMENT_INTERVAL_S
        history = resource_usage.MeasurementHistory(earlier_fault_count=self._reaped_fault_count)
        while not streams.poll_streams(next_measurement_at - time.monotonic()):
            now = time.monotonic()
            if streams.has_overflowed:
                return TerminationReason.OUTPUT
            if now < next_measurement_at:
                continue
            if request.should_stop():
                return TerminationReason.STOPPED
            if now - started_at > limits.timeout_s:
                return TerminationReason.TIME
            usage = resource_usage.measure_process_tree(self._init_pid, limits, history)
            usage.cpu_s -= self._reaped_cpu_s
            result.memory_mb = max(result.memory_mb, usage.memory_mb)
            reason = usage.find_exceeded_limit(limits)
            if reason := reason or self._find_output_or_disk_violation(streams, directory_fd, usage.pids):
                return reason
            interval_s = _MEASUREMENT_INTERVAL_S if now - started_at < 1 else _LATE_MEASUREMENT_INTERVAL_S
            next_measurement_at = time.monotonic() + interval_s
        return None

    def _find_output_or_disk_violation(
        self, streams: JobStreams, directory_fd: int, pids: Sequence[int] | None
    ) -> TerminationReason | None:
        """`pids` are the program's processes, or None once it has exited."""
        if streams.has_overflowed:
            return TerminationReason.OUTPUT
        if self._disk_quota:
            is_full = self._disk_quota.is_exceeded(pids or (), force_measurement=pids is None)
        else:
            tmpfs = os.statvfs(directory_fd)
            is_full = not tmpfs.f_bavail or not tmpfs.f_favail
        return TerminationReason.DISK if is_full else None


def _collect_output_files(
    directory_fd: int,
    initial_files: Mapping[str, bytes | StreamedFile],
    request: ExecutionRequest,
    result: ExecutionResult,
) -> None:
    """Add the files that differ from `initial_files` to `result`, and a warning per skipped entry to its stderr."""
    warnings: list[str] = []
    deleted_names: list[str] = []
    try:
        result.files = file_transfer.collect_files(
            directory_fd,
            initial_files,
            request.large_file_sink,
            WORKING_DIRECTORY,
            on_skipped=warnings.append,
            on_deleted=deleted_names.append,
        )
    except file_transfer.TooManyFilesError:
        result.termination_reason = TerminationReason.FILES
    result.deleted_files = [name for name in deleted_names if name in request.files]
    result.stderr += "".join(warnings).encode()
