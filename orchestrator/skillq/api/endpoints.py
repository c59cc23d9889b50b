"""The HTTP endpoints for jobs, files, the catalog, schedules, notes and the audit log.

Each is declared once: the server builds its route and its OpenAPI entry from the declaration, and the HTTP client
builds its request from it. analytics_endpoints.py declares the endpoints that most clients never call.
"""

from skillq.api import messages
from skillq.api.http_endpoint import BINARY_MEDIA_TYPE, EVENT_STREAM_MEDIA_TYPE, HttpEndpoint, return_true
from skillq.auth.audit_log import AuditEntry, DailyUsage
from skillq.catalog.manifest import Manifest
from skillq.jobs.blockers import BlockerExplanation
from skillq.releases.publishing import PublishReport
from skillq.results import JobInfo, Result, Schedule, StepInfo

# Submitting jobs

SUBMIT_JOB = HttpEndpoint(
    operation_id="submit",
    method="POST",
    path="/v1/jobs",
    description=(
        "Submit a job, and optionally wait for it. A failed job has status 200; only a refused request has "
        "an error status."
    ),
    query=messages.WaitParams,
    body=messages.SubmitJobBody,
    response=Result,
)
SUBMIT_BATCH = HttpEndpoint(
    operation_id="submit_batch",
    method="POST",
    path="/v1/batches",
    description="Submit one job for each input. A refused input has an error result at its index.",
    query=messages.WaitParams,
    body=messages.SubmitBatchBody,
    response=messages.ResultsResponse,
)
UPLOAD_FILE = HttpEndpoint(
    operation_id="upload_file",
    method="POST",
    path="/v1/files",
    description="Upload the body as a file. Use the returned id in a job's `files` within an hour.",
    body=messages.StreamedBody,
    response=messages.UploadResponse,
)
FIND_JOB_BY_CONTENT_KEY = HttpEndpoint(
    operation_id="read_content_key",
    method="GET",
    path="/v1/content-keys/{key:path}",
    description="Return the `job_id` that was submitted with this content key, or null.",
    response=dict[str, str | None],
)

# Reading jobs

LIST_JOBS = HttpEndpoint(
    operation_id="list_jobs",
    method="GET",
    path="/v1/jobs",
    description="List jobs, latest change first. If few jobs match, a page can be short and still have a cursor.",
    query=messages.JobListParams,
    response=messages.JobPage,
)
GET_RESULT = HttpEndpoint(
    operation_id="read_job",
    method="GET",
    path="/v1/jobs/{job_id}",
    description="Return the job's result, or its current state if it has not ended.",
    query=messages.WaitParams,
    response=Result,
    operation=lambda service, request: service.wait_for_result(request.path["job_id"], request.query.timeout_s),
)
GET_RESULTS = HttpEndpoint(
    operation_id="read_results",
    method="POST",
    path="/v1/results",
    description="Wait for the first job, and return the state of each. The list ends early if results are large.",
    query=messages.WaitParams,
    body=messages.JobIdsBody,
    response=messages.ResultsResponse,
)
FOLLOW_JOB = HttpEndpoint(
    operation_id="follow_job",
    method="GET",
    path="/v1/jobs/{job_id}/events",
    description=(
        "Stream server-sent events: `progress` at each change, then `result`. The data of each has the shape "
        "of a result."
    ),
    response=bytes,
    media_type=EVENT_STREAM_MEDIA_TYPE,
)
GET_JOB_INFO = HttpEndpoint(
    operation_id="read_info",
    method="GET",
    path="/v1/jobs/{job_id}/info",
    description="Return the job's status and metadata, without its input or result.",
    response=JobInfo,
    operation=lambda service, request: service.get_job_info(request.path["job_id"]),
)
LIST_STEPS = HttpEndpoint(
    operation_id="read_steps",
    method="GET",
    path="/v1/jobs/{job_id}/steps",
    description="List the steps of a workflow that have started.",
    response=list[StepInfo],
    operation=lambda service, request: service.list_steps(request.path["job_id"]),
)
LIST_JOB_APPROVALS = HttpEndpoint(
    operation_id="read_approvals",
    method="GET",
    path="/v1/jobs/{job_id}/approvals",
    description="List the pending approval requests of this job and its descendants.",
    response=list[JobInfo],
    operation=lambda service, request: service.list_job_approvals(request.path["job_id"]),
)
LIST_BLOCKERS = HttpEndpoint(
    operation_id="read_obstacles",
    method="GET",
    path="/v1/jobs/{job_id}/obstacles",
    description="List the reasons why the job cannot start.",
    response=list[BlockerExplanation],
    operation=lambda service, request: service.list_blockers(request.path["job_id"]),
)
DOWNLOAD_OUTPUT_FILE = HttpEndpoint(
    operation_id="download_file",
    method="GET",
    path="/v1/jobs/{job_id}/files/{name:path}",
    description="Download an output file of the job.",
    response=bytes,
    media_type=BINARY_MEDIA_TYPE,
)
DOWNLOAD_INPUT_FILE = HttpEndpoint(
    operation_id="download_given_file",
    method="GET",
    path="/v1/jobs/{job_id}/given/{name:path}",
    description="Download an input file of the job.",
    response=bytes,
    media_type=BINARY_MEDIA_TYPE,
)

# Controlling jobs

CANCEL_JOB = HttpEndpoint(
    operation_id="cancel_job",
    method="POST",
    path="/v1/jobs/{job_id}/cancel",
    description="Cancel the job, and return its state. A job that has already ended keeps its result.",
    body=messages.DecisionBody,
    response=Result,
)
APPROVE_JOB = HttpEndpoint(
    operation_id="approve_job",
    method="POST",
    path="/v1/jobs/{job_id}/approve",
    description="Approve the job, and return its state. Requires the approve permission.",
    body=messages.DecisionBody,
    response=Result,
)
REJECT_JOB = HttpEndpoint(
    operation_id="reject_job",
    method="POST",
    path="/v1/jobs/{job_id}/reject",
    description="Reject the job, and return its state. Requires the approve permission.",
    body=messages.DecisionBody,
    response=Result,
)
DECIDE_JOBS = HttpEndpoint(
    operation_id="decide",
    method="POST",
    path="/v1/decisions",
    description=(
        "Cancel, approve or reject several jobs. Returns for each 1 if it changed, 0 if the decision no "
        "longer applies, and -1 if it does not exist."
    ),
    body=messages.BatchDecisionBody,
    response=list[int],
)
RETRY_JOB = HttpEndpoint(
    operation_id="retry_job",
    method="POST",
    path="/v1/jobs/{job_id}/retry",
    description="Submit the request of a failed or cancelled job again, and return the new job.",
    query=messages.WaitParams,
    response=Result,
)
RETRY_MATCHING_JOBS = HttpEndpoint(
    operation_id="retry_jobs",
    method="POST",
    path="/v1/retries",
    description="Retry the failed jobs that match. Maps each old job id to the new job or to the error.",
    body=messages.JobFilterParams,
    response=dict[str, Result],
)

# The catalog

LIST_SKILLS = HttpEndpoint(
    operation_id="list_skills",
    method="GET",
    path="/v1/skills",
    description="List the skills that the token may use.",
    response=list[Manifest],
    operation=lambda service, _: service.list_skills(),
)
SEARCH_SKILLS = HttpEndpoint(
    operation_id="search_skills",
    method="GET",
    path="/v1/search",
    description="Search for skills. Returns the skills and their domains, best first.",
    query=messages.SearchParams,
    response=messages.SearchResponse,
)
GET_SKILL = HttpEndpoint(
    operation_id="read_skill",
    method="GET",
    path="/v1/skills/{name}",
    description="Return the skill's manifest, with its description and schemas.",
    response=Manifest,
    operation=lambda service, request: service.get_skill(request.path["name"]),
)
GET_INSTRUCTIONS = HttpEndpoint(
    operation_id="read_instructions",
    method="GET",
    path="/v1/skills/{name}/instructions",
    description="Return the skill's SKILL.md without its front matter.",
    response=str,
    operation=lambda service, request: service.get_instructions(request.path["name"]),
)
LIST_RESOURCES = HttpEndpoint(
    operation_id="list_resources",
    method="GET",
    path="/v1/skills/{name}/resources",
    description="List the paths of the skill's files.",
    response=list[str],
    operation=lambda service, request: service.list_resources(request.path["name"]),
)
DOWNLOAD_RESOURCE = HttpEndpoint(
    operation_id="download_resource",
    method="GET",
    path="/v1/skills/{name}/resources/{path:path}",
    description="Download one of the skill's files.",
    response=bytes,
    media_type=BINARY_MEDIA_TYPE,
)
PUBLISH_SKILLS = HttpEndpoint(
    operation_id="publish_skills",
    method="POST",
    path="/v1/skills",
    description="Publish the skills in the body, a zip file. Requires the publish permission.",
    query=messages.PublishParams,
    body=bytes,
    response=PublishReport,
)
PUBLISH_JOB = HttpEndpoint(
    operation_id="publish_workflow",
    method="POST",
    path="/v1/jobs/{job_id}/publish",
    description="Publish the ad-hoc workflow that this job ran successfully.",
    response=PublishReport,
)
REMOVE_SKILL = HttpEndpoint(
    operation_id="remove_skill",
    method="DELETE",
    path="/v1/skills/{name}",
    description="Remove a skill that this project published. NAME@VERSION removes only that version.",
    response=str,
    operation=lambda service, request: service.remove_skill(request.path["name"]),
)

# Schedules

LIST_SCHEDULES = HttpEndpoint(
    operation_id="list_schedules",
    method="GET",
    path="/v1/schedules",
    description="List the schedules, soonest first.",
    response=list[Schedule],
    operation=lambda service, _: service.list_schedules(),
)
SET_SCHEDULE = HttpEndpoint(
    operation_id="set_schedule",
    method="PUT",
    path="/v1/schedules/{name:path}",
    description=(
        "Create or replace a schedule. Its jobs have this token's permissions and limits, and stop when the "
        "token expires or is revoked."
    ),
    body=messages.ScheduleBody,
    response=Schedule,
)
DELETE_SCHEDULE = HttpEndpoint(
    operation_id="remove_schedule",
    method="DELETE",
    path="/v1/schedules/{name:path}",
    description="Delete a schedule. Returns false if it did not exist.",
    response=bool,
    operation=lambda service, request: service.delete_schedule(request.path["name"]),
)

# Notes, the audit log and usage

READ_NOTE = HttpEndpoint(
    operation_id="read_note",
    method="GET",
    path="/v1/notes/{key:path}",
    description="Read a note, and reset its time to live. The agent stores conversations and preferences as notes.",
    query=messages.NoteTtlParams,
    response=messages.NoteBody,
)
WRITE_NOTE = HttpEndpoint(
    operation_id="write_note",
    method="PUT",
    path="/v1/notes/{key:path}",
    description="Create, replace or delete a note.",
    query=messages.NoteTtlParams,
    body=messages.NoteBody,
    response=bool,
    operation=lambda service, request: return_true(
        service.write_note(request.path["key"], request.body.value, request.query.keep_s)
    ),
)
LIST_AUDIT_ENTRIES = HttpEndpoint(
    operation_id="read_audit",
    method="GET",
    path="/v1/audit",
    description="List audit entries, latest first.",
    query=messages.AuditParams,
    response=list[AuditEntry],
    operation=lambda service, request: service.list_audit_entries(
        request.query.project, request.query.kind, request.query.limit, request.query.until
    ),
)
GET_USAGE = HttpEndpoint(
    operation_id="read_usage",
    method="GET",
    path="/v1/usage",
    description="Return the usage for each day, latest first.",
    query=messages.UsageParams,
    response=list[DailyUsage],
    operation=lambda service, request: service.get_usage(request.query.project, request.query.days),
)
