"""Directories on a real disk, for executions whose files are too large for memory, and the quota on them."""

import contextlib
import fcntl
import math
import os
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from skillq_sandbox.guest.syscalls import NOBODY
from skillq_sandbox.user_mapping import runs_as_nobody

_DIRECTORY_PREFIX = "skillq-scratch-"
_MIN_ABANDONED_AGE_S = 10  # A newer directory may not have been locked yet.
_MAX_ENTRIES = 20_000
_MAX_DEPTH = 64
_STAT_BLOCK_BYTES = 512
_MEASUREMENT_PERIOD_FACTOR = 5  # Measuring takes at most a fifth of the time.


class ScratchDirectory:
    """One process's private directory, which stays locked until `close` removes it."""

    def __init__(self, parent: Path) -> None:
        """Create it in `parent`, and remove the directories of dead processes there. Raises OSError."""
        parent.mkdir(parents=True, exist_ok=True)
        for directory in parent.glob(f"{_DIRECTORY_PREFIX}*"):
            with contextlib.suppress(OSError), _lock_directory(directory) as status:
                if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _MIN_ABANDONED_AGE_S:
                    remove_tree(directory)
        private_directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX, dir=parent)).resolve()
        self._resources = contextlib.ExitStack()
        self._resources.enter_context(_lock_directory(private_directory))
        self._resources.callback(remove_tree, private_directory)
        self.path = private_directory / "jobs"
        self.path.mkdir()
        self.path.chmod(0o711)

    def close(self) -> None:
        self._resources.close()


class DiskQuota:
    """Limits the size of one execution's directory by measuring it. Unlike a tmpfs, a directory has no size option."""

    def __init__(self, directory: Path, max_bytes: int, init_pid: int) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._init_pid = init_pid
        self._initial_free_bytes = shutil.disk_usage(directory).free
        self._initial_written_bytes = _measure_written_bytes([init_pid])
        self._next_measurement_at = 0.0

    def is_exceeded(self, pids: Sequence[int] = (), force_measurement: bool = False) -> bool:
        """Return whether the directory and the processes `pids` hold more than `max_bytes`, or the disk is full.

        Without `force_measurement`, return False if the previous measurement is too recent.
        """
        started_at = time.monotonic()
        if started_at < self._next_measurement_at and not force_measurement:
            return False
        free_bytes = shutil.disk_usage(self._directory).free
        # A program can hold a file that no scan finds. Its size is at most both the space that the disk has lost and
        # the bytes that this execution has written.
        written_bytes = _measure_written_bytes([self._init_pid, *pids])
        if written_bytes != math.inf:
            written_bytes -= self._initial_written_bytes
        estimated_bytes = min(self._initial_free_bytes - free_bytes, written_bytes)
        try:
            used_bytes = self._measure_directory()
        except OverflowError:
            return True
        self._next_measurement_at = started_at + _MEASUREMENT_PERIOD_FACTOR * (time.monotonic() - started_at)
        with contextlib.suppress(PermissionError):
            used_bytes += _measure_deleted_open_files(pids, os.stat(self._directory).st_dev)
        return max(used_bytes, estimated_bytes) > self._max_bytes or free_bytes == 0

    def _measure_directory(self) -> int:
        """Return the allocated bytes of its files. Raises OverflowError if it has too many entries or levels."""
        used_bytes = 0
        entry_count = 0
        for parent, directory_names, file_names, parent_fd in os.fwalk(self._directory):
            entry_count += len(directory_names) + len(file_names)
            if entry_count > _MAX_ENTRIES or len(Path(parent).parts) - len(self._directory.parts) > _MAX_DEPTH:
                raise OverflowError
            for name in file_names:
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    used_bytes += os.stat(name, dir_fd=parent_fd, follow_symlinks=False).st_blocks * _STAT_BLOCK_BYTES
        return used_bytes


def create_sandbox_directory(parent: Path) -> Path:
    """Create a directory in `parent` that the sandbox's user owns."""
    directory = tempfile.mkdtemp(dir=parent)
    if runs_as_nobody():
        os.chown(directory, NOBODY, NOBODY)
    return Path(directory)


def remove_tree(directory: Path) -> None:
    """Remove `directory`, even if a program has removed permissions in it or nested it very deeply."""
    try:
        shutil.rmtree(directory)
    except (OSError, RecursionError):
        for argv in (["chmod", "-R", "u+rwX"], ["rm", "-rf"]):
            subprocess.run([*argv, directory], stderr=subprocess.DEVNULL)


def _measure_written_bytes(pids: Iterable[int]) -> float:
    """Return the bytes that `pids` and their reaped children have written, or infinity if that cannot be read.

    Any process but the first may have exited.
    """
    total_bytes = 0
    for index, pid in enumerate(pids):
        try:
            counters = dict(line.split(": ") for line in Path(f"/proc/{pid}/io").read_text().splitlines())
        except OSError as error:
            if index == 0 or isinstance(error, PermissionError):
                return math.inf
        else:
            total_bytes += int(counters["write_bytes"]) - int(counters["cancelled_write_bytes"])
    return total_bytes


def _measure_deleted_open_files(pids: Iterable[int], device: int) -> int:
    """Return the allocated bytes of the unlinked files on `device` that `pids` still have open."""
    sizes_by_inode = {}
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(f"/proc/{pid}/fd/{fd}")
                    if stat.S_ISREG(status.st_mode) and status.st_dev == device and not status.st_nlink:
                        sizes_by_inode[status.st_ino] = status.st_blocks * _STAT_BLOCK_BYTES
    return sum(sizes_by_inode.values())


@contextlib.contextmanager
def _lock_directory(directory: Path) -> Iterator[os.stat_result]:
    """Hold an exclusive lock on `directory`, and yield its status. Raises OSError if it is already locked."""
    fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield os.fstat(fd)
    finally:
        os.close(fd)
