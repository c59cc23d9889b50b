"""Choose the host user that owns a sandbox's processes and files."""

import functools
import os
from pathlib import Path

from skillq_sandbox.guest.syscalls import NOBODY
from skillq_sandbox.models import SandboxUnavailableError


@functools.cache
def runs_as_nobody() -> bool:
    """Return True if this process is root, whose sandboxes run as nobody. Other users' sandboxes run as those users.

    Raises SandboxUnavailableError if this is the host's root, in a user namespace that does not map nobody.
    """
    if os.geteuid() != 0:
        return False
    uid_ranges = [list(map(int, line.split())) for line in Path("/proc/self/uid_map").read_text().splitlines()]
    if any(first_uid <= NOBODY < first_uid + count for first_uid, _, count in uid_ranges):
        return True
    if any(first_uid == host_uid == 0 for first_uid, host_uid, _ in uid_ranges):
        raise SandboxUnavailableError("Root is the only user here.", "Run the worker as an ordinary user.")
    return False  # Uid 0 maps to an unprivileged user, as in a rootless container.
