"""A temporary local stack for testing skills. It affects neither a cluster nor the project's own local stack."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from skillq.client.sync_client import Client
from skillq.local.paths import LocalPaths
from skillq.local.stack import LocalStack

_KEY_PREFIX = "skillq:"


@contextlib.contextmanager
def open_private_client(project_directory: Path) -> Iterator[Client]:
    """Start a stack with the skills, functions and grants of `project_directory`, and yield a client for it."""
    with tempfile.TemporaryDirectory(prefix="skillq-") as state_directory:
        stack = LocalStack(LocalPaths(project_directory.resolve(), Path(state_directory)), _KEY_PREFIX, announce=False)
        try:
            stack.ensure_current(keep_running=True)
            with Client(stack.paths.redis_url, prefix=_KEY_PREFIX) as client:
                yield client
        finally:
            stack.stop()
