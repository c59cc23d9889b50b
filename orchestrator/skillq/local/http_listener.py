"""The prerequisites of `skillq serve`: its packages, a listening socket, and in local mode a token."""

import contextlib
import os
import socket
from importlib.util import find_spec

from skillq.auth import tokens
from skillq.errors import SkillqError
from skillq.local.paths import LocalPaths
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport

DEFAULT_PORT = 8700


def require_server_extra() -> None:
    """Raise MISSING_DEPENDENCY unless the packages of skillq[server] are installed."""
    if not all(map(find_spec, ("starlette", "uvicorn", "mcp"))):
        raise SkillqError(
            "MISSING_DEPENDENCY", "The HTTP and MCP servers need the extra `server`. Install skillq[server]."
        )


def create_listener(address: str, port: int) -> socket.socket:
    """Return a TCP socket that listens on `address` and `port`. Port 0 selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise SkillqError("UNAVAILABLE", f"Cannot listen on {address}:{port}. {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def get_listener_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def get_local_token(paths: LocalPaths, redis_config: RedisConfig) -> str:
    """Return the local stack's admin token, creating it if it is missing or invalid.

    The token is stored in clear in the state directory. Whoever can read that directory can connect to Redis anyway.
    """
    token_path = paths.state_directory / "token"
    with contextlib.closing(RedisTransport(redis_config)) as transport:
        with contextlib.suppress(FileNotFoundError, SkillqError):
            token = token_path.read_text().strip()
            transport.run(tokens.authenticate_token(token))
            return token
        token, _ = transport.run(tokens.create_token("local", rights=["admin"]))
    with open(os.open(token_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(token)
    return token
