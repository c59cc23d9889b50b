"""Build the results of tool calls: short enough for a model's context, and with instructions for the next call."""

from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import msgspec

from skillq.errors import SkillqError
from skillq.results import Result

MAX_CHARACTERS = 20_000
JOB_URI_PREFIX = "skillq://jobs/"

_MAX_LISTED_FILES = 20
_MAX_ERROR_MESSAGE_LENGTH = 2000
_APPROVAL_NOTE = "A person must approve this job first. Tell the user, and call get_job later."
_UNFINISHED_NOTE = "The job has not ended. Call get_job with this job_id; do not run it again."


@dataclass
class ToolResult:
    text: str
    value: dict[str, Any] | None = None
    """The same result as MCP's structured content."""
    is_error: bool = False
    links: list[tuple[str, str]] = field(default_factory=list)
    """The name and the URI of each related MCP resource."""
    refusal: SkillqError | None = None
    """Set if the call was refused, and not if its job failed."""


def from_value(value: dict[str, Any]) -> ToolResult:
    """Return the JSON object `value` as a tool result."""
    return ToolResult(text=_encode_json(value), value=value)


def from_error(error: SkillqError) -> ToolResult:
    """Return the tool result of a call that was refused with `error`."""
    tool_result = from_job_result(Result.from_exception("", error))
    tool_result.refusal = error
    return tool_result


def from_text(text: str, offset: int, next_call: str) -> ToolResult:
    """Return up to MAX_CHARACTERS of `text` from `offset`. If more follows, tell the model to make `next_call`."""
    end = offset + MAX_CHARACTERS
    page = text[offset:end]
    if end < len(text):
        page += f"\n\n[Cut at character {end:,} of {len(text):,}. For more, call {next_call} and offset={end}.]"
    return ToolResult(text=page)


def from_file(content: bytes, offset: int, next_call: str) -> ToolResult:
    """Return a page of `content` as `from_text` does, or an error result if it is not UTF-8."""
    try:
        return from_text(content.decode("utf-8-sig"), offset, next_call)
    except UnicodeDecodeError:
        return ToolResult(text=f"This file of {len(content):,} bytes is not text. A skill can read it.", is_error=True)


def from_job_result(result: Result, offset: int = 0) -> ToolResult:
    """Return a page of the job's `result` from the character `offset`, with links to its output files."""
    full_text = format_job_result(result)
    job_uri = f"{JOB_URI_PREFIX}{result.job_id}"
    tool_result = from_text(full_text, offset, f'get_job with job_id="{result.job_id}"')
    tool_result.value = _to_dict_with_note(result)
    tool_result.is_error = result.error is not None
    tool_result.links = [
        (file.name, f"{job_uri}/files/{quote(file.name)}") for file in result.files[:_MAX_LISTED_FILES]
    ]
    if len(full_text) > MAX_CHARACTERS:  # Some hosts show the model the structured content, so it is truncated too.
        tool_result.value = _truncate_value(tool_result.value, tool_result.text)
        if result.job_id:
            tool_result.links.append(("the whole result", job_uri))
    return tool_result


def format_job_result(result: Result) -> str:
    """Return `result` as JSON text, with only the fields that matter to a model and are not empty."""
    value = _to_dict_with_note(result)
    fields = {
        name: value[name] for name in ("job_id", "status", "note", "error", "progress", "exit_code") if value.get(name)
    }
    if result.files:
        fields["files"] = [file.name for file in result.files]
    if result.ok:
        fields["data"] = value["data"]
    fields |= {name: value[name] for name in ("stdout", "stderr") if value[name]}
    return _encode_json(fields)


def _to_dict_with_note(result: Result) -> dict[str, Any]:
    """Return `result` as a dictionary. If the job has not ended, add a `note` that tells the model what to do."""
    value = result.to_dict()
    if not result.final:
        value["note"] = _APPROVAL_NOTE if result.status == "waiting" else _UNFINISHED_NOTE
    return value


def _truncate_value(value: dict[str, Any], page_text: str) -> dict[str, Any]:
    """Return the result dictionary `value` with `page_text` in place of its large fields."""
    error = value["error"]
    return value | {
        "data": None,
        "error": error and error | {"details": {}, "message": error["message"][:_MAX_ERROR_MESSAGE_LENGTH]},
        "stdout": "",
        "stderr": "",
        "files": value["files"][:_MAX_LISTED_FILES],
        "truncated": True,
        "text": page_text,
    }


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
