"""Redis deployments (TLS, ACL, Sentinel) and failures (restart, failover, full memory)."""

import asyncio
import concurrent.futures
import contextlib
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

import skillq
from tests.conftest import FUNCTIONS
from tests.harness import Cluster, RedisServer, Sentinels, find_free_port, read_start_records, wait_until
from tests.workers.test_celery import open_celery_app, run_flower


@pytest.fixture
def start_cluster(tmp_path):
    """Starts a cluster on a Redis of its own."""
    with contextlib.ExitStack() as stack:

        def start_cluster(server, toml="", url=None, prefix=None):
            cluster = stack.enter_context(Cluster(tmp_path / "project", stack.enter_context(server), url, prefix))
            cluster.write_config(toml, FUNCTIONS)
            return cluster

        yield start_cluster


def wait_async(cluster, job_id):
    async def wait_for_result():
        async with skillq.AsyncClient(cluster.url, prefix=cluster.prefix) as client:
            return await client.job(job_id).result()

    return asyncio.run(wait_for_result())


def assert_jobs_survive(cluster, fault, trace):
    """A running job, a queued one, a map, and both kinds of waiting client go through the fault."""
    client, release_file = cluster.client, Path(f"{trace}.go")
    worker = cluster.start_worker(slots=1)
    running = client.submit("nap", {"until": str(release_file), "trace": trace})
    wait_until(lambda: read_start_records(trace))
    queued = client.submit("nap", {"trace": trace})
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = [threads.submit(running.result), threads.submit(wait_async, cluster, queued.id)]
        mapped = threads.submit(lambda: [result.data for result in client.map("add", [{"a": 1}] * 50, window=10)])
        time.sleep(1.2)  # By now all of it is on disk, and on the replica.
        try:
            fault()
        finally:
            release_file.touch()
        assert [(future.result().status, future.result().attempts) for future in futures] == [("success", 1)] * 2
        assert mapped.result() == [2] * 50
    assert len(read_start_records(trace)) == 2
    assert worker.running
    with open_celery_app(cluster) as app:
        wait_until(lambda: app.control.ping(timeout=1, limit=1), 40)


@pytest.mark.parametrize(("stop_signal", "down_s"), [(signal.SIGTERM, 0), (signal.SIGKILL, 7)])
def test_jobs_and_waits_survive_a_redis_restart(start_cluster, tmp_path, stop_signal, down_s):
    cluster = start_cluster(RedisServer(tmp_path / "redis"), "[worker]\nlease_s = 3")
    cluster.start_worker("--domain", "red")  # It would take the job away, but for the grace after an outage.

    def restart_redis():
        cluster.server.stop(stop_signal)
        time.sleep(down_s)
        cluster.server.start()

    assert_jobs_survive(cluster, restart_redis, str(tmp_path / "trace"))


def test_wait_started_during_an_outage_returns_the_result(start_cluster, tmp_path):
    cluster = start_cluster(RedisServer(tmp_path / "redis"))
    cluster.start_worker()
    job, command = cluster.client.submit("nap", {"seconds": 1}), cluster.start_command("run", "nap", "-p", "seconds=1")
    wait_until(lambda: len(cluster.client.jobs()) == 2)
    cluster.server.stop()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = [threads.submit(job.result), threads.submit(lambda: list(job.follow())[-1])]
        try:
            command.wait_for("Redis is unreachable")
            time.sleep(1)
        finally:
            cluster.server.start()  # Or the threads would wait for ever.
    assert all(future.result().ok for future in futures)
    assert command.popen.wait(20) == 0


def test_map_runs_each_job_once_when_connections_drop(start_cluster, tmp_path):
    cluster = start_cluster(RedisServer(tmp_path / "redis"))
    cluster.start_worker()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        trace = str(tmp_path / "trace")
        results = threads.submit(list, cluster.client.map("nap", [{"trace": trace}] * 20000))
        while not results.done():
            cluster.server.client.client_kill_filter(_type="normal")
            time.sleep(0.03)
    assert {(result.status, result.attempts) for result in results.result()} == {("success", 1)}
    assert len(read_start_records(trace)) == len(cluster.client.jobs(limit=None)) == 20000


def test_jobs_and_waits_survive_a_sentinel_failover(start_cluster, tmp_path):
    cluster = start_cluster(Sentinels(tmp_path / "redis"))
    assert_jobs_survive(cluster, cluster.server.fail_over, str(tmp_path / "trace"))
    with run_flower(cluster) as api:
        job_id = cluster.client.run("nap.once").job_id
        wait_until(lambda: api("tasks").get(job_id, {}).get("state") == "SUCCESS")


def test_clients_and_workers_leave_the_old_master_after_a_failover(start_cluster, tmp_path):
    cluster, trace = start_cluster(Sentinels(tmp_path / "redis", min_replicas=0)), str(tmp_path / "trace")
    cluster.start_worker()
    old_master = cluster.server.master

    async def submit_across_the_failover():
        async with skillq.AsyncClient(cluster.url, prefix=cluster.prefix) as client:
            assert (await client.run("nap")).ok
            assert cluster.client.run("nap").ok
            cluster.server.sentinel.client.sentinel_failover("main")
            wait_until(lambda: cluster.server.master is not old_master)
            time.sleep(0.3)
            return [(await client.run("nap")).job_id, cluster.client.run("nap").job_id]

    ids = asyncio.run(submit_across_the_failover())
    at_most_once_job = cluster.client.submit("nap.once", {"trace": trace})
    assert at_most_once_job.result(timeout=1).status == "running"
    assert read_start_records(trace) == []
    assert old_master.client.info()["role"] == "master"
    assert [cluster.server.client.hget(cluster.get_key(f"job:{job_id}"), "status") for job_id in ids] == ["success"] * 2
    assert at_most_once_job.result().ok


def test_power_failure_loses_only_unsynced_writes_and_repeats_no_at_most_once_job(start_cluster, tmp_path):
    cluster, trace = start_cluster(RedisServer(tmp_path / "redis"), "[worker]\nlease_s = 1"), str(tmp_path / "trace")
    client, server = cluster.client, cluster.server
    worker = cluster.start_worker()
    synced = [client.submit("nap", delay=99) for _ in range(5)]
    at_most_once_job = client.submit("nap.once", {"seconds": 99, "trace": trace})
    wait_until(lambda: read_start_records(trace))
    shutil.copytree(
        server.directory / "appendonlydir", tmp_path / "disk"
    )  # The state of the disk at the power failure.
    unsynced = [client.submit("nap", delay=99) for _ in range(3)]
    worker.kill()
    server.stop(signal.SIGKILL)
    shutil.copytree(tmp_path / "disk", server.directory / "appendonlydir", dirs_exist_ok=True)
    server.start()
    cluster.start_worker()
    assert at_most_once_job.result().error.code == "WORKER_LOST"
    assert len(read_start_records(trace)) == 1
    assert {job.job_id for job in client.jobs(status="scheduled")} == {job.id for job in synced}
    for job in unsynced:
        with pytest.raises(skillq.SkillqError, match="JOB_NOT_FOUND"):
            job.result()


def test_at_most_once_job_starts_only_after_the_replica_has_its_claim(start_cluster, tmp_path):
    cluster, trace = start_cluster(Sentinels(tmp_path / "redis")), str(tmp_path / "trace")
    worker = cluster.start_worker()
    replica = cluster.server.servers[1].process
    replica.send(signal.SIGSTOP)
    job = cluster.client.submit("nap.once", {"trace": trace})
    assert cluster.client.run("nap").ok
    worker.wait_for("event=claim_not_durable")
    assert read_start_records(trace) == []
    replica.send(signal.SIGCONT)
    assert (job.result().status, job.result().attempts, len(read_start_records(trace))) == ("success", 1, 1)


def test_at_most_once_job_fails_when_redis_keeps_only_snapshots(start_cluster, tmp_path):
    cluster = start_cluster(RedisServer(tmp_path / "redis", appendonly="no", save="3600 1"))
    cluster.start_worker()
    assert "appendonly yes" in cluster.client.run("nap.once").error.message


def test_full_redis_rejects_submissions_and_accepts_commits(start_cluster, tmp_path):
    cluster, release_file = start_cluster(RedisServer(tmp_path / "redis", maxmemory="40mb")), tmp_path / "go"
    client, redis = cluster.client, cluster.server.client
    worker = cluster.start_worker(slots=1)
    running = client.submit("nap", {"until": str(release_file), "tag": "x" * 100_000})
    wait_until(lambda: running.status() == "running")
    accepted = []
    with pytest.raises(skillq.SkillqError, match="OVERLOADED") as raised:
        while True:
            accepted.append(client.submit("moody", context={"pad": "x" * 50_000}))
    assert raised.value.retryable
    assert 0.7 < redis.info()["used_memory"] / (40 << 20) < 0.85
    redis.config_set("maxmemory", "20mb")  # As if something else had filled it.
    redis.client_kill_filter(_type="pubsub")  # Celery must now reconnect to a Redis that refuses its writes.
    time.sleep(2)
    release_file.touch()
    assert running.result().ok
    assert accepted[0].result(timeout=1).status == "queued"
    assert accepted.pop().cancel()
    assert "nearly full" in worker.log
    assert "nearly full" in cluster.run_cli("doctor").stdout
    redis.config_set("maxmemory", "100mb")
    assert all(job.result().ok for job in accepted)
    assert worker.running
    assert client.run("nap").ok


def test_evicting_redis_is_rejected_with_the_name_of_the_setting(start_cluster, tmp_path):
    cluster = start_cluster(RedisServer(tmp_path / "redis", maxmemory_policy="allkeys-lru"))
    worker = cluster.start_command("worker")
    assert worker.popen.wait(30) == 1
    assert "maxmemory-policy noeviction" in worker.log
    assert "Traceback" not in worker.log
    assert "maxmemory-policy" in cluster.client.run("nap").error.message


def test_worker_republishes_functions_when_redis_restarts_empty(start_cluster, tmp_path):
    cluster = start_cluster(RedisServer(tmp_path / "redis", appendonly="no"))
    cluster.start_worker()
    assert cluster.client.run("nap").ok
    cluster.server.stop()
    cluster.server.start()
    wait_until(lambda: cluster.client.run("nap").ok)


def test_cluster_works_over_tls_with_the_documented_acl_user(start_cluster, tmp_path):
    key, certificate, port = tmp_path / "key.pem", tmp_path / "certificate.pem", find_free_port()
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    manual = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    user = re.search(r"^user skillq .*", manual, re.MULTILINE)[0].replace("PASSWORD", "p@ss/word").replace("/0.", "/3.")
    tls = {"tls_port": port, "tls_key_file": key, "tls_cert_file": certificate, "tls_auth_clients": "no"}
    server = RedisServer(tmp_path / "redis", user, requirepass="admin", client={"password": "admin"}, **tls)
    address = f"rediss://skillq:p%40ss%2Fword@127.0.0.1:{port}/3"
    cluster = start_cluster(server, url=f"{address}?ssl_ca_certs={certificate}", prefix="skillq")
    cluster.add_skill("boxed")
    cluster.start_worker()
    with run_flower(cluster) as api:
        results = [cluster.client.run(skill) for skill in ("boxed", "nap.once")]
        assert all(result.ok for result in results)
        assert wait_async(cluster, results[0].job_id).ok
        wait_until(lambda: api("tasks").get(results[1].job_id, {}).get("state") == "SUCCESS")
        assert api("workers?refresh=1")
    assert server.client.acl_log() == []
    assert "certificate" in skillq.Client(address).run("boxed").error.message
    assert skillq.Client(cluster.url.replace("p%40", "")).run("boxed").error.code == "UNAUTHORIZED"
    assert skillq.Client(cluster.url, prefix="other").run("boxed").error.code == "FORBIDDEN"
