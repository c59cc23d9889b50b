"""Run operations against `skillq serve`, blocking or on an event loop. A request is repeated during a short outage."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from typing import Any, BinaryIO
from urllib.parse import urlsplit

import httpx2
import msgspec

from skillq import trace_context
from skillq.errors import SkillqError
from skillq.results import Result
from skillq.storage import operation_driver
from skillq.storage.operations import HttpRequest, Operation, T
from skillq.storage.retry import RetryPolicy

_RETRY_TIMEOUT_S = 5
_CONNECT_TIMEOUT_S = 5
_RESPONSE_TIMEOUT_S = 60
"""Added to the time for which a request asks the server to wait."""
_POOL_SIZE = 64
_CHUNK_BYTES = 1 << 20
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")


class _BaseHttpTransport:
    """The parts of a transport that do no I/O."""

    def __init__(self, url: str, token: str) -> None:
        try:
            parts = urlsplit(url)
            httpx2.URL(url)
            if not parts.hostname or "@" in parts.netloc or parts.query or parts.port == 0:
                raise ValueError
        except (ValueError, httpx2.InvalidURL):  # The message does not quote `url`, which may contain credentials.
            message = "SKILLQ_URL must have the form https://HOST:PORT. The token goes in SKILLQ_TOKEN."
            raise SkillqError("INVALID_INPUT", message) from None
        if not (token.isascii() and token.isprintable()):
            raise SkillqError("UNAUTHORIZED", "The token must be printable ASCII text that begins with skq_.")
        self._url = url.rstrip("/")
        self._has_connected = False
        self._client_options: dict[str, Any] = {
            "headers": {"Authorization": f"Bearer {token}"} if token else {},
            "trust_env": parts.hostname not in _LOOPBACK_HOSTS,  # A proxy cannot reach this machine's loopback.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=_POOL_SIZE),
        }

    def _build_request_arguments(self, request: object) -> dict[str, Any]:
        """Return the arguments of httpx2 for `request`, except its body. Raise FORBIDDEN for a Redis request."""
        if not isinstance(request, HttpRequest):
            raise SkillqError("FORBIDDEN", "Only the operator can do this, with the Redis URL in SKILLQ_URL.")
        traceparent = trace_context.get_current_traceparent()
        return {
            "method": request.method,
            "url": self._url + request.path,
            "params": {name: value for name, value in (request.query or {}).items() if value is not None},
            "headers": {"traceparent": traceparent} if traceparent else {},
            "timeout": httpx2.Timeout(_RESPONSE_TIMEOUT_S + request.block_timeout_s, connect=_CONNECT_TIMEOUT_S),
        }

    def _read_body(self, response: httpx2.Response) -> bytes:
        """Return the body of a successful `response`. Raise the error that any other one carries."""
        try:
            error = None if response.is_success else msgspec.json.decode(response.content, type=Result).error
        except ValueError:  # The response is from a proxy or from another server.
            message = f"{self._url} answered {response.status_code} {response.reason_phrase}. Is that `skillq serve`?"
            code = "TOO_LARGE" if response.status_code == 413 else "UNAVAILABLE"
            raise SkillqError(code, message, retryable=response.status_code in (502, 503, 504)) from None
        self._has_connected = True
        if error:
            raise SkillqError(**error.to_dict())
        return response.content

    def _create_retry_policy(self, request: HttpRequest) -> RetryPolicy:
        """Return the policy for `request`. A long poll is not retried here, because its caller has a deadline."""
        is_long_poll = request.method == "GET" and request.block_timeout_s
        return RetryPolicy(0 if is_long_poll else _RETRY_TIMEOUT_S, self._has_connected)

    def _get_retry_delay(self, policy: RetryPolicy, cause: Exception) -> float:
        """Return the seconds to wait before the next attempt. Raise a SkillqError if `policy` allows none."""
        if isinstance(cause, SkillqError):
            return policy.get_retry_delay(cause, cause)
        error = SkillqError("UNAVAILABLE", f"Cannot reach {self._url}: {str(cause) or type(cause).__name__}.")
        return policy.get_retry_delay(error, cause)


class HttpTransport(_BaseHttpTransport):
    """The blocking transport. It is safe to share between threads, and opens new connections after a fork."""

    def __init__(self, url: str, token: str) -> None:
        super().__init__(url, token)
        self._clients_by_pid: dict[int, httpx2.Client] = {}

    def run(self, operation: Operation[T]) -> T:
        """Run `operation` and return its result."""
        return operation_driver.run_to_completion(self.stream_values(operation))

    def stream_values(
        self, operation: Operation[T], source: operation_driver.InputSource | None = None
    ) -> Generator[Any, None, T]:
        """Run `operation`, and yield the values that it emits. `source` supplies the inputs that it reads."""
        return operation_driver.drive_operation(operation, self._execute_request, source)

    def close(self) -> None:
        """Close the connections of this process."""
        if client := self._clients_by_pid.pop(os.getpid(), None):
            client.close()

    def _get_client(self) -> httpx2.Client:
        pid = os.getpid()
        return self._clients_by_pid.get(pid) or self._clients_by_pid.setdefault(
            pid, httpx2.Client(**self._client_options)
        )

    def _execute_request(self, request: Any) -> bytes:
        arguments = self._build_request_arguments(request)
        policy = self._create_retry_policy(request)
        client = self._get_client()
        while True:
            try:
                content = request.body() if callable(request.body) else request.body
                with client.stream(**arguments, content=content) as response:
                    if file := _prepare_output_file(request, response):
                        file.writelines(response.iter_bytes())
                        return b""
                    response.read()
                    return self._read_body(response)
            except (httpx2.RequestError, SkillqError) as cause:
                time.sleep(self._get_retry_delay(policy, cause))


class AsyncHttpTransport(_BaseHttpTransport):
    """The transport for one event loop."""

    def __init__(self, url: str, token: str) -> None:
        super().__init__(url, token)
        self._client = httpx2.AsyncClient(**self._client_options)
        # Requests queue here, because the cost of the connection pool's own queue is quadratic in its length.
        self._request_slots = asyncio.Semaphore(_POOL_SIZE)

    async def run(self, operation: Operation[T]) -> T:
        """Run `operation` and return its result."""
        result: T = await operation_driver.advance_operation(operation, self._execute_request)
        return result

    async def stream_values(
        self, operation: Operation[None], source: operation_driver.AsyncInputSource | None = None
    ) -> AsyncGenerator[Any, None]:
        """Run `operation`, and yield the values that it emits. `source` supplies the inputs that it reads."""
        while emitted := await operation_driver.advance_operation(operation, self._execute_request, source):
            for value in emitted.values:
                yield value

    async def close(self) -> None:
        await self._client.aclose()

    async def _execute_request(self, request: Any) -> bytes:
        async with self._request_slots:
            arguments = self._build_request_arguments(request)
            policy = self._create_retry_policy(request)
            while True:
                try:
                    content = _iterate_in_thread(request.body()) if callable(request.body) else request.body
                    async with self._client.stream(**arguments, content=content) as response:
                        if file := _prepare_output_file(request, response):
                            async for chunk in response.aiter_bytes(_CHUNK_BYTES):
                                await asyncio.to_thread(file.write, chunk)
                            return b""
                        await response.aread()
                        return self._read_body(response)
                except (httpx2.RequestError, SkillqError) as cause:
                    await asyncio.sleep(self._get_retry_delay(policy, cause))


def _prepare_output_file(request: HttpRequest, response: httpx2.Response) -> BinaryIO | None:
    """Return the file that should receive `response`, emptied of what an earlier attempt wrote, or None."""
    file = request.response_sink
    if file is None or not response.is_success:
        return None
    file.seek(0)
    file.truncate(0)
    return file


async def _iterate_in_thread(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await asyncio.to_thread(next, chunks, b""):
        yield chunk
