"""Traces, replays, samples from jobs, and masking."""

import json

import msgspec
import pytest

import skillq
from skillq.schema import type_summary
from tests.harness import wait_until, write_skill

SECRET = "hunter2-sesame"
LOGIN_SCHEMA = {
    "input": {"properties": {"user": {}, "password": {"type": "string", "writeOnly": True, "maxLength": 20}}}
}
CODE_THAT_LEAKS_PASSWORD = """
import skillq
def run(user, password):
    print("trying", password)
    skillq.progress(message=password)
    if user == "nobody": raise skillq.SkillError("DENIED", f"{password} is wrong")
    return {"url": f"https://{user}:{password}@example.com"}
"""


def encode_json(value):
    return msgspec.json.encode(value).decode()


def test_a_workflow_has_one_trace_with_its_decisions_attempts_and_approvals(
    client_per_transport, publish_workflow, shared_cluster
):
    name = publish_workflow("""
        steps:
          - {id: first, skill: flaky, params: {failures: 1}}
          - {id: gate, if: steps.first.data > 1, then: review, else: end}
          - {id: review, approve: Go on?}
          - {id: never, if: "false", skill: add, params: {a: 1}}
          - {id: print, skill: python.run, params: {code: "print('a log line')"}}
    """)
    job = client_per_transport.submit(name)
    wait_until(job.approvals)
    job.approve(by="ops")
    assert job.result(30).ok
    trace = job.trace()
    assert [(event.step, event.kind) for event in trace.frames if event.kind not in ("accepted", "started")] == [
        ("first", "attempt"),
        ("first", "success"),
        ("gate", "decision"),
        ("review", "asked"),
        ("review", "approve"),
        ("never", "decision"),
        ("print", "success"),
        (None, "success"),
    ]
    frames = {(event.step, event.kind): event for event in trace.frames}
    assert frames["first", "attempt"].summary == "BUSY: Try later."
    assert "ops" in frames["review", "approve"].summary
    assert frames["first", "accepted"].details["input"] == {"failures": 1}
    assert trace.jobs_left_out == 0
    assert frames["print", "success"].details["stdout"] == "a log line\n"
    assert client_per_transport.trace(frames["print", "success"].job_id) == trace

    def run_trace_command(*argv, **options):
        return shared_cluster.run_cli(
            "jobs", "trace", job.id, *argv, **options, **client_per_transport.environment
        ).stdout

    assert json.loads(run_trace_command("--json")) == trace.to_dict()
    assert "on to review" in run_trace_command()
    assert [
        line.split("/")[0] for line in run_trace_command("--step", stdin="\n\nb\n9\nq\n").splitlines() if "──" in line
    ] == [f"── {number}" for number in (1, 2, 3, 2, 9)]


def test_agent_request_has_one_masked_trace_that_other_projects_cannot_read(make_token_client, shared_cluster):
    name = shared_cluster.add_skill(
        "traced.login", CODE_THAT_LEAKS_PASSWORD, LOGIN_SCHEMA, description="Log a user in to the portal"
    )
    replies = iter(
        [
            {"reason": "Other words may do.", "skills": [], "search": "portal login"},
            {"reason": f"It logs in with {SECRET}.", "skills": [{"name": name, "task": "log in"}]},
            {"input": {"user": "al", "password": SECRET}},
            {"skills": [], "answer": "Done."},
        ]
    )
    client = make_token_client()
    answer = skillq.Agent(lambda *_: next(replies), client).ask(f"Log al in to the portal with {SECRET}")
    trace = client.trace(answer.trace)
    kinds = "request search choice search choice accepted call started success choice answer"
    assert sorted(event.kind for event in trace.frames) == sorted(kinds.split())
    assert trace.frames[-1].summary == "Done."
    assert trace.frames[1].details["candidates"][0]["name"] == name
    assert trace.frames[1].details["candidates"][0]["score"]
    assert "It logs in with ***" in trace.frames[4].summary
    assert client.job(answer.jobs[0].job_id).trace() == trace
    labels = client.run_operation(client.service.analytics.list_labels())
    assert [label.skills for label in labels] == [[name]]
    assert client.history(name).versions[0].runs.rounds == 2
    assert SECRET not in encode_json([trace, answer, labels])
    other_client = make_token_client()
    for any_id in (answer.trace, answer.jobs[0].job_id):
        assert other_client.http.get(f"/v1/traces/{any_id}").status_code == 404
    body_with_foreign_job = {
        "frames": [{"at": "2030-01-01T00:00:00Z", "kind": "call", "summary": "", "job_id": answer.jobs[0].job_id}]
    }
    assert other_client.http.put(f"/v1/traces/{answer.trace}", json=body_with_foreign_job).status_code == 409
    assert other_client.http.put("/v1/traces/mine", json=body_with_foreign_job).is_success
    assert len(other_client.trace("mine").frames) == 1


def test_write_only_values_are_masked_wherever_they_are_shown(shared_cluster, publish_workflow, tmp_path):
    client = shared_cluster.client
    name = shared_cluster.add_skill("masked.login", CODE_THAT_LEAKS_PASSWORD, LOGIN_SCHEMA)
    workflow_name = publish_workflow(f"""
        steps:
          - {{id: review, approve: "Use ${{{{ input.word }}}}?"}}
          - {{id: login, skill: {name}, params: {{user: nobody, password: "${{{{ input.word }}}}"}}}}
    """)
    successful_result = client.run(name, {"user": "al", "password": SECRET}, context={"copy": SECRET})
    assert SECRET in successful_result.data["url"]
    assert successful_result.stdout == "trying ***\n"
    failing_job = client.submit(workflow_name, {"word": SECRET})
    wait_until(failing_job.approvals)
    failing_job.approve()
    rejected_result = client.run(name, {"user": "al", "password": SECRET * 2})
    displayed_values = [
        failing_job.result(30).error,
        rejected_result,
        client.schedule("masked", name, {"password": SECRET}, cron="@yearly"),
    ]
    displayed_values += [client.schedules(), client.unschedule("masked"), client.job(successful_result.job_id).replay()]
    for job_id in (successful_result.job_id, failing_job.id):
        displayed_values += [
            shared_cluster.run_cli("jobs", subcommand, job_id, "--json").stdout for subcommand in ("show", "trace")
        ]
    shared_cluster.run_cli("jobs", "sample", successful_result.job_id, "--to", tmp_path, "--name", "s")
    displayed_values.append((tmp_path / "samples/s.json").read_text())
    assert failing_job.result().error.code == "DENIED"
    assert "at most 20" in rejected_result.error.message
    assert [value for value in displayed_values if SECRET in encode_json(value)] == []
    assert "https://al:***@" in displayed_values[-1]


def test_workflow_masks_its_secret_input_and_replay_masks_the_originals_secrets(shared_cluster, publish_workflow):
    client = shared_cluster.client
    workflow_name = publish_workflow("""
        input: {properties: {key: {writeOnly: true}, n: {}}}
        steps:
          - {id: review, approve: "Use ${{ input.key }}?"}
          - {id: count, skill: add, params: {a: "${{ input.key }}"}}
    """)
    jobs = [client.submit(workflow_name, {"key": SECRET}) for _ in range(2)]
    displayed_values = [wait_until(job.approvals) for job in jobs]
    jobs[0].approve()
    jobs[1].reject(f"Not {SECRET}")
    displayed_values += [jobs[0].result(30), jobs[1].result(30).error.code, jobs[1].trace()]

    shared_cluster.add_skill(
        "marks.later", CODE_THAT_LEAKS_PASSWORD, {"input": {"properties": {"user": {}, "password": {}}}}, version="1"
    )
    shared_cluster.add_skill("marks.later", CODE_THAT_LEAKS_PASSWORD, LOGIN_SCHEMA, version="2")
    replay = client.job(client.run("marks.later", {"user": "al", "password": SECRET}).job_id).replay("1")
    displayed_values += [replay, client.trace(replay.after.job_id)]
    replies = iter([{"skills": ["marks.later"]}, {"input": {"password": SECRET}, "question": "Which user?"}])
    displayed_values.append(
        client.trace(skillq.Agent(lambda *_: next(replies), client).ask(f"marks later {SECRET}").trace)
    )
    assert [value for value in displayed_values if SECRET in encode_json(value)] == []
    assert displayed_values[0][0].question == "Use ***?"
    assert displayed_values[-1].frames[-1].summary == "Which user?"


def test_replay_reports_value_and_type_differences(client_per_transport, shared_cluster):
    name = f"replayed{id(client_per_transport)}"
    schema = {"input": {"properties": {"n": {}, "old": {"default": 1}}}}
    shared_cluster.add_skill(
        name, "def run(n, old): return {'rows': [{'id': n}], 'text': open('a').read()}", schema, version="1"
    )
    job = client_per_transport.submit(name, {"n": 1}, files={"a": "hi"})
    job.result()
    code = "def run(n): return {'rows': [{'id': str(n)}], 'text': open('a').read()}"
    shared_cluster.add_skill(name, code, {"input": {"properties": {"n": {}}}}, version="2")
    assert job.replay("1").differences == []
    replay = job.replay()
    assert [difference.to_dict() for difference in replay.differences] == [
        {"path": "data.rows[0].id", "before": 1, "after": "1"}
    ]
    assert [replay.shapes[side].get("$.rows[].id") for side in ("actual", "expected")] == ["string", "integer"]
    completed = shared_cluster.run_cli("jobs", "replay", job.id, **client_per_transport.environment)
    assert completed.returncode == 1
    assert "$.n: integer" in completed.stdout


def test_replay_with_possible_side_effects_requires_confirmation(shared_cluster):
    for name in (
        shared_cluster.add_skill("replay.hosts", network=["example.com"]),
        shared_cluster.add_skill("replay.asks", confirm=True),
    ):
        job = shared_cluster.client.submit(name)
        if job.approvals():
            job.approve()
        job.result(30)
        completed = shared_cluster.run_cli("jobs", "replay", job.id)
        assert completed.returncode == 2
        assert "--yes" in completed.stderr
        assert len(shared_cluster.client.jobs(skill=name)) == 1
    assert job.replay(confirmed=True, timeout=0.3).after.status == "waiting"
    assert "skillq jobs approve" in shared_cluster.run_cli("jobs", "replay", job.id, "--yes", "--timeout", "0.5").stderr


def test_invalid_output_prints_the_input_actual_and_expected_types(shared_cluster):
    schema = {"input": {}, "output": {"properties": {"total": {"type": "number"}, "unit": {}}, "required": ["total"]}}
    name = shared_cluster.add_skill("misshapen", "def run(rows): return {'total': [1]}", schema)
    lines = shared_cluster.run_cli("run", name, "--input", '{"rows": [{"a": "x"}]}').stderr.splitlines()
    assert [line.split() for line in lines[2:5]] == [
        ["INPUT", "ACTUAL", "EXPECTED"],
        ["$:", "object", "$:", "object", "$:", "any"],
        ["$.rows:", "array", "$.total:", "array", "$.total:", "number"],
    ]
    assert type_summary.find_type_drift({}, {"rows": [], "n": 1}, {"rows": [{"a": 1}], "n": 1.5}) is None


def test_a_job_becomes_a_sample_that_passes(cluster):
    cluster.write_config()
    cluster.start_worker()
    name = cluster.add_skill("lines", "def run(of): return len(open(of).readlines())")
    result = cluster.client.run(name, {"of": "a.csv"}, files={"a.csv": "1\n2\n"})
    assert (
        cluster.run_cli("jobs", "sample", result.job_id, "--name", "two").stdout
        == "Wrote skills/lines/samples/two.json\n"
    )
    assert "already" in cluster.run_cli("jobs", "sample", result.job_id, "--name", "two").stderr
    write_skill(cluster.directory / "skills", name, "def run(of): return [2]")
    stdout = cluster.run_cli("skills", "test").stdout
    assert '-  "output": 2' in stdout
    assert "$: array" in stdout
    assert "$: integer" in stdout


def test_trace_is_limited_in_size_and_is_retained_as_long_as_its_request(cluster):
    cluster.start_worker()
    cluster.add_workflow(
        "many",
        """
        steps:
          - {id: each, for_each: input.items, skill: echo, params: {value: "${{ input.text }}"}}
          - {id: last, skill: work, params: {fail: BOOM}}
        """,
    )
    result = cluster.client.run("many", {"items": list(range(1100)), "text": "x" * 9000})
    trace = cluster.client.trace(result.job_id)
    assert trace.jobs_left_out == 100
    assert len(encode_json(trace)) < 6 << 20
    assert [event.step for event in trace.frames if event.kind == "error" and "error" in event.details] == [
        "last",
        None,
    ]
    step_job_id = next(event.job_id for event in trace.frames if event.kind == "success")
    assert cluster.server.client.ttl(cluster.get_key(f"data:{step_job_id}")) > 6 * 86400
    cluster.run_cli("jobs", "purge", "--yes")
    with pytest.raises(skillq.SkillqError, match="JOB_NOT_FOUND"):
        cluster.client.trace(result.job_id)
