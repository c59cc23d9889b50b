"""The options of a submission, and the `SubmitCommand` that is built from them.

To add a job option: declare it in `BatchOptions` or `JobOptions`, give `SubmitCommand` a field of the same name, set
that in `SubmitCommand.from_options`, and read it in storage/lua/scripts/submit_jobs.lua.
"""

import hashlib
import os
import re
from collections.abc import Container, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypedDict

import msgspec

from skillq import trace_context
from skillq.auth.principal import OPERATOR, Principal
from skillq.errors import SkillqError
from skillq.files.file_content import Blob, Content, LocalFile
from skillq.gateway.skill_route import SkillRoute
from skillq.gateway.skill_validator import to_json
from skillq.jobs.result_waiter import normalize_job_id
from skillq.limits import MAX_CONTEXT_KB, MAX_DELAY_S, MAX_FILES, MAX_FILES_MB, MB
from skillq.results import File
from skillq.text import sanitize_text

TimeSpec = float | timedelta | datetime
Files = Mapping[str, Content | str | os.PathLike[str]]

_DEFAULT_PRIORITY = 5
_MAX_KEY_CHARS = 1024
_MAX_ROUNDS = 20
_MAX_TRACE_ID_CHARS = 100
_MAX_YEAR = 2200
_MAX_PRELOADED_BYTES = 8 * MB
_MAX_PATH_PART_BYTES = 255
_MAX_PATH_DEPTH = 16
_FORBIDDEN_PATH_CHARACTERS = re.compile("[\x00-\x1f\ud800-\udfff]")


class BatchOptions(TypedDict, total=False):
    """The options that apply to any number of jobs."""

    priority: int
    """From 0 (first) to 9. The default is 5."""
    delay: TimeSpec | None
    """The earliest start: seconds from now, a timedelta, or a datetime with a time zone."""
    start_by: TimeSpec | None
    """The job ends as EXPIRED unless it has started by then. It takes the same types as `delay`."""
    context: Mapping[str, Any] | None
    """Skills read it as `current_job().context`. It is not part of the input, so models cannot set it."""
    webhook: str | None
    """A URL to which the result is posted, with a signature. The operator must have granted its host."""


class JobOptions(BatchOptions, total=False):
    """All options of a single job."""

    files: Files | None
    """Input files by name: bytes, text, or a `Path` to read."""
    idempotency_key: str | None
    """A request with the same key, input, context and files returns the same job, for as long as that is kept."""
    content_key: str | None
    """Any request with the same key returns the same job id, until the key has been unused for 400 days."""
    request: str | None
    """The user's text that led to this call. Traces show it, and feedback and `skills suggest` learn from it."""
    rounds: int | None
    """With `request`: how many rounds a model needed to choose this skill. The default is 1."""
    trace: str | None
    """The id of the agent trace that this job belongs to."""


BATCH_OPTION_NAMES = BatchOptions.__optional_keys__
JOB_OPTION_NAMES = JobOptions.__optional_keys__


class ScheduleFiring(msgspec.Struct):
    schedule_key: str
    at_s: int
    next_at_s: int


class ParentCall(msgspec.Struct, omit_defaults=True):
    """The running job that submits a child through `skillq.call`."""

    job_id: str
    lease_token: str
    call_key: str
    call_record: str
    """The `CallRecord` as JSON. It is stored if the child is at-most-once."""
    question: str | None = None
    """If set, the child waits for approval with this question."""


class SubmitCommand(msgspec.Struct, omit_defaults=True, kw_only=True):
    """Everything about a submission except its skill and its inputs. submit_jobs.lua reads the fields by name."""

    # From the caller's options.
    priority: int
    delay_s: float | None = None
    start_at_s: float | None = None
    """An absolute `delay`, in seconds since the epoch."""
    start_within_s: float | None = None
    start_by_s: float | None = None
    """An absolute `start_by`, in seconds since the epoch."""
    context: str | None = None
    """As JSON."""
    webhook: str | None = None
    idempotency_key: str | None = None
    """In its stored form, from `build_stored_key`. So is `content_key`."""
    content_key: str | None = None
    request: str | None = None
    rounds: int | None = None
    trace: str | None = None

    # From the caller's identity. Both are None for the operator.
    project: str | None = None
    token_id: str | None = None
    traceparent: str | None = None

    # From the feature that submits the job.
    retry_of: str | None = None
    is_resume: bool = False
    """The workflow continues from the step results of the run `retry_of`."""
    replay_of: str | None = None
    firing: ScheduleFiring | None = None
    parent_call: ParentCall | None = None
    secrets: str | None = None
    """The `writeOnly` values that the job inherits from an earlier or enclosing job, as a JSON list."""
    masking_digests: str | None = None
    """Earlier versions whose `writeOnly` fields also apply to the job, separated by spaces."""

    # For the gateway only. `drop_local_fields` removes these.
    caller: Principal
    files: dict[str, Content | LocalFile] = {}
    job_ids: Sequence[str] = ()
    """One id for each input, if they must be known before the submission."""
    requires_script: bool = False
    """Reject a skill that has no scripts."""
    route: SkillRoute | None = None
    """A version that was chosen beforehand. No name needs to resolve to it."""

    @classmethod
    def from_options(cls, options: JobOptions, caller: Principal = OPERATOR) -> "SubmitCommand":
        """Validate `options` and read its files. An unknown key is a TypeError, and a bad value a SkillqError."""
        if unknown_names := options.keys() - JOB_OPTION_NAMES:
            raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")
        priority = options.get("priority", _DEFAULT_PRIORITY)
        if type(priority) is not int or not 0 <= priority <= 9:
            raise _make_input_error(f"priority must be an integer from 0 (first) to 9, got {priority!r:.40}.")
        command = cls(priority=priority, caller=caller, webhook=options.get("webhook"))
        command.traceparent = trace_context.get_current_traceparent() or None
        if caller.id:
            command.project = caller.project
            command.token_id = caller.id
        command._set_start_times(options.get("delay"), options.get("start_by"))
        if (context := options.get("context")) is not None:
            if not isinstance(context, Mapping):
                raise _make_input_error(f"context must be a mapping, got {type(context).__name__}.")
            command.context = to_json(dict(context), "context", MAX_CONTEXT_KB * 1024).decode()
        if (idempotency_key := options.get("idempotency_key")) is not None:
            command.idempotency_key = build_stored_key(caller, idempotency_key)
        if (content_key := options.get("content_key")) is not None:
            command.content_key = build_stored_key(caller, content_key)
        if (request := options.get("request")) is not None:
            command._set_request(request, options.get("rounds") or 1)
        if (trace := options.get("trace")) is not None:
            command.trace = normalize_job_id(trace)[:_MAX_TRACE_ID_CHARS]
        if files := options.get("files"):
            command.files = read_files(files)
        return command

    def drop_local_fields(self) -> "SubmitCommand":
        """Return a copy whose JSON has only the fields for submit_jobs.lua."""
        unset = msgspec.UNSET
        return msgspec.structs.replace(
            self, caller=unset, files=unset, job_ids=unset, requires_script=unset, route=unset
        )

    def compute_fingerprint(self, skill: str, input_json: bytes, files: Sequence[File]) -> str:
        """Return the hash that two requests with one idempotency key must share. It ignores timing and priority."""
        request = [skill, msgspec.json.decode(input_json), msgspec.json.decode(self.context or "{}")]
        file_hashes = {file.name: file.sha256[:32] for file in files}
        return _hash_bytes(msgspec.json.encode([request, file_hashes], order="sorted"))

    def _set_start_times(self, delay: TimeSpec | None, start_by: TimeSpec | None) -> None:
        if isinstance(delay, datetime):
            self.start_at_s = _to_timestamp("delay", delay)
        elif delay is not None:
            self.delay_s = _to_seconds("delay", delay)
        if start_by is None:
            return
        if isinstance(start_by, datetime):
            self.start_by_s = latest_s = _to_timestamp("start_by", start_by)
            earliest_s = self.start_at_s
        else:
            self.start_within_s = latest_s = _to_seconds("start_by", start_by)
            earliest_s = self.delay_s
        if earliest_s is not None and earliest_s >= latest_s:
            raise _make_input_error(
                f"start_by ({start_by}) must be later than delay ({delay}), or the job could never start."
            )

    def _set_request(self, request: str, rounds: int) -> None:
        if not isinstance(request, str):
            raise _make_input_error(f"request must be a string, got {type(request).__name__}.")
        if type(rounds) is not int or rounds < 1:
            raise _make_input_error(f"rounds must be an integer of at least 1, got {rounds!r:.40}.")
        self.request = sanitize_text(request)
        self.rounds = min(rounds, _MAX_ROUNDS)


def encode_options(options: JobOptions) -> dict[str, Any]:
    """Validate `options`, and return those that are set, except `files`, as the fields of an HTTP request body."""
    command = SubmitCommand.from_options(options | {"files": None})
    fields: dict[str, Any] = {}
    for name, value in options.items():
        if value is None or name == "files":
            continue
        if isinstance(value, datetime) and name in ("delay", "start_by"):
            fields[name] = datetime.fromtimestamp(value.timestamp(), UTC)
        elif name == "delay":
            fields[name] = command.delay_s
        elif name == "start_by":
            fields[name] = command.start_within_s
        elif name == "context":
            fields[name] = msgspec.Raw(command.context or "null")
        elif name in ("idempotency_key", "content_key"):
            # JSON cannot hold the lone surrogates of an undecodable file name, which is a likely key.
            fields[name] = str(value).encode(errors="backslashreplace").decode()
        else:
            fields[name] = getattr(command, name)
    return fields


def build_stored_key(caller: Principal, key: object) -> str:
    """Return the hash under which the idempotency or content `key` of the project of `caller` is stored."""
    if not isinstance(key, str) or not 0 < len(key) <= _MAX_KEY_CHARS:
        raise _make_input_error(
            f"idempotency_key or content_key must be a string of 1 to {_MAX_KEY_CHARS} characters, got {key!r:.40}."
        )
    return caller.key_prefix + _hash_bytes(key.encode(errors="surrogatepass"))


def read_files(files: Files) -> dict[str, Content | LocalFile]:
    """Validate the option `files`, and read its paths. After the first few megabytes, a path becomes a LocalFile."""
    if not isinstance(files, Mapping):
        raise _make_input_error(
            f'files must map names to contents, as in {{"a.csv": b"…"}}, got {type(files).__name__}.'
        )
    if len(files) > MAX_FILES:
        raise SkillqError("TOO_LARGE", f"A job takes at most {MAX_FILES:,} files, got {len(files):,}.")
    contents: dict[str, Content | LocalFile] = {}
    remaining_bytes = _MAX_PRELOADED_BYTES
    for name, content in files.items():
        check_file_name(name, files)
        if isinstance(content, os.PathLike):
            contents[name] = _read_path(Path(content), remaining_bytes)
        elif isinstance(content, str):
            contents[name] = sanitize_text(content).encode()
        elif isinstance(content, bytes | bytearray | memoryview):
            contents[name] = bytes(content)
        elif isinstance(content, Blob):
            contents[name] = content
        else:
            raise _make_input_error(f'The file "{name}" must be bytes, text or a Path, not {type(content).__name__}.')
        remaining_bytes -= len(contents[name])
    return contents


def check_file_name(name: object, files: Container[str]) -> None:
    """Raise INVALID_INPUT unless `name` is a safe relative path, none of whose directories is also among `files`."""
    parts = name.split("/") if isinstance(name, str) else [""]
    if len(parts) > _MAX_PATH_DEPTH or not all(map(_is_valid_path_part, parts)):
        raise _make_input_error(f'{name!r:.80} cannot name a file. Use a relative path such as "data/a.csv".')
    for depth in range(1, len(parts)):
        if (parent := "/".join(parts[:depth])) in files:
            raise _make_input_error(f'files has "{name}", but its directory "{parent}" is also given as a file.')


def _is_valid_path_part(part: str) -> bool:
    if part in ("", ".", "..") or _FORBIDDEN_PATH_CHARACTERS.search(part):
        return False
    return len(part.encode()) <= _MAX_PATH_PART_BYTES


def _read_path(path: Path, max_bytes: int) -> bytes | LocalFile:
    """Return the content of `path`, or a LocalFile if it is larger than `max_bytes`."""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size > max(max_bytes, 0):
                return LocalFile(path, size)
            content = file.read(MAX_FILES_MB * MB + 1)  # A pipe reports a size of 0.
    except OSError as error:
        raise _make_input_error(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILES_MB * MB:
        raise SkillqError("TOO_LARGE", f"{path} gives more than {MAX_FILES_MB} MB. Save it as a file first.")
    return content


def _to_timestamp(option_name: str, time: datetime) -> float:
    if time.utcoffset() is None:
        raise _make_input_error(f"{option_name} needs a time zone, as in datetime.now(UTC), got {time}.")
    if time.year > _MAX_YEAR:
        raise _make_input_error(f"{option_name} must not be later than the year {_MAX_YEAR}, got {time}.")
    return time.timestamp()


def _to_seconds(option_name: str, duration: float | timedelta) -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if type(seconds) not in (int, float) or not 0 <= seconds <= MAX_DELAY_S:
        raise _make_input_error(
            f"{option_name} must be a datetime, or a duration from 0 seconds to ten years, got {duration!r:.40}."
        )
    return seconds


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _make_input_error(message: str) -> SkillqError:
    return SkillqError("INVALID_INPUT", message)
