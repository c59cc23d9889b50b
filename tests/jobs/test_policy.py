"""The cluster policy holds on every worker, and changes only explicitly."""

import json

import pytest

from skillq import policy
from tests.conftest import FUNCTIONS
from tests.harness import Cluster, RedisServer, wait_until, write_files

STRICT = """
    recording = false
    [retention]
    success_s = 2592000
    [canary]
    min_calls = 7
    [grants."pay.*"]
    confirm = true
"""


def start_worker(cluster, directory, toml=None):
    directory.mkdir(exist_ok=True)
    if toml is not None:
        write_files(directory, {"skillq.toml": toml})
    return cluster.start_worker(cwd=directory)


def test_worker_without_a_file_keeps_and_enforces_the_policy(cluster, tmp_path):
    client = cluster.client
    cluster.add_skill("pay.out")
    cluster.add_skill("plain")
    cluster.add_workflow("pay.all", "steps: [{id: a, skill: plain}]")
    cluster.add_workflow("wrapper", "steps: [{id: a, skill: pay.out}]")
    start_worker(cluster, tmp_path / "strict", STRICT).stop()
    start_worker(cluster, tmp_path / "bare")

    jobs = [client.submit(name) for name in ["pay.out"] * 20 + ["pay.all", "wrapper"]]
    wait_until(lambda: all(job.status() == "waiting" for job in jobs))
    jobs[0].approve()
    assert jobs[0].result().ok
    assert cluster.server.client.ttl(cluster.get_key(f"job:{jobs[0].id}")) > 29 * 86400
    stored = json.loads(cluster.run_cli("policy", "show", "--json").stdout)
    assert stored["confirm"] == ["pay.*"]
    assert stored["recording"] is False
    assert stored["canary"]["min_calls"] == 7


def test_running_worker_enforces_a_new_rule_from_the_next_claim(cluster, tmp_path):
    cluster.add_skill("pay.out")
    start_worker(cluster, tmp_path / "bare")
    assert cluster.client.run("pay.out").ok
    cluster.client.run_operation(policy.set_policy({"confirm:pay.*": True}))
    assert cluster.client.run("pay.out", timeout=1).status == "waiting"


def test_explicit_setting_or_apply_weakens_the_policy(cluster, tmp_path):
    client = cluster.client
    cluster.add_skill("pay.out")
    start_worker(cluster, tmp_path / "strict", STRICT).stop()
    start_worker(cluster, tmp_path / "lenient", '[grants."pay.*"]\nconfirm = false')
    assert client.run("pay.out").ok
    assert client.run_operation(policy.get_policy()).retention.success_s == 2592000

    cluster.write_config("[retention]\nfailure_s = 500", FUNCTIONS)
    assert cluster.run_cli("policy", "apply").returncode != 0
    assert cluster.run_cli("policy", "apply", "--yes").returncode == 0
    assert client.run_operation(policy.get_policy()).settings == {"failure_s": 500}


def test_workers_restore_the_policy_when_redis_loses_it(tmp_path):
    with RedisServer(tmp_path / "redis", appendonly="no") as server, Cluster(tmp_path / "project", server) as cluster:
        start_worker(cluster, tmp_path / "strict", STRICT).stop()
        start_worker(cluster, tmp_path / "bare")
        server.stop()
        server.start()
        cluster.add_skill("pay.out")
        job = cluster.client.submit("pay.out")
        wait_until(lambda: job.status() not in ("queued", "running"))
        assert job.status() == "waiting"


@pytest.mark.parametrize("submits_before_snapshot", ["skill", "workflow"])
def test_at_most_once_job_is_not_repeated_after_a_restart_from_a_snapshot(tmp_path, submits_before_snapshot):
    starts = tmp_path / "starts"
    with RedisServer(tmp_path / "redis", appendonly="no") as server, Cluster(tmp_path / "project", server) as cluster:
        client = cluster.client
        cluster.write_config(functions=FUNCTIONS)
        cluster.start_worker().stop()
        cluster.add_workflow("once", f"steps: [{{id: a, skill: nap.once, params: {{trace: '{starts}'}}}}]")
        if submits_before_snapshot == "skill":
            job = client.submit("nap.once", {"trace": str(starts)})
        else:
            job = client.submit("once")
        server.client.save()
        cluster.start_worker()
        assert job.result().ok
        server.stop()
        server.start()
        assert job.result().error.code == "WORKER_LOST"
        assert len(starts.read_text().splitlines()) == 1
        assert client.run("nap.once").ok


def test_at_most_once_firing_is_not_repeated_after_a_restart_from_a_snapshot(tmp_path):
    starts = tmp_path / "starts"
    with RedisServer(tmp_path / "redis", appendonly="no") as server, Cluster(tmp_path / "project", server) as cluster:
        client = cluster.client
        cluster.write_config(functions=FUNCTIONS)
        cluster.start_worker().stop()
        client.schedule("yearly", "nap.once", {"trace": str(starts)}, cron="@yearly")
        server.client.zadd(cluster.get_key("schedules:next"), {"yearly": (server.client.time()[0] + 1) * 10**6})
        server.client.save()
        cluster.start_worker()
        wait_until(lambda: client.jobs(status="success"))
        server.stop()
        server.start()
        (repeated_firing,) = wait_until(lambda: client.jobs(status="error"))
        assert repeated_firing.code == "WORKER_LOST"
        assert len(starts.read_text().splitlines()) == 1
