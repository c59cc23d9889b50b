"""The server bounds the size of headers, the time without progress, and the number of connections."""

import asyncio
import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from skillq.server import connections
from tests.harness import wait_until

TIMEOUT_S = 0.4


async def handle_request(scope, receive, send):
    if scope["path"] == "/slow":
        await asyncio.sleep(3 * TIMEOUT_S)
    with contextlib.suppress(ClientDisconnect):
        body = b"" if scope["path"] == "/refused" else await Request(scope, receive).body()
        await Response(bytes(32 << 20) if scope["path"] == "/large" else str(len(body)))(scope, receive, send)


@pytest.fixture
def limited_server(monkeypatch):
    """A server in this process, with the production protocol and short timeouts."""
    for name in ("HEADER_TIMEOUT_S", "BODY_TIMEOUT_S", "WRITE_TIMEOUT_S", "IDLE_TIMEOUT_S"):
        monkeypatch.setattr(connections, name, TIMEOUT_S)
    monkeypatch.setattr(connections, "CHECK_INTERVAL_S", 0.05)
    config = uvicorn.Config(
        handle_request, http=connections.LimitedProtocol, ws="none", lifespan="off", log_config=None
    )
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.address = listener.getsockname()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_until(lambda: server.started)
        yield server
        server.should_exit = True
        thread.join()


def send_request(address, content):
    connection = socket.create_connection(address, timeout=10)
    connection.sendall(content)
    return connection


def test_skillq_serve_rejects_large_headers_before_they_end(http_cluster):
    url = httpx2.URL(http_cluster.http_url)
    start = b"GET /healthz HTTP/1.1\r\nx: "
    with send_request((url.host, url.port), start.ljust(connections.MAX_HEADER_BYTES, b"a")) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 431")
    with send_request((url.host, url.port), start + b"a" * 70_000 + b"\r\n\r\n") as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    ("start", "repeated", "status"),
    [
        (b"", b"", 408),
        (b"GET / HTTP/1.1\r\nx: ", b"a", 408),
        (b"POST / HTTP/1.1\r\ncontent-length: 9999\r\n\r\n", b"a", 408),
        (b"POST /refused HTTP/1.1\r\ncontent-length: 999999999999\r\n\r\n", b"a" * 5000, 200),
        (b"GET / HTTP/1.1\r\n\r\n", b"\r\n", 200),
        (b"GET / HTTP/1.1\r\n", b"x: y\r\n" * 5000, 431),
        (b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n0\r\n", b"x: y\r\n" * 5000, 431),
    ],
    ids=["silent", "slow-headers", "slow-body", "refused-body", "blank-lines", "many-headers", "many-trailers"],
)
def test_a_request_that_never_ends_is_closed(limited_server, start, repeated, status):
    with send_request(limited_server.address, start) as connection:
        wait_until(lambda: limited_server.server_state.connections)
        deadline = time.monotonic() + 10
        while limited_server.server_state.connections:
            assert time.monotonic() < deadline
            with contextlib.suppress(ConnectionError):
                connection.sendall(repeated)
            time.sleep(0.02)
        assert connection.recv(1000).startswith(b"HTTP/1.1 %d" % status)


def test_a_client_that_does_not_read_its_response_is_closed(limited_server):
    with send_request(limited_server.address, b"GET /large HTTP/1.1\r\n\r\n") as connection:
        connection.recv(1)
        wait_until(lambda: not limited_server.server_state.connections)


def test_a_steady_upload_and_a_slow_handler_do_not_time_out(limited_server):
    def generate_chunks():
        for _ in range(20):
            time.sleep(0.05)
            yield bytes(2000)

    with httpx2.Client(base_url="http://{}:{}".format(*limited_server.address), trust_env=False) as http:
        assert http.post("/", content=generate_chunks()).text == "40000"
        assert http.post("/slow", content=bytes(2_000_000)).text == "2000000"
        assert http.get("/slow").text == "0"


def test_at_the_connection_limit_incomplete_requests_are_evicted_first(limited_server, monkeypatch):
    monkeypatch.setattr(connections, "MAX_CONNECTIONS", 2)
    monkeypatch.setattr(connections, "HEADER_TIMEOUT_S", 30)
    monkeypatch.setattr(connections, "BODY_TIMEOUT_S", 30)
    upload = b"POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\n"
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(send_request(limited_server.address, upload))
        wait_until(lambda: limited_server.server_state.tasks)
        incomplete = stack.enter_context(send_request(limited_server.address, b""))
        second = stack.enter_context(send_request(limited_server.address, upload))
        assert incomplete.recv(1000).startswith(b"HTTP/1.1 503")
        wait_until(lambda: len(limited_server.server_state.tasks) == 2)
        excess = stack.enter_context(send_request(limited_server.address, b""))
        assert b"OVERLOADED" in excess.recv(1000)
        for connection in (first, second):
            connection.sendall(b"a")
            assert connection.recv(1000).startswith(b"HTTP/1.1 200")


def test_healthz_responds_while_a_large_body_is_normalized(http_cluster, make_token_client):
    schema = {"type": "object", "properties": {"rows": {"type": "array", "items": {"type": "integer"}}}}
    http_cluster.add_skill("large-rows", "def run(rows): pass", {"input": schema})
    client = make_token_client()
    body = b'{"skill":"large-rows","delay":600,"input":{"rows":[%s"1"]}}' % (b'"1",' * 3_500_000)
    latencies = []
    with ThreadPoolExecutor() as pool:
        submission = pool.submit(client.http.post, "/v1/jobs", content=body)
        while not submission.done():
            latencies.append(client.http.get("/healthz").elapsed.total_seconds())
            time.sleep(0.05)
    assert client.job(submission.result().json()["job_id"]).cancel()
    assert max(latencies) < max(1, submission.result().elapsed.total_seconds() / 2)
