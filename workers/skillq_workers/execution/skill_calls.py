"""Serves a running skill's `skillq.call`: submits a child job, waits for it, and sends its result back.

Each call is served in its own thread, so that the slot's thread keeps enforcing the skill's limits.
"""

import base64
import contextlib
import hashlib
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from skillq import json_decoding
from skillq.auth import audit_log, tokens
from skillq.catalog.manifest import fold_name
from skillq.errors import SkillqError, format_suggestion
from skillq.files import file_content
from skillq.gateway.gateway import format_job_id
from skillq.gateway.masking import ValueMasker
from skillq.gateway.router import VersionSelector
from skillq.gateway.skill_route import SkillRoute
from skillq.gateway.submit_options import ParentCall, SubmitCommand
from skillq.jobs import job_data, job_files, job_queries
from skillq.jobs.call_records import CallRecord
from skillq.jobs.result_waiter import ResultWaiter
from skillq.results import Result
from skillq.runtime import reply_encoding
from skillq.storage.operations import GetInboxAddress, Operation
from skillq_workers.execution.call_history import CallPlan, plan_call
from skillq_workers.execution.claimed_job import ClaimedJob
from skillq_workers.execution.secret_masking import SecretMasker
from skillq_workers.worker_context import Lease, WorkerContext

_SEND_TIMEOUT_S = 30


class _CallRequest(msgspec.Struct):
    name: str
    input: Any
    files: dict[str, bytes]


class SkillCallHandler:
    """Serves the calls of one attempt of `job`, one at a time."""

    def __init__(
        self, worker: WorkerContext, lease: Lease, job: ClaimedJob, set_call_depth: Callable[[int], None]
    ) -> None:
        """`set_call_depth` makes the slot's nested call slot claim jobs of at least that call depth. 0 stops it."""
        self._worker = worker
        self._lease = lease
        self._job = job
        self._set_call_depth = set_call_depth
        self.secret_values: set[str] = set()
        """The `writeOnly` values that the called jobs have returned."""
        self._call_counts = Counter[bytes]()
        """By the hash of the request, so that equal calls get different child jobs."""
        self._has_open_call = False
        self._is_closed = False
        self._lock = threading.Lock()

    def handle_request(self, request: bytes, channel: int, secrets: SecretMasker) -> None:
        """Start serving the JSON line `request`, and later send the reply to the socket descriptor `channel`.

        The granted `secrets` are masked in the call's input. A request that arrives during another call is ignored.
        """
        with self._lock:
            if self._has_open_call or self._is_closed:
                return
            self._has_open_call = True
        reply_socket = socket.socket(fileno=os.dup(channel))
        threading.Thread(target=self._serve_request, args=[request, reply_socket, secrets], daemon=True).start()

    def close(self) -> bool:
        """Stop serving, because the attempt has ended. Return whether a call is still unanswered."""
        with self._lock:
            self._is_closed = True
            if self._call_counts:
                self._set_call_depth(0)
            return self._has_open_call

    def _serve_request(self, line: bytes, reply_socket: socket.socket, secrets: SecretMasker) -> None:
        with reply_socket, contextlib.suppress(OSError):
            try:
                request = _decode_request(line, secrets)
                request_hash = hashlib.sha256(line).digest()
                self._call_counts[request_hash] += 1
                call_seed = b"%b %d" % (request_hash, self._call_counts[request_hash])
                reply = self._worker.run_with_retry(lambda: self._run_child_job(request, call_seed))
            except SkillqError as error:
                reply = reply_encoding.encode_exception(error)
                self._worker.try_operation(self._audit_rejection(error))
            except ValueError as error:
                reply = reply_encoding.encode_error("INVALID_INPUT", f"The call cannot be read: {error}.")
            with self._lock:
                if self._is_closed:
                    return
                self._set_call_depth(0)
                self._has_open_call = False
            reply_socket.settimeout(_SEND_TIMEOUT_S)
            reply_socket.sendall(reply + b"\n")

    def _run_child_job(self, request: _CallRequest, call_seed: bytes) -> Operation[bytes]:
        """Submit or reuse the child job for `request`, and return the reply for the skill.

        `call_seed` is equal for the same call in a later attempt, which therefore finds the same child.
        """
        reference = self._resolve_declared_call(request.name)
        call_depth, token_id = yield from job_data.get_record_fields(self._job.job_id, "callers", "bearer")
        command = yield from self._build_command(request, reference, token_id)
        child_id, child_exists = yield from self._find_child(call_seed)
        plan = yield from self._plan_call(reference, call_seed, child_id)
        waiter = ResultWaiter((yield GetInboxAddress()), None)
        if plan.is_reused:
            child_id = plan.record.job_id
            child_exists = True
        else:
            command.job_ids = [child_id]
            command.parent_call = ParentCall(
                job_id=self._job.job_id,
                lease_token=self._lease.token,
                call_key=plan.record.key,
                call_record=msgspec.json.encode(plan.record).decode(),
                question=plan.question,
            )
            if secret_values := self._list_secret_values():
                command.secrets = msgspec.json.encode(secret_values).decode()
            yield from self._worker.gateway.submit(reference, request.input, command, waiter.address)

        with self._lock:
            if not self._is_closed:
                self._set_call_depth(int(call_depth or 0) + 1)
        waiter.add_job(child_id, reference, is_subscribed=not child_exists)
        while not waiter.has_result(child_id) and not self._is_closed:
            yield from waiter.receive_results()
        if self._is_closed:
            return b""
        self.secret_values |= set((yield from job_data.get_secret_values(child_id)))
        return (yield from _encode_reply((yield from waiter.take_result(child_id))))

    def _build_command(self, request: _CallRequest, reference: str, token_id: str) -> Operation[SubmitCommand]:
        """Return the command for `request`. Inside a workflow, the call uses the version that the run has pinned."""
        caller = yield from tokens.get_principal(token_id)
        context = msgspec.json.decode(self._job.attempt.context)
        command = SubmitCommand.from_options({"files": request.files, "context": context}, caller)
        pins = yield from job_queries.get_workflow_pins(self._job.job_id)
        if reference in pins:
            gateway = self._worker.gateway
            route = SkillRoute((yield from gateway.get_validator(pins[reference])), revision=None)
            selector = VersionSelector(caller.project)
            command.route = yield from gateway.pin_dependencies(route, selector, pins, keep_previous=True)
        return command

    def _find_child(self, call_seed: bytes) -> Operation[tuple[str, bool]]:
        """Return the id of the job for `call_seed`, and whether an earlier attempt has created it.

        Each attempt has its own id for the call. It is used if the children of all earlier attempts have failed and may
        be repeated.
        """
        for attempt_number in range(1, self._job.attempt.number + 1):
            id_seed = b"%b %b %d" % (self._job.job_id.encode(), call_seed, attempt_number)
            child_id = format_job_id(hashlib.blake2b(id_seed, digest_size=16).digest())
            status, code, at_most_once = yield from job_data.get_record_fields(
                child_id, "status", "code", "at_most_once"
            )
            if status != "error" or at_most_once or code == "REJECTED":
                break
        return child_id, bool(status)

    def _plan_call(self, reference: str, call_seed: bytes, child_id: str) -> Operation[CallPlan]:
        job = self._job
        # A job that is itself a call has the id of the outermost caller as `origin`.
        origin_id, parent_call_key, retry_of = yield from job_data.get_record_fields(
            job.job_id, "origin", "call_key", "retry_of"
        )
        may_have_history = bool(origin_id or retry_of or job.attempt.number > 1)
        if origin_id:
            (origin_attempt_number,) = yield from job_data.get_record_fields(origin_id, "attempts")
        else:
            origin_id = job.job_id
            origin_attempt_number = str(job.attempt.number)
        call = CallRecord(
            key=hashlib.blake2b(parent_call_key.encode() + call_seed, digest_size=16).hexdigest(),
            skill=reference.partition("@")[0],
            job_id=child_id,
            origin_attempt=f"{origin_id} {origin_attempt_number}",
            caller_id=job.job_id,
            caller_attempt=job.attempt.number,
        )
        return (yield from plan_call(origin_id, call)) if may_have_history else CallPlan(call)

    def _list_secret_values(self) -> list[str]:
        """Return the `writeOnly` values that the skill has seen, and so may pass to a child."""
        attempt = self._job.attempt
        inherited_values = msgspec.json.decode(attempt.secrets or b"[]")
        input_values = ValueMasker.from_input(self._job.validator, attempt.input).plain_values
        return sorted({*inherited_values, *self.secret_values, *input_values})

    def _audit_rejection(self, error: SkillqError) -> Operation[None]:
        (token_id,) = yield from job_data.get_record_fields(self._job.job_id, "bearer")
        if token_id:
            caller = yield from tokens.get_principal(token_id)
            yield from audit_log.record_refusal(caller, self._job.manifest.name, error)

    def _resolve_declared_call(self, name: str) -> str:
        """Return the reference in the skill's `calls` that `name` matches. A declared version is binding."""
        manifest = self._job.manifest
        requested_name, separator, requested_version = name.partition("@")
        for entry in sorted(manifest.calls, key=lambda entry: len(entry.partition("@")[0])):
            declared_name, _, declared_version = entry.partition("@")
            # The code of a skill that was published in a namespace still uses the names without that namespace.
            namespace = fold_name(declared_name).removesuffix(fold_name(requested_name))
            is_own_namespace = namespace.endswith(".") and fold_name(manifest.name).startswith(namespace)
            if namespace and not is_own_namespace:
                continue
            if not declared_version:
                return declared_name + separator + requested_version
            if requested_version in ("", declared_version):
                return entry
        hint = format_suggestion(name, manifest.calls) or f" Add it to the `calls` of {manifest.name}."
        raise SkillqError("FORBIDDEN", f'{manifest.name} does not declare that it calls "{name:.200}".{hint}')


def _decode_request(line: bytes, secrets: SecretMasker) -> _CallRequest:
    """Decode `line`, and mask the granted `secrets` in its input and files. Raise ValueError if it is malformed."""
    json_decoding.check_depth(line)
    request = msgspec.json.decode(line, type=_CallRequest)
    if secrets:
        request.input = secrets.mask_value(request.input)
        masked_contents = map(secrets.mask_file, request.files.values())
        request.files = dict(zip(secrets.mask_names(request.files), masked_contents, strict=True))
    return request


def _encode_reply(result: Result) -> Operation[bytes]:
    """Return the line that gives the calling skill the error of `result`, or its data and files."""
    if error := result.error:
        details = {"skill": result.skill, "job_id": result.job_id} | error.details
        return reply_encoding.encode_error(error.code, error.message, error.retryable, details)
    files = {}
    for file in result.files:
        content = yield from job_files.get_output_file(result.job_id or "", file.name, [file])
        files[file.name] = base64.b64encode((yield from file_content.load_content(content))).decode()
    return reply_encoding.encode_result({"data": result.data, "files": files})
