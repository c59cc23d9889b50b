"""Deliver completion webhooks. Any worker can claim a delivery, and a failed one is retried with backoff."""

import contextlib
import http.client
import socket
import ssl
import threading

from skillq.auth import projects, webhooks
from skillq.auth.projects import Project
from skillq.errors import SkillqError
from skillq.host_allowlist import Allowlist, HostDeniedError, connect_to_allowed_host
from skillq.log_formatting import log_event
from skillq.storage.operations import Operation
from skillq_workers.worker_context import WorkerContext

_MAX_THREADS = 8
_TIMEOUT_S = 10
"""For connecting to each address, and for the whole request."""
_LEASE_S = 6 * _TIMEOUT_S
_DELIVERED = "delivered"


class WebhookSender:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._thread_permits = threading.Semaphore(_MAX_THREADS)

    def start_delivery_thread(self) -> None:
        """Start a thread that delivers webhooks until none is due, unless `_MAX_THREADS` are running."""
        if self._thread_permits.acquire(blocking=False):
            threading.Thread(target=self._deliver_due_webhooks, daemon=True).start()

    def _deliver_due_webhooks(self) -> None:
        try:
            while not self._worker.is_stopping and self._worker.try_operation(self._deliver_next_webhook()):
                pass
        finally:
            self._thread_permits.release()

    def _deliver_next_webhook(self) -> Operation[bool]:
        """Claim and send one webhook. Return False if none is due."""
        delivery = yield from webhooks.claim_webhook(_LEASE_S)
        if delivery is None:
            return False
        self.start_delivery_thread()  # So that a slow receiver does not delay other deliveries.
        project = yield from projects.get_project(delivery.project)
        try:
            status = _post_webhook(project, delivery)
        except SkillqError as error:
            status_text = error.message
            should_retry = False
        except (OSError, http.client.HTTPException) as error:
            status_text = type(error).__name__
            should_retry = True
        else:
            is_delivered = 200 <= status < 300
            status_text = _DELIVERED if is_delivered else f"HTTP {status}"
            should_retry = not is_delivered and status != http.HTTPStatus.GONE
        if status_text != _DELIVERED:
            log_event("webhook_failed", job=delivery.job_id, reason=status_text)
        yield from webhooks.record_webhook_delivery(delivery.job_id, status_text, should_retry=should_retry)
        return True


def _post_webhook(project: Project, delivery: webhooks.WebhookDelivery) -> int:
    """Send `delivery`, signed with the secret of `project`, and return the HTTP status. Redirects are not followed."""
    url, host, port = webhooks.parse_webhook_url(project, delivery.url)
    try:
        tcp_socket = connect_to_allowed_host(Allowlist(project.webhook_hosts), host, port, _TIMEOUT_S)
    except HostDeniedError:
        message = f"{host} is a private address, and the project's webhook hosts do not list that address"
        raise SkillqError("NETWORK_DENIED", message) from None
    with (
        tcp_socket,
        tcp_socket.dup() as duplicate_socket,  # wrap_socket detaches the original.
        contextlib.closing(http.client.HTTPConnection(host, port)) as connection,
    ):
        # A socket's timeout restarts with each received byte, so a timer enforces the total.
        timer = threading.Timer(_TIMEOUT_S, _shut_down_socket, [duplicate_socket])
        timer.start()
        try:
            if url.scheme == "https":
                connection.sock = ssl.create_default_context().wrap_socket(tcp_socket, server_hostname=host)
            else:
                connection.sock = tcp_socket
            target = (url.path or "/") + (f"?{url.query}" if url.query else "")
            headers = webhooks.build_signed_headers(project, delivery.job_id, delivery.body) | {"Host": url.netloc}
            connection.request("POST", target, delivery.body, headers)
            return connection.getresponse().status
        finally:
            timer.cancel()


def _shut_down_socket(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
