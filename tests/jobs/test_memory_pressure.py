"""Accepted work finishes while Redis is nearly full."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import skillq
from skillq.workflows.large_values import MIN_BYTES, locate_large_values
from tests.harness import Cluster, RedisServer, wait_until

MB = 1 << 20
FUNCTIONS = """
import typing
import skillq

@skillq.skill
def measure(value: typing.Any, index: int = 0) -> list:
    return [len(str(value)), index, len(skillq.current_job().context.get("pad", ""))]

@skillq.skill
def inflate(size: int) -> str:
    return "x" * size
"""


@pytest.fixture
def small_cluster(tmp_path):
    with RedisServer(tmp_path / "redis", maxmemory="30mb") as server, Cluster(tmp_path / "project", server) as cluster:
        cluster.write_config(functions=FUNCTIONS)
        cluster.main_worker = cluster.start_worker()
        yield cluster


def add_fan_out(cluster, value):
    step = {
        "id": "a",
        "for_each": "input.items",
        "skill": "measure",
        "params": {"value": value, "index": "${{ item }}"},
    }
    return cluster.add_workflow("fan", f"input: {{type: object}}\nsteps: [{json.dumps(step)}]")


@pytest.mark.parametrize("value", ["${{ input.text }}", {"item": "${{ item }}", "parts": ["${{ input.text }}"]}])
def test_param_and_context_that_items_share_are_stored_once(small_cluster, value):
    client, text = small_cluster.client, "é" * 100_000
    job = client.submit(
        add_fan_out(small_cluster, value), {"items": list(range(300)), "text": text}, context={"pad": "c" * 60_000}
    )
    data = job.result(60).data
    assert [row[1:] for row in data] == [[index, 60_000] for index in range(300)]
    assert min(row[0] for row in data) >= len(text)
    assert small_cluster.server.client.info()["used_memory"] < 12 * MB
    step = client.job(client.jobs(parent=job.id, limit=1)[0].job_id)
    assert text in json.dumps(step.inspect().input, ensure_ascii=False)
    assert step.inspect().context == {"pad": "c" * 60_000}
    assert step.replay(confirmed=True).differences == []


def test_workflow_with_more_distinct_input_than_redis_holds_finishes(small_cluster):
    client = small_cluster.client
    name = add_fan_out(small_cluster, "${{ item }}${{ input.text }}")
    result = client.run(name, {"items": list(range(200)), "text": "x" * 400_000}, timeout=90)
    assert [row[1] for row in result.data] == list(range(200))
    assert client.run("measure", {"value": 1}).ok
    step = client.job(client.jobs(parent=result.job_id, limit=1)[0].job_id)
    assert "not kept" in step.inspect().input
    with pytest.raises(skillq.SkillqError, match="was not kept"):
        step.replay(confirmed=True)


def test_accepted_jobs_drain_when_their_results_exceed_maxmemory(small_cluster):
    client = small_cluster.client
    small_cluster.main_worker.stop()
    jobs = [client.submit("inflate", {"size": 500_000}) for _ in range(64)]
    workflow = client.submit(add_fan_out(small_cluster, 1), {"items": list(range(30))}, priority=9)
    small_cluster.start_worker()
    assert all(job.result(30).ok for job in jobs)
    assert workflow.result(30).ok
    assert client.run("inflate", {"size": 1}).error.code == "OVERLOADED"


def test_workflow_whose_results_fill_redis_fails_and_other_jobs_continue(small_cluster):
    client = small_cluster.client
    step = {"id": "a", "for_each": "input.items", "skill": "inflate", "params": {"size": 500_000}}
    name = small_cluster.add_workflow("flood", f"input: {{type: object}}\nsteps: [{json.dumps(step)}]")
    paused = client.submit(small_cluster.add_workflow("paused", "steps: [{id: a, approve: Go?}]"))
    job = client.submit(name, {"items": list(range(160))})

    error = job.result(90).error
    assert error.code == "TOO_LARGE"
    assert "filled Redis" in error.message
    wait_until(lambda: client.run("inflate", {"size": 1}).ok)
    paused.approve()
    assert paused.result(30).ok
    with pytest.raises(skillq.SkillqError, match="cannot be resumed"):
        job.retry()


LEAVES = st.sampled_from([1, "short", "x" * MIN_BYTES, 'q"é' * MIN_BYTES, list(range(MIN_BYTES))])
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner), max_leaves=6
)


@given(VALUES)
def test_located_values_are_whole_json_values_in_order(value):
    input_json = json.dumps({"value": value, "pad": "p" * MIN_BYTES}, ensure_ascii=False).encode()
    previous_last = 0
    spans = locate_large_values(input_json)
    assert spans
    for first, last, _ in spans:
        assert first > previous_last
        assert len(json.dumps(json.loads(input_json[first - 1 : last]))) >= MIN_BYTES
        previous_last = last
