"""Validate and normalize a client's arguments before a transport sees them, so that all transports agree.

Each function raises INVALID_INPUT with the parameter's `name`, unless its docstring names another code.
"""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, cast

from skillq.errors import SkillqError
from skillq.jobs import job_queries, result_waiter
from skillq.text import sanitize_text

MAX_TEXT_LENGTH = 1000
_MAX_ID_LENGTH = 100
_MAX_COUNT = 2**31
_EARLIEST_TIME = datetime(1970, 1, 1, tzinfo=UTC)
_LATEST_TIME = datetime(2200, 1, 1, tzinfo=UTC)


def check_count(name: str, value: object) -> int:
    """Return `value`, which must be an integer of 0 or more, capped at 2**31."""
    if type(value) is not int or value < 0:
        raise _build_error(name, "an integer of 0 or more", value)
    return min(value, _MAX_COUNT)


def check_limit(limit: int | None) -> int | None:
    """Return `limit`, which must be a count, or None for no limit."""
    return None if limit is None else check_count("limit", limit)


def check_timeout(timeout: float | None) -> float | None:
    """Return `timeout`, which must be a number or None. A negative one has expired, as in `deadline - now`."""
    if timeout is not None and (not isinstance(timeout, int | float) or math.isnan(timeout)):
        raise _build_error("timeout", "a number of seconds or None", timeout)
    return timeout


def check_identifier(name: str, value: object) -> str:
    """Return `value` unchanged. It selects something, so it is refused rather than truncated or repaired."""
    if not isinstance(value, str) or len(value) > MAX_TEXT_LENGTH or sanitize_text(value) != value:
        raise _build_error(name, f"valid Unicode text of at most {MAX_TEXT_LENGTH:,} characters", value)
    return value


def check_optional_identifier(name: str, value: object) -> str | None:
    """Return None for an empty `value`, and check any other as an identifier."""
    return None if value in (None, "") else check_identifier(name, value)


def check_identifiers(name: str, values: Sequence[str] | None) -> list[str]:
    """Return the identifiers in `values` that are not empty. A single string counts as a list of one."""
    items = [values] if isinstance(values, str) else values or ()
    return [item for item in items if check_identifier(name, item)]


def check_skill_reference(reference: object) -> str:
    """Return `reference`. Raise SKILL_NOT_FOUND unless it is one line of text."""
    if not isinstance(reference, str) or not reference or not reference.isprintable():
        raise SkillqError("SKILL_NOT_FOUND", f"A skill reference must be one line of text, got {reference!a:.60}.")
    return reference


def check_job_id(job_id: str) -> str:
    """Return the normalized `job_id`. Raise JOB_NOT_FOUND if no job can have it."""
    normalized_id = result_waiter.normalize_job_id(job_id)
    if len(normalized_id) > _MAX_ID_LENGTH:
        raise result_waiter.make_not_found_error(job_id)
    return normalized_id


def normalize_text(name: str, value: str | None, max_length: int | None = MAX_TEXT_LENGTH) -> str:
    """Return the free text `value`, truncated to `max_length`. A lone surrogate becomes a question mark."""
    if value is not None and not isinstance(value, str):
        raise _build_error(name, "text", value)
    return sanitize_text((value or "")[:max_length])


def normalize_filter(where: job_queries.JobFilter) -> job_queries.JobFilter:
    """Return `where` without its None values, and with each time as a datetime in UTC.

    An empty string is refused. It usually comes from an unset variable, and ignoring it would apply a bulk action to
    every job.
    """
    job_queries.check_filter(where)
    normalized: dict[str, Any] = {}
    for name, value in where.items():
        if value is None:
            continue
        if value == "":
            raise SkillqError("INVALID_INPUT", f"The filter {name} must not be empty. Omit it to match every job.")
        normalized[name] = _normalize_time(name, value) if name in ("since", "until") else check_identifier(name, value)
    return cast(job_queries.JobFilter, normalized)


def _normalize_time(name: str, value: object) -> datetime:
    """Return `value`, a datetime or an age, as a datetime in UTC that is clamped to the years 1970 to 2200."""
    if isinstance(value, timedelta):
        now = datetime.now(UTC)
        return now - min(max(value, now - _LATEST_TIME), now - _EARLIEST_TIME)
    if not isinstance(value, datetime):
        raise _build_error(name, "a datetime or a timedelta", value)
    if value.year < _EARLIEST_TIME.year:
        return _EARLIEST_TIME
    return value.astimezone(UTC) if value.year < _LATEST_TIME.year else _LATEST_TIME


def _build_error(name: str, expected: str, value: object) -> SkillqError:
    return SkillqError("INVALID_INPUT", f"{name} must be {expected}, got {value!a:.60}.")
