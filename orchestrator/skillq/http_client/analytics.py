"""`HttpAnalyticsService`: the operations of `AnalyticsProtocol` as requests to `skillq serve`.

service/protocol.py documents the methods.
"""

from collections.abc import Sequence

from skillq.analytics.replays import Replay
from skillq.analytics.suggestions import Suggestion
from skillq.analytics.traces import Trace, TraceEvent
from skillq.api import analytics_endpoints as endpoints
from skillq.api import messages
from skillq.gateway.gateway import new_job_id
from skillq.http_client.endpoint_calls import call_endpoint, to_skill_segment
from skillq.releases.history import History
from skillq.releases.rollout import Release
from skillq.results import Inspection
from skillq.search.feedback import LabelledRequest
from skillq.service.arguments import MAX_TEXT_LENGTH
from skillq.service.protocol import AnalyticsProtocol
from skillq.storage.operations import Operation


class HttpAnalyticsService(AnalyticsProtocol):
    def inspect_job(self, job_id: str) -> Operation[Inspection]:
        return call_endpoint(endpoints.INSPECT_JOB, job_id)

    def get_trace(self, trace_or_job_id: str) -> Operation[Trace]:
        return call_endpoint(endpoints.GET_TRACE, trace_or_job_id)

    def save_trace(self, trace_id: str, events: Sequence[TraceEvent], succeeded: bool) -> Operation[None]:
        body = endpoints.TraceBody(frames=list(events), went_well=succeeded)
        yield from call_endpoint(endpoints.SAVE_TRACE, trace_id, body=body)

    def replay_job(self, job_id: str, version: str, confirmed: bool) -> Operation[str]:
        body = messages.ReplayBody(version=version, confirmed=confirmed, job_id=new_job_id())
        return (yield from call_endpoint(endpoints.REPLAY_JOB, job_id, body=body)).job_id or ""

    def compare_replay(self, replay_id: str) -> Operation[Replay]:
        return call_endpoint(endpoints.COMPARE_REPLAY, replay_id)

    def record_feedback(
        self, job_id: str, right: bool, should_be: str | None, note: str, request: str | None
    ) -> Operation[LabelledRequest]:
        body = messages.FeedbackBody(right=right, should_be=should_be, note=note, request=request)
        return call_endpoint(endpoints.RECORD_FEEDBACK, job_id, body=body)

    def save_labels(self, pairs: Sequence[tuple[str, Sequence[str]]]) -> Operation[None]:
        labels = [messages.LabelBody(request=request, skills=list(skills)) for request, skills in pairs]
        yield from call_endpoint(endpoints.SAVE_LABELS, body=messages.LabelBatchBody(pairs=labels))

    def list_labels(self) -> Operation[list[LabelledRequest]]:
        return call_endpoint(endpoints.LIST_LABELS)

    def get_history(self, reference: str) -> Operation[History]:
        return call_endpoint(endpoints.GET_HISTORY, to_skill_segment(reference))

    def roll_back(self, reference: str, to: str | None, reason: str) -> Operation[Release]:
        # The request names the version to withdraw, so that repeating it cannot roll back twice.
        history = yield from self.get_history(reference)
        latest_version = next(entry.version for entry in history.versions if entry.state == "latest")
        expected_version = history.canary.version if history.canary else latest_version
        body = messages.RollbackBody(to=to, reason=reason[:MAX_TEXT_LENGTH], expect=expected_version)
        return (yield from call_endpoint(endpoints.ROLL_BACK, to_skill_segment(reference), body=body))

    def promote_canary(self, reference: str) -> Operation[Release]:
        return call_endpoint(endpoints.PROMOTE_CANARY, to_skill_segment(reference))

    def list_suggestions(self, reference: str | None = None, project: str | None = None) -> Operation[list[Suggestion]]:
        query = messages.SuggestionParams(skill=reference, project=project)
        return call_endpoint(endpoints.LIST_SUGGESTIONS, query=query)

    def tune_skill(self, reference: str, project: str | None = None, reset: bool = False) -> Operation[Suggestion]:
        name = to_skill_segment(reference)
        if reset:
            return call_endpoint(endpoints.RESET_TUNING, name, query=messages.TuningResetParams(project=project))
        return call_endpoint(endpoints.APPLY_TUNING, name, query=messages.ProjectParams(project=project))
