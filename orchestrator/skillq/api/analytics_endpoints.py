"""The HTTP endpoints for traces, replays, feedback, releases, tuning, metrics and the console.

They are apart from endpoints.py because their types are slow to import and most clients never call them. For the same
reason, the two request types that depend on those modules are defined here and not in messages.py.
"""

from typing import Annotated

from msgspec import Meta

from skillq.analytics.replays import Replay
from skillq.analytics.suggestions import Suggestion
from skillq.analytics.traces import MAX_AGENT_EVENTS, Trace, TraceEvent
from skillq.api import messages
from skillq.api.http_endpoint import HttpEndpoint, return_true
from skillq.monitoring.overview import MAX_METRIC_SAMPLES, DomainStatus, Overview
from skillq.releases.history import History
from skillq.releases.pins import Pin
from skillq.releases.rollout import Release
from skillq.results import Inspection, Result
from skillq.search.feedback import LabelledRequest
from skillq.service.monitoring import CatalogPage, ReleasePermission, TokenInfo
from skillq.workflows.visualization import Graph


class TraceBody(messages.RequestMessage, kw_only=True):
    frames: Annotated[list[TraceEvent], Meta(max_length=MAX_AGENT_EVENTS)]
    went_well: Annotated[bool, Meta(description="If false, the trace is retained as long as failed jobs")] = True


class OverviewParams(messages.RequestMessage, kw_only=True):
    pulses: Annotated[
        int, Meta(ge=1, le=MAX_METRIC_SAMPLES, description="The number of metric samples, about 5 s apart")
    ] = 120


# Traces and replays

INSPECT_JOB = HttpEndpoint(
    operation_id="inspect_job",
    method="GET",
    path="/v1/jobs/{job_id}/inspection",
    description="Return the job's state, input and result, with the values of writeOnly fields masked.",
    response=Inspection,
    operation=lambda service, request: service.analytics.inspect_job(request.path["job_id"]),
)
GET_TRACE = HttpEndpoint(
    operation_id="read_trace",
    method="GET",
    path="/v1/traces/{job_id}",
    description="Return a trace, by its own id or by the id of any job in it.",
    response=Trace,
    operation=lambda service, request: service.analytics.get_trace(request.path["job_id"]),
)
SAVE_TRACE = HttpEndpoint(
    operation_id="keep_trace",
    method="PUT",
    path="/v1/traces/{job_id}",
    description="Store the events of an agent's turn. The jobs that the events name become part of the trace.",
    body=TraceBody,
    response=bool,
    operation=lambda service, request: return_true(
        service.analytics.save_trace(request.path["job_id"], request.body.frames, request.body.went_well)
    ),
)
REPLAY_JOB = HttpEndpoint(
    operation_id="replay_job",
    method="POST",
    path="/v1/jobs/{job_id}/replay",
    description=(
        "Run the job's input again as a new job. A CONFLICT with `needs_confirmation` explains why a person "
        "should confirm first."
    ),
    query=messages.WaitParams,
    body=messages.ReplayBody,
    response=Result,
)
COMPARE_REPLAY = HttpEndpoint(
    operation_id="compare_replay",
    method="GET",
    path="/v1/jobs/{job_id}/comparison",
    description="Compare this replay with the job that it repeats.",
    response=Replay,
    operation=lambda service, request: service.analytics.compare_replay(request.path["job_id"]),
)

# Feedback

RECORD_FEEDBACK = HttpEndpoint(
    operation_id="send_feedback",
    method="POST",
    path="/v1/jobs/{job_id}/feedback",
    description="Record whether the job ran the correct skill for its request.",
    body=messages.FeedbackBody,
    response=LabelledRequest,
    operation=lambda service, request: service.analytics.record_feedback(
        request.path["job_id"], request.body.right, request.body.should_be, request.body.note, request.body.request
    ),
)
SAVE_LABELS = HttpEndpoint(
    operation_id="confirm_pairs",
    method="POST",
    path="/v1/lessons",
    description="Record requests with their correct skills. They improve this project's search.",
    body=messages.LabelBatchBody,
    response=bool,
    operation=lambda service, request: return_true(
        service.analytics.save_labels([(label.request, label.skills) for label in request.body.pairs])
    ),
)
LIST_LABELS = HttpEndpoint(
    operation_id="list_lessons",
    method="GET",
    path="/v1/lessons",
    description="List this project's feedback and labelled requests.",
    response=list[LabelledRequest],
    operation=lambda service, _: service.analytics.list_labels(),
)

# Releases

GET_HISTORY = HttpEndpoint(
    operation_id="read_history",
    method="GET",
    path="/v1/skills/{name}/history",
    description="Return the skill's versions with their statistics, its canary and its release events.",
    response=History,
    operation=lambda service, request: service.analytics.get_history(request.path["name"]),
)
LIST_PINS = HttpEndpoint(
    operation_id="list_pins",
    method="GET",
    path="/v1/skills/{name}/pins",
    description="List the projects, workflows and schedules that pin a version of the skill.",
    response=list[Pin],
    operation=lambda service, request: service.analytics.list_pins(request.path["name"]),
)
ROLL_BACK = HttpEndpoint(
    operation_id="roll_back",
    method="POST",
    path="/v1/skills/{name}/rollback",
    description="Withdraw the canary, or else the latest version, of a skill that this project published.",
    body=messages.RollbackBody,
    response=Release,
    operation=lambda service, request: service.analytics.roll_back(
        request.path["name"], request.body.to, request.body.reason, request.body.expect
    ),
)
PROMOTE_CANARY = HttpEndpoint(
    operation_id="promote",
    method="POST",
    path="/v1/skills/{name}/promote",
    description="Make the canary the latest version. With `NAME@VERSION`, the canary must be that version.",
    response=Release,
    operation=lambda service, request: service.analytics.promote_canary(request.path["name"]),
)
GET_RELEASE_PERMISSION = HttpEndpoint(
    operation_id="read_control",
    method="GET",
    path="/v1/skills/{name}/control",
    description="Return whether this token may promote the skill and roll it back.",
    response=ReleasePermission,
    operation=lambda service, request: service.monitoring.get_release_permission(request.path["name"]),
)

# Tuning

LIST_SUGGESTIONS = HttpEndpoint(
    operation_id="list_suggestions",
    method="GET",
    path="/v1/suggestions",
    description="List tuning suggestions, which are derived from this project's own calls.",
    query=messages.SuggestionParams,
    response=list[Suggestion],
    operation=lambda service, request: service.analytics.list_suggestions(request.query.skill, request.query.project),
)
APPLY_TUNING = HttpEndpoint(
    operation_id="tune",
    method="POST",
    path="/v1/skills/{name}/tuning",
    description="Apply the proposal for this project, as an experiment. Requires the publish permission.",
    query=messages.ProjectParams,
    body=messages.TuningBody,
    response=Suggestion,
    operation=lambda service, request: service.analytics.tune_skill(
        request.path["name"], request.query.project, expected_proposal=request.body.proposal
    ),
)
RESET_TUNING = HttpEndpoint(
    operation_id="untune",
    method="DELETE",
    path="/v1/skills/{name}/tuning",
    description="Undo every tuning change that was applied. Requires the publish permission.",
    query=messages.TuningResetParams,
    response=Suggestion,
    operation=lambda service, request: service.analytics.tune_skill(
        request.path["name"], request.query.project, reset=True, last_change_at=request.query.last_change_at
    ),
)

# Metrics and the console

GET_METRICS = HttpEndpoint(
    operation_id="read_metrics",
    method="GET",
    path="/metrics",
    description="Return Prometheus metrics. They cover the whole cluster, so scraping one server is enough.",
    response=bytes,
    media_type="text/plain",
)
GET_TOKEN_INFO = HttpEndpoint(
    operation_id="read_me",
    method="GET",
    path="/v1/me",
    description="Return the token's project, name and permissions.",
    response=TokenInfo,
)
GET_OVERVIEW = HttpEndpoint(
    operation_id="read_overview",
    method="GET",
    path="/v1/overview",
    description=(
        "Return the state of the domains that the token may use. Only an admin sees workers and other "
        "projects' job counts."
    ),
    query=OverviewParams,
    response=Overview,
    operation=lambda service, request: service.monitoring.get_overview(request.query.pulses),
)
GET_DOMAIN_STATUS = HttpEndpoint(
    operation_id="read_domain",
    method="GET",
    path="/v1/domains/{name}",
    description="Return one domain's backlog and worker count.",
    response=DomainStatus,
    operation=lambda service, request: service.monitoring.get_domain_status(request.path["name"]),
)
GET_CATALOG_PAGE = HttpEndpoint(
    operation_id="browse_catalog",
    method="GET",
    path="/v1/catalog",
    description="Return a page of the skills that the token may use, without their schemas.",
    query=messages.CatalogParams,
    response=CatalogPage,
    operation=lambda service, request: service.monitoring.get_catalog_page(
        request.query.q, request.query.domain, request.query.offset, request.query.limit
    ),
)
LIST_APPROVALS = HttpEndpoint(
    operation_id="list_approvals",
    method="GET",
    path="/v1/approvals",
    description=(
        "List the jobs with a pending approval request of their own, oldest first. A page can be short and "
        "still have a cursor."
    ),
    query=messages.ApprovalListParams,
    response=messages.JobPage,
)
GET_SKILL_GRAPH = HttpEndpoint(
    operation_id="read_graph",
    method="GET",
    path="/v1/skills/{name}/graph",
    description="Return a workflow's step graph. It is empty for any other skill.",
    response=Graph,
    operation=lambda service, request: service.monitoring.get_skill_graph(request.path["name"]),
)
GET_JOB_GRAPH = HttpEndpoint(
    operation_id="read_job_graph",
    method="GET",
    path="/v1/jobs/{job_id}/graph",
    description="Return the step graph of the version that this job runs.",
    response=Graph,
    operation=lambda service, request: service.monitoring.get_job_graph(request.path["job_id"]),
)
