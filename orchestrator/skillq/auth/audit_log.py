"""Read the audit log and the daily usage counters, and record refused requests.

All other entries and counts are written by the Lua script that makes the change, in the same atomic step.
"""

import heapq
import secrets
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple, get_args

import msgspec

from skillq.auth.principal import Principal
from skillq.errors import SkillqError
from skillq.results import Record
from skillq.storage.operations import Operation, ScriptCall, decode_hash_reply
from skillq.text import sanitize_text

AuditKind = Literal["call", "refusal", "decision", "publish", "token"]
ANONYMOUS = Principal("-")
"""The principal under which requests without a valid token are recorded."""

_FILTERED_PAGE_SIZE = 1000
_MAX_FIELD_LENGTH = 200


class AuditEntry(Record):
    """One action of a project, or one refusal."""

    at: datetime
    project: str
    kind: AuditKind
    token: str = ""
    """The id of the token that acted. Empty for the operator."""
    skill: str = ""
    job_id: str = ""
    jobs: int = 1
    """The number of jobs or requests that the entry covers."""
    code: str = ""
    by: str = ""
    detail: str = ""


class DailyUsage(Record):
    """A project's job counts by outcome, and its total run time, for one day."""

    project: str
    day: date
    """In UTC."""
    success: int = 0
    error: int = 0
    cancelled: int = 0
    refused: int = 0
    run_s: float = 0


EntryFilter = Callable[[list[AuditEntry]], Operation[list[AuditEntry]]]
"""An operation that returns those objects of a page that the reader may see."""


class _StreamEntry(NamedTuple):
    stream_id: tuple[int, int]
    """Unix milliseconds and a sequence number."""
    entry: AuditEntry


def record_refusal(caller: Principal, skill: object, error: SkillqError, count: int = 1) -> Operation[None]:
    """Record that `count` requests of `caller` for `skill` were refused with `error`. An outage is not recorded."""
    if error.code == "UNAVAILABLE":
        return
    skill_name = skill if isinstance(skill, str) else ""
    message = "" if error.code == "INVALID_INPUT" else error.message  # That code's message can quote the input.
    fields = [sanitize_text(text[:_MAX_FIELD_LENGTH]) for text in (skill_name, error.code, message)]
    nonce = secrets.token_hex(8)
    yield ScriptCall("audit_refused_request", [caller.project, caller.id, *fields, count, nonce])


def list_audit_entries(
    projects: Sequence[str],
    kind: AuditKind | None,
    limit: int,
    until: datetime | None = None,
    filter_entries: EntryFilter | None = None,
) -> Operation[list[AuditEntry]]:
    """Return the latest `limit` entries of `projects` before `until` that `filter_entries` keeps, latest first.

    A `kind` of None selects every kind.
    """
    max_stream_id = str(max(round(until.timestamp() * 1000) - 1, 0)) if until else "+"
    candidates = []
    for project in projects:
        for stream_kind in [kind] if kind else get_args(AuditKind):
            candidates += yield from _read_stream(project, stream_kind, max_stream_id, limit, filter_entries)
    latest = heapq.nlargest(limit, candidates, key=lambda candidate: candidate.stream_id)
    return [candidate.entry for candidate in latest]


def get_daily_usage(projects: Sequence[str], days: int, token_id: str = "") -> Operation[list[DailyUsage]]:
    """Return the usage of `projects` on each of the last `days` days. With `token_id`, count only that token's."""
    usage = []
    for project in projects:
        account = f"{project}/{token_id}" if token_id else project
        for day_number, hash_reply in (yield ScriptCall("get_daily_usage", [account, days])):
            counts = {name: int(count) for name, count in decode_hash_reply(hash_reply).items()}
            run_s = counts.pop("run_us", 0) / 1e6
            day = date(1970, 1, 1) + timedelta(days=day_number)
            usage.append(DailyUsage(project=project, day=day, run_s=run_s, **counts))
    return usage


def _read_stream(
    project: str, kind: AuditKind, max_stream_id: str, limit: int, filter_entries: EntryFilter | None
) -> Operation[list[_StreamEntry]]:
    """Read pages of one stream backwards until `filter_entries` has kept `limit` entries or the stream ends."""
    page_size = _FILTERED_PAGE_SIZE if filter_entries else limit
    entries: list[_StreamEntry] = []
    while len(entries) < limit:
        rows = yield ScriptCall("list_audit_entries", [project, kind, max_stream_id, page_size])
        page = [_parse_entry(project, kind, *row) for row in rows]
        if filter_entries:
            visible_entries = yield from filter_entries([item.entry for item in page])
            visible_object_ids = set(map(id, visible_entries))
            page = [item for item in page if id(item.entry) in visible_object_ids]
        entries += page
        if len(rows) < page_size:
            break
        max_stream_id = f"({rows[-1][0].decode()}"  # The parenthesis makes the bound exclusive.
    return entries


def _parse_entry(project: str, kind: AuditKind, stream_id: bytes, hash_reply: list[bytes]) -> _StreamEntry:
    milliseconds, sequence_number = map(int, stream_id.split(b"-"))
    written_at = datetime.fromtimestamp(milliseconds / 1000, UTC)
    fields = decode_hash_reply(hash_reply) | {"at": written_at, "project": project, "kind": kind}
    return _StreamEntry((milliseconds, sequence_number), msgspec.convert(fields, AuditEntry, strict=False))
