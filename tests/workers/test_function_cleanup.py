"""A job that does not succeed leaves nothing running, and the worker's other jobs are unaffected."""

import os
import threading
import time
from pathlib import Path
from unittest import mock

import pytest

from skillq_workers.functions import async_runner_pool
from skillq_workers.worker_context import Lease
from tests.harness import Cluster, wait_until

FUNCTIONS = """
import asyncio, concurrent.futures, multiprocessing, os, subprocess, threading, time
import skillq

vars(os).pop("pidfd_open", None)  # As on conda-forge's builds of Python.
pool = concurrent.futures.ThreadPoolExecutor(2)

def append(path, text="x"):
    with open(path, "a") as file:
        file.write(text)

def tick(path, swallowed=()):
    for _ in range(600):
        try:
            append(path)
            time.sleep(0.05)
        except swallowed:
            pass

async def tick_async(path, swallowed=()):
    for _ in range(600):
        try:
            append(path)
            await asyncio.sleep(0.05)
        except swallowed:
            pass

def start(kind, path):
    script = f"for n in $(seq 600); do echo >> {path}; sleep 0.05; done"
    {
        "thread": lambda: threading.Thread(target=tick, args=[path], daemon=True).start(),
        "stubborn_thread": lambda: threading.Thread(target=tick, args=[path, BaseException]).start(),
        "pool": lambda: pool.submit(tick, path),
        "system": lambda: pool.submit(os.system, script),
        "subprocess": lambda: subprocess.Popen(script, shell=True, env={"PATH": os.environ["PATH"]}),
        "orphan": lambda: subprocess.run(f"setsid sh -c '{script}' &", shell=True),
        "fork": lambda: multiprocessing.get_context("fork").Process(target=tick, args=[path]).start(),
        "task": lambda: asyncio.create_task(tick_async(path, asyncio.CancelledError)),
    }[kind]()

@skillq.skill(timeout_s=60)
async def leak(kinds: list[str], directory: str, fail: bool = False):
    for kind in set(kinds) - {"stubborn"}:
        start(kind, f"{directory}/{kind}")
    if "stubborn" in kinds:
        await tick_async(f"{directory}/stubborn", asyncio.CancelledError)
    if not kinds:
        append(f"{directory}/starts")
    while not os.path.exists(f"{directory}/{'fail' if fail else 'finish'}"):
        await asyncio.sleep(0.02)
    if fail:
        raise skillq.SkillError("DECLINED", "no")

@skillq.skill
def leak_sync(kinds: list[str], directory: str):
    for kind in kinds:
        start(kind, f"{directory}/{kind}")
    raise skillq.SkillError("DECLINED", "no")

@skillq.skill(timeout_s=30)
async def sleep_in_thread(seconds: float):
    skillq.progress(1)
    await asyncio.to_thread(time.sleep, seconds)

@skillq.skill(timeout_s=0.3, concurrency=1, retries=2, retry_delay_s=0.01)
async def exclusive(path: str):
    await asyncio.to_thread(lambda: [append(path, f"{os.getpid()} ") or time.sleep(0.02) for _ in range(500)])
"""
SYNC_KINDS = ["thread", "pool", "system", "subprocess", "orphan", "fork"]


@pytest.fixture(scope="module")
def client(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("cleanup"), redis_server) as cluster:
        cluster.write_config(functions=FUNCTIONS)
        cluster.start_worker(slots=1)
        yield cluster.client


def is_idle(directory):
    sizes = {path: path.stat().st_size for path in directory.iterdir()}
    time.sleep(0.5)
    return sizes == {path: path.stat().st_size for path in directory.iterdir()}


def start_jobs(client, directory, kinds, fail=False):
    other_job = client.submit("leak", {"kinds": [], "directory": str(directory)})
    job = client.submit("leak", {"kinds": kinds, "directory": str(directory), "fail": fail})
    wait_until(lambda: set(os.listdir(directory)) == {*kinds, "starts"})
    return job, other_job


@pytest.mark.parametrize("fail", [False, True], ids=["cancelled", "failed"])
def test_async_job_is_stopped_while_another_continues(client, tmp_path, fail):
    job, other_job = start_jobs(client, tmp_path, [*SYNC_KINDS, "task", *([] if fail else ["stubborn"])], fail)
    if fail:
        (tmp_path / "fail").touch()
        assert job.result(20).error.code == "DECLINED"
    else:
        job.cancel()
    wait_until(lambda: is_idle(tmp_path), 10)
    (tmp_path / "finish").touch()
    assert other_job.result(20).ok
    assert (tmp_path / "starts").read_text() == "x"


def test_thread_that_ignores_the_stop_is_killed_with_its_process(client, tmp_path):
    job, other_job = start_jobs(client, tmp_path, ["stubborn_thread"])
    job.cancel()
    wait_until(lambda: is_idle(tmp_path), 10)
    (tmp_path / "finish").touch()
    assert other_job.result(20).ok
    assert other_job.info().attempts == 1


def test_failed_sync_job_leaves_nothing_running(client, tmp_path):
    inputs = [{"kinds": [kind], "directory": str(tmp_path)} for kind in SYNC_KINDS]
    results = [job.result(20) for job in [client.submit("leak_sync", item) for item in inputs]]
    assert {(result.error.code, result.attempts) for result in results} == {("DECLINED", 1)}
    assert is_idle(tmp_path)


def test_jobs_that_hang_in_threads_do_not_block_later_ones(client):
    jobs = [client.submit("sleep_in_thread", {"seconds": 60}) for _ in range(40)]
    wait_until(lambda: all(job.status() == "running" for job in jobs))
    assert client.run("sleep_in_thread", {"seconds": 0}, timeout=10).ok
    assert all(job.cancel() for job in jobs)


def test_timed_out_attempt_ends_before_the_next_one_starts(client, tmp_path):
    path = tmp_path / "pids"
    result = client.run("exclusive", {"path": str(path)}, timeout=30)
    pids = path.read_text().split()
    assert (result.error.code, result.attempts) == ("TIMEOUT", 3)
    assert pids == sorted(pids, key=pids.index)
    assert [pid for pid in set(pids) if Path("/proc", pid).exists()] == []


@pytest.mark.parametrize(
    "failing_name", ["AsyncRunner", "celery_internals.mark_accepted", "celery_internals.ActiveRequest"]
)
def test_failure_to_start_async_jobs_releases_lease_and_capacity(failing_name):
    lease = Lease("token")
    worker = mock.Mock(leases={"token": lease})
    worker.config.worker.async_jobs = 5
    pool = async_runner_pool.AsyncRunnerPool(worker)
    job = mock.Mock(job_id="job", **{"attempt.number": 1})
    with (
        mock.patch.object(async_runner_pool, "celery_internals"),
        mock.patch.object(async_runner_pool.result_commit, "commit_results") as commit,
        mock.patch(f"{async_runner_pool.__name__}.{failing_name}", side_effect=RuntimeError("can't start new thread")),
    ):
        if failing_name == "celery_internals.ActiveRequest":
            with pytest.raises(RuntimeError):
                pool.start_jobs(lease, [job], [])
        else:
            pool.start_jobs(lease, [job], [])
            assert [result.kind for result in commit.call_args.args[3]] == ["unstarted"]
            assert worker.leases == {}
    assert pool.free_capacity == 5
    join_thread = threading.Thread(target=pool.join, daemon=True)
    join_thread.start()
    join_thread.join(5)
    assert not join_thread.is_alive()
