"""Check that sandboxes work on this host, by running one. This module is also that sandbox's entrypoint module."""

import os
from collections.abc import Callable

from skillq_sandbox.models import ExecutionRequest, ForkServerSpec, ProgramSpec, ResourceLimits, SandboxUnavailableError


def run_self_test() -> None:
    """Raise SandboxUnavailableError unless a sandbox starts and is isolated."""
    from skillq_sandbox.pool import SandboxPool  # The guest imports this module too, and does not need the pool.

    program = ProgramSpec(
        key="self-test", server_spec=ForkServerSpec(__name__), limits=ResourceLimits(), load_files=dict
    )
    pool = SandboxPool()
    try:
        result = pool.run(program, ExecutionRequest(payload=b"check"))
    finally:
        pool.close()
    if result.reply != b"isolated":
        stderr = result.stderr.decode(errors="replace").strip()
        raise SandboxUnavailableError(f"The sandbox self-test failed with the reply {result.reply!r}: {stderr}")


class _IsolationCheck:
    """Implements `guest.job_process.Program`."""

    def prepare_process(self) -> None:
        """The check needs no setup."""

    def handle_request(self, payload: bytes, send: Callable[[bytes], None], channel_fd: int) -> int:
        send(b"not isolated" if os.getuid() == 0 or os.path.exists("/sys") else b"isolated")
        return 0


def prepare_program(options: object) -> _IsolationCheck:
    return _IsolationCheck()
