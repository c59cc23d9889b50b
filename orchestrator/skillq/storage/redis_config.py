"""Parses a Redis URL, encodes requests for that Redis, and translates its errors to SkillqError."""

import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import hiredis
import redis

from skillq.errors import SkillqError
from skillq.storage.operations import Argument, HashRead, RedisRequest, ScriptCall
from skillq.storage.script_loader import assemble_script

SOCKET_TIMEOUT_S = 5.0
MIN_BYTES_PER_S = 1 << 20
"""The slowest transfer that does not time out."""

_CONNECT_TIMEOUT_S = 2.0
_DEFAULT_SENTINEL_PORT = 26379
_TRANSIENT_ERROR_PREFIXES = ("LOADING", "BUSY", "MASTERDOWN", "NOREPLICAS", "MISCONF", "UNBLOCKED", "TRYAGAIN")
_SCRIPT_ERROR_PREFIX = "SKILLQ "  # `raise_error` in lua/lib/prelude.lua follows it with a code and a message.
_ACL_ERROR_IN_SCRIPT = re.compile("ACL failure in script|user executing the script can't")
_URL_FORMATS = "redis://HOST:PORT/DB, rediss://…, unix:///PATH or redis+sentinel://HOST:PORT,HOST:PORT/MASTER/DB"


@dataclass(frozen=True)
class RedisConfig:
    prefix: str
    """The start of every key."""
    options: dict[str, Any]
    """Keyword arguments for a redis-py connection."""
    tls: bool
    display_url: str
    """The URL without its credentials."""
    sentinels: tuple[tuple[str, int], ...] = ()
    master_name: str = ""
    sentinel_options: dict[str, Any] | None = None
    """Keyword arguments for the connections to `sentinels`."""

    @classmethod
    def from_url(cls, url: str, prefix: str) -> "RedisConfig":
        """Parse `url` without connecting. Raise INVALID_INPUT if it is malformed or has an unknown option."""
        try:
            config = cls._parse_url(url, prefix)
            pool = config.create_pool(redis)
            pool.connection_class(**pool.connection_kwargs)  # The constructor validates the options.
            return config
        except (TypeError, redis.RedisError) as error:
            option = re.search(r"argument '(\w+)'", str(error))
            hint = " TLS needs rediss://, with two s." if option and option[1].startswith("ssl") else ""
            message = f"SKILLQ_URL has an option that does not apply: {option[1] if option else error}.{hint}"
            raise SkillqError("INVALID_INPUT", message) from None
        except ValueError:
            # The cause is dropped, because it may quote the password.
            message = f"SKILLQ_URL is not a Redis URL. Write {_URL_FORMATS}, and percent-encode the password."
            raise SkillqError("INVALID_INPUT", message) from None

    @classmethod
    def _parse_url(cls, url: str, prefix: str) -> "RedisConfig":
        parts = urlsplit(url)
        credentials, _, hosts = parts.netloc.rpartition("@")
        scheme, _, mode = parts.scheme.partition("+")
        if "@" in parts.path + parts.query + parts.fragment and scheme != "unix":
            raise ValueError("the password is not percent-encoded")
        display_url = f"{parts.scheme}://{hosts}{parts.path}"
        uses_tls = scheme == "rediss"
        if mode != "sentinel":
            return cls(prefix=prefix, options=_parse_connection_options(url), tls=uses_tls, display_url=display_url)

        master_name, _, database = parts.path.strip("/").partition("/")
        if not master_name:
            raise ValueError("the master name is missing")
        query = dict(parse_qsl(parts.query))
        sentinel_options: dict[str, Any] = {
            name: query.pop(f"sentinel_{name}", None) for name in ("username", "password")
        }
        options = _parse_connection_options(f"{scheme}://{credentials}@unused/{database}?{urlencode(query)}")
        del options["host"]
        sentinel_options |= {name: value for name, value in options.items() if name.startswith("ssl_")}
        sentinel_options |= {"ssl": uses_tls, "socket_timeout": 1, "protocol": 2, "retry": None}
        return cls(
            prefix=prefix,
            options=options,
            tls=uses_tls,
            display_url=display_url,
            sentinels=tuple(map(_parse_sentinel_address, hosts.split(","))),
            master_name=unquote(master_name),
            sentinel_options=sentinel_options,
        )

    def create_pool(self, library: Any) -> Any:
        """Return a connection pool of `library`, which is the module `redis` or `redis.asyncio`."""
        if self.sentinels:
            manager = library.sentinel.Sentinel(self.sentinels, sentinel_kwargs=self.sentinel_options)
            return library.sentinel.SentinelConnectionPool(self.master_name, manager, ssl=self.tls, **self.options)
        if "path" in self.options:
            connection_class = library.UnixDomainSocketConnection
        else:
            connection_class = library.SSLConnection if self.tls else library.Connection
        return library.ConnectionPool(connection_class=connection_class, **self.options)

    def build_command(self, request: RedisRequest, include_source: bool = False) -> tuple[Argument, ...]:
        """Return the Redis command for `request`. `include_source` sends a script that Redis has not cached yet."""
        if isinstance(request, ScriptCall):
            sha, source = assemble_script(request.name, self.prefix, self.options["db"])
            if include_source:
                return ("EVAL", source, 0, *request.arguments)
            return ("EVALSHA", sha, 0, *request.arguments)
        if isinstance(request, HashRead):
            key = self.prefix + request.key
            if isinstance(request.fields, str):
                return ("HGET", key, request.fields)
            return ("HMGET", key, *request.fields)
        return tuple(request.arguments)

    def pack_request(self, request: RedisRequest, include_source: bool) -> bytes:
        """Return the result of `build_command` in Redis's wire protocol."""
        command: Any = self.build_command(request, include_source)  # hiredis's stub accepts only a 1-tuple.
        packed: bytes = hiredis.pack_command(command)
        return packed

    def translate_error(self, error: Exception) -> SkillqError:
        """Convert `error`, from redis-py or a socket. The result is retryable if the condition may be transient."""
        message = str(error) or "it did not answer in time"
        if message.startswith(_SCRIPT_ERROR_PREFIX):
            _, code, script_message = message.partition(" script: ")[0].split(" ", 2)
            return SkillqError(code, script_message)
        if isinstance(error, redis.AuthenticationError):
            return SkillqError("UNAUTHORIZED", f"Redis at {self.display_url} refused the user or password in the URL.")
        if isinstance(error, redis.exceptions.NoPermissionError) or _ACL_ERROR_IN_SCRIPT.search(message):
            return SkillqError("FORBIDDEN", f"The Redis user lacks a permission that skillq needs: {message}")
        if isinstance(error, redis.OutOfMemoryError):
            return SkillqError("OVERLOADED", f"Redis at {self.display_url} is full. Raise its maxmemory.")
        if "#" in message and "compiling script" in message:  # Redis 6 cannot parse a script's `#!lua` line.
            return SkillqError("UNAVAILABLE", "skillq needs Redis 7.0 or later, or Valkey.", retryable=False)
        is_failover = isinstance(error, redis.ReadOnlyError | redis.exceptions.MasterDownError)
        is_transient = is_failover or message.startswith(_TRANSIENT_ERROR_PREFIXES)
        if isinstance(error, redis.ResponseError) and not is_transient:
            message = f"Redis at {self.display_url} refused a command: {message}"
            return SkillqError("UNAVAILABLE", message, retryable=False)
        return SkillqError("UNAVAILABLE", f"Cannot reach Redis at {self.display_url}: {message.rstrip('.')}.")


def _parse_connection_options(url: str) -> dict[str, Any]:
    url_options = redis.connection.parse_url(url)  # type: ignore[no-untyped-call]  # untyped in redis-py
    url_options.pop("connection_class", None)
    return {
        "db": 0,
        "socket_timeout": SOCKET_TIMEOUT_S,
        "socket_connect_timeout": _CONNECT_TIMEOUT_S,
        **url_options,
        "protocol": 2,
        "decode_responses": False,
        "driver_info": None,  # redis-py takes longer to look up its own version than a job takes.
    }


def _parse_sentinel_address(host_and_port: str) -> tuple[str, int]:
    address = urlsplit(f"//{host_and_port}")
    return address.hostname or "localhost", address.port or _DEFAULT_SENTINEL_PORT
