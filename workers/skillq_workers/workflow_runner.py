"""Advance workflows: claim a run that is due, compute its next state, and commit that state.

A slot calls `advance_workflow` for a run that its own commit has made due. The runner's thread claims all other runs.
"""

import threading
import time

from skillq.errors import SkillqError
from skillq.jobs import maintenance
from skillq.jobs.leases import ClaimRequest, ClaimResponse
from skillq.jobs.workflow_claims import WorkflowClaim
from skillq.limits import MB
from skillq.log_formatting import log_exception
from skillq.storage.script_constants import WORKFLOW_CHANNEL
from skillq.workflows import failure_policy, state, state_update
from skillq.workflows.compiled_workflow import CompiledWorkflow
from skillq.workflows.engine import WorkflowEngine
from skillq.workflows.run_context import RunContext
from skillq.workflows.state_update import StateUpdate, UpdateReply
from skillq_workers.worker_context import WorkerContext

_MAX_CONSECUTIVE_UPDATES = 3
_MAX_COMPILED_WORKFLOWS = 200
_MAX_CACHED_RUNS = 2000
_MAX_CACHED_BYTES = 256 * MB
_RUN_CACHE_TTL_S = 10


class WorkflowRunner(threading.Thread):
    def __init__(self, worker: WorkerContext) -> None:
        super().__init__(daemon=True)
        self._worker = worker
        self._lease_s = worker.config.worker.lease_s
        self._compiled_workflows: dict[str, CompiledWorkflow] = {}
        self._run_cache = _RunCache()

    def run(self) -> None:
        while not self._worker.is_stopping:
            try:
                if workflow_claim := self._worker.try_operation(state_update.claim_workflow(self._lease_s)):
                    self.advance_workflow(workflow_claim)
                else:
                    self._wait_for_wakeup()
                self._run_cache.evict_runs()
            except Exception:
                log_exception("tick_failed")
                time.sleep(1)

    def advance_workflow(
        self, workflow_claim: WorkflowClaim, job_claim: ClaimRequest | None = None
    ) -> ClaimResponse | None:
        """Commit an update of the claimed run, and of runs that this makes due, up to `_MAX_CONSECUTIVE_UPDATES`.

        If Redis can execute `job_claim` in the same request as the last update, return its response. After an error,
        the run becomes due again when its lease expires.
        """
        claim_response = None
        try:
            for update_number in range(1, _MAX_CONSECUTIVE_UPDATES + 1):
                next_lease_s = self._lease_s if update_number < _MAX_CONSECUTIVE_UPDATES else 0
                reply = self._update_run(workflow_claim, next_lease_s, job_claim)
                claim_response = reply.claim_response
                if not reply.next_claim:
                    break
                workflow_claim = reply.next_claim
        except SkillqError as error:
            self._worker.log_throttled_warning(error)
        return claim_response

    def _wait_for_wakeup(self) -> None:
        worker = self._worker
        channels = [WORKFLOW_CHANNEL + worker.name, WORKFLOW_CHANNEL]
        if worker.try_operation(maintenance.wait_for_wakeup(worker.transport.config.prefix, channels, 1)) is None:
            time.sleep(0.2)  # Redis is unavailable.

    def _update_run(
        self, workflow_claim: WorkflowClaim, next_lease_s: float, job_claim: ClaimRequest | None
    ) -> UpdateReply:
        """Compute and commit one update. If `next_lease_s` is not 0, also claim a run that the update makes due."""
        worker = self._worker
        record = workflow_claim.record
        run = self._run_cache.pop_run(record.id)
        update = StateUpdate(workflow_claim.state_json)
        is_undecided = record.status == "queued" and not record.decided_by
        if is_undecided and worker.requires_approval(record.skill, record.policy_version):
            update.end_status = "unconfirmed"
        else:
            try:
                run = run or RunContext(record, worker.gateway, worker.transport.run)
                update = self._compute_update(workflow_claim, run)
            except SkillqError as error:
                update.set_error(failure_policy.build_error_result(error)["error"])
            except Exception as error:  # The run must fail, or it would be claimed again indefinitely.
                log_exception("advance_failed", job=record.id)
                failure = SkillqError("SKILL_ERROR", f"{record.skill} cannot be advanced: {error!r:.500}")
                update.set_error(failure_policy.build_error_result(failure)["error"])
        reply = worker.run_with_retry(
            lambda: state_update.commit_update(
                record,
                update,
                consumed_count=workflow_claim.result_count,
                worker=worker.name,
                lease_s=next_lease_s,
                claim=job_claim,
            )
        )
        # After a rejected update, the context may hold values that were never stored.
        if run and reply.status == b"ok" and not update.end_status:
            self._run_cache.put_run(run)
        return reply

    def _compute_update(self, workflow_claim: WorkflowClaim, run: RunContext) -> StateUpdate:
        record = workflow_claim.record
        run.job_capacity = record.job_capacity
        workflow = self._get_compiled_workflow(record.digest)
        if workflow_claim.state_json:
            run_state = state.decode_state(workflow_claim.state_json)
        else:
            run_state = state.RunState(state.BranchState(workflow.definition.steps[0].id))
        is_resuming = bool(workflow_claim.state_json) and record.status == "queued"
        engine = WorkflowEngine(workflow, run, run_state, workflow_claim.step_results, workflow_claim.now_s)
        return engine.compute_update(is_resuming)

    def _get_compiled_workflow(self, digest: str) -> CompiledWorkflow:
        workflow = self._compiled_workflows.get(digest)
        if workflow is None:
            definition = self._worker.transport.run(self._worker.gateway.get_validator(digest)).manifest.flow
            assert definition is not None
            if len(self._compiled_workflows) >= _MAX_COMPILED_WORKFLOWS:
                self._compiled_workflows.clear()
            workflow = self._compiled_workflows[digest] = CompiledWorkflow(definition)
        return workflow


class _RunCache:
    """Keeps the contexts of recently advanced runs, so that their step results are not read from Redis again.

    A context is removed while a thread uses it, so no two threads share one.
    """

    def __init__(self) -> None:
        self._entries: dict[str, tuple[RunContext, float]] = {}  # With the time of last use, oldest first.
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def pop_run(self, run_id: str) -> RunContext | None:
        with self._lock:
            if run_id not in self._entries:
                return None
            run, _ = self._entries.pop(run_id)
            self._cached_bytes -= run.cached_bytes
            return run

    def put_run(self, run: RunContext) -> None:
        with self._lock:
            if run.id not in self._entries:
                self._entries[run.id] = run, time.monotonic()
                self._cached_bytes += run.cached_bytes
        self.evict_runs(newest_run=run)

    def evict_runs(self, newest_run: RunContext | None = None) -> None:
        """Remove expired runs, and the oldest ones above the limits. The byte limit does not evict `newest_run`."""
        now = time.monotonic()
        with self._lock:
            while self._entries:
                oldest_run, used_at = next(iter(self._entries.values()))
                exceeds_count = len(self._entries) > _MAX_CACHED_RUNS
                exceeds_bytes = self._cached_bytes > _MAX_CACHED_BYTES and oldest_run is not newest_run
                if not (exceeds_count or exceeds_bytes or now - used_at >= _RUN_CACHE_TTL_S):
                    return
                del self._entries[oldest_run.id]
                self._cached_bytes -= oldest_run.cached_bytes
