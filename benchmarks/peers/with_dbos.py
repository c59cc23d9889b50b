"""DBOS, which runs a workflow in the caller's process and commits each step to a database.

That is Postgres, which its docs advise for production, and which is faster than its default, SQLite.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dbos import DBOS

from benchmarks.timing import Target
from benchmarks.workloads import STEPS, Call
from tests.harness import Process, find_free_port


@DBOS.step()
def add_numbers(a: int, b: int) -> int:
    return a + b


@DBOS.workflow()
def run_sequence() -> int:
    total = 0
    for _ in range(STEPS):
        total = add_numbers(total, 1)
    return total


class Dbos(Target):
    def run_one(self, call: Call) -> int:
        return run_sequence()


@contextlib.contextmanager
def start_postgres(log: Path) -> Iterator[str]:
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to be root.
    with tempfile.TemporaryDirectory() as data:
        shutil.chown(data, user or os.geteuid())
        argv = ["initdb", "-D", data, "-U", "bench", "-A", "trust", "--no-sync"]
        subprocess.run(argv, cwd="/", user=user, stdout=subprocess.DEVNULL, check=True)
        port = find_free_port()
        server = Process(["postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", data], log, cwd="/", user=user)
        try:
            server.wait_for("ready to accept connections")
            yield f"postgresql://bench@127.0.0.1:{port}/bench"
        finally:
            server.stop(signal.SIGINT)


@contextlib.contextmanager
def start(directory: Path) -> Iterator[Target]:
    with start_postgres(directory / "log") as url:
        DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
        try:
            DBOS.launch()
            yield Dbos()
        finally:
            DBOS.destroy()
