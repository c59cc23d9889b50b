"""The tool definitions for a model: seven general tools for the whole catalog, or one tool for each selected skill."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from skillq.catalog.manifest import Manifest, fold_name
from skillq.errors import SkillqError, format_suggestion
from skillq.schema.tool_schemas import build_tool_schema
from skillq.service import ServiceProtocol
from skillq.storage.operations import Operation

MAX_TOOLS = 128
_MAX_NAME_LENGTH = 48
_MAX_DESCRIPTION_LENGTH = 1024
_MAX_SUFFIX_LENGTH = 400
"""For each of the scripts and the hints that follow a skill's description."""
_MAX_LISTED_SCRIPTS = 20


@dataclass
class Tool:
    name: str
    description: str
    schema: dict[str, Any]
    skill: str | None = None
    """The skill that the tool runs. None for a general tool."""
    is_read_only: bool = False


@dataclass
class SkillSelector:
    """Selects each skill that matches any of these fields. It is false if all of them are empty."""

    skills: Sequence[str] = ()
    """Names, or glob patterns such as `data.*`."""
    tags: Sequence[str] = ()
    domains: Sequence[str] = ()

    def __bool__(self) -> bool:
        return bool(self.skills or self.tags or self.domains)

    def matches_skill(self, skill: Manifest) -> bool:
        matches_name = any(fnmatchcase(skill.name, pattern) for pattern in self.skills)
        matches_tag = not set(map(fold_name, self.tags)).isdisjoint(map(fold_name, skill.tags))
        return matches_name or matches_tag or skill.domain in map(str.lower, self.domains)


@dataclass
class Tools:
    """A list of tools, with a property for the format of each provider's `tools` parameter."""

    all: list[Tool]

    @property
    def openai(self) -> list[Any]:
        """The definitions for OpenAI's Chat Completions API."""
        return [{"type": "function", "function": _to_openai_function(tool)} for tool in self.all]

    @property
    def openai_responses(self) -> list[Any]:
        """The definitions for OpenAI's Responses API. Strict mode cannot express a free-form object, so it is off."""
        return [{"type": "function", **_to_openai_function(tool), "strict": False} for tool in self.all]

    @property
    def anthropic(self) -> list[Any]:
        """The definitions for Anthropic's Messages API."""
        return [{"name": tool.name, "description": tool.description, "input_schema": tool.schema} for tool in self.all]


def build_tools(service: ServiceProtocol, selector: SkillSelector, include_general: bool = False) -> Operation[Tools]:
    """Return a tool for each skill that `selector` matches, or the general tools if `selector` is empty.

    The skills' tools come with get_job, to wait for a slow job, or with `include_general` with all general tools.
    """
    if not selector:
        return Tools(list(GENERAL_TOOLS.values()))
    general_tools = list(GENERAL_TOOLS.values()) if include_general else [GENERAL_TOOLS["get_job"]]
    skills = yield from _select_skills(service, selector)
    if len(general_tools) + len(skills) > MAX_TOOLS:
        raise SkillqError(
            "TOO_LARGE",
            f"The selection has {len(skills):,} skills, and a model accepts at most {MAX_TOOLS} tools. "
            "Select fewer, or none to get the search tools.",
        )
    name_counts = Counter([*GENERAL_TOOLS, *(_to_tool_name(skill.name) for skill in skills)])
    skill_tools = [_define_skill_tool(skill, name_counts[_to_tool_name(skill.name)] > 1) for skill in skills]
    return Tools(general_tools + skill_tools)


def _select_skills(service: ServiceProtocol, selector: SkillSelector) -> Operation[list[Manifest]]:
    """Return the skills that `selector` matches. Raise SKILL_NOT_FOUND for a pattern or a selector with no match."""
    skills = yield from service.list_skills()
    names = [skill.name for skill in skills]
    for pattern in selector.skills:
        if not any(fnmatchcase(name, pattern) for name in names):
            suggestion = format_suggestion(pattern, names)
            raise SkillqError("SKILL_NOT_FOUND", f'No skill is named "{pattern:.200}".{suggestion}')
    selected = list(filter(selector.matches_skill, skills))
    if not selected:
        raise SkillqError("SKILL_NOT_FOUND", "No skill has one of these tags or domains.")
    return selected


def _to_openai_function(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.schema}


def _to_tool_name(skill_name: str) -> str:
    """Return `skill_name` with only the characters and the length that every provider accepts."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", skill_name)[:_MAX_NAME_LENGTH]


def _define_skill_tool(skill: Manifest, has_name_collision: bool) -> Tool:
    name = _to_tool_name(skill.name)
    if has_name_collision:
        hash_suffix = f"_{hashlib.sha256(skill.name.encode()).hexdigest()[:8]}"
        name = name[: _MAX_NAME_LENGTH - len(hash_suffix)] + hash_suffix
    scripts = f" Its scripts: {', '.join(skill.scripts[:_MAX_LISTED_SCRIPTS])}." if skill.scripts else ""
    hints = "".join(f" {hint}" for hint in skill.hints)
    suffix = scripts[:_MAX_SUFFIX_LENGTH] + hints[:_MAX_SUFFIX_LENGTH]
    description = (skill.description or skill.name)[: _MAX_DESCRIPTION_LENGTH - len(suffix)] + suffix
    return Tool(name=name, description=description, schema=build_tool_schema(skill.input), skill=skill.name)


def _define_general_tool(
    name: str, description: str, required: list[str], /, *, is_read_only: bool = False, **properties: Any
) -> Tool:
    schema = {"type": "object", "properties": properties, "required": required}
    return Tool(name=name, description=description, schema=schema, is_read_only=is_read_only)


def _build_string_schema(description: str) -> dict[str, Any]:
    return {"type": "string", "description": description}


_SKILL_NAME_SCHEMA = _build_string_schema("The skill's name")
_JOB_ID_SCHEMA = _build_string_schema("The job_id of an earlier result")
_OFFSET_SCHEMA = {"type": "integer", "minimum": 0, "description": "The character to go on from, if the text was cut"}
_RUN_PROPERTIES: dict[str, Any] = {
    "files": {
        "type": "object",
        "additionalProperties": {"type": "string"},
        "description": "Text files to send, by name",
    },
    "files_from": _build_string_schema(
        "The job_id of an earlier job, whose input and output files this one should get. "
        "Files that the earlier job deleted are left out, and renamed ones have only their new name"
    ),
    "request": _build_string_schema("What the user asked for, in a sentence"),
    "idempotency_key": _build_string_schema("Any unique text. A call that is repeated with it runs only once"),
}
GENERAL_TOOLS = {
    tool.name: tool
    for tool in (
        _define_general_tool(
            "search_skills",
            "Find skills for a task. Gives names and descriptions, best first.",
            ["query"],
            is_read_only=True,
            query=_build_string_schema("The task, in a few words"),
            limit={"type": "integer", "minimum": 1, "maximum": 20, "default": 10},
            tags={
                "type": "array",
                "items": {"type": "string"},
                "default": [],
                "description": "Only skills with one of these",
            },
            domains={
                "type": "array",
                "items": {"type": "string"},
                "default": [],
                "description": "Only skills in one of these",
            },
        ),
        _define_general_tool(
            "load_skill",
            "Read a skill before using it: its instructions, input schema, scripts and files.",
            ["name"],
            is_read_only=True,
            name=_SKILL_NAME_SCHEMA,
        ),
        _define_general_tool(
            "read_skill_resource",
            "Read one of a skill's files.",
            ["name", "path"],
            is_read_only=True,
            name=_SKILL_NAME_SCHEMA,
            path=_build_string_schema("As load_skill lists it"),
            offset=_OFFSET_SCHEMA,
        ),
        _define_general_tool(
            "run_skill",
            "Run a skill or a workflow. If it has not ended, call get_job with its job_id. Do not run it again.",
            ["name"],
            name=_SKILL_NAME_SCHEMA,
            input={"type": "object", "description": "As the skill's input schema asks"},
            **_RUN_PROPERTIES,
        ),
        _define_general_tool(
            "run_skill_script",
            "Run one of a skill's scripts in a sandbox.",
            ["name", "script"],
            name=_SKILL_NAME_SCHEMA,
            script=_build_string_schema("Its path in the skill"),
            args={"type": "array", "items": {"type": "string"}},
            stdin={"type": "string"},
            **_RUN_PROPERTIES,
        ),
        _define_general_tool(
            "get_job",
            "Wait a while for a job and give its result. Also reads the rest of a long result, or a file that it made.",
            ["job_id"],
            is_read_only=True,
            job_id=_JOB_ID_SCHEMA,
            file=_build_string_schema("A name from the result's files"),
            offset=_OFFSET_SCHEMA,
        ),
        _define_general_tool("cancel_job", "Stop a job that has not ended.", ["job_id"], job_id=_JOB_ID_SCHEMA),
    )
}
