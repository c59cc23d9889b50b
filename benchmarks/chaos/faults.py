"""Fault injection, and supervision of the workers that it affects."""

import contextlib
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import psutil

import skillq
from benchmarks.chaos.systems import System
from tests.harness import Process, Sentinels, build_skewed_clock_environment
from tests.harness.network import Host

KILLS = ["kill_worker", "freeze_worker", "stop_worker", "restart_redis", "drop_connections"]
ALL_FAULTS = [*KILLS, "crash_redis", "fail_over", "fill_redis", "partition_network", "corrupt_messages", "kill_client"]
ALL_FAULTS += ["skew_clock", "submit_worker_killer"]

# Under `appendfsync everysec`, Redis may hold a write back for up to two seconds.
_UNSYNCED_S = 2
_DYING_CLIENT = """
import itertools, skillq
for _ in skillq.Client().map("quick", itertools.repeat({"label": "stray"}), window=200):
    print(flush=True)
"""


class FaultInjector:
    """Injects faults, and restarts two workers as a supervisor would. One worker runs on `remote_host`."""

    def __init__(self, system: System, remote_host: Host, seed: int, lease_s: float) -> None:
        self._system, self._remote_host, self._lease_s = system, remote_host, lease_s
        self._cluster, self._random = system.cluster, random.Random(seed)
        self._clocks: list[dict[str, Any]] = [{}, {}]
        self._workers = [self._start_worker(index) for index in (0, 1)]
        self._stopped = threading.Event()
        self._manager = threading.Thread(target=self._supervise_workers)
        self._manager.start()
        self.counts: Counter[str] = Counter()
        self.write_loss_intervals: list[tuple[float, float]] = []
        """The time ranges in which Redis itself may have lost a write."""

    def inject_round(self, names: list[str]) -> Iterator[None]:
        for name in self._random.sample(names, len(names)):
            getattr(self, name)()
            self.counts[name] += 1
            time.sleep(self._random.uniform(0.5, 1.5))
            yield

    def close(self) -> None:
        self._stopped.set()
        self._manager.join()

    def kill_worker(self) -> None:
        self._system.kill_worker(self._random.choice(self._workers))

    def stop_worker(self) -> None:
        self._random.choice(self._workers).send(signal.SIGTERM)

    def freeze_worker(self) -> None:
        frozen = self._random.choice(self._workers).list_process_tree()
        for number, pause_s in ((signal.SIGSTOP, self._lease_s + 1), (signal.SIGCONT, 0)):
            for process in frozen:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            time.sleep(pause_s)

    def skew_clock(self) -> None:
        self._clocks[0] = build_skewed_clock_environment(self._random.choice(["+1h", "-1h"]))
        self._workers[0].send(signal.SIGTERM)

    def submit_worker_killer(self) -> None:
        with contextlib.suppress(skillq.SkillqError):
            self._cluster.client.submit("poison", {"label": "poison"})

    def partition_network(self) -> None:
        self._remote_host.disconnect()
        time.sleep(self._lease_s + 1)
        self._remote_host.reconnect()

    def restart_redis(self) -> None:
        server = self._wait_for_stable_master()
        server.stop()
        server.start()

    def crash_redis(self) -> None:
        server = self._wait_for_stable_master()
        with self._record_write_loss():
            server.stop(signal.SIGKILL)
            server.start()

    def fail_over(self) -> None:
        self._cluster.server.wait_until_ready()
        with self._record_write_loss():
            self._cluster.server.fail_over()

    def drop_connections(self) -> None:
        for kind in ("normal", "pubsub") * 3:
            self._cluster.server.client.client_kill_filter(_type=kind)
            time.sleep(0.1)

    def fill_redis(self) -> None:
        client = self._cluster.server.client
        client.config_set("maxmemory", client.info()["used_memory"] * 9 // 10)
        time.sleep(1)
        client.config_set("maxmemory", 0)

    def corrupt_messages(self) -> None:
        client, until = self._wait_for_stable_master().client, time.monotonic() + 1
        while time.monotonic() < until:
            queue = self._cluster.get_key(f"skillq.default:{self._random.choice([10, 11])}")
            if message := client.rpop(queue):
                self.counts["messages harmed"] += 1
                for replacement in self._random.choice([[], [message] * 2, ["garbage", message]]):
                    client.rpushx(queue, replacement)

    def kill_client(self) -> None:
        argv = [sys.executable, "-c", _DYING_CLIENT]
        with subprocess.Popen(argv, env=self._cluster.environment, stdout=subprocess.PIPE) as client:
            assert client.stdout
            client.stdout.readline()
            time.sleep(self._random.uniform(0, 0.05))
            client.kill()

    def _wait_for_stable_master(self) -> Any:
        """Return the master once its replica is in sync, so that Redis faults never overlap."""
        server = self._cluster.server
        if isinstance(server, Sentinels):
            server.wait_until_ready()
            return server.master
        return server

    @contextlib.contextmanager
    def _record_write_loss(self) -> Iterator[None]:
        started_at = time.time()
        yield
        self.write_loss_intervals.append((started_at - _UNSYNCED_S, time.time()))

    def _start_worker(self, index: int) -> Process:
        cluster = self._cluster
        variables = self._system.variables | self._clocks[index] | {"CHAOS_TRACE": cluster.directory / "trace"}
        environment = cluster.environment | {name: str(value) for name, value in variables.items()}
        argv = [*(self._remote_host.enter if index else ()), *self._system.worker_argv]
        cluster.processes.append(
            Process(argv, cluster.directory / f"worker-{index}.log", cwd=cluster.directory, env=environment)
        )
        return cluster.processes[-1]

    def _supervise_workers(self) -> None:
        while not self._stopped.wait(0.2):
            for index, worker in enumerate(self._workers):
                with contextlib.suppress(psutil.Error):
                    worker.list_process_tree()  # Record its descendants, to detect leaked processes.
                if not worker.running:
                    self._workers[index] = self._start_worker(index)
