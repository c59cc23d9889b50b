"""Build the bubblewrap command line, and start a fork server with it.

The server sees the system's programs and libraries and this interpreter's installed packages, all read-only. It has no
access to home directories, the network or the host's environment variables.
"""

import contextlib
import json
import os
import shutil
import signal
import site
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, NamedTuple

from skillq_sandbox.constants import STANDARD_STREAMS
from skillq_sandbox.guest.syscalls import NOBODY
from skillq_sandbox.models import ForkServerSpec, SandboxUnavailableError
from skillq_sandbox.user_mapping import runs_as_nobody

_SYSTEM_PATHS = (
    *(f"{root}/{name}" for root in ("/usr", "") for name in ("bin", "sbin", "lib", "lib64")),
    *("/usr/libexec", "/usr/share", "/usr/local/bin", "/usr/local/lib", "/usr/local/share"),
    *("/etc/alternatives", "/etc/ld.so.cache", "/etc/ssl/certs", "/etc/fonts", "/etc/mime.types"),
    *("/etc/services", "/etc/protocols", "/etc/os-release"),
    *("/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ca-certificates/extracted", "/etc/ssl/cert.pem"),
)
_ETC_FILES = {
    "passwd": f"skill:x:{NOBODY}:{NOBODY}::/tmp:/bin/sh\n",
    "group": f"skill:x:{NOBODY}:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
}
_BASE_ENVIRONMENT = {
    "HOME": "/tmp",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "NODE_USE_ENV_PROXY": "1",
    # Thread pools would exhaust the process limit, and do not survive a fork.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}
# No -I: multiprocessing and joblib pass it on to the interpreters that they start, which need PYTHONPATH.
_BOOTSTRAP_CODE = (
    "import sys; sys.path = sys.path[1:] + sys.argv[2:]; "
    "from skillq_sandbox.guest.fork_server import run_fork_server; run_fork_server()"
)


class _PythonInstallation(NamedTuple):
    """Host paths, with symbolic links resolved."""

    prefix: str
    site_packages: list[str]


def launch_fork_server(
    spec: ForkServerSpec, control_fd: int, error_output: IO[bytes]
) -> tuple[subprocess.Popen[bytes], dict[str, str]]:
    """Start a fork server for `spec` that listens on `control_fd` and exits when the other end closes.

    Return the bubblewrap process, and the environment variables that the server must set after its own startup.
    """
    bwrap_path = shutil.which("bwrap") if sys.platform == "linux" else None
    if bwrap_path is None:
        raise SandboxUnavailableError(
            "Sandboxes need Linux and bubblewrap. Install it (`sudo apt install bubblewrap`), "
            "or run the workers with `docker compose up`."
        )
    with contextlib.ExitStack() as stack:
        inherited_fds = [control_fd]

        def open_pipe() -> tuple[IO[bytes], IO[bytes]]:
            read_fd, write_fd = os.pipe()
            return stack.enter_context(open(read_fd, "rb")), stack.enter_context(open(write_fd, "wb", 0))

        def pass_descriptor(file: IO[bytes]) -> str:
            inherited_fds.append(file.fileno())
            return str(file.fileno())

        argv = [bwrap_path, "--unshare-all", "--unshare-user", "--as-pid-1", "--hostname", "sandbox"]
        for name, text in _ETC_FILES.items():
            reader, writer = open_pipe()
            with writer:
                writer.write(text.encode())
            argv += ["--perms", "0755", "--dir", "/etc", "--perms", "0644"]
            argv += ["--file", pass_descriptor(reader), f"/etc/{name}"]

        is_root = runs_as_nobody()
        if is_root:
            # Bubblewrap reports its child's pid on one pipe, and waits until the other closes for the uid mapping.
            info_reader, info_writer = open_pipe()
            block_reader, block_writer = open_pipe()
            argv += ["--info-fd", pass_descriptor(info_writer), "--userns-block-fd", pass_descriptor(block_reader)]
            argv += ["--cap-add", "ALL"]
        else:
            argv += ["--uid", str(NOBODY), "--gid", str(NOBODY)]
            argv += ["--cap-add", "CAP_SYS_ADMIN", "--cap-add", "CAP_NET_ADMIN"]

        python = _find_python_installation()
        host_paths, program_directories = _list_interpreter_paths(python)
        argv += _build_host_mounts(host_paths, spec.hidden_paths) + _build_sandbox_mounts(spec)
        import_path = ["/runtime", *(["/site"] if spec.site_directory else [])]
        import_path += map(_to_guest_path, python.site_packages)
        server_import_path = [path for path in import_path if path != "/site" or spec.preload]
        executable = _to_guest_path(os.path.realpath(sys.executable))
        process = subprocess.Popen(
            [*argv, executable, "-S", "-c", _BOOTSTRAP_CODE, str(control_fd), *server_import_path],
            env=_build_environment(python, program_directories),
            pass_fds=inherited_fds,
            stdin=subprocess.DEVNULL,
            stdout=error_output,
            stderr=error_output,
            start_new_session=True,
        )
        if is_root:
            info_writer.close()
            _map_root_and_nobody(process, info_reader)
            block_writer.close()
    return process, {"PYTHONPATH": ":".join(import_path), "PYTHONDONTWRITEBYTECODE": "1"}


def _map_root_and_nobody(process: subprocess.Popen[bytes], info_reader: IO[bytes]) -> None:
    """Write the uid and gid maps of the child that bubblewrap reports on `info_reader`. On failure, kill `process`.

    Bubblewrap needs root to reach an interpreter under /root. The server then becomes nobody, because real root is
    exempt from the process limit and owns the host's files.
    """
    try:
        if child_info := info_reader.read():  # Empty if bubblewrap failed. Its error output has the reason.
            pid = json.loads(child_info)["child-pid"]
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{pid}/{name}").write_text(f"0 0 1\n{NOBODY} {NOBODY} 1\n")
    except OSError as error:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        raise SandboxUnavailableError(
            f"Root cannot map a sandbox user here ({error}). Run the worker as an ordinary user."
        ) from error


def _find_python_installation() -> _PythonInstallation:
    site_packages = [os.path.realpath(path) for path in site.getsitepackages() if os.path.isdir(path)]
    if site.ENABLE_USER_SITE and os.path.isdir(site.getusersitepackages()):
        site_packages.insert(0, os.path.realpath(site.getusersitepackages()))
    return _PythonInstallation(prefix=os.path.realpath(sys.base_prefix), site_packages=site_packages)


def _list_interpreter_paths(python: _PythonInstallation) -> tuple[list[str], list[str]]:
    """Return the host paths that Python and Node.js need, and the directories that hold their executables."""
    host_paths = [f"{python.prefix}/{name}" for name in ("bin", "lib", "lib64")] + python.site_packages
    program_directories = [f"{python.prefix}/bin"]
    if node_path := shutil.which("node"):  # It is often installed under a home directory.
        node = Path(node_path).resolve()
        host_paths += [str(node), *map(str, sorted(node.parent.parent.glob("lib/*.so*")))]
        program_directories.append(str(node.parent))
    return host_paths, program_directories


def _build_host_mounts(host_paths: list[str], hidden_paths: Iterable[str]) -> list[str]:
    """Return the options that mount the system paths and `host_paths` read-only, and mask `hidden_paths` in them."""
    options: list[str] = []
    for path in _SYSTEM_PATHS:
        if os.path.isdir(path) and os.path.islink(path):
            options += ["--symlink", os.readlink(path), path]
        elif os.path.exists(path):
            options += _build_read_only_mount(path, path)
    for path in host_paths:
        if os.path.exists(path) and not _is_under(path, _SYSTEM_PATHS):
            options += _build_read_only_mount(path, _to_guest_path(path))

    masked_directories = []
    for path in hidden_paths:
        if not _is_under(path, (*_SYSTEM_PATHS, *host_paths)):
            continue
        if os.path.isdir(path):
            options += ["--tmpfs", _to_guest_path(path)]
            for nested_path in host_paths:  # Such as a virtual environment in the hidden project directory.
                if os.path.exists(nested_path) and _is_under(nested_path, [path]):
                    options += _build_read_only_mount(nested_path, _to_guest_path(nested_path))
            masked_directories.append(_to_guest_path(path))
        elif os.path.exists(path):
            options += ["--ro-bind", os.devnull, _to_guest_path(path)]
    for path in masked_directories:
        options += ["--remount-ro", path]
    return options


def _build_sandbox_mounts(spec: ForkServerSpec) -> list[str]:
    """Return the options that create /runtime, /dev, /proc and the mount points, and then make the root read-only."""
    options: list[str] = []
    for package in (Path(__file__).parent, *spec.packages):
        options += _build_read_only_mount(str(package), f"/runtime/{package.name}")
    options += ["--perms", "0755", "--dir", "/dev"]
    for device in ("null", "zero", "full", "random", "urandom", "tty"):
        options += ["--dev-bind", f"/dev/{device}", f"/dev/{device}"]
    options += ["--dir", "/job", "--dir", "/skill", "--symlink", "/job/tmp", "/tmp"]
    options += ["--symlink", "/job/shm", "/dev/shm", "--dir", "/dev/pts", "--symlink", "pts/ptmx", "/dev/ptmx"]
    for descriptor, name in enumerate(STANDARD_STREAMS):
        options += ["--symlink", f"fd/{descriptor}", f"/dev/{name}"]
    if spec.site_directory:
        options += ["--ro-bind", str(spec.site_directory), "/site"]
    if spec.scratch_directory:
        options += ["--bind", str(spec.scratch_directory), "/disk"]
    if spec.mount_proc:
        options += ["--proc", "/proc", "--symlink", "/proc/self/fd", "/dev/fd"]
    else:
        options += ["--dir", "/proc", "--symlink", "/job/fd", "/dev/fd"]
    return [*options, "--remount-ro", "/", "--chdir", "/"]


def _build_read_only_mount(source: str, target: str) -> list[str]:
    # Without --perms, bubblewrap would make missing parent directories accessible only to root.
    return ["--perms", "0755", "--dir", os.path.dirname(target), "--ro-bind", source, target]


def _build_environment(python: _PythonInstallation, program_directories: list[str]) -> dict[str, str]:
    search_path = [*map(_to_guest_path, program_directories), "/usr/local/bin", "/usr/bin", "/bin", "/site/bin"]
    environment = _BASE_ENVIRONMENT | {"PATH": ":".join(search_path)}
    if _to_guest_path(python.prefix) != python.prefix:
        environment["LD_LIBRARY_PATH"] = f"{_to_guest_path(python.prefix)}/lib"
    return environment


def _is_under(path: str, directories: Iterable[str]) -> bool:
    return any(Path(path).is_relative_to(directory) for directory in directories)


def _to_guest_path(host_path: str) -> str:
    """Return where `host_path` is mounted: at the same path, unless a directory of the sandbox would cover it."""
    is_covered = host_path.startswith(("/tmp/", "/dev/", "/job/", "/skill/", "/disk/"))
    return f"/moved{host_path}" if is_covered else host_path
