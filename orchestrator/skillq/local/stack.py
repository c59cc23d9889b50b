"""A client's handle on the local stack. It starts the supervisor, and sends it requests (see supervisor.py)."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from skillq.errors import SkillqError
from skillq.local.paths import LocalPaths
from skillq.settings import Settings
from skillq.storage.redis_config import RedisConfig

FORBIDDEN_REASON_VARIABLE = "SKILLQ_LOCAL_FORBIDDEN_REASON"
"""If this environment variable is set, using a project's default stack fails with its value as the message."""

_START_TIMEOUT_S = 120
# Checking for edits is rate-limited: after a burst of _SYNC_BURST_S, it may take _SYNC_DUTY_CYCLE of a client's time.
_SYNC_DUTY_CYCLE = 0.05
_SYNC_BURST_S = 0.05
_MAX_SYNC_DELAY_S = 2


class LocalStack:
    def __init__(self, paths: LocalPaths, prefix: str, announce: bool = True) -> None:
        """With `announce`, a notice is printed when this handle starts the stack."""
        self.paths = paths
        self.endpoint = RedisConfig.from_url(paths.redis_url, prefix)
        self._announce = announce
        self._next_sync_at = 0.0
        self._printed_problems: list[str] = []

    @classmethod
    def for_working_directory(cls, settings: Settings) -> "LocalStack":
        if not settings.allow_local:
            raise _make_unavailable_error("SKILLQ_URL is not set, and SKILLQ_LOCAL forbids local mode. Set SKILLQ_URL.")
        if sys.platform != "linux":
            raise _make_unavailable_error("Local mode needs Linux. Run `docker compose up`, and set SKILLQ_URL.")
        return cls(LocalPaths.for_project(Path.cwd()), settings.prefix)

    def is_stale(self) -> bool:
        """Return whether the rate limit allows another call of `ensure_current`."""
        return time.monotonic() >= self._next_sync_at

    def ensure_current(self, keep_running: bool = False) -> None:
        """Start the stack if necessary, and return when it runs the code that is on disk.

        New problems with skills are printed to stderr. With `keep_running`, the stack does not stop when it is idle.
        """
        forbidden_reason = os.environ.get(FORBIDDEN_REASON_VARIABLE)
        if forbidden_reason and self.paths == LocalPaths.for_project(self.paths.project_directory):
            raise SkillqError("FORBIDDEN", forbidden_reason, retryable=False)
        started_at = time.monotonic()
        has_started_stack = False
        while (reply := self._send_request("stay" if keep_running else "sync")) is None:
            if time.monotonic() - started_at > _START_TIMEOUT_S:
                raise _make_unavailable_error(f"The local stack does not answer. See {self.paths.log_file}.")
            if self._start_supervisor():
                has_started_stack = True
            else:
                time.sleep(0.05)
        if "error" in reply:
            raise SkillqError(**reply["error"])
        if has_started_stack and self._announce:
            self._print_start_notice()
        for problem in reply["problems"]:
            if problem not in self._printed_problems:
                _print_notice(problem)
        self._printed_problems = reply["problems"]
        self._delay_next_sync(cost_s=0 if reply["changed"] else time.monotonic() - started_at)

    def start_http_server(self, port: int | None) -> str:
        """Make the running stack start `skillq serve` on `port`, and return its URL. None selects a port."""
        reply = self._send_request(f"serve:{port or ''}")
        if reply is None:
            raise SkillqError("UNAVAILABLE", "The stack has stopped.")
        if "error" in reply:
            raise SkillqError(**reply["error"])
        return str(reply["http"])

    def stop(self) -> bool:
        """Stop the stack, and return whether it was running."""
        return self._send_request("stop") is not None

    def _delay_next_sync(self, cost_s: float) -> None:
        """Charge `cost_s`, the duration of a check that found no edit, to the rate limit."""
        full_burst_at = time.monotonic() - _SYNC_BURST_S / _SYNC_DUTY_CYCLE
        self._next_sync_at = max(self._next_sync_at, full_burst_at) + min(cost_s / _SYNC_DUTY_CYCLE, _MAX_SYNC_DELAY_S)

    def _print_start_notice(self) -> None:
        state_directory = self.paths.state_directory
        _print_notice(f"SKILLQ_URL is not set, so a local stack now runs in {state_directory}. `skillq down` stops it.")
        directory = self.paths.project_directory
        projects = [path for path in (directory, *directory.parents) if os.path.isfile(path / "skillq.toml")]
        if projects and projects[0] != directory:
            _print_notice(f"It does not load the project in {projects[0]}. Run skillq there to use that project.")

    def _send_request(self, request: str) -> dict[str, Any] | None:
        """Return the supervisor's reply to `request`, or None if no supervisor answers."""
        try:
            self.paths.check_socket_directory()
            with socket.socket(socket.AF_UNIX) as connection:
                connection.settimeout(_START_TIMEOUT_S)
                connection.connect(self.paths.control_socket)
                connection.sendall(f"{request} {self.endpoint.prefix}\n".encode())
                with connection.makefile("rb") as stream:
                    reply = stream.read()
        except OSError:
            return None
        return json.loads(reply) if reply else None

    def _start_supervisor(self) -> bool:
        """Start a supervisor. Return False if another one holds the lock, because it is starting or stopping."""
        paths = self.paths
        variables = {"SKILLQ_TOKEN": "", "SKILLQ_URL": paths.redis_url, "SKILLQ_PREFIX": self.endpoint.prefix}
        try:
            paths.state_directory.mkdir(mode=0o700, exist_ok=True)
            (paths.state_directory / ".gitignore").write_text("*\n")
            with paths.log_file.open("ab") as log_file:
                launcher = subprocess.run(
                    [sys.executable, "-P", "-m", "skillq.local", paths.state_directory],
                    cwd=paths.project_directory,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                    start_new_session=True,
                )
        except OSError as error:
            message = f"Local mode cannot write {paths.state_directory}: {error.strerror}. Set SKILLQ_URL."
            raise _make_unavailable_error(message) from None
        if launcher.returncode not in (0, os.EX_TEMPFAIL):
            raise _make_unavailable_error(f"The local stack did not start. See {paths.log_file}.")
        return launcher.returncode == 0


def _print_notice(message: str) -> None:
    print(f"skillq: {message}", file=sys.stderr)


def _make_unavailable_error(message: str) -> SkillqError:
    return SkillqError("UNAVAILABLE", message, retryable=False)
