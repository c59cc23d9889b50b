import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.harness import SKILLQ, build_clean_environment, wait_until

SCHEMATHESIS = "schemathesis==4.32.5"  # In an environment of its own, because it needs an older jsonschema-rs.


def test_job_batch_and_listing_routes_return_the_documented_responses(make_token_client):
    http = make_token_client().http
    finished = http.post(
        "/v1/jobs?wait=10", json={"skill": "add", "input": {"a": "2"}}, headers={"Idempotency-Key": "k"}
    )
    assert (finished.status_code, finished.json()["data"]) == (200, 3)
    assert http.get(f"/v1/jobs/{finished.json()['job_id']}").json() == finished.json()
    assert (
        http.post("/v1/jobs", json={"skill": "add", "input": {"a": 2}}, headers={"Idempotency-Key": "k"}).json()
        == finished.json()
    )
    assert (
        http.post("/v1/jobs", json={"skill": "add", "input": {"a": 5}}, headers={"Idempotency-Key": "k"}).status_code
        == 409
    )
    slow = http.post("/v1/jobs?wait=0.1", json={"skill": "nap", "input": {"seconds": 60}})
    assert slow.status_code == 202
    assert http.post(f"/v1/jobs/{slow.json()['job_id']}/cancel").json()["status"] == "cancelled"
    assert http.post("/v1/jobs?wait=10", json={"skill": "work", "input": {"fail": "BOOM"}}).status_code == 200
    batch = http.post("/v1/batches?wait=10", json={"skill": "add", "inputs": [{"a": 1}, {}, {"a": 3}]}).json()[
        "results"
    ]
    assert [item["data"] or item["error"]["code"] for item in batch] == [2, "INVALID_INPUT", 4]
    assert {"name": "add", "kind": "function"}.items() <= next(
        item for item in http.get("/v1/skills").json() if item["name"] == "add"
    ).items()

    pages = [http.get("/v1/jobs?limit=2").json()]
    while cursor := pages[-1]["cursor"]:
        pages.append(http.get("/v1/jobs", params={"limit": 2, "cursor": cursor}).json())
    assert [len(page["jobs"]) for page in pages] == [2, 2, 1]
    assert len({job["job_id"] for page in pages for job in page["jobs"]}) == 5


def test_progress_is_streamed_as_server_sent_events(make_token_client):
    client = make_token_client()
    response = client.http.get(f"/v1/jobs/{client.submit('steps', {'count': 2}).id}/events")
    events = [block.removeprefix("event: ").split("\ndata: ") for block in response.text.strip().split("\n\n")]
    assert response.headers["content-type"].startswith("text/event-stream")
    assert "step 1" in events[-2][1]
    assert [name for name, _ in events][-2:] == ["progress", "result"]
    assert json.loads(events[-1][1])["status"] == "success"


def test_a_download_is_never_active_content(make_token_client):
    http = make_token_client().http
    name = 'x";é.html'
    upload = http.post("/v1/files", content=b"<script>alert(1)</script>").json()
    body = {
        "skill": "python.run",
        "input": {"code": f"import os; os.rename('a', {name!r})"},
        "files": {"a": {"id": upload["id"]}},
    }
    response = http.get(f"/v1/jobs/{http.post('/v1/jobs?wait=30', json=body).json()['job_id']}/files/{name}")
    assert response.content == b"<script>alert(1)</script>"
    assert response.headers["content-type"] == "application/octet-stream"
    assert response.headers["content-disposition"] == "attachment; filename*=UTF-8''x%22%3B%C3%A9.html"
    assert response.headers["x-content-type-options"] == "nosniff"
    assert "sandbox" in response.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("jobs", b"{", 400),
        ("jobs", b"\xff\xfe", 400),
        ("jobs", b"[]", 400),
        ("jobs", b"", 400),
        ("jobs", b'{"skill": "echo", "imput": {}}', 400),
        ("jobs", b'{"skill": "echo", "input": {"value": "\\ud800"}}', 400),
        ("jobs", b'{"skill": "echo", "input": {"value": 1e999}}', 400),
        ("jobs", b'{"skill": "echo\\u0000"}', 404),
        ("jobs", b'{"skill": "echo", "input": {"value": %b}}' % (b"[" * 70 + b"]" * 70), 413),
        ("jobs", b'{"skill": "echo", "input": %b' % (b"[" * 200_000), 413),
        ("jobs", b'{"skill": "echo", "input": {"value": "%b"}}' % (b"a" * (17 << 20)), 413),
        ("jobs", b'{"skill": "echo", "files": {"../a": {"text": ""}}}', 400),
        ("jobs", b'{"skill": "echo", "files": {"a\\n": {"text": ""}}}', 400),
        ("jobs", b'{"skill": "echo", "files": {"a": {"base64": "%%"}}}', 400),
        ("jobs", b'{"skill": "echo", "files": {"a": {}}}', 400),
        ("jobs", b'{"workflow": "workflow: ["}', 400),
        ("jobs?wait=nan", b'{"skill": "echo"}', 400),
        ("jobs/%00/cancel", b"", 404),
        ("skills", b"not a zip", 400),
        ("nowhere", b"", 404),
        ("usage", b"", 405),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_invalid_request_gets_a_4xx_in_the_shape_of_a_result(make_token_client, path, body, status):
    response = make_token_client(rights=["publish"]).http.post(f"/v1/{path}", content=body)
    assert (response.status_code, response.json()["status"]) == (status, "error")
    assert response.json()["error"]["message"]


def test_an_oversized_body_is_refused_before_it_is_read(http_cluster, make_token_client):
    client = make_token_client()
    port = int(http_cluster.http_url.rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", port), 10) as connection:
        connection.sendall(
            f"POST /v1/files HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {client.token}\r\nContent-Length: 9999999999\r\n\r\n".encode()
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert client.http.post("/v1/jobs", content=(bytes(1 << 20) for _ in range(40))).status_code == 413


def test_a_thousand_waiting_requests_hold_no_thread_or_redis_connection_each(http_cluster, make_token_client):
    client = make_token_client(rights=["approve"])
    port = int(http_cluster.http_url.rpartition(":")[2])
    redis = http_cluster.server.client
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    server = http_cluster.http_server.list_process_tree()[0]
    body = '{"skill": "nap.confirmed"}'
    client.run("echo")
    before = server.num_threads(), redis.info()["connected_clients"]
    request = f"POST /v1/jobs?wait=100 HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {client.token}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}"

    async def send_waiting_request():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(request.encode())
        response = await reader.read()
        writer.close()
        return response

    def measure_and_approve():
        wait_until(lambda: len(client.jobs(status="waiting", limit=None)) == 1000)
        during = server.num_threads(), redis.info()["connected_clients"]
        ids = [job.job_id for job in client.jobs(status="waiting", limit=None)]
        client.http.post("/v1/decisions", json={"decision": "approve", "job_ids": ids})
        return during

    async def send_requests_and_approve():
        return await asyncio.gather(
            asyncio.to_thread(measure_and_approve), *(send_waiting_request() for _ in range(1000))
        )

    during, *responses = asyncio.run(send_requests_and_approve())
    assert during[0] <= before[0] + 2
    assert during[1] <= before[1] + 4
    assert all(b'"status":"success"' in item for item in responses)


@pytest.mark.timeout(300)
def test_schemathesis_finds_no_server_error(cluster, tmp_path):
    cluster.client.publish("starters")
    url = cluster.start_server()
    token = cluster.create_token(rights=["admin"])
    document = httpx2.get(f"{url}/openapi.json", headers={"Authorization": f"Bearer {token}"}, trust_env=False).json()
    assert (operations := sum(map(len, document["paths"].values()))) > 50
    # With no worker, a wait would last as long as it may.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"query.wait" = 0\n')
    argv = [
        Path(sys.executable).parent / "uv",
        "tool",
        "run",
        "--python",
        sys.executable,
        SCHEMATHESIS,
        "run",
        f"{url}/openapi.json",
    ]
    argv += [
        "--header",
        f"Authorization: Bearer {token}",
        "--seed",
        "1",
        "--max-examples",
        os.environ.get("FUZZ_EXAMPLES", "20"),
    ]
    argv += [
        "--checks",
        "not_a_server_error,response_schema_conformance,content_type_conformance",
        "--phases",
        os.environ.get("FUZZ_PHASES", "examples,fuzzing"),
    ]
    completed = subprocess.run(
        argv, cwd=tmp_path, env=os.environ | {"NO_PROXY": "127.0.0.1"}, capture_output=True, text=True
    )
    assert completed.returncode == 0, completed.stdout[-6000:] + completed.stderr[-2000:]
    assert f"Tested: {operations}" in completed.stdout, completed.stdout[-6000:] + completed.stderr[-2000:]
    assert "Traceback" not in cluster.http_server.log
    for schedule in cluster.client.schedules():
        cluster.client.unschedule(schedule.key)


def test_up_serves_the_api_and_creates_a_token_for_it(tmp_path):
    def run_command(*argv):
        return subprocess.check_output([*SKILLQ, *argv], cwd=tmp_path, env=build_clean_environment(), text=True)

    try:
        stack_info = json.loads(run_command("up", "--json"))
        assert json.loads(run_command("up", "--json")) == stack_info
        assert stack_info["http"].startswith("http://127.0.0.1:")
        assert (tmp_path / ".skillq/token").stat().st_mode & 0o077 == 0
        with httpx2.Client(base_url=stack_info["http"], trust_env=False, timeout=60) as http:
            assert http.get("/v1/skills").status_code == 401
            body = {"skill": "data.profile", "files": {"a.csv": {"text": "a\n1"}}}
            assert (
                http.post(
                    "/v1/jobs?wait=30", json=body, headers={"Authorization": f"Bearer {stack_info['token']}"}
                ).json()["data"]["rows"]
                == 1
            )
    finally:
        run_command("down")
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(stack_info["http"], trust_env=False)
