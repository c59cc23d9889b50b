"""Read the files of a request: stream an upload's body, and resolve the `files` field of a job's body."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import Any

from skillq.api.messages import InputFile
from skillq.errors import SkillqError
from skillq.files import blob_store
from skillq.files.file_content import CHUNK_BYTES, Blob, Content
from skillq.limits import MAX_FILES_MB, MAX_STORED_GB, MB
from skillq.server.routing import RequestContext, iter_body_chunks


async def receive_content(context: RequestContext[Any, Any]) -> Content:
    """Read the request's body. A small one is returned as bytes, and a large one is streamed to the file store."""
    store = await context.run_operation(blob_store.get_blob_store())
    max_bytes = MAX_STORED_GB * 1024 * MB if store else MAX_FILES_MB * MB
    chunks = iter_body_chunks(context.http_request, max_bytes, blob_store.make_too_large_error(has_store=bool(store)))
    buffer = bytearray()
    async for chunk in chunks:
        buffer += chunk
        if store and len(buffer) > min(store.above_bytes, MAX_FILES_MB * MB):
            return await _write_blob(await context.run_operation(store.create_writer()), buffer, chunks)
    return bytes(buffer)


async def resolve_input_files(
    context: RequestContext[Any, Any], files: Mapping[str, InputFile]
) -> dict[str, Content | str]:
    """Return the content of each of `files`, which is inline or comes from an earlier upload."""
    for name, file in files.items():
        if sum(field is not None for field in (file.text, file.base64, file.id)) != 1:
            raise SkillqError("INVALID_INPUT", f'The file "{name:.200}" must have exactly one of text, base64 and id.')
    upload_ids = {name: file.id for name, file in files.items() if file.id}
    uploaded = await context.run_operation(context.service.uploads.load_uploads(upload_ids))
    return {name: uploaded[name] if file.id else file.text or file.base64 or b"" for name, file in files.items()}


async def _write_blob(writer: blob_store.BlobWriter, buffer: bytearray, chunks: AsyncIterator[bytes]) -> Blob:
    """Write `buffer` and then the remaining `chunks`. The partial blob is discarded on any error or cancellation."""
    try:
        async for chunk in chunks:
            buffer += chunk
            if len(buffer) >= CHUNK_BYTES:
                await asyncio.to_thread(writer.write, buffer)
                buffer.clear()
        await asyncio.to_thread(writer.write, buffer)
        return await asyncio.to_thread(writer.finish_blob)
    except BaseException:
        await asyncio.to_thread(writer.discard_blob)
        raise
