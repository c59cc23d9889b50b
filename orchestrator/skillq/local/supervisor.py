"""The process that runs one project's local Redis, worker and HTTP server, and stops them when they are idle.

A client connects to the control socket and sends one line, `REQUEST PREFIX`. The reply is a JSON object.

    sync        start what is not running, and load edited files
    stay        like sync, and disable the idle timeout
    serve:PORT  like sync, and also run `skillq serve`. PORT may be empty
    stop        stop the stack
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
from typing import Any

from skillq.catalog.manifest import FUNCTIONS_SOURCE
from skillq.config import FILE_NAME, Config
from skillq.errors import SkillqError
from skillq.jobs import job_queries
from skillq.local import catalog_sync, http_listener, processes
from skillq.local.catalog_sync import FileSignature
from skillq.local.paths import LocalPaths
from skillq.results import OPEN_STATUSES, JobError
from skillq.settings import Settings
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport

_POLL_INTERVAL_S = 1
_CLIENT_TIMEOUT_S = 5
_MAX_REQUEST_BYTES = 200
_MAX_LOG_BYTES = 10 << 20
_LOG_FD = 2


class Supervisor:
    def __init__(self, paths: LocalPaths, lock_fd: int, control_listener: socket.socket) -> None:
        self._paths = paths
        self._lock_fd = lock_fd
        self._control_listener = control_listener
        redis_config = RedisConfig.from_url(paths.redis_url, Settings.load().prefix)
        self._transport = RedisTransport(redis_config, retry_timeout_s=0.1)
        self._config = Config()
        self._redis: subprocess.Popen[bytes] | None = None
        self._workers: list[subprocess.Popen[bytes]] = []  # All but the last are draining.
        self._http_listener: socket.socket | None = None
        self._http_server: subprocess.Popen[bytes] | None = None
        self._worker_source_files: list[str] = []
        # The signatures of the files as they were loaded. None forces a reload.
        self._worker_signatures: list[FileSignature] | None = None
        self._skill_signatures: list[FileSignature] | None = None
        self._function_problems: list[str] = []
        self._skill_problems: list[str] = []
        self._last_used_at = time.monotonic()
        self._keeps_running = False

    def serve_requests(self) -> None:
        """Serve requests until the stack is stopped or idle, then shut it down."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        self._control_listener.settimeout(_POLL_INTERVAL_S)
        try:
            while self._serve_next_request():
                pass
        except Exception:
            traceback.print_exc()
        finally:
            self._shut_down()

    def _serve_next_request(self) -> bool:
        """Serve one request, or run the periodic checks if none arrives. Return False if the stack must stop."""
        try:
            client, _ = self._control_listener.accept()
        except TimeoutError:
            return self._run_periodic_checks()
        with client, contextlib.suppress(ConnectionError, TimeoutError):
            client.settimeout(_CLIENT_TIMEOUT_S)
            request, _, prefix = client.recv(_MAX_REQUEST_BYTES).decode().strip().partition(" ")
            if request == "stop" or self._is_state_removed():
                self._shut_down()
                client.sendall(b"{}" if request == "stop" else b"")  # Without a reply, the client starts a new stack.
                return False
            client.sendall(json.dumps(self._handle_request(request, prefix)).encode())
        return True

    def _handle_request(self, request: str, prefix: str) -> dict[str, Any]:
        if request == "stay":
            self._keeps_running = True
        try:
            if prefix != self._transport.config.prefix:
                raise SkillqError("CONFLICT", "The local stack runs under another SKILLQ_PREFIX. Run `skillq down`.")
            if request.startswith("serve:"):
                self._open_http_listener(request.removeprefix("serve:"))
            has_changed = self._sync_stack()
        except SkillqError as error:
            return {"error": JobError.from_exception(error).to_dict()}
        self._last_used_at = time.monotonic()
        return {
            "changed": has_changed,
            "problems": [*self._function_problems, *self._skill_problems],
            "http": self._http_listener and http_listener.get_listener_url(self._http_listener),
        }

    def _open_http_listener(self, port: str) -> None:
        """Listen on `port`. If it is empty, use the default port, or any free port if that one is taken."""
        if self._http_listener:
            url = http_listener.get_listener_url(self._http_listener)
            if port and not url.endswith(f":{port}"):
                raise SkillqError("CONFLICT", f"The local stack already serves at {url}. Run `skillq down` first.")
            return
        try:
            self._http_listener = http_listener.create_listener("127.0.0.1", int(port or http_listener.DEFAULT_PORT))
        except SkillqError:
            if port:
                raise
            self._http_listener = http_listener.create_listener("127.0.0.1", 0)

    def _run_periodic_checks(self) -> bool:
        """Truncate a large log and load edited files. Return False if the stack must stop."""
        if self._is_state_removed() or self._redis is None:
            return False
        if os.fstat(_LOG_FD).st_size > _MAX_LOG_BYTES:
            os.ftruncate(_LOG_FD, 0)
        with contextlib.suppress(SkillqError):
            self._sync_stack()
        with contextlib.suppress(SkillqError):
            counts = self._transport.run(job_queries.count_jobs())
            if any(counts[name] for name in ("schedules", *OPEN_STATUSES)):
                self._last_used_at = time.monotonic()
        return self._keeps_running or time.monotonic() - self._last_used_at < self._config.local.idle_s

    def _is_state_removed(self) -> bool:
        """Return whether the control socket or the lock file was removed or moved, so that no client can find us."""
        try:
            os.stat(self._paths.control_socket)
            return not os.path.samestat(os.fstat(self._lock_fd), os.stat(self._paths.lock_file))
        except OSError:
            return True

    def _sync_stack(self) -> bool:
        """Start the processes that are not running, and load edited files. Return whether anything was loaded."""
        draining_workers = [worker for worker in self._workers[:-1] if worker.poll() is None]
        self._workers = draining_workers + self._workers[-1:]
        has_worker = bool(self._workers) and _is_running(self._workers[-1])
        needs_new_worker = not has_worker or self._read_worker_signatures() != self._worker_signatures
        if needs_new_worker:
            self._config = Config.load(self._paths.project_directory)
        if not _is_running(self._redis):
            self._redis = processes.start_redis(self._paths, self._lock_fd, self._transport)
        if self._http_listener and not _is_running(self._http_server):
            self._http_server = processes.start_server(self._http_listener.fileno())
        if needs_new_worker:  # Before the skills, because workflows are validated against the worker's functions.
            self._replace_worker()

        skill_directories = self._config.get_skill_directories(self._paths.project_directory)
        skill_signatures = catalog_sync.read_file_signatures(skill_directories)
        if not needs_new_worker and skill_signatures == self._skill_signatures:
            return False
        self._skill_problems = self._transport.run(catalog_sync.sync_catalog(skill_directories, self._config))
        self._skill_signatures = skill_signatures
        return True

    def _read_worker_signatures(self) -> list[FileSignature]:
        config_path = self._paths.project_directory / FILE_NAME
        return catalog_sync.read_file_signatures([config_path, *self._worker_source_files])

    def _replace_worker(self) -> None:
        """Let the current worker drain, and start one that imports the code on disk."""
        self._worker_signatures = None
        if self._workers:
            self._workers[-1].terminate()
        started_ns = time.time_ns()
        worker, report_fd = processes.start_worker(self._paths)
        self._workers.append(worker)
        report = processes.read_start_report(self._paths, report_fd)
        self._transport.run(catalog_sync.remove_skills_except(FUNCTIONS_SOURCE, keep=set(report.functions)))
        self._function_problems = report.problems
        self._worker_source_files = report.files
        # A file that was saved while the worker was loading is omitted, so that the next check sees it as edited.
        signatures = self._read_worker_signatures()
        now_ns = time.time_ns()
        self._worker_signatures = [entry for entry in signatures if not started_ns < entry.ctime_ns <= now_ns]

    def _shut_down(self) -> None:
        """Stop all processes and release the lock. It is safe to call this again."""
        if self._http_server and self._http_listener:
            processes.stop_process(self._http_server, signal.SIGKILL)  # It has no state besides open requests.
            self._http_listener.close()
            self._http_server = None
            self._http_listener = None
        while self._workers:
            processes.stop_process(self._workers.pop(), signal.SIGQUIT)  # It requeues running jobs at once.
        if self._redis:
            processes.stop_process(self._redis)
            self._redis = None
        if self._control_listener.fileno() >= 0:
            shutil.rmtree(self._paths.socket_directory, ignore_errors=True)
            self._control_listener.close()
            os.close(self._lock_fd)


def _is_running(process: subprocess.Popen[bytes] | None) -> bool:
    return process is not None and process.poll() is None
