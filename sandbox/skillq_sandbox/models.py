"""The types that describe a program, a request to execute it, and the result."""

import socket
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO, Protocol


class SandboxUnavailableError(Exception):
    """Isolation could not be set up, so the program did not run."""

    def __init__(self, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.problem = problem
        self.fix = fix


class TerminationReason(StrEnum):
    """Why the host stopped an execution or rejected its result. The value of each resource limit is its error code."""

    TIME = "TIMEOUT"
    CPU = "CPU_LIMIT"
    MEMORY = "MEMORY_LIMIT"
    DISK = "DISK_LIMIT"
    PROCESSES = "PROCESS_LIMIT"
    OUTPUT = "OUTPUT_LIMIT"
    FILES = "FILES"
    """The output files exceed MAX_FILES or MAX_FILES_MB."""
    NAME_CONFLICT = "NAME_CONFLICT"
    """An input file has the name of one of the program's directories, or the reverse."""
    NO_PROC = "NO_PROC"
    """The program used a path such as /dev/stdin in a way that needs /proc, which the host does not allow mounting."""
    STOPPED = "STOPPED"
    """`ExecutionRequest.should_stop` returned True."""


@dataclass(frozen=True)
class ResourceLimits:
    """Each limit applies to the whole process tree of one execution."""

    timeout_s: float = 30
    cpu_s: float = 30
    memory_mb: int = 512
    disk_mb: int = 256
    processes: int = 32
    output_mb: float = 4
    """The total size of stdout, stderr and the reply."""


@dataclass(frozen=True)
class ForkServerSpec:
    """What a fork server mounts and imports. Programs with equal specs share one server."""

    entrypoint_module: str
    """A module whose function `prepare_program(options)` returns a `guest.job_process.Program`."""
    packages: tuple[Path, ...] = ()
    """Directories of Python packages to make importable, including that of `entrypoint_module`."""
    preload: tuple[str, ...] = ()
    """Installed modules to import in advance. They run with the server's privileges, so they must be trusted."""
    site_directory: Path | None = None
    """Additional packages, mounted at /site. The server imports from it only if `preload` is not empty."""
    mount_proc: bool = True
    """Whether /proc shows the sandbox's own processes, where the host allows that."""
    scratch_directory: Path | None = None
    """A directory on disk that holds the working directory and /tmp. With None, they are in memory."""
    hidden_paths: tuple[str, ...] = ()
    """Files and directories of the host to mask, parents before their children."""


@dataclass(frozen=True)
class ProgramSpec:
    """The code that a sandbox holds. Specs with the same `key` must describe the same program."""

    key: str
    server_spec: ForkServerSpec
    limits: ResourceLimits
    load_files: Callable[[], Mapping[str, bytes]]
    """Returns the files to mount read-only at /skill. It is called only when a sandbox is created."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """JSON values to pass to the entrypoint module's `prepare_program`."""
    select_working_files: "Callable[[ExecutionRequest], Iterable[str]] | None" = None
    """Returns the names of the program's files that are copied into the working directory for a request."""


class StreamedFile(Protocol):
    """An input file that is too large to hold in memory."""

    @property
    def sha256(self) -> str:
        """The hexadecimal digest of what `copy_to` writes."""

    def __len__(self) -> int: ...
    def copy_to(self, file: BinaryIO) -> None: ...


class LargeFileSink(Protocol):
    """Stores the output files that are too large to return in memory."""

    max_bytes: int
    """The maximum total size of the files that one execution may store."""

    def should_store(self, size: int, in_memory_bytes: int) -> bool:
        """Return whether to store a file of `size` bytes, after `in_memory_bytes` of other files were read."""

    def put(self, file: BinaryIO, size: int) -> Any:
        """Store `file`, and return the reference that stands for it in `ExecutionResult.files`."""


SocketFactory = Callable[[socket.AddressFamily], socket.socket]
"""Creates an unconnected TCP socket in a sandbox's network namespace. Raises OSError."""


@dataclass(frozen=True)
class ExecutionRequest:
    payload: bytes
    """One line, without a line break, that the program's `handle_request` receives."""
    files: Mapping[str, bytes | StreamedFile] = field(default_factory=dict)
    """The input files, by their path in the working directory."""
    on_message: Callable[[bytes, int], bool] = lambda message, channel: False
    """Receives each line that the guest sends, and a descriptor for a response. Returns False for the final reply."""
    should_stop: Callable[[], bool] = lambda: False
    """Polled while the program runs."""
    on_connection: Callable[[socket.socket, SocketFactory], None] = lambda connection, _: connection.close()
    """Takes ownership of each connection that the program makes to its HTTP proxy. It must not block."""
    large_file_sink: LargeFileSink | None = None


@dataclass
class ExecutionResult:
    reply: bytes | None = None
    """The guest's final reply. Untrusted code wrote it."""
    termination_reason: TerminationReason | None = None
    """None if the program exited by itself and within its limits."""
    exit_code: int = 0
    """Negative for a signal."""
    stdout: bytes = b""
    stderr: bytes = b""
    files: dict[str, Any] = field(default_factory=dict)
    """The new and changed regular files of the working directory: bytes, or the result of `LargeFileSink.put`."""
    deleted_files: list[str] = field(default_factory=list)
    """The names of the input files that the program deleted or renamed."""
    wall_s: float = 0
    cpu_s: float = 0
    memory_mb: float = 0
    """The highest measured value."""
    was_warm: bool = False
    """Whether an existing sandbox served the request."""
