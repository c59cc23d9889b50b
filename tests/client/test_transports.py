"""The rest of what the client and the commands must do alike over Redis and over HTTP. See also test_client.py."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pytest

import skillq
from tests.conftest import FUNCTIONS
from tests.harness import find_free_port, wait_until, write_files, write_skill


@pytest.fixture
def name(request):
    return "t-" + "".join(char if char.isalnum() else "-" for char in request.node.name)[-60:].strip("-")


def test_job_options_have_the_same_effect_over_each_transport(client_per_transport, name):
    due_at = datetime.now(UTC) + timedelta(hours=1)
    job = client_per_transport.submit(
        "add", {"a": 1}, delay=due_at, priority=2, idempotency_key=f"é{name}", context={"n": 0.1}
    )
    assert (job.status(), job.info().priority) == ("scheduled", 2)
    assert abs(job.info().due_at - due_at).total_seconds() < 0.01
    assert client_per_transport.submit("add", {"a": "1"}, idempotency_key=f"é{name}", context={"n": 0.1}).id == job.id
    assert client_per_transport.run("add", {"a": 2}, idempotency_key=f"é{name}").error.code == "CONFLICT"
    assert job.cancel("not now")
    assert not job.cancel()
    assert "not now" in job.result().error.message
    assert job.retry().result().data == 2
    assert job.retry().info().retry_of == job.id


def test_refusals_keep_their_code_and_details(client_per_transport):
    with pytest.raises(skillq.SkillqError) as raised:
        client_per_transport.submit("add", {"a": "x", "c": 1})
    assert raised.value.code == "INVALID_INPUT"
    assert {problem["path"] for problem in raised.value.details["problems"]} == {
        "a",
        "c",
    }
    assert 'Did you mean "add"?' in client_per_transport.run("addd").error.message
    for invalid_arguments in ({"priority": 10}, {"files": {"../a": b""}}, {"input": {"a": float("nan")}}):
        assert client_per_transport.run("add", **{"input": {"a": 1}} | invalid_arguments).error.code == "INVALID_INPUT"
    for reference in ("a/b", "..", "a?b#c", "%2F"):
        with pytest.raises(skillq.SkillqError, match="SKILL_NOT_FOUND"):
            client_per_transport.skill(reference)


def test_files_arrive_unchanged_under_any_name(client_per_transport, tmp_path):
    files = {"big.bin": bytes(range(256)) * 12_000, "a b/ü?%2F#;.txt": b"small", "empty": b""}
    code = "import shutil, os\nshutil.copytree('.', '/tmp/c'); shutil.move('/tmp/c', 'out'); None"
    job = client_per_transport.submit("python.run", {"code": code}, files=files)
    assert job.result().ok
    assert len(job.save_files(tmp_path)) == 3
    assert {name: (tmp_path / "out" / name).read_bytes() for name in files} == files
    with pytest.raises(skillq.SkillqError, match="has no file"):
        job.read_file("../info")


def test_progress_approvals_and_listing_work_over_each_transport(client_per_transport):
    started_at = datetime.now(UTC)
    assert "step 1" in [
        state.progress.message
        for state in client_per_transport.submit("steps", {"count": 2}).follow()
        if state.progress
    ]
    approved_job = client_per_transport.submit("nap.confirmed")
    rejected_job = client_per_transport.submit("nap.confirmed")
    approved_job.approve(by="ops")
    rejected_job.reject("no")
    assert approved_job.result().ok
    assert approved_job.info().decided_by == "ops"
    assert rejected_job.result().error.code == "REJECTED"
    failed = [result.job_id for result in client_per_transport.map("work", [{"fail": "ALIKE"}] * 1100)]
    assert sorted(
        job.job_id for job in client_per_transport.jobs(code="alike", since=started_at, limit=None)
    ) == sorted(failed)
    assert len(client_per_transport.jobs(status="failed", limit=3)) == 3
    assert len(client_per_transport.retry_failed(code="ALIKE", since=started_at, limit=2)) == 2


def test_a_bulk_retry_keeps_to_its_limit_over_several_requests(make_token_client, monkeypatch):
    monkeypatch.setattr("skillq.http_client.service.MAX_BATCH_SIZE", 2)
    client = make_token_client()
    assert not any(client.run("work", {"fail": "PAGED"}).ok for _ in range(5))
    assert len(client.retry_failed(code="PAGED", limit=3)) == 3


def test_a_published_directory_can_be_read_run_and_pruned(client_per_transport, name, tmp_path):
    write_skill(
        tmp_path,
        "tool",
        None,
        files={"scripts/a.py": "print(input())", "notes/a b.md": "Notes"},
        description="Feeds zebras",
    )
    write_skill(tmp_path, "typed")
    write_files(tmp_path, {"flow.yaml": "workflow: flow\nsteps: [{id: a, skill: typed}, {id: b, approve: Well}]"})
    write_files(tmp_path, {"wrong.yaml": "workflow: wrong\nsteps: [{id: a, skill: nowhere}]"})
    report = client_per_transport.publish(tmp_path, namespace=name)
    assert len(report.skills) == 3
    assert [(diagnostic.path, diagnostic.line) for diagnostic in report.refused] == [(str(tmp_path / "wrong.yaml"), 2)]
    assert client_per_transport.run_script(f"{name}.tool", "a.py", stdin="hi").stdout == "hi\n"
    assert client_per_transport.read_resource(f"{name}.tool", "notes/a b.md") == b"Notes"
    assert "SKILL.md" in client_per_transport.resources(f"{name}.tool")
    assert f"{name}.tool" in [hit.name for hit in client_per_transport.search("feeding a zebra")]
    job = client_per_transport.submit(f"{name}.flow")
    assert wait_until(job.approvals)[0].question == "Well"
    assert [step.status for step in job.steps()] == [
        "success",
        "waiting",
    ]
    job.approve()
    assert job.result().ok
    for path in tmp_path.glob("*.yaml"):
        path.unlink()
    assert client_per_transport.publish(tmp_path, namespace=name, prune=True).removed == [f"{name}.flow"]


def test_a_schedule_fires_and_can_be_deleted(client_per_transport, name):
    assert (
        client_per_transport.schedule(name, "add", {"a": 1}, cron="* * * * * *", timezone="europe/paris").timezone
        == "Europe/Paris"
    )
    fired_job_id = wait_until(
        lambda: next(schedule.last for schedule in client_per_transport.schedules() if schedule.name == name)
    )
    assert client_per_transport.unschedule(name)
    assert not client_per_transport.unschedule(name)
    assert client_per_transport.job(fired_job_id).result().data == 2


def test_cli_commands_work_over_each_transport(shared_cluster, client_per_transport, name, tmp_path):
    def run_command(*argv, **variables):
        completed = shared_cluster.run_cli(*argv, **client_per_transport.environment, **variables)
        assert completed.returncode == 0, completed.stderr
        return completed.stdout

    write_files(tmp_path, {"a.txt": name})
    result = json.loads(
        run_command(
            "run", "shout_file", "-p", "name=a.txt", "--file", tmp_path / "a.txt", "--out", tmp_path / "out", "--json"
        )
    )
    assert (tmp_path / "out/loud.txt").read_text() == name.upper()
    assert json.loads(run_command("jobs", "show", result["job_id"], "--json"))["input"] == {"name": "a.txt"}
    assert [
        json.loads(line)["data"] for line in run_command("map", "add", stdin='{"a": 1}\n{"a": 2}').splitlines()
    ] == [2, 3]
    assert "cancelled" in run_command(
        "jobs", "cancel", run_command("submit", "add", "-p", "a=1", "--delay", "1h").strip()
    )
    assert [bool(run_command("watch", tmp_path, "--run", "echo", "--once", "--settle", "0")) for _ in range(2)] == [
        True,
        False,
    ]


def test_the_async_client_runs_maps_and_cancels_over_each_transport(shared_cluster, client_per_transport):
    async def use_client():
        url = client_per_transport.environment.get("SKILLQ_URL", shared_cluster.url)
        token = client_per_transport.environment.get("SKILLQ_TOKEN")
        async with skillq.AsyncClient(url, token=token, prefix=shared_cluster.prefix) as client:
            results = await asyncio.gather(*(client.run("add", {"a": n}) for n in range(200)))
            results += [result async for result in client.map("add", ({"a": n} for n in range(200, 900)))]
            job = await client.submit("nap", {"seconds": 9})
            assert await job.cancel()
            assert [state.status async for state in job.follow()] == ["cancelled"]
            return [result.data for result in results]

    assert asyncio.run(use_client()) == list(range(1, 901))


def test_a_client_keeps_waiting_across_a_server_restart(cluster):
    cluster.write_config(functions=FUNCTIONS)
    cluster.start_worker()
    with skillq.Client(cluster.start_server(port := find_free_port()), token=cluster.create_token()) as client:
        job = client.submit("nap", {"seconds": 0.2})
        cluster.http_server.kill()
        assert not job.result(timeout=0.3).final
        cluster.http_server = cluster.start_command("serve", "--port", port)
        assert job.result().ok


def test_a_wrong_url_or_token_is_explained(http_cluster):
    with skillq.Client(f"http://127.0.0.1:{find_free_port()}", token="skq_x") as client:
        assert "Cannot reach" in client.run("add").error.message
    with skillq.Client(http_cluster.http_url, token="skq_x") as client:
        assert client.run("add").error.code == "UNAUTHORIZED"
    with pytest.raises(skillq.SkillqError, match="A token requires"):
        skillq.Client(http_cluster.url, token="skq_x")
    completed = http_cluster.run_cli(
        "tokens",
        "create",
        "mine",
        SKILLQ_URL=http_cluster.http_url,
        SKILLQ_TOKEN=http_cluster.create_token(rights=["admin"]),
    )
    assert completed.returncode == 1
    assert "Only the operator" in completed.stderr


def test_a_nested_skill_is_not_reported_as_a_duplicate_of_itself(client_per_transport, name, tmp_path):
    write_skill(write_skill(tmp_path, "outer"), "inner")
    report = client_per_transport.publish(tmp_path, namespace=name, dry_run=True)
    assert sorted(skill.name for skill in report.skills) == [f"{name}.inner", f"{name}.outer"]
    assert report.warnings == []


def test_a_real_duplicate_of_a_skill_is_reported_once(client_per_transport, name, tmp_path):
    write_skill(write_skill(tmp_path / "a", "outer"), "inner")
    duplicate = write_skill(tmp_path / "b", "inner")
    report = client_per_transport.publish(tmp_path, namespace=name, dry_run=True)
    assert [warning.path for warning in report.warnings] == [str(duplicate)]
