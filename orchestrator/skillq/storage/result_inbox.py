"""Reads the inbox, a Redis list, to which finishing jobs push their results.

Several operations can use one inbox, so each has a tag. Its address is "INBOX#TAG", and each entry of the list is
"TAG JOB_ID RESULT_JSON". lua/lib/job_state.lua writes the entries.
"""

import secrets

from skillq.storage.keys import INBOX_PREFIX
from skillq.storage.operations import RedisCommand

_MAX_ENTRIES_PER_READ = 1000
_MIN_BLOCK_TIMEOUT_S = 0.001  # Redis rounds a shorter timeout to 0, which means no timeout.


def generate_inbox_id() -> str:
    return secrets.token_hex(8)


def format_inbox_address(inbox_id: str, tag: int) -> str:
    return f"{inbox_id}#{tag}"


def build_inbox_read(prefix: str, inbox_id: str, timeout_s: float) -> RedisCommand:
    """Return the command that pops a batch of entries from `inbox_id`, and waits up to `timeout_s` for the first."""
    arguments = (1, f"{prefix}{INBOX_PREFIX}{inbox_id}", "LEFT", "COUNT", _MAX_ENTRIES_PER_READ)
    if timeout_s > _MIN_BLOCK_TIMEOUT_S:
        return RedisCommand(("BLMPOP", timeout_s, *arguments), block_timeout_s=timeout_s)
    return RedisCommand(("LMPOP", *arguments))


def parse_inbox_entries(reply: list[list[bytes]] | None) -> list[tuple[int, str, bytes]]:
    """Return (tag, job id, result JSON) for each entry in the `reply` to `build_inbox_read`."""
    if not reply:
        return []
    entries = (entry.split(b" ", 2) for entry in reply[1])
    return [(int(tag), job_id.decode(), result_json) for tag, job_id, result_json in entries]
