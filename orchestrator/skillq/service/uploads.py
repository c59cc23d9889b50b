"""Uploads: files that a project sends before the job that uses them. An upload's id is its SHA-256."""

import functools
from collections.abc import Mapping, Sequence

from skillq.errors import SkillqError
from skillq.files import blob_store, file_content
from skillq.files.file_content import Blob, Content
from skillq.limits import MAX_FILES_MB, MAX_STORED_GB, MB
from skillq.results import File
from skillq.service.base import ServiceBase
from skillq.storage.keys import UPLOAD_PREFIX
from skillq.storage.operations import HashRead, Operation, RunInThread, ScriptCall

_UPLOAD_TTL_S = 3600
_QUOTA_BYTES = 1024 * MB
"""The limit on a project's unclaimed uploads in Redis."""
_BLOB_COST_DIVISOR = MAX_STORED_GB + 1
"""Scales the size of a file in the file store, so that the files of one maximal job fit into the quota."""
_OVERHEAD_BYTES = 1000


class UploadService(ServiceBase):
    """Stores, loads and releases the uploads of the caller's project."""

    def save_upload(self, content: Content) -> Operation[File]:
        """Store `content` for an hour. If it is a blob that the upload does not come to refer to, delete it."""
        file = file_content.describe_file("", content)
        cost_bytes = _OVERHEAD_BYTES + (file.size // _BLOB_COST_DIVISOR if isinstance(content, Blob) else file.size)
        is_referenced = False
        try:
            packed_content = file_content.pack_content(content)
            is_referenced = yield ScriptCall(
                "save_upload",
                [self.caller.project, file.sha256, packed_content, _UPLOAD_TTL_S, cost_bytes, _QUOTA_BYTES],
            )
        except SkillqError as error:
            is_referenced = error.code == "UNAVAILABLE"  # The script may have run although its reply was lost.
            raise
        finally:
            if isinstance(content, Blob) and not is_referenced:
                yield RunInThread(functools.partial(blob_store.delete_blob, content.url))
        return file

    def load_uploads(self, upload_ids: Mapping[str, str]) -> Operation[dict[str, Content]]:
        """Return the content for each file name of `upload_ids`.

        Once the contents in memory exceed MAX_FILES_MB, the remaining ones are moved to the file store.
        """
        contents: dict[str, Content] = {}
        loaded_bytes = 0
        for name, upload_id in upload_ids.items():
            packed_content = yield HashRead(f"{UPLOAD_PREFIX}{self.caller.project}:{upload_id}", "content")
            if packed_content is None:
                message = f'The upload for the file "{name:.200}" does not exist. An upload expires after an hour.'
                raise SkillqError("INVALID_INPUT", message)
            content = file_content.unpack_content(packed_content)
            loaded_bytes += len(packed_content)
            if loaded_bytes > MAX_FILES_MB * MB:
                store = yield from blob_store.get_blob_store()
                if store is None:
                    raise blob_store.make_too_large_error(has_store=False)
                content = yield from store.put_blob(file_content.iter_content_chunks(content))
            contents[name] = content
        return contents

    def release_uploads(self, upload_ids: Sequence[str]) -> Operation[None]:
        """Free the quota of uploads that a job has claimed. They expire a minute later."""
        yield ScriptCall("release_uploads", [self.caller.project, *upload_ids])
