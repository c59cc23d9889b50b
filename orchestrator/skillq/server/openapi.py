"""Build the OpenAPI document from the endpoint declarations."""

from collections.abc import Iterable
from typing import Any

import msgspec

from skillq.api.http_endpoint import (
    BINARY_MEDIA_TYPE,
    EVENT_STREAM_MEDIA_TYPE,
    JSON_MEDIA_TYPE,
    PATH_PARAMETER,
    HttpEndpoint,
)
from skillq.api.messages import StreamedBody
from skillq.results import Result

_STRING_SCHEMA = {"type": "string"}
_ERROR_DESCRIPTION = "The request was refused. The body has the shape of a result, and `error.code` gives the reason"
_BINARY_TYPES = (bytes, StreamedBody)

_Json = dict[str, Any]


def build_openapi(endpoints: Iterable[HttpEndpoint[Any, Any, Any]], version: str) -> _Json:
    """Return the OpenAPI 3.1 document that describes `endpoints` for the release `version`."""
    schemas: _Json = {}
    paths: dict[str, _Json] = {}
    for endpoint in endpoints:
        operations = paths.setdefault(endpoint.path.replace(":path}", "}"), {})
        operations[endpoint.method.lower()] = _describe_endpoint(endpoint, schemas)
    return {
        "openapi": "3.1.0",
        "info": {"title": "skillq", "version": version},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


def _describe_endpoint(endpoint: HttpEndpoint[Any, Any, Any], schemas: _Json) -> _Json:
    """Return the operation object of `endpoint`, and add the named types that it refers to to `schemas`."""
    result_content = _describe_content(Result, JSON_MEDIA_TYPE, schemas)
    error_response = {"description": _ERROR_DESCRIPTION, "content": result_content}
    responses = {
        "200": {
            "description": "Success",
            "content": _describe_content(endpoint.response, endpoint.media_type, schemas),
        },
        "4XX": error_response,
        "503": error_response,
    }
    if endpoint.response is Result and endpoint.method == "POST":
        responses["202"] = {"description": "The job has not ended yet", "content": result_content}
    operation: _Json = {
        "operationId": endpoint.operation_id,
        "description": endpoint.description,
        "parameters": _describe_parameters(endpoint, schemas),
        "responses": responses,
    }
    if endpoint.body:
        media_type = BINARY_MEDIA_TYPE if endpoint.body in _BINARY_TYPES else JSON_MEDIA_TYPE
        operation["requestBody"] = {"content": _describe_content(endpoint.body, media_type, schemas)}
    return operation


def _describe_parameters(endpoint: HttpEndpoint[Any, Any, Any], schemas: _Json) -> list[_Json]:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": _STRING_SCHEMA}
        for name in PATH_PARAMETER.findall(endpoint.path)
    ]
    for field in msgspec.structs.fields(endpoint.query) if endpoint.query else ():
        schema = _build_schema(field.type, schemas)
        # A query parameter is omitted, and never null.
        schema = next((option for option in schema.get("anyOf", ()) if option != {"type": "null"}), schema)
        parameters.append({"name": field.name, "in": "query", "schema": schema})
    return parameters


def _describe_content(content_type: Any, media_type: str, schemas: _Json) -> _Json:
    if media_type == EVENT_STREAM_MEDIA_TYPE:
        schema: _Json = {"type": "object", "properties": {"event": _STRING_SCHEMA, "data": _STRING_SCHEMA}}
    elif content_type in _BINARY_TYPES:
        schema = {"type": "string", "format": "binary"}
    else:
        schema = _build_schema(content_type, schemas)
    return {media_type: {"schema": schema}}


def _build_schema(annotation: Any, schemas: _Json) -> _Json:
    (schema,), components = msgspec.json.schema_components([annotation], ref_template="#/components/schemas/{name}")
    schemas.update(components)
    return schema
