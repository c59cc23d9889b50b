"""A runner's handle on one function process. protocol.py defines the messages."""

import contextlib
import os
import select
import socket
from collections.abc import Sequence

import msgspec

from skillq_sandbox import ipc
from skillq_workers.functions.fork_server_handle import FunctionForkServer
from skillq_workers.functions.protocol import BATCH_LENGTH_BYTES, FunctionRequest

_SOCKET_TIMEOUT_S = 10
_READ_BYTES = 1 << 18


class FunctionProcessHandle:
    def __init__(self, fork_server: FunctionForkServer, mode: bytes) -> None:
        """Start a process in `mode`. If that fails, the next `read_lines` sets `has_exited`."""
        self.has_exited = False
        self._control, subreaper_control = ipc.create_socket_pair(socket.SOCK_STREAM)
        self._channel, process_channel = ipc.create_socket_pair(socket.SOCK_STREAM)
        self._permit_read_fd, self._permit_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._partial_line = bytearray()
        self._wakeup_fds: set[int] = set()
        self._poll = select.poll()
        for connection in (self._control, self._channel):
            connection.settimeout(_SOCKET_TIMEOUT_S)
            self._poll.register(connection, select.POLLIN)
        with subreaper_control, process_channel, contextlib.suppress(OSError):
            fork_server.fork_process(mode, [subreaper_control.fileno(), process_channel.fileno(), self._permit_read_fd])

    def send_batch(self, messages: Sequence[FunctionRequest | str], permit_count: int = 0) -> None:
        """Send requests, or ids of jobs to cancel. A sequential process needs a permit for each job after the first."""
        batch = msgspec.msgpack.encode(messages)
        if permit_count:
            os.write(self._permit_write_fd, bytes(permit_count))
        try:
            self._channel.sendall(len(batch).to_bytes(BATCH_LENGTH_BYTES) + batch)
        except OSError:
            self.has_exited = True

    def revoke_permits(self) -> int:
        """Take the unused start permits. Return their number: that many jobs at the end of the batch will not start."""
        try:
            return len(os.read(self._permit_read_fd, 4096))
        except BlockingIOError:
            return 0

    def add_wakeup_fd(self, fd: int) -> None:
        """Make `read_lines` return early when `fd` is readable."""
        self._wakeup_fds.add(fd)
        self._poll.register(fd, select.POLLIN)

    def fileno(self) -> int:
        return self._channel.fileno()

    def read_lines(self, timeout_s: float) -> list[bytes]:
        """Wait up to `timeout_s` for data, and return the complete lines. `has_exited` is set only after the last."""
        ready_fds = dict(self._poll.poll(timeout_s * 1000)).keys()
        if ready_fds <= self._wakeup_fds:
            return []
        data = b""
        if self._channel.fileno() in ready_fds:
            with contextlib.suppress(ConnectionError):
                data = os.read(self._channel.fileno(), _READ_BYTES)
        if not data:  # The channel is closed, or the subreaper has reported the exit code.
            self.has_exited = True
        self._partial_line += data
        if b"\n" not in data:
            return []
        *lines, partial_line = bytes(self._partial_line).split(b"\n")
        self._partial_line[:] = partial_line
        return lines

    def kill_process_tree(self) -> int | None:
        """Kill the process and its descendants, and wait for that. Return its exit code, or None if it is unknown."""
        exit_code = None
        with self._control, self._channel, contextlib.suppress(OSError, ValueError):
            self._control.shutdown(socket.SHUT_WR)
            exit_code = int(self._control.recv(20))
        os.close(self._permit_read_fd)
        os.close(self._permit_write_fd)
        return exit_code
