"""Detect a wrong use of /dev/stdin, /dev/stdout, /dev/stderr or /dev/fd/N in a sandbox that has no /proc/self.

There, these paths are links to the job's streams. That is correct only for a process whose own descriptor is still that
stream, and not for one in a pipeline or a command substitution. Following a link updates its access time, and the init
process reports which links were followed. Such an execution is rejected unless a monitor has verified every use.

A monitor receives a seccomp notification for each system call that looks up a path, which makes those calls slower. It
is therefore started only for an execution whose program or request contains one of the paths. It never changes a system
call and is no security boundary: a program that evades it only falsifies its own result.
"""

import contextlib
import fcntl
import os
import posixpath
import re
import select
import socket
import struct
import threading
from collections.abc import Iterable

from skillq_sandbox.constants import STANDARD_STREAMS
from skillq_sandbox.guest import seccomp

_STREAM_PATH_PREFIX = re.compile(rb"/dev/(?:std|fd/)")
_DESCRIPTOR_PATH = re.compile(r"/+(?:dev|job)/fd/([0-9]{1,9})")
_DESCRIPTORS_BY_PATH = {f"dev/{name}": descriptor for descriptor, name in enumerate(STANDARD_STREAMS)}
_MAX_PATH_BYTES = 4096
_AT_FDCWD = -100

_SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
_SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
_SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")
"""Of `struct seccomp_notif`: the id, the thread id, the system call's number, and its arguments."""
_RESPONSE = struct.Struct("=QqiI")
"""`struct seccomp_notif_resp`: the id, the return value, the errno, and the flags."""


def contains_stream_path(contents: Iterable[object]) -> bool:
    """Return whether any bytes object in `contents` contains the path of a standard stream or of a descriptor."""
    return any(isinstance(content, bytes) and _STREAM_PATH_PREFIX.search(content) for content in contents)


class StreamPathMonitor:
    """Verifies the path lookups of one execution, in a thread."""

    def __init__(self, socket_fd: int) -> None:
        """Ask the job process at the other end of `socket_fd` for a seccomp listener, before it has its request."""
        self._verified_descriptors: set[int] = set()
        self._has_mismatch = False
        self._has_unreadable_process = False
        self._syscalls_by_number = seccomp.get_path_syscalls()
        os.write(socket_fd, b"1")
        self._socket = socket.socket(fileno=os.dup(socket_fd))
        self._socket.setblocking(True)
        self._stop_fd = os.eventfd(0)
        self._thread = threading.Thread(target=self._serve_notifications, name="stream-path-monitor", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)  # The thread may still be waiting for the listener.
        os.eventfd_write(self._stop_fd, 1)
        self._thread.join()
        self._socket.close()
        os.close(self._stop_fd)

    def has_verified(self, followed_descriptors: Iterable[int]) -> bool:
        """Return whether no lookup was wrong, and the links of all `followed_descriptors` were seen in correct ones."""
        verified_descriptors = set() if self._has_unreadable_process else self._verified_descriptors
        return not self._has_mismatch and verified_descriptors.issuperset(followed_descriptors)

    def _serve_notifications(self) -> None:
        try:
            _, fds, _, _ = socket.recv_fds(self._socket, 1, 1, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:  # The job process was killed before it had a request.
            return
        if not fds:  # The kernel or the container does not allow seccomp notifications.
            return
        with open(fds[0], "rb", buffering=0) as listener:
            poll = select.poll()
            poll.register(listener, select.POLLIN)
            poll.register(self._stop_fd, select.POLLIN)
            while poll.poll() == [(listener.fileno(), select.POLLIN)]:
                # ENOENT: a signal has interrupted the system call.
                with contextlib.suppress(FileNotFoundError, InterruptedError):
                    self._answer_notification(listener.fileno())

    def _answer_notification(self, listener_fd: int) -> None:
        notification = bytearray(_NOTIFICATION.size)
        fcntl.ioctl(listener_fd, _SECCOMP_IOCTL_NOTIF_RECV, notification)
        notification_id, thread_id, number, *arguments = _NOTIFICATION.unpack(notification)
        try:
            self._check_lookup(f"/proc/{thread_id}", self._syscalls_by_number[number], arguments)
        except PermissionError:
            self._has_unreadable_process = True
        except (OSError, OverflowError):
            pass  # The process was killed, or an argument is invalid and the system call fails too.
        response = bytearray(_RESPONSE.pack(notification_id, 0, 0, _SECCOMP_USER_NOTIF_FLAG_CONTINUE))
        fcntl.ioctl(listener_fd, _SECCOMP_IOCTL_NOTIF_SEND, response)

    def _check_lookup(self, process_directory: str, syscall: seccomp.PathSyscall, arguments: list[int]) -> None:
        path = _read_path(process_directory, arguments[syscall.path_index])
        name = posixpath.basename(path)
        if name not in STANDARD_STREAMS and not name.isdigit():
            return
        if not path.startswith("/"):
            (directory_fd,) = struct.unpack("i", struct.pack("I", arguments[0] & 0xFFFFFFFF))
            uses_directory_fd = syscall.path_index == 1 and directory_fd != _AT_FDCWD
            directory_link = f"fd/{directory_fd}" if uses_directory_fd else "cwd"
            path = posixpath.join(os.readlink(f"{process_directory}/{directory_link}"), path)
        descriptor = _parse_descriptor(posixpath.normpath(path))
        if descriptor is None:
            return
        # A later lookup through a new link has a different path, so it could not be verified.
        if not syscall.creates_link and _is_job_stream(process_directory, descriptor):
            self._verified_descriptors.add(descriptor)
        else:
            self._has_mismatch = True


def _read_path(process_directory: str, address: int) -> str:
    """Return the C string at `address` in the memory of the process that `process_directory` describes."""
    memory_fd = os.open(f"{process_directory}/mem", os.O_RDONLY)
    try:
        return os.pread(memory_fd, _MAX_PATH_BYTES, address).partition(b"\0")[0].decode("latin-1")
    finally:
        os.close(memory_fd)


def _parse_descriptor(path: str) -> int | None:
    """Return the descriptor that the normalized absolute `path` stands for, or None for any other path."""
    match = _DESCRIPTOR_PATH.fullmatch(path)
    return int(match[1]) if match else _DESCRIPTORS_BY_PATH.get(path.lstrip("/"))


def _is_job_stream(process_directory: str, descriptor: int) -> bool:
    """Return whether the process's `descriptor` refers to the file that /dev/fd/`descriptor` links to."""
    if descriptor >= len(STANDARD_STREAMS):
        return False
    try:
        job_stream = os.lstat(f"{process_directory}/root/job/{STANDARD_STREAMS[descriptor]}")
        return os.path.samestat(os.stat(f"{process_directory}/fd/{descriptor}"), job_stream)
    except FileNotFoundError:
        return False
