"""Keep fork servers and sandboxes running for recently used programs, within a memory budget."""

import dataclasses
import threading
import time
from collections import Counter

from skillq_sandbox.fork_server_handle import ForkServerHandle
from skillq_sandbox.models import (
    ExecutionRequest,
    ExecutionResult,
    ForkServerSpec,
    ProgramSpec,
    SandboxUnavailableError,
)
from skillq_sandbox.sandbox import Sandbox, SandboxLostError


class SandboxPool:
    """Runs programs in sandboxes, which it creates on demand and reuses. It is thread-safe."""

    def __init__(self, memory_mb: float = 1024, idle_s: float = 900) -> None:
        """`memory_mb` limits the fork servers and idle sandboxes together. A sandbox is closed after `idle_s` unused.

        Servers and sandboxes that are in use are never closed.
        """
        self._max_memory_mb = memory_mb
        self._max_idle_s = idle_s
        self._lock = threading.Lock()
        self._startup_locks: dict[ForkServerSpec, threading.Lock] = {}
        self._servers: dict[ForkServerSpec, ForkServerHandle] = {}
        self._idle_since: dict[Sandbox, float] = {}  # Least recently used first.
        self._forking_sandboxes: set[Sandbox] = set()  # Idle ones whose next job process has not been accepted.
        self._idle_memory_mb = 0.0
        self._running_counts: Counter[ForkServerSpec] = Counter()

    def run(self, program: ProgramSpec, request: ExecutionRequest) -> ExecutionResult:
        """Execute `request` in a sandbox that holds `program`.

        Raises SandboxUnavailableError if the program did not start, and SandboxLostError if its result is unknown.
        """
        with self._lock:
            self._running_counts[program.server_spec] += 1
        try:
            while True:  # A sandbox that died while it was idle is discarded, and the next is tried.
                warm_sandbox = self._take_idle_sandbox(program)
                sandbox = warm_sandbox or Sandbox(self._get_server(program.server_spec), program)
                try:
                    result = sandbox.run(request)
                except BaseException as error:
                    sandbox.close()
                    if not isinstance(error, SandboxLostError) or error.started:
                        raise
                    if not warm_sandbox:
                        raise SandboxUnavailableError("The sandbox exited immediately after startup.") from error
                else:
                    self._add_to_idle(sandbox)
                    result.was_warm = warm_sandbox is not None
                    return result
        finally:
            with self._lock:
                self._running_counts[program.server_spec] -= 1
            self.evict_idle()

    def evict_idle(self) -> None:
        """Close idle sandboxes, least recently used first, while they exceed the memory budget or the idle time."""
        with self._lock:
            self._forking_sandboxes = {
                sandbox for sandbox in self._forking_sandboxes if not sandbox.accept_job_process()
            }
            while self._idle_since:
                sandbox, idle_since = next(iter(self._idle_since.items()))
                used_mb = self._idle_memory_mb + sum(server.memory_mb for server in self._servers.values())
                if used_mb <= self._max_memory_mb and time.monotonic() - idle_since < self._max_idle_s:
                    break
                self._remove_from_idle(sandbox)
                sandbox.close()
                self._close_unused_servers()

    def close(self) -> None:
        with self._lock:
            for sandbox in self._idle_since:
                sandbox.close()
            for server in self._servers.values():
                server.close()
            self._idle_since.clear()
            self._forking_sandboxes.clear()
            self._servers.clear()

    def _take_idle_sandbox(self, program: ProgramSpec) -> Sandbox | None:
        with self._lock:
            for sandbox in reversed(self._idle_since):
                if sandbox.program.key == program.key:
                    self._remove_from_idle(sandbox)
                    return sandbox
        return None

    def _add_to_idle(self, sandbox: Sandbox) -> None:
        with self._lock:
            self._idle_since[sandbox] = time.monotonic()
            self._forking_sandboxes.add(sandbox)
            self._idle_memory_mb += sandbox.memory_mb

    def _remove_from_idle(self, sandbox: Sandbox) -> None:
        """The caller must hold `_lock`."""
        del self._idle_since[sandbox]
        self._forking_sandboxes.discard(sandbox)
        self._idle_memory_mb -= sandbox.memory_mb

    def _get_server(self, spec: ForkServerSpec) -> ForkServerHandle:
        """Return the fork server for `spec`, after starting it if none is alive."""
        with self._startup_locks.setdefault(spec, threading.Lock()):
            server = self._servers.get(spec)
            if server is None or not server.is_alive:
                if server:
                    server.close()
                server = _start_server(spec)
                with self._lock:
                    self._servers[spec] = server
            return server

    def _close_unused_servers(self) -> None:
        """The caller must hold `_lock`."""
        idle_specs = {sandbox.program.server_spec for sandbox in self._idle_since}
        for spec in list(self._servers):
            if spec not in idle_specs and not self._running_counts[spec]:
                self._servers.pop(spec).close()


def _start_server(spec: ForkServerSpec) -> ForkServerHandle:
    try:
        return ForkServerHandle(spec)
    except SandboxUnavailableError:
        if not spec.mount_proc:
            raise
        # A container that masks parts of its own /proc cannot mount another. Omitting it does not weaken isolation.
        return ForkServerHandle(dataclasses.replace(spec, mount_proc=False))
