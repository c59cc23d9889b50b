"""The worker's handle on its function fork server (see fork_server.py)."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import msgspec

from skillq.catalog.diagnostics import Diagnostic
from skillq.loaders.skill_collection import SkillCollection
from skillq_sandbox import ipc

_STOP_TIMEOUT_S = 5


class ModuleDescription(msgspec.Struct):
    """What the fork server reports after it has imported the modules."""

    skill_collection: SkillCollection
    async_digests: list[str]
    source_files: list[str]


class FunctionForkServer:
    """If `module_names` is empty, no process is started."""

    def __init__(self, module_names: list[str], project_directory: Path) -> None:
        self.skill_collection = SkillCollection()
        self.digests: frozenset[str] = frozenset()
        """The digests of all functions. They change if a restarted server finds other code on disk."""
        self.async_digests: list[str] = []
        """The digests of the `async def` functions."""
        self.source_files: list[str] = []
        """The project's files on which the functions depend."""
        self._module_names = module_names
        self._project_directory = project_directory
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> None:
        """Start or restart the server, and wait until it has imported the modules."""
        if not self._module_names:
            return
        self.close()
        connection, server_end = ipc.create_socket_pair(socket.SOCK_STREAM)
        with server_end:
            command = [sys.executable, "-P", "-m", f"{__package__}.fork_server", str(server_end.fileno())]
            process = subprocess.Popen(
                [*command, *self._module_names],
                cwd=self._project_directory,
                # Restores the CELERY_* variables that __main__.py has hidden from Celery.
                env={name.removeprefix("SKILLQ_HIDDEN_"): value for name, value in os.environ.items()},
                pass_fds=[server_end.fileno()],
                stdin=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C must reach only the worker, which then drains.
            )
        self._server = process, connection
        with connection.makefile("rb") as stream:
            line = stream.readline()
        if line:
            description = msgspec.json.decode(line, type=ModuleDescription)
            self.skill_collection = description.skill_collection
            self.async_digests = description.async_digests
            self.source_files = description.source_files
        else:
            message = f"the process died while importing them (exit code {process.wait()})."
            self.skill_collection = SkillCollection(errors=[Diagnostic(", ".join(self._module_names), message)])
        self.digests = frozenset(skill.manifest.digest for skill in self.skill_collection.skills)

    def fork_process(self, mode: bytes, fds: list[int]) -> None:
        """Request a function process in `mode` that uses `fds`. A server that has died is restarted first."""
        with self._lock:
            if self._server is None or self._server[0].poll() is not None:
                self.start()
            assert self._server is not None
            _, connection = self._server
            socket.send_fds(connection, [mode], fds)

    def close(self) -> None:
        if self._server is None:
            return
        process, connection = self._server
        self._server = None
        connection.close()
        try:
            process.wait(_STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
