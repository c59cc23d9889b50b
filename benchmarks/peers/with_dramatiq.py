"""Dramatiq, with its results middleware. A group is sent one message at a time, so it has one way to send."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dramatiq
from dramatiq.brokers.redis import RedisBroker
from dramatiq.results import Results
from dramatiq.results.backends import RedisBackend

from benchmarks.peers import PROCESSES, run_module
from benchmarks.timing import Target
from benchmarks.workloads import Call
from tests.harness import RedisServer


def add_numbers(a: int, b: int) -> int:
    return a + b


class Dramatiq(Target):
    def __init__(self, url: str) -> None:
        self.broker, self._results = RedisBroker(url=url), RedisBackend(url=url)
        self.broker.add_middleware(Results(backend=self._results))
        self._add = dramatiq.actor(add_numbers, broker=self.broker, store_results=True)

    def run_individually(self, calls: list[Call]) -> list[Any]:
        messages = [self._add.send(**call.job_input) for call in calls]
        return [message.get_result(backend=self._results, block=True, timeout=60_000) for message in messages]


@contextlib.contextmanager
def start(directory: Path) -> Iterator[Target]:
    arguments = ["dramatiq", f"{__name__}:broker", "--processes", PROCESSES, "--threads", 2]
    tuning = {"dramatiq_queue_prefetch": 256}  # With two threads, this beats the defaults on short tasks.
    with (
        RedisServer(directory) as server,
        run_module(directory / "log", *arguments, PEER_URL=server.url, **tuning) as worker,
    ):
        worker.wait_for("ready for action")
        yield Dramatiq(server.url)


if url := os.environ.get("PEER_URL"):  # In a worker.
    broker = Dramatiq(url).broker
