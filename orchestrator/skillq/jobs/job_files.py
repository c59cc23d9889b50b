"""Reads a job's input and output files.

A plain job stores its files in its own data, as `in:NAME` and `out:NAME`. A workflow or a step has only links: File
records whose content the root workflow stores by SHA-256.
"""

from collections.abc import Mapping, Sequence

import msgspec

from skillq.errors import SkillqError, format_suggestion
from skillq.files.file_content import Content, unpack_content
from skillq.jobs import job_queries
from skillq.jobs.result_waiter import get_result, make_not_found_error
from skillq.limits import MAX_FILES_MB, MB
from skillq.results import File
from skillq.storage.keys import JOB_DATA_PREFIX, RUN_FILES_PREFIX
from skillq.storage.operations import HashRead, Operation

_INPUT_FIELD_PREFIX = "in:"
_OUTPUT_FIELD_PREFIX = "out:"


def list_input_files(job_id: str) -> Operation[dict[str, File | None]]:
    """Return the input files of `job_id` by name: the link, or None for a file that the job stores itself."""
    fields = [field.decode() for field in (yield from job_queries.get_job_details(job_id)).data_fields]
    files: dict[str, File | None] = {
        field.removeprefix(_INPUT_FIELD_PREFIX): None for field in fields if field.startswith(_INPUT_FIELD_PREFIX)
    }
    if "links" in fields:
        links_json = yield HashRead(JOB_DATA_PREFIX + job_id, "links")
        files |= {link.name: link for link in msgspec.json.decode(links_json, type=list[File])}
    return files


def get_input_file(job_id: str, name: str, input_files: Mapping[str, File | None] | None = None) -> Operation[Content]:
    """Return the input file `name` of `job_id`. `input_files`, from `list_input_files`, saves a read."""
    input_files = input_files or (yield from list_input_files(job_id))
    if name not in input_files:
        hint = format_suggestion(name, input_files)
        raise SkillqError("JOB_NOT_FOUND", f'Job {job_id} was given no file "{name:.200}".{hint}')
    if link := input_files[name]:
        return (yield from _get_linked_file(job_id, link))
    packed = yield HashRead(JOB_DATA_PREFIX + job_id, _INPUT_FIELD_PREFIX + name)
    if packed is None:
        raise make_not_found_error(job_id)
    return unpack_content(packed)


def get_input_files(job_id: str) -> Operation[dict[str, Content]]:
    """Return all input files of `job_id` by name. Raise TOO_LARGE if those held in memory exceed MAX_FILES_MB."""
    input_files = yield from list_input_files(job_id)
    contents = {}
    total_bytes = 0
    for name in input_files:
        content = yield from get_input_file(job_id, name, input_files)
        contents[name] = content
        if isinstance(content, bytes):
            total_bytes += len(content)
        if total_bytes > MAX_FILES_MB * MB:
            message = f"The step's files are larger than {MAX_FILES_MB} MB together. Choose some with `files`."
            raise SkillqError("TOO_LARGE", message)
    return contents


def get_output_file(job_id: str, name: str, result_files: Sequence[File] = ()) -> Operation[Content]:
    """Return the output file `name` of `job_id`. Pass the files of its Result as `result_files` to save a read."""
    packed = yield HashRead(JOB_DATA_PREFIX + job_id, _OUTPUT_FIELD_PREFIX + name)
    if packed is not None:
        return unpack_content(packed)
    result_files = result_files or (yield from get_result(job_id)).files
    for file in result_files:
        if file.name == name:
            return (yield from _get_linked_file(job_id, file))
    hint = format_suggestion(name, [file.name for file in result_files])
    raise SkillqError("JOB_NOT_FOUND", f'Job {job_id} has no file "{name}".{hint}')


def _get_linked_file(job_id: str, link: File) -> Operation[Content]:
    workflow_id = yield from job_queries.get_root_workflow_id(job_id)
    packed = yield HashRead(RUN_FILES_PREFIX + workflow_id, link.sha256)
    if packed is None:
        message = f'The workflow {workflow_id} does not have the file "{link.name}", or is gone.'
        raise SkillqError("JOB_NOT_FOUND", message)
    return unpack_content(packed)
