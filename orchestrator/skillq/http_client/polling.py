"""Wait for a job over HTTP by long polling. Each request is short enough that a proxy does not time it out."""

from skillq.api import endpoints
from skillq.api.messages import WaitParams
from skillq.errors import TransientConnectionError
from skillq.http_client.endpoint_calls import call_endpoint
from skillq.results import Result
from skillq.storage.operations import EmitValues, Operation, Sleep
from skillq.storage.retry import Deadline

MAX_POLL_S = 20
RECONNECT_DELAY_S = 0.2
_FOLLOW_INTERVAL_S = 0.2


def build_wait_params(deadline: Deadline, max_wait_s: float) -> WaitParams:
    """Return the query of a request that waits until `deadline`, but for at most `max_wait_s`."""
    return WaitParams(wait=round(deadline.get_remaining_s(max_wait_s), 3))


def poll_result(job_id: str, deadline: Deadline) -> Operation[Result]:
    """Return the job's result, or its current state at `deadline`. An outage does not end the wait."""
    while True:
        try:
            result = yield from call_endpoint(
                endpoints.GET_RESULT, job_id, query=build_wait_params(deadline, MAX_POLL_S)
            )
        except TransientConnectionError:
            # The job may still succeed, so this must not look like a failure.
            result = Result(job_id=job_id, skill="", version=None, status="queued")
            yield Sleep(deadline.get_remaining_s(RECONNECT_DELAY_S))
        if result.final or deadline.is_expired:
            return result


def follow_job(job_id: str, deadline: Deadline) -> Operation[None]:
    """Emit the job's state now and whenever it has changed, until the job ends or `deadline` expires."""
    previous: Result | None = None
    while previous is None or not (previous.final or deadline.is_expired):
        query = build_wait_params(deadline, _FOLLOW_INTERVAL_S if previous else 0)
        try:
            current = yield from call_endpoint(endpoints.GET_RESULT, job_id, query=query)
        except TransientConnectionError:
            if deadline.is_expired:
                return
            yield Sleep(RECONNECT_DELAY_S)
            continue
        if current != previous:
            previous = current
            yield EmitValues([current])
