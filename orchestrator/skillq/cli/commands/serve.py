"""The `serve` command, which runs the HTTP server, and the `mcp` command, which serves MCP on stdin and stdout."""

import asyncio
import logging
import socket
from pathlib import Path

from skillq import log_formatting
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser
from skillq.cli.commands import processes
from skillq.limits import raise_open_file_limit
from skillq.local import http_listener
from skillq.local.paths import LocalPaths
from skillq.settings import Settings
from skillq.storage import health
from skillq.storage.sync_transport import RedisTransport

_GRACEFUL_SHUTDOWN_S = 5


def define_serve(parser: Parser) -> None:
    arguments.bind_handler(parser, serve_http, examples=["serve --port 8700"], has_json_option=False)
    default_port = http_listener.DEFAULT_PORT
    parser.add_argument(
        "--port", type=arguments.parse_positive_int, default=default_port, help=f"default: {default_port}"
    )
    parser.add_argument("--address", "--host", default="127.0.0.1", help="default: 127.0.0.1")
    parser.add_argument("--verbose", action="store_true", help="log each request")
    parser.add_argument("--fd", type=int, help="listen on this inherited socket, not on --address and --port")


def define_mcp(parser: Parser) -> None:
    examples = ["mcp", "mcp --tag finance --skill 'orders.*'"]
    arguments.bind_handler(parser, serve_mcp, examples=examples, has_json_option=False)
    for option in ("--skill", "--tag", "--domain"):
        parser.add_argument(option, action="append", default=[], help="also list each matching skill as its own tool")
    arguments.add_context_option(parser)
    parser.add_argument(
        "--wait",
        type=arguments.parse_seconds,
        default=25,
        metavar="DURATION",
        help="how long a tool call waits for a result before it returns the job's id (default: 25s)",
    )


def serve_http(args: Args) -> None:
    http_listener.require_server_extra()  # The imports below need that extra.

    import uvicorn

    from skillq.server import connections
    from skillq.server.app import create_app

    redis_config = processes.resolve_redis_config()
    RedisTransport(redis_config).run(health.check_redis())
    if args.fd is None:
        listener = http_listener.create_listener(args.address, args.port)
    else:
        listener = socket.socket(fileno=args.fd)
    if Settings.load().url is None:
        token = http_listener.get_local_token(LocalPaths.for_project(Path.cwd()), redis_config)
        output.print_diagnostic(f"Its token is {token}")
    raise_open_file_limit()
    config = uvicorn.Config(
        create_app(redis_config),
        http=connections.LimitedProtocol,
        ws="none",
        log_level="info" if args.verbose else "warning",
        access_log=args.verbose,
        server_header=False,
        timeout_keep_alive=connections.IDLE_TIMEOUT_S,
        timeout_graceful_shutdown=_GRACEFUL_SHUTDOWN_S,
    )
    log_formatting.configure_log_format()
    _print_ready_message(http_listener.get_listener_url(listener))
    uvicorn.Server(config).run([listener])


def serve_mcp(args: Args) -> None:
    http_listener.require_server_extra()  # The imports below need that extra.

    from skillq.client.async_client import AsyncClient
    from skillq.llm_tools.definitions import SkillSelector
    from skillq.server.mcp import McpSession, serve_stdio

    selector = SkillSelector(args.skill, args.tag, args.domain)
    context = arguments.parse_json_option(args.context, "--context")

    async def run_session() -> None:
        async with AsyncClient() as client:
            await serve_stdio(McpSession(client.service, client.run_operation, selector, context, args.wait))

    asyncio.run(run_session())


def _print_ready_message(url: str) -> None:
    """Print the server's URL at every log level, in the configured log format."""
    message = f"skillq is at {url}, with its console at / and MCP at /mcp"
    if log_formatting.is_json_format():
        record = logging.makeLogRecord({"name": "skillq", "levelname": "INFO", "msg": message})
        message = log_formatting.JsonFormatter().format(record)
    output.print_diagnostic(message)
