"""`AnalyticsService`: the operations of `AnalyticsProtocol` on Redis, each authorized for one caller.

protocol.py documents the methods that have no docstring here.
"""

from collections.abc import Sequence
from datetime import datetime

import msgspec

from skillq.analytics import masked_jobs, replays, suggestions, traces, tuning
from skillq.auth import projects
from skillq.catalog import catalog_queries, overrides
from skillq.errors import SkillqError
from skillq.jobs import job_data, job_files, job_queries, result_waiter
from skillq.releases import history, pins, rollout
from skillq.results import Inspection, Result
from skillq.search import feedback
from skillq.search.feedback import LabelledRequest
from skillq.service import restrictions
from skillq.service.base import ServiceBase
from skillq.service.protocol import AnalyticsProtocol
from skillq.storage.operations import Operation

_MAX_LABELS_PER_CALL = 1000
_AGENT_EVENT_KINDS = ("request", "search", "choice", "call", "note", "answer")


class AnalyticsService(ServiceBase, AnalyticsProtocol):
    def inspect_job(self, job_id: str) -> Operation[Inspection]:
        job, masker = yield from self._run_if_visible(job_id, masked_jobs.read_masked_job(self._gateway, job_id))
        info = yield from job_queries.get_job_info(job_id)
        info.question = job.record.get("question")  # The record's copy is masked.
        context = yield from job_data.get_context(job_id)
        result_fields = {
            "job_id": job_id,
            "skill": job.record["skill"],
            "version": job.record["version"],
            "status": job.record["status"],
            "attempts": int(job.record.get("attempts", 0)),
        }
        result = msgspec.convert(result_fields | job.outcome, Result)
        result.progress = None if result.final else (yield from result_waiter.get_result(job_id)).progress
        input_files = list((yield from job_files.list_input_files(job_id)))
        return Inspection(
            info=info, result=result, input=job.input, context=masker.mask_value(context), files=input_files
        )

    def get_trace(self, trace_or_job_id: str) -> Operation[traces.Trace]:
        caller = self.caller
        trace = yield from traces.read_trace(self._gateway, trace_or_job_id, caller)
        if not caller.is_restricted:
            return trace
        hidden_ids = yield from restrictions.find_hidden_jobs(caller, self._gateway.catalog_cache, trace.frames)
        if hidden_ids:
            yield from restrictions.check_job_visible(caller, trace_or_job_id)
            # An agent's events can quote any job of the trace, so all of them are removed too.
            trace.frames = [
                event
                for event in trace.frames
                if event.kind not in _AGENT_EVENT_KINDS and event.job_id not in hidden_ids
            ]
            return trace
        visibilities = yield from restrictions.classify_jobs(caller, [trace_or_job_id])
        if visibilities[trace_or_job_id] is restrictions.Visibility.HIDDEN:
            raise result_waiter.make_not_found_error(trace_or_job_id)
        return trace

    def save_trace(self, trace_id: str, events: Sequence[traces.TraceEvent], succeeded: bool) -> Operation[None]:
        if self.caller.is_restricted:  # It must not overwrite a trace that it may not read.
            stored_events = (yield from traces.get_agent_trace(trace_id)).events
            catalog = self._gateway.catalog_cache
            if stored_events and (yield from restrictions.find_hidden_jobs(self.caller, catalog, stored_events)):
                raise SkillqError("CONFLICT", f"The trace id {trace_id} is taken.")
        yield from traces.save_agent_trace(trace_id, events, succeeded, self.caller)

    def replay_job(self, job_id: str, version: str, confirmed: bool, replay_id: str = "") -> Operation[str]:
        """Submit the job's input to `version`, and return the new job's id, which is `replay_id` if that is set."""
        return self._run_if_visible(
            job_id, replays.start_replay(self._gateway, job_id, version, confirmed, replay_id, self.caller)
        )

    def compare_replay(self, replay_id: str) -> Operation[replays.Replay]:
        replay = yield from self.inspect_job(replay_id)
        if not replay.info.replay_of or replay.info.parent_id:
            raise SkillqError("CONFLICT", f"Job {replay_id} is not a replay.")
        original = yield from self.inspect_job(replay.info.replay_of)
        # Masking can make different data look equal, so the unmasked results decide whether the data changed.
        unmasked_original = yield from result_waiter.get_result(original.info.job_id)
        unmasked_replay = yield from result_waiter.get_result(replay_id)
        has_data_changed = replay.result.final and unmasked_original.data != unmasked_replay.data
        return replays.compare_results(replay.input, original.result, replay.result, has_data_changed)

    def record_feedback(
        self, job_id: str, right: bool, should_be: str | None, note: str, request: str | None
    ) -> Operation[LabelledRequest]:
        job, masker = yield from self._run_if_visible(job_id, masked_jobs.read_masked_job(self._gateway, job_id))
        request = masker.mask_text(request or job.request).strip()
        if not request:
            raise SkillqError("INVALID_INPUT", f"request is required, because job {job_id} was submitted without one.")
        actual_skill = job.record["skill"]
        expected_skill = (yield from self._resolve_skill_name(should_be)) if should_be else None
        if expected_skill and (expected_skill == actual_skill) != right:
            message = f"right={right} contradicts should_be={expected_skill}, because the job ran {actual_skill}."
            raise SkillqError("INVALID_INPUT", message)
        correct_skill = actual_skill if right else expected_skill
        label = LabelledRequest(
            request=request,
            skills=[correct_skill] if correct_skill else [],
            wrong=[] if right else [actual_skill],
            by_person=True,
            note=masker.mask_text(note),
            job_id=job_id,
        )
        yield from feedback.save_feedback(job.record.get("project", self.caller.project), [label])
        return label

    def save_labels(self, pairs: Sequence[tuple[str, Sequence[str]]]) -> Operation[None]:
        if len(pairs) > _MAX_LABELS_PER_CALL:
            message = f"At most {_MAX_LABELS_PER_CALL:,} requests can be labelled in one call, got {len(pairs):,}."
            raise SkillqError("INVALID_INPUT", message)
        if not all(request.strip() and references for request, references in pairs):
            raise SkillqError(
                "INVALID_INPUT", "Each label requires a request that is not blank and at least one skill."
            )
        names_by_reference = {}
        for reference in {reference for _, references in pairs for reference in references}:
            names_by_reference[reference] = yield from self._resolve_skill_name(reference)
        labels = [
            LabelledRequest(request=request, skills=sorted({names_by_reference[reference] for reference in references}))
            for request, references in pairs
        ]
        yield from feedback.save_feedback(self.caller.project, labels)

    def list_labels(self) -> Operation[list[LabelledRequest]]:
        labels = yield from feedback.list_feedback(self.caller.project)
        if not self.caller.is_restricted:
            return labels
        allows_name = yield from restrictions.build_name_filter(self.caller, self._gateway.catalog_cache)
        return [label for label in labels if all(map(allows_name, [*label.skills, *label.wrong]))]

    def get_history(self, reference: str) -> Operation[history.History]:
        skill = yield from self._find_visible_skill(reference)
        return (yield from history.get_history(skill, self.caller))

    def list_pins(self, reference: str) -> Operation[list[pins.Pin]]:
        """Return the projects, workflows and schedules that pin a version of the skill."""
        name = yield from self._resolve_skill_name(reference)
        return (yield from pins.list_pins(name, self.caller))

    def roll_back(
        self, reference: str, to: str | None, reason: str, expected_version: str = ""
    ) -> Operation[rollout.Release]:
        """Withdraw the canary or the latest version. Naming it as `expected_version` makes a repeat harmless."""
        name = yield from self._authorize_release(reference)
        return (yield from rollout.roll_back(name, to, reason, expected_version, self.caller))

    def promote_canary(self, reference: str) -> Operation[rollout.Release]:
        name = yield from self._authorize_release(reference)
        return (yield from rollout.promote_canary(name, reference.partition("@")[2], self.caller))

    def list_suggestions(
        self, reference: str | None = None, project: str | None = None
    ) -> Operation[list[suggestions.Suggestion]]:
        project = self._resolve_project(project)
        if reference:
            names = [(yield from self._resolve_skill_name(reference))]
        else:
            visible_names = [skill.name for skill in (yield from self._list_visible_skills())]
            names = yield from tuning.list_called_skills(project, visible_names)
        labels = yield from feedback.list_feedback(project)
        relevant_suggestions = []
        for name in names:
            skill = yield from catalog_queries.find_manifest(name, project)
            skill = yield from overrides.apply_overrides(skill, project)
            status = yield from tuning.get_tuning_status(project, name)
            suggestion = yield from suggestions.build_suggestion(skill, status, labels)
            if reference or suggestion.flags or suggestion.changes:
                relevant_suggestions.append(suggestion)
        return relevant_suggestions

    def tune_skill(
        self,
        reference: str,
        project: str | None = None,
        reset: bool = False,
        expected_proposal: overrides.ManifestOverrides | None = None,
        last_change_at: datetime | None = None,
    ) -> Operation[suggestions.Suggestion]:
        """Apply the suggested overrides as an experiment or, with `reset`, undo all changes. Return the new state.

        `expected_proposal` and `last_change_at` are what the caller read. Raise CONFLICT if they no longer hold.
        """
        self.caller.require_permission("publish")
        project = self._resolve_project(project)
        (suggestion,) = yield from self.list_suggestions(reference, project)
        name = suggestion.skill
        if reset:
            yield from tuning.reset_tuning(project, name, last_change_at)
        elif any(
            change.verdict == "on probation" and change.edits == expected_proposal for change in suggestion.changes
        ):
            return suggestion  # The request is a repeat: its experiment is already running.
        elif suggestion.obstacle:
            raise SkillqError("CONFLICT", f"{name} cannot be changed now. {suggestion.obstacle}")
        elif expected_proposal not in (None, suggestion.proposal):
            raise SkillqError("CONFLICT", f"The proposal for {name} has changed. Nothing was applied. Read it again.")
        else:
            skill = yield from catalog_queries.find_manifest(name, project)
            status = yield from tuning.get_tuning_status(project, name)
            yield from tuning.start_experiment(
                project, name, skill.digest, status, suggestion.proposal, self.caller.display_name
            )
        (suggestion,) = yield from self.list_suggestions(name, project)
        return suggestion

    def _resolve_skill_name(self, reference: str) -> Operation[str]:
        return (yield from self._find_visible_skill(reference)).name

    def _resolve_project(self, project: str | None) -> str:
        """Return the normalized `project`, by default the caller's. Any other requires the admin permission."""
        if project is None or project.lower() == self.caller.project:
            return self.caller.project
        self.caller.require_permission("admin")
        return projects.normalize_project_name(project)
