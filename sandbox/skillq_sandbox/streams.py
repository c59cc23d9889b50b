"""Send a job process its request and read its output, without blocking and within the output limit."""

import contextlib
import os
import select
import socket

from skillq_sandbox.models import ExecutionRequest, SocketFactory

_READ_BYTES = 1 << 18


class JobStreams:
    """The host's ends of a job process's descriptors. The channel carries the request and the guest's messages."""

    def __init__(
        self,
        request: ExecutionRequest,
        *,
        channel_fd: int,
        stdout_fd: int,
        stderr_fd: int,
        proxy_fd: int,
        control_fd: int,
        max_bytes: int,
        create_socket: SocketFactory,
    ) -> None:
        """`max_bytes` limits stdout, stderr and the reply together. `control_fd` is only polled, and never read."""
        self.reply: bytes | None = None
        self.has_overflowed = False
        self._request = request
        self._channel_fd = channel_fd
        self._stdout_fd = stdout_fd
        self._stderr_fd = stderr_fd
        self._proxy_fd = proxy_fd
        self._control_fd = control_fd
        self._remaining_bytes = max_bytes
        self._create_socket = create_socket
        self._unsent = memoryview(request.payload + b"\n")
        self._buffers = {fd: bytearray() for fd in (channel_fd, stdout_fd, stderr_fd)}
        self._poll = select.poll()
        for fd in self._buffers:
            os.set_blocking(fd, False)
            self._poll.register(fd, select.POLLIN)
        self._poll.modify(channel_fd, select.POLLIN | select.POLLOUT)
        self._poll.register(proxy_fd, select.POLLIN)
        self._poll.register(control_fd, select.POLLIN)

    @property
    def stdout(self) -> bytes:
        return bytes(self._buffers[self._stdout_fd])

    @property
    def stderr(self) -> bytes:
        return bytes(self._buffers[self._stderr_fd])

    def poll_streams(self, timeout_s: float) -> bool:
        """Wait up to `timeout_s`, and serve the descriptors that are ready. Return whether `control_fd` is readable."""
        has_control_message = False
        for fd, events in self._poll.poll(max(timeout_s, 0) * 1000):
            if fd == self._control_fd:
                has_control_message = True
            elif fd == self._proxy_fd:
                self._accept_proxy_connection()
            elif events & select.POLLOUT:
                self._send_request_chunk()
            elif not self._read_chunk(fd):
                self._poll.unregister(fd)
        return has_control_message

    def read_remaining(self) -> None:
        """Read all buffered output. Call this after every writer has exited."""
        for fd in self._buffers:
            while not self.has_overflowed and self._read_chunk(fd):
                pass

    def _accept_proxy_connection(self) -> None:
        with socket.socket(fileno=os.dup(self._proxy_fd)) as listener, contextlib.suppress(OSError):
            listener.setblocking(False)
            connection, _ = listener.accept()
            self._request.on_connection(connection, self._create_socket)

    def _send_request_chunk(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._channel_fd, self._unsent) :]
        except ConnectionError:  # The job process has exited, so the rest is discarded.
            self._unsent = self._unsent[:0]
        if not self._unsent:
            self._poll.modify(self._channel_fd, select.POLLIN)

    def _read_chunk(self, fd: int) -> bool:
        """Read once from `fd`, and dispatch the channel's complete lines. Return False if there was no data."""
        try:
            data = os.read(fd, _READ_BYTES)
        except (BlockingIOError, ConnectionError):
            return False
        if len(data) > self._remaining_bytes:
            self.has_overflowed = True
            data = data[: self._remaining_bytes]
        self._remaining_bytes -= len(data)
        self._buffers[fd] += data
        if fd == self._channel_fd and b"\n" in data:
            *lines, self._buffers[fd] = self._buffers[fd].split(b"\n")
            for line in map(bytes, lines):
                if self._request.on_message(line, fd):
                    self._remaining_bytes += len(line) + 1  # A handled message does not count as output.
                else:
                    self.reply = line
        return bool(data)
