"""Start the supervisor of the working directory's local stack, unless one is running.

The argument is the state directory. The exit status is 0 once the supervisor accepts connections, or EX_TEMPFAIL if
another stack holds the lock.
"""

import contextlib
import fcntl
import os
import socket
import sys
from pathlib import Path

from skillq.local.paths import LocalPaths

paths = LocalPaths(project_directory=Path.cwd(), state_directory=Path(sys.argv[1]))
lock_fd = os.open(paths.lock_file, os.O_RDWR | os.O_CREAT, 0o600)
try:
    fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
except BlockingIOError:
    sys.exit(os.EX_TEMPFAIL)

paths.socket_directory.mkdir(mode=0o700, exist_ok=True)
paths.check_socket_directory()
with contextlib.suppress(FileNotFoundError):
    os.unlink(paths.control_socket)
control_listener = socket.create_server(paths.control_socket, family=socket.AF_UNIX, backlog=512)

# The socket is listening, so the client that waits for this process to exit can connect at once.
if os.fork() == 0:
    from skillq.local.supervisor import Supervisor

    Supervisor(paths, lock_fd, control_listener).serve_requests()
os._exit(0)
