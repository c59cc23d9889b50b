"""Unix sockets between a worker and the processes that it starts, and JSON messages with file descriptors attached.

A sandboxed program never holds one of these sockets.
"""

import json
import select
import socket
from collections.abc import Sequence
from typing import Any

_MAX_MESSAGE_BYTES = 1 << 16
_MAX_DESCRIPTORS = 8


def create_socket_pair(kind: socket.SocketKind = socket.SOCK_SEQPACKET) -> tuple[socket.socket, socket.socket]:
    """Return two connected, blocking sockets.

    Celery sets a default socket timeout as it shuts down, which would cause EAGAIN in a child that inherits one.
    """
    sockets = socket.socketpair(socket.AF_UNIX, kind)
    for connection in sockets:
        connection.setblocking(True)
    return sockets


def send_message(connection: socket.socket, message: Any, fds: Sequence[int] = ()) -> None:
    """Send `message` as JSON, with duplicates of the descriptors `fds`."""
    socket.send_fds(connection, [json.dumps(message).encode()], fds)


def receive_message(connection: socket.socket) -> tuple[Any, list[int]]:
    """Return the next message and its descriptors. Raises EOFError if the peer has closed `connection`."""
    data, fds, _, _ = socket.recv_fds(connection, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
    if not data:
        raise EOFError
    return json.loads(data), fds


def is_readable(connection: socket.socket) -> bool:
    """Return whether `connection` has a pending message, or its peer has closed it."""
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
