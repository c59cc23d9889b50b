"""Benchmark targets for skillq's interfaces other than the synchronous Python client."""

import asyncio
import contextlib
import copy
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import skillq
from benchmarks import http_clients
from benchmarks.rows import Measure
from benchmarks.skillq_target import SLOTS, SkillqTarget, get_data, is_single_skill
from benchmarks.timing import Target
from benchmarks.workloads import Call

COMMAND = Path(sys.executable).with_name("skillq")


class Async(Target):
    def __init__(self, target: SkillqTarget) -> None:
        self._loop, self._priority = asyncio.new_event_loop(), target.priority
        self._client = skillq.AsyncClient(target.cluster.url, prefix=target.cluster.prefix)

    def run_one(self, call: Call) -> Any:
        return self._loop.run_until_complete(self._run_call(call))

    def run_individually(self, calls: list[Call]) -> list[Any]:
        return self._loop.run_until_complete(
            asyncio.gather(*(self._loop.create_task(self._run_call(c)) for c in calls))
        )

    def run_in_bulk(self, calls: list[Call]) -> list[Any]:
        async def collect_results() -> list[Any]:
            return [
                get_data(result)
                async for result in self._client.map(calls[0].skill, (call.job_input for call in calls))
            ]

        return (
            self._loop.run_until_complete(collect_results()) if is_single_skill(calls) else self.run_individually(calls)
        )

    def copy_file(self, source: Path, directory: Path) -> None:
        async def transfer_file() -> None:
            job = await self._client.submit("bench.copy", files={source.name: source})
            get_data(await job.result())
            await job.save_files(directory)

        self._loop.run_until_complete(transfer_file())

    def close(self) -> None:
        self._loop.run_until_complete(self._client.close())
        self._loop.close()

    async def _run_call(self, call: Call) -> Any:
        return get_data(await self._client.run(call.skill, call.job_input, priority=self._priority))


class Cli(Target):
    def __init__(self, target: SkillqTarget) -> None:
        self._target = target

    def run_one(self, call: Call) -> Any:
        arguments = ["run", call.skill, "--input", "@-", "--json", "--priority", str(self._target.priority)]
        return json.loads(self._run_cli(*arguments, stdin=json.dumps(call.job_input)))["data"]

    def run_individually(self, calls: list[Call]) -> list[Any]:
        with ThreadPoolExecutor(SLOTS) as threads:
            return list(threads.map(self.run_one, calls))

    def run_in_bulk(self, calls: list[Call]) -> list[Any]:
        if not is_single_skill(calls):
            return self.run_individually(calls)
        printed = self._run_cli("map", calls[0].skill, stdin="\n".join(json.dumps(call.job_input) for call in calls))
        return [json.loads(line)["data"] for line in printed.splitlines()]

    def copy_file(self, source: Path, directory: Path) -> None:
        self._run_cli("run", "bench.copy", "--file", str(source), "--out", str(directory))

    def _run_cli(self, *arguments: str, stdin: str = "") -> str:
        return run_command(
            [COMMAND, *arguments], self._target.cluster.directory, self._target.cluster.environment, stdin
        )


@contextlib.contextmanager
def _over_http(target: SkillqTarget) -> Iterator[SkillqTarget]:
    (url, token), remote = target.http, copy.copy(target)
    with skillq.Client(url, token=token) as remote.client:
        yield remote


def run_command(argv: list[Any], directory: Path, environment: dict[str, str], stdin: str = "") -> str:
    completed = subprocess.run(argv, cwd=directory, env=environment, input=stdin, capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr or completed.stdout
    return completed.stdout


INTERFACES: dict[str, Callable[[Any], AbstractContextManager[Target]]] = {
    "Python": contextlib.nullcontext,
    "Python, async": lambda target: contextlib.closing(Async(target)),
    "Python over HTTP": _over_http,
    "CLI": lambda target: contextlib.nullcontext(Cli(target)),
    "HTTP": lambda target: contextlib.closing(http_clients.Http(*target.http, target.priority)),
    "MCP": lambda target: contextlib.closing(http_clients.Mcp(*target.http, target.priority)),
    "MCP on stdio": lambda target: contextlib.closing(
        http_clients.StdioMcp([COMMAND, "mcp"], target.cluster.environment)
    ),
}


def via_interface(interface: str, measure: Measure) -> Measure:
    def measure_via_interface(target: Any, seconds: float) -> float | dict[str, float]:
        with INTERFACES[interface](target) as caller:
            return measure(caller, seconds)

    return measure_via_interface
