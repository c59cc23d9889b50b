"""How long finished jobs stay, and how their memory is freed."""

import time
import uuid

import pytest

import skillq
from skillq import policy
from skillq.jobs import control, maintenance
from tests.conftest import FUNCTIONS
from tests.harness import wait_until


def count_keys(cluster, *kinds):
    redis = cluster.server.client
    return sum(1 for kind in kinds for _ in redis.scan_iter(cluster.get_key(f"{kind}:*"), count=10_000))


def get_ttl(cluster, job_id):
    return cluster.server.client.ttl(cluster.get_key(f"job:{job_id}"))


def test_lowered_retention_frees_stored_jobs_in_bounded_batches(cluster):
    client = cluster.client
    worker = cluster.start_worker()
    assert all(result.ok for result in client.map("add", ({"a": index} for index in range(5000))))
    worker.stop()
    client.run_operation(policy.set_policy({"success_s": 1}))
    time.sleep(1.1)
    assert client.run_operation(maintenance.process_due_timers(lease_s=8)).has_more_due
    assert count_keys(cluster, "job") == 4000
    assert client.run_operation(control.purge_jobs()) == 4000
    assert count_keys(cluster, "job", "data", "jobs") == 0


def test_worker_deletes_jobs_and_steps_after_the_retention_is_lowered(cluster):
    client = cluster.client
    cluster.start_worker()
    name = cluster.add_workflow(
        "fan", "input: {type: object}\nsteps: [{id: a, for_each: input.items, skill: add, params: {a: '${{ item }}'}}]"
    )
    assert client.run(name, {"items": list(range(2500))}, idempotency_key="k", context={"pad": "x" * 5000}).ok
    client.run_operation(policy.set_policy({"success_s": 1}))
    wait_until(lambda: count_keys(cluster, "job", "data", "key", "family", "untraced", "values", "trace") == 0)


def test_raised_retention_extends_stored_jobs(cluster):
    client = cluster.client
    cluster.start_worker()
    name = cluster.add_workflow("one", "steps: [{id: a, skill: add, params: {a: 1}}]")
    job = client.submit(name)
    assert job.result().ok
    client.run_operation(policy.set_policy({"success_s": 30 * 86400}))
    for job_id in (job.id, job.steps()[0].job_id):
        wait_until(lambda job_id=job_id: get_ttl(cluster, job_id) > 29 * 86400)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_steps_are_kept_as_long_as_their_run(cluster, is_resumed):
    client = cluster.client
    cluster.write_config("[retention]\nsuccess_s = 2\nfailure_s = 3", FUNCTIONS)
    cluster.start_worker()
    name = cluster.add_workflow("review", "steps: [{id: a, skill: add, params: {a: 1}}, {id: b, approve: Go?}]")
    job = client.submit(name)
    wait_until(lambda: job.status() == "waiting")
    if is_resumed:
        job.reject()
        job.result()
        job = job.retry()
        wait_until(lambda: job.status() == "waiting")
    step = client.job(job.steps()[0].job_id)
    time.sleep(3.5)
    client.run_operation(control.purge_jobs())
    assert step.result().data == 2
    assert step.inspect().input == {"a": 1}
    job.approve()
    assert job.result().ok
    assert step.result().ok
    wait_until(lambda: count_keys(cluster, "job", "data") == 0)


def test_purge_keeps_an_agent_trace_of_another_project(cluster):
    cluster.start_worker()
    url, redis = cluster.start_server(), cluster.server.client
    trace_ids = {project: str(uuid.uuid4()) for project in ("owner", "other")}
    for project, trace_id in trace_ids.items():
        redis.hset(cluster.get_key(f"ask:{trace_id}"), mapping={"project": project, "frames": "[]"})
        redis.expire(cluster.get_key(f"ask:{trace_id}"), 600)
    with skillq.Client(url, token=cluster.create_token("other")) as other:
        for trace_id in trace_ids.values():
            assert other.run("add", {"a": 1}, trace=trace_id).ok
    assert cluster.client.run_operation(control.purge_jobs()) == 2
    assert redis.exists(cluster.get_key(f"ask:{trace_ids['owner']}"))
    assert not redis.exists(cluster.get_key(f"ask:{trace_ids['other']}"))
