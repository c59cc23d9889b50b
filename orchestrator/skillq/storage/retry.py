"""Deadlines, and the retry policy that the Redis and HTTP transports share."""

import math
import random
import time

from skillq.errors import SkillqError, TransientConnectionError

_FIRST_CONNECTION_TIMEOUT_S = 0.3
_MIN_BACKOFF_S = 0.02
_MAX_BACKOFF_S = 0.5


class Deadline:
    """The time `timeout_s` from now on the monotonic clock. With None, it never expires."""

    __slots__ = ("_expires_at",)

    def __init__(self, timeout_s: float | None) -> None:
        self._expires_at = math.inf if timeout_s is None else time.monotonic() + timeout_s

    @property
    def is_expired(self) -> bool:
        return time.monotonic() >= self._expires_at

    def get_remaining_s(self, max_s: float = math.inf) -> float:
        """Return the seconds until the deadline, limited to the range from 0 to `max_s`."""
        return min(max(self._expires_at - time.monotonic(), 0), max_s)


class RetryPolicy:
    """Exponential backoff with jitter for the attempts at one request."""

    def __init__(self, timeout_s: float, has_connected: bool) -> None:
        """Retry for `timeout_s`. Without `has_connected`, the URL is probably wrong, so retry only briefly."""
        self._deadline = Deadline(timeout_s if has_connected else min(timeout_s, _FIRST_CONNECTION_TIMEOUT_S))
        self._has_connected = has_connected
        self._backoff_s = 0.0  # The first retry is immediate, because usually an idle connection was dropped.

    def get_retry_delay(self, error: SkillqError, cause: BaseException) -> float:
        """Return the seconds to wait before the next attempt, or raise `error` from `cause` if there is to be none.

        An outage of a server that has responded before is raised as TransientConnectionError.
        """
        if not (error.code == "UNAVAILABLE" and error.retryable):
            raise error from cause
        if self._deadline.is_expired:
            raise (TransientConnectionError(error.code, error.message) if self._has_connected else error) from cause
        delay_s = self._backoff_s * random.uniform(0.5, 1)
        self._backoff_s = min(_MIN_BACKOFF_S + self._backoff_s * 2, _MAX_BACKOFF_S)
        return delay_s
