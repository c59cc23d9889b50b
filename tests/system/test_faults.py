"""Things that go wrong with workers, messages and clients. test_redis.py has those of Redis itself."""

import json
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from skillq.jobs import leases
from skillq.storage.operations import ScriptCall
from tests.conftest import FUNCTIONS
from tests.harness import Cluster, RedisServer, build_skewed_clock_environment, read_start_records, wait_until
from tests.harness.network import LOCAL_ADDRESS, Host, wrap_in_private_network

SHORT_LEASE = "[worker]\nlease_s = 1.5"


@pytest.fixture
def trace(tmp_path):
    return str(tmp_path / "trace")


def test_jobs_of_a_killed_worker_run_again_within_15_s_on_default_settings(cluster, trace, tmp_path):
    client = cluster.client
    cluster.add_skill(
        "boxed", "import skillq, time\ndef run(): time.sleep(99 if skillq.current_job().attempt == 1 else 0)"
    )
    doomed = cluster.start_worker(slots=3)
    boxed, job = client.submit("boxed"), client.submit("nap", {"trace": trace, "until": str(tmp_path / "go")})
    once = client.submit("nap.once", {"seconds": 99, "trace": trace})
    wait_until(lambda: len(read_start_records(trace)) == 2)
    doomed.kill()
    killed_at = time.monotonic()
    wait_until(lambda: not doomed.list_process_tree(), 2)
    (tmp_path / "go").touch()
    time.sleep(5)  # A replacement is rarely there at once.
    cluster.start_worker()
    assert job.result(timeout=killed_at + 15 - time.monotonic()).data["attempt"] == 2
    assert (boxed.result().status, boxed.result().attempts) == ("success", 2)
    assert (once.result().error.code, once.result().attempts, len(read_start_records(trace))) == ("WORKER_LOST", 1, 3)


def test_the_late_commit_of_a_frozen_worker_is_refused(cluster, trace):
    frozen = cluster.start_worker(slots=1)
    job = cluster.client.submit("nap", {"seconds": 2, "trace": trace})
    wait_until(lambda: read_start_records(trace))
    frozen.send(signal.SIGSTOP)
    frozen_at = time.monotonic()
    cluster.start_worker(slots=1)
    wait_until(lambda: len(read_start_records(trace)) == 2, frozen_at + 15 - time.monotonic())
    frozen.send(signal.SIGCONT)  # Its child finished long ago, so it commits while the second attempt runs.
    frozen.wait_for("event=commit_refused")
    assert job.result().data["attempt"] == 2


def test_a_frozen_idle_worker_swallows_no_job(cluster):
    frozen = cluster.start_worker()
    wait_until(lambda: cluster.server.client.info()["blocked_clients"] >= 2)
    frozen.send(signal.SIGSTOP)
    job = cluster.client.submit("nap")
    frozen.kill()
    cluster.start_worker()
    assert job.result().attempts == 1


def test_lost_doubled_and_garbled_messages_do_no_harm(cluster, trace):
    redis, queue = cluster.server.client, cluster.get_key("skillq.default:10")
    cluster.run_cli("publish")
    jobs = [cluster.client.submit("nap", {"trace": trace}) for _ in range(9)]
    messages = redis.lrange(queue, 0, -1)
    assert len(messages) == 9
    for lost in (messages[0], messages[4], messages[8]):
        redis.lrem(queue, 1, lost)
    garbage = [b"\xff\x00", "", "{}", "[" * 9999, messages[1].replace(jobs[7].id, "0"), *["x"] * 3000]
    redis.rpush(queue, *garbage, messages[2], messages[7])
    redis.lpush(queue, *messages[1:3], *garbage)
    worker = cluster.start_worker(slots=1)
    assert all(job.result().ok for job in jobs)
    assert [job_id for job_id, *_ in read_start_records(trace)] == [job.id for job in jobs]
    redis.lpush(queue, *messages)
    assert cluster.client.run("nap").ok and len(read_start_records(trace)) == 9
    assert not redis.exists(queue) and "Traceback" not in worker.log


def test_a_job_that_outlasts_many_leases_or_waits_that_long_runs_once(cluster, trace):
    cluster.write_config("[worker]\nlease_s = 1", FUNCTIONS)
    cluster.start_worker(slots=1)
    cluster.start_worker("--domain", "red")  # It only sweeps.
    jobs = [cluster.client.submit("nap", {"seconds": seconds, "trace": trace}) for seconds in (5, 0)]
    assert [job.result().attempts for job in jobs] == [1, 1] and len(read_start_records(trace)) == 2


def test_a_job_that_kills_its_worker_takes_neither_the_queue_nor_a_bystander(cluster):
    client = cluster.client
    cluster.write_config(SHORT_LEASE, FUNCTIONS)
    cluster.run_cli("publish")
    bystander, poison = client.submit("nap", {"seconds": 1}), client.submit("kill_worker")
    behind = client.submit("add", {"a": 1}, delay=1)
    worker = cluster.start_command("worker", "--concurrency", 2)
    while not all(job.result(timeout=0.1).final for job in (poison, bystander, behind)):
        worker = worker if worker.running else cluster.start_command("worker", "--concurrency", 2)
    assert (poison.result().error.code, poison.result().attempts) == ("WORKER_LOST", 3)
    assert bystander.result().ok and behind.result().ok


def test_a_client_that_dies_in_mid_submit_leaves_nothing(cluster):
    cluster.add_skill("s")
    before = set(cluster.server.client.keys(f"{cluster.prefix}:*"))
    submission = {
        "command": {"priority": 5},
        "route": {"digest": cluster.client.skill("s").digest},
        "revision": cluster.server.client.get(cluster.get_key("revision")),
    }
    script_call = ScriptCall("submit_jobs", [json.dumps(submission), "a", "{}", "b", "{}"])
    arguments = cluster.client.redis_config.build_command(script_call, include_source=True)
    request = b"".join(cluster.server.client.connection_pool.make_connection().pack_command(*arguments))

    def send_truncated(length):
        with socket.create_connection(("127.0.0.1", cluster.server.port)) as dying:
            dying.sendall(request[:length])
            dying.shutdown(socket.SHUT_WR)
            dying.recv(99)

    for length in (10, len(request) // 2, len(request) - 12, len(request) - 3):
        send_truncated(length)
    assert set(cluster.server.client.keys(f"{cluster.prefix}:*")) == before
    for _ in range(2):  # Whole, and then repeated by a client that never saw the answer.
        send_truncated(len(request))
    assert sorted(job.job_id for job in cluster.client.jobs()) == ["a", "b"]
    assert cluster.server.client.llen(cluster.get_key("skillq.default:10")) == 2


def test_a_claim_whose_reply_was_lost_is_found_again(cluster):
    cluster.add_skill("s")
    job, _ = cluster.client.submit("s"), cluster.client.submit("s")
    claims = [leases.claim_jobs(leases.ClaimRequest("t", "w", 8, "default")) for _ in range(2)]
    assert [[(each.job_id, each.number) for each in cluster.client.run_operation(claim)[0]] for claim in claims] == [
        [(job.id, 1)]
    ] * 2


@pytest.mark.parametrize("offset", ["+1h", "-1h"])
def test_a_worker_whose_clock_is_an_hour_off_does_no_harm(cluster, trace, offset):
    client = cluster.client
    cluster.write_config(SHORT_LEASE, FUNCTIONS)
    cluster.start_worker("--domain", "blue")
    cluster.start_worker("--domain", "red", **build_skewed_clock_environment(offset))
    waiting = client.submit("nap.red", delay=1800, start_by=2000)
    client.schedule("later", "nap.red", cron=f"{(time.gmtime().tm_min + 30) % 60} * * * *")
    jobs = [
        client.submit("nap.blue", {"seconds": 3}),
        client.submit("nap.red", {"seconds": 3, "trace": trace}, delay=0.2, start_by=9),
    ]
    assert [(job.result().status, job.result().attempts) for job in jobs] == [("success", 1)] * 2
    assert 3500 < abs(read_start_records(trace)[0][3] - time.time()) < 3700
    assert waiting.status() == "scheduled" and len(client.jobs()) == 3


def test_a_partitioned_worker_loses_its_job_and_comes_back(tmp_path):
    code = f"from tests.system.test_faults import run_partition_scenario; run_partition_scenario({str(tmp_path)!r})"
    subprocess.run(
        wrap_in_private_network([sys.executable, "-c", code]), cwd=Path(__file__).parents[2], check=True, timeout=100
    )


def run_partition_scenario(directory):
    far, trace = Host(), f"{directory}/trace"
    with (
        RedisServer(f"{directory}/redis", bind=f"127.0.0.1 {LOCAL_ADDRESS}", protected_mode="no") as server,
        Cluster(directory, server) as cluster,
    ):
        cluster.write_config(SHORT_LEASE, FUNCTIONS)
        cut_off = cluster.start_worker(before=far.enter, SKILLQ_URL=f"redis://{LOCAL_ADDRESS}:{server.port}")
        job = cluster.client.submit("nap", {"seconds": 1, "trace": trace})
        wait_until(lambda: read_start_records(trace))
        far.disconnect()
        other = cluster.start_worker()
        first = job.result()
        assert first.data["attempt"] == 2
        cut_off.wait_for("event=storage_trouble")
        other.stop()
        far.reconnect()
        cut_off.wait_for("event=commit_refused")
        assert cluster.client.run("nap").ok and job.result() == first
    far.close()
