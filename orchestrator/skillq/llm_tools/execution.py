"""Run a model's tool calls. Every job is submitted before any is waited for, and an error is a tool result too."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import msgspec

from skillq import json_decoding
from skillq.catalog.manifest import Manifest
from skillq.errors import SkillqError, format_suggestion
from skillq.files.file_content import Content
from skillq.gateway import script_requests
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.gateway.submit_options import JobOptions
from skillq.jobs.result_waiter import normalize_job_id
from skillq.llm_tools import tool_results
from skillq.llm_tools.definitions import GENERAL_TOOLS, Tools
from skillq.llm_tools.tool_results import MAX_CHARACTERS, ToolResult
from skillq.service import JobRequest, SearchQuery, ServiceProtocol
from skillq.service.job_actions import cancel_job, load_file
from skillq.storage.operations import Operation
from skillq.storage.retry import Deadline

DEFAULT_WAIT_S = 25
"""Below the shortest timeout of MCP hosts, which is 30 s."""

_APPROVAL_CHECK_INTERVAL_S = 1
_MAX_LISTED_PATHS = 100
_MAX_LISTED_EXAMPLES = 5
_MAX_HIT_DESCRIPTION_LENGTH = 400
_MAX_SKILL_DESCRIPTION_LENGTH = 2000


class ToolCall(NamedTuple):
    name: str
    arguments: Any
    """A mapping, or JSON text."""


class _PendingJob(NamedTuple):
    """A job whose result, from the character `offset` on, answers a tool call."""

    job_id: str
    offset: int = 0


def run_tool_calls(
    service: ServiceProtocol, tools: Tools, calls: Sequence[ToolCall], context: Mapping[str, Any] | None, wait_s: float
) -> Operation[list[ToolResult]]:
    """Return a result for each of `calls`. Their jobs get the option `context`, and share a wait of `wait_s`."""
    deadline = Deadline(wait_s)
    started = []
    for call in calls:
        try:
            started.append((yield from _start_call(service, tools, call, context)))
        except SkillqError as error:
            started.append(tool_results.from_error(error))
    results = []
    for item in started:
        try:
            results.append(
                item if isinstance(item, ToolResult) else (yield from _wait_for_job(service, item, deadline))
            )
        except SkillqError as error:
            results.append(tool_results.from_error(error))
    return results


def _wait_for_job(service: ServiceProtocol, job: _PendingJob, deadline: Deadline) -> Operation[ToolResult]:
    """Wait until `job` ends or `deadline` expires. Stop early if it needs approval, so the model tells the user."""
    while True:
        timeout_s = deadline.get_remaining_s(_APPROVAL_CHECK_INTERVAL_S)
        result = yield from service.wait_for_result(job.job_id, timeout_s)
        if result.status == "running" and (yield from service.list_job_approvals(job.job_id)):
            result.status = "waiting"  # A skill that the job called waits for approval.
        if result.final or result.status == "waiting" or timeout_s < _APPROVAL_CHECK_INTERVAL_S:
            return tool_results.from_job_result(result, job.offset)


def _start_call(
    service: ServiceProtocol, tools: Tools, call: ToolCall, context: Mapping[str, Any] | None
) -> Operation[ToolResult | _PendingJob]:
    """Return the result of `call`, or the job that will provide it."""
    tool = next((tool for tool in tools.all if tool.name == call.name), None)
    if tool is None:
        suggestion = format_suggestion(call.name, [tool.name for tool in tools.all])
        raise SkillqError("SKILL_NOT_FOUND", f"There is no tool {call.name!a:.100}.{suggestion}")
    arguments = _decode_arguments(call.arguments)
    if tool.skill:
        return _PendingJob((yield from service.submit_job(JobRequest(tool.skill, arguments, {"context": context}))))
    arguments = _validate_arguments(tool.name, arguments)
    offset = arguments.get("offset", 0)
    match tool.name:
        case "search_skills":
            return (yield from _search_skills(service, arguments))
        case "load_skill":
            return (yield from _describe_skill(service, arguments["name"]))
        case "read_skill_resource":
            content = yield from service.read_resource(arguments["name"], arguments["path"])
            return tool_results.from_file(content, offset, "this again with the same path")
        case "get_job" if "file" in arguments:
            content = yield from load_file(service, normalize_job_id(arguments["job_id"]), arguments["file"])
            return tool_results.from_file(content, offset, "this again with the same file")
        case "get_job":
            return _PendingJob(normalize_job_id(arguments["job_id"]), offset)
        case "cancel_job":
            return (yield from _cancel_and_describe_job(service, normalize_job_id(arguments["job_id"])))
        case _:
            is_script = tool.name == "run_skill_script"
            return _PendingJob((yield from _submit_job(service, arguments, context, is_script=is_script)))


def _decode_arguments(arguments: Any) -> Any:
    """Return `arguments`, decoded if they are JSON text. Blank text is an empty object."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json_decoding.decode_exact(arguments.encode() if arguments.strip() else b"{}")
    except ValueError as error:
        raise SkillqError("INVALID_INPUT", f"The arguments are not JSON: {error}.") from None


def _validate_arguments(tool_name: str, arguments: Any) -> dict[str, Any]:
    """Return the `arguments` of a general tool, validated and coerced as a skill's input is, with their defaults."""
    validated_json = _get_validator(tool_name).validate_input(to_json(arguments, "input"))
    validated: dict[str, Any] = msgspec.json.decode(validated_json)
    if "input" in validated and isinstance(skill_input := arguments.get("input"), dict | str):
        validated["input"] = _decode_arguments(skill_input)  # Validation has rounded its long numbers.
    return validated


@functools.cache
def _get_validator(tool_name: str) -> SkillValidator:
    schema = GENERAL_TOOLS[tool_name].schema
    return SkillValidator(Manifest(name=tool_name, version="", kind="typed", digest="", input=schema))


def _search_skills(service: ServiceProtocol, arguments: dict[str, Any]) -> Operation[ToolResult]:
    query = SearchQuery(
        text=arguments["query"], limit=arguments["limit"], tags=arguments["tags"], domains=arguments["domains"]
    )
    hits = yield from service.search_skills(query)
    skills = [
        {"name": hit.name, "domain": hit.domain, "description": hit.description[:_MAX_HIT_DESCRIPTION_LENGTH]}
        for hit in hits
    ]
    return tool_results.from_value({"skills": skills, "domains": hits.domains})


def _describe_skill(service: ServiceProtocol, name: str) -> Operation[ToolResult]:
    """Return the result of load_skill: what a model must know to call the skill, without empty fields."""
    skill = yield from service.get_skill(name)
    instructions = yield from service.get_instructions(name)
    resources = yield from service.list_resources(name)
    fields: dict[str, Any] = {
        "name": skill.name,
        "description": skill.description[:_MAX_SKILL_DESCRIPTION_LENGTH],
        "kind": skill.kind,
    }
    if skill.kind not in ("script", "instructions"):
        fields["input_schema"] = skill.input
        fields["errors"] = skill.errors
        fields["examples"] = msgspec.to_builtins(skill.examples[:_MAX_LISTED_EXAMPLES])
    fields |= {
        "not_for": skill.not_for[:_MAX_LISTED_EXAMPLES],
        "hints": skill.hints,
        "needs_approval": skill.confirm,
        "scripts": skill.scripts[:_MAX_LISTED_PATHS],
        "files": resources[:_MAX_LISTED_PATHS],
        "instructions": instructions[:MAX_CHARACTERS].strip(),
    }
    if len(instructions) > MAX_CHARACTERS:
        fields["instructions"] += "\n\n[Cut. read_skill_resource gives the whole of SKILL.md.]"
    return tool_results.from_value({key: value for key, value in fields.items() if value})


def _cancel_and_describe_job(service: ServiceProtocol, job_id: str) -> Operation[ToolResult]:
    yield from cancel_job(service, job_id)
    result = tool_results.from_job_result((yield from service.wait_for_result(job_id, 0)))
    result.is_error = False  # The job has the error CANCELLED, but the tool call succeeded.
    return result


def _submit_job(
    service: ServiceProtocol, arguments: dict[str, Any], context: Mapping[str, Any] | None, *, is_script: bool
) -> Operation[str]:
    """Submit the job of a call of run_skill or, with `is_script`, of run_skill_script. Return its id."""
    inherited_files = {}
    if source_job_id := arguments.get("files_from"):
        inherited_files = yield from _collect_job_files(service, normalize_job_id(source_job_id))
    options = JobOptions(
        context=context,
        files=inherited_files | arguments.get("files", {}),
        idempotency_key=arguments.get("idempotency_key") or None,
        request=arguments.get("request") or None,
    )
    job_input = arguments.get("input")
    if is_script:
        job_input = script_requests.build_script_input(
            arguments["script"], arguments.get("args", ()), arguments.get("stdin", "")
        )
    return (yield from service.submit_job(JobRequest(arguments["name"], job_input, options, is_script=is_script)))


def _collect_job_files(service: ServiceProtocol, job_id: str) -> Operation[dict[str, Content]]:
    """Return the input files that `job_id` did not delete, overlaid with its output files."""
    result = yield from service.wait_for_result(job_id, 0)
    if not result.final:
        raise SkillqError("CONFLICT", f"files_from: job {job_id} has not ended. Call get_job until it has.")
    files = {}
    for file in result.files:
        files[file.name] = yield from service.read_file(job_id, file.name, [file])
    input_names = (yield from service.analytics.inspect_job(job_id)).files
    if input_names and result.usage:  # Without `usage`, no attempt has reported an outcome.
        deleted_names = yield from _get_deleted_files(service, job_id, result.status)
        input_names = [name for name in input_names if name not in deleted_names]
    for name in _omit_replaced(input_names, files):
        files[name] = yield from service.read_file(job_id, name, is_input=True)
    return files


def _get_deleted_files(service: ServiceProtocol, job_id: str, status: str) -> Operation[set[str]]:
    """Return the names of the input files that `job_id` deleted or renamed. `status` is its final status.

    They are the optional field `deleted_files` of the stored outcome, which the trace has and `Result` lacks.
    """
    trace = yield from service.analytics.get_trace(job_id)
    for event in trace.frames:
        if event.job_id == job_id and event.kind == status and "usage" in event.details:
            return set(event.details.get("deleted_files", ()))
    raise SkillqError(
        "CONFLICT",
        f"files_from: the trace of job {job_id} omits which input files it deleted, because the trace is too large "
        "or the skill's version was deleted. Pass the files in `files`.",
    )


def _omit_replaced(names: Iterable[str], newer_names: Collection[str]) -> list[str]:
    """Return the `names` whose path no newer file uses, as a file or as a directory."""
    newer_directories = {str(parent) for name in newer_names for parent in PurePosixPath(name).parents}
    return [
        name
        for name in names
        if name not in newer_names
        and name not in newer_directories
        and not any(str(parent) in newer_names for parent in PurePosixPath(name).parents)
    ]
