"""The HTTP proxy through which one job reaches its granted hosts. A sandbox has no other route to the network.

The proxy parses only the head of the first request on a connection. It then relays bytes in both directions, to the one
host that it has checked.
"""

import contextlib
import ipaddress
import re
import socket
import threading
import time
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import h11

from skillq.host_allowlist import Allowlist, HostDeniedError, connect_to_allowed_host
from skillq_sandbox.models import SocketFactory

_MAX_CONNECTIONS = 64
_MAX_DENIALS = 1000
_MAX_HEAD_BYTES = 1 << 16
_RECEIVE_BYTES = 1 << 16
_CONNECT_TIMEOUT_S = 10
_LISTENER_TIMEOUT_S = 1
_LISTENER_POLL_INTERVAL_S = 0.02
_HOST_PATTERN = re.compile(r"[\w.:-]{1,253}")
_LOOPBACK_ADDRESSES_BY_NAME = {"localhost": ("127.0.0.1", "::1"), "sandbox": ("127.0.0.1",), "0.0.0.0": ("127.0.0.1",)}
_REPLACED_HEADERS = frozenset({b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization"})


class Denial(NamedTuple):
    """A connection that the allowlist did not permit."""

    host: str
    port: int
    private_address: str | None
    """What `host` resolved to, if its name is granted but its address is private."""


class _ProxyRequest(NamedTuple):
    host: str
    port: int
    is_tunnel: bool
    initial_data: bytes
    """The rewritten head, unless it is a tunnel, followed by the bytes that were received after the head."""


class _ProxyError(Exception):
    """An error that is reported to the client as an HTTP response."""

    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        if status is HTTPStatus.BAD_GATEWAY:  # By this header (RFC 9209), skillq.web tells our 502 from the server's.
            head += "Proxy-Status: skillq\r\n"
        self.response = f"{head}\r\n{message}\n".encode()


class EgressProxy:
    def __init__(self, allowlist: Allowlist) -> None:
        self._allowlist = allowlist
        self._denials: dict[tuple[str, int], Denial] = {}
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._is_closed = False

    @property
    def first_denial(self) -> Denial | None:
        return next(iter(self._denials.copy().values()), None)

    def accept_connection(self, client: socket.socket, create_sandbox_socket: SocketFactory) -> None:
        """Serve `client` in a new thread, or close it if `_MAX_CONNECTIONS` are open."""
        if len(self._sockets) >= 2 * _MAX_CONNECTIONS:
            client.close()
            return
        self._register_socket(client)
        threading.Thread(target=self._serve_client, args=[client, create_sandbox_socket], daemon=True).start()

    def close(self) -> None:
        """Shut down all connections. Their threads then exit."""
        with self._lock:
            self._is_closed = True
            for connection in self._sockets:
                _shut_down_socket(connection, socket.SHUT_RDWR)

    def _register_socket(self, connection: socket.socket) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._sockets.add(connection)
            if self._is_closed:
                _shut_down_socket(connection, socket.SHUT_RDWR)

    def _serve_client(self, client: socket.socket, create_sandbox_socket: SocketFactory) -> None:
        server = None
        try:
            try:
                request = _read_request(client)
                server = self._connect_to_server(request.host, request.port, create_sandbox_socket)
            except _ProxyError as error:
                _send_error(client, error)
                return
            self._register_socket(server)
            if request.is_tunnel:
                client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
            server.sendall(request.initial_data)
            upload_thread = threading.Thread(target=_relay_bytes, args=[client, server], daemon=True)
            upload_thread.start()
            _relay_bytes(server, client)
            upload_thread.join()
        except OSError:
            pass
        finally:
            with self._lock:
                for connection in filter(None, (client, server)):
                    self._sockets.discard(connection)
                    connection.close()

    def _connect_to_server(self, host: str, port: int, create_sandbox_socket: SocketFactory) -> socket.socket:
        """Connect to a server that the job runs on the sandbox's loopback interface, or else to a granted host."""
        loopback_addresses = _get_loopback_addresses(host)
        deadline = time.monotonic() + _LISTENER_TIMEOUT_S
        while not (server := _connect_in_sandbox(loopback_addresses, port, create_sandbox_socket)):
            try:
                return connect_to_allowed_host(self._allowlist, host, port, _CONNECT_TIMEOUT_S)
            except HostDeniedError as error:
                if len(self._denials) < _MAX_DENIALS:
                    self._denials.setdefault((host, port), Denial(host, port, error.private_address))
                if not loopback_addresses or self._is_closed or time.monotonic() > deadline:
                    message = f"skillq: {host}:{port} is not granted to this skill."
                    raise _ProxyError(HTTPStatus.FORBIDDEN, message) from None
            except (socket.gaierror, ValueError) as error:
                raise _ProxyError(HTTPStatus.BAD_GATEWAY, f"Cannot resolve {host}: {error}") from None
            except OSError as error:
                raise _ProxyError(HTTPStatus.BAD_GATEWAY, f"Cannot connect to {host}:{port}: {error}") from None
            time.sleep(_LISTENER_POLL_INTERVAL_S)  # The job's server may still be starting.
        self._denials.pop((host, port), None)
        return server


def _read_request(client: socket.socket) -> _ProxyRequest:
    """Read a CONNECT request, or a request for an absolute http:// URL."""
    request, http_version, trailing_data = _read_request_head(client)
    is_tunnel = request.method == b"CONNECT"
    try:
        target = request.target.decode("ascii")
        url = urlsplit(f"//{target}" if is_tunnel else target)
        host = url.hostname or ""
        port = url.port or (443 if is_tunnel else 80)
        if not _HOST_PATTERN.fullmatch(host) or not (is_tunnel or url.scheme == "http"):
            raise ValueError
    except ValueError:
        raise _ProxyError(HTTPStatus.BAD_REQUEST, "Request an http:// URL, or CONNECT to a host.") from None
    if is_tunnel:
        return _ProxyRequest(host=host, port=port, is_tunnel=True, initial_data=trailing_data)
    # The head is not serialized by h11, which sends only HTTP/1.1. An HTTP/1.0 client could not read a chunked reply.
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    lines = [
        b"%b %b HTTP/%b" % (request.method, path.encode(), http_version),
        f"Host: {url.netloc.rpartition('@')[2]}".encode(),
        b"Connection: close",
        *(b"%b: %b" % header for header in request.headers.raw_items() if header[0].lower() not in _REPLACED_HEADERS),
    ]
    head = b"\r\n".join(lines) + b"\r\n\r\n"
    return _ProxyRequest(host=host, port=port, is_tunnel=False, initial_data=head + trailing_data)


def _read_request_head(client: socket.socket) -> tuple[h11.Request, bytes, bytes]:
    """Return the parsed head, its HTTP version, and the bytes that were received after it."""
    data = b""
    while b"\n" not in data and len(data) <= _MAX_HEAD_BYTES and (chunk := client.recv(_RECEIVE_BYTES)):
        data += chunk
    # h11 requires a Host header in HTTP/1.1. Simple clients omit it, and the proxy takes the host from the target.
    data, is_http_11 = re.subn(rb"\A(\S+ \S+) HTTP/1\.1(?=\r?\n)", rb"\1 HTTP/1.0", data)
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=_MAX_HEAD_BYTES)
    parser.receive_data(data)
    try:
        while (event := parser.next_event()) is h11.NEED_DATA:
            parser.receive_data(client.recv(_RECEIVE_BYTES))
    except h11.RemoteProtocolError as error:
        raise _ProxyError(HTTPStatus.BAD_REQUEST, f"This is an HTTP proxy. The request is invalid: {error}") from None
    if not isinstance(event, h11.Request):
        raise _ProxyError(HTTPStatus.BAD_REQUEST, "This is an HTTP proxy. No request was received.")
    trailing_data, _ = parser.trailing_data
    return event, b"1.1" if is_http_11 else event.http_version, trailing_data


def _send_error(client: socket.socket, error: _ProxyError) -> None:
    client.sendall(error.response)
    _shut_down_socket(client, socket.SHUT_WR)
    while client.recv(_RECEIVE_BYTES):  # Closing with unread data would reset the connection, and lose the response.
        pass


def _get_loopback_addresses(host: str) -> tuple[str, ...]:
    """Return what `host` resolves to inside a sandbox, if that is its loopback interface."""
    try:
        return _LOOPBACK_ADDRESSES_BY_NAME.get(host) or ((host,) if ipaddress.ip_address(host).is_loopback else ())
    except ValueError:
        return ()


def _connect_in_sandbox(addresses: tuple[str, ...], port: int, create_socket: SocketFactory) -> socket.socket | None:
    """Connect to `port` on one of `addresses` in the sandbox's network namespace. Return None if nothing listens."""
    for address in addresses:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with contextlib.suppress(OSError), create_socket(family) as connection:
            connection.settimeout(_CONNECT_TIMEOUT_S)
            connection.connect((address, port))
            return connection.dup()
    return None


def _relay_bytes(source: socket.socket, destination: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(_RECEIVE_BYTES):
            destination.sendall(data)
    _shut_down_socket(destination, socket.SHUT_WR)


def _shut_down_socket(connection: socket.socket, direction: int) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(direction)
