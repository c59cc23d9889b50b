"""Tracks which Redis is the master under Sentinel.

After a failover, the old master accepts writes for a while and later discards them. Its connections report no error,
so the transports query Sentinel periodically.
"""

import time
from typing import Any

_CHECK_INTERVAL_S = 0.25
_CHECK_INTERVAL_AFTER_FAILURE_S = 5


class SentinelMasterMonitor:
    """The last known address of the master, and when to query Sentinel again. It does no I/O."""

    def __init__(self) -> None:
        self._address: tuple[str, int] | None = None
        self._next_check_at = 0.0

    def is_check_due(self) -> bool:
        """Return whether the caller must query Sentinel now. The query counts as failed until `record_master`."""
        if time.monotonic() < self._next_check_at:
            return False
        self._next_check_at = time.monotonic() + _CHECK_INTERVAL_AFTER_FAILURE_S
        return True

    def record_master(self, address: tuple[str, int]) -> None:
        self._address = address
        self._next_check_at = time.monotonic() + _CHECK_INTERVAL_S

    def is_stale_connection(self, connection: Any) -> bool:
        """Return whether the redis-py `connection` leads to another server than the last known master."""
        return self._address not in (None, (connection.host, connection.port))
