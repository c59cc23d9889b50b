"""Reads job results, and waits for them.

A finishing job pushes its result to the waiter's inbox. The waiter also polls the job records, so a lost result
message only delays the result.
"""

import contextlib
import itertools
from collections.abc import Sequence

import msgspec

from skillq.errors import SkillqError, TransientConnectionError
from skillq.results import Result
from skillq.storage.operations import EmitValues, GetInboxAddress, Operation, ReceiveResults, ScriptCall, Sleep
from skillq.storage.retry import Deadline

_MIN_POLL_INTERVAL_S = 1.0
_MAX_POLL_INTERVAL_S = 8.0
_POLL_BACKOFF_FACTOR = 1.5
_MAX_POLLED_JOBS = 200
_MAX_RECEIVE_TIMEOUT_S = 2
_FOLLOW_INTERVAL_S = 0.1

_decode_result = msgspec.json.Decoder(Result).decode


def make_not_found_error(job_id: str) -> SkillqError:
    return SkillqError("JOB_NOT_FOUND", f"There is no job {job_id!r:.80}. Finished jobs are kept only for a while.")


def normalize_job_id(job_id: str) -> str:
    """Return `job_id` stripped and in lower case. Raise JOB_NOT_FOUND unless it is safe as a part of a Redis key."""
    if not isinstance(job_id, str) or not job_id.isascii() or not job_id.strip().replace("-", "").isalnum():
        raise make_not_found_error(job_id)
    return job_id.strip().lower()


def get_results(job_ids: Sequence[str], address: str = "") -> Operation[list[Result | None]]:
    """Return the current state of each of `job_ids`, or None for one that does not exist.

    The list is shorter than `job_ids` if the results exceed 8 MB. With an inbox `address`, the unfinished jobs push
    their results to it.
    """
    reply = yield ScriptCall("get_results", [address, *job_ids])
    return [_decode_result(result_json) if result_json else None for result_json in reply]


def get_result(job_id: str) -> Operation[Result]:
    """Return the current state of `job_id`, which need not be final."""
    (result,) = yield from get_results([job_id])
    if result is None:
        raise make_not_found_error(job_id)
    return result


def wait_for_result(job_id: str, timeout_s: float | None) -> Operation[Result]:
    """Return the final result of `job_id`, or its current state after `timeout_s`."""
    waiter = ResultWaiter((yield GetInboxAddress()), timeout_s)
    waiter.add_job(job_id, "", is_subscribed=False)
    result = yield from waiter.take_result(job_id)
    if result.version is None and result.error:  # Reading the job failed. A job's own result has a version.
        raise SkillqError(**result.error.to_dict())
    return result


def follow_job(job_id: str, timeout_s: float | None) -> Operation[None]:
    """Emit the Result of `job_id` whenever it changes, until it is final or `timeout_s` has passed."""
    deadline = Deadline(timeout_s)
    last_result = None
    while True:
        with contextlib.suppress(TransientConnectionError):
            result = yield from get_result(job_id)
            if result != last_result:
                last_result = result
                yield EmitValues([result])
        if deadline.is_expired or (last_result and last_result.final):
            return
        yield Sleep(_FOLLOW_INTERVAL_S)


class ResultWaiter:
    """Waits for any number of jobs under one deadline. It outlasts a Redis outage."""

    def __init__(self, address: str, timeout_s: float | None) -> None:
        """`address` is the reply to GetInboxAddress."""
        self.address = address
        self._deadline = Deadline(timeout_s)
        self._skill_names: dict[str, str] = {}
        self._pending_ids: dict[str, None] = {}
        """An ordered set of the jobs whose result has not arrived."""
        self._results: dict[str, bytes | Result] = {}
        """The results that have arrived, as pushed JSON or decoded. Empty JSON must be fetched."""
        self._poll_interval_s = _MIN_POLL_INTERVAL_S
        self._next_poll = Deadline(_MIN_POLL_INTERVAL_S)

    @property
    def is_expired(self) -> bool:
        return self._deadline.is_expired

    def add_job(self, job_id: str, skill: str, is_subscribed: bool) -> None:
        """Wait for `job_id`. `is_subscribed` says that it already has `address`; if not, the next poll subscribes."""
        self._skill_names[job_id] = skill
        self._pending_ids[job_id] = None
        if not is_subscribed:
            self._next_poll = Deadline(0)

    def has_result(self, job_id: str) -> bool:
        return job_id in self._results

    def take_result(self, job_id: str) -> Operation[Result]:
        """Return the final result of `job_id`, or its current state at the deadline, and stop waiting for it.

        An error in reading the job is returned as a Result without a version.
        """
        while job_id not in self._results and not self._deadline.is_expired:
            yield from self.receive_results()
        skill = self._skill_names.pop(job_id)
        self._pending_ids.pop(job_id, None)
        if result := self._results.pop(job_id, b""):
            return result if isinstance(result, Result) else _decode_result(result)
        while True:
            try:
                return (yield from get_result(job_id))
            except TransientConnectionError:
                if self._deadline.is_expired:  # The job may still succeed, so it must not appear to have failed.
                    return Result(job_id=job_id, skill=skill, version=None, status="queued")
            except SkillqError as error:
                return Result.from_exception(skill, error, job_id)

    def receive_results(self, block: bool = True) -> Operation[None]:
        """Poll if that is due, and otherwise read the inbox once. With `block`, wait briefly for a result."""
        try:
            if self._next_poll.is_expired:
                yield from self._poll_results()
                return
            timeout_s = self._next_poll.get_remaining_s(self._deadline.get_remaining_s(_MAX_RECEIVE_TIMEOUT_S))
            for job_id, result_json in (yield ReceiveResults(timeout_s if block else 0)):
                self._record_result(job_id, result_json)
        except TransientConnectionError:
            self._next_poll = Deadline(0)
            self._poll_interval_s = _MIN_POLL_INTERVAL_S
        except SkillqError as error:
            for job_id in list(self._pending_ids):
                self._record_error(job_id, error)

    def _poll_results(self) -> Operation[None]:
        job_ids = list(itertools.islice(self._pending_ids, _MAX_POLLED_JOBS))
        pending_count = len(self._pending_ids)
        for job_id, result in zip(job_ids, (yield from get_results(job_ids, self.address)), strict=False):
            if result is None:
                self._record_error(job_id, make_not_found_error(job_id))
            elif result.final:
                self._record_result(job_id, result)
        # If every polled job had finished, result messages were lost, and the next jobs have probably finished too.
        were_pushes_lost = pending_count - len(self._pending_ids) == _MAX_POLLED_JOBS
        self._next_poll = Deadline(0 if were_pushes_lost else self._poll_interval_s)
        self._poll_interval_s = min(self._poll_interval_s * _POLL_BACKOFF_FACTOR, _MAX_POLL_INTERVAL_S)

    def _record_error(self, job_id: str, error: SkillqError) -> None:
        self._record_result(job_id, Result.from_exception(self._skill_names[job_id], error, job_id))

    def _record_result(self, job_id: str, result: bytes | Result) -> None:
        if job_id in self._pending_ids:
            del self._pending_ids[job_id]
            self._results[job_id] = result
