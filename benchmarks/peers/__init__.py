"""The peer systems. Each module has a `start` context manager that yields a Target."""

import contextlib
import importlib
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.rows import TargetFactory
from tests.harness import Process, build_clean_environment

PROCESSES = 2


def lazy_factory(module: str, **options: Any) -> TargetFactory:
    """Return a factory that imports `module` on first use, so that other rows run without that peer installed."""
    return lambda directory: importlib.import_module(f"{__name__}.{module}").start(directory, **options)


@contextlib.contextmanager
def run_module(log: Path, *arguments: Any, **variables: Any) -> Iterator[Process]:
    """Run `python -m ARGUMENTS` in the repository root, with `variables` in its environment."""
    argv, root = [sys.executable, "-m", *arguments], Path(__file__).parents[2]
    process = Process(argv, log, cwd=root, env=build_clean_environment(**variables))
    try:
        yield process
    finally:
        for descendant in process.list_process_tree():  # A graceful shutdown would only add time.
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        process.stop(signal.SIGKILL)
