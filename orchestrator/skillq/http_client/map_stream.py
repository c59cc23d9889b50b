"""`Client.map` over HTTP: submit inputs in batches, poll their results, and emit the results in input order.

gateway/batch_map.py does the same over Redis, where results are pushed and no token limit holds inputs back.
"""

import time
from collections import deque

import msgspec

from skillq.api import endpoints
from skillq.api.messages import MAX_BATCH_SIZE, JobIdsBody, SubmitBatchBody
from skillq.errors import SkillqError, TransientConnectionError
from skillq.gateway.batch_map import check_batch_options, make_map_timeout_error
from skillq.gateway.gateway import new_job_id
from skillq.gateway.submit_options import JobOptions, encode_options
from skillq.http_client.endpoint_calls import call_endpoint
from skillq.http_client.polling import MAX_POLL_S, RECONNECT_DELAY_S, build_wait_params
from skillq.limits import MB
from skillq.results import Result
from skillq.service.arguments import check_skill_reference
from skillq.storage.operations import EmitValues, Operation, ReadInputs, Sleep
from skillq.storage.retry import Deadline

_BATCH_SIZE = 500
_BATCH_BYTES = 4 * MB
_POLL_S = 1
_RESUBMIT_DELAY_S = 0.05


def map_inputs(skill: str, options: JobOptions, window: int, timeout_s: float | None) -> Operation[None]:
    """Emit one result for each input, with at most `window` inputs in flight. Rate-limited inputs are sent again."""
    check_batch_options(options)
    yield from _HttpMapStream(skill, options, max(window, 1), Deadline(timeout_s)).run()


class _MapEntry(msgspec.Struct):
    """One input, from when it is read until its result is emitted."""

    job_id: str
    """Chosen in advance, so that a batch can be sent again after a lost response."""
    pending_input: bytes | SkillqError | None
    """The input's JSON, or the error from encoding it. None once the server has accepted or refused it."""
    result: Result | None = None


class _HttpMapStream:
    def __init__(self, skill: str, options: JobOptions, window: int, deadline: Deadline) -> None:
        self._skill = skill
        self._options = options
        self._window = window
        self._deadline = deadline
        self._entries: deque[_MapEntry] = deque()
        self._unsent: list[_MapEntry] = []
        self._has_more_inputs = True
        self._next_send_at = 0.0  # On the monotonic clock. It is in the future after RATE_LIMITED.

    def run(self) -> Operation[None]:
        while self._has_more_inputs or self._entries:
            capacity = min(self._window - len(self._entries), _BATCH_SIZE)
            # Waiting for a full batch or half a window of capacity keeps the requests large.
            min_capacity = min(_BATCH_SIZE, (self._window + 1) // 2)
            should_read = self._has_more_inputs and not self._unsent and capacity >= min_capacity
            has_new_inputs = should_read and (yield from self._read_inputs(capacity))
            try:
                yield from self._send_batch()
                if not has_new_inputs:
                    is_source_waiting = should_read and self._has_more_inputs
                    yield from self._collect_results(0 if is_source_waiting else _POLL_S)
            except TransientConnectionError:
                yield Sleep(RECONNECT_DELAY_S)
            while self._entries and (result := self._entries[0].result):
                self._entries.popleft()
                yield EmitValues([result])

    def _read_inputs(self, max_count: int) -> Operation[bool]:
        """Add an entry for each of up to `max_count` inputs, and return whether there were any."""
        inputs = yield ReadInputs(max_count)
        self._has_more_inputs = inputs is not None
        entries = [_MapEntry(job_id=new_job_id(), pending_input=encoded_input) for encoded_input in inputs or ()]
        self._unsent += entries
        self._entries += entries
        return bool(entries)

    def _send_batch(self) -> Operation[None]:
        """Submit as many unsent entries as fit into one request, and fail those that can never be submitted."""
        batch = []
        batch_bytes = 0
        for entry in self._unsent:
            if isinstance(entry.pending_input, SkillqError):
                entry.result = Result.from_exception(self._skill, entry.pending_input)
            elif self._deadline.is_expired:
                entry.result = Result.from_exception(self._skill, make_map_timeout_error())
            elif batch_bytes < _BATCH_BYTES and time.monotonic() >= self._next_send_at:
                batch.append(entry)
                batch_bytes += len(entry.pending_input or b"")
        results = (yield from self._submit_entries(batch)) if batch else []
        for entry, result in zip(batch, results, strict=True):
            if result.error and result.error.code == "RATE_LIMITED":
                self._next_send_at = time.monotonic() + min(result.error.details.get("retry_after_s", 1), MAX_POLL_S)
            else:
                entry.pending_input = None
                entry.result = result if result.final else None
        self._unsent = [entry for entry in self._unsent if entry.pending_input is not None and not entry.result]

    def _submit_entries(self, batch: list[_MapEntry]) -> Operation[list[Result]]:
        """Return one result for each entry of `batch`. Only an outage is raised."""
        try:
            options = encode_options(self._options)
            body = SubmitBatchBody(
                skill=check_skill_reference(self._skill),
                inputs=[msgspec.Raw(entry.pending_input) for entry in batch if isinstance(entry.pending_input, bytes)],
                job_ids=[entry.job_id for entry in batch],
                **options,
            )
            return (yield from call_endpoint(endpoints.SUBMIT_BATCH, body=body)).results
        except TransientConnectionError:
            raise
        except SkillqError as error:
            return [Result.from_exception(str(self._skill), error)] * len(batch)

    def _collect_results(self, max_wait_s: float) -> Operation[None]:
        """Wait up to `max_wait_s` for the oldest unfinished job, and store the results that are available."""
        running = [entry for entry in self._entries if entry.pending_input is None and not entry.result]
        running = running[:MAX_BATCH_SIZE]
        if not running:
            yield Sleep(self._deadline.get_remaining_s(max(self._next_send_at - time.monotonic(), 0)))
            return
        is_expired = self._deadline.is_expired
        query = build_wait_params(self._deadline, max_wait_s)
        body = JobIdsBody(job_ids=[entry.job_id for entry in running])
        try:
            results = (yield from call_endpoint(endpoints.GET_RESULTS, query=query, body=body)).results
        except TransientConnectionError:
            if not is_expired:
                raise
            results = [
                Result(job_id=entry.job_id, skill=self._skill, version=None, status="queued") for entry in running
            ]
        for entry, result in zip(running, results, strict=False):
            if result.final or is_expired:
                entry.result = result
        if self._unsent and results and results[0].final:  # The token may now be below its limit of open jobs.
            self._next_send_at = min(self._next_send_at, time.monotonic() + _RESUBMIT_DELAY_S)
