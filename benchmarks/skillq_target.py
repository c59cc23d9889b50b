"""The skillq benchmark target: a dedicated Redis, default settings, and the synchronous client."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import skillq
from benchmarks import timing, workloads
from benchmarks.workloads import Call
from skillq.service import JobRequest
from tests.harness import Cluster, Process, RedisServer, wait_until

SLOTS = 2
_WORKFLOWS = {
    "sequence": [
        {"id": f"s{n}", "skill": "bench.add", "params": {"a": f"${{{{ steps.s{n - 1}.data }}}}" if n else 0, "b": 1}}
        for n in range(workloads.STEPS)
    ],
    "fan_out": [
        {"id": "each", "for_each": "input.items", "skill": "bench.add", "params": {"a": "${{ item }}", "b": 1}},
        {"id": "total", "skill": "bench.total", "params": {"numbers": "${{ steps.each.data }}"}},
    ],
}


def get_data(result: skillq.Result) -> Any:
    assert result.ok, result.error
    return result.data


def is_single_skill(calls: list[Call]) -> bool:
    return len({call.skill for call in calls}) == 1


class SkillqTarget(timing.Target):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.client, self.redis = cluster, cluster.client, cluster.server.client
        self.workers: list[Process] = []
        self.priority = 5

    def run_one(self, call: Call) -> Any:
        if "script" in call.job_input:
            return json.loads(self.client.run_script(call.skill, **call.job_input).stdout)
        return get_data(self.client.run(call.skill, call.job_input, priority=self.priority))

    def run_individually(self, calls: list[Call]) -> list[Any]:
        jobs = [self.client.submit(call.skill, call.job_input) for call in calls]
        return [get_data(job.result()) for job in jobs]

    def run_in_bulk(self, calls: list[Call]) -> list[Any]:
        if not is_single_skill(calls):
            return self.run_individually(calls)
        return [get_data(result) for result in self.client.map(calls[0].skill, (call.job_input for call in calls))]

    def enqueue_calls(self, calls: list[Call]) -> Callable[[], Any]:
        """Submit `calls` as `POST /v1/batches` does, and return a function that waits for the last result."""
        request = JobRequest(calls[0].skill, None, {"priority": self.priority})
        ids = self.client.run_operation(self.client.service.submit_batch(request, [call.job_input for call in calls]))
        assert all(isinstance(job_id, str) for job_id in ids), ids[-1]
        last = self.client.job(ids[-1])
        return lambda: get_data(last.result())

    def copy_file(self, source: Path, directory: Path) -> None:
        """Send `source` to bench.copy, and save its output file in `directory`."""
        job = self.client.submit("bench.copy", files={source.name: source})
        get_data(job.result())
        job.save_files(directory)

    def scale_workers(self, workers: int) -> None:
        while len(self.workers) < workers:
            self.workers.append(self.cluster.start_worker(slots=SLOTS))

    def stop_workers(self) -> None:
        while self.workers:
            self.workers.pop().stop()

    @functools.cached_property
    def http(self) -> tuple[str, str]:
        """The URL of a server, and a token whose rate and cap are checked and never reached."""
        return self.cluster.start_server(), self.cluster.create_token(
            allow=["bench.*", *_WORKFLOWS], rate="100000/s", max_open=10_000
        )


@contextlib.contextmanager
def start(directory: Path, toml: str = "", domains: int = 0, copies: int = 0) -> Iterator[SkillqTarget]:
    """Start Redis and one warmed-up worker. `copies` is the number of extra sandboxed skills to publish."""
    with RedisServer(directory / "redis") as server, Cluster(directory, server) as cluster:
        cluster.write_config(toml, functions=Path(__file__).parent / "functions.py")
        cluster.environment["BENCH_DOMAINS"] = str(domains)
        target = SkillqTarget(cluster)
        target.scale_workers(1)
        for library in [workloads.SKILLS, *([workloads.write_copies(directory / "copies", copies)] if copies else [])]:
            assert not cluster.client.publish(library).refused
        for name, steps in _WORKFLOWS.items():
            cluster.add_workflow(name, f"steps: {json.dumps(steps)}")
        target.run_in_bulk([workloads.make_add_call(n) for n in range(1000)])
        if copies:  # A large publish keeps the worker busy a while, which only the first interface would pay for.
            worker = target.workers[0].list_process_tree()[0]
            wait_until(lambda: worker.cpu_percent(0.5) < 10, 45, "an idle worker")
        yield target


@contextlib.contextmanager
def start_idle(directory: Path) -> Iterator[SkillqTarget]:
    """Start Redis with all skills published and no worker."""
    with start(directory) as target:
        target.stop_workers()
        yield target
