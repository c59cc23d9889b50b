"""The ASGI application: the routes of all endpoints, behind token authentication."""

import contextlib
from collections.abc import AsyncIterator
from importlib.metadata import version
from typing import Any

from starlette.applications import Starlette
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from skillq import trace_context
from skillq.api import analytics_endpoints, endpoints
from skillq.api.http_endpoint import HttpEndpoint
from skillq.auth import audit_log, tokens
from skillq.errors import SkillqError
from skillq.server import responses, static_files
from skillq.server.mcp import McpHttpApp
from skillq.server.openapi import build_openapi
from skillq.server.refusals import record_refusals
from skillq.server.routes import analytics, catalog, jobs
from skillq.server.routing import HttpRoute
from skillq.service import Service, ServiceCache
from skillq.storage import health
from skillq.storage.async_transport import AsyncRedisTransport
from skillq.storage.redis_config import RedisConfig

ALL_ENDPOINTS = [
    value
    for module in (endpoints, analytics_endpoints)
    for value in vars(module).values()
    if isinstance(value, HttpEndpoint)
]
_HEALTH_PATH = "/healthz"


class _MultilinePathConvertor(PathConvertor):
    regex = "(?s:.*)"  # A key or a file name can contain a line break.


register_url_convertor("multiline_path", _MultilinePathConvertor())


class _AuthMiddleware:
    """Authenticates every request before it is routed, so that a new route cannot be public by mistake.

    Only the console's static files and the health check need no token. For all other requests, it adds the caller's
    `service` and the Redis `transport` to the ASGI scope.
    """

    def __init__(self, app: ASGIApp, transport: AsyncRedisTransport) -> None:
        self._app = app
        self._transport = transport
        self._cache = ServiceCache()
        self._console_files = static_files.load_console_files()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        if scope.get("method") in ("GET", "HEAD"):
            response = self._console_files.get(scope["path"])
        if response is None and scope["type"] != "lifespan" and scope["path"] != _HEALTH_PATH:
            response = await self._authenticate_request(scope)
        await (response or self._app)(scope, receive, send)

    async def _authenticate_request(self, scope: Scope) -> Response | None:
        """Add the caller's service to `scope`, or return the error response."""
        headers = Headers(scope=scope)
        trace_context.received_traceparent.set(headers.get("traceparent", ""))
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        token = credentials.strip() if scheme.lower() == "bearer" else ""
        caller = audit_log.ANONYMOUS
        try:
            caller = await self._transport.run(tokens.authenticate_token(token))
            service = Service(self._cache, caller)
            if scope["path"] != analytics_endpoints.GET_METRICS.path:
                service.authorize_api_access()
        except SkillqError as error:
            await record_refusals(self._transport, caller, [error])
            return responses.build_error_response(error)
        scope["service"] = service
        scope["transport"] = self._transport
        return None


def create_app(redis_config: RedisConfig) -> Starlette:
    """Return the application that serves the API, the console and MCP for the cluster at `redis_config`."""
    transport = AsyncRedisTransport(redis_config)
    mcp_app = McpHttpApp()
    openapi_document = build_openapi(ALL_ENDPOINTS, version("skillq"))

    @contextlib.asynccontextmanager
    async def manage_lifespan(_: Starlette) -> AsyncIterator[None]:
        async with mcp_app.run_session_manager():
            yield
        await transport.close()

    async def check_health(_: Request) -> Response:
        try:
            await transport.run(health.get_redis_info())
        except SkillqError:
            return responses.build_error_response(SkillqError("UNAVAILABLE"))
        return responses.build_json_response({"status": "ok"})

    app = Starlette(lifespan=manage_lifespan, exception_handlers={HTTPException: _handle_unknown_route})
    app.router.redirect_slashes = False
    handlers = jobs.handlers.by_endpoint | catalog.handlers.by_endpoint | analytics.handlers.by_endpoint
    for endpoint in ALL_ENDPOINTS:
        route = HttpRoute(endpoint, handlers.get(endpoint))
        app.add_route(endpoint.path.replace(":path}", ":multiline_path}"), route.serve_request, [endpoint.method])
    app.add_route(_HEALTH_PATH, check_health)
    app.add_route("/openapi.json", lambda _: responses.build_json_response(openapi_document))
    app.add_route("/mcp", mcp_app)  # type: ignore[arg-type]  # Starlette also accepts an ASGI application here.
    app.add_middleware(_AuthMiddleware, transport=transport)
    return app


async def _handle_unknown_route(request: Request, exception: Any) -> Response:
    """Answer Starlette's 404 or 405 `exception` in the API's error format."""
    message = f"There is no route {request.method} {request.scope['path']:.200}. /openapi.json lists the routes."
    error = SkillqError("INVALID_INPUT", message)
    if service := request.scope.get("service"):  # A request for the health check path has none.
        await record_refusals(request.scope["transport"], service.caller, [error])
    response = responses.build_error_response(error, status=exception.status_code)
    response.headers.update(exception.headers or {})
    return response
