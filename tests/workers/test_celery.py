"""Celery's own tools work with a skillq worker. These tests guard skillq_workers/celery_internals.py."""

import base64
import concurrent.futures
import contextlib
import itertools
import json
import runpy
import subprocess
import sys
import urllib.error
import urllib.request

import celery
import kombu.pools
import pytest

from skillq.storage.redis_config import RedisConfig
from skillq_workers.celery_app import make_app
from tests.harness import Process, build_clean_environment, find_free_port, read_start_records, wait_until

USER_APP = """
import celery

app = celery.Celery("user", broker="{url}", backend="{url}", set_as_current=False)

@app.task(name="add", shared=False)
def add_numbers(a, b):
    return a + b
"""


@contextlib.contextmanager
def open_celery_app(cluster):
    with make_app(RedisConfig.from_url(cluster.url, f"{cluster.prefix}:")) as app:
        yield app
    kombu.pools.reset()


@contextlib.contextmanager
def run_flower(cluster):
    def count_subscribers():
        return sum(item["psub"] != "0" for item in cluster.server.client.client_list())

    with open_celery_app(cluster) as app:  # Workers subscribe a moment after they say that they are ready.
        wait_until(lambda: app.control.ping(timeout=0.3))
    port = find_free_port()
    subscriber_count = count_subscribers()
    process = cluster.start_command("flower", "--port", port).wait_for("Connected to")
    login = process.log.partition("with login ")[2].split()[0]

    def call_api(path, post=None, login=login):
        headers = {"Authorization": f"Basic {base64.b64encode(login.encode()).decode()}"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/api/{path}", post and post.encode(), headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)

    wait_until(lambda: count_subscribers() > subscriber_count)
    yield call_api
    process.stop()


def test_flower_shows_each_job_under_its_skill_and_never_its_data(cluster):
    client = cluster.client
    cluster.add_skill("boxed", "import time\ndef run(secret): time.sleep(0.3); return secret", domain="red")
    cluster.add_skill("failing", "def run(secret): raise ValueError(secret)")
    cluster.add_skill("unserved", domain="green")
    cluster.start_worker("--domain", "red,default", "--name", "one@test")
    job_input = {"secret": "hunter2"}
    with run_flower(cluster) as call_api:
        jobs = [client.submit(skill, job_input) for skill in ("boxed", "failing", "unserved", "unserved")]
        jobs += [client.submit("flaky", {"failures": 1}), client.submit("nap", {"seconds": 99, "tag": "hunter2"})]
        jobs[3].cancel()
        expected = [("boxed", "SUCCESS"), ("failing", "FAILURE"), ("unserved", "PENDING"), ("unserved", "REVOKED")]
        expected += [("flaky", "SUCCESS"), ("nap", "STARTED")]

        def get_task_states():
            tasks = call_api("tasks")
            return [(tasks[job.id]["name"], tasks[job.id]["state"]) for job in jobs if job.id in tasks]

        wait_until(lambda: get_task_states() == expected, description=get_task_states)
        tasks = call_api("tasks")
        workers = call_api("workers?refresh=1&workername=one@test")
        assert 0.3 <= tasks[jobs[0].id]["runtime"] < 2
        assert tasks[jobs[0].id]["worker"] == "one@test"
        assert tasks[jobs[1].id]["exception"] == "SKILL_ERROR"
        assert tasks[jobs[4].id]["retries"] == 1
        assert [task["name"] for task in workers["one@test"]["active"]] == ["nap"]
        assert "hunter2" not in json.dumps([tasks, workers])

        call_api(f"task/revoke/{jobs[5].id}", "terminate=true")
        assert jobs[5].result().status == "cancelled"
        wait_until(lambda: not call_api("workers?refresh=1&workername=one@test")["one@test"]["active"])
        call_api("worker/queue/cancel-consumer/one@test", "queue=skillq.red")
        call_api("worker/queue/add-consumer/one@test", "queue=skillq.green")
        assert jobs[2].result().ok
        with pytest.raises(urllib.error.HTTPError, match="401") as rejection:
            call_api("tasks", login="skillq:guess")
        rejection.value.close()


def test_flower_shows_steps_with_their_parent_and_root(cluster):
    cluster.start_worker()
    cluster.add_workflow("inner", "steps: [{id: a, skill: work}]")
    cluster.add_workflow("outer", "steps: [{id: a, skill: inner}]")
    with run_flower(cluster) as call_api:
        root = cluster.client.run("outer").job_id
        wait_until(lambda: [task["state"] for task in call_api("tasks").values()] == ["SUCCESS"] * 3)
        tasks = {task["name"]: task for task in call_api("tasks").values()}
    ancestors = [(tasks[name]["parent_id"], tasks[name]["root_id"]) for name in ("inner", "work")]
    assert tasks["outer"]["uuid"] == root
    assert ancestors == [(root, root), (tasks["inner"]["uuid"], root)]


def test_flower_counts_queued_jobs_and_revokes_with_no_worker(cluster):
    cluster.run_cli("publish")
    worker = cluster.start_worker(slots=1)
    with run_flower(cluster) as call_api:
        call_api("workers?refresh=1")
        jobs = [cluster.client.submit("nap", {"seconds": 99}, priority=priority) for priority in (0, 0, 5, 9)]
        wait_until(lambda: {"name": "skillq.default", "messages": 3} in call_api("queues/length")["active_queues"])
        worker.kill()
        call_api(f"task/revoke/{jobs[3].id}", "terminate=false")
        assert jobs[3].status() == "cancelled"


def test_inspect_and_control_work_from_celerys_command_line(cluster, tmp_path):
    cluster.start_worker("--domain", "default", "--domain", "red", "--name", "w@test", slots=1)

    def run_celery(*arguments):
        argv = [
            sys.executable,
            "-m",
            "celery",
            "-A",
            "skillq_workers",
            *arguments[:1],
            "--json",
            "-d",
            "w@test",
            "-t",
            "10",
            *arguments[1:],
        ]
        reply = json.loads(subprocess.check_output(argv, env=cluster.environment, cwd=cluster.directory))
        return (reply[0] if arguments[0] == "control" else reply)["w@test"]

    trace = tmp_path / "trace"
    jobs = [cluster.client.submit("nap", {"seconds": 99, "trace": str(trace)}) for _ in range(2)]
    wait_until(lambda: read_start_records(trace))
    assert [(task["id"], task["name"], task["args"]) for task in run_celery("inspect", "active")] == [
        (jobs[0].id, "nap", [])
    ]
    run_celery("control", "pool_grow", "2")
    wait_until(lambda: len(read_start_records(trace)) == 2)
    stats = run_celery("inspect", "stats")
    assert (stats["pool"]["max-concurrency"], stats["total"]) == (3, {"nap": 2})
    run_celery("control", "cancel_consumer", "skillq.red")
    assert [queue["name"] for queue in run_celery("inspect", "active_queues")] == ["skillq.default"]
    assert cluster.client.run("nap.red", timeout=1.5).status == "queued"
    run_celery("control", "terminate", "KILL", jobs[0].id)
    assert jobs[0].status() == "cancelled"
    run_celery("control", "pool_shrink", "2")
    assert cluster.client.run("nap", timeout=1.5).status == "queued"
    assert jobs[1].status() == "running"


def test_celery_reconnects_while_slots_are_busy(cluster):
    worker = cluster.start_worker(slots=3)
    long_job = cluster.client.submit("nap", {"seconds": 99})
    results = cluster.client.map("add", itertools.repeat({"a": 1}))
    done = []
    with concurrent.futures.ThreadPoolExecutor() as threads, open_celery_app(cluster) as app:
        load = threads.submit(lambda: all(item.ok for item in itertools.takewhile(lambda _: not done, results)))
        try:
            for _ in range(5):
                active = wait_until(lambda: app.control.inspect(limit=1).active())
                assert long_job.id in [task["id"] for tasks in active.values() for task in tasks]
                cluster.server.client.client_kill_filter(_type="pubsub")
        finally:
            done.append(True)
    assert load.result()
    assert "Traceback" not in worker.log
    assert "draining" not in worker.log


def test_each_worker_gets_only_its_own_domains(cluster):
    for domain in ("red", "blue"):
        cluster.start_worker("--domain", domain, "--name", f"{domain}@test")
    unserved_job = cluster.client.submit("nap")
    jobs = [cluster.client.submit(f"nap.{domain}") for domain in ("red", "blue") * 20]
    assert {(job.result().skill, job.info().worker) for job in jobs} == {
        ("nap.red", "red@test"),
        ("nap.blue", "blue@test"),
    }
    assert unserved_job.status() == "queued"


def test_worker_without_domain_option_serves_newly_published_domain(shared_cluster):
    assert shared_cluster.client.run(shared_cluster.add_skill("newcomer", domain="Brand-New")).ok


def test_queued_job_is_a_celery_message_without_job_data(cluster):
    job = cluster.client.submit(cluster.add_skill("s", domain="red"), {"secret": "hunter2"}, priority=0)
    assert "hunter2" not in cluster.server.client.lindex(cluster.get_key("skillq.red"), 0)
    with open_celery_app(cluster) as app, app.connection_for_read() as connection:
        message = connection.default_channel.basic_get("skillq.red", no_ack=True)
    assert message.decode() == [[], {}, {}]
    assert [message.headers[name] for name in ("id", "task", "shadow")] == [job.id, "skillq.run", "s"]
    cluster.start_worker()
    assert job.result().ok


def test_users_own_celery_app_on_the_same_redis_is_unaffected(cluster, monkeypatch, tmp_path):
    app_path = tmp_path / "user_app.py"
    app_path.write_text(USER_APP.format(url=f"redis://127.0.0.1:{cluster.server.port}/0"))
    command = [sys.executable, "-m", "celery", "-A", "user_app", "worker", "-c", 1, "-n", "theirs@test", "-l", "info"]
    worker = Process(command, cluster.directory / "log", cwd=tmp_path, env=build_clean_environment())
    cluster.processes.append(worker.wait_for("ready."))
    cluster.write_config(
        functions="import os, skillq\n@skillq.skill\ndef broker(): return os.environ['CELERY_BROKER_URL']"
    )
    celery_variables = {
        "CELERY_BROKER_URL": "memory://",
        "CELERY_RESULT_BACKEND": "nothing://",
        "CELERY_CONFIG_MODULE": "nothing",
    }
    cluster.start_worker("--name", "ours@test", **celery_variables)
    current_app = celery.current_app._get_current_object()
    with runpy.run_path(str(app_path))["app"] as user_app, open_celery_app(cluster) as skillq_app:
        assert user_app.send_task("add", [1, 2]).get(20) == 3
        assert cluster.client.run("broker").data == "memory://"
        assert list(user_app.control.inspect().ping()) == ["theirs@test"]
        user_app.pool.force_close_all(close_pool=False)
        user_app.backend.result_consumer.stop()
        monkeypatch.setenv("CELERY_BROKER_URL", "memory://")
        assert list(skillq_app.control.inspect().ping()) == ["ours@test"]
        assert "skillq.run" not in user_app.tasks
        assert celery.current_app._get_current_object() is current_app
    assert "skillq" not in worker.log.partition("ready.")[2]
