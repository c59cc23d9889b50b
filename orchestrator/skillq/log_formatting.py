"""Structured log events, and their two formats.

An event is one line of text, `event=NAME field=value ...`, or with SKILLQ_LOG_FORMAT=json one JSON object.
"""

import json
import logging
import os
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("skillq")

_QUOTED_FIELDS = frozenset({"message", "reason", "secret", "settings"})
"""Fields that hold free text. They are quoted in the text format, so that a value cannot imitate another field."""
_FORMAT_SPEC_BY_FIELD = {"runtime_s": ".3f", "for_s": "g"}


@dataclass(frozen=True)
class _LogEvent:
    """The message of a log record. `str` gives its text format."""

    fields: dict[str, object]

    def __str__(self) -> str:
        return " ".join(f"{name}={_format_field(name, value)}" for name, value in self.fields.items())


def log_event(name: str, /, *, level: int = logging.INFO, **fields: object) -> None:
    """Log the event `name` with `fields`, in their order. The fields must not contain a job's data."""
    logger.log(level, _LogEvent({"event": name, **fields}))


def log_exception(name: str, /, **fields: object) -> None:
    """Log the event `name` as an error, with the traceback of the exception that is being handled."""
    logger.exception(_LogEvent({"event": name, **fields}))


class JsonFormatter(logging.Formatter):
    """Formats a record as one JSON object, with an event's fields or else a `message`."""

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry: dict[str, Any] = {"time": timestamp, "level": record.levelname.lower(), "logger": record.name}
        if isinstance(record.msg, _LogEvent):
            entry |= record.msg.fields
        else:
            entry["message"] = record.getMessage()
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def is_json_format() -> bool:
    return os.environ.get("SKILLQ_LOG_FORMAT", "").strip().lower() == "json"


def configure_log_format() -> None:
    """If SKILLQ_LOG_FORMAT is `json`, give the existing handlers a `JsonFormatter`."""
    if not is_json_format():
        return
    for logger_name in ("", "celery.task", "uvicorn", "uvicorn.access"):
        for handler in logging.getLogger(logger_name).handlers:
            handler.setFormatter(JsonFormatter())


def _format_field(name: str, value: object) -> str:
    if name in _QUOTED_FIELDS:
        return repr(value)
    return format(value, _FORMAT_SPEC_BY_FIELD.get(name, ""))
