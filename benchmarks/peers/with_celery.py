"""Stock Celery: the app in benchmarks/celery_baseline.py, with the prefetch that its guide advises for short tasks."""

import compileall
import contextlib
import functools
import gc
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import celery

from benchmarks import celery_baseline, workloads
from benchmarks.peers import PROCESSES, run_module
from benchmarks.timing import Target
from benchmarks.workloads import Call
from tests.harness import RedisServer, find_free_port


class CeleryTarget(Target):
    def __init__(self, directory: Path, server: RedisServer, stack: contextlib.ExitStack) -> None:
        self.app, self.redis = celery_baseline.make_app(server.url), server.client
        self.priority: int | None = None
        self._directory, self._url, self._stack = directory, server.url, stack
        self._unread: list[Any] = []
        self._sandboxed = {path.name: str(path) for path in workloads.SKILLS.iterdir()}

    def run_one(self, call: Call) -> Any:
        # Following parents looks at every earlier task of a chain or chord again for each message that arrives.
        value = self.build_signature(call).apply_async().get(follow_parents=False)
        return json.loads(value) if "script" in call.job_input else value

    def run_individually(self, calls: list[Call]) -> list[Any]:
        """Send each call separately; a Celery `group` is no faster."""
        results = [self.build_signature(call).apply_async() for call in calls]
        return [result.get() for result in results]

    def enqueue_calls(self, calls: list[Call]) -> Callable[[], Any]:
        """Send `calls`, and return a function that waits for the last result."""
        sent = [self.build_signature(call).apply_async() for call in calls]
        self._unread += sent  # Dropping one would cost an unsubscription.
        return sent[-1].get

    def close(self) -> None:
        self._unread.clear()
        gc.collect()  # A result that is collected unsubscribes, which needs Redis.
        self.app.close()

    def build_signature(self, call: Call) -> Any:
        task, job_input = self.app.signature, call.job_input
        if call.skill == "sequence":
            return celery.chain(task("add", [0, 1]), *(task("add", [1]) for _ in range(workloads.STEPS - 1)))
        if call.skill == "fan_out":
            return celery.chord([task("add", [n, 1]) for n in job_input["items"]], task("total"), app=self.app)
        if "script" in job_input:
            return task(
                "script", [call.skill, [f"/skill/{job_input['script']}", *job_input["args"]], job_input["stdin"]]
            )
        if call.skill in self._sandboxed:
            return task("sandboxed", [self._sandboxed[call.skill], job_input])
        name = call.skill.removeprefix("bench.").rstrip("0123456789")
        return task(name, kwargs=job_input, queue=call.domain or "celery", priority=self.priority)

    def add_sandboxed(self, library: Path) -> None:
        compileall.compile_dir(library, quiet=2)
        self._sandboxed |= {path.name: str(path) for path in library.iterdir()}

    def add_worker(
        self, queues: Sequence[str] = ("celery",), processes: int = PROCESSES, prefetch: int = 64, copies: int = 0
    ) -> None:
        """Start a worker on `queues` that registers `copies` extra tasks."""
        arguments = [
            "celery",
            "-A",
            "benchmarks.celery_baseline:app",
            "worker",
            "-l",
            "warning",
            "-n",
            queues[0],
            "-c",
            processes,
        ]
        arguments += ["-Q", ",".join(queues), "--prefetch-multiplier", prefetch, "--without-gossip", "--without-mingle"]
        log = self._directory / f"{queues[0]}.log"
        self._stack.enter_context(run_module(log, *arguments, STOCK_URL=self._url, STOCK_COPIES=copies))

    @functools.cached_property
    def http(self) -> tuple[str, str]:
        arguments = [
            "uvicorn",
            "benchmarks.celery_http_baseline:api",
            "--port",
            port := find_free_port(),
            "--no-access-log",
        ]
        server = self._stack.enter_context(run_module(self._directory / "http.log", *arguments, STOCK_URL=self._url))
        server.wait_for("Uvicorn running")
        return f"http://127.0.0.1:{port}", ""


@contextlib.contextmanager
def start_without_worker(directory: Path) -> Iterator[CeleryTarget]:
    with RedisServer(directory / "redis") as server, contextlib.ExitStack() as stack:
        yield stack.enter_context(contextlib.closing(CeleryTarget(directory, server, stack)))


@contextlib.contextmanager
def start(directory: Path, domains: int = 0, copies: int = 0) -> Iterator[CeleryTarget]:
    with start_without_worker(directory) as target:
        target.add_worker(["celery", *(f"d{n}" for n in range(domains))], copies=copies)
        target.run_in_bulk([workloads.make_add_call(n) for n in range(100)])
        yield target
