"""Write large files to the cluster's file store, and delete those that no job references.

Redis lists every blob from before it is written until after it is deleted, so a crash cannot leave an unlisted one.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillq.errors import SkillqError
from skillq.files.file_content import (
    CHUNK_BYTES,
    MARKER_FILE_NAME,
    Blob,
    Content,
    LocalFile,
    is_store_present,
    iter_content_chunks,
    open_filesystem,
    require_store,
)
from skillq.limits import MAX_FILES_MB, MAX_STORED_GB, MB
from skillq.storage.keys import FILE_STORE_KEY
from skillq.storage.operations import HashRead, Operation, RunInThread, ScriptCall

_MAX_STORED_BYTES = MAX_STORED_GB << 30
_SYNC_INTERVAL_BYTES = 64 * MB


class BlobWriter:
    """Writes one blob. A blob that is never finished is unreferenced, and is deleted when its reservation expires."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._size = 0
        self._hash = hashlib.sha256()
        require_store(url.rpartition("/")[0])
        with open_filesystem(url) as (filesystem, path):
            self._file = filesystem.open(path, "wb", block_size=CHUNK_BYTES)

    def write(self, chunk: bytes | bytearray) -> None:
        self._size += len(chunk)
        if self._size > _MAX_STORED_BYTES:
            raise make_too_large_error(has_store=True)
        self._hash.update(chunk)
        with open_filesystem(self._url) as (filesystem, _):
            self._file.write(chunk)
            # Without periodic syncs, the final sync of a large file takes so long that it counts as a stall.
            if self._size % _SYNC_INTERVAL_BYTES < len(chunk):
                self._sync_to_disk(filesystem)

    def finish_blob(self) -> Blob:
        with open_filesystem(self._url) as (filesystem, _):
            self._sync_to_disk(filesystem)
            self._file.close()
        return Blob(url=self._url, size=self._size, sha256=self._hash.hexdigest())

    def discard_blob(self) -> None:
        """Close and delete the unfinished blob, ignoring errors."""
        with contextlib.suppress(SkillqError), open_filesystem(self._url):
            self._file.close()
        with contextlib.suppress(SkillqError):
            delete_blob(self._url)

    def _sync_to_disk(self, filesystem: Any) -> None:
        """A committed result must not refer to a file that a power failure could lose."""
        if "file" in filesystem.protocol:
            self._file.flush()
            os.fsync(self._file.fileno())


@dataclass
class BlobStore:
    url: str
    above_bytes: int
    """Files larger than this go to the store. Smaller ones stay in Redis."""

    def create_writer(self) -> Operation[BlobWriter]:
        blob_url = yield from reserve_blob(self.url)
        writer: BlobWriter = yield RunInThread(functools.partial(BlobWriter, blob_url))
        return writer

    def put_blob(self, chunks: Iterable[bytes]) -> Operation[Blob]:
        writer = yield from self.create_writer()
        blob: Blob = yield RunInThread(functools.partial(_write_chunks, writer, chunks))
        return blob


def get_blob_store() -> Operation[BlobStore | None]:
    """Return the cluster's file store, or None if no worker has configured one."""
    url, above_bytes = yield HashRead(FILE_STORE_KEY, ["url", "above_bytes"])
    return BlobStore(url=url.decode(), above_bytes=int(above_bytes)) if url else None


def configure_file_store(url: str, above_mb: float, is_local: bool) -> Operation[str]:
    """Make `url` the cluster's store for files larger than `above_mb`, and return it as an absolute URL.

    The store is created if it is new. If the cluster already uses `url` and the store is missing, it is probably not
    mounted, so this raises. In local mode (`is_local`) it is created again.
    """
    url = url.rstrip("/") if "://" in url else str(Path(url).expanduser().resolve())
    if not (yield RunInThread(functools.partial(is_store_present, url))):
        current_store = yield from get_blob_store()
        if current_store and current_store.url == url and not is_local:
            advice = f"Mount it. To continue with an empty store, create the file {url}/{MARKER_FILE_NAME}."
            raise SkillqError("UNAVAILABLE", f"The cluster's file store is not at {url}. {advice}", retryable=False)
        yield RunInThread(functools.partial(_create_store, url))
    yield ScriptCall("configure_file_store", [url, int(above_mb * MB)])
    return url


def check_file_store() -> Operation[None]:
    """Write and delete a small blob in the cluster's file store, if it has one. Raise SkillqError with the cause."""
    if store := (yield from get_blob_store()):
        blob = yield from store.put_blob([bytes(MB)])
        yield RunInThread(functools.partial(delete_blob, blob.url))
        yield from _confirm_blob_deleted(blob.url)


def store_large_files(files: Mapping[str, Content | LocalFile]) -> Operation[dict[str, Content]]:
    """Upload the large `files` to the file store, and return all of them in the form that Redis will hold."""
    is_small = sum(len(content) for content in files.values() if not isinstance(content, Blob)) <= MB
    store = None if is_small else (yield from get_blob_store())
    has_store = is_small or store is not None  # If the new content is small, only existing blobs can be large.
    if sum(map(len, files.values())) > (_MAX_STORED_BYTES if has_store else MAX_FILES_MB * MB):
        raise make_too_large_error(has_store)

    stored_files: dict[str, Content] = {}
    remaining_inline_bytes = MAX_FILES_MB * MB
    for name, content in files.items():
        if isinstance(content, Blob):
            stored_files[name] = content
        elif store and len(content) > min(store.above_bytes, remaining_inline_bytes):
            stored_files[name] = yield from store.put_blob(iter_content_chunks(content))
        else:
            remaining_inline_bytes -= len(content)
            if isinstance(content, LocalFile):
                stored_files[name] = yield RunInThread(functools.partial(b"".join, content.iter_chunks()))
            else:
                stored_files[name] = content
    return stored_files


def make_too_large_error(has_store: bool) -> SkillqError:
    if has_store:
        return SkillqError("TOO_LARGE", f"The files are larger than {MAX_STORED_GB} GB together.")
    advice = "For more, the operator sets `url` under [files] in skillq.toml."
    return SkillqError("TOO_LARGE", f"The files are larger than {MAX_FILES_MB} MB together. {advice}")


def delete_unreferenced_blobs() -> Operation[None]:
    """Delete one batch of unreferenced blobs.

    A blob that cannot be deleted is listed again later, and does not block the others. The last error is raised.
    """
    last_error = None
    for url in (yield from _list_unreferenced_blobs()):
        try:
            yield RunInThread(functools.partial(delete_blob, url))
        except SkillqError as error:
            last_error = error
        else:
            yield from _confirm_blob_deleted(url)
    if last_error:
        raise last_error


def delete_blob(url: str) -> None:
    """Delete the object at `url`, if it exists."""
    try:
        with open_filesystem(url) as (filesystem, path):
            filesystem.rm_file(path)
    except SkillqError as error:
        if error.code != "JOB_NOT_FOUND":
            raise


def reserve_blob(store_url: str) -> Operation[str]:
    """Return a new blob URL under `store_url`. The blob is deleted unless a job references it within a day."""
    blob_url = f"{store_url}/{os.urandom(16).hex()}"
    yield ScriptCall("reserve_blob", [blob_url])
    return blob_url


def _list_unreferenced_blobs() -> Operation[list[str]]:
    urls: list[bytes] = yield ScriptCall("list_unreferenced_blobs")
    return [url.decode() for url in urls]


def _confirm_blob_deleted(url: str) -> Operation[None]:
    yield ScriptCall("confirm_blob_deleted", [url])


def _create_store(url: str) -> None:
    with open_filesystem(f"{url}/{MARKER_FILE_NAME}") as (filesystem, path):
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
        filesystem.pipe_file(path, b"skillq keeps the large files of jobs here.\n")


def _write_chunks(writer: BlobWriter, chunks: Iterable[bytes]) -> Blob:
    try:
        for chunk in chunks:
            writer.write(chunk)
        return writer.finish_blob()
    except BaseException:
        writer.discard_blob()
        raise
