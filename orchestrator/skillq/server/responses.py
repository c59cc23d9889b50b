"""Build HTTP responses: JSON, errors in the shape of a result, and downloads that a browser never executes."""

import asyncio
import itertools
import math
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.responses import Response, StreamingResponse

from skillq.api.http_endpoint import BINARY_MEDIA_TYPE, JSON_MEDIA_TYPE
from skillq.errors import SkillqError
from skillq.files.file_content import Content
from skillq.results import Result

HTTP_STATUS_BY_CODE = {
    "INVALID_INPUT": 400,
    "UNAUTHORIZED": 401,
    "FORBIDDEN": 403,
    "SKILL_NOT_FOUND": 404,
    "JOB_NOT_FOUND": 404,
    "CONFLICT": 409,
    "TOO_LARGE": 413,
    "RATE_LIMITED": 429,
    "OVERLOADED": 503,
    "UNAVAILABLE": 503,
    "MISSING_DEPENDENCY": 503,
}
SECURITY_HEADERS = {"x-content-type-options": "nosniff", "cache-control": "no-store"}

_MAX_ECHOED_SKILL_LENGTH = 300
_encode_json = msgspec.json.Encoder().encode


def build_json_response(value: Any, status: int = 200, headers: dict[str, str] = SECURITY_HEADERS) -> Response:
    return Response(_encode_json(value), status, headers, JSON_MEDIA_TYPE)


def build_error_response(error: SkillqError, skill: str = "", status: int | None = None) -> Response:
    """Return `error` as a result for `skill`. By default, the error's code determines the `status`."""
    status = status or HTTP_STATUS_BY_CODE.get(error.code, 400)
    headers = dict(SECURITY_HEADERS)
    if status in (429, 503):
        headers["retry-after"] = str(max(math.ceil(error.details.get("retry_after_s", 1)), 1))
    if status == 401:
        headers["www-authenticate"] = "Bearer"
    result = Result.from_exception(skill[:_MAX_ECHOED_SKILL_LENGTH], redact_error(error))
    return build_json_response(result, status, headers)


def redact_error(error: SkillqError) -> SkillqError:
    """Return `error` as a token may see it. The message of UNAVAILABLE can contain Redis's address and replies."""
    if error.code != "UNAVAILABLE":
        return error
    message = "The server cannot use its Redis or its file store. `skillq doctor` tells its operator why."
    return SkillqError(error.code, message, error.retryable)


async def build_download_response(name: str, content: Content) -> Response:
    """Return `content` as an attachment that is named after the last segment of `name`."""
    headers = SECURITY_HEADERS | {
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2], safe='')}",
        "content-security-policy": "sandbox; default-src 'none'",
    }
    if isinstance(content, bytes):
        return Response(content, 200, headers, BINARY_MEDIA_TYPE)
    chunks = content.iter_chunks()
    # Read one chunk before the status is sent, so that an unreadable blob still results in an error response.
    first_chunk = await asyncio.to_thread(next, chunks, b"")
    headers["content-length"] = str(content.size)
    return StreamingResponse(itertools.chain([first_chunk], chunks), 200, headers, BINARY_MEDIA_TYPE)
