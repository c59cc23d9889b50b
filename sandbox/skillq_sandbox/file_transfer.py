"""Write input files into a directory that untrusted code uses, and collect its output files.

Every access is relative to a directory descriptor and follows no symbolic link. Collect files only after all the
program's processes have exited, so that none can replace an entry meanwhile. Names on disk are UTF-8, whatever the
locale of this process.
"""

import contextlib
import hashlib
import io
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from skillq_sandbox.constants import MAX_FILES, MAX_FILES_MB, MB
from skillq_sandbox.guest.syscalls import NOBODY
from skillq_sandbox.models import LargeFileSink, StreamedFile
from skillq_sandbox.user_mapping import runs_as_nobody

_DIRECTORY_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_DEPTH = 32
_MAX_PATH_BYTES = 4095
_MAX_LINK_HOPS = 40
_MAX_WARNINGS = 20


class TooManyFilesError(Exception):
    """The output exceeds the limit on the number of files, their total size, the path length or the depth."""


def write_files(
    directory_fd: int, files: Mapping[str, bytes | StreamedFile], mode: int = 0o644, chown_to_sandbox_user: bool = True
) -> None:
    """Write `files` under `directory_fd`. No program may have run there yet, because it could have created links."""
    owner = NOBODY if chown_to_sandbox_user and runs_as_nobody() else -1
    created_directories = set()
    for name, content in files.items():
        parts = name.split("/")
        if {"", ".", ".."} & set(parts):
            raise ValueError(f"{name!r} is not a normalized relative path")
        for depth in range(1, len(parts)):
            parent = "/".join(parts[:depth]).encode()
            if parent in created_directories:
                continue
            created_directories.add(parent)
            with contextlib.suppress(FileExistsError):
                os.mkdir(parent, 0o755, dir_fd=directory_fd)
                os.chown(parent, owner, owner, dir_fd=directory_fd)
        fd = os.open(name.encode(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode, dir_fd=directory_fd)
        with open(fd, "wb") as file:
            os.fchown(file.fileno(), owner, owner)
            if isinstance(content, bytes):
                file.write(content)
            else:
                content.copy_to(file)


def collect_files(
    directory_fd: int,
    input_files: Mapping[str, bytes | StreamedFile],
    large_file_sink: LargeFileSink | None = None,
    guest_path: str = "",
    on_skipped: Callable[[str], None] = lambda warning: None,
    on_deleted: Callable[[str], None] = lambda name: None,
) -> dict[str, Any]:
    """Return the files under `directory_fd` that are new, or whose content differs from that in `input_files`.

    Each value is the file's bytes, or the result of `large_file_sink.put`. A symbolic link to one of the regular files
    is returned as a copy of that file; `guest_path` is the path at which the program saw the directory. `on_skipped`
    receives a line for every other link, pipe or socket. `on_deleted` receives each name in `input_files` that is no
    longer a file. Raises TooManyFilesError.
    """
    entries = dict(_walk_directory(directory_fd, prefix=b"", depth=0))
    output_files: dict[str, Any] = {}
    unchanged_names = set()
    warnings: list[str] = []
    in_memory_bytes = 0
    stored_bytes = 0
    for path, status in entries.items():
        if stat.S_ISDIR(status.st_mode):
            continue
        name = _escape_name(path)
        is_link = stat.S_ISLNK(status.st_mode)
        source_path = _resolve_links(directory_fd, path, entries, guest_path.encode()) if is_link else path
        if source_path is None or not stat.S_ISREG(entries[source_path].st_mode):
            warnings.append(f'"{name}" was not returned: {_describe_special_file(directory_fd, path, status)}')
            continue
        if name.encode() != path and name.encode() in entries:
            warnings.append(f'"{name}" was not returned: its name is not UTF-8, and another file has the escaped name')
            continue
        size = entries[source_path].st_size
        if not entries[source_path].st_mode & stat.S_IRUSR:
            os.chmod(source_path, 0o600, dir_fd=directory_fd)
        with _open_file(directory_fd, source_path) as file:
            if name in input_files and _has_content(file, size, input_files[name]):
                unchanged_names.add(name)
                continue
            file.seek(0)
            should_store = large_file_sink is not None and large_file_sink.should_store(size, in_memory_bytes)
            if should_store:
                stored_bytes += size
            else:
                in_memory_bytes += size
            # Checked before reading, because a sparse file can claim any size.
            if (
                in_memory_bytes > MAX_FILES_MB * MB
                or (large_file_sink and stored_bytes > large_file_sink.max_bytes)
                or len(output_files) == MAX_FILES
            ):
                raise TooManyFilesError
            output_files[name] = large_file_sink.put(file, size) if large_file_sink and should_store else file.read()
    for name in sorted(input_files.keys() - unchanged_names - output_files.keys()):
        on_deleted(name)
    if len(warnings) > _MAX_WARNINGS:
        warnings[_MAX_WARNINGS:] = [f"{len(warnings) - _MAX_WARNINGS} more entries were not returned"]
    for warning in warnings:
        on_skipped(f"skillq: {warning}.\n")
    return output_files


def _open_file(directory_fd: int, path: bytes) -> io.BufferedReader:
    return open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=directory_fd), "rb")


def _has_content(file: io.BufferedReader, size: int, content: bytes | StreamedFile) -> bool:
    """Return whether `file` equals `content`. A write through a memory mapping need not change a timestamp."""
    if size != len(content):
        return False
    if isinstance(content, bytes):
        return file.read(size) == content
    return hashlib.file_digest(file, "sha256").hexdigest() == content.sha256


def _escape_name(path: bytes) -> str:
    return path.decode(errors="backslashreplace")


def _describe_special_file(directory_fd: int, path: bytes, status: os.stat_result) -> str:
    if not stat.S_ISLNK(status.st_mode):
        return "it is a pipe or a socket"
    target = _escape_name(os.readlink(path, dir_fd=directory_fd))
    return f'it is a symbolic link to "{target}", which is not a file in the working directory'


def _resolve_links(
    directory_fd: int, path: bytes, entries: Mapping[bytes, os.stat_result], guest_path: bytes
) -> bytes | None:
    """Return the key of `entries` that `path` resolves to, or None if it leads elsewhere or in a loop.

    The kernel cannot be used for this, because it would resolve a link's target in the host's file system.
    """
    resolved: list[bytes] = []
    pending = path.split(b"/")
    hop_count = 0
    while pending:
        part = pending.pop(0)
        if part in (b"", b"."):
            continue
        if part == b".." and resolved:
            resolved.pop()
            continue
        candidate = b"/".join([*resolved, part])
        if candidate not in entries or hop_count > _MAX_LINK_HOPS:
            return None
        if not stat.S_ISLNK(entries[candidate].st_mode):
            resolved.append(part)
            continue
        hop_count += 1
        target = os.readlink(candidate, dir_fd=directory_fd)
        if target.startswith(b"/"):
            if not guest_path or not target.startswith(guest_path + b"/"):
                return None
            resolved.clear()
            target = target.removeprefix(guest_path)
        pending[:0] = target.split(b"/")
    return b"/".join(resolved) or None


def _walk_directory(directory_fd: int, prefix: bytes, depth: int) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yield the path and status of every entry. No yielded path passes through a link."""
    if depth > _MAX_DEPTH:
        raise TooManyFilesError
    os.fchmod(directory_fd, 0o700)
    for name in sorted(map(os.fsencode, os.listdir(directory_fd))):
        if len(prefix + name) > _MAX_PATH_BYTES:
            raise TooManyFilesError
        status = os.stat(name, dir_fd=directory_fd, follow_symlinks=False)
        yield prefix + name, status
        if stat.S_ISDIR(status.st_mode):
            os.chmod(name, 0o700, dir_fd=directory_fd)
            child_fd = os.open(name, _DIRECTORY_FLAGS, dir_fd=directory_fd)
            try:
                yield from _walk_directory(child_fd, prefix + name + b"/", depth + 1)
            finally:
                os.close(child_fd)
