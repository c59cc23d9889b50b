"""`HttpEndpoint`: the declaration of one HTTP endpoint, which the server, the HTTP client and OpenAPI all use."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from skillq.service import Service
from skillq.storage.operations import Operation

if TYPE_CHECKING:  # A type variable can have a default at run time only from Python 3.13.
    import typing_extensions

    QueryT = typing_extensions.TypeVar("QueryT", default=None)
    BodyT = typing_extensions.TypeVar("BodyT", default=None)
else:
    QueryT = TypeVar("QueryT")
    BodyT = TypeVar("BodyT")
ResponseT = TypeVar("ResponseT")

JSON_MEDIA_TYPE = "application/json"
BINARY_MEDIA_TYPE = "application/octet-stream"
EVENT_STREAM_MEDIA_TYPE = "text/event-stream"
PATH_PARAMETER = re.compile(r"{(\w+)(?::path)?}")


@dataclass(slots=True)
class DecodedRequest(Generic[QueryT, BodyT]):
    """The validated parts of a request. `query` and `body` are None if the endpoint declares no type for them."""

    path: dict[str, str]
    query: QueryT
    body: BodyT


@dataclass(frozen=True, kw_only=True, eq=False)
class HttpEndpoint(Generic[ResponseT, QueryT, BodyT]):
    operation_id: str
    """The name in OpenAPI. Generated clients use it, so it must never change."""
    method: Literal["GET", "POST", "PUT", "DELETE"]
    path: str
    """`{name}` matches one segment, and `{name:path}` any number. The server normalizes `{job_id}`."""
    description: str
    response: type[ResponseT]
    query: type[QueryT] | None = None
    body: type[BodyT] | None = None
    """A `RequestMessage` for JSON; `bytes` or `StreamedBody` for binary content."""
    media_type: str = JSON_MEDIA_TYPE
    """That of the response."""
    operation: Callable[[Service, DecodedRequest[QueryT, BodyT]], Operation[ResponseT]] | None = None
    """The service operation that answers a request. An endpoint without one has a handler in server/routes."""


def return_true(operation: Operation[None]) -> Operation[bool]:
    """Run `operation`. An endpoint with nothing to return responds with `true`."""
    yield from operation
    return True
