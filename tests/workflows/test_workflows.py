"""Workflow runs on real workers: control flow, failure handling, approvals, retries and files."""

import asyncio
import json

import pytest

import skillq
from tests.conftest import FUNCTIONS
from tests.harness import Cluster, RedisServer, read_start_records, wait_until


def get_step_statuses(job):
    return {step.id: step.status for step in job.steps()}


def list_child_jobs(client, job_id):
    return sorted(client.jobs(parent=job_id, limit=None), key=lambda job: job.created_at)


def test_steps_inherit_declared_fields_unless_params_set_them(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - {id: a, skill: work}
          - {id: noise, skill: echo, params: {value: {n: "${{ steps.a.data.n * 10 }}", other: 1}}}
          - {id: nothing, skill: echo, params: {value: null}}
          - {id: b, skill: work, next: d}
          - {id: c, skill: work, next: end}
          - {id: d, skill: work, params: {n: "${{ steps.b.data.n + input.n }}"}, next: c}
    """)
    job = client.submit(name, {"n": 1})
    assert job.result().data == {"n": 24}
    assert job.result().attempts == 1
    assert [(child.step, child.root_id) for child in list_child_jobs(client, job.id)] == [
        (step, job.id) for step in ("a", "noise", "nothing", "b", "d", "c")
    ]


@pytest.mark.parametrize(("n", "path"), [(5, ["big", "after"]), (0, ["small", "after"])])
def test_steps_run_after_branches_rejoin(client, publish_workflow, n, path):
    name = publish_workflow("""
        steps:
          - {id: choose, if: input.n * 0.5 > 1, then: big, else: small}
          - {id: big, skill: work, next: after}
          - {id: small, skill: work}
          - {id: after, skill: work}
    """)
    result = client.run(name, {"n": n})
    assert result.data == {"n": n + 2}
    assert [child.step for child in list_child_jobs(client, result.job_id)] == path


def test_nothing_in_a_skipped_group_runs(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - id: group
            if: "false"
            parallel: [{id: a, skill: work}, {id: inner, steps: [{id: b, skill: work}]}]
          - {id: last, skill: work}
        output: ["${{ steps.group.status }}", "${{ has(steps.b) }}", "${{ steps.last.data.n }}"]
    """)
    result = client.run(name, {"n": 4})
    assert result.data == ["skipped", False, 5]
    assert len(list_child_jobs(client, result.job_id)) == 1


def test_parallel_gives_a_map_and_for_each_a_list_in_order(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - id: both
            parallel:
              - {id: one, skill: work}
              - {id: two, steps: [{id: a, skill: work}, {id: b, skill: work}]}
              - {id: none, for_each: [], skill: work}
              - id: many
                for_each: ${{ [0.2, 0, 0.1] }}
                skill: work
                params: {n: "${{ index }}", seconds: "${{ item }}"}
    """)
    assert client.run(name).data == {
        "one": {"n": 1},
        "two": {"n": 2},
        "none": [],
        "many": [{"n": n} for n in (1, 2, 3)],
    }


def test_max_parallel_bounds_the_open_items(client, publish_workflow, tmp_path):
    name = publish_workflow("""
        steps:
          - {id: each, for_each: "[1, 2, 3, 4]", max_parallel: 1, skill: nap, params: {until: "${{ input.gate }}"}}
    """)
    job = client.submit(name, {"gate": str(tmp_path / "gate")})
    wait_until(lambda: [child.status for child in list_child_jobs(client, job.id)] == ["running"])
    assert job.result(timeout=0.3).progress.message == "each 0/4"
    assert len(list_child_jobs(client, job.id)) == 1
    (tmp_path / "gate").touch()
    assert len(job.result().data) == 4
    assert job.steps()[0].done == 4


def test_large_fan_out_keeps_its_order(client, publish_workflow):
    name = publish_workflow(
        "steps: [{id: each, for_each: input.items, max_parallel: 1000, skill: add, params: {a: '${{ item }}'}}]"
    )
    assert client.run(name, {"items": list(range(5000))}).data == list(range(1, 5001))


def test_failure_names_the_step_its_input_and_its_error_and_cancels_siblings(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - id: both
            parallel:
              - {id: slow, skill: nap, params: {seconds: 90}}
              - id: sequence
                steps:
                  - {id: early, skill: work, params: {fail: BOOM, seconds: 0.1}}
                  - {id: never, skill: work}
          - {id: after, skill: work}
    """)
    job = client.submit(name, {"n": 3})
    error = job.result(timeout=20).error
    assert (error.code, error.message) == ("BOOM", 'Step "early" failed: It failed on 3.')
    assert error.details["step"] == "early"
    assert error.details["input"] == {"n": 3, "fail": "BOOM", "seconds": 0.1}
    assert client.job(error.details["job_id"]).result().error.to_dict() == error.details["error"]
    assert {child.step: child.status for child in list_child_jobs(client, job.id)} == {
        "slow": "cancelled",
        "early": "error",
    }
    assert get_step_statuses(job) == {"both": "error", "slow": "cancelled", "sequence": "error", "early": "error"}


def test_collect_failures_and_continue_let_the_workflow_succeed(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - id: both
            collect_failures: yes
            parallel:
              - {id: bad, skill: work, params: {fail: BOOM}}
              - {id: good, skill: work, params: {seconds: 0.1}}
          - {id: each, for_each: [1, two, 3], collect_failures: true, skill: add, params: {a: "${{ item }}"}}
          - {id: optional, skill: work, params: {fail: MEH}, on_failure: {continue: [MEH]}}
        output:
          - ${{ steps.both.data }}
          - ${{ steps.both.failures.map(f, f.step + ' ' + f.error.code) }}
          - ${{ steps.each.data }}
          - ${{ steps.each.failures.map(f, [f.item, f.error.code]) }}
          - ${{ steps.optional.error.code }}
    """)
    expected = [{"bad": None, "good": {"n": 1}}, ["bad BOOM"], [2, None, 4], [[1, "INVALID_INPUT"]], "MEH"]
    assert client.run(name).data == expected


def test_expression_that_fails_names_itself_and_what_is_missing(client, publish_workflow):
    name = publish_workflow(
        "steps: [{id: a, skill: work}, {id: b, skill: work, params: {n: '${{ steps.a.data.total }}'}}]"
    )
    error = client.run(name).error
    assert error.code == "INVALID_EXPRESSION"
    assert error.details["step"] == "b"
    assert '`steps.a.data.total`: steps.a.data has no "total"' in error.message
    assert (
        "must give true or false"
        in client.run(publish_workflow("steps: [{id: a, if: '1', skill: work}]")).error.message
    )


def test_data_that_looks_like_an_expression_stays_text(client, publish_workflow):
    name = publish_workflow("""
        version: 1.10
        steps:
          - {id: a, skill: echo, params: {value: {value: "${{ input.text }}"}}}
          - {id: b, skill: echo}
          - {id: c, for_each: ["${{ steps.b.data }}", no, 007], skill: echo, params: {value: "<${{ item }}>"}}
    """)
    result = client.run(name, {"text": "${{ 1 + 1 }}"})
    assert result.data == ["<${{ 1 + 1 }}>", "<no>", "<007>"]
    assert result.version == "1.10"


def test_steps_have_their_own_retries_and_timeouts(client, publish_workflow, tmp_path):
    flaky = publish_workflow("steps: [{id: a, skill: flaky, params: {failures: 3}, retries: 3}]")
    fatal = publish_workflow("steps: [{id: a, skill: flaky, params: {failures: 1, retryable: false}, retries: 3}]")
    slow = publish_workflow("steps: [{id: a, skill: nap, params: {seconds: 60}, timeout_s: 0.3, retries: 1}]")
    timed_out = publish_workflow("timeout_s: 0.3\nsteps: [{id: a, approve: Well}]")
    jobs = [client.submit(name, {"trace": str(tmp_path / name)}) for name in (flaky, fatal, slow, timed_out)]
    assert [job.result().data or job.result().error.code for job in jobs] == [4, "BUSY", "TIMEOUT", "TIMEOUT"]
    assert [len(read_start_records(tmp_path / name)) for name in (fatal, slow)] == [1, 2]


def test_nested_workflow_with_retries_resumes(client, publish_workflow, tmp_path):
    inner = publish_workflow(f"""
        steps:
          - {{id: a, skill: work, params: {{trace: {tmp_path}/a}}}}
          - {{id: b, skill: work, params: {{trace: {tmp_path}/b, fail: UNAVAILABLE, times: 1}}}}
    """)
    assert client.run(publish_workflow(f"steps: [{{id: inner, skill: {inner}, retries: 1}}]")).data == {"n": 2}
    assert [len(read_start_records(tmp_path / step)) for step in "ab"] == [1, 2]


def test_substitute_skill_runs_after_a_failure_but_not_after_a_rejection(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - id: each
            for_each: ["", BOOM]
            skill: work
            params: {fail: "${{ item }}"}
            on_failure: {use: echo, params: {value: instead}}
    """)
    assert client.run(name).data == [{"n": 1}, "instead"]
    job = client.submit(
        publish_workflow("steps: [{id: a, skill: work.asks, on_failure: {use: work, fallback_to: a, max_retries: 3}}]")
    )
    wait_until(job.approvals)
    job.reject(by="ops")
    assert job.result().error.code == "REJECTED"
    assert len(list_child_jobs(client, job.id)) == 1


@pytest.mark.parametrize(("failures", "outcome"), [(2, {"n": 3}), (3, None)])
def test_fallback_reruns_steps_from_its_target_up_to_max_retries(client, publish_workflow, tmp_path, failures, outcome):
    name = publish_workflow(f"""
        steps:
          - {{id: before, skill: work, params: {{trace: {tmp_path}/before}}}}
          - {{id: load, skill: work, params: {{trace: {tmp_path}/load}}}}
          - id: group
            steps:
              - id: match
                skill: work
                params: {{trace: {tmp_path}/match, fail: BOOM, times: {failures}}}
                on_failure: {{fallback_to: load, max_retries: 2}}
    """)
    assert client.run(name).data == outcome
    assert [len(read_start_records(tmp_path / step)) for step in ("before", "load", "match")] == [1, 3, 3]


def test_fallback_without_max_retries_needs_approval_and_repeats_approve_steps(client, publish_workflow):
    name = publish_workflow("""
        steps:
          - {id: check, approve: "Start with ${{ input.n }}?"}
          - {id: match, skill: work, params: {fail: BOOM}, on_failure: {fallback_to: check}}
    """)
    job, questions = client.submit(name, {"n": 1}), []
    while not job.result(timeout=0.05).final:
        for waiting in job.approvals():
            questions.append(waiting.question)
            job.approve(by="ops")
    assert job.steps()[1].sent_back_by == "ops"
    assert questions == ["Start with 1?", 'Step "match" failed: It failed on 1. Go back to "check"?', "Start with 1?"]
    assert job.result().error.code == "BOOM"


def test_fallback_over_an_at_most_once_step_needs_approval(client, publish_workflow, tmp_path):
    name = publish_workflow(f"""
        steps:
          - {{id: pay, skill: work.once, params: {{trace: {tmp_path}/pay}}}}
          - {{id: book, skill: work, params: {{fail: BOOM}}, on_failure: {{fallback_to: pay, max_retries: 5}}}}
    """)
    job = client.submit(name)
    assert "work.once must never run twice" in wait_until(job.approvals)[0].question
    job.reject()
    assert job.result().error.code == "BOOM"
    assert len(read_start_records(tmp_path / "pay")) == 1


def test_approval_holds_no_slot_survives_restarts_and_records_the_approver(cluster):
    worker, client = cluster.start_worker(slots=1), cluster.client
    inner = cluster.add_workflow("inner", "steps: [{id: pay, skill: work.asks}]\noutput: ${{ steps.pay.decided_by }}")
    cluster.add_workflow(
        "outer",
        f"""
        steps:
          - {{id: review, approve: Go on}}
          - {{id: inner, skill: {inner}}}
        output: ["${{{{ steps.review.decided_by }}}}", "${{{{ steps.inner.data }}}}"]
    """,
    )
    job = client.submit("outer")
    wait_until(lambda: job.status() == "waiting")
    assert client.run("add", {"a": 1}).ok
    assert get_step_statuses(job) == {"review": "waiting"}
    worker.kill()
    job.approve(by="first")
    assert job.status() == "running"
    with pytest.raises(skillq.SkillqError, match="not waiting"):
        job.approve()
    cluster.start_worker(slots=1)
    (waiting,) = wait_until(job.approvals)
    assert (waiting.skill, job.status()) == ("work.asks", "waiting")
    client.job(waiting.job_id).approve(by="second")
    assert job.result().data == ["first", "second"]
    assert job.steps()[0].decided_by == "first"


def test_approval_can_time_out(client, publish_workflow):
    for step in ("approve: Well", "skill: work.asks"):
        assert client.run(publish_workflow(f"steps: [{{id: a, {step}, timeout_s: 0.2}}]")).error.code == "EXPIRED"


def test_nested_workflows_finish_on_one_slot_and_steps_go_to_their_domains(cluster):
    cluster.start_worker("--domain", "red", "--name", "red@test", slots=1)
    cluster.add_workflow("level0", "steps: [{id: a, skill: nap.red}]")
    for level in (1, 2, 3):
        cluster.add_workflow(f"level{level}", f"steps: [{{id: each, for_each: [1, 2], skill: level{level - 1}}}]")
    assert cluster.client.run("level3", timeout=30).data == [[[{"attempt": 1, "tag": None}] * 2] * 2] * 2
    cluster.add_workflow("two", "steps: [{id: a, skill: nap.red}, {id: b, skill: nap.blue}]")
    process = cluster.run_cli("run", "two", "--timeout", "2.6")
    assert "✓ a\n… b\n" in process.stderr
    assert 'No worker serves the domain "blue"' in process.stderr


def test_cancel_reaches_every_descendant(client, publish_workflow, tmp_path):
    inner = publish_workflow(
        f"steps: [{{id: both, parallel: [{{id: a, approve: Well}}, {{id: b, skill: nap, params: {{seconds: 90, trace: {tmp_path}/b}}}}]}}]"
    )
    job = client.submit(publish_workflow(f"steps: [{{id: inner, skill: {inner}}}]"))
    wait_until(lambda: read_start_records(tmp_path / "b"))
    assert job.cancel()
    assert job.result().status == "cancelled"
    (nested,) = list_child_jobs(client, job.id)
    assert [item.status for item in (nested, *list_child_jobs(client, nested.job_id))] == ["cancelled"] * 3


def test_workflow_supports_job_options_map_schedules_and_the_async_client(shared_cluster, client, publish_workflow):
    name = publish_workflow("""
        input: {properties: {n: {type: integer, maximum: 10.50}}, required: [n]}
        steps: [{id: who, skill: probe}]
        output: ${{ [input.n, steps.who.data.context, context] }}
    """)
    options = {"context": {"user": "42"}, "idempotency_key": name, "priority": 1, "delay": 0.2}
    job = client.submit(name, {"n": "5"}, **options)
    assert job.status() == "scheduled"
    assert client.submit(name, {"n": 5}, **options).id == job.id
    assert job.result().data == [5, {"user": "42"}, {"user": "42"}]
    assert list_child_jobs(client, job.id)[0].priority == 1
    assert client.run(name, {"n": 11}).error.code == "INVALID_INPUT"
    assert [result.data[0] for result in client.map(name, ({"n": n % 10} for n in range(300)))] == [*range(10)] * 30

    client.schedule(name, name, {"n": 7}, cron="* * * * * *")
    (fired, *_) = wait_until(lambda: [item for item in client.jobs(skill=name, limit=5) if item.schedule])
    assert client.unschedule(name)
    assert client.job(fired.job_id).result().data[0] == 7

    async def get_statuses_async():
        async with skillq.AsyncClient(shared_cluster.url, prefix=shared_cluster.prefix) as other:
            return [step.status for step in await other.job(job.id).steps()]

    assert asyncio.run(get_statuses_async()) == ["success"]


def test_run_keeps_its_pinned_versions_and_a_retry_resumes_with_the_latest(cluster, tmp_path):
    cluster.start_worker()
    client = cluster.client
    cluster.add_skill("last", "def run(): raise ValueError", version="1")
    cluster.add_workflow(
        "inner",
        f"""
        steps:
          - {{id: each, for_each: [1, 2], skill: work, params: {{trace: {tmp_path}/each}}}}
          - {{id: last, skill: last}}
    """,
    )
    text = """
        steps:
          - {id: first, skill: shout_file, params: {name: a.txt}}
          - {id: check, approve: Well}
          - {id: inner, skill: inner}
        output: ["${{ steps.inner.data }}", %s]
    """
    cluster.add_workflow("outer", text % "old")
    job = client.submit("outer", files={"a.txt": "hi"})
    wait_until(job.approvals)
    cluster.add_skill("last", "def run(): return open('loud.txt').read()", version="2")
    cluster.add_workflow("outer", text % "new")
    job.approve()
    error = job.result().error
    assert error.message.startswith('Step "inner" failed: Step "last" failed: ValueError')

    with pytest.raises(skillq.SkillqError, match="Retry that one"):
        client.job(error.details["job_id"]).retry()
    assert cluster.run_cli("jobs", "purge", "--status", "success", "--yes").returncode == 0
    (retried_job,) = client.retry_failed().values()
    assert retried_job.result().data == ["HI", "new"]
    assert len(read_start_records(tmp_path / "each")) == 2
    assert retried_job.info().retry_of == job.id
    assert set(get_step_statuses(retried_job).values()) == {"success"}


def test_retry_repeats_only_unfinished_items_and_needs_approval_for_an_at_most_once_step(
    client, publish_workflow, tmp_path
):
    name = publish_workflow(f"""
        steps:
          - id: both
            parallel:
              - {{id: pay, skill: nap.once, params: {{trace: {tmp_path}/pay, until: {tmp_path}/gate}}}}
              - id: rest
                steps:
                  - {{id: wait, skill: nap, params: {{until: {tmp_path}/pay}}}}
                  - id: each
                    for_each: ["", BOOM, ""]
                    max_parallel: 1
                    skill: work
                    params: {{fail: "${{{{ item }}}}", times: 1, trace: "{tmp_path}/${{{{ index }}}}"}}
    """)
    job = client.submit(name)
    assert job.result().error.details["item"] == 1
    (tmp_path / "gate").touch()
    assert client.retry_failed(skill=name)[job.id].code == "CONFLICT"
    retried_job = job.retry()
    assert "may have run already" in wait_until(retried_job.approvals)[0].question
    assert len(read_start_records(tmp_path / "pay")) == 1
    wait_until(lambda: get_step_statuses(retried_job)["rest"] == "success")
    retried_job.reject()
    assert retried_job.result().error.code == "REJECTED"
    retried_job = retried_job.retry()
    assert "may have run already" in wait_until(retried_job.approvals)[0].question
    assert len(read_start_records(tmp_path / "pay")) == 1
    retried_job.approve()
    assert retried_job.result().ok
    assert [len(read_start_records(tmp_path / str(index))) for index in range(3)] == [1, 2, 1]


def test_files_pass_by_reference_and_equal_names_do_not_collide(shared_cluster, client, publish_workflow):
    code = "import os\ndef run(a='', b=''): return {'here': sorted(os.listdir()), 'read': [open(n).read() for n in (a, b) if n]}"
    shared_cluster.add_skill("files.list", code)
    name = publish_workflow("""
        steps:
          - {id: one, skill: shout_file, params: {name: x.txt}}
          - {id: two, skill: shout_file, params: {name: "${{ input.other }}"}}
          - {id: plain, skill: files.list}
          - id: named
            skill: files.list
            params: {a: "${{ steps.one.files[0].name }}", b: "${{ steps.two.files[0].name }}"}
          - {id: chosen, skill: files.list, files: {new.txt: one/loud.txt}, params: {a: new.txt}}
          - {id: each, for_each: files, files: "${{ item }}", skill: shout_file, params: {name: "${{ item.name }}"}}
        output: ${{ [steps.plain.data.here, steps.named.data.read, steps.chosen.data] }}
    """)
    large_text = "y" * 2_000_000
    job = client.submit(name, {"other": "y.txt"}, files={"x.txt": "x", "y.txt": large_text})
    result = job.result()
    assert result.data == [["loud.txt"], ["X", large_text.upper()], {"here": ["new.txt"], "read": ["X"]}]
    assert [file.name for file in result.files] == ["0/loud.txt", "1/loud.txt"]
    assert job.read_file("0/loud.txt") == b"X"
    first, *others = list_child_jobs(client, job.id)
    assert client.job(first.job_id).read_file("loud.txt") == b"X"
    assert shared_cluster.server.client.hlen(shared_cluster.get_key(f"files:{job.id}")) == 4
    assert shared_cluster.server.client.memory_usage(shared_cluster.get_key(f"data:{others[0].job_id}")) < 10_000


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("{id: c, for_each: steps.many.data, skill: files.read, params: {file: '${{ item.file }}'}}", ["x", "y"]),
        ("{id: c, for_each: steps.many.data, files: '${{ item.file }}', skill: files.read}", [["x"], ["y"]]),
        ("{id: c, skill: files.read, params: {file: '${{ steps.many.data[1].file }}'}}", "y"),
        ("{id: c, skill: files.read, params: {file: '${{ true ? steps.a.data.file : 0 }}'}}", "a"),
        (
            "{id: c, skill: files.read, params: {file: ['${{ steps.a.data.file }}', '${{ steps.b.data.file }}']}}",
            ["a", "b"],
        ),
        ("{id: c, skill: files.read, params: {file: '${{ input.name }}'}}", "given"),
        (
            "{id: c, for_each: '[steps.a.data.file, steps.b.data.file]', skill: files.read, params: {file: '${{ item }}'}}",
            None,
        ),
    ],
    ids=range(7),
)
def test_file_name_resolves_to_the_step_that_produced_it(shared_cluster, client, publish_workflow, steps, expected):
    shared_cluster.add_skill("files.write", "def run(text): open('out', 'w').write(text); return {'file': 'out'}")
    read = "import glob\ndef run(file=None):\n  if isinstance(file, str): return open(file).read()\n  return [open(f).read() for f in file or glob.glob('*/out')]"
    shared_cluster.add_skill("files.read", read, schema={"properties": {"file": {"x-inherit": False}}})
    name = publish_workflow(f"""
        steps:
          - {{id: many, for_each: [x, y], skill: files.write, params: {{text: "${{{{ item }}}}"}}}}
          - {{id: a, skill: files.write, params: {{text: a}}}}
          - {{id: b, skill: files.write, params: {{text: b}}}}
          - {steps}
    """)
    result = client.run(name, {"name": "out"}, files={"out": "given"})
    assert result.data == expected
    assert expected or "could be the file of a or of b" in result.error.message


def test_privileged_skill_inherits_only_fields_marked_x_inherit(cluster):
    cluster.write_config('[grants.granted]\nnetwork = ["example.com"]\n[grants.asked]\nconfirm = true')
    cluster.start_worker()
    schema = {"properties": {"url": {"type": "string"}, "text": {"type": "string", "x-inherit": True}}}
    cluster.add_skill("plain", schema=schema)
    cluster.add_skill("granted", schema=schema)
    cluster.add_skill("declared", schema=schema, network=["*"])
    cluster.add_skill("dynamic", "def run(**given): return eval('given')", schema=schema)
    cluster.add_workflow(
        "wrapped", f"input: {json.dumps(schema)}\nsteps: [{{id: a, skill: declared}}]\noutput: ${{{{ input }}}}"
    )
    names = ["plain", "granted", "declared", "dynamic", "wrapped"]
    cluster.add_workflow("all", f"steps: [{{id: all, parallel: {json.dumps([{'id': n, 'skill': n} for n in names])}}}]")
    run_input = {"url": "https://example.org", "text": "hi"}
    assert cluster.client.run("all", run_input).data == {
        name: run_input if name == "plain" else {"text": "hi"} for name in names
    }

    job = cluster.client.submit(cluster.add_workflow("asked", "steps: [{id: a, skill: plain}]"))
    assert [item.job_id for item in wait_until(job.approvals)] == [job.id]
    assert not job.steps()
    job.approve()
    assert job.result().ok


def test_fan_out_pauses_while_redis_is_nearly_full(tmp_path):
    with RedisServer(tmp_path / "redis") as server, Cluster(tmp_path, server) as cluster:
        cluster.write_config(functions=FUNCTIONS)
        cluster.start_worker()
        cluster.add_workflow("w", "steps: [{id: ask, approve: Well}, {id: each, for_each: [1, 2], skill: work}]")
        job = cluster.client.submit("w")
        wait_until(lambda: job.approvals() and not server.client.exists(cluster.get_key("room")))
        server.client.config_set("maxmemory", server.client.info()["used_memory"] // 2)
        job.approve()
        assert not job.result(timeout=0.7).final
        assert len(list_child_jobs(cluster.client, job.id)) == 1
        server.client.config_set("maxmemory", 0)
        assert job.result().ok


def test_ad_hoc_workflows_are_off_until_allowed_are_checked_and_can_be_published(cluster, tmp_path):
    cluster.start_worker()
    client, steps = cluster.client, [{"id": "a", "skill": "work"}, {"id": "b", "skill": "work"}]
    definition = {"workflow": "twice", "steps": steps}
    assert "skillq projects set operator --adhoc on" in client.run_workflow(definition).error.message
    assert cluster.run_cli("projects", "set", "operator", "--adhoc", "on").returncode == 0

    error = client.run_workflow("workflow: w\nsteps:\n  - {id: a, skill: wrok}").error
    assert error.code == "INVALID_INPUT"
    assert 'line 3: step "a": No skill is named "wrok". Did you mean "work"' in error.message
    failed = client.submit_workflow(definition, {"fail": "BOOM"}, idempotency_key="k")
    assert failed.result().error.code == "BOOM"
    assert failed.retry().result().error.code == "BOOM"
    other = client.run_workflow(definition | {"steps": steps[:1]}, {"fail": "BOOM"}, idempotency_key="k")
    assert other.error.code == "CONFLICT"
    with pytest.raises(skillq.SkillqError, match="succeeded"):
        failed.publish()

    (tmp_path / "twice.yaml").write_text(json.dumps(definition))
    result = json.loads(cluster.run_cli("run", tmp_path / "twice.yaml", "-p", "n=1", "--json").stdout)
    assert (result["skill"], result["data"]) == ("adhoc:twice", {"n": 3})
    assert client.run("twice").error.code == client.run("adhoc:twice").error.code == "SKILL_NOT_FOUND"
    assert cluster.run_cli("publish", "--job", result["job_id"]).returncode == 0
    assert client.run("twice").data == {"n": 2}
