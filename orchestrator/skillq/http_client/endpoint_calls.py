"""Build the request for an `HttpEndpoint`, and decode its response."""

from typing import BinaryIO, cast
from urllib.parse import quote

import msgspec

from skillq.api.http_endpoint import JSON_MEDIA_TYPE, PATH_PARAMETER, BodyT, HttpEndpoint, QueryT, ResponseT
from skillq.api.messages import StreamedBody, WaitParams
from skillq.errors import SkillqError
from skillq.storage.operations import HttpRequest, Operation

_MAX_SEGMENT_LENGTH = 2000


def call_endpoint(
    endpoint: HttpEndpoint[ResponseT, QueryT, BodyT],
    *path_values: str,
    query: QueryT | None = None,
    body: BodyT | None = None,
    response_sink: BinaryIO | None = None,
) -> Operation[ResponseT]:
    """Send a request to `endpoint`, with `path_values` for its path parameters, and return the decoded response.

    With `response_sink`, a binary response is streamed into that file, and the return value is empty.
    """
    segments = map(quote_segment, path_values)
    content = yield HttpRequest(
        method=endpoint.method,
        path=PATH_PARAMETER.sub(lambda _: next(segments), endpoint.path),
        query=msgspec.to_builtins(query),
        body=body.iter_chunks if isinstance(body, StreamedBody) else _encode_body(body),
        block_timeout_s=query.wait if isinstance(query, WaitParams) else 0,
        response_sink=response_sink,
    )
    if endpoint.media_type != JSON_MEDIA_TYPE:
        return cast(ResponseT, content)
    try:
        return msgspec.json.decode(content, type=endpoint.response)
    except ValueError:
        message = f"The response to {endpoint.method} {endpoint.path} is not from `skillq serve`. Check SKILLQ_URL."
        raise SkillqError("UNAVAILABLE", message, retryable=False) from None


def quote_segment(text: str) -> str:
    """Percent-encode `text` as one path segment. Dots are encoded too, so that `..` cannot leave the path."""
    return quote(str(text)[:_MAX_SEGMENT_LENGTH], safe="", errors="replace").replace(".", "%2E")


def to_skill_segment(reference: str) -> str:
    """Return a path value for the skill `reference`.

    The server decodes a path before it routes it, so a slash or an empty segment would reach another endpoint. No skill
    name contains a question mark, so replacing them with one results in SKILL_NOT_FOUND.
    """
    return str(reference).replace("/", "?") or "?"


def _encode_body(body: object) -> bytes | None:
    if body is None or isinstance(body, bytes):
        return body
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise SkillqError("INVALID_INPUT", "The request contains text that is not valid Unicode.") from None
