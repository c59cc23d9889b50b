"""Taskiq, with an async task on uvloop. The list broker acknowledges nothing, and is the faster of its two."""

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop
from taskiq_redis import ListQueueBroker, RedisAsyncResultBackend

from benchmarks.peers import PROCESSES, run_module
from benchmarks.timing import Target
from benchmarks.workloads import Call
from tests.harness import RedisServer

_CONCURRENT_SENDERS = 8
_POLL_SECONDS = 0.001


async def add_numbers(a: int, b: int) -> int:
    return a + b


def make_broker(url: str) -> Any:
    broker = ListQueueBroker(url, socket_timeout=None).with_result_backend(RedisAsyncResultBackend(url))
    broker.register_task(add_numbers, "add")
    return broker


class Taskiq(Target):
    def __init__(self, url: str) -> None:
        self._broker, self._loop = make_broker(url), uvloop.new_event_loop()
        self._add = self._broker.find_task("add")
        self._loop.run_until_complete(self._broker.startup())

    def run_individually(self, calls: list[Call]) -> list[Any]:
        return self._loop.run_until_complete(self._run_calls(calls))

    def run_in_bulk(self, calls: list[Call]) -> list[Any]:
        size = -(-len(calls) // _CONCURRENT_SENDERS)
        parts = [self._loop.create_task(self._run_calls(calls[n : n + size])) for n in range(0, len(calls), size)]
        return [value for part in self._loop.run_until_complete(asyncio.gather(*parts)) for value in part]

    def close(self) -> None:
        self._loop.run_until_complete(self._broker.shutdown())
        self._loop.close()

    async def _run_calls(self, calls: list[Call]) -> list[Any]:
        tasks = [await self._add.kiq(**call.job_input) for call in calls]
        return [(await task.wait_result(check_interval=_POLL_SECONDS)).return_value for task in tasks]


@contextlib.contextmanager
def start(directory: Path) -> Iterator[Target]:
    arguments = ["taskiq", "worker", f"{__name__}:broker", "--workers", PROCESSES, "--log-level", "WARNING"]
    with (
        RedisServer(directory) as server,
        contextlib.closing(Taskiq(server.url)) as caller,
        run_module(directory / "log", *arguments, PEER_URL=server.url),
    ):
        yield caller


if url := os.environ.get("PEER_URL"):  # In a worker.
    broker = make_broker(url)
