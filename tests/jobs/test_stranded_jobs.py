"""Deployments strand nothing, and every job that cannot run shows in health, doctor and the metrics."""

import re
import signal
from pathlib import Path

import httpx2
import pytest

from tests.harness import wait_until, write_files


def define_function(parameters, version=None, domain="default"):
    return f"import skillq\n@skillq.skill(version={version!r}, domain={domain!r})\ndef greet({parameters}):\n    return sorted(locals())\n"


def deploy_worker(cluster, code, *arguments, toml=""):
    directory = cluster.directory / f"release-{len(cluster.processes)}"
    write_files(directory, {"app.py": code, "skillq.toml": f'modules = ["app"]\n{toml}'})
    return cluster.start_worker(*arguments, cwd=directory)


def scrape_stalls(cluster):
    url = cluster.http_url if cluster.http_server else cluster.start_server()
    headers = {"Authorization": f"Bearer {cluster.create_token(rights=['monitor'])}"}
    text = httpx2.get(f"{url}/metrics", headers=headers, trust_env=False).text
    samples = re.findall(r'skillq_jobs_stalled\{reason="(\w+)"\} ([\d.]+)', text)
    return {reason: int(float(count)) for reason, count in samples if float(count)}


def assert_reported(cluster, text):
    for command in ("health", "doctor"):
        report = cluster.run_cli(command)
        assert text in report.stdout
        assert report.returncode == 1


@pytest.mark.parametrize("new_domain", ["default", "moved"])
def test_open_jobs_move_to_a_compatible_function_version(cluster, new_domain):
    client = cluster.client
    old_worker = deploy_worker(cluster, define_function("name: str"))
    steps = "steps: [{id: ask, approve: Go?}, {id: run, skill: greet, params: {name: x}}]"
    workflow = client.submit(cluster.add_workflow("approved", steps))
    wait_until(lambda: workflow.status() == "waiting")
    old_worker.stop()
    jobs = [client.submit("greet", {"name": "x"}, delay=delay) for delay in [None] * 600 + [3]]
    deploy_worker(cluster, define_function("name: str, loud: bool = False", domain=new_domain), "--domain", new_domain)
    workflow.approve()
    for job in [*jobs, workflow]:
        assert job.result(30).data == ["loud", "name"]
    assert jobs[0].result().version == client.skill("greet").version


def test_old_version_on_a_worker_of_another_domain_does_not_strand_jobs(cluster):
    deploy_worker(cluster, define_function("name: str"), "--domain", "other")
    job = cluster.client.submit("greet", {"name": "x"})
    deploy_worker(cluster, define_function("name: str, loud: bool = False"))
    assert job.result(20).data == ["loud", "name"]


def test_incompatible_or_pinned_job_is_reported_and_then_ends_with_a_code(cluster):
    client = cluster.client
    deploy_worker(cluster, define_function("name: str = '', title: str = ''", "1.0.0")).stop()
    incompatible = client.submit("greet", {"title": "x"})
    pinned_exactly = client.submit("greet@1.0.0", {"name": "x"})
    pinned_to_major = client.submit("greet@1", {"name": "x"})
    deploy_worker(cluster, define_function("name: str = ''", "1.1.0"))
    assert pinned_to_major.result(20).version == "1.1.0"

    problem = "No worker has version 1.0.0 of the function greet"
    assert problem in incompatible.result(timeout=0).progress.message
    assert_reported(cluster, problem)
    assert cluster.run_cli("health", "--live").returncode == 0
    assert scrape_stalls(cluster) == {"no_function": 2}

    cluster.server.client.hset(cluster.get_key("retention"), "unserved_s", 1)
    for job in (incompatible, pinned_exactly):
        assert job.result(20).error.code == "VERSION_UNAVAILABLE"
    assert cluster.run_cli("health").returncode == 0


def test_job_waits_without_a_deadline_while_its_domain_has_no_worker(cluster):
    deploy_worker(cluster, define_function("name: str", domain="nightly")).stop()
    job = cluster.client.submit("greet", {"name": "x"})
    deploy_worker(cluster, "", "--domain", "default", toml="[retention]\nunserved_s = 1")
    assert job.result(3).status == "queued"
    assert 'No worker serves the domain "nightly"' in cluster.run_cli("health").stdout
    assert cluster.run_cli("health", "--domain", "nightly").returncode == 1
    assert scrape_stalls(cluster) == {"no_worker": 1}


def test_worker_without_a_sandbox_leaves_sandboxed_jobs_to_others(cluster):
    client = cluster.client
    cluster.add_skill("boxed")
    cluster.start_worker(PATH="/nowhere")
    jobs = [client.submit("boxed") for _ in range(5)]
    assert client.run("add", {"a": 1}).ok
    assert "bubblewrap" in wait_until(lambda: jobs[0].result(timeout=0).progress).message
    assert "bubblewrap" in cluster.run_cli("run", "boxed", "--timeout", "3").stderr
    assert_reported(cluster, "can create a sandbox")
    assert scrape_stalls(cluster) == {"no_sandbox": 6}
    cluster.start_worker()
    assert [(job.result(20).status, job.result().attempts) for job in jobs] == [("success", 1)] * 5


def test_jobs_behind_the_last_dead_worker_are_reported(cluster):
    client = cluster.client
    cluster.write_config("[worker]\nlease_s = 1", Path(__file__).parents[1] / "functions.py")
    worker = cluster.start_worker()
    running = client.submit("nap", {"seconds": 60})
    wait_until(lambda: running.status() == "running")
    worker.stop(signal.SIGKILL)
    client.submit("nap", delay=0.1)
    wait_until(lambda: scrape_stalls(cluster) == {"overdue": 2}, interval_s=0.5)
    assert_reported(cluster, "No worker is processing due jobs")


def test_failed_firing_is_logged_and_reported(cluster):
    cluster.add_skill("report")
    cluster.client.schedule("often", "report", cron="* * * * * *")
    cluster.server.client.hdel(cluster.get_key("names"), "report")
    cluster.server.client.delete(cluster.get_key("aliases"))
    cluster.start_worker().wait_for("event=schedule_failed schedule=often code=SKILL_NOT_FOUND")
    assert_reported(cluster, "often: SKILL_NOT_FOUND")
    assert scrape_stalls(cluster) == {"schedule_failed": 1}
    cluster.client.unschedule("often")
    assert scrape_stalls(cluster) == {}
