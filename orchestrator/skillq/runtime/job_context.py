"""`current_job` and `progress`, through which a running skill reads its job's metadata and reports progress."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from skillq.errors import SkillqError
from skillq.runtime.encoding import encode

# The first byte of a line from a skill's process to the worker. reply_encoding.py has those of the final reply.
PROGRESS = b"P"
CALL = b"C"
_MAX_PROGRESS_MESSAGE_LENGTH = 500


class CurrentJob:
    """The job that a skill is running."""

    def __init__(self, job_fields: dict[str, Any], send: Callable[[bytes], None], channel_fd: int) -> None:
        """`send` writes one line to the worker. The worker's responses are read from `channel_fd`."""
        self.id: str = job_fields["id"]
        """The same on every attempt, so it can serve as an idempotency key for other systems."""
        self.skill: str = job_fields["skill"]
        self.attempt: int = job_fields["attempt"]
        """The number of this attempt, starting at 1."""
        self.context: dict[str, Any] = job_fields["context"] or {}
        """The `context` option of the submission."""
        self.project: str = job_fields["project"]
        """The project of the token that submitted the job, or `operator` without a token. A caller cannot set it."""
        self.config: dict[str, Any] = job_fields["config"]
        """The operator's settings for this skill."""
        self.traceparent: str = job_fields["traceparent"]
        """The W3C traceparent of this job's OpenTelemetry span, if the job was submitted within a trace."""
        self._workdir: str = job_fields["workdir"]
        self._send = send
        self._channel_fd = channel_fd
        self._may_call: bool = job_fields["may_call"]
        self.used_workdir = False

    @property
    def workdir(self) -> str:
        """The directory with the input files. New and changed files in it are returned to the caller."""
        os.makedirs(self._workdir, exist_ok=True)
        self.used_workdir = True
        return self._workdir


# Most processes run one job at a time, and a global is also visible in the threads that the skill starts.
_process_job: CurrentJob | None = None
task_job: ContextVar[CurrentJob | None] = ContextVar("job", default=None)
"""The job of the current asyncio task, in a process that runs several jobs at once."""


def set_current_job(job: CurrentJob | None) -> None:
    global _process_job
    _process_job = job


def current_job() -> CurrentJob:
    """Return the job that this code runs for. Raises JOB_NOT_FOUND outside a job."""
    if (job := task_job.get() or _process_job) is None:
        raise SkillqError("JOB_NOT_FOUND", "current_job() works only inside a running skill.")
    return job


def progress(done: float | None = None, total: float | None = None, message: str = "") -> None:
    """Report that `done` of `total` units are complete, with an optional `message`.

    A string as the first argument is the message. Outside a job this does nothing, so a skill can be called directly.
    """
    if isinstance(done, str):
        message = done
        done = None
    if job := task_job.get() or _process_job:
        job._send(
            PROGRESS + encode({"done": done, "total": total, "message": str(message)[:_MAX_PROGRESS_MESSAGE_LENGTH]})
        )
