"""`skillq.web` tells an error of the egress proxy from an error of the destination."""

import http.server
import socket
import threading

REQUEST = "from skillq import web\ndef run(url): web.request(url)"


class BadGatewayHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(502, "Not reached by the skillq proxy")

    def log_message(self, *_):
        pass


def request_from_sandbox(cluster, port):
    address = f"127.0.0.1:{port}"
    cluster.write_config(f'[grants.request]\nnetwork = ["{address}"]')
    cluster.add_skill("request", REQUEST, network=[address], retries=0)
    cluster.start_worker()
    return cluster.client.run("request", {"url": f"http://{address}/"})


def test_refused_connection_is_unreachable(cluster):
    with socket.socket() as bound_socket:  # It does not listen, so connections are refused.
        bound_socket.bind(("127.0.0.1", 0))
        error = request_from_sandbox(cluster, bound_socket.getsockname()[1]).error
    assert error.code == "UNREACHABLE"
    assert error.retryable


def test_502_from_destination_is_http_error_whatever_its_reason_phrase(cluster):
    with http.server.HTTPServer(("127.0.0.1", 0), BadGatewayHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            error = request_from_sandbox(cluster, server.server_port).error
        finally:
            server.shutdown()
    assert error.code == "HTTP_ERROR"
    assert error.details["status"] == 502
