"""Submit jobs from a Django project, in step with its database transactions."""

import functools
import os
from pathlib import Path
from typing import Any, Unpack

import msgspec
from django.db import transaction

from skillq.client.sync_client import Client, Job
from skillq.files.file_content import Content, LocalFile
from skillq.gateway.gateway import new_job_id
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.gateway.submit_options import JobOptions, SubmitCommand
from skillq.limits import MAX_FILES_MB, MB
from skillq.service import JobRequest


def submit_on_commit(skill: str, input: Any = None, *, using: str | None = None, **options: Unpack[JobOptions]) -> Job:
    """Submit a job when the transaction of the database `using` commits, and not at all if it rolls back.

    The request is validated now, so an invalid one raises inside the transaction. The input, the context and the files
    are copied now too. The returned job exists only after the commit.
    """
    client = _get_client(os.environ.get("SKILLQ_URL"), os.environ.get("SKILLQ_PREFIX"))
    input_json = to_json({} if input is None else input, "input")
    command = SubmitCommand.from_options(options)
    SkillValidator(client.skill(skill)).validate_input(input_json)
    options["files"] = {name: _snapshot_file(content) for name, content in command.files.items()}
    if command.context is not None:
        options["context"] = msgspec.json.decode(command.context)
    job_id = new_job_id()
    request = JobRequest(skill=skill, input=msgspec.Raw(input_json), options=options, job_id=job_id)
    job = client.job(job_id)

    def submit_job() -> None:
        job.id = client.run_operation(client.service.submit_job(request))  # A key can return an earlier job's id.

    transaction.on_commit(submit_job, using=using)
    return job


@functools.cache
def _get_client(*_environment: str | None) -> Client:
    """Return one client for each `_environment`, so that a test's `skillq_client` fixture never gets an earlier one."""
    return Client()


def _snapshot_file(content: Content | LocalFile) -> Content | Path:
    """Return the current bytes of `content`. A file that is too large for memory is read after the commit instead."""
    if not isinstance(content, LocalFile):
        return content
    return content.path if content.size > MAX_FILES_MB * MB else b"".join(content.iter_chunks())
