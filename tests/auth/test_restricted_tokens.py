"""A token with `allow` or `domains` sees only the records of the skills that it allows."""

import uuid
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skillq.analytics.traces import TraceEvent
from skillq.auth import projects, tokens
from skillq.server.app import ALL_ENDPOINTS
from skillq.service import restrictions
from tests.auth.helpers import call_tool, get_error_code
from tests.harness import wait_until

MARKER = "hidden-marker"
RESTRICTIONS = {"allow": {"allow": ["nap.re?", "ech[a-o]"]}, "domain": {"domains": ["red"]}}


def create_project_name():
    return f"p{uuid.uuid4().hex[:8]}"


@pytest.fixture(params=[*RESTRICTIONS, "admin"])
def scenario(request, make_token_client, publish_workflow):
    """One project with records of skills that `restricted` does not allow. It allows `nap.red`."""
    project = create_project_name()
    rights = ["admin"] if request.param == "admin" else ["approve", "publish"]
    owner = make_token_client(project)
    restricted = make_token_client(project, rights=rights, **RESTRICTIONS.get(request.param, {"allow": ["nap.red"]}))
    name = publish_workflow(
        "steps: [{id: a, skill: shout_file, params: {name: a}}, {id: b, skill: nap.red}, {id: c, approve: Pay}]"
    )
    root = owner.submit(name, files={"a": MARKER}, context={"who": MARKER})
    wait_until(root.approvals)
    failed = owner.run("work", {"fail": "BROKEN"}, idempotency_key="key", content_key="content", request=MARKER)
    owner.job(failed.job_id).feedback(right=True)
    waiting = owner.submit("nap.confirmed", {"tag": MARKER})
    owner.schedule("nightly", "add", {"a": 1}, cron="@yearly", context={"who": MARKER})
    owner.run("add", {"a": "refused"})
    hidden_ids = [root.id, failed.job_id, waiting.id, *(job.job_id for job in owner.jobs(parent=root.id))]
    allowed_id = owner.run("nap.red").job_id
    yield SimpleNamespace(
        project=project, owner=owner, restricted=restricted, hidden_ids=hidden_ids, allowed_id=allowed_id
    )
    owner.unschedule("nightly")


def test_no_route_or_tool_reveals_or_changes_a_job_of_another_skill(scenario):
    owner = scenario.owner
    restricted = scenario.restricted
    hidden_ids = scenario.hidden_ids
    infos_before = [owner.job(job_id).info() for job_id in hidden_ids]
    job_endpoints = [endpoint for endpoint in ALL_ENDPOINTS if "{job_id}" in endpoint.path and endpoint.method != "PUT"]
    for job_id in hidden_ids:
        for endpoint in job_endpoints:
            path = endpoint.path.replace("{job_id}", job_id).replace("{name:path}", "loud.txt")
            response = restricted.http.request(endpoint.method, path, json={})
            assert response.status_code == 404, endpoint.path
            assert response.json()["error"]["code"] == "JOB_NOT_FOUND", endpoint.path
        for tool, arguments in (("get_job", {}), ("get_job", {"file": "loud.txt"}), ("cancel_job", {})):
            assert "JOB_NOT_FOUND" in str(call_tool(restricted, tool, job_id=job_id, **arguments))
        assert "JOB_NOT_FOUND" in str(call_tool(restricted, "run_skill", name="nap.red", files_from=job_id))
        message = {"jsonrpc": "2.0", "id": 1, "method": "resources/read", "params": {"uri": f"skillq://jobs/{job_id}"}}
        response = restricted.http.post("/mcp", json=message, headers={"Accept": "application/json, text/event-stream"})
        assert "JOB_NOT_FOUND" in response.text
    for decision in ("cancel", "approve", "reject"):
        response = restricted.http.post("/v1/decisions", json={"decision": decision, "job_ids": hidden_ids})
        assert set(response.json()) == {-1}
    results = restricted.http.post("/v1/results?wait=5", json={"job_ids": hidden_ids}).json()["results"]
    assert {result["error"]["code"] for result in results} == {"JOB_NOT_FOUND"}
    assert restricted.retry_failed(project=scenario.project) == {}
    assert [owner.job(job_id).info() for job_id in hidden_ids] == infos_before
    assert restricted.job(scenario.allowed_id).trace().frames


def test_no_listing_or_count_includes_a_record_of_another_skill(scenario):
    restricted = scenario.restricted
    for endpoint in [endpoint for endpoint in ALL_ENDPOINTS if endpoint.method == "GET" and "{" not in endpoint.path]:
        text = restricted.http.get(endpoint.path).raise_for_status().text
        assert [word for word in (MARKER, "nightly", *scenario.hidden_ids) if word in text] == [], endpoint.path
    assert restricted.http.get("/v1/content-keys/content").json() == {"job_id": None}
    assert [job.job_id for job in restricted.jobs(project=scenario.project)] == [scenario.allowed_id]
    assert restricted.jobs(parent=scenario.hidden_ids[0]) == []
    entries = restricted.http.get("/v1/audit", params={"project": scenario.project, "limit": 1}).json()
    assert [entry["job_id"] for entry in entries] == [scenario.allowed_id]
    assert restricted.http.get("/v1/usage").json() == []
    overview = restricted.http.get("/v1/overview").json()
    assert overview["approvals"] == 0
    assert overview["jobs"]["waiting"] == 0
    assert 'skillq_jobs_stored{status="waiting"} 0.0' in restricted.http.get("/metrics").text


def test_keys_and_schedules_of_other_skills_cannot_be_read_or_replaced(scenario):
    owner = scenario.owner
    restricted = scenario.restricted
    for key in ({"idempotency_key": "key"}, {"content_key": "content"}):
        result = restricted.run("nap.red", **key)
        assert result.ok
        assert restricted.run("nap.red", **key).job_id == result.job_id
    shared = owner.run("nap.red", idempotency_key="shared")
    assert restricted.run("nap.red", idempotency_key="shared").job_id == shared.job_id
    assert not restricted.unschedule("nightly")
    assert get_error_code(restricted.schedule, "nightly", "nap.red", cron="@yearly") == "CONFLICT"
    assert [schedule.skill for schedule in owner.schedules()] == ["add"]
    owner.schedule("allowed", "nap.red", cron="@yearly")
    assert [schedule.name for schedule in restricted.schedules()] == ["allowed"]
    assert restricted.unschedule("allowed")


def test_a_step_is_visible_only_if_its_skill_and_its_ancestors_are_allowed(make_token_client, publish_workflow):
    project = create_project_name()
    name = publish_workflow("steps: [{id: a, skill: work}, {id: b, skill: nap.confirmed}, {id: c, approve: Pay}]")
    owner = make_token_client(project, rights=["approve"])
    restricted = make_token_client(project, allow=[name, "work"], rights=["approve"])
    job = owner.submit(name)
    wait_until(job.approvals)
    visible_job = restricted.job(job.id)
    assert [step.skill for step in restricted.jobs(parent=job.id)] == ["work"]
    assert {event.skill for event in visible_job.trace().frames} == {name, "work"}
    assert visible_job.approvals() == []
    assert get_error_code(visible_job.approve) == "CONFLICT"
    job.approve()
    wait_until(visible_job.approvals)
    assert len(restricted.http.get("/v1/approvals").json()["jobs"]) == 1
    assert restricted.http.get("/v1/overview").json()["approvals"] == 1
    visible_job.approve()
    assert job.result().ok


def test_an_ad_hoc_workflow_counts_as_its_steps(http_cluster, make_token_client):
    project = create_project_name()
    http_cluster.client.run_operation(projects.update_project(project, adhoc=True))
    owner = make_token_client(project)
    restricted = make_token_client(project, allow=["work"])
    allowed, hidden = ({"workflow": "same", "steps": [{"id": "a", "skill": skill}]} for skill in ("work", "echo"))
    allowed_id = owner.run_workflow(allowed).job_id
    hidden_id = owner.run_workflow(hidden).job_id
    assert restricted.job(allowed_id).result().ok
    assert get_error_code(restricted.job(hidden_id).result) == "JOB_NOT_FOUND"
    assert restricted.http.post("/v1/jobs", json={"workflow": allowed, "job_id": hidden_id}).status_code == 409


def test_an_agent_trace_with_a_hidden_job_cannot_be_read_or_replaced(make_token_client):
    project = create_project_name()
    trace_id = str(uuid.uuid4())
    owner = make_token_client(project)
    restricted = make_token_client(project, allow=["work"])
    results = [owner.run(skill, trace=trace_id) for skill in ("work", "echo")]
    events = [TraceEvent(datetime.now(UTC), "call", MARKER, {}, result.job_id, result.skill) for result in results]
    owner.run_operation(owner.service.analytics.save_trace(trace_id, events, True))
    assert get_error_code(restricted.trace, trace_id) == "JOB_NOT_FOUND"
    trace = restricted.trace(results[0].job_id)
    assert {event.job_id for event in trace.frames} == {results[0].job_id}
    assert MARKER not in str(trace)
    assert (
        get_error_code(restricted.run_operation, restricted.service.analytics.save_trace(trace_id, [], True))
        == "CONFLICT"
    )


def test_usage_counts_only_the_jobs_of_the_restricted_token(make_token_client):
    project = create_project_name()
    owner = make_token_client(project)
    restricted = make_token_client(project, allow=["work"])
    assert owner.run("echo").ok
    assert restricted.run("work").ok
    assert not restricted.run("echo").ok
    (usage,) = restricted.http.get("/v1/usage").json()
    assert (usage["success"], usage["refused"]) == (1, 1)


def test_lua_matches_a_glob_as_python_does(cluster):
    names = ["a", "b", "ab", "a.b", "a-b", "a_b", "B.a"]
    for index, name in enumerate(names):
        key = cluster.get_key(f"job:{index}")
        cluster.server.client.hset(key, mapping={"status": "success", "project": "shop", "skill": name, "domain": "d"})
        cluster.server.client.expire(key, 60)
    fragments = st.sampled_from([*"ab.-_*?[]!^%", "[a-b]", "[!a]", "[--a]", "[b-a]", "[]a]", "[^a]", "[a-]", "[.-]"])

    @settings(max_examples=200)
    @given(st.lists(fragments, min_size=1, max_size=4).map("".join))
    def check_glob(glob):
        _, caller = cluster.client.run_operation(tokens.create_token("shop", allow=[glob]))
        job_ids = cluster.client.run_operation(restrictions.filter_job_ids(caller, list(map(str, range(len(names))))))
        assert {names[int(job_id)] for job_id in job_ids} == {name for name in names if fnmatchcase(name, glob)}

    check_glob()


@pytest.mark.parametrize("restriction", RESTRICTIONS.values())
def test_a_restricted_token_shares_notes_only_with_equally_restricted_tokens(make_token_client, restriction):
    project = create_project_name()
    owner = make_token_client(project)
    restricted = make_token_client(project, **restriction)
    owner.http.put("/v1/notes/conversation", json={"value": MARKER}).raise_for_status()
    assert restricted.http.get("/v1/notes/conversation").json() == {}
    restricted.http.put("/v1/notes/conversation", json={"value": "own"}).raise_for_status()
    assert make_token_client(project, **restriction).http.get("/v1/notes/conversation").json() == {"value": "own"}
    assert make_token_client(project, allow=["add"]).http.get("/v1/notes/conversation").json() == {}
    restricted.http.put("/v1/notes/conversation", json={"value": None}).raise_for_status()
    assert restricted.http.get("/v1/notes/conversation").json() == {}
    assert make_token_client(project).http.get("/v1/notes/conversation").json() == {"value": MARKER}
