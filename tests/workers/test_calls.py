"""`skillq.call` runs child jobs without deadlock, and only those that the skill declares."""

import time

import psutil

from tests.harness import read_start_records, wait_until


def build_relay_input(depth, name, job_input):
    return (
        {"name": name, "given": job_input}
        if depth == 1
        else {"name": "relay", "given": build_relay_input(depth - 1, name, job_input)}
    )


def test_sandboxed_skill_calls_others_with_its_context_and_files(client, run_in_sandbox):
    body = """
open('a.txt', 'w').write('hi')
skillq.call('shout_file', {'name': 'a.txt'}, files=['a.txt'])
try:
    skillq.call('work', {'fail': 'BOOM'})
except skillq.SkillError as error:
    caught = error.code
return [open('loud.txt').read(), skillq.call('python.run', {'code': '6 * 7'})['result'], caught]"""
    result = run_in_sandbox(body, calls=["shout_file", "work", "python.run"])
    assert result.data == ["HI", 42, "BOOM"]
    assert {(child.skill, child.root_id) for child in client.jobs(parent=result.job_id)} == {
        (skill, result.job_id) for skill in ("shout_file", "work", "python.run")
    }
    assert client.run("relay", {"name": "probe"}, context={"user": "42"}).data["context"] == {"user": "42"}


def test_only_declared_skills_can_be_called(client, run_in_sandbox):
    assert run_in_sandbox("skillq.call('add', {'a': 1})").error.code == "FORBIDDEN"
    for name in ("add", "asks", "work.once"):
        assert "does not declare" in client.run("relay", {"name": name}).error.message
    assert client.run("relay", {"name": "work", "given": {"n": "x"}}).error.code == "INVALID_INPUT"
    forged = run_in_sandbox(
        """os.write(3, b'C{"name":"add","input":{"a":1},"files":{}}\\n'); return os.read(3, 999).decode()""",
        calls=["work"],
    )
    assert "FORBIDDEN" in forged.data


def test_calls_nest_to_a_bounded_depth_on_one_slot(cluster):
    worker = cluster.start_worker(slots=1)
    client = cluster.client
    assert client.run("relay", build_relay_input(8, "work", {"n": 1}), timeout=30).data == {"n": 2}
    assert client.run("relay", build_relay_input(9, "work", {}), timeout=30).error.code == "TOO_LARGE"
    process_count = len(worker.list_process_tree())
    assert all(result.ok for result in client.map("relay", [build_relay_input(3, "work", {})] * 50, timeout=60))
    assert len(worker.list_process_tree()) == process_count

    cluster.add_workflow("flow", "steps: [{id: each, for_each: [1, 2], skill: relay, params: {name: work}}]")
    cluster.add_skill("boxed", "import skillq\ndef run(): return skillq.call('flow')", calls=["flow"])
    assert client.run("boxed", timeout=30).data == [{"n": 1}] * 2


def test_skills_that_call_into_each_others_domains_do_not_deadlock(cluster):
    for domain in ("default", "red"):
        cluster.start_worker("--domain", domain, slots=1)
    jobs = [cluster.client.submit(skill, {"seconds": 0.5}) for skill in ("relay_later", "relay.red")]
    assert [job.result(timeout=20).status for job in jobs] == ["success"] * 2


def test_cancelling_the_caller_stops_its_child(client, tmp_path):
    job = client.submit("relay", build_relay_input(2, "nap", {"seconds": 90, "trace": str(tmp_path / "t")}))
    pid = int(wait_until(lambda: (tmp_path / "t").exists() and (tmp_path / "t").read_text().split())[2])
    job.cancel()
    wait_until(lambda: not psutil.pid_exists(pid))
    assert client.jobs(parent=job.id)[0].status == "cancelled"


def test_second_attempt_of_caller_reuses_child_results(client, tmp_path):
    job_input = {"name": "work", "given": {"trace": str(tmp_path / "t")}, "crash_unless": str(tmp_path / "crashed")}
    result = client.run("relay", job_input)
    assert (result.data, result.attempts, len(read_start_records(tmp_path / "t"))) == ({"n": 1}, 2, 1)


def test_call_to_skill_with_confirm_waits_for_approval(client):
    job = client.submit("relay", {"name": "work.asks"})
    assert wait_until(job.approvals)[0].skill == "work.asks"
    job.reject("no", by="ops")
    assert job.result().error.code == "REJECTED"


def test_granted_secret_is_masked_in_input_of_child_job(cluster):
    cluster.write_config('[grants.caller]\nsecrets = ["KEY"]')
    cluster.start_worker(KEY="hunter2-hunter2")
    cluster.add_skill("child", "def run(text): return [text[::-1], open('f').read()[::-1]]")
    code = "import os, skillq\ndef run(): return skillq.call('child', {'text': os.environ['KEY']}, {'f': os.environ['KEY']})"
    cluster.add_skill("caller", code, calls=["child"])
    assert cluster.client.run("caller").data == ["***", "*" * 15]


def test_draining_worker_starts_sandboxes_for_the_calls_of_its_running_jobs(cluster):
    cluster.add_skill("cold", "import time\ndef run(): time.sleep(0.1); return 1")
    code = "import skillq, time\ndef run(): time.sleep(2); return [skillq.call(name) for name in ['cold', 'work'] * 2]"
    cluster.add_skill("late", code, calls=["cold", "work"])
    worker = cluster.start_worker(slots=1)
    job = cluster.client.submit("late")
    wait_until(lambda: job.status() == "running")
    time.sleep(0.3)
    worker.stop()
    assert job.result(timeout=0).error is None
    assert "event=crashed" not in worker.log


def test_draining_worker_still_serves_the_calls_of_its_running_jobs(cluster):
    worker = cluster.start_worker(slots=1)
    job = cluster.client.submit("relay_later", {"seconds": 1})
    wait_until(lambda: job.status() == "running")
    worker.stop()
    assert job.result(timeout=0).ok
