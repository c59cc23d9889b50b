"""Submit a job for each file that appears in a directory: once for each content, and only when the file is complete."""

import contextlib
import hashlib
import os
import re
import signal
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.gateway.gateway import new_job_id
from skillq.gateway.submit_options import JobOptions
from skillq.limits import MAX_FILES_MB, MB
from skillq.service import JobRequest

_TEMPORARY_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".tmp", ".temp", ".filepart", ".swp", "~")
_HIDDEN_PREFIXES = (".", "~$")

_FileSignature = tuple[int, int, int]
"""The inode, the size and the change time. It differs whenever the file was written or replaced."""


class FileSubmission(NamedTuple):
    """What became of the file at `path`: a job, which `is_new` unless the content was seen before, or an `error`."""

    path: Path
    job_id: str | None
    is_new: bool = False
    error: SkillqError | None = None


class _PendingFile(NamedTuple):
    signature: _FileSignature
    unchanged_since: float
    """On the monotonic clock."""


class DirectoryWatcher:
    """Submits each file that matches the glob `pattern` to `skill`, once it has been unchanged for `settle_s`."""

    def __init__(
        self,
        client: Client,
        directory: Path,
        pattern: str,
        skill: str,
        base_input: dict[str, Any],
        options: JobOptions,
        settle_s: float,
    ) -> None:
        self._client = client
        self._directory = directory
        self._pattern = _make_case_insensitive(pattern)  # Scanners write .PDF as often as .pdf.
        self._skill = skill
        self._base_input = base_input
        self._options = options
        self._settle_s = settle_s
        self._pending: dict[Path, _PendingFile] = {}
        self._processed: dict[Path, _FileSignature] = {}

    @property
    def is_idle(self) -> bool:
        """Whether every file that the last scan found has been processed."""
        return not self._pending

    def scan_directory(self) -> Iterator[FileSubmission]:
        """Submit the files that have settled, and yield the outcome of each.

        An error that is not caused by the file, such as an outage, is raised. The next scan tries that file again.
        """
        signatures = dict(self._iter_candidates())
        now = time.monotonic()
        self._processed = {
            path: signature for path, signature in self._processed.items() if signatures.get(path) == signature
        }
        unchanged = {path: file for path, file in self._pending.items() if signatures.get(path) == file.signature}
        self._pending = {
            path: unchanged.get(path) or _PendingFile(signature, unchanged_since=now)
            for path, signature in signatures.items()
            if path not in self._processed
        }
        for path, file in list(self._pending.items()):
            if now - file.unchanged_since >= self._settle_s and (
                submission := self._process_file(path, file.signature)
            ):
                del self._pending[path]
                self._processed[path] = file.signature
                yield submission

    def _iter_candidates(self) -> Iterator[tuple[Path, _FileSignature]]:
        """Yield the matching regular files that are not hidden, temporary or empty."""
        for path in sorted(self._directory.glob(self._pattern)):
            is_hidden = any(part.startswith(_HIDDEN_PREFIXES) for part in path.relative_to(self._directory).parts)
            if is_hidden or path.name.lower().endswith(_TEMPORARY_SUFFIXES):
                continue
            with contextlib.suppress(FileNotFoundError):
                # Whoever can create a symbolic link here must not be able to submit another file of this machine.
                file_stat = path.lstat()
                if stat.S_ISREG(file_stat.st_mode) and file_stat.st_size and self._is_inside_directory(path):
                    yield path, _get_signature(file_stat)

    def _is_inside_directory(self, path: Path) -> bool:
        return path.parent == self._directory or path.parent.resolve().is_relative_to(self._directory.resolve())

    def _process_file(self, path: Path, signature: _FileSignature) -> FileSubmission | None:
        """Read and submit the file. Return None if it is open for writing, or no longer has `signature`."""
        try:
            with path.open("rb") as file:
                if _has_writer(file.fileno()):
                    return None
                content = file.read(MAX_FILES_MB * MB + 1)
                if _get_signature(os.fstat(file.fileno())) != signature:
                    return None
        except OSError as error:
            read_error = SkillqError("INVALID_INPUT", f"The file cannot be read: {error.strerror}.")
            return FileSubmission(path, job_id=None, error=read_error)
        try:
            return self._submit_content(path, content)
        except SkillqError as error:
            if error.code not in ("INVALID_INPUT", "TOO_LARGE"):
                raise
            return FileSubmission(path, job_id=None, error=error)

    def _submit_content(self, path: Path, content: bytes) -> FileSubmission:
        client = self._client
        skill = client.skill(self._skill)
        content_key = f"{skill.name} {hashlib.sha256(content).hexdigest()}"
        if job_id := client.run_operation(client.service.find_job_by_content_key(content_key)):
            return FileSubmission(path, job_id)
        file_input = {"file": path.name} if "file" in skill.input.get("properties", ()) else {}
        request = JobRequest(
            skill=self._skill,
            input=file_input | self._base_input,
            options=self._options | {"files": {path.name: content}, "content_key": content_key},
            job_id=new_job_id(),
        )
        job_id = client.run_operation(client.service.submit_job(request))
        return FileSubmission(path, job_id, is_new=job_id == request.job_id)


def _make_case_insensitive(pattern: str) -> str:
    """Replace each letter of the glob `pattern` outside brackets with a class of both cases."""
    return re.sub(r"(\[.*?\])|[a-zA-Z]", lambda match: match[1] or f"[{match[0].lower()}{match[0].upper()}]", pattern)


def _get_signature(file_stat: os.stat_result) -> _FileSignature:
    return file_stat.st_ino, file_stat.st_size, file_stat.st_ctime_ns


def _has_writer(descriptor: int) -> bool:
    """Return whether a process has the file open for writing. Only Linux can tell: it then refuses a read lease."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        # A writer that opens the file during the lease causes a signal. SIGIO would kill this process; SIGURG does not.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
