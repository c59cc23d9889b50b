"""The fork server: import modules once, then fork an init process for each socket that the host sends.

It is PID 1 inside bubblewrap, so its exit kills every sandbox beneath it. It never loads a program's code or data.
"""

import contextlib
import ctypes
import gc
import importlib
import io
import os
import resource
import signal
import site
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from skillq_sandbox import ipc
from skillq_sandbox.guest import seccomp, syscalls
from skillq_sandbox.guest.init_process import InitProcess
from skillq_sandbox.guest.job_process import Program

_SANDBOX_NAMESPACES = syscalls.CLONE_NEWPID | syscalls.CLONE_NEWNS | syscalls.CLONE_NEWNET | syscalls.CLONE_NEWIPC


def run_fork_server() -> NoReturn:
    """Serve the control socket whose descriptor is `sys.argv[1]`, until the host closes it."""
    control_socket = socket.socket(fileno=int(sys.argv[1]))
    syscalls.drop_privileges()
    syscalls.load_seccomp_filter(seccomp.build_filter(on_disk=os.path.isdir("/disk")))
    settings, _ = ipc.receive_message(control_socket)
    os.environ.update(settings["environment"])
    _undo_no_site_flag()
    entrypoint = importlib.import_module(settings["entrypoint_module"])
    _discard_output()
    _preload_modules(settings["preload"])
    # PID 1 receives a signal from its own namespace only if it has a handler, and Python installs one for SIGINT.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Printed lines then survive a SIGKILL.
    gc.freeze()
    ipc.send_message(control_socket, {"memory_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024})

    while True:
        try:
            _, (fd,) = ipc.receive_message(control_socket)
        except (EOFError, OSError):
            os._exit(0)
        with socket.socket(fileno=fd) as sandbox_socket:
            if os.fork() == 0:
                control_socket.close()
                _start_init_process(sandbox_socket, entrypoint.prepare_program)


def _start_init_process(sandbox_socket: socket.socket, prepare_program: Callable[[Any], Program]) -> NoReturn:
    """Create the sandbox's namespaces, fork their PID 1, and exit. Report a failure on `sandbox_socket`."""
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        syscalls.unshare_namespaces(_SANDBOX_NAMESPACES)
        if os.fork() == 0:  # A new PID namespace applies only to children.
            InitProcess(sandbox_socket, prepare_program).serve_requests()
    except OSError as error:
        ipc.send_message(sandbox_socket, str(error))
    finally:
        os._exit(0)


def _undo_no_site_flag() -> None:
    """Add the builtins of `site`, and keep multiprocessing from passing -S on to the interpreters that it starts.

    The server starts with -S because whatever a .pth file imports would make every fork slower.
    """
    site.setquit()
    site.setcopyright()
    site.sethelper()
    index = ctypes.c_ssize_t(type(sys.flags).__match_args__.index("no_site"))
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(0))  # The next call steals a reference.
    ctypes.pythonapi.PyStructSequence_SetItem(ctypes.py_object(sys.flags), index, ctypes.py_object(0))


def _discard_output() -> None:
    """Redirect stdout and stderr to /dev/null. The host reads their pipe only if startup fails, so it could fill."""
    with open(os.devnull, "wb") as null:
        os.dup2(null.fileno(), 1)
        os.dup2(null.fileno(), 2)


def _preload_modules(names: list[str]) -> None:
    # Some packages write a cache during import. They get a temporary /tmp that no program sees.
    syscalls.mount_tmpfs("/job", "size=64m")
    os.mkdir("/job/tmp")
    for name in names:
        with contextlib.suppress(Exception, SystemExit):  # The program's own import raises the error again.
            importlib.import_module(name)
    syscalls.unmount_lazily("/job")
    sys.stdout.flush()
