"""The handlers for jobs and their files. api/endpoints.py declares and describes the endpoints."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.responses import Response, StreamingResponse

from skillq.api import endpoints, messages
from skillq.api.http_endpoint import EVENT_STREAM_MEDIA_TYPE
from skillq.api.messages import DecisionBody, JobPage, ResultsResponse, WaitParams
from skillq.errors import SkillqError
from skillq.gateway.gateway import SubmitOutcome
from skillq.jobs import job_queries
from skillq.jobs.control import Decision
from skillq.jobs.result_waiter import make_not_found_error
from skillq.limits import MB
from skillq.results import Result
from skillq.server import responses, uploads
from skillq.server.routing import HandlerTable, RequestContext
from skillq.service import JobRequest, job_actions
from skillq.storage.retry import Deadline

_KEEP_ALIVE_INTERVAL_S = 15
_PAGE_TIMEOUT_S = 0.08
"""A listing returns a short page after this time, so that a rare filter cannot occupy Redis for long."""
_MAX_BATCH_RESULT_BYTES = 64 * MB

handlers = HandlerTable()


@handlers.register_for(endpoints.SUBMIT_JOB)
async def submit_job(context: RequestContext[WaitParams, messages.SubmitJobBody]) -> Result:
    body = context.body
    if bool(body.skill) == (body.workflow is not None):
        message = 'The body must have either skill, as in {"skill": "text.count", "input": {…}}, or workflow.'
        raise SkillqError("INVALID_INPUT", message)
    options = messages.extract_job_options(body)
    if (idempotency_key := context.http_request.headers.get("idempotency-key")) is not None:
        options["idempotency_key"] = idempotency_key
    if body.files:
        options["files"] = await uploads.resolve_input_files(context, body.files)
    request = JobRequest(
        skill=body.skill,
        input=body.input,
        options=options,
        job_id=body.job_id,
        is_script=body.is_script,
        definition=body.workflow,
    )
    result = await context.run_operation(context.service.run_job(request, context.query.timeout_s))
    if upload_ids := [file.id for file in body.files.values() if file.id]:
        with contextlib.suppress(SkillqError):  # The job was accepted, and the uploads expire anyway.
            await context.run_operation(context.service.uploads.release_uploads(upload_ids))
    return result


@handlers.register_for(endpoints.SUBMIT_BATCH)
async def submit_batch(context: RequestContext[WaitParams, messages.SubmitBatchBody]) -> ResultsResponse:
    body = context.body
    if body.job_ids and not len(body.inputs) == len(body.job_ids) == len(set(body.job_ids)):
        raise SkillqError("INVALID_INPUT", f"job_ids must have {len(body.inputs):,} distinct ids, one for each input.")
    deadline = Deadline(context.query.timeout_s)
    request = JobRequest(skill=body.skill, options=messages.extract_job_options(body))
    outcomes = await context.run_operation(context.service.submit_batch(request, body.inputs, body.job_ids))
    errors = [outcome for outcome in outcomes if isinstance(outcome, SkillqError)]
    if len(errors) == len(outcomes) and all(error.code == "RATE_LIMITED" for error in errors):
        await context.record_refusals(errors[1:], body.skill)  # The route records the one that is raised.
        raise errors[0]
    await context.record_refusals(errors, body.skill)
    job_ids = [outcome for outcome in outcomes if isinstance(outcome, str)]
    results = await _wait_for_jobs(context, job_ids, deadline) if context.query.wait else {}
    return ResultsResponse([results.get(outcome) or _to_result(body.skill, outcome) for outcome in outcomes])


@handlers.register_for(endpoints.UPLOAD_FILE)
async def upload_file(context: RequestContext[None, messages.StreamedBody]) -> messages.UploadResponse:
    if context.http_request.headers.get("content-type", "").startswith("multipart/"):
        raise SkillqError("INVALID_INPUT", "The body must be the file's content, not a form: curl --data-binary @FILE.")
    content = await uploads.receive_content(context)
    file = await context.run_operation(context.service.uploads.save_upload(content))
    return messages.UploadResponse(id=file.sha256, size=file.size)


@handlers.register_for(endpoints.FIND_JOB_BY_CONTENT_KEY)
async def find_job_by_content_key(context: RequestContext[None, None]) -> dict[str, str | None]:
    return {"job_id": await context.run_operation(context.service.find_job_by_content_key(context.path["key"]))}


@handlers.register_for(endpoints.LIST_JOBS)
async def list_jobs(context: RequestContext[messages.JobListParams, None]) -> JobPage:
    query = context.query
    where = _to_job_filter(query)
    if query.cursor is not None:
        where["until"] = job_queries.parse_microseconds(query.cursor)
    jobs, next_until = await context.run_operation(context.service.list_job_page(where, query.limit, _PAGE_TIMEOUT_S))
    return JobPage(jobs=jobs, cursor=str(job_queries.to_microseconds(next_until)) if next_until else None)


@handlers.register_for(endpoints.GET_RESULTS)
async def get_results(context: RequestContext[WaitParams, messages.JobIdsBody]) -> ResultsResponse:
    results = await context.run_operation(context.service.get_results(context.body.job_ids, context.query.timeout_s))
    missing_ids = [result.job_id or "" for result in results if result.version is None]
    await context.record_refusals(map(make_not_found_error, missing_ids))
    return ResultsResponse(results)


@handlers.register_for(endpoints.FOLLOW_JOB)
async def follow_job(context: RequestContext[None, None]) -> Response:
    job_id = context.path["job_id"]
    await context.run_operation(context.service.get_job_info(job_id))  # Raise before the status line is sent.
    headers = responses.SECURITY_HEADERS | {"x-accel-buffering": "no"}
    return StreamingResponse(_iter_job_events(context, job_id), 200, headers, EVENT_STREAM_MEDIA_TYPE)


@handlers.register_for(endpoints.DOWNLOAD_OUTPUT_FILE)
async def download_output_file(context: RequestContext[None, None]) -> Response:
    return await _download_job_file(context, is_input=False)


@handlers.register_for(endpoints.DOWNLOAD_INPUT_FILE)
async def download_input_file(context: RequestContext[None, None]) -> Response:
    return await _download_job_file(context, is_input=True)


@handlers.register_for(endpoints.CANCEL_JOB)
async def cancel_job(context: RequestContext[None, DecisionBody]) -> Result:
    return await _decide_job(context, "cancel")


@handlers.register_for(endpoints.APPROVE_JOB)
async def approve_job(context: RequestContext[None, DecisionBody]) -> Result:
    return await _decide_job(context, "approve")


@handlers.register_for(endpoints.REJECT_JOB)
async def reject_job(context: RequestContext[None, DecisionBody]) -> Result:
    return await _decide_job(context, "reject")


@handlers.register_for(endpoints.DECIDE_JOBS)
async def decide_jobs(context: RequestContext[None, messages.BatchDecisionBody]) -> list[int]:
    body = context.body
    outcomes = await context.run_operation(
        context.service.decide_jobs(body.decision, body.job_ids, body.by, body.reason, body.nonce, body.asked_at)
    )
    errors = []
    for job_id, outcome in zip(body.job_ids, outcomes, strict=True):
        if outcome == job_actions.JOB_MISSING:
            errors.append(make_not_found_error(job_id))
        elif outcome == job_actions.JOB_UNCHANGED and body.decision != "cancel":
            errors.append(SkillqError("CONFLICT", f"Job {job_id} is not waiting for approval."))
    await context.record_refusals(errors)
    return outcomes


@handlers.register_for(endpoints.RETRY_JOB)
async def retry_job(context: RequestContext[WaitParams, None]) -> Result:
    new_job_id = await context.run_operation(context.service.retry_job(context.path["job_id"]))
    return await context.run_operation(context.service.wait_for_result(new_job_id, context.query.timeout_s))


@handlers.register_for(endpoints.RETRY_MATCHING_JOBS)
async def retry_matching_jobs(context: RequestContext[None, messages.JobFilterParams]) -> dict[str, Result]:
    body = context.body
    outcomes = await context.run_operation(context.service.retry_matching(_to_job_filter(body), body.limit))
    await context.record_refusals(outcomes.values())
    return {old_job_id: _to_result("", outcome) for old_job_id, outcome in outcomes.items()}


async def _wait_for_jobs(
    context: RequestContext[Any, Any], job_ids: list[str], deadline: Deadline
) -> dict[SubmitOutcome, Result]:
    """Return the states of `job_ids` when all have ended, `deadline` expires, or the results are too large."""
    results: dict[SubmitOutcome, Result] = {}
    result_bytes = 0
    while job_ids:
        timeout_s = deadline.get_remaining_s(messages.MAX_WAIT_S)
        page = await context.run_operation(context.service.get_results(job_ids, timeout_s))
        results.update(zip(job_ids, page, strict=False))
        result_bytes += sum(len(msgspec.json.encode(result)) for result in page if result.final)
        if not timeout_s or result_bytes > _MAX_BATCH_RESULT_BYTES:
            break
        job_ids = [job_id for job_id in job_ids if job_id not in results or not results[job_id].final]
    return results


async def _download_job_file(context: RequestContext[None, None], *, is_input: bool) -> Response:
    name = context.path["name"]
    content = await context.run_operation(context.service.read_file(context.path["job_id"], name, is_input=is_input))
    return await responses.build_download_response(name, content)


async def _decide_job(context: RequestContext[None, DecisionBody], decision: Decision) -> Result:
    """Apply `decision` to the job in the request's path, and return the job's state afterwards."""
    job_id = context.path["job_id"]
    body = context.body
    (outcome,) = await context.run_operation(
        context.service.decide_jobs(decision, [job_id], body.by, body.reason, body.nonce, body.asked_at)
    )
    if decision != "cancel":
        await context.run_operation(job_actions.check_decided(context.service, job_id, outcome))
    return await context.run_operation(context.service.wait_for_result(job_id, 0))


def _to_job_filter(params: messages.JobFilterParams) -> Any:
    return {name: getattr(params, name) for name in job_queries.JobFilter.__optional_keys__}


def _to_result(skill: str, outcome: SubmitOutcome) -> Result:
    """Return `outcome`, the id of a new job or an error, in the shape of a result."""
    if isinstance(outcome, SkillqError):
        return Result.from_exception(skill, outcome)
    return Result(job_id=outcome, skill=skill, version=None, status="queued")


async def _iter_job_events(context: RequestContext[None, None], job_id: str) -> AsyncIterator[bytes]:
    """Yield a server-sent event for each change of the job. The token is checked again before each keep-alive."""
    previous = None
    try:
        while True:
            operation = context.service.follow_job(job_id, _KEEP_ALIVE_INTERVAL_S)
            async with contextlib.aclosing(context.transport.stream_values(operation)) as states:
                async for state in states:
                    if state != previous:
                        previous = state
                        yield _encode_event(b"result" if state.final else b"progress", state)
            if previous and previous.final:
                return
            await context.run_operation(context.service.check_token_valid())
            yield b": waiting\n\n"
    except SkillqError as error:
        await context.record_refusals([error])
        yield _encode_event(b"error", Result.from_exception("", responses.redact_error(error), job_id))


def _encode_event(name: bytes, result: Result) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name, msgspec.json.encode(result))
