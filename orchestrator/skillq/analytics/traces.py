"""The timeline of one request: the agent's events, if an agent made it, and the events of every job that it caused.

An agent stores its own events. A job stores only failed attempts, approvals and decisions; its other events are
derived here from its record. This module also reads the queue of finished jobs that become OpenTelemetry spans.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from skillq.analytics import masked_jobs
from skillq.auth.principal import Principal
from skillq.gateway.request_secrets import RecordedJob
from skillq.gateway.router import VersionRouter
from skillq.jobs.job_queries import parse_microseconds
from skillq.jobs.result_waiter import make_not_found_error
from skillq.limits import MB
from skillq.results import FINAL_STATUSES, OPERATOR_PROJECT, Record
from skillq.storage.keys import JOB_PREFIX
from skillq.storage.operations import HashRead, Operation, ScriptCall

MAX_AGENT_EVENTS = 200
_MAX_DETAIL_BYTES = 4 * MB
_MAX_AGENT_DETAIL_BYTES = _MAX_DETAIL_BYTES // 8
_MAX_SUMMARY_CHARS = 1000
_MAX_STRING_CHARS = 8000
_MAX_LIST_ITEMS = 100
_DECISION_VERBS = {"approve": "Approved", "reject": "Rejected", "cancel": "Cancelled"}
_ShortString = Annotated[str, Meta(max_length=400)]


class TraceEvent(Record):
    """One entry of a trace. The HTTP API and the CLI call it a frame."""

    at: Annotated[datetime, Meta(tz=True)]
    kind: _ShortString
    """From an agent: request, search, choice, call, note, answer.
    From a job: accepted, asked, approve, reject, cancel, attempt, started, decision, success, error, cancelled."""
    summary: str
    details: dict[str, Any] = {}
    job_id: _ShortString | None = None
    skill: _ShortString = ""
    step: _ShortString | None = None
    depth: Annotated[int, Meta(ge=0, le=100)] = 0
    """The nesting level below the agent or the top-level job."""


class Trace(Record):
    """The events of one request, oldest first."""

    id: str
    frames: list[TraceEvent]
    jobs_left_out: int = 0
    """The number of jobs that exceed the limit of a trace, or whose retention has ended."""


class AgentTrace(NamedTuple):
    project: str | None
    """None if no trace is stored under the id."""
    events: list[TraceEvent]


def save_agent_trace(
    trace_id: str, events: Sequence[TraceEvent], is_success: bool, principal: Principal
) -> Operation[None]:
    """Store an agent's `events` for the project of `principal`. `is_success` selects the retention period."""
    events_json = msgspec.json.encode(_limit_event_sizes([*events[:MAX_AGENT_EVENTS]], _MAX_AGENT_DETAIL_BYTES))
    yield ScriptCall("save_agent_trace", [trace_id, principal.project, events_json, int(is_success)])


def get_agent_trace(trace_id: str) -> Operation[AgentTrace]:
    """Return what an agent stored under `trace_id`, without authorization or further masking."""
    project, events_json = yield ScriptCall("get_agent_trace", [trace_id])
    return AgentTrace(
        project=project.decode() if project else None,
        events=msgspec.json.decode(events_json, type=list[TraceEvent]) if events_json else [],
    )


def pop_spans(max_count: int) -> Operation[list[dict[str, Any]]]:
    """Remove and return up to `max_count` finished jobs that await export as spans, oldest first.

    Each is the object that `record_outcome` in job_statistics.lua writes. Jobs are queued for export only during the
    minute after a call of this function.
    """
    span_jsons = yield ScriptCall("pop_spans", [max_count])
    return [msgspec.json.decode(span_json) for span_json in span_jsons]


def read_trace(router: VersionRouter, any_id: str, principal: Principal) -> Operation[Trace]:
    """Return the masked trace that contains `any_id`, which is the id of an agent's trace or of any job in it.

    Raise JOB_NOT_FOUND if there is none, or if it belongs to another project and `principal` is not an administrator.
    """
    stored_root_id, job_project = yield HashRead(JOB_PREFIX + any_id, ["root", "project"])
    root_id = stored_root_id.decode() if stored_root_id else any_id
    stored_trace_id = yield HashRead(JOB_PREFIX + root_id, "trace")
    agent_trace_id = stored_trace_id.decode() if stored_trace_id else root_id
    agent_trace = yield from get_agent_trace(agent_trace_id)
    if job_project:
        project = job_project.decode()
    elif agent_trace.project and agent_trace_id == any_id:
        project = agent_trace.project
    else:
        project = OPERATOR_PROJECT

    # A caller can put any trace id on a job, and any job id in an agent's event. Only one project's data is kept.
    events = agent_trace.events if agent_trace.project == project else []
    root_ids = [*dict.fromkeys([*(event.job_id for event in events if event.job_id), root_id])]
    jobs, masker = yield from masked_jobs.read_masked_jobs(router, root_ids, any_id)
    jobs = [job for job in jobs if job.record.get("project", OPERATOR_PROJECT) == project]
    if not (events or jobs) or (project != principal.project and not principal.has_permission("admin")):
        raise make_not_found_error(any_id)

    has_agent = bool(events)
    for event in events:
        event.summary = masker.mask_text(event.summary)
        event.details = masker.mask_value(event.details)
    for job in jobs:
        events += _build_job_events(job, base_depth=1 if has_agent else 0)
    events.sort(key=lambda event: event.at)
    total_job_count = sum(1 + int(job.record.get("descendants", 0)) for job in jobs if "root" not in job.record)
    return Trace(
        id=agent_trace_id if has_agent else root_id,
        frames=_limit_event_sizes(events, _MAX_DETAIL_BYTES),
        jobs_left_out=max(total_job_count - len(jobs), 0),
    )


def _build_job_events(job: RecordedJob, base_depth: int) -> Iterator[TraceEvent]:
    record = job.record
    is_approval_step = record.get("kind") == "approval"

    def build_event(time_us: Any, kind: str, summary: str, step: str | None = None, **details: Any) -> TraceEvent:
        return TraceEvent(
            at=parse_microseconds(time_us),
            kind=kind,
            summary=summary,
            details={name: value for name, value in details.items() if value not in (None, "", [])},
            job_id=record["id"],
            skill=record["skill"],
            step=step or record.get("step"),
            depth=base_depth + int(record.get("depth", 0)),
        )

    if not is_approval_step:
        origin = {name: record.get(name) for name in ("retry_of", "replay_of", "schedule", "project")}
        summary = _describe_acceptance(record)
        yield build_event(record["created"], "accepted", summary, input=job.input, request=job.request, **origin)
    for stored in job.events:
        kind = stored["kind"]
        if kind == "attempt":
            yield build_event(stored["started"], "started", f"Attempt {stored['attempt']}.", worker=stored["worker"])
            yield build_event(stored["us"], kind, _describe_failure(stored["outcome"]), **stored["outcome"])
        elif kind == "asked":
            yield build_event(stored["us"], kind, record.get("question") or "It waits for a person to approve it.")
        elif kind == "decision":
            yield build_event(stored["us"], kind, stored["summary"], stored.get("step"))
        else:
            actor = f" by {stored['by']}" if stored["by"] else ""
            ending = f": {stored['reason']}" if stored["reason"] else "."
            yield build_event(stored["us"], kind, f"{_DECISION_VERBS[kind]}{actor}{ending}")
    if "started" in record and not any(stored.get("started") == int(record["started"]) for stored in job.events):
        # A workflow starts and makes its first decisions at the same time. One microsecond sorts the start first.
        started_us = max(int(record["started"]) - 1, int(record["created"]))
        yield build_event(started_us, "started", f"Attempt {record['attempts']}.", worker=record.get("worker"))
    status = record["status"]
    if status in FINAL_STATUSES and not (is_approval_step and status == "success"):
        summary = _describe_failure(job.outcome) if "error" in job.outcome else record.get("code", "It succeeded.")
        yield build_event(record["changed"], status, summary, **job.outcome)


def _describe_acceptance(record: dict[str, str]) -> str:
    """Name the job's version and domain. The stored field `why` explains a version that a pin or a canary selected."""
    reason = f" ({record['why']})" if "why" in record else ""
    summary = f"Version {record['version']}{reason}; in the domain {record['domain']}."
    if "adjusted" in record:
        summary += f" The gateway filled in or converted: {record['adjusted']}."
    return summary


def _describe_failure(outcome: dict[str, Any]) -> str:
    return f"{outcome['error']['code']}: {outcome['error'].get('message', '')}"


def _limit_event_sizes(events: list[TraceEvent], max_bytes: int) -> list[TraceEvent]:
    """Truncate `events` in place, and drop the details past `max_bytes` in total. Failures get twice that limit."""
    used_bytes = 0
    for event in events:
        event.summary = event.summary[:_MAX_SUMMARY_CHARS]
        event.details = _truncate_value(event.details)
        size = len(msgspec.json.encode(event.details))
        limit = 2 * max_bytes if event.kind in ("error", "attempt") else max_bytes
        if used_bytes + size > limit:
            event.details = {"left_out": f"{size:,} bytes"}
        else:
            used_bytes += size
    return events


def _truncate_value(value: Any) -> Any:
    """Return `value` with its long strings and lists truncated, at any depth."""
    if isinstance(value, str) and len(value) > _MAX_STRING_CHARS:
        half = _MAX_STRING_CHARS // 2
        return f"{value[:half]}… ({len(value) - _MAX_STRING_CHARS:,} more characters) …{value[-half:]}"
    if isinstance(value, list):
        items = [*map(_truncate_value, value[:_MAX_LIST_ITEMS])]
        if len(value) > _MAX_LIST_ITEMS:
            items.append(f"({len(value) - _MAX_LIST_ITEMS:,} more items)")
        return items
    if isinstance(value, dict):
        return {key: _truncate_value(item) for key, item in value.items()}
    return value
