"""The handlers for the catalog, schedules and notes. api/endpoints.py declares and describes the endpoints."""

import asyncio
from typing import Any
from urllib.parse import unquote

import msgspec
from starlette.responses import Response

from skillq import json_decoding
from skillq.api import endpoints, messages
from skillq.errors import SkillqError
from skillq.loaders.sources import load_zip
from skillq.releases.publishing import PublishReport
from skillq.results import Schedule
from skillq.server import responses
from skillq.server.routing import HandlerTable, RequestContext
from skillq.service import SearchQuery

handlers = HandlerTable()


@handlers.register_for(endpoints.SEARCH_SKILLS)
async def search_skills(context: RequestContext[messages.SearchParams, None]) -> messages.SearchResponse:
    params = context.query
    query = SearchQuery(
        text=params.q, limit=params.limit, tags=_split_items(params.tags), domains=_split_items(params.domains)
    )
    hits = await context.run_operation(context.service.search_skills(query))
    return messages.SearchResponse(skills=list(hits), domains=hits.domains)


@handlers.register_for(endpoints.DOWNLOAD_RESOURCE)
async def download_resource(context: RequestContext[None, None]) -> Response:
    path = context.path["path"]
    content = await context.run_operation(context.service.read_resource(context.path["name"], path))
    return await responses.build_download_response(path, content)


@handlers.register_for(endpoints.PUBLISH_SKILLS)
async def publish_skills(context: RequestContext[messages.PublishParams, bytes]) -> PublishReport:
    query = context.query
    context.service.authorize_publishing()  # Loading is expensive, so a token that may not publish is refused first.
    collection = await asyncio.to_thread(load_zip, context.body, query.namespace)
    report = await context.run_operation(
        context.service.publish_skills(
            {query.source: collection},
            dry_run=query.dry_run,
            prune=query.prune,
            take_over=query.take_over,
            canary=query.canary,
        )
    )
    await _record_refused_skills(context, report)
    return report


@handlers.register_for(endpoints.PUBLISH_JOB)
async def publish_job(context: RequestContext[None, None]) -> PublishReport:
    report = await context.run_operation(context.service.publish_job(context.path["job_id"]))
    await _record_refused_skills(context, report)
    return report


@handlers.register_for(endpoints.SET_SCHEDULE)
async def set_schedule(context: RequestContext[None, messages.ScheduleBody]) -> Schedule:
    fields = msgspec.structs.asdict(context.body)
    try:
        fields["input"] = json_decoding.decode_exact(bytes(context.body.input))
    except ValueError as error:
        raise SkillqError("INVALID_INPUT", f"The input is invalid: {error}.") from None
    return await context.run_operation(context.service.set_schedule(Schedule(name=context.path["name"], **fields)))


@handlers.register_for(endpoints.READ_NOTE)
async def read_note(context: RequestContext[messages.NoteTtlParams, None]) -> messages.NoteBody:
    value = await context.run_operation(context.service.read_note(context.path["key"], context.query.keep_s))
    return messages.NoteBody(value=value)


def _split_items(comma_separated: str) -> list[str]:
    return [unquote(item) for item in comma_separated.split(",") if item]


async def _record_refused_skills(context: RequestContext[Any, Any], report: PublishReport) -> None:
    await context.record_refusals(SkillqError("CONFLICT", diagnostic.message) for diagnostic in report.refused)
