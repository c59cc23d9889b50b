"""Jobs of an async function run concurrently in one process, and stopping one does not affect the others."""

import os
import signal

import pytest

from tests.conftest import finish_jobs_and_find_leaked_keys
from tests.harness import Cluster, wait_until

FUNCTIONS = """
import asyncio, os, signal, time
import skillq

here, everyone = set(), asyncio.Event()

@skillq.skill(timeout_s=60)
async def gather(n: int, of: int):
    job = skillq.current_job()
    here.add(job.id)
    everyone.set() if len(here) >= of else None
    await everyone.wait()
    return [n, job.id == skillq.current_job().id]

async def wait(how: str = "", seconds: float = 0):
    skillq.progress(message=how)
    await asyncio.sleep(0.2 * (how in ('crash', 'block')))
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(100 * (how == "block"))
    if how == "write":
        open(f"{skillq.current_job().workdir}/out", "w").close()
    try:
        await asyncio.sleep(seconds)
    finally:
        await asyncio.sleep(60 * (how == "linger"))
    return os.getpid()

skillq.skill(wait)
skillq.skill(name="wait.brief", timeout_s=1)(wait)
skillq.skill(name="wait.two", concurrency=2)(wait)

@skillq.skill
def plain(): return 1
"""


@pytest.fixture(scope="module")
def client(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("async"), redis_server) as cluster:
        cluster.write_config(functions=FUNCTIONS)
        worker = cluster.start_worker(slots=1)
        yield cluster.client
    assert finish_jobs_and_find_leaked_keys(cluster) == []
    assert "Traceback" not in worker.log


def wait_until_running(client, jobs):
    wait_until(lambda: all(job.status() == "running" for job in jobs))
    return jobs


def test_one_slot_runs_at_most_500_async_jobs_concurrently(client):
    jobs = [client.submit("gather", {"n": n, "of": 501}) for n in range(501)]
    wait_until(lambda: len(client.jobs(status="running", limit=None)) == 500)
    assert client.run("plain", timeout=20).ok
    assert jobs[500].status() == "queued"
    jobs[0].cancel()
    assert [job.result(30).data for job in jobs[1:]] == [[n, True] for n in range(1, 501)]


def test_timeout_or_cancel_stops_only_that_job(client):
    timed_out, cancelled = wait_until_running(
        client, [client.submit("wait.brief", {"seconds": 60, "how": "slow"}) for _ in range(2)]
    )
    wait_until(lambda: timed_out.result(0).progress or timed_out.result(0).final)
    cancelled.cancel()
    pid = client.run("wait.brief").data
    assert timed_out.result(20).error.code == "TIMEOUT"
    assert client.run("wait.brief").data == pid


def test_job_that_blocks_the_loop_is_killed_and_later_jobs_run(client):
    blocker = client.submit("wait.brief", {"how": "block"})
    wait_until(lambda: blocker.result(0.3).progress)
    other_result = client.run("wait.brief", timeout=20)
    assert blocker.result(20).error.code == "TIMEOUT"
    assert (other_result.ok, other_result.attempts) == (True, 1)


def test_only_the_job_that_crashes_the_process_fails(client):
    other_jobs = wait_until_running(client, [client.submit("wait", {"seconds": 1.5}) for _ in range(60)])
    assert client.run("wait", {"how": "crash"}, timeout=30).error.code == "WORKER_LOST"
    assert {(result.ok, result.attempts) for result in (job.result(30) for job in other_jobs)} == {(True, 1)}


def test_job_that_ignores_cancellation_does_not_affect_other_jobs(client):
    ignoring_job, other_job = wait_until_running(
        client,
        [client.submit("wait", {"how": how, "seconds": seconds}) for how, seconds in (("linger", 60), ("", 2.5))],
    )
    pid = client.run("wait").data
    ignoring_job.cancel()
    assert (other_job.result(20).data, other_job.info().attempts) == (pid, 1)
    assert client.run("wait").data != pid
    wait_until(lambda: not os.path.exists(f"/proc/{pid}"))


def test_async_job_returns_output_files(client):
    assert [file.name for file in client.run("wait", {"how": "write"}).files] == ["out"]


def test_concurrency_limit_applies_to_async_jobs(client):
    jobs = [client.submit("wait.two", {"seconds": 60}) for _ in range(3)]
    wait_until_running(client, jobs[:2])
    assert client.run("plain").ok
    assert jobs[2].status() == "queued"
    jobs[0].cancel()
    wait_until_running(client, jobs[1:])
    assert all(job.cancel() for job in jobs[1:])


def test_drain_finishes_short_async_jobs_and_requeues_long_ones(cluster):
    cluster.write_config("[worker]\ndrain_s = 3", FUNCTIONS)
    worker = cluster.start_worker(slots=1)
    short_job, long_job = wait_until_running(
        cluster.client, [cluster.client.submit("wait", {"seconds": seconds}) for seconds in (1.5, 60)]
    )
    worker.stop(signal.SIGTERM)
    assert short_job.status() == "success"
    assert (long_job.status(), long_job.info().attempts) == ("queued", 0)
