"""Accepts jobs: routes, authorizes and validates them in Python, then creates them atomically in submit_jobs.lua."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from skillq.auth import projects, webhooks
from skillq.errors import SkillqError, TransientConnectionError
from skillq.files import blob_store, file_content
from skillq.files.file_content import Content
from skillq.gateway import input_validation
from skillq.gateway.input_validation import CanaryAssignment, EncodedInput
from skillq.gateway.masking import ValueMasker
from skillq.gateway.router import VersionRouter
from skillq.gateway.skill_route import RoutePayload, SkillRoute
from skillq.gateway.skill_validator import to_json
from skillq.gateway.submit_options import SubmitCommand
from skillq.limits import MAX_REQUEST_CHARS
from skillq.storage.operations import Argument, Operation, RunInThread, ScriptCall

# A larger batch is validated in a thread, so that it does not block an event loop.
_MAX_INLINE_INPUTS = 10
_MAX_INLINE_BYTES = 32 * 1024

SubmitOutcome = str | SkillqError
"""The job id for an input, or the error that rejected it."""


class _NewJob(NamedTuple):
    input_index: int
    job_id: str
    submitted_input: EncodedInput
    accepted_input: bytes


class _SubmitPayload(msgspec.Struct, omit_defaults=True):
    """The first argument of submit_jobs.lua, which reads the fields by name."""

    command: SubmitCommand
    route: RoutePayload
    revision: str | None = None
    """The catalog revision that `route` requires."""
    inbox: str | None = None
    file_names: list[str] | None = None
    links: str | None = None
    """For a workflow: its input files, as a JSON list of File records."""
    adjusted_fields: str | None = None
    fingerprints: list[str] | None = None
    """With an idempotency key: the fingerprints of the request as submitted and as accepted."""
    canary_routes: list[RoutePayload] | None = None
    canary_assignments: dict[str, CanaryAssignment] | None = None


class _SubmitReply(NamedTuple):
    """submit_jobs.lua says which fields each status has."""

    status: Literal[b"created", b"duplicate", b"stale", b"fired", b"limited"]
    existing_job_id: bytes = b""
    accepted_count: int = 0
    retry_after_s: bytes = b"0"
    limit_message: bytes = b""


class Gateway(VersionRouter):
    def submit(
        self, reference: str, job_input: Any, command: SubmitCommand, inbox: str | None = None
    ) -> Operation[str]:
        """Submit one job of the skill `reference`, and return its id. Raise SkillqError if it is rejected."""
        (outcome,) = yield from self.submit_batch(reference, [encode_job_input(job_input)], command, inbox)
        if isinstance(outcome, SkillqError):
            raise outcome
        return outcome

    def submit_batch(
        self,
        reference: str,
        inputs: Sequence[EncodedInput],
        command: SubmitCommand,
        inbox: str | None = None,
        should_retry: Callable[[], bool] = lambda: False,
    ) -> Operation[list[SubmitOutcome]]:
        """Return a job id or a SkillqError for each of `inputs`. Raise if the whole request fails.

        The jobs push their results to the address `inbox`. The write is repeated through a Redis outage for as long as
        `should_retry` returns True.
        """
        caller = command.caller
        if command.webhook is not None:
            webhooks.parse_webhook_url((yield from projects.get_project(caller.project)), command.webhook)
        cached_route = None if command.route else self.get_cached_route(reference, caller)
        while True:
            # A cached route may be stale, so a rejection by it is confirmed with a newly resolved route.
            is_cached = cached_route is not None
            try:
                route = command.route or cached_route or (yield from self.resolve_route(reference, caller))
                cached_route = None
                yield from self.authorize_route(caller, reference, route)
            except SkillqError as error:
                if is_cached and error.code == "FORBIDDEN":
                    continue
                raise
            outcomes = yield from _submit_on_route(route, is_cached, inputs, command, inbox, should_retry)
            if outcomes is not None:
                return outcomes


def new_job_id() -> str:
    return format_job_id(os.urandom(16), version=4)


def format_job_id(id_bytes: bytes, version: int = 8) -> str:
    """Format the 16 `id_bytes` as a UUID of `version`, because Celery's task ids are UUIDs.

    A child job has version 8. Callers may choose only ids of version 4, so they cannot occupy a child's id.
    """
    digits = id_bytes.hex()
    return f"{digits[:8]}-{digits[8:12]}-{version}{digits[13:16]}-a{digits[17:20]}-{digits[20:]}"


def encode_job_input(value: Any) -> EncodedInput:
    """Return the input `value` as JSON, or the error that rejects it. `msgspec.Raw` and SkillqError pass unchanged."""
    if isinstance(value, msgspec.Raw):
        return bytes(value)
    if isinstance(value, SkillqError):
        return value
    try:
        return to_json({} if value is None else value, "input")
    except SkillqError as error:
        return error


def _submit_on_route(
    route: SkillRoute,
    is_cached: bool,
    inputs: Sequence[EncodedInput],
    command: SubmitCommand,
    inbox: str | None,
    should_retry: Callable[[], bool],
) -> Operation[list[SubmitOutcome] | None]:
    """Validate `inputs` and create their jobs. Return None if `route` must be resolved again."""
    is_small = (
        len(inputs) <= _MAX_INLINE_INPUTS and sum(map(input_validation.get_input_size, inputs)) < _MAX_INLINE_BYTES
    )
    validate = functools.partial(input_validation.validate_inputs, route, inputs, command)
    validated_inputs: list[EncodedInput] = validate() if is_small else (yield RunInThread(validate))

    job_ids = command.job_ids or [new_job_id() for _ in inputs]
    outcomes: list[SubmitOutcome] = []
    jobs: list[_NewJob] = []
    for index, (job_id, validated_input) in enumerate(zip(job_ids, validated_inputs, strict=True)):
        if isinstance(validated_input, SkillqError):
            outcomes.append(validated_input)
        else:
            outcomes.append(job_id)
            jobs.append(_NewJob(index, job_id, inputs[index], validated_input))
    if is_cached and not jobs:
        return None  # Without a job to write, nothing would detect that the rejecting schema is stale.

    if jobs:
        files = (yield from blob_store.store_large_files(command.files)) if command.files else {}
        command.files |= files  # Another pass must not upload them again.
        build_payload = functools.partial(_build_payload, command, route, inbox, files, jobs, is_batch=len(inputs) > 1)
        payload = build_payload() if is_small else (yield RunInThread(build_payload))
        reply = yield from _write_jobs(payload, files, jobs, should_retry)
        if reply.status == b"stale":
            return None
        if reply.status == b"fired":
            raise SkillqError("CONFLICT", "Another worker has handled this firing of the schedule.")
        if reply.status == b"duplicate":
            return [reply.existing_job_id.decode()]
        if reply.status == b"limited":
            details = {"retry_after_s": round(float(reply.retry_after_s), 3)}
            limit_error = SkillqError("RATE_LIMITED", reply.limit_message.decode(), details=details)
            for job in jobs[reply.accepted_count :]:
                outcomes[job.input_index] = limit_error
    if len(jobs) < len(inputs):
        yield from input_validation.count_invalid_inputs(route.validator, validated_inputs)
    return outcomes


def _build_payload(
    command: SubmitCommand,
    route: SkillRoute,
    inbox: str | None,
    files: Mapping[str, Content],
    jobs: Sequence[_NewJob],
    is_batch: bool,
) -> _SubmitPayload:
    payload = _SubmitPayload(
        command=command.drop_local_fields(),
        route=route.build_payload(),
        revision=route.revision,
        inbox=inbox or None,
        file_names=list(files) or None,
    )
    first_job = jobs[0]  # `request` and `idempotency_key` are options of a single job.
    if not is_batch:
        adjusted_fields = input_validation.list_adjusted_fields(first_job.submitted_input, first_job.accepted_input)
        payload.adjusted_fields = adjusted_fields or None
    if command.request is not None:
        masker = ValueMasker.from_input(route.validator, first_job.accepted_input)
        payload.command.request = masker.mask_text(command.request)[:MAX_REQUEST_CHARS]

    is_workflow = route.validator.manifest.flow is not None
    if is_workflow or command.idempotency_key:
        file_records = [file_content.describe_file(name, content) for name, content in files.items()]
        if is_workflow:
            payload.links = msgspec.json.encode(file_records).decode()
        if command.idempotency_key:
            # A repeated request matches in either form, even if default values have changed since the first one.
            payload.fingerprints = [
                command.compute_fingerprint(route.identity, input_json, file_records)
                for input_json in (first_job.submitted_input, first_job.accepted_input)
                if isinstance(input_json, bytes)
            ]
    if route.canaries:
        candidates = [(job.job_id, job.submitted_input, job.accepted_input) for job in jobs]
        payload.canary_routes, payload.canary_assignments = input_validation.assign_canaries(route, command, candidates)
    return payload


def _write_jobs(
    payload: _SubmitPayload, files: Mapping[str, Content], jobs: Sequence[_NewJob], should_retry: Callable[[], bool]
) -> Operation[_SubmitReply]:
    arguments: list[Argument] = [msgspec.json.encode(payload), *map(file_content.pack_content, files.values())]
    for job in jobs:
        arguments += (job.job_id, job.accepted_input)
    while True:
        try:
            return _SubmitReply(*(yield ScriptCall("submit_jobs", arguments)))
        except TransientConnectionError:
            # Redis may have run the script without replying, so only the identical call is safe to repeat.
            if not should_retry():
                raise
