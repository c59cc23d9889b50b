"""Handles stranded jobs: queued jobs that no running worker can run.

A function's job moves to a version that a worker has, if that version accepts its input and matches its pin.
Any other stranded job ends with an error after `unserved_s`. Every worker does this, and concurrent passes are safe.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from skillq.auth import tokens
from skillq.catalog import catalog_queries
from skillq.errors import SkillqError
from skillq.gateway.masking import ValueMasker
from skillq.gateway.router import VersionRouter
from skillq.gateway.skill_validator import SkillValidator
from skillq.jobs import job_data, job_queries
from skillq.jobs.blockers import Blocker, decode_blocker
from skillq.storage.operations import Argument, Operation, ScriptCall

_ERROR_CODES = {"no_function": "VERSION_UNAVAILABLE", "no_sandbox": "SANDBOX_UNAVAILABLE"}
_FORMAT_1_PIN = re.compile(r"the (?:call|project) pins (\S+)")
"""Jobs that an earlier release stored record their pin only in the text of their `why` field."""


class _StrandedVersion(NamedTuple):
    digest: str
    blocker: Blocker
    subqueues: list[bytes]
    """The subqueues that may hold its jobs."""
    candidate_digests: list[str]
    """The versions that could take over its jobs, in order of preference."""


class _StrandedJob(msgspec.Struct):
    """The fields of a job record that a reassignment needs."""

    id: str
    digest: str
    pin: str = ""
    route_reason: str = msgspec.field(default="", name="why")
    root_workflow_id: str = msgspec.field(default="", name="home")
    token_id: str = msgspec.field(default="", name="bearer")
    attempts: str = "0"


class _Reassignment(NamedTuple):
    job_id: str
    digest: str = ""
    """Empty if every candidate rejected the job."""
    input_json: bytes = b""
    """Empty if the input is unchanged."""
    secrets_json: bytes = b""
    """The job's `writeOnly` values, which the new version may not mark. Empty if there are none."""


def resolve_stranded_jobs(router: VersionRouter) -> Operation[None]:
    """Reassign each stranded job that another version accepts, and fail the others that have waited too long."""
    for version in (yield from _list_stranded_versions()):
        candidates = []
        for digest in version.candidate_digests:
            candidates.append((yield from router.get_validator(digest)))
        for subqueue in version.subqueues:
            cursor = b"-inf"
            while cursor:
                jobs, cursor = yield from _scan_stranded_jobs(version, subqueue, cursor)
                reassignments = []
                for job, input_json in jobs:
                    reassignments.append((yield from _plan_reassignment(router, job, input_json, candidates)))
                if reassignments:
                    yield from _reassign_stranded_jobs(version, reassignments)


def _plan_reassignment(
    router: VersionRouter, job: _StrandedJob, input_json: bytes, candidates: Sequence[SkillValidator]
) -> Operation[_Reassignment]:
    """Choose the first of `candidates` that the token and the pins of `job` allow, and that accepts `input_json`."""
    caller = yield from tokens.get_principal(job.token_id)
    pins = yield from _list_version_pins(job)
    for candidate in candidates:
        manifest = candidate.manifest
        if not caller.allows_skill(manifest):
            continue
        if not all(catalog_queries.matches_pin(manifest.version, pin) for pin in pins):
            continue
        if manifest.at_most_once and int(job.attempts):
            continue
        try:
            accepted_json = candidate.validate_input(input_json)
        except SkillqError:
            continue
        masker = ValueMasker.from_input((yield from router.get_validator(job.digest)), input_json)
        if masker:
            masker.add_values((yield from job_data.get_secret_values(job.id)))
        return _Reassignment(
            job_id=job.id,
            digest=manifest.digest,
            input_json=b"" if accepted_json == input_json else accepted_json,
            secrets_json=msgspec.json.encode(sorted(masker.plain_values)) if masker else b"",
        )
    return _Reassignment(job.id)


def _list_version_pins(job: _StrandedJob) -> Operation[list[str]]:
    """Return the versions that the call, the project or a workflow named for `job`, such as `1` or `1.2.0`."""
    if job.pin:
        return [job.pin]
    if match := _FORMAT_1_PIN.fullmatch(job.route_reason):
        return [match[1]]
    workflow_pins = (yield from job_queries.get_workflow_pins(job.id)) if job.root_workflow_id else {}
    return [reference.partition("@")[2] for reference, digest in workflow_pins.items() if digest == job.digest]


def _list_stranded_versions() -> Operation[list[_StrandedVersion]]:
    return [
        _StrandedVersion(digest.decode(), decode_blocker(blocker_json), subqueues, list(map(bytes.decode, candidates)))
        for digest, blocker_json, subqueues, candidates in (yield ScriptCall("list_stranded_versions"))
    ]


def _scan_stranded_jobs(
    version: _StrandedVersion, subqueue: bytes, cursor: bytes
) -> Operation[tuple[list[tuple[_StrandedJob, bytes]], bytes]]:
    """Return one page of the jobs to check against the candidates, with their inputs, and the next cursor or b""."""
    explanation = version.blocker.build_explanation()
    error_code = _ERROR_CODES[version.blocker.reason]
    message = f"{explanation.problem} {explanation.fix}"
    next_cursor, *rows = yield ScriptCall(
        "scan_stranded_jobs",
        [version.digest, subqueue, cursor, " ".join(version.candidate_digests), error_code, message],
    )
    jobs = [(msgspec.json.decode(job_json, type=_StrandedJob), input_json) for job_json, input_json in rows]
    return jobs, next_cursor


def _reassign_stranded_jobs(version: _StrandedVersion, reassignments: Sequence[_Reassignment]) -> Operation[None]:
    arguments: list[Argument] = [version.digest, " ".join(version.candidate_digests)]
    for reassignment in reassignments:
        arguments += reassignment
    yield ScriptCall("reassign_stranded_jobs", arguments)
