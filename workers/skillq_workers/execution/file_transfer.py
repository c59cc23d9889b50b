"""Copy a job's large files from and to the file store. A transfer stops if the job is aborted or the store stalls."""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import BinaryIO

from skillq.errors import SkillqError
from skillq.files import blob_store
from skillq.files.file_content import Blob, Content, read_chunks
from skillq.limits import MAX_STORED_GB, MB
from skillq.storage.operations import T
from skillq_sandbox.models import StreamedFile
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.secret_masking import FileMasker, get_secret_masker
from skillq_workers.worker_context import Lease, WorkerContext

_MAX_STORED_MB = MAX_STORED_GB << 10
_MAX_IN_MEMORY_BYTES = 32 * MB
_RETRY_TIMEOUT_S = 10
_STALL_TIMEOUT_S = 30
_POLL_INTERVAL_S = 0.1

_Checkpoint = Callable[[], None]
"""A transfer calls this after each chunk. It records the progress, and raises if the transfer must stop."""


class TransferCancelledError(Exception):
    """The job was cancelled, reassigned or interrupted during a transfer of its files."""


class UploadFailedError(SkillqError):
    """An output file could not be stored. The job has run, so the attempt counts."""


class _StalledError(SkillqError):
    """The store did not respond. The transfer's thread may still be using the file, so it is not retried."""


class FileTransfer:
    """The transfers of one job. It is also the `LargeFileSink` to which the job's output files are offered."""

    def __init__(self, worker: WorkerContext, lease: Lease, job: ClaimedJob, max_mb: int = _MAX_STORED_MB) -> None:
        """`max_mb` limits the total size of the output files that are uploaded."""
        self.max_bytes = min(max_mb, _MAX_STORED_MB) * MB
        self._worker = worker
        self._lease = lease
        self._job = job
        self._secrets = get_secret_masker(worker, job.manifest.name)

    @functools.cached_property
    def _store(self) -> blob_store.BlobStore | None:
        return self._worker.run_with_retry(blob_store.get_blob_store)

    def wrap_input_files(self, files: Mapping[str, Content]) -> Mapping[str, bytes | StreamedFile]:
        """Return `files` with each blob replaced by an object that downloads it on demand."""
        return {
            name: _BlobDownload(content, self._run_transfer) if isinstance(content, Blob) else content
            for name, content in files.items()
        }

    def should_store(self, size: int, in_memory_bytes: int) -> bool:
        """Return whether to upload an output file of `size` bytes, given the `in_memory_bytes` of the earlier files."""
        total_bytes = size + in_memory_bytes
        if total_bytes <= MB or self._store is None:
            return False
        return size > self._store.above_bytes or total_bytes > max(_MAX_IN_MEMORY_BYTES, self._store.above_bytes)

    def put(self, file: BinaryIO, size: int) -> Blob:
        """Upload `file`, with secrets masked. The job has run, so a failing store is retried for `_RETRY_TIMEOUT_S`."""
        deadline = math.inf
        while True:
            try:
                return self._run_transfer(functools.partial(self._upload_file, file))
            except SkillqError as error:
                if not error.retryable:
                    raise UploadFailedError(error.code, error.message, False, error.details) from None
                if self._is_job_aborted():
                    raise TransferCancelledError from None
                self._worker.log_throttled_warning(error)
                self._worker.record_domain_problem(self._job.manifest.domain, error.message)
                deadline = min(deadline, time.monotonic() + _RETRY_TIMEOUT_S)
                if isinstance(error, _StalledError) or time.monotonic() >= deadline:
                    message = f"The job ran, but its output files could not be stored. {error.message}"
                    raise UploadFailedError("UNAVAILABLE", message) from None
                time.sleep(1)

    def _upload_file(self, file: BinaryIO, checkpoint: _Checkpoint) -> Blob:
        assert self._store is not None
        file.seek(0)
        masker = FileMasker(self._secrets, file, str(self._worker.scratch.path), checkpoint) if self._secrets else None
        chunks = masker.iter_masked_chunks() if masker else read_chunks(file)
        blob = self._worker.transport.run(self._store.put_blob(_add_checkpoints(chunks, checkpoint)))
        if masker and masker.has_found_secret:
            self._job.masked_blob_urls += (blob.url,)
        return blob

    def _is_job_aborted(self) -> bool:
        return self._worker.must_abort_job(self._lease, self._job.job_id)

    def _run_transfer(self, transfer: Callable[[_Checkpoint], T]) -> T:
        """Run `transfer` in a thread and wait for it, because a call to a store that hangs cannot be interrupted."""
        future: Future[T] = Future()
        last_progress_at = time.monotonic()
        is_abandoned = False

        def record_progress() -> None:
            nonlocal last_progress_at
            last_progress_at = time.monotonic()
            if is_abandoned:
                raise TransferCancelledError

        def resolve_future() -> None:
            try:
                future.set_result(transfer(record_progress))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=resolve_future, daemon=True).start()
        try:
            while not wait([future], _POLL_INTERVAL_S).done:
                if self._is_job_aborted():
                    raise TransferCancelledError
                if time.monotonic() - last_progress_at > _STALL_TIMEOUT_S:
                    raise _StalledError("UNAVAILABLE", f"The file store did not answer for {_STALL_TIMEOUT_S} s.")
        finally:
            is_abandoned = True
        return future.result()


@dataclass
class _BlobDownload:
    """A `StreamedFile` whose content is `blob`."""

    blob: Blob
    run_transfer: Callable[[Callable[[_Checkpoint], None]], None]

    def __len__(self) -> int:
        return self.blob.size

    @property
    def sha256(self) -> str:
        return self.blob.sha256

    def copy_to(self, file: BinaryIO) -> None:
        self.run_transfer(lambda checkpoint: file.writelines(_add_checkpoints(self.blob.iter_chunks(), checkpoint)))


def _add_checkpoints(chunks: Iterator[bytes], checkpoint: _Checkpoint) -> Iterator[bytes]:
    for chunk in chunks:
        checkpoint()
        yield chunk
