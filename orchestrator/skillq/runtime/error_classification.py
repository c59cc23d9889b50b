"""Map an exception of a sandboxed skill to the error code of the limit or restriction that caused it."""

import errno
import socket
from collections.abc import Iterator

from skillq.errors import SkillqError
from skillq.runtime import reply_encoding

_MAX_CAUSE_DEPTH = 10
_CODE_BY_ERRNO = {
    errno.ENOSPC: "DISK_LIMIT",
    errno.EFBIG: "DISK_LIMIT",
    errno.EROFS: "ACCESS_DENIED",
    errno.EACCES: "ACCESS_DENIED",
    errno.ENETUNREACH: "NETWORK_DENIED",
    errno.ECONNREFUSED: "NETWORK_DENIED",
}


def encode_classified_exception(error: BaseException) -> bytes:
    """Return an ERROR line for `error`, with the code of the first exception in its chain of causes that has one."""
    if isinstance(error, SkillqError):
        return reply_encoding.encode_exception(error)
    for cause in _iter_causes(error):
        code = _get_error_code(cause)
        if code == "NETWORK_DENIED":
            return reply_encoding.encode_exception(error, code, host=_find_host(cause))
        if isinstance(cause, ModuleNotFoundError):
            return reply_encoding.encode_exception(error, "MISSING_DEPENDENCY", module=cause.name or "")
        if code:
            return reply_encoding.encode_exception(error, code)
    return reply_encoding.encode_exception(error)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and its causes. Some libraries, such as urllib, pass the cause as an argument."""
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return
        yield error
        wrapped_errors = [argument for argument in error.args if isinstance(argument, BaseException)]
        error = error.__cause__ or next(iter(wrapped_errors), None)


def _get_error_code(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "MEMORY_LIMIT"
    if isinstance(error, socket.gaierror):
        return "NETWORK_DENIED"
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        return "PROCESS_LIMIT"
    return _CODE_BY_ERRNO.get(error.errno or 0) if isinstance(error, OSError) else None


def _find_host(error: BaseException) -> str:
    """Return the host name from the frames that raised `error`, because a socket error does not include it."""
    host = ""
    traceback = error.__traceback__
    while traceback:
        if traceback.tb_frame.f_code.co_name in ("getaddrinfo", "create_connection"):
            host = str(traceback.tb_frame.f_locals.get("host", host))
        traceback = traceback.tb_next
    return host
