"""A writeOnly value stays masked wherever it flows: through steps, calls, retries and replays."""

import httpx2
import pytest

from skillq.workflows.secret_values import SecretValues
from tests.harness import wait_until

TOKEN, PASSWORD = "tok-" + "8f3a91c2" * 12, "correct-horse-battery"
SECRET = {"type": "string", "writeOnly": True}
LOGIN_SCHEMA = {"input": {"type": "object"}, "output": {"type": "object", "properties": {"token": SECRET}}}
USE = """
import skillq
def run(header, fail=False):
    print("sending", header)
    skillq.progress(message=header)
    if fail:
        raise skillq.SkillError("DENIED", f"rejected {header}", details={"header": header})
    return {"echo": header}
"""


@pytest.fixture(scope="module")
def read_all_views(http_cluster):
    """Returns a function that gives the text of every view of every job whose skill begins with `marking.`."""
    http_cluster.add_skill("marking.login", f"def run(): return {{'token': {TOKEN!r}}}", schema=LOGIN_SCHEMA)
    http_cluster.add_skill("marking.use", USE)
    http_cluster.add_skill(
        "marking.strict", "def run(count): pass", schema={"properties": {"count": {"type": ["integer", "array"]}}}
    )
    http_cluster.add_skill("marking.auth", "def run(password): pass", schema={"properties": {"password": SECRET}})
    headers = {"Authorization": f"Bearer {http_cluster.create_token(rights=['admin'])}"}

    def read_views():
        texts = []
        for job in http_cluster.client.jobs(limit=None):
            if job.skill.startswith("marking."):
                paths = [f"jobs/{job.job_id}/{view}" for view in ("info", "inspection", "steps", "approvals")]
                paths += [f"traces/{job.job_id}", "approvals"]
                paths += [f"jobs/{job.job_id}/comparison"] if job.replay_of and not job.parent_id else []
                paths += [f"jobs/{job.job_id}"] if job.status != "success" else []
                texts += [http.get(f"/v1/{path}").raise_for_status().text for path in paths]
                texts.append(http_cluster.client.job(job.job_id).result(timeout=0).stdout)
        return "\n".join(texts)

    with httpx2.Client(base_url=http_cluster.http_url, headers=headers, trust_env=False) as http:
        yield read_views


def assert_masked(text):
    assert "***" in text
    assert TOKEN[:20] not in text
    assert PASSWORD not in text


def test_step_output_stays_masked_in_a_retried_workflow(http_cluster, read_all_views):
    http_cluster.add_workflow("marking.nested", "steps: [{id: login, skill: marking.login}]")
    steps = """
        steps:
          - {id: both, parallel: [{id: login, skill: marking.nested}]}
          - {id: strict, skill: marking.strict, params: {count: "${{ dyn_token }}"}, on_failure: {continue: true}}
          - {id: use, skill: marking.use, params: {header: "Bearer ${{ dyn_token }}", fail: true}, on_failure: {fallback_to: strict}}
    """
    name = http_cluster.add_workflow(
        "marking.retried", steps.replace("dyn_token", "[steps.both.data.login.token, 1][0]")
    )
    job = http_cluster.client.submit(name)
    for _ in range(2):
        wait_until(job.approvals)
        assert_masked(read_all_views())
        job.reject()
        assert job.result().error.code == "DENIED"
        job = job.retry()
    job.cancel()
    assert_masked(read_all_views())


@pytest.mark.parametrize("is_marked_by_workflow", [True, False])
def test_workflow_input_stays_masked_in_a_replayed_step(http_cluster, read_all_views, is_marked_by_workflow):
    text = f"""
        input: {{type: object, properties: {{pw: {{type: string, writeOnly: {str(is_marked_by_workflow).lower()}}}}}}}
        steps:
          - {{id: use, skill: marking.use, params: {{header: "Basic ${{{{ input.pw }}}}"}}}}
          - {{id: ask, approve: "Send ${{{{ input.pw }}}}?"}}
          - {{id: auth, skill: marking.auth, params: {{password: "${{{{ input.pw }}}}"}}}}
    """
    job = http_cluster.client.submit(
        http_cluster.add_workflow(f"marking.input-{is_marked_by_workflow}", text), {"pw": PASSWORD}
    )
    wait_until(job.approvals)
    step = http_cluster.client.job(job.steps()[0].job_id)
    assert step.result().data == {"echo": f"Basic {PASSWORD}"}
    replay = step.replay()
    http_cluster.client.job(replay.after.job_id).replay()
    assert_masked(read_all_views())
    job.cancel()


def test_value_from_a_call_stays_masked_in_the_caller_and_its_later_calls(http_cluster, read_all_views):
    code = """
        import skillq
        def run():
            token = skillq.call("marking.login")["token"]
            print(token)
            skillq.call("marking.use", {"header": token, "fail": True})
    """
    job = http_cluster.client.submit(
        http_cluster.add_skill("marking.caller", code, calls=["marking.login", "marking.use"])
    )
    assert job.result().error.code == "DENIED"
    job.retry().result()
    assert_masked(read_all_views())


def test_retry_on_a_version_without_the_mark_stays_masked(http_cluster, read_all_views):
    code = "def run(password): raise ValueError(password)"
    http_cluster.add_skill("marking.unmarked", code, schema={"properties": {"password": SECRET}})
    job = http_cluster.client.submit("marking.unmarked", {"password": PASSWORD})
    job.result()
    http_cluster.add_skill("marking.unmarked", code, schema={"properties": {"password": {"type": "string"}}})
    assert not job.retry().result().ok
    assert_masked(read_all_views())


@pytest.mark.parametrize("count", [100, 5000])
def test_many_secrets_are_narrowed_to_those_in_the_text(count):
    secrets = SecretValues()
    secrets.add_values(f'key"{index:05}' for index in range(count))
    assert secrets.select_for(b'{"header":"Bearer key\\"00042","pad":"%b"}' % (b"x" * 200)) == ['key"00042']
