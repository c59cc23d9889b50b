"""The handlers for replays, metrics and the console. api/analytics_endpoints.py declares their endpoints."""

from starlette.responses import Response

from skillq.api import analytics_endpoints as endpoints
from skillq.api.messages import ApprovalListParams, JobPage, ReplayBody, WaitParams
from skillq.monitoring.prometheus import MetricsCollector
from skillq.results import Result
from skillq.server import responses
from skillq.server.routing import HandlerTable, RequestContext
from skillq.service.monitoring import TokenInfo

_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

handlers = HandlerTable()


@handlers.register_for(endpoints.REPLAY_JOB)
async def replay_job(context: RequestContext[WaitParams, ReplayBody]) -> Result:
    body = context.body
    replay_id = await context.run_operation(
        context.service.analytics.replay_job(context.path["job_id"], body.version, body.confirmed, body.job_id or "")
    )
    return await context.run_operation(context.service.wait_for_result(replay_id, context.query.timeout_s))


@handlers.register_for(endpoints.GET_METRICS)
async def get_metrics(context: RequestContext[None, None]) -> Response:
    overview, stats_by_domain = await context.run_operation(context.service.monitoring.get_metrics())
    text = MetricsCollector(overview, stats_by_domain).render_text()
    return Response(text, 200, responses.SECURITY_HEADERS, _PROMETHEUS_MEDIA_TYPE)


@handlers.register_for(endpoints.GET_TOKEN_INFO)
async def get_token_info(context: RequestContext[None, None]) -> TokenInfo:
    return context.service.monitoring.get_token_info()


@handlers.register_for(endpoints.LIST_APPROVALS)
async def list_approvals(context: RequestContext[ApprovalListParams, None]) -> JobPage:
    query = context.query
    jobs, cursor = await context.run_operation(context.service.monitoring.list_approvals(query.cursor, query.limit))
    return JobPage(jobs=jobs, cursor=cursor)
