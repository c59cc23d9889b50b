"""Representations of a file's content, and access to the file store.

Content is either bytes, or a `Blob` that refers to an object in the file store. Redis holds both in the same kind of
hash field, in the encoding of `pack_content`.
"""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from skillq.errors import SkillqError
from skillq.limits import MAX_FILES_MB, MB
from skillq.results import File
from skillq.storage.operations import Operation, RunInThread
from skillq.storage.script_constants import FILE_MARKER

CHUNK_BYTES = 8 * MB
MARKER_FILE_NAME = ".skillq"
"""This file distinguishes the file store from an empty directory where the store should be mounted."""

_BLOB_PREFIX = FILE_MARKER + b"blob:"
_ESCAPE_PREFIX = FILE_MARKER + b"bytes:"


@dataclass(frozen=True)
class Blob:
    """A reference to a file's content in the file store."""

    url: str
    size: int
    sha256: str

    def __len__(self) -> int:
        return self.size

    def iter_chunks(self) -> Iterator[bytes]:
        read_bytes = 0
        with open_filesystem(self.url) as (filesystem, path), filesystem.open(path, "rb", cache_type="none") as file:
            while chunk := file.read(CHUNK_BYTES):
                read_bytes += len(chunk)
                yield chunk
        if read_bytes != self.size:
            message = f"The file store has a damaged copy of this file: {read_bytes} bytes instead of {self.size}."
            raise SkillqError("JOB_NOT_FOUND", message)


@dataclass(frozen=True)
class LocalFile:
    """A caller's file that is too large to read into memory before its destination is known."""

    path: Path
    size: int

    def __len__(self) -> int:
        return self.size

    def iter_chunks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb") as file:
                yield from read_chunks(file)
        except OSError as error:
            raise SkillqError("INVALID_INPUT", f"Cannot read {self.path}: {error.strerror}.") from None


Content = bytes | Blob


def read_chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def iter_content_chunks(content: Content | LocalFile) -> Iterator[bytes]:
    return read_chunks(io.BytesIO(content)) if isinstance(content, bytes) else content.iter_chunks()


def describe_file(name: str, content: Content) -> File:
    sha256 = content.sha256 if isinstance(content, Blob) else hashlib.sha256(content).hexdigest()
    return File(name=name, size=len(content), sha256=sha256)


def pack_content(content: Content) -> bytes:
    """Encode `content` for Redis. Bytes that begin with FILE_MARKER are escaped, to prevent forgery."""
    if isinstance(content, Blob):
        return _BLOB_PREFIX + f"{content.size} {content.sha256} {content.url}".encode()
    return _ESCAPE_PREFIX + content if content.startswith(FILE_MARKER) else content


def unpack_content(stored: bytes) -> Content:
    """Decode what `pack_content` returned."""
    if not stored.startswith(_BLOB_PREFIX):
        return stored.removeprefix(_ESCAPE_PREFIX)
    size, sha256, url = stored.removeprefix(_BLOB_PREFIX).decode().split(" ", 2)
    return Blob(url=url, size=int(size), sha256=sha256)


def load_content(content: Content, max_mb: float = MAX_FILES_MB) -> Operation[bytes]:
    """Return `content` as bytes. Raise TOO_LARGE for a blob of more than `max_mb`."""
    if isinstance(content, bytes):
        return content
    if content.size > max_mb * MB:
        raise SkillqError("TOO_LARGE", f"This file is larger than {max_mb} MB, so it can only be saved or downloaded.")
    data: bytes = yield RunInThread(lambda: b"".join(content.iter_chunks()))
    return data


@contextlib.contextmanager
def open_atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` only if the block ends without an exception."""
    temporary_path = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        with temporary_path.open("wb") as file:
            yield file
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def is_store_present(store_url: str) -> bool:
    """Return whether this process sees the marker file under `store_url`."""
    with open_filesystem(f"{store_url}/{MARKER_FILE_NAME}") as (filesystem, path):
        filesystem.invalidate_cache()
        return bool(filesystem.exists(path))


def require_store(store_url: str) -> None:
    """Raise UNAVAILABLE unless the file store is present at `store_url`."""
    if not is_store_present(store_url):
        raise SkillqError(
            "UNAVAILABLE", f"The file store {store_url} is not here. Mount it, or go through `skillq serve`."
        )


@contextlib.contextmanager
def open_filesystem(url: str) -> Iterator[tuple[Any, str]]:
    """Yield the fsspec file system and the path of `url`, and convert exceptions in the block to SkillqError.

    Credentials come from the environment of each process.
    """
    import fsspec

    try:
        yield fsspec.url_to_fs(url)
    except SkillqError:
        raise
    except ImportError:
        raise SkillqError("MISSING_DEPENDENCY", "The file store needs a package. For S3, install skillq[s3].") from None
    except FileNotFoundError:
        require_store(url.rpartition("/")[0])
        raise SkillqError("JOB_NOT_FOUND", "The file store does not have this file.") from None
    except Exception as error:  # Each fsspec backend has its own exception types.
        raise SkillqError(
            "UNAVAILABLE", f"Cannot use the file store: {type(error).__name__}: {error!s:.300}"
        ) from error
