"""Record the trace events of one agent turn, and store them with their secret values masked."""

import uuid
from datetime import UTC, datetime
from typing import Any

from skillq.agent.memory import AgentJob
from skillq.analytics.traces import MAX_AGENT_EVENTS, TraceEvent
from skillq.client.sync_client import Client
from skillq.gateway.masking import ValueMasker
from skillq.text import sanitize_text


class TraceRecorder:
    def __init__(self, request: str) -> None:
        self.trace_id = str(uuid.uuid4())
        self.request = request
        self.masker = ValueMasker()
        """Collects the `writeOnly` values of each input. The request and the model's text may contain them too."""
        self.rounds_since_submit = 0
        """The number of skill selections since a job was last submitted."""
        self._events: list[TraceEvent] = []

    def add_event(self, kind: str, summary: str, job_id: str | None = None, skill: str = "", **details: Any) -> None:
        """Append an event with the current time. Empty `details` are omitted."""
        event = TraceEvent(
            at=datetime.now(UTC),
            kind=kind,
            summary=sanitize_text(summary),
            details={name: value for name, value in details.items() if value},
            job_id=job_id,
            skill=skill,
        )
        self._events.append(event)

    def save_trace(self, client: Client, is_answered: bool, jobs: list[AgentJob]) -> None:
        """Store the trace. If `is_answered`, also store the skills of the successful `jobs` as search feedback."""
        events = self._events
        if len(events) > MAX_AGENT_EVENTS:
            events = [*events[: MAX_AGENT_EVENTS - 1], events[-1]]  # The last event is the answer.
        for event in events:
            event.summary = self.masker.mask_text(event.summary)
            event.details = self.masker.mask_value(event.details)
        client.run_operation(client.service.analytics.save_trace(self.trace_id, events, is_answered))
        successful_skills = {job.skill for job in jobs if job.status == "success"}
        if is_answered and successful_skills:
            client.confirm(self.masker.mask_text(self.request), *successful_skills)
