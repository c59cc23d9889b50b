"""`Client.map` over Redis: submits a stream of inputs in chunks, and emits one Result for each, in order."""

from collections import deque

from skillq.errors import SkillqError, TransientConnectionError
from skillq.gateway.gateway import Gateway, SubmitOutcome
from skillq.gateway.input_validation import EncodedInput, get_input_size
from skillq.gateway.submit_options import BATCH_OPTION_NAMES, JOB_OPTION_NAMES, JobOptions, SubmitCommand
from skillq.jobs.result_waiter import ResultWaiter
from skillq.limits import MB
from skillq.results import Result
from skillq.storage.operations import EmitValues, GetInboxAddress, Operation, ReadInputs

DEFAULT_WINDOW = 2000
_MAX_WINDOW_BYTES = 64 * MB
_MAX_CHUNK_INPUTS = 250
_MAX_CHUNK_BYTES = 4 * MB


def check_batch_options(options: JobOptions) -> None:
    """Raise TypeError if `options` has one that applies only to a single job."""
    if single_job_names := options.keys() & (JOB_OPTION_NAMES - BATCH_OPTION_NAMES):
        raise TypeError(f"map takes no option that is about a single job, got {min(single_job_names)!r}")


def make_map_timeout_error() -> SkillqError:
    return SkillqError("TIMEOUT", "The timeout of this map expired before this input was submitted.")


def map_inputs(
    gateway: Gateway, skill: str, options: JobOptions, window: int, timeout_s: float | None
) -> Operation[None]:
    """Read encoded inputs, and emit a Result for each. A rejected input gets a Result with the error.

    At most `window` inputs are in flight, which means submitted and not yet emitted.
    """
    check_batch_options(options)
    waiter = ResultWaiter((yield GetInboxAddress()), timeout_s)
    yield from _RedisMapStream(gateway, skill, options, max(window, 1), waiter).run()


class _RedisMapStream:
    def __init__(self, gateway: Gateway, skill: str, options: JobOptions, window: int, waiter: ResultWaiter) -> None:
        self._gateway = gateway
        self._skill = skill
        self._options = options
        self._window = window
        self._waiter = waiter
        self._has_more_inputs = True
        self._unsubmitted: deque[EncodedInput] = deque()
        self._in_flight: deque[tuple[SubmitOutcome, int]] = deque()
        """The outcome and the size of each input, in order."""
        self._in_flight_bytes = 0

    def run(self) -> Operation[None]:
        while self._has_more_inputs or self._unsubmitted or self._in_flight:
            can_submit_more = yield from self._submit_chunk()
            if self._in_flight and not self._is_first_result_ready():
                yield from self._waiter.receive_results(block=not can_submit_more)
            while self._in_flight and self._is_first_result_ready():
                outcome, size = self._in_flight.popleft()
                self._in_flight_bytes -= size
                if isinstance(outcome, SkillqError):
                    result = Result.from_exception(str(self._skill), outcome)
                else:
                    result = yield from self._waiter.take_result(outcome)
                yield EmitValues([result])

    def _is_first_result_ready(self) -> bool:
        outcome, _ = self._in_flight[0]
        return isinstance(outcome, SkillqError) or self._waiter.has_result(outcome) or self._waiter.is_expired

    def _submit_chunk(self) -> Operation[bool]:
        """Submit the next inputs if the window allows. Return False if results must arrive first."""
        capacity = min(self._window - len(self._in_flight), _MAX_CHUNK_INPUTS)
        min_capacity = min(_MAX_CHUNK_INPUTS, (self._window + 1) // 2)  # Small chunks would cost many round trips.
        if capacity < min_capacity or self._in_flight_bytes > _MAX_WINDOW_BYTES:
            return False
        if self._has_more_inputs and not self._unsubmitted:
            inputs = yield ReadInputs(capacity)
            self._unsubmitted.extend(inputs or ())
            self._has_more_inputs = inputs is not None
        chunk = self._take_chunk(capacity)
        if not chunk:
            return self._has_more_inputs

        waiter = self._waiter
        try:
            if waiter.is_expired:
                raise make_map_timeout_error()
            command = SubmitCommand.from_options(self._options)
            outcomes = yield from self._gateway.submit_batch(
                self._skill, chunk, command, waiter.address, should_retry=lambda: not waiter.is_expired
            )
        except SkillqError as error:
            # The jobs in flight free memory as they finish.
            may_free_memory = error.code == "OVERLOADED" and bool(self._in_flight)
            if (isinstance(error, TransientConnectionError) or may_free_memory) and not waiter.is_expired:
                self._unsubmitted.extendleft(reversed(chunk))  # No job of the chunk was created.
                return False
            outcomes = [error] * len(chunk)
        for encoded_input, outcome in zip(chunk, outcomes, strict=True):
            size = get_input_size(encoded_input)
            self._in_flight.append((outcome, size))
            self._in_flight_bytes += size
            if isinstance(outcome, str):
                waiter.add_job(outcome, self._skill, is_subscribed=True)
        return True

    def _take_chunk(self, max_count: int) -> list[EncodedInput]:
        chunk: list[EncodedInput] = []
        chunk_bytes = 0
        while self._unsubmitted and len(chunk) < max_count and chunk_bytes < _MAX_CHUNK_BYTES:
            chunk.append(self._unsubmitted.popleft())
            chunk_bytes += get_input_size(chunk[-1])
        return chunk
