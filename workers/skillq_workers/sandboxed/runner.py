"""Run one job of a directory skill in a sandbox. One runner is shared by all slots."""

import dataclasses

import msgspec

from skillq.catalog.manifest import PROJECT_SOURCE_PREFIX
from skillq.errors import SkillqError
from skillq.jobs.leases import AttemptResult
from skillq.runtime import reply_encoding
from skillq.runtime.job_context import CALL, PROGRESS
from skillq.runtime.skill_paths import expand_skill_directory
from skillq_sandbox import models
from skillq_sandbox.pool import SandboxPool
from skillq_sandbox.sandbox import SandboxLostError
from skillq_workers.execution import attempt_results, result_commit
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.file_transfer import FileTransfer, TransferCancelledError, UploadFailedError
from skillq_workers.sandboxed import outcome_classification
from skillq_workers.sandboxed.dependency_installer import DependencyInstaller, IndexOutageError
from skillq_workers.sandboxed.egress_proxy import EgressProxy
from skillq_workers.sandboxed.execution_plan import ExecutionPlan, ExecutionPlanCache
from skillq_workers.worker_context import Lease, WorkerContext


class SandboxRunner:
    def __init__(self, worker: WorkerContext) -> None:
        self._worker = worker
        self._pool = SandboxPool(worker.config.worker.warm_mb)
        self.installer = DependencyInstaller(worker)
        self._plans = ExecutionPlanCache(worker, self.installer)

    def run_job(self, lease: Lease, job: ClaimedJob) -> AttemptResult:
        """Run `job`, and return its result. Failures of the worker's own are also returned as results."""
        try:
            if job.manifest.kind == "instructions":
                return self._read_instructions(job)
            return self._run_in_sandbox(lease, job)
        except models.SandboxUnavailableError as error:
            self._worker.increment_counter(job.manifest.domain, "sandbox:failed")
            return attempt_results.build_failure(job.attempt, SkillqError("SANDBOX_UNAVAILABLE", str(error)))
        except TransferCancelledError:
            return attempt_results.build_interrupted(job)
        except SandboxLostError:
            return AttemptResult(job.job_id, "crashed", b"Something outside killed the sandbox.")
        except IndexOutageError as error:
            return dataclasses.replace(attempt_results.build_failure(job.attempt, error), kind="deferred")
        except UploadFailedError as error:
            return attempt_results.build_failure(job.attempt, error)
        except SkillqError as error:
            return result_commit.handle_worker_error(self._worker, job.attempt, error, job.manifest.domain)

    def trim_pool(self) -> None:
        """Stop prepared sandboxes that are idle or exceed the memory budget."""
        self._pool.evict_idle()

    def close(self) -> None:
        self.installer.close()
        self._pool.close()

    def _read_instructions(self, job: ClaimedJob) -> AttemptResult:
        """A skill without code returns its instructions and the names of its files. It needs no sandbox."""
        bundle = self._plans.get_bundle(job.manifest.digest)
        data = {"instructions": expand_skill_directory(bundle.instructions), "resources": list(bundle.files)}
        return attempt_results.classify_reply(job, reply_encoding.encode_result(data), runtime_s=0, extra_fields={})

    def _run_in_sandbox(self, lease: Lease, job: ClaimedJob) -> AttemptResult:
        def should_stop() -> bool:
            return self._worker.must_abort_job(lease, job.job_id)

        def handle_message(line: bytes, channel_fd: int) -> bool:
            """Handle a call or a progress report. Return False for any other line, which is the job's reply."""
            if line.startswith(CALL) and job.calls:
                job.calls.handle_request(line[1:], channel_fd, plan.secrets)
            if line.startswith(PROGRESS):
                result_commit.report_progress(self._worker, lease, job, line[1:])
            return line.startswith((PROGRESS, CALL))

        entry = msgspec.json.decode(job.attempt.input)["script"] if job.manifest.kind == "script" else "run.py"
        plan = self._plans.get_plan(job.manifest, entry, should_stop)
        proxy = EgressProxy(plan.allowlist)
        transfer = FileTransfer(self._worker, lease, job, max_mb=plan.program.limits.disk_mb)
        try:
            request = models.ExecutionRequest(
                payload=self._encode_payload(job, plan),
                files=transfer.wrap_input_files(job.files),
                on_message=handle_message,
                should_stop=should_stop,
                on_connection=proxy.accept_connection,
                large_file_sink=transfer,
            )
            execution = self._pool.run(plan.program, request)
        finally:
            proxy.close()
            if job.calls:
                job.calls.close()
        self._worker.increment_counter(job.manifest.domain, "sandbox:warm" if execution.was_warm else "sandbox:cold")
        return outcome_classification.classify_outcome(job, plan, execution, proxy.first_denial)

    def _encode_payload(self, job: ClaimedJob, plan: ExecutionPlan) -> bytes:
        """Return the JSON that runtime/sandbox_entrypoint.py receives: the job's fields, its input and its secrets."""
        attempt = job.attempt
        # A project could name its skill so that it matches the operator's settings for another skill.
        is_project_skill = job.manifest.source.startswith(PROJECT_SOURCE_PREFIX)
        job_fields = {
            "id": job.job_id,
            "skill": job.manifest.name,
            "attempt": attempt.number,
            "context": msgspec.Raw(attempt.context),
            "project": attempt.project.decode(),
            "config": {} if is_project_skill else self._worker.config.get_skill_config(job.manifest.name),
            "traceparent": job.traceparent,
            "may_call": job.calls is not None,
            "workdir": "/job/work",
        }
        return msgspec.json.encode(
            {"job": job_fields, "input": msgspec.Raw(attempt.input), "secrets": plan.secrets.values}
        )
