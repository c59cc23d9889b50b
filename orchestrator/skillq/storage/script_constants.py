"""The constants that both Python and Lua use.

script_loader.py defines each name of `__all__` in Lua, as it does the names in keys.py.
"""

from skillq.limits import MAX_CALL_DEPTH
from skillq.results import OPERATOR_PROJECT

__all__ = [
    "FILE_MARKER",
    "HISTOGRAM_BOUNDS_S",
    "MAX_CALL_DEPTH",
    "OPERATOR_PROJECT",
    "SLOW_RUNTIME_S",
    "WORKFLOW_CHANNEL",
]

FILE_MARKER = b"\xffskillq:"
"""Begins a stored file that is a blob reference or escaped content. See files/file_content.py."""

HISTOGRAM_BOUNDS_S = (0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)
"""The upper bounds of the buckets of a domain's wait and runtime histograms. One more bucket has no bound."""

SLOW_RUNTIME_S = 0.25
"""A job that takes longer is slow. Skills whose mean runtime is longer have their own subqueues."""

WORKFLOW_CHANNEL = "#"
"""The wake-up channel of all workflow runners. With a worker's name appended, it is that worker's."""
