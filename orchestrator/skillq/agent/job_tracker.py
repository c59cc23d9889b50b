"""Submit and wait for the agent's jobs, detect repeated calls and failures, and format the results for the model."""

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from skillq.agent.memory import AgentJob
from skillq.agent.trace_recorder import TraceRecorder
from skillq.catalog.manifest import Manifest
from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.gateway.skill_validator import SkillValidator
from skillq.gateway.submit_options import Files
from skillq.llm_tools import tool_results
from skillq.results import FINAL_STATUSES, JobInfo, Result

Approver = Callable[[JobInfo, Any], bool | None]
"""Receives a job that awaits approval, and its input. True approves it, False rejects it and None leaves it waiting."""

_POLL_INTERVAL_S = 0.25
_MIN_CHARS_PER_TEXT = 200
_MAX_EQUAL_FAILURES = 3


class JobTracker:
    """Tracks the jobs of one conversation during one turn."""

    def __init__(
        self,
        client: Client,
        files: Files,
        context: Mapping[str, Any] | None,
        approver: Approver | None,
        recorder: TraceRecorder,
    ) -> None:
        self.jobs: list[AgentJob] = []
        """The conversation's jobs, oldest first."""
        self.first_current_index = 0
        """The index in `jobs` of the current request's first job. A request can span several turns."""
        self.pending_approvals: list[JobInfo] = []
        self._client = client
        self._files = files
        self._context = context
        self._approver = approver
        self._recorder = recorder
        self._results: dict[str, Result] = {}
        self._notes: list[tuple[str, str]] = []
        self._failure_counts: Counter[tuple[str, str]] = Counter()

    @property
    def current_jobs(self) -> list[AgentJob]:
        """The jobs of the current request."""
        return self.jobs[self.first_current_index :]

    def list_unfinished_jobs(self) -> list[AgentJob]:
        """Return the jobs of the current request that had not finished when they were last read."""
        return [job for job in self.current_jobs if job.status not in FINAL_STATUSES]

    def restore_jobs(self, earlier_jobs: Sequence[AgentJob], first_open_index: int | None) -> None:
        """Track the jobs of earlier turns with their current results, skipping those that have been deleted.

        `earlier_jobs[first_open_index:]` belong to an unanswered request. They count as jobs of the current request,
        so that none is submitted twice.
        """
        for index, job in enumerate(earlier_jobs):
            try:
                result = self._client.job(job.job_id).result(timeout=0)
            except SkillqError as error:
                if error.code != "JOB_NOT_FOUND":
                    raise
                continue
            self._results[job.job_id] = result
            self.jobs.append(msgspec.structs.replace(job, status=result.status))
            if first_open_index is None or index < first_open_index:
                self.first_current_index = len(self.jobs)

    def add_note(self, skill_name: str, text: str) -> bool:
        """Add `text` about a skill to the model's next prompts. Return False if they already contain it."""
        self._recorder.add_event("note", text, skill=skill_name)
        if (skill_name, text) in self._notes:
            return False
        self._notes.append((skill_name, text))
        return True

    def submit_job(self, manifest: Manifest, job_input: dict[str, Any], fingerprint: str) -> bool:
        """Submit a job, unless the current request has one for the same skill and input `fingerprint`.

        A rejected submission becomes a note for the model. Return whether there is a new job or a new rejection.
        """
        recorder = self._recorder
        masked_input = job_input
        if manifest.has_write_only_fields:
            input_node = SkillValidator(manifest).input_node
            masked_input = recorder.masker.mask_value(recorder.masker.mask_write_only_fields(job_input, input_node))
        if self._is_duplicate(manifest.name, fingerprint):
            self.add_note(
                manifest.name, "You have made that very call already, so it was not run again. Use its result."
            )
            return False
        try:
            job = self._client.submit(
                manifest.name,
                job_input,
                files=self._collect_input_files(job_input),
                context=self._context,
                request=recorder.masker.mask_text(recorder.request),
                rounds=recorder.rounds_since_submit,
                trace=recorder.trace_id,
            )
        except SkillqError as error:
            if error.code == "UNAVAILABLE":
                raise
            return self.add_note(manifest.name, f"It was refused: {error}")
        self.jobs.append(
            AgentJob(job_id=job.id, skill=manifest.name, input=masked_input, status="queued", fingerprint=fingerprint)
        )
        recorder.add_event("call", f"It calls {manifest.name}.", job_id=job.id, skill=manifest.name)
        return True

    def cancel_jobs(self, job_ids: list[str]) -> None:
        """Cancel those of `job_ids` that belong to this conversation."""
        for job in self.jobs:
            if job.job_id in job_ids:
                self._client.job(job.job_id).cancel()

    def wait_for_jobs(self, timeout_s: float) -> None:
        """Wait up to `timeout_s` until each job of the current request has finished or awaits an undecided approval."""
        deadline = time.monotonic() + timeout_s
        pending_approvals: dict[str, JobInfo] = {}
        for agent_job in self.list_unfinished_jobs():
            job = self._client.job(agent_job.job_id)
            while not (result := job.result(timeout=_POLL_INTERVAL_S)).final:
                undecided = [approval for approval in job.approvals() if not self._request_decision(approval)]
                pending_approvals |= {approval.job_id: approval for approval in undecided}
                if undecided or time.monotonic() >= deadline:
                    break
            self._results[agent_job.job_id] = result
            agent_job.status = result.status
        self.pending_approvals = list(pending_approvals.values())

    def detect_repeated_failure(self, first_index: int) -> bool:
        """Count the failures of `jobs[first_index:]`, the jobs of one round.

        Return True if none succeeded, and each skill has now failed with the same message in three rounds.
        """
        results = [self._results[job.job_id] for job in self.jobs[first_index:]]
        failures = {(result.skill, result.error.message) for result in results if result.error}
        self._failure_counts.update(failures)
        if not results or any(result.ok for result in results):
            return False
        return all(self._failure_counts[failure] >= _MAX_EQUAL_FAILURES for failure in failures)

    def format_results(self, max_chars: int) -> list[dict[str, Any]]:
        """Return the job results and the notes for a prompt.

        The results share `max_chars` characters. The inputs get a further quarter of that, and the notes twice that.
        """
        jobs = [job for job in self.jobs if job.job_id in self._results]
        input_texts = _truncate_to_budget([json.dumps(job.input, ensure_ascii=False) for job in jobs], max_chars // 4)
        result_texts = _truncate_to_budget(
            [tool_results.format_job_result(self._results[job.job_id]) for job in jobs], max_chars
        )
        note_texts = _truncate_to_budget([text for _, text in self._notes], 2 * max_chars)
        entries = [
            {"skill": job.skill, "input": input_text, "result": result_text}
            for job, input_text, result_text in zip(jobs, input_texts, result_texts, strict=True)
        ]
        for (skill_name, _), note_text in zip(self._notes, note_texts, strict=True):
            entries.append({"skill": skill_name, "note": note_text})
        return entries

    def _is_duplicate(self, skill_name: str, fingerprint: str) -> bool:
        """Return whether the current request has made this call. A retryable failure may be repeated once."""
        equal_jobs = [job for job in self.current_jobs if (job.skill, job.fingerprint) == (skill_name, fingerprint)]
        if len(equal_jobs) != 1:
            return bool(equal_jobs)
        result = self._results.get(equal_jobs[0].job_id)
        return not (result and result.error and result.error.retryable)

    def _request_decision(self, approval: JobInfo) -> bool:
        """Pass `approval` to the approver, and apply the decision. Return whether the job has been decided."""
        if self._approver is None:
            return False
        job = self._client.job(approval.job_id)
        is_approved = self._approver(approval, job.inspect().input)
        if is_approved is None:
            return False
        try:
            if is_approved:
                job.approve()
            else:
                job.reject()
        except SkillqError as error:
            if error.code not in ("FORBIDDEN", "CONFLICT"):
                raise
            return error.code == "CONFLICT"  # Another caller decided first.
        return True

    def _collect_input_files(self, job_input: dict[str, Any]) -> Files:
        """Return the user's files, and the output files of earlier jobs whose names occur in `job_input`."""
        input_json = json.dumps(job_input, ensure_ascii=False)
        job_ids_by_file_name = {
            file.name: job_id
            for job_id, result in self._results.items()
            for file in result.files
            if file.name in input_json
        }
        files = dict(self._files)
        for name, job_id in job_ids_by_file_name.items():
            files[name] = self._client.run_operation(self._client.service.read_file(job_id, name))
        return files


def _truncate_to_budget(texts: list[str], max_total_chars: int) -> list[str]:
    """Truncate the longest of `texts` to one length, so that all of them fit in about `max_total_chars`."""
    max_chars = max_total_chars
    remaining_chars = max_total_chars
    for index, length in enumerate(sorted(map(len, texts))):
        max_chars = max(remaining_chars // (len(texts) - index), _MIN_CHARS_PER_TEXT)
        if length > max_chars:
            break
        remaining_chars -= length
    return [
        text if len(text) <= max_chars else f"{text[:max_chars]}… [cut: {len(text):,} characters in all]"
        for text in texts
    ]
