"""Start and stop the subprocesses of the local stack: Redis, the worker and the HTTP server."""

import json
import os
import secrets
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from skillq.errors import SkillqError
from skillq.local.paths import LocalPaths
from skillq.storage import health
from skillq.storage.sync_transport import RedisTransport
from skillq_sandbox.guest import syscalls

REDIS_INSTALL_COMMAND = "sudo apt install redis-server"

_START_TIMEOUT_S = 90
_STOP_TIMEOUT_S = 30


class WorkerStartReport(NamedTuple):
    """What a local worker writes to SKILLQ_REPORT_FD, as one JSON object, when it is ready."""

    functions: list[str]
    """The names of the functions that it registered."""
    problems: list[str]
    """A message for each function or module that was rejected."""
    files: list[str]
    """The source files that it imported. An edit to one of them requires a new worker."""


def find_redis() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def start_redis(paths: LocalPaths, lock_fd: int, transport: RedisTransport) -> subprocess.Popen[bytes]:
    """Start Redis on the stack's Unix socket, and return when it answers on `transport`."""
    executable = find_redis()
    if executable is None:
        message = f"Local mode needs redis-server. Install it (`{REDIS_INSTALL_COMMAND}`), or set SKILLQ_URL."
        raise SkillqError("UNAVAILABLE", message, retryable=False)
    physical_memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    options = {
        "port": "0",
        "unixsocket": paths.redis_socket,
        "unixsocketperm": "700",
        "save": "",
        "loglevel": "warning",
        "appendonly": "yes",
        "appendfsync": "everysec",
        "maxmemory-policy": "noeviction",
        "maxmemory": str(physical_memory_bytes // 4),
    }
    command = [executable]
    for name, value in options.items():
        command += [f"--{name}", value]
    # Redis inherits the lock, so that two servers never write the same file, even if the supervisor is killed.
    process = _spawn_process(command, pass_fds=[lock_fd], cwd=paths.state_directory)
    deadline = time.monotonic() + _START_TIMEOUT_S
    while True:
        try:
            transport.run(health.check_redis())
            return process
        except SkillqError as error:
            if error.retryable and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.01)
                continue
            stop_process(process)
            raise _make_start_error("Redis", paths) if error.retryable else error from None


def start_worker(paths: LocalPaths) -> tuple[subprocess.Popen[bytes], int]:
    """Start a worker. Return it, and the file descriptor to pass to `read_start_report`."""
    read_fd, write_fd = os.pipe()
    process = _spawn_process(
        [sys.executable, "-P", "-m", "skillq_workers", "worker", f"--hostname=local-{secrets.token_hex(2)}@%h"],
        pass_fds=[write_fd],
        SKILLQ_REPORT_FD=str(write_fd),
        SKILLQ_FILES_URL=os.environ.get("SKILLQ_FILES_URL") or str(paths.state_directory / "files"),
    )
    os.close(write_fd)
    return process, read_fd


def read_start_report(paths: LocalPaths, report_fd: int) -> WorkerStartReport:
    """Wait until the worker is ready, and close `report_fd`. Raise UNAVAILABLE if it exits or takes too long."""
    with open(report_fd, "rb") as pipe:
        is_readable = select.select([pipe], [], [], _START_TIMEOUT_S)[0]
        line = pipe.readline() if is_readable else b""
    if not line:
        raise _make_start_error("worker", paths)
    return WorkerStartReport(**json.loads(line))


def start_server(listener_fd: int) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", "skillq", "serve", "--fd", str(listener_fd)]
    return _spawn_process(command, pass_fds=[listener_fd])


def stop_process(process: subprocess.Popen[bytes], signal_number: int = signal.SIGTERM) -> None:
    """Send `signal_number` to `process` and wait for it to exit. Kill it after `_STOP_TIMEOUT_S`."""
    process.send_signal(signal_number)
    try:
        process.wait(_STOP_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _spawn_process(
    command: Sequence[str], pass_fds: Sequence[int], cwd: os.PathLike[str] | None = None, **variables: str
) -> subprocess.Popen[bytes]:
    """Start `command` with the additional environment `variables`. It gets SIGTERM if the supervisor dies."""
    return subprocess.Popen(
        command,
        cwd=cwd,
        env=os.environ | variables,
        pass_fds=pass_fds,
        preexec_fn=lambda: syscalls.set_parent_death_signal(signal.SIGTERM),
    )


def _make_start_error(component: str, paths: LocalPaths) -> SkillqError:
    return SkillqError("UNAVAILABLE", f"The local {component} did not start. See {paths.log_file}.", retryable=False)
