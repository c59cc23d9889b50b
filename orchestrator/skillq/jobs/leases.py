"""A worker's calls for one job: claim it under a lease, renew the lease, and commit the attempt's result.

A lease has a random token. A job runs under one token at a time, and only that token can commit it.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import msgspec

from skillq.jobs.workflow_claims import WorkflowClaim, parse_workflow_claim
from skillq.storage.operations import Argument, Operation, ScriptCall

AttemptResultKind = Literal[
    "success",
    "error",  # The job fails.
    "retryable",  # The job is retried if it has retries left, and otherwise fails.
    "crashed",  # Its process died, so the attempt counts as lost.
    "interrupted",  # A shutdown stopped it. It is requeued and the attempt is not counted, unless it is at-most-once.
    "unstarted",  # It is requeued, and the attempt is not counted.
    "deferred",  # An outage kept it from starting. After a few uncounted backoffs, this is treated as retryable.
    "unconfirmed",  # The cluster policy requires approval first.
]


class ClaimRequest(msgspec.Struct):
    """What a slot can run. storage/lua/lib/job_claim.lua reads the fields by name."""

    token: str
    """The new lease's token. A request with the same token returns the same jobs."""
    worker: str
    lease_s: float
    domains: str
    """Separated by spaces."""
    functions: str = ""
    """The digests of the worker's functions, separated by spaces."""
    prefer_slow: bool = False
    """At equal priority, claim a job of a slow skill first."""
    min_call_depth: int = 0
    """Claim only a job that at least this many running skills wait for."""
    async_functions: str = ""
    """The digests of those of `functions` whose jobs can share a process."""
    async_capacity: int = 0
    """How many more such jobs the worker can run."""
    short_jobs_only: bool = False
    """Claim only jobs of skills that are known to be short-running."""
    has_sandbox: bool = True


class Attempt(NamedTuple):
    """A claimed job. `append_claimed_job` in job_claim.lua returns the fields in this order."""

    job_id: str
    digest: str
    number: int
    """Starts at 1."""
    input: bytes
    context: bytes
    file_count: int
    approved: bool
    inherited: bytes
    """For a step: a JSON list of the fields without `x-inherit` that it took from the previous step. Else empty."""
    project: bytes
    traceparent: bytes
    shares_process: bool
    """The job is to run concurrently with other jobs of its async function."""
    secrets: bytes
    """The `writeOnly` values that it inherited from its request, as a JSON list. Empty if there are none."""
    policy_version: bytes


class ClaimResponse(NamedTuple):
    attempts: list[Attempt]
    wait_s: float
    """Without attempts: the seconds until another claim may succeed, or -1 if Redis is full.
    With attempts: 0 if more jobs are queued."""


@dataclass(slots=True)
class AttemptResult:
    job_id: str
    kind: AttemptResultKind
    outcome: bytes = b""
    """A JSON object with the members of the job's Result. For `crashed` and `interrupted`, the reason as text."""
    code: str = ""
    runtime_s: float = 0
    files: Mapping[str, bytes] = field(default_factory=dict)
    """Packed output files by name, or for a step by SHA-256."""
    input_features: str = ""
    """Empty unless the job is sampled for its skill's profile."""
    secrets: bytes = b""
    """The `writeOnly` values that `outcome` may hold, as a JSON list."""


class CommitResponse(NamedTuple):
    rejected_count: int
    """The number of results whose job had been cancelled, or claimed by another worker."""
    workflow_claim: WorkflowClaim | None
    has_queued_jobs: bool
    was_awaited: bool
    """A client was waiting for one of the results."""


def claim_jobs(request: ClaimRequest) -> Operation[ClaimResponse]:
    """Claim the next job that fits `request`, or a batch of very short ones."""
    return parse_claim_response((yield ScriptCall("claim_jobs", [msgspec.json.encode(request)])))


def parse_claim_response(reply: list[Any]) -> ClaimResponse:
    """Convert the `reply` of job_claim.lua, which is `wait_s` and then the fields of each attempt."""
    field_count = len(Attempt._fields)
    attempts = [
        Attempt(reply[start].decode(), reply[start + 1].decode(), *reply[start + 2 : start + field_count])
        for start in range(1, len(reply), field_count)
    ]
    return ClaimResponse(attempts, float(reply[0]))


def renew_leases(
    tokens: Iterable[str], *, lease_s: float, progress: Iterable[tuple[str, str, bytes]] = ()
) -> Operation[list[tuple[str, str]]]:
    """Extend the leases `tokens` to `lease_s` from now, and store each (token, job id, JSON) of `progress`.

    Return (token, job id) for each job that must stop. An empty job id means that the whole lease was revoked.
    """
    progress_arguments = [argument for report in progress for argument in report]
    reply = yield ScriptCall("renew_leases", [lease_s, " ".join(tokens), *progress_arguments])
    return [(token.decode(), job_id.decode()) for token, job_id in reply]


def commit_attempts(
    token: str, results: Iterable[AttemptResult], *, release: bool, workflow_lease_s: float = 0
) -> Operation[CommitResponse]:
    """Store `results` for the jobs that still run under the lease `token`.

    `release` ends the lease. With `workflow_lease_s`, also claim a workflow that these results have made due.
    """
    arguments: list[Argument] = [token, int(release), workflow_lease_s]
    for result in results:
        arguments += (
            result.job_id,
            result.kind,
            result.code,
            result.outcome,
            f"{result.runtime_s:.6f}",
            result.input_features,
            result.secrets,
            len(result.files),
        )
        for name, content in result.files.items():
            arguments += (name, content)
    rejected_count, workflow_reply, has_queued_jobs, was_awaited = yield ScriptCall("commit_attempts", arguments)
    return CommitResponse(
        rejected_count=rejected_count,
        workflow_claim=parse_workflow_claim(workflow_reply),
        has_queued_jobs=bool(has_queued_jobs),
        was_awaited=bool(was_awaited),
    )


def was_restored(job_id: str) -> Operation[bool]:
    """Return whether Redis has restarted from a snapshot, and so may have lost an earlier start of `job_id`."""
    return bool((yield ScriptCall("was_restored", [job_id])))
