"""The `Operation` type, and the requests that an operation can yield.

An operation is a generator that yields requests and is sent each reply. It does no I/O itself, so the same operation
runs on the blocking and the asyncio transport. Every request must be idempotent, because a transport repeats a request
whose reply was lost.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

import msgspec

from skillq.text import decode_utf8

T = TypeVar("T")
Argument = bytes | str | int | float


class ScriptCall(msgspec.Struct):
    """Run lua/scripts/NAME.lua with `arguments` as its ARGV."""

    name: str
    arguments: Sequence[Argument] = ()


class RedisCommand(msgspec.Struct):
    """Send one Redis command. Keys among `arguments` must include the key prefix."""

    arguments: Sequence[Argument]
    block_timeout_s: float = 0
    """How long a blocking command may wait. The socket timeout is extended by this."""


class HashRead(msgspec.Struct):
    """Read one field of the hash `key`, or a list of fields. Use it for large values, which a script would copy."""

    key: str
    """Without the key prefix."""
    fields: str | list[str]


class HttpRequest(msgspec.Struct):
    """Send a request to `skillq serve`. The reply is the response body."""

    method: str
    path: str
    query: Mapping[str, Any] | None = None
    body: bytes | Callable[[], Iterator[bytes]] | None = None
    """A function streams a large body in chunks. It is called again for each attempt."""
    block_timeout_s: float = 0
    """How long the server may wait before it responds."""
    response_sink: BinaryIO | None = None
    """If set, the response body is streamed into it."""


class GetInboxAddress(msgspec.Struct):
    """Return the address to which jobs push their results for this operation."""


class ReceiveResults(msgspec.Struct):
    """Wait up to `timeout_s` for pushed (job id, result JSON) pairs. A result that is too large to push is empty."""

    timeout_s: float


class Sleep(msgspec.Struct):
    seconds: float


class RunInThread(msgspec.Struct):
    """Return `function()`. The asyncio transport calls it in a thread, so that it does not block the event loop."""

    function: Callable[[], Any]


class EmitValues(msgspec.Struct):
    """Yield `values` to the consumer that streams the operation."""

    values: Sequence[Any]


class ReadInputs(msgspec.Struct):
    """Return up to `max_count` more of the caller's inputs. The list may be empty. None marks their end."""

    max_count: int


RedisRequest = ScriptCall | RedisCommand | HashRead
Request = RedisRequest | HttpRequest | GetInboxAddress | ReceiveResults | Sleep | RunInThread | EmitValues | ReadInputs
Operation = Generator[Request, Any, T]


def decode_hash_reply(reply: Sequence[bytes]) -> dict[str, str]:
    """Convert `reply`, which alternates field names and values as HGETALL does, to a dictionary."""
    return {name.decode(): decode_utf8(value) for name, value in zip(reply[::2], reply[1::2], strict=True)}
