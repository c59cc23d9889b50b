"""Give a local project its own blobs after it was copied or moved. Redis refers to each blob by an absolute URL."""

import functools
import os
import shutil
from pathlib import Path

from skillq.files.blob_store import reserve_blob
from skillq.files.file_content import CHUNK_BYTES, open_filesystem
from skillq.storage.keys import FILE_STORE_KEY
from skillq.storage.operations import HashRead, Operation, RunInThread, ScriptCall

_DEFAULT_STORE_SUFFIX = "/.skillq/files"


def relocate_blobs(store_url: str, project_directory: Path) -> Operation[None]:
    """Point every blob that belongs to another project at a file of `project_directory`, copying it if necessary.

    `store_url` is the project's file store. The operation can be repeated after a crash.
    """
    previous_directory = ((yield HashRead(FILE_STORE_KEY, "project")) or b"").decode()
    if previous_directory == str(project_directory):
        return
    is_copy = bool(previous_directory) and os.path.isdir(f"{previous_directory}/.skillq")
    default_store_url = f"{project_directory}{_DEFAULT_STORE_SUFFIX}"
    for url in (yield from _list_blobs()):
        directory, _, name = url.rpartition("/")
        if directory == default_store_url:
            continue
        is_in_default_store = directory.endswith(_DEFAULT_STORE_SUFFIX)
        if is_in_default_store:
            copied_url = f"{default_store_url}/{name}"
        elif previous_directory and url.startswith(f"{previous_directory}/"):
            copied_url = f"{project_directory}{url.removeprefix(previous_directory)}"
        else:
            copied_url = f"{store_url}/{name}"
        if copied_url != url and os.path.exists(copied_url):
            yield from _rename_blob(url, copied_url)
        elif is_copy or is_in_default_store:  # The store is shared, or was omitted from the copy.
            new_url = yield from reserve_blob(store_url)
            yield RunInThread(functools.partial(_copy_blob, url, new_url))
            yield from _rename_blob(url, new_url)
    yield from _set_file_store_project(project_directory)


def _list_blobs() -> Operation[list[str]]:
    urls: list[bytes] = yield ScriptCall("list_blobs")
    return [url.decode() for url in urls]


def _rename_blob(old_url: str, new_url: str) -> Operation[None]:
    yield ScriptCall("rename_blob", [old_url, new_url])


def _set_file_store_project(project_directory: Path) -> Operation[None]:
    yield ScriptCall("set_file_store_project", [str(project_directory)])


def _copy_blob(source_url: str, target_url: str) -> None:
    with (
        open_filesystem(source_url) as (source_filesystem, source_path),
        open_filesystem(target_url) as (target_filesystem, target_path),
    ):
        if not source_filesystem.exists(source_path):
            return
        with source_filesystem.open(source_path, "rb") as source, target_filesystem.open(target_path, "wb") as target:
            shutil.copyfileobj(source, target, CHUNK_BYTES)
