import http.server
import json
import re
import threading
import time
from datetime import timedelta

import standardwebhooks

import skillq
from skillq.auth import projects, tokens
from skillq.server.app import ALL_ENDPOINTS
from tests.auth.helpers import call_tool, get_error_code
from tests.harness import read_start_records, wait_until, write_files, write_skill


def test_every_route_except_healthz_and_static_files_requires_a_token(make_token_client):
    http = make_token_client().http
    del http.headers["Authorization"]
    paths = [(endpoint.method, re.sub("{.*?}", "x", endpoint.path)) for endpoint in ALL_ENDPOINTS]
    paths += [("GET", path) for path in ("/openapi.json", "/docs", "/metrics", "/healthz/", "//healthz/x")]
    for method, path in [*paths, ("POST", "/mcp")]:
        for headers in ({}, {"Authorization": "Bearer skq_guess"}, {"Authorization": "Basic YTpi"}):
            response = http.request(method, str(http.base_url).rstrip("/") + path, headers=headers)
            assert (response.status_code, response.json()["error"]["code"]) == (401, "UNAUTHORIZED")
    assert http.get("/healthz").json() == {"status": "ok"}


def test_a_token_is_shown_once_stored_hashed_and_can_be_revoked_or_expire(http_cluster, make_token_client):
    created = json.loads(
        http_cluster.run_cli("tokens", "create", "Shop", "--allow", "add", "--rate", "5/s", "--json").stdout
    )
    redis = http_cluster.server.client
    secret = created["token"].rpartition("_")[2]
    stored = [
        *redis.keys(http_cluster.get_key("bearer:*")),
        *redis.hvals(http_cluster.get_key("tokens")),
        http_cluster.run_cli("tokens", "list", "--json").stdout,
    ]
    assert created["project"] == "shop"
    assert created["id"] in stored[-1]
    assert secret not in str(stored)
    short_lived_client = make_token_client(expires=timedelta(seconds=2))
    assert short_lived_client.run("add", {"a": 1}).ok
    with skillq.Client(http_cluster.http_url, token=created["token"]) as client:
        client.schedule("often", "add", {"a": 1}, cron="* * * * * *")
        assert client.run("add", {"a": 1}).ok
        assert http_cluster.run_cli("tokens", "revoke", created["id"]).returncode == 0
        assert client.run("add", {"a": 1}).error.code == "UNAUTHORIZED"
    wait_until(lambda: any("UNAUTHORIZED" in (schedule.last or "") for schedule in http_cluster.client.schedules()))
    assert http_cluster.client.unschedule("shop/often")
    wait_until(lambda: short_lived_client.http.get("/v1/skills").status_code == 401)


def test_a_project_cannot_read_cancel_or_approve_the_job_of_another_by_any_route(
    http_cluster, make_token_client, publish_workflow
):
    owner = make_token_client("owner")
    other = make_token_client(rights=["approve", "publish"])
    name = publish_workflow(
        "steps: [{id: a, skill: shout_file, params: {name: a}}, {id: b, approve: 'A secret question'}]"
    )
    root = owner.submit(name, files={"a": "secret"}, idempotency_key="k", context={"who": "secret"})
    failed = owner.run("work", {"fail": "SECRET"}).job_id
    wait_until(root.approvals)
    owner.schedule("secret", "add", {"a": 1}, cron="@yearly")
    upload = owner.http.post("/v1/files", content=b"secret").json()["id"]
    ids = [
        root.id,
        failed,
        *(item.job_id for item in owner.jobs(parent=root.id)),
        http_cluster.client.submit("nap.confirmed").id,
    ]
    before = [http_cluster.client.job(item).info() for item in ids]

    listings = []
    for job_id in ids:
        assert other.http.put(f"/v1/traces/{job_id}", json={"frames": []}).status_code == 409
        for endpoint in [
            endpoint for endpoint in ALL_ENDPOINTS if "{job_id}" in endpoint.path and endpoint.method != "PUT"
        ]:
            response = other.http.request(
                endpoint.method, endpoint.path.replace("{job_id}", job_id).replace("{name:path}", "loud.txt"), json={}
            )
            assert (response.status_code, response.json()["error"]["code"]) == (404, "JOB_NOT_FOUND"), endpoint.path
        for tool, arguments in (("get_job", {}), ("get_job", {"file": "loud.txt"}), ("cancel_job", {})):
            assert (
                call_tool(other, tool, job_id=job_id, **arguments)["structuredContent"]["error"]["code"]
                == "JOB_NOT_FOUND"
            )
        assert "JOB_NOT_FOUND" in str(call_tool(other, "run_skill", name="echo", files_from=job_id))
        assert other.http.post("/v1/jobs", json={"skill": "echo", "job_id": job_id}).status_code in (400, 409)
        batch = {"skill": "echo", "inputs": [{}, {}], "job_ids": ["00000000-0000-4000-8000-000000000000", job_id]}
        assert other.http.post("/v1/batches?wait=1", json=batch).status_code in (400, 409)
    for decision in ("cancel", "approve", "reject"):
        assert set(other.http.post("/v1/decisions", json={"decision": decision, "job_ids": ids}).json()) == {-1}
    results = other.http.post("/v1/results?wait=5", json={"job_ids": ids}).json()["results"]
    assert {item["error"]["code"] for item in results} == {"JOB_NOT_FOUND"}
    for path in (
        "jobs",
        "jobs?project=owner",
        f"jobs?parent={root.id}",
        "schedules",
        "audit?project=owner",
        "usage?project=owner",
    ):
        listings.append(other.http.get(f"/v1/{path}").json())
    assert listings == [{"jobs": [], "cursor": None}] * 3 + [[]] * 3
    assert other.run("work", {"fail": "OWN"}).error.code == "OWN"
    assert other.retry_failed(project="owner") == {}
    assert not other.unschedule("secret")
    assert not other.unschedule("../owner/secret")
    assert other.http.post("/v1/jobs", json={"skill": "echo", "files": {"a": {"id": upload}}}).status_code == 400
    assert other.run("echo", idempotency_key="k").ok
    assert [http_cluster.client.job(item).info() for item in ids] == before
    assert owner.unschedule("secret")
    assert make_token_client(rights=["admin"]).job(root.id).cancel()


def test_approving_requires_the_approve_permission(make_token_client):
    agent = make_token_client("team")
    person = make_token_client("team", rights=["approve"], name="desk")
    job = agent.submit("nap.confirmed")
    assert get_error_code(job.approve) == get_error_code(job.reject) == "FORBIDDEN"
    assert job.status() == "waiting"
    person.job(job.id).approve()
    assert job.result().ok
    assert job.info().decided_by == "team/desk"
    entries = agent.http.get("/v1/audit").json()
    assert [(entry["kind"], entry["code"] or entry["detail"]) for entry in entries[:4]] == [
        ("decision", "approve"),
        ("refusal", "FORBIDDEN"),
        ("refusal", "FORBIDDEN"),
        ("call", ""),
    ]
    assert (
        "A person must approve"
        in call_tool(make_token_client(), "run_skill", name="relay", input={"name": "work.asks"})["content"][0]["text"]
    )
    assert entries[0]["token"] == person.token.split("_")[1]
    assert entries[3]["job_id"] == job.id
    (usage,) = agent.http.get("/v1/usage").json()
    assert (usage["success"], usage["refused"]) == (1, 2)
    assert 0 < usage["run_s"] < 5


def test_a_token_sees_and_runs_only_its_skills(http_cluster, make_token_client, publish_workflow):
    http_cluster.add_skill("leaky", "import skillq\ndef run(): return skillq.call('add', {'a': 1})", calls=["add"])
    inner = publish_workflow("steps: [{id: a, skill: work, on_failure: {use: add, params: {a: 1}}}]")
    outer = publish_workflow(f"steps: [{{id: a, skill: {inner}}}]")
    allowed_workflow = publish_workflow("steps: [{id: a, skill: work}]")
    client = make_token_client("narrow", allow=["work", "w?-*", "leaky"])
    assert client.run(allowed_workflow).ok
    assert {skill.name for skill in client.skills()} & {"add", "work", "nap"} == {"work"}
    assert [client.run(name).error.code for name in ("add", "Add Up", "nowhere", outer, "leaky")] == ["FORBIDDEN"] * 5
    assert "add" not in client.run("addd").error.message.replace("addd", "")
    assert http_cluster.client.search("add up")[0].name == "add"
    assert [hit.name for hit in client.search("add up") if not re.match("w.-|work$|leaky$", hit.name)] == []
    assert {
        get_error_code(method, "python.run") for method in (client.skill, client.instructions, client.resources)
    } == {"FORBIDDEN"}
    assert get_error_code(client.schedule, "s", "add", {"a": 1}, cron="@daily") == "FORBIDDEN"
    assert ("leaky", "FORBIDDEN") in [
        (entry["skill"], entry["code"]) for entry in client.http.get("/v1/audit?kind=refusal").json()
    ]
    assert call_tool(client, "load_skill", name="add")["isError"]

    definition = {"workflow": "mine", "steps": [{"id": "a", "skill": "work"}]}
    assert "Ad-hoc workflows are off" in client.run_workflow(definition).error.message
    http_cluster.client.run_operation(projects.update_project("narrow", adhoc=True))
    assert client.run_workflow(definition).ok
    assert "may not use" in client.run_workflow(definition | {"steps": [{"id": "a", "skill": "add"}]}).error.message
    assert http_cluster.client.job(client.run("leaky").job_id).retry().result().error.code == "FORBIDDEN"

    red = make_token_client(domains=["RED"])
    assert red.run("nap.red").ok
    assert red.run("nap").error.code == red.run(allowed_workflow).error.code == "FORBIDDEN"


def test_a_skill_receives_the_callers_project_and_context(http_cluster, make_token_client, publish_workflow):
    http_cluster.add_skill(
        "whoami", "import skillq\ndef run(): return [skillq.current_job().project, skillq.current_job().context]"
    )
    assert make_token_client("shop").run(
        publish_workflow("steps: [{id: a, skill: whoami}]"), context={"user": 1}
    ).data == [
        "shop",
        {"user": 1},
    ]
    assert http_cluster.client.run("whoami").data == ["operator", {}]


def test_a_token_rate_limit_applies_across_servers_and_inside_workflows(
    http_cluster, make_token_client, publish_workflow, tmp_path
):
    client = make_token_client(rate="3/min")
    first = (http_cluster.http_url, http_cluster.http_server)
    second = http_cluster.start_server()
    second_process = http_cluster.http_server
    http_cluster.http_url, http_cluster.http_server = first
    responses = [client.http.post(f"{url}/v1/jobs", json={"skill": "echo"}) for url in (first[0], second) * 2]
    second_process.stop()
    assert [item.status_code // 100 for item in responses[:3]] == [2] * 3
    assert responses[3].status_code == 429
    assert 15 <= int(responses[3].headers["Retry-After"]) <= 20
    assert responses[3].json()["error"]["retryable"]

    batch = make_token_client(rate="3/min").http.post(
        "/v1/batches", json={"skill": "add", "inputs": [{"a": 1}, {}, *[{"a": 1}] * 3]}
    )
    assert [item["error"] and item["error"]["code"] for item in batch.json()["results"]] == [
        None,
        "INVALID_INPUT",
        None,
        None,
        "RATE_LIMITED",
    ]
    assert [result.data for result in make_token_client(rate="20/s").map("add", ({"a": n} for n in range(30)))] == list(
        range(1, 31)
    )

    fan_out = publish_workflow(
        f"steps: [{{id: a, for_each: [1, 2, 3, 4, 5, 6], skill: nap, params: {{trace: {tmp_path}/t}}}}]"
    )
    job = make_token_client(rate="3/min").submit(fan_out)
    assert not job.result(timeout=1).final
    assert len(read_start_records(tmp_path / "t")) == 2
    assert job.cancel()


def test_max_open_limits_the_unfinished_jobs_of_a_token(make_token_client, publish_workflow):
    client = make_token_client(max_open=2)
    waiting_jobs = [client.submit("nap.confirmed") for _ in range(2)]
    response = client.http.post("/v1/jobs", json={"skill": "echo"})
    assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    waiting_jobs[0].cancel()
    assert all(result.ok for result in client.map("echo", [{}] * 5))
    assert waiting_jobs[1].cancel()

    client = make_token_client(max_open=3)
    inner = publish_workflow("steps: [{id: a, for_each: [1, 2, 3], skill: work}]")
    branches = [{"id": f"b{n}", "skill": "nap.confirmed"} for n in range(30)]
    job = client.submit(publish_workflow(f"steps: [{{id: a, parallel: {json.dumps(branches)}}}]"))
    assert len(wait_until(job.approvals)) == 2
    assert len(client.jobs()) == 3
    assert job.cancel()
    nested = publish_workflow(f"steps: [{{id: a, for_each: [1, 2], skill: {inner}}}]")
    assert make_token_client(max_open=1).run(nested, timeout=30).data == [[{"n": 1}] * 3] * 2


def test_publishing_requires_the_permission_and_a_name_that_the_project_owns(cluster, tmp_path):
    cluster.write_config('[grants."paid.*"]\nsecrets = ["KEY"]\n[config."*"]\nprivate = 1')
    cluster.client.publish("starters")
    url = cluster.start_server()
    library = tmp_path / "library"
    with (
        skillq.Client(url, token=cluster.create_token("a", rights=["publish"])) as client_a,
        skillq.Client(url, token=cluster.create_token("b", rights=["admin"])) as client_b,
    ):
        assert not client_a.publish(write_skill(library, "paid.early")).refused
        cluster.start_worker(KEY="secret")
        assert "only the operator" in client_a.run("paid.early").error.message

        write_skill(library, "mine", "import skillq\ndef run(): return skillq.current_job().config")
        for name, arguments in {
            "data.clean": {},
            "Data_Profile": {},
            "sly": {"aliases": ["reconcile"]},
            "paid.late": {},
        }.items():
            write_skill(library, name, **arguments)
        report = client_a.publish(library, take_over=True)
        assert [entry.name for entry in report.skills] == ["mine"]
        assert len(report.refused) == 5
        assert client_a.run("mine").data == {}
        assert client_b.publish(write_skill(tmp_path / "other", "mine"), take_over=True).refused
        assert (
            get_error_code(client_b.run_operation, client_b.service.remove_skill("mine"))
            == get_error_code(client_a.run_operation, client_a.service.remove_skill("data.clean"))
            == "FORBIDDEN"
        )
        write_files(tmp_path / "flow", {"w.yaml": "workflow: theirs\nsteps: [{id: a, skill: mine}]"})
        assert not client_b.publish(tmp_path / "flow").refused
        assert client_a.run_operation(client_a.service.remove_skill("mine")) == "mine"
        assert client_b.publish(tmp_path / "other").refused
        assert not client_a.publish(library / "mine").refused
        assert get_error_code(client_a.schedule, "big", "mine", {"a": "x" * 100_000}, cron="@daily") == "TOO_LARGE"
    with skillq.Client(url, token=cluster.create_token("a")) as unprivileged_client:
        assert (
            get_error_code(unprivileged_client.publish, write_files(tmp_path / "x", {"s/SKILL.md": "Hi"}))
            == "FORBIDDEN"
        )
    argv = ("projects", "audit", "a", "--kind", "publish", "--json")
    for environment in ({}, {"SKILLQ_URL": url, "SKILLQ_TOKEN": cluster.create_token("a")}):
        assert [entry["skill"] for entry in json.loads(cluster.run_cli(*argv, **environment).stdout)] == [
            "mine"
        ] * 3 + ["paid.early"]
    assert cluster.client.run_operation(projects.register_granted_patterns()) == ["paid.*"]
    assert len(cluster.client.run_operation(tokens.list_tokens())) == 4


def test_webhooks_are_signed_retried_and_sent_only_to_granted_hosts(http_cluster, make_token_client):
    received = []
    client = make_token_client("hooked")

    class WebhookHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            received.append(
                (self.path, self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers), time.time())
            )
            self.send_response(307 if len(received) == 1 else 204)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        port = server.server_port
        assert "--webhook-host" in client.run("echo", webhook=f"http://127.0.0.1:{port}/").error.message
        assert client.run("echo", webhook="file:///etc/passwd").error.code == "INVALID_INPUT"

        http_cluster.client.run_operation(projects.update_project("hooked", webhook_hosts=[f"localhost:{port}"]))
        private = client.submit("echo", webhook=f"http://localhost:{port}/")
        assert "private address" in wait_until(lambda: private.info().webhook_status)
        assert not received

        settings = json.loads(
            http_cluster.run_cli("projects", "set", "hooked", "--webhook-host", f"127.0.0.1:{port}", "--json").stdout
        )
        job = client.submit("add", {"a": 1}, webhook=f"http://127.0.0.1:{port}/done?a=1")
        wait_until(lambda: job.info().webhook_status == "delivered")
        server.shutdown()
    assert [delivery[0] for delivery in received] == ["/done?a=1"] * 2
    assert received[1][3] - received[0][3] > 1
    result = standardwebhooks.Webhook(settings["webhook_secret"]).verify(*received[1][1:3])
    assert (result["job_id"], result["data"]) == (job.id, 2)
