"""The commands. Each `define_*` function adds a command's options to its parser, and binds the handler that runs it.

Accessing a submodule as an attribute of this package imports it, so a command loads only the modules that it needs.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from skillq.cli.commands import (
        agent,
        doctor,
        init,
        jobs,
        map_inputs,
        policy,
        processes,
        projects,
        publish,
        run,
        search,
        serve,
        skills,
        status,
        watch,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return import_module(f"{__name__}.{name}")


__all__ = [
    "agent",
    "doctor",
    "init",
    "jobs",
    "map_inputs",
    "policy",
    "processes",
    "projects",
    "publish",
    "run",
    "search",
    "serve",
    "skills",
    "status",
    "watch",
]
