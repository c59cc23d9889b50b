"""The process that imports the operator's modules once, and forks a function process on each request of the worker.

The arguments are the file descriptor of a socket to the worker, and the module names. After the import, the server
sends one line of JSON that describes the functions. Each request is a mode byte (see protocol.py) with three file
descriptors: the subreaper's control socket, the process's channel, and the pipe of its start permits.
"""

import contextlib
import functools
import gc
import inspect
import os
import signal
import socket
import sys
import traceback
from pathlib import Path

import msgspec

from skillq.loaders.function_modules import LoadedFunction, load_functions
from skillq.loaders.skill_collection import SkillCollection
from skillq.runtime.decorators import hooks
from skillq_workers.functions import subreaper
from skillq_workers.functions.fork_server_handle import ModuleDescription
from skillq_workers.functions.function_process import FunctionProcess
from skillq_workers.functions.protocol import CONCURRENT_MODE


def main() -> None:
    worker_socket = socket.socket(fileno=int(sys.argv[1]))
    worker_socket.set_inheritable(False)
    module_names = sys.argv[2:]
    collection = SkillCollection()
    functions = load_functions(module_names, Path.cwd(), collection)
    collection.resolve_duplicate_names()
    for hook in hooks["fork"]:
        hook()
    description = ModuleDescription(
        skill_collection=collection,
        async_digests=[digest for digest, function in functions.items() if inspect.iscoroutinefunction(function.call)],
        source_files=_list_source_files(module_names, collection),
    )
    worker_socket.sendall(msgspec.json.encode(description) + b"\n")
    gc.freeze()  # The children's garbage collectors then leave the shared pages unmodified.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel reaps the subreapers.
    while True:
        mode, fds, _, _ = socket.recv_fds(worker_socket, 1, 3)
        if not fds:  # The worker has closed the socket.
            return
        sys.stdout.flush()
        if os.fork() == 0:
            worker_socket.close()
            _run_subreaper(mode, functions, fds)
        for fd in fds:
            os.close(fd)


def _run_subreaper(mode: bytes, functions: dict[str, LoadedFunction], fds: list[int]) -> None:
    """Supervise a new function process, and exit."""
    control_fd, channel_fd, permit_fd = fds
    try:
        child_main = functools.partial(_run_function_process, mode, functions, channel_fd, permit_fd)
        subreaper.supervise_child(control_fd, [channel_fd, permit_fd], child_main)
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def _run_function_process(mode: bytes, functions: dict[str, LoadedFunction], channel_fd: int, permit_fd: int) -> None:
    if mode == CONCURRENT_MODE:
        from skillq_workers.functions.async_function_process import AsyncFunctionProcess  # It imports asyncio.

        AsyncFunctionProcess(functions, channel_fd, permit_fd).serve_requests()
    else:
        FunctionProcess(functions, channel_fd, permit_fd).serve_requests()


def _list_source_files(module_names: list[str], collection: SkillCollection) -> list[str]:
    """Return the files in which an edit requires a new worker in local mode, including those that do not exist yet."""
    project_directory = Path.cwd()
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    imported_paths = filter(None, (vars(module).get("__file__") for module in modules))
    paths = {
        path for path in imported_paths if path.startswith(f"{project_directory}/") and "site-packages" not in path
    }
    paths |= {skill.path.rpartition(":")[0] for skill in collection.skills}
    paths |= {diagnostic.path for diagnostic in collection.errors if diagnostic.line}
    for name in module_names:
        stem = project_directory.joinpath(*name.split("."))
        paths |= {f"{stem}.py", f"{stem}/__init__.py"}
    return sorted(paths)


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        main()
    sys.stdout.flush()
    os._exit(0)  # Do not wait for threads that the modules have started.
