"""Limit what an HTTP connection can hold: header size, time without progress, and the number of connections.

uvicorn has no limit on header size and no timeout for an incomplete request, so this extends its protocol class.
"""

import asyncio
import resource
from enum import Enum, auto
from http import HTTPStatus
from typing import ClassVar

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from skillq.errors import SkillqError
from skillq.server import responses

MAX_HEADER_BYTES = 80 * 1024
"""The request line and all headers. Skillq-Context alone may have 64 KB."""
MAX_CONNECTIONS = 10_000
MAX_PIPELINED_REQUESTS = 64
HEADER_TIMEOUT_S = 10
BODY_TIMEOUT_S = 30
"""How far a body may fall behind MIN_BODY_BYTES_PER_S."""
MIN_BODY_BYTES_PER_S = 1024
WRITE_TIMEOUT_S = 60
IDLE_TIMEOUT_S = 65
CHECK_INTERVAL_S = 2
_RESERVED_DESCRIPTORS = 128


class _Stage(Enum):
    """The part of the current request that the connection is receiving."""

    HEADERS = auto()
    BODY = auto()
    RECEIVED = auto()


class LimitedProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol with the limits above. The public methods override its callbacks.

    `_remaining_bytes` and `_remaining_s` are the budgets of the current stage. At the connection limit, a new
    connection evicts the oldest one that has no request in the application, which may be itself.
    """

    _evictable: ClassVar[dict["LimitedProtocol", None]] = {}
    """The connections with no request in the application, oldest first."""
    _stage: _Stage

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]  # As in the base class.
        super().connection_made(transport)
        self._enter_stage(_Stage.HEADERS, HEADER_TIMEOUT_S)
        self._unsent_bytes = 0
        self._write_stall_s: float = 0
        self._timer = self.loop.call_later(CHECK_INTERVAL_S, self._check_progress)
        self._evictable[self] = None
        if len(self.connections) > (max_connections := _get_max_connections()):
            error = SkillqError("OVERLOADED", f"The server has reached its limit of {max_connections:,} connections.")
            next(iter(self._evictable))._reject_request(503, error)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        self._evictable.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The parser buffers a header or a trailer until it is complete, so it gets no more than the limit at a time.
        while data and not self.transport.is_closing():
            chunk, data = data[: self._remaining_bytes], data[self._remaining_bytes :]
            self._remaining_bytes -= len(chunk)
            super().data_received(chunk)
            if self._remaining_bytes == 0:
                message = f"The request line and headers are larger than {MAX_HEADER_BYTES // 1024} KB."
                self._reject_request(431, SkillqError("TOO_LARGE", message))
            elif len(self.pipeline) > MAX_PIPELINED_REQUESTS:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._stage is not _Stage.HEADERS:
            self._stage = _Stage.HEADERS
            self._remaining_s: float = HEADER_TIMEOUT_S

    def on_headers_complete(self) -> None:
        self._enter_stage(_Stage.BODY, BODY_TIMEOUT_S)
        self._evictable.pop(self, None)
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._remaining_bytes = MAX_HEADER_BYTES
        # The rest of a refused body is discarded, and does not extend the timeout.
        if not self.cycle.response_complete:
            self._remaining_s = min(self._remaining_s + len(body) / MIN_BODY_BYTES_PER_S, BODY_TIMEOUT_S)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._enter_stage(_Stage.RECEIVED, IDLE_TIMEOUT_S)
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._evictable[self] = None
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._write_stall_s = 0
        super().resume_writing()

    def _enter_stage(self, stage: _Stage, timeout_s: float) -> None:
        self._stage = stage
        self._remaining_s = timeout_s
        self._remaining_bytes = MAX_HEADER_BYTES

    def _check_progress(self) -> None:
        """Close the connection if the client has stopped reading the response, or sends the request too slowly."""
        self._timer = self.loop.call_later(CHECK_INTERVAL_S, self._check_progress)
        unsent_bytes = self.transport.get_write_buffer_size()
        is_stalled = unsent_bytes > 0 and unsent_bytes >= self._unsent_bytes
        self._write_stall_s = self._write_stall_s + CHECK_INTERVAL_S if is_stalled else 0
        self._unsent_bytes = unsent_bytes
        if self._write_stall_s > WRITE_TIMEOUT_S:
            self.transport.abort()
        elif self._is_waiting_for_client():
            self._remaining_s -= CHECK_INTERVAL_S
            if self._remaining_s < 0:
                message = (
                    f"The request timed out. Send its headers within {HEADER_TIMEOUT_S} s, "
                    f"and its body at {MIN_BODY_BYTES_PER_S:,} bytes per second or more."
                )
                self._reject_request(408, SkillqError("TIMEOUT", message, retryable=True))

    def _is_waiting_for_client(self) -> bool:
        """Return whether the elapsed time counts against the client. It does not while the server is busy."""
        if self._stage is _Stage.RECEIVED:
            return self.cycle.response_complete
        return not self.flow.read_paused

    def _reject_request(self, status: int, error: SkillqError) -> None:
        """Close the connection. Send `error` first, if the client can only take it as the reply to this request."""
        self._evictable.pop(self, None)
        if self._stage is _Stage.HEADERS:
            can_respond = self.cycle is None or self.cycle.response_complete
        else:
            can_respond = not (self.cycle.response_started or self.pipeline)
        if can_respond and not self.transport.is_closing():
            response = responses.build_error_response(error, status=status)
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), b"connection: close"]
            lines += [b": ".join(header) for header in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()


def _get_max_connections() -> int:
    """Return MAX_CONNECTIONS, or less if the process may not open that many file descriptors."""
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return min(MAX_CONNECTIONS, max(descriptor_limit - _RESERVED_DESCRIPTORS, descriptor_limit // 2))
