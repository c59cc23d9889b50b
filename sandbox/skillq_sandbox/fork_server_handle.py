"""The host's handle on a fork server: start it, request sandboxes from it, and stop it."""

import os
import re
import signal
import socket

from skillq_sandbox import bubblewrap, ipc
from skillq_sandbox.models import ForkServerSpec, SandboxUnavailableError

START_TIMEOUT_S = 60
NAMESPACE_ADVICE = (
    "Allow user namespaces. In Docker, use the security options of docker-compose.yml. "
    "On Ubuntu 24.04 and later, run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`. "
    "Elsewhere, run `sudo sysctl user.max_user_namespaces=15000`."
)


class ForkServerHandle:
    """A running fork server. All its descendants exit when it is closed, or when this process dies."""

    def __init__(self, spec: ForkServerSpec) -> None:
        """Start the server, and wait until it has imported `spec.preload`. Raises SandboxUnavailableError."""
        self._control_socket, guest_socket = ipc.create_socket_pair()
        # The server's output is a pipe, as a job's is: Python determines at startup whether sys.stdout is seekable.
        read_fd, write_fd = os.pipe()
        with open(read_fd, "rb") as error_reader:
            try:
                with guest_socket, open(write_fd, "wb") as error_writer:
                    self._process, environment = bubblewrap.launch_fork_server(
                        spec, guest_socket.fileno(), error_writer
                    )
            except BaseException:
                self._control_socket.close()
                raise
            try:
                self._control_socket.settimeout(START_TIMEOUT_S)
                settings = {
                    "entrypoint_module": spec.entrypoint_module,
                    "preload": spec.preload,
                    "environment": environment,
                }
                ipc.send_message(self._control_socket, settings)
                ready_message, _ = ipc.receive_message(self._control_socket)
                self.memory_mb: float = ready_message["memory_mb"]
            except (OSError, EOFError) as error:
                self.close()
                os.set_blocking(read_fd, False)
                raise _build_startup_error((error_reader.read() or b"").decode(errors="replace")) from error

    @property
    def is_alive(self) -> bool:
        """A dying server closes its socket before its sandboxes end, and bubblewrap exits only after both."""
        return self._process.poll() is None and not ipc.is_readable(self._control_socket)

    def fork_sandbox(self, guest_socket: socket.socket) -> None:
        """Request a new sandbox, whose init process uses `guest_socket` as its control socket."""
        ipc.send_message(self._control_socket, "fork", [guest_socket.fileno()])

    def close(self) -> None:
        self._control_socket.close()
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def _build_startup_error(error_output: str) -> SandboxUnavailableError:
    last_line = error_output.strip().rpartition("\n")[2] or "no error output"
    fix = NAMESPACE_ADVICE if re.search("bwrap:|not permitted", last_line) else ""
    return SandboxUnavailableError(f"The sandbox did not start ({last_line}).", fix)
