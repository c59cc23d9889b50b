"""The `@skill` decorator for the operator's own functions, and the hook decorators for the processes that run them.

They only register a function here. loaders/function_modules.py reads the skills, and the worker calls the hooks.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, overload

_F = TypeVar("_F", bound=Callable[..., Any])

DJANGO_STATE_VARIABLE = "SKILLQ_DJANGO_TEST_STATE"
"""The environment variable in which `skillq_client` names the state file of django_isolation.py."""

declared_skills: list[tuple[Callable[..., Any], dict[str, Any]]] = []
"""Each decorated function with its options, in the order of definition."""
hooks: dict[str, list[Callable[..., Any]]] = {"start": [], "before": [], "after": [], "fork": []}
"""The callbacks by event. Those of `fork` run in the fork server, before it forks function processes."""


@overload
def skill(name: _F, /) -> _F: ...
@overload
def skill(
    name: str | None = None,
    *,
    description: str = ...,
    version: str = ...,
    domain: str = ...,
    tags: Sequence[str] = ...,
    aliases: Sequence[str] = ...,
    icon: str = ...,
    examples: Sequence[Any] = ...,
    not_for: Sequence[str] = ...,
    timeout_s: float = ...,
    retries: int = ...,
    retry_delay_s: float = ...,
    at_most_once: bool = ...,
    concurrency: int = ...,
    rate: str = ...,
    confirm: bool = ...,
    calls: Sequence[str] = ...,
) -> Callable[[_F], _F]: ...
def skill(name: Any = None, **options: Any) -> Any:
    """Register a function as a skill. The function is returned unchanged, and runs in the worker without a sandbox.

    `name` defaults to the function's name, and `description` to its docstring. The other options have the same meaning
    as the keys of SKILL.md.
    """

    def register_function(function: _F) -> _F:
        has_explicit_name = name is not None and not callable(name)
        declared_skills.append((function, options | {"name": name} if has_explicit_name else options))
        return function

    return register_function(name) if callable(name) else register_function


def on_start(hook: _F) -> _F:
    """Call `hook()` in each process that will run functions, before its first job."""
    hooks["start"].append(hook)
    return hook


def before_job(hook: _F) -> _F:
    """Call `hook(job)` before each function job. If it raises, the job fails."""
    hooks["before"].append(hook)
    return hook


def after_job(hook: _F) -> _F:
    """Call `hook(job, error)` after each function job. `error` is None unless the job raised."""
    hooks["after"].append(hook)
    return hook
