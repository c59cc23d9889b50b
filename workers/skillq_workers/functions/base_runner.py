"""What both function runners do: start a function process, build its requests, and parse its results."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError
from skillq.jobs.leases import AttemptResult
from skillq.limits import MB, LimitOverrides
from skillq_sandbox import file_transfer as workdir_files
from skillq_workers.execution import attempt_results
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.file_transfer import FileTransfer, TransferCancelledError
from skillq_workers.functions.process_handle import FunctionProcessHandle
from skillq_workers.functions.protocol import READY, FunctionRequest
from skillq_workers.worker_context import Lease, WorkerContext

POLL_INTERVAL_S = 0.025
_START_TIMEOUT_S = 60
_REQUESTED_LIMITS = LimitOverrides(output_mb=256)
"""A function asks for the largest output limit. The operator's configuration can reduce it."""


class _FunctionConfig(NamedTuple):
    timeout_s: float
    max_reply_bytes: int
    config_json: bytes
    """The value of `current_job().config`."""


class BaseFunctionRunner:
    def __init__(self, worker: WorkerContext, process_mode: bytes) -> None:
        self._worker = worker
        self._process_mode = process_mode
        self._process: FunctionProcessHandle | None = None
        self._configs_by_digest: dict[str, _FunctionConfig] = {}
        # Two runners can have attempts of the same job, so the runner's identity is part of the path.
        self._workdir_prefix = f"{worker.scratch.path}/{id(self)}-"

    def close(self) -> int | None:
        """Kill the function process, if there is one, and return its exit code. The next job starts a new one."""
        process = self._process
        self._process = None
        return process.kill_process_tree() if process else None

    def _ensure_process(self, lease: Lease, first_job: ClaimedJob) -> AttemptResult | None:
        """Start a function process unless one is alive. If that fails, return the result for `first_job`."""
        if self._process:
            self._process.read_lines(timeout_s=0)  # Detects an exit while it was idle.
            if not self._process.has_exited:
                return None
            self.close()
        process = self._process = FunctionProcessHandle(self._worker.fork_server, self._process_mode)
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not (lines := process.read_lines(POLL_INTERVAL_S)):
            if process.has_exited or time.monotonic() >= deadline:
                self.close()
                return AttemptResult(first_job.job_id, "crashed", b"The process for functions did not start.")
            if self._worker.must_abort_job(lease, first_job.job_id):
                self.close()
                return AttemptResult(first_job.job_id, "unstarted")
        if lines[0] == READY:
            return None
        self.close()
        return attempt_results.classify_reply(first_job, lines[0], runtime_s=0, extra_fields={})  # A start hook raised.

    def _get_config(self, manifest: Manifest) -> _FunctionConfig:
        function_config = self._configs_by_digest.get(manifest.digest)
        if function_config is None:
            function_config = self._configs_by_digest[manifest.digest] = self._build_config(manifest)
        return function_config

    def _build_config(self, catalog_manifest: Manifest) -> _FunctionConfig:
        # The catalog's manifest may come from another worker, with another timeout. Prefer that of the imported code.
        own_manifests = (skill.manifest for skill in self._worker.fork_server.skill_collection.skills)
        manifest = next((own for own in own_manifests if own.digest == catalog_manifest.digest), catalog_manifest)
        config = self._worker.config
        limits = config.get_limits(manifest.name, _REQUESTED_LIMITS)
        # Functions are the operator's own code, so the maximum timeout for other skills does not apply.
        timeout_s = config.get_grant(manifest.name).limits.timeout_s or manifest.limits.timeout_s or limits.timeout_s
        return _FunctionConfig(
            timeout_s=timeout_s,
            max_reply_bytes=int(limits.output_mb * MB),
            config_json=msgspec.json.encode(config.get_skill_config(manifest.name)),
        )

    def _build_request(self, lease: Lease, job: ClaimedJob) -> FunctionRequest:
        """Return the request for `job`, after writing its input files to its working directory."""
        attempt = job.attempt
        function_config = self._get_config(job.manifest)
        workdir = self._get_workdir(job)
        if job.files:
            os.makedirs(workdir)
            input_files = FileTransfer(self._worker, lease, job).wrap_input_files(job.files)
            with _open_directory(workdir) as directory_fd:
                workdir_files.write_files(directory_fd, input_files, chown_to_sandbox_user=False)
        job_fields = b'{"context":%b,"config":%b,"may_call":%d,"project":"%b","traceparent":"%b"}' % (
            attempt.context,
            function_config.config_json,
            job.calls is not None,
            attempt.project,
            job.traceparent.encode() if attempt.traceparent else b"",
        )
        return FunctionRequest(
            job_id=job.job_id,
            skill=job.manifest.name,
            digest=attempt.digest,
            attempt=attempt.number,
            input=attempt.input,
            job_fields=job_fields,
            workdir=workdir,
            has_files=bool(job.files),
            max_reply_bytes=function_config.max_reply_bytes,
        )

    def _parse_result(self, lease: Lease, job: ClaimedJob, result_line: bytes) -> AttemptResult:
        """Return the result that the RESULT line of `job` reports, with the output files of its working directory."""
        runtime_text, used_workdir, reply = result_line[1:].split(b" ", 2)
        runtime_s = float(runtime_text) or 1e-6  # 0 would mean that the job did not run.
        extra_fields: dict[str, Any] = {"usage": {"wall_s": runtime_s}}
        if used_workdir == b"0":
            return attempt_results.classify_reply(job, reply, runtime_s, extra_fields)
        workdir = self._get_workdir(job)
        transfer = FileTransfer(self._worker, lease, job)
        warnings: list[str] = []
        deleted_names: list[str] = []
        try:
            with _open_directory(workdir) as directory_fd:
                input_files = transfer.wrap_input_files(job.files)
                output_files = workdir_files.collect_files(
                    directory_fd, input_files, transfer, workdir, warnings.append, deleted_names.append
                )
        except FileNotFoundError:
            output_files = {}
            deleted_names = list(job.files)
        except workdir_files.TooManyFilesError:
            limit_error = attempt_results.make_too_many_files_error(job.manifest.name)
            return attempt_results.build_failure(job.attempt, limit_error, runtime_s, extra_fields)
        except TransferCancelledError:
            return attempt_results.build_interrupted(job)
        except SkillqError as error:
            return attempt_results.build_failure(job.attempt, error, runtime_s, extra_fields)
        finally:
            self._remove_workdir(job)
        attempt_results.add_deleted_files(extra_fields, deleted_names)
        if warnings:
            extra_fields["stderr"] = "".join(warnings)
        return attempt_results.classify_reply(job, reply, runtime_s, extra_fields, output_files)

    def _build_crash_result(self, job: ClaimedJob, exit_code: int | None) -> AttemptResult:
        cause = "was killed" if exit_code is None else attempt_results.describe_exit(exit_code)
        return AttemptResult(job.job_id, "crashed", f"The process that ran {job.manifest.name} {cause}.".encode())

    def _build_timeout_result(self, job: ClaimedJob, runtime_s: float) -> AttemptResult:
        timeout_s = self._get_config(job.manifest).timeout_s
        message = f"{job.manifest.name} ran for more than {timeout_s:g} s."
        error = SkillqError("TIMEOUT", message, details={"timeout_s": timeout_s})
        return attempt_results.build_failure(job.attempt, error, runtime_s, {"usage": {"wall_s": round(runtime_s, 4)}})

    def _get_workdir(self, job: ClaimedJob) -> str:
        return self._workdir_prefix + job.job_id

    def _remove_workdir(self, job: ClaimedJob) -> None:
        shutil.rmtree(self._get_workdir(job), ignore_errors=True)


@contextlib.contextmanager
def _open_directory(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)
