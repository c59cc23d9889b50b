"""Turn endpoint declarations into routes: decode a request, call its handler, and encode the result or the error."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from skillq.api.http_endpoint import BodyT, DecodedRequest, HttpEndpoint, QueryT, ResponseT
from skillq.api.messages import StreamedBody
from skillq.errors import SkillqError, format_suggestion
from skillq.jobs.result_waiter import normalize_job_id
from skillq.limits import MAX_FILES_MB, MB
from skillq.results import Result
from skillq.server import responses
from skillq.server.refusals import record_refusals
from skillq.service import Service
from skillq.storage.async_transport import AsyncRedisTransport
from skillq.storage.operations import Operation, T

MAX_JSON_MB = 32
_MAX_CONTENT_LENGTH_DIGITS = 15
_UTF8_BOM = b"\xef\xbb\xbf"


@dataclass(slots=True)
class RequestContext(DecodedRequest[QueryT, BodyT]):
    """What a handler receives: the decoded request, and the service that acts for the request's token."""

    service: Service
    transport: AsyncRedisTransport
    http_request: Request

    def run_operation(self, operation: Operation[T]) -> Awaitable[T]:
        return self.transport.run(operation)

    async def record_refusals(self, errors: Iterable[object], skill: object = "") -> None:
        """Audit the `errors` that a successful response contains. `HttpRoute` audits those that a handler raises."""
        await record_refusals(self.transport, self.service.caller, errors, skill)


_AnyHandler = Callable[[RequestContext[Any, Any]], Awaitable[Any]]
AnyEndpoint = HttpEndpoint[Any, Any, Any]


class HandlerTable:
    """The handlers of the endpoints that need more than one service operation, or access to HTTP itself."""

    def __init__(self) -> None:
        self.by_endpoint: dict[AnyEndpoint, _AnyHandler] = {}

    def register_for(
        self, endpoint: HttpEndpoint[ResponseT, QueryT, BodyT]
    ) -> Callable[[Callable[[RequestContext[QueryT, BodyT]], Awaitable[ResponseT | Response]]], None]:
        """Return a decorator that makes a function the handler of `endpoint`."""

        def register_handler(handler: _AnyHandler) -> None:
            self.by_endpoint[endpoint] = handler

        return register_handler


class HttpRoute:
    """Serves one endpoint, with either `handler` or the endpoint's own `operation`."""

    def __init__(self, endpoint: AnyEndpoint, handler: _AnyHandler | None) -> None:
        if (handler is None) == (endpoint.operation is None):
            raise TypeError(f"The endpoint {endpoint.operation_id} must have either an operation or a handler.")
        self._endpoint = endpoint
        self._handler = handler or self._run_endpoint_operation

    async def serve_request(self, request: Request) -> Response:
        """Return the response to the authenticated `request`. A SkillqError is audited and sent as an error."""
        context: RequestContext[Any, Any] = RequestContext(
            path=dict(request.path_params),
            query=None,
            body=None,
            service=request.scope["service"],
            transport=request.scope["transport"],
            http_request=request,
        )
        try:
            await self._decode_request(context)
            value = await self._handler(context)
        except SkillqError as error:
            body_skill = getattr(context.body, "skill", None) or ""
            is_skill_path = "/skills/{name}" in self._endpoint.path
            await context.record_refusals([error], context.path["name"] if is_skill_path else body_skill)
            return responses.build_error_response(error, body_skill)
        if isinstance(value, Response):
            return value
        is_unfinished = isinstance(value, Result) and not value.final and self._endpoint.method == "POST"
        return responses.build_json_response(value, 202 if is_unfinished else 200)

    def _run_endpoint_operation(self, context: RequestContext[Any, Any]) -> Awaitable[Any]:
        assert self._endpoint.operation
        return context.run_operation(self._endpoint.operation(context.service, context))

    async def _decode_request(self, context: RequestContext[Any, Any]) -> None:
        """Fill in the path, the query and the body of `context`. A `StreamedBody` is left for the handler to read."""
        endpoint = self._endpoint
        request = context.http_request
        if "job_id" in context.path:
            context.path["job_id"] = normalize_job_id(context.path["job_id"])
        if endpoint.query:
            context.query = _decode_message(dict(request.query_params), endpoint.query)
        if endpoint.body is bytes:
            context.body = await _read_body(request, MAX_FILES_MB)
        elif endpoint.body and endpoint.body is not StreamedBody:
            context.body = _decode_message(await _read_body(request, MAX_JSON_MB) or b"{}", endpoint.body)


async def iter_body_chunks(request: Request, max_bytes: int, too_large_error: SkillqError) -> AsyncIterator[bytes]:
    """Yield the body of `request`. Raise `too_large_error` once it is known to exceed `max_bytes`."""
    length = request.headers.get("content-length", "")
    if len(length) > _MAX_CONTENT_LENGTH_DIGITS or (length.isdecimal() and int(length) > max_bytes):
        raise too_large_error
    received_bytes = 0
    try:
        async for chunk in request.stream():
            received_bytes += len(chunk)
            if received_bytes > max_bytes:
                raise too_large_error
            yield chunk
    except ClientDisconnect:
        raise SkillqError("INVALID_INPUT", "The client disconnected before the end of the body.") from None


async def _read_body(request: Request, max_mb: int) -> bytes:
    error = SkillqError("TOO_LARGE", f"The body is larger than {max_mb} MB. Send large data to POST /v1/files.")
    return b"".join([chunk async for chunk in iter_body_chunks(request, max_mb * MB, error)])


def _decode_message(source: bytes | dict[str, str], message_type: Any) -> Any:
    """Decode `source`, a JSON body or query parameters, as `message_type`."""
    try:
        if isinstance(source, dict):
            return msgspec.convert(source, message_type, strict=False)
        return msgspec.json.decode(source.removeprefix(_UTF8_BOM), type=message_type)
    except RecursionError:
        raise SkillqError("TOO_LARGE", "The body is nested too deeply.") from None
    except ValueError as error:
        reason = str(error)[:500].replace("`$.", "`")
        unknown_field = re.search(r"unknown field `(.*?)`$", reason)  # msgspec names the field only in its message.
        suggestion = format_suggestion(unknown_field[1], message_type.__struct_fields__) if unknown_field else ""
        part = "query" if isinstance(source, dict) else "body"
        raise SkillqError("INVALID_INPUT", f"The {part} is invalid: {reason}.{suggestion}") from None
