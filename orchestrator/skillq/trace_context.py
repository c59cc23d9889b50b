"""Propagate a caller's OpenTelemetry trace to its jobs, as a W3C `traceparent`: VERSION-TRACE_ID-SPAN_ID-FLAGS."""

import re
import sys
from contextvars import ContextVar

received_traceparent: ContextVar[str] = ContextVar("traceparent", default="")
"""The `traceparent` header of the HTTP request that is being served."""

_TRACEPARENT_PATTERN = re.compile("00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def get_current_traceparent() -> str:
    """Return the traceparent of the current HTTP request or OpenTelemetry span, or "" outside a trace."""
    header = received_traceparent.get()
    if header and _TRACEPARENT_PATTERN.fullmatch(header):
        return header
    trace_module = sys.modules.get("opentelemetry.trace")
    if trace_module is None:  # A program that has not imported OpenTelemetry has no span.
        return ""
    span = trace_module.get_current_span().get_span_context()
    if not span.is_valid:
        return ""
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def get_span_id(job_id: str) -> str:
    """Derive a job's span id from `job_id`, so that a step's span can refer to a parent that has not ended."""
    return job_id.replace("-", "")[-16:]


def build_job_traceparent(caller_traceparent: str, job_id: str) -> str:
    """Return `caller_traceparent` with its span id replaced by that of the job `job_id`."""
    return f"{caller_traceparent[:36]}{get_span_id(job_id)}{caller_traceparent[52:]}"
