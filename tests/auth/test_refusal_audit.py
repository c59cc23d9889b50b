"""Each refusal that a token receives is in the audit log exactly once."""

import asyncio
import re
import uuid

import httpx2
import pytest

import skillq
from skillq.auth import audit_log
from skillq.auth.principal import Principal
from skillq.server.app import ALL_ENDPOINTS
from skillq.storage.operations import ScriptCall
from tests.auth.helpers import call_tool, get_error_code


def count_refusals(client):
    return sum(entry["jobs"] for entry in client.http.get("/v1/audit?kind=refusal&limit=1000").json())


def test_equal_concurrent_refusals_are_each_recorded(http_cluster, make_token_client):
    client = make_token_client(allow=["work"])

    async def send_requests():
        async with httpx2.AsyncClient(
            base_url=http_cluster.http_url, headers=client.http.headers, trust_env=False
        ) as http:
            await asyncio.gather(*(http.post("/v1/jobs", json={"skill": "add"}) for _ in range(50)))

    asyncio.run(send_requests())
    assert count_refusals(client) == 50
    assert client.http.get("/v1/usage").json()[0]["refused"] == 50


def test_equal_concurrent_writes_do_not_share_a_reply(shared_cluster):
    async def remove_concurrently():
        async with skillq.AsyncClient(shared_cluster.url, prefix=shared_cluster.prefix) as client:
            await client.schedule("removed-once", "echo", cron="@yearly")
            return await asyncio.gather(*(client.unschedule("removed-once") for _ in range(5)))

    assert asyncio.run(remove_concurrently()).count(True) == 1


def test_a_refusal_that_is_sent_to_redis_twice_is_recorded_once(shared_cluster):
    def send_twice():
        script = next(audit_log.record_refusal(Principal("repeated"), "add", skillq.SkillqError("FORBIDDEN")))
        yield script
        yield ScriptCall(script.name, script.arguments)

    shared_cluster.client.run_operation(send_twice())
    assert len(shared_cluster.client.run_operation(audit_log.list_audit_entries(["repeated"], "refusal", 10))) == 1


@pytest.mark.parametrize("rights", [[], ["approve", "publish"]])
def test_every_route_records_a_refusal_once_and_a_success_never(shared_cluster, make_token_client, rights):
    client = make_token_client(rights=rights)
    job_ids = [shared_cluster.client.run("echo").job_id, client.run("echo").job_id]
    expected_count = 0
    for endpoint in ALL_ENDPOINTS:
        for job_id, name in zip(job_ids, ("missing", "echo"), strict=True):
            path = re.sub("{.*?}", name, endpoint.path.replace("{job_id}", job_id))
            if not client.http.request(endpoint.method, path, json={}).is_success:
                expected_count += 1
            assert count_refusals(client) == expected_count, (endpoint.method, path)
    assert expected_count > len(ALL_ENDPOINTS) / 2


def test_client_methods_and_tools_record_each_refusal_once(shared_cluster, make_token_client):
    client = make_token_client(rights=["approve", "publish"])
    foreign_job = client.job(shared_cluster.client.run("echo").job_id)
    ended_job = client.job(client.run("echo").job_id)
    missing_ids = [str(uuid.uuid4()) for _ in range(3)]
    operations = [
        (lambda: get_error_code(foreign_job.approve), 1),
        (lambda: get_error_code(foreign_job.cancel), 1),
        (lambda: get_error_code(ended_job.reject), 1),
        (lambda: get_error_code(client.run_operation, client.service.analytics.tune_skill("missing")), 1),
        (lambda: list(client.map("add", [{"a": 1}, {}, {}])), 2),
        (lambda: client.http.post("/v1/results", json={"job_ids": missing_ids}), 3),
        (lambda: client.http.get("/v1/nowhere"), 1),
        (lambda: call_tool(client, "cancel_job", job_id=foreign_job.id), 1),
        (lambda: call_tool(client, "get_job"), 1),
        (lambda: call_tool(client, "missing_tool"), 1),
        (lambda: call_tool(client, "read_skill_resource", name="echo", path="missing"), 1),
        (lambda: call_tool(client, "run_skill", name="work", input={"fail": "NOT_A_REFUSAL"}), 0),
        (lambda: client.http.post("/mcp", content=b"{"), 1),
    ]
    for index, (run_operation, expected_count) in enumerate(operations):
        count_before = count_refusals(client)
        run_operation()
        assert count_refusals(client) - count_before == expected_count, index
