"""The egress proxy, between a client and a server that both use this test's own loopback listeners."""

import contextlib
import socket

import pytest

from skillq.host_allowlist import Allowlist
from skillq_workers.sandboxed.egress_proxy import Denial, EgressProxy


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(10)
        yield listener


def get_address(listener):
    return f"127.0.0.1:{listener.getsockname()[1]}"


def fail_to_create_socket(_family):
    raise OSError("The sandbox runs no server.")


@contextlib.contextmanager
def send_to_proxy(patterns, *chunks):
    proxy = EgressProxy(Allowlist(patterns))
    with (
        contextlib.closing(proxy),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname(), timeout=10) as client,
    ):
        proxy.accept_connection(listener.accept()[0], fail_to_create_socket)
        for chunk in chunks:
            client.sendall(chunk.encode())
        client.shutdown(socket.SHUT_WR)
        yield proxy, client


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read().decode()


@pytest.mark.parametrize("version", ["1.0", "1.1"])
def test_request_is_forwarded_with_its_version_and_body_and_without_proxy_headers(server, version):
    address = get_address(server)
    head = f"POST http://{address}/a?b HTTP/{version}\r\nHost: other\r\nProxy-Authorization: x\r\nContent-Length: 2\r\n"
    with send_to_proxy([address], head[:9], head[9:], "\r\nhi"), server.accept()[0] as connection:
        forwarded = read_to_end(connection)
    expected_head = f"POST /a?b HTTP/{version}\r\nHost: {address}\r\nConnection: close\r\nContent-Length: 2\r\n"
    assert forwarded == f"{expected_head}\r\nhi"


def test_tunnel_without_host_header_relays_early_data(server):
    address = get_address(server)
    with send_to_proxy([address], f"CONNECT {address} HTTP/1.1\r\n\r\nhello") as (_, client):
        with server.accept()[0] as connection:
            assert read_to_end(connection) == "hello"
            connection.sendall(b"reply")
        assert read_to_end(client) == "HTTP/1.1 200 Connected\r\n\r\nreply"


@pytest.mark.parametrize(
    "head",
    [
        "",
        "hello\r\n\r\n",
        "GET /relative HTTP/1.1\r\n\r\n",
        "GET http://ADDRESS/ HTTP/1.1\r\nNo colon\r\n\r\n",
        "GET http://ADDRESS/ HTTP/1.1\r\nX: " + "x" * 200_000,
    ],
    ids=["empty", "not HTTP", "relative URL", "invalid header", "too large"],
)
def test_malformed_request_gets_status_400(server, head):
    address = get_address(server)
    with send_to_proxy([address], head.replace("ADDRESS", address)) as (_, client):
        assert read_to_end(client).startswith("HTTP/1.1 400 ")


def test_private_address_that_only_a_wildcard_allows_is_denied(server):
    port = server.getsockname()[1]
    with send_to_proxy([f"*:{port}"], f"CONNECT 127.0.0.1:{port} HTTP/1.0\r\n\r\n") as (proxy, client):
        assert read_to_end(client).startswith("HTTP/1.1 403 ")
    assert proxy.first_denial == Denial("127.0.0.1", port, private_address="127.0.0.1")


def test_unreachable_server_gets_status_502_with_proxy_status_header():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        address = get_address(bound_socket)
        with send_to_proxy([address], f"GET http://{address}/ HTTP/1.1\r\n\r\n") as (_, client):
            response = read_to_end(client)
    assert response.startswith("HTTP/1.1 502 ")
    assert "\r\nProxy-Status: skillq\r\n" in response
