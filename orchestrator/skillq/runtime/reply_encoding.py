"""Encode a skill's return value or exception as one line for the worker: the byte DATA or ERROR, then JSON."""

import os
from types import TracebackType
from typing import Any

from skillq.errors import SkillqError
from skillq.runtime.encoding import encode

DATA = b"D"
ERROR = b"E"

_SKILLQ_PATH_PREFIX = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + "/skillq"
_MAX_FRAMES = 20
_MAX_CODE_LENGTH = 200
_MAX_MESSAGE_LENGTH = 4000


def encode_result(value: Any) -> bytes:
    """Return a DATA line for `value`, or an INVALID_OUTPUT error if it is not JSON."""
    try:
        return DATA + encode(value)
    except ValueError as error:
        return encode_error("INVALID_OUTPUT", f"The skill's result cannot be sent: {error}.")


def encode_exception(error: BaseException, code: str = "SKILL_ERROR", **extra_details: str) -> bytes:
    """Return an ERROR line with `code` and the traceback of `error`. A SkillqError keeps its own code and details."""
    if isinstance(error, SkillqError):
        return encode_error(error.code, error.message, error.retryable, error.details)
    details = {"type": type(error).__name__, "traceback": _format_frames(error.__traceback__), **extra_details}
    return encode_error(code, f"{type(error).__name__}: {error}".removesuffix(": "), details=details)


def encode_error(code: str, message: str, retryable: bool = False, details: Any = None) -> bytes:
    """Return an ERROR line. If `details` is not JSON, its `repr` is sent in its place."""
    error = {
        "code": _truncate_text(code, _MAX_CODE_LENGTH),
        "message": _truncate_text(message, _MAX_MESSAGE_LENGTH),
        "retryable": bool(retryable),
    }
    try:
        return ERROR + encode(error | {"details": details or {}})
    except ValueError:
        return ERROR + encode(error | {"details": {"repr": _truncate_text(repr(details), _MAX_MESSAGE_LENGTH)}})


def _truncate_text(value: object, max_length: int) -> str:
    """Return the start of `str(value)`, with lone surrogates escaped so that it can be encoded."""
    return str(value)[:max_length].encode(errors="backslashreplace").decode()


def _format_frames(traceback: TracebackType | None) -> list[str]:
    """Return the innermost frames of `traceback`, without those of skillq and of the import system."""
    # Importing the traceback module would take longer than the rest of a job.
    frames = []
    while traceback:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith((_SKILLQ_PATH_PREFIX, "<frozen importlib")):
            frames.append(f"{code.co_filename}:{traceback.tb_lineno} in {code.co_name}")
        traceback = traceback.tb_next
    return frames[-_MAX_FRAMES:]
