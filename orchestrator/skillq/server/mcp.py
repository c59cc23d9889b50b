"""The MCP server, on stdio and over HTTP. It offers the tools of `skillq.llm_tools`, and job results as resources."""

import base64
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

import mcp_types as types
import msgspec
from mcp import MCPError
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from skillq.errors import SkillqError
from skillq.jobs.result_waiter import normalize_job_id
from skillq.limits import MB
from skillq.llm_tools import definitions, execution, tool_results
from skillq.llm_tools.definitions import SkillSelector
from skillq.server import responses
from skillq.server.refusals import record_refusals
from skillq.server.routing import MAX_JSON_MB
from skillq.service import ServiceProtocol
from skillq.service.job_actions import load_file
from skillq.storage.operations import Operation

_INSTRUCTIONS = "Find a skill with search_skills, read it with load_skill, then use run_skill or run_skill_script."
_McpContext = ServerRequestContext[Any, Any]


@dataclass
class McpSession:
    """The service and the settings with which an MCP request is handled."""

    service: ServiceProtocol
    run_operation: Callable[[Operation[Any]], Awaitable[Any]]
    selector: SkillSelector
    """Selects the skills that are offered as tools of their own, beside the general tools."""
    context: dict[str, Any] | None = None
    """The `context` option of every job."""
    wait_s: float = execution.DEFAULT_WAIT_S


def create_server(get_session: Callable[[_McpContext], McpSession]) -> Server[Any]:
    """Return an MCP server that handles each request in the session that `get_session` returns for it."""

    async def list_tools(context: _McpContext, _: object) -> types.ListToolsResult:
        async with _convert_errors(context):
            session = get_session(context)
            tools = await session.run_operation(
                definitions.build_tools(session.service, session.selector, include_general=True)
            )
        return types.ListToolsResult(tools=list(map(_describe_tool, tools.all)))

    async def call_tool(context: _McpContext, params: types.CallToolRequestParams) -> types.CallToolResult:
        arguments = params.arguments or {}
        try:
            result = await _run_tool_call(get_session(context), execution.ToolCall(params.name, arguments))
        except SkillqError as error:
            result = tool_results.from_error(responses.redact_error(error))
        if result.refusal:
            await _record_refusal(context.request, result.refusal, arguments.get("name", params.name))
        content: list[Any] = [types.TextContent(type="text", text=result.text)]
        content += [types.ResourceLink(type="resource_link", name=name, uri=uri) for name, uri in result.links]
        return types.CallToolResult(content=content, structured_content=result.value, is_error=result.is_error)

    async def list_resources(*_: object) -> types.ListResourcesResult:
        """Return an empty list, because the only resources are those that tool results link to."""
        return types.ListResourcesResult(resources=[])

    async def read_resource(context: _McpContext, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
        async with _convert_errors(context):
            return types.ReadResourceResult(contents=[await _read_job_resource(get_session(context), str(params.uri))])

    return Server(
        "skillq",
        version=version("skillq"),
        instructions=_INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_read_resource=read_resource,
    )


async def serve_stdio(session: McpSession) -> None:
    """Serve MCP on standard input and output until the host closes them."""
    server = create_server(lambda _: session)
    async with stdio_server() as (read_stream, write_stream):
        await server.run(read_stream, write_stream, server.create_initialization_options())


class McpHttpApp:
    """The ASGI application at /mcp. It is stateless, so any server can answer any request."""

    def __init__(self) -> None:
        server = create_server(lambda context: _create_session(context.request))
        self._manager = StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=MAX_JSON_MB * MB
        )

    def run_session_manager(self) -> AbstractAsyncContextManager[None]:
        """Return the context that must be active while requests are served."""
        return self._manager.run()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def record_and_send(message: Message) -> None:
            status = message.get("status", 200)
            if 400 <= status < 500:  # The SDK refused the request before any handler ran.
                await _record_refusal(Request(scope), SkillqError("TOO_LARGE" if status == 413 else "INVALID_INPUT"))
            await send(message)

        await self._manager.asgi_app(scope, receive, record_and_send)


def _create_session(request: Any) -> McpSession:
    """Return the session of an authenticated HTTP `request`, configured by its query and its Skillq-Context header."""
    assert isinstance(request, Request)
    query = request.query_params
    selector = SkillSelector(skills=query.getlist("skill"), tags=query.getlist("tag"), domains=query.getlist("domain"))
    try:
        header_bytes = request.headers.get("skillq-context", "null").encode("latin-1")  # As they were received.
        context = msgspec.json.decode(header_bytes, type=dict[str, Any] | None)
    except (ValueError, RecursionError):
        raise SkillqError("INVALID_INPUT", "The header Skillq-Context must be a JSON object.") from None
    return McpSession(
        service=request.scope["service"],
        run_operation=request.scope["transport"].run,
        selector=selector,
        context=context,
    )


async def _run_tool_call(session: McpSession, call: execution.ToolCall) -> tool_results.ToolResult:
    # With an empty selector, a call of a general tool does not have to read the catalog.
    selector = SkillSelector() if call.name in definitions.GENERAL_TOOLS else session.selector
    tools = await session.run_operation(definitions.build_tools(session.service, selector, include_general=True))
    results: list[tool_results.ToolResult] = await session.run_operation(
        execution.run_tool_calls(session.service, tools, [call], session.context, session.wait_s)
    )
    return results[0]


async def _read_job_resource(session: McpSession, uri: str) -> types.TextResourceContents | types.BlobResourceContents:
    """Return the result at skillq://jobs/ID, or the output file at skillq://jobs/ID/files/NAME."""
    job_id, _, quoted_name = uri.removeprefix(tool_results.JOB_URI_PREFIX).partition("/files/")
    job_id = normalize_job_id(job_id)
    if quoted_name:
        content = await session.run_operation(load_file(session.service, job_id, unquote(quoted_name)))
        return types.BlobResourceContents(uri=uri, blob=base64.b64encode(content).decode())
    result = await session.run_operation(session.service.wait_for_result(job_id, 0))
    return types.TextResourceContents(uri=uri, text=msgspec.json.encode(result).decode(), mime_type="application/json")


def _describe_tool(tool: definitions.Tool) -> types.Tool:
    annotations = types.ToolAnnotations(read_only_hint=True) if tool.is_read_only else None
    return types.Tool(name=tool.name, description=tool.description, input_schema=tool.schema, annotations=annotations)


async def _record_refusal(request: object, error: SkillqError, skill: object = "") -> None:
    """Audit `error` for an HTTP `request`. On stdio, the server that a token's client calls records the refusal."""
    if isinstance(request, Request):
        await record_refusals(request.scope["transport"], request.scope["service"].caller, [error], skill)


@contextlib.asynccontextmanager
async def _convert_errors(context: _McpContext) -> AsyncIterator[None]:
    """Audit a SkillqError, and raise it as an MCP protocol error."""
    try:
        yield
    except SkillqError as error:
        await _record_refusal(context.request, error)
        raise MCPError(types.INVALID_PARAMS, str(responses.redact_error(error))) from None
