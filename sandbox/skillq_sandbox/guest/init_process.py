"""The init process: PID 1 of one sandbox's namespaces. It keeps a job process ready, and reaps its process tree.

It never runs the program or reads a request, so every job process starts from the same memory.
"""

import contextlib
import itertools
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

from skillq_sandbox import ipc
from skillq_sandbox.constants import BACKGROUND_GRACE_S, WORKING_DIRECTORY
from skillq_sandbox.guest import finalization, job_process, syscalls, system_files

_MAX_INODES = 20_000
_TMPFS_BYTES_WITH_DISK = 64 << 20
_PAGE_BYTES = 4096
_JOBLIB_WORKER_MB = 200

ExitReport = dict[str, float]
"""The resource totals and the `exit_code` of one execution, as the host's `Sandbox` reads them."""


class InitProcess:
    def __init__(self, control_socket: socket.socket, prepare_program: Callable[[Any], job_process.Program]) -> None:
        """Set up the sandbox's mounts, receive the program's files and settings from the host, and prepare it."""
        self._control_socket = control_socket
        os.setsid()
        syscalls.mount_tmpfs("/skill", "mode=0755")
        ipc.send_message(control_socket, "hello")  # The host reads our pid from this message's credentials.
        self._transfer_descriptors("program_directory", [os.open("/skill", os.O_RDONLY)])
        settings, (socket_requests_fd,) = ipc.receive_message(control_socket)
        self._socket_requests = socket.socket(fileno=socket_requests_fd)
        self._disk_directory_name = settings["disk_directory_name"]
        self._disk_bytes = settings["disk_bytes"]
        limits = settings["limits"]
        self._rlimits = job_process.compute_rlimits(limits)
        self._has_proc = system_files.mount_proc(limits["memory_mb"])
        system_files.mount_terminals()
        syscalls.enable_loopback()
        # With n_jobs=-1, joblib would start one interpreter for each of the host's CPUs, whatever the limits.
        worker_count = min(limits["processes"] // 2, limits["memory_mb"] // _JOBLIB_WORKER_MB)
        os.environ["LOKY_MAX_CPU_COUNT"] = str(max(worker_count, 1))
        self._program = prepare_program(settings["options"])
        syscalls.remount_read_only("/skill")
        self._sigchld_fd = syscalls.create_sigchld_descriptor()
        ipc.send_message(control_socket, "ready")

    def serve_requests(self) -> None:
        """Run one job process after another, each with an empty /job. Raises once the host closes its socket."""
        for sequence_number in itertools.count():
            self._mount_job_directory(sequence_number)
            pid = self._fork_job_process(sequence_number)
            report = self._reap_process_tree(pid, sequence_number)
            followed_descriptors = [] if self._has_proc else system_files.list_followed_descriptor_links()
            ipc.send_message(self._control_socket, {**report, "followed_descriptors": followed_descriptors})
            syscalls.unmount_lazily("/job")

    def _mount_job_directory(self, sequence_number: int) -> None:
        # One page more than the limit, so that a full tmpfs proves that the limit was exceeded.
        size = _TMPFS_BYTES_WITH_DISK if self._disk_directory_name else self._disk_bytes + _PAGE_BYTES
        syscalls.mount_tmpfs("/job", f"size={size},nr_inodes={_MAX_INODES},mode=0755")
        for name in ("work", "tmp", "shm"):
            os.mkdir(f"/job/{name}")
        if self._disk_directory_name:
            for name in ("work", "tmp"):
                directory = f"/disk/{self._disk_directory_name}/{sequence_number}/{name}"
                os.makedirs(directory)
                syscalls.bind_mount(directory, f"/job/{name}")
        if not self._has_proc:
            system_files.create_descriptor_links()

    def _fork_job_process(self, sequence_number: int) -> int:
        """Fork a job process, send the host its ends of that process's descriptors, and return the pid."""
        host_channel, job_channel = (end.detach() for end in socket.socketpair())
        stdout_reader, stdout_writer = _create_named_pipe("/job/stdout")
        stderr_reader, stderr_writer = _create_named_pipe("/job/stderr")
        listener = socket.create_server(("127.0.0.1", 0))
        proxy_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        proxy_fd = listener.detach()
        # Without /proc/self, the host may ask the job process for a seccomp listener (stream_path_monitor.py).
        host_monitor_fds: list[int] = []
        job_monitor_fds: list[int] = []
        if not self._has_proc:
            host_monitor_fds, job_monitor_fds = ([end.detach()] for end in socket.socketpair())
        finalization.freeze_preloaded_state()
        pid = os.fork()
        if pid == 0:
            self._control_socket.detach()
            self._socket_requests.detach()
            if self._disk_directory_name:
                # /disk holds other executions' directories. If masking it fails, this process exits without a request.
                syscalls.unshare_namespaces(syscalls.CLONE_NEWNS)
                syscalls.mount_tmpfs("/disk", "size=4k,mode=0")
                syscalls.remount_read_only("/disk")
            for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
                os.environ[name] = proxy_url
            job_process.run_job_process(
                self._program, self._rlimits, job_channel, stdout_writer, stderr_writer, *job_monitor_fds
            )
        for fd in (job_channel, stdout_writer, stderr_writer, *job_monitor_fds):
            os.close(fd)
        directory_fd = os.open(WORKING_DIRECTORY, os.O_RDONLY)
        self._transfer_descriptors(
            sequence_number, [host_channel, stdout_reader, stderr_reader, proxy_fd, directory_fd, *host_monitor_fds]
        )
        return pid

    def _transfer_descriptors(self, message: object, fds: list[int]) -> None:
        """Send `message` and `fds` to the host, and close our copies."""
        ipc.send_message(self._control_socket, message, fds)
        for fd in fds:
            os.close(fd)

    def _serve_socket_request(self) -> None:
        """Answer a request for an unconnected socket in this sandbox's network namespace."""
        family, _ = ipc.receive_message(self._socket_requests)
        try:
            with socket.socket(family) as new_socket:
                ipc.send_message(self._socket_requests, "socket", [new_socket.fileno()])
        except OSError:  # The kernel lacks this address family.
            ipc.send_message(self._socket_requests, "unsupported")

    def _reap_process_tree(self, job_pid: int, sequence_number: int) -> ExitReport:
        """Wait until `job_pid` exits or the host requests a kill, then kill and reap every remaining process.

        After the job process exits, its descendants have BACKGROUND_GRACE_S to finish.
        """
        report: ExitReport = {"cpu_s": 0, "memory_mb": 0, "fault_count": 0}
        poll = select.poll()
        for fd in (self._sigchld_fd, self._control_socket.fileno(), self._socket_requests.fileno()):
            poll.register(fd, select.POLLIN)
        grace_deadline = None
        while grace_deadline is None or (_has_children() and time.monotonic() < grace_deadline):
            timeout_ms = None if grace_deadline is None else max(grace_deadline - time.monotonic(), 0) * 1000
            ready_fds = dict(poll.poll(timeout_ms))
            if self._sigchld_fd in ready_fds:
                os.read(self._sigchld_fd, 4096)
                _reap_children(job_pid, report, os.WNOHANG)  # Zombies would count against the process limit.
            if grace_deadline is None and "exit_code" in report:
                grace_deadline = time.monotonic() + BACKGROUND_GRACE_S
            if self._socket_requests.fileno() in ready_fds:
                self._serve_socket_request()
            if self._control_socket.fileno() in ready_fds:
                # A kill request has a sequence number, because it can arrive after its execution has ended.
                number_to_kill, _ = ipc.receive_message(self._control_socket)
                if number_to_kill == sequence_number:
                    break
        exited_count = 1 if "exit_code" in report else 0
        with contextlib.suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)  # Every other process of this PID namespace.
        report["killed_count"] = _reap_children(job_pid, report, wait_flags=0)
        report["process_count"] = report["killed_count"] + exited_count
        return report


def _reap_children(job_pid: int, report: ExitReport, wait_flags: int) -> int:
    """Reap exited children, add their usage and the exit code of `job_pid` to `report`, and return their number."""
    reaped_count = 0
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, status, usage = os.wait4(-1, wait_flags)
            if pid == 0:
                break
            reaped_count += 1
            report["cpu_s"] += usage.ru_utime + usage.ru_stime
            report["fault_count"] += usage.ru_minflt
            report["memory_mb"] = max(report["memory_mb"], usage.ru_maxrss / 1024)
            if pid == job_pid:
                report["exit_code"] = os.waitstatus_to_exitcode(status)
    return reaped_count


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _create_named_pipe(path: str) -> tuple[int, int]:
    """Return its read and write descriptors. Unlike an anonymous pipe, it lets /dev/stdout work without /proc."""
    os.mkfifo(path)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
