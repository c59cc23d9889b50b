"""Run the skills of LLM agents as jobs, with input validation, a queue for each domain and sandboxed execution."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skillq.errors import SkillError, SkillqError
from skillq.runtime.decorators import after_job, before_job, on_start, skill
from skillq.runtime.job_context import current_job, progress
from skillq.runtime.skill_calls import call

if TYPE_CHECKING:
    from skillq.agent.agent import Agent, Answer
    from skillq.client.async_client import AsyncClient, AsyncJob
    from skillq.client.sync_client import Client, Job
    from skillq.results import JobInfo, Result

__all__ = [
    "Agent",
    "Answer",
    "AsyncClient",
    "AsyncJob",
    "Client",
    "Job",
    "JobInfo",
    "Result",
    "SkillError",
    "SkillqError",
    "after_job",
    "before_job",
    "call",
    "current_job",
    "on_start",
    "progress",
    "skill",
]

# Every sandbox imports this package, so the names that need a third-party library are imported on first use.
_MODULES_BY_LAZY_NAME = {
    "Agent": "skillq.agent.agent",
    "Answer": "skillq.agent.agent",
    "AsyncClient": "skillq.client.async_client",
    "AsyncJob": "skillq.client.async_client",
    "Client": "skillq.client.sync_client",
    "Job": "skillq.client.sync_client",
    "JobInfo": "skillq.results",
    "Result": "skillq.results",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES_BY_LAZY_NAME:
            raise AttributeError(f"module 'skillq' has no attribute {name!r}")
        return getattr(import_module(_MODULES_BY_LAZY_NAME[name]), name)
