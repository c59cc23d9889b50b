"""Huey, with worker processes. Its `map` sends one task at a time, so it has one way to send."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huey import RedisHuey

from benchmarks.peers import PROCESSES, run_module
from benchmarks.timing import Target
from benchmarks.workloads import Call
from tests.harness import RedisServer


def add_numbers(a: int, b: int) -> int:
    return a + b


class Huey(Target):
    def __init__(self, url: str, notify: bool) -> None:
        self.huey = RedisHuey("bench", url=url, notify_result=notify)
        self._add = self.huey.task()(add_numbers)

    def run_individually(self, calls: list[Call]) -> list[Any]:
        results = [self._add(**call.job_input) for call in calls]
        return [result.get(blocking=True, max_delay=0.002) for result in results]


@contextlib.contextmanager
def start(directory: Path, notify: bool = False) -> Iterator[Target]:
    """Start Huey. `notify` lowers latency, while polling for results gives higher throughput."""
    arguments = [
        "huey.bin.huey_consumer",
        f"{__name__}.huey",
        "-k",
        "process",
        "-w",
        PROCESSES,
        "--quiet",
        "--no-periodic",
    ]
    with (
        RedisServer(directory) as server,
        run_module(directory / "log", *arguments, PEER_URL=server.url, PEER_NOTIFY=notify),
    ):
        yield Huey(server.url, notify)


if url := os.environ.get("PEER_URL"):  # In a worker.
    huey = Huey(url, os.environ["PEER_NOTIFY"] == "True").huey
