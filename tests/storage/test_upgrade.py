"""Data that release 21edb0a stored is read back whole, and its open work runs to the right results."""

import contextlib
import http.server
import json
import re
import threading

import pytest

import skillq
from tests.harness import Cluster, RedisServer, wait_until
from tests.upgrade.generate_snapshot import FILES, PASSWORD
from tests.upgrade.snapshot import encode_strings, restore_snapshot

UPPERCASE_NAMES = ["upper-large.txt", "upper-small.txt"]


@contextlib.contextmanager
def restore_cluster(directory):
    with RedisServer(directory / "redis") as server, Cluster(directory / "app", server, prefix="released") as cluster:
        cluster.snapshot = restore_snapshot(server.url, cluster.directory)
        yield cluster
    for process in cluster.processes:
        assert "Traceback" not in process.log


class EchoHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"id,amount\nA,1.50\n")

    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The restored data with a server and no worker, so that no job changes."""
    with restore_cluster(tmp_path_factory.mktemp("stopped")) as cluster:
        cluster.start_server()
        yield cluster


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    """The restored data with a server and a worker. The starters may reach `web_server`."""
    with (
        restore_cluster(tmp_path_factory.mktemp("upgraded")) as cluster,
        http.server.HTTPServer(("127.0.0.1", 0), EchoHandler) as cluster.web_server,
    ):
        cluster.web_server.messages = []
        threading.Thread(target=cluster.web_server.serve_forever, daemon=True).start()
        with (cluster.directory / "skillq.toml").open("a") as config:
            for skill in ("http.fetch", "message.send"):
                config.write(f'[grants."{skill}"]\nnetwork = ["127.0.0.1:{cluster.web_server.server_port}"]\n')
        cluster.start_worker(SERVICE_AVAILABLE=1)
        cluster.start_server()
        yield cluster
        cluster.web_server.shutdown()


def get_job(cluster, name, client=None):
    return (client or cluster.client).job(cluster.snapshot["job_ids"][name])


def open_client(cluster, token_name):
    return skillq.Client(cluster.http_url, token=cluster.snapshot["tokens"][token_name])


def select_fields(actual, expected):
    """Return `actual` without the fields that later releases added to `expected`."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: select_fields(actual[key], expected[key]) for key in expected if key in actual}
    if isinstance(actual, list) and isinstance(expected, list) and len(actual) == len(expected):
        return list(map(select_fields, actual, expected))
    return actual


def test_every_job_and_trace_reads_as_it_did(stopped):
    views = stopped.snapshot["views"]
    with open_client(stopped, "admin") as admin:
        for client in (stopped.client, admin):
            for job_id, expected in views["inspections"].items():
                inspection = client.job(job_id).inspect().to_dict()
                trace = client.job(job_id).trace()
                inspection["files"].sort()  # They are in the order of a Redis hash.
                expected["files"].sort()
                assert select_fields(json.loads(json.dumps(inspection)), expected) == expected
                assert [frame.kind for frame in trace.frames] == views["frames"][job_id]
    jobs = stopped.client.jobs(limit=None)
    assert {job.job_id for job in jobs} == views["inspections"].keys()
    assert len({job.status for job in jobs}) == 7


def test_catalog_tokens_pins_audit_canary_and_schedules_read_as_they_did(stopped):
    views = stopped.snapshot["views"]
    assert {skill.name: skill.version for skill in stopped.client.skills()} == views["versions"]
    for command, expected in views["commands"].items():
        actual = json.loads(stopped.run_cli(*command.split(), "--json").stdout)
        assert select_fields(actual, expected) == expected, command


@pytest.mark.parametrize("name", ["success secret", "success model", "queued secret", "error workflow"])
def test_write_only_values_stay_masked(stopped, name):
    job = get_job(stopped, name)
    assert PASSWORD not in str(job.inspect().to_dict())
    assert PASSWORD not in str(job.trace().to_dict())


def test_files_are_read_from_redis_and_from_the_file_store(stopped, tmp_path):
    with open_client(stopped, "admin") as admin:
        job = get_job(stopped, "success files", admin)
        assert {path.name: path.read_bytes() for path in job.save_files(tmp_path, given=True)} == FILES
        for name, content in FILES.items():
            assert job.read_file(f"upper-{name}") == content.upper()


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("queued function", {"sum": 4}),
        ("queued model", {"items": ["tea"], "length": len(PASSWORD)}),
        ("queued charge", {"charged": True}),
        ("queued files", {"names": sorted(FILES)}),
        ("queued secret", {"token": f"{PASSWORD}-token"}),
        ("queued pinned", {"version": "1.0.0"}),
        ("queued workflow", {"length": len(f"{PASSWORD}-token"), "files": UPPERCASE_NAMES}),
        ("running function", {"sum": -4}),
        ("running files", {"names": sorted(FILES)}),
        ("scheduled soon", {"sum": 5}),
    ],
)
def test_open_job_finishes(upgraded, name, expected):
    result = get_job(upgraded, name).result(60)
    assert result.data == expected, result.error


def test_queued_script_runs_and_started_at_most_once_job_is_not_repeated(upgraded):
    assert get_job(upgraded, "queued script").result(60).stdout == "c d\n"
    assert get_job(upgraded, "running charge").result(60).error.code == "WORKER_LOST"
    assert get_job(upgraded, "scheduled later").status() == "scheduled"


def test_waiting_jobs_finish_after_approval(upgraded):
    with open_client(upgraded, "shop") as shop:
        refund = get_job(upgraded, "waiting function", shop)
        workflow = get_job(upgraded, "waiting workflow", shop)
        assert workflow.approvals()[0].question == "Continue?"
        refund.approve()
        workflow.approve()
        assert refund.result(60).data == {"refunded": "1.10"}
        assert workflow.result(60).data == {"names": UPPERCASE_NAMES, "sums": [2, 3, 4]}
        assert workflow.read_file("upper-upper-large.txt") == FILES["large.txt"].upper()


def test_failed_workflow_resumes_without_repeating_finished_steps(upgraded):
    failed = get_job(upgraded, "error workflow")
    resumed = failed.retry()
    assert resumed.result(60).data == {"length": len(f"{PASSWORD}-token"), "files": UPPERCASE_NAMES}
    assert [step.job_id for step in resumed.steps()[:2]] == [step.job_id for step in failed.steps()[:2]]


def test_finished_jobs_are_retried_and_replayed(upgraded):
    assert get_job(upgraded, "error function").retry().result(60).data["length"] == 0
    assert get_job(upgraded, "cancelled function").retry().result(60).data == {"sum": 3}
    assert get_job(upgraded, "success files").replay(timeout=60).differences == []


def test_tokens_pins_and_idempotency_keys_apply(upgraded):
    with open_client(upgraded, "shop") as shop:
        assert shop.run("app.version", timeout=60).data == {"version": "1.0.0"}
        assert shop.submit("math.add", {"a": 1}, idempotency_key="first").id == get_job(upgraded, "success function").id
        assert shop.run("math.add", {"a": 9}, idempotency_key="second").error.code == "CONFLICT"
    with open_client(upgraded, "limited") as limited, open_client(upgraded, "revoked") as revoked:
        assert limited.run("math.add", {"a": 1}, timeout=60).ok
        assert limited.run("app.version").error.code == "FORBIDDEN"
        assert revoked.run("math.add", {"a": 1}).error.code == "UNAUTHORIZED"


def test_schedule_fires_and_retention_applies(upgraded):
    def list_firings():
        return [job for job in upgraded.client.jobs(project="shop", status="success") if job.schedule]

    job_id = wait_until(list_firings)[0].job_id
    assert upgraded.client.job(job_id).result().data == {"sum": 7}
    assert 199_000 < upgraded.server.client.ttl(upgraded.get_key(f"job:{job_id}")) <= 200_000


def test_canary_is_promoted(upgraded):
    upgraded.client.promote("app.version")
    assert upgraded.client.run("app.version", timeout=60).data == {"version": "2.1.0"}


def test_released_starter_bundles_pass_their_samples(upgraded):
    for name, sample in upgraded.snapshot["samples"].items():
        files = {file_name: encode_strings(content) for file_name, content in sample["files"].items()}
        job = upgraded.client.run(f"{name.partition('/')[0]}@1.0.0", sample["input"], files=files, timeout=0)
        for result in upgraded.client.job(job.job_id).follow(60) if job.job_id else [job]:
            if result.status == "waiting":
                upgraded.client.job(job.job_id).approve()
        if "error" in sample:
            assert result.error.code == sample["error"], name
        else:
            # A note about a cell now also names its line.
            data = json.loads(re.sub(r" \(line \d+ of [\w.]+\)", "", json.dumps(result.data)))
            assert select_fields(data, sample["output"]) == sample["output"], name


def test_released_network_starters_reach_a_granted_host(upgraded):
    url = f"http://127.0.0.1:{upgraded.web_server.server_port}/"
    assert upgraded.client.run("http.fetch@1.0.0", {"url": url}, timeout=60).data["text"] == "id,amount\nA,1.50\n"
    assert upgraded.client.run("message.send@1.0.0", {"url": url, "text": "Done."}, timeout=60).ok
    assert upgraded.web_server.messages == [{"text": "Done."}]


def test_current_starters_are_published_over_the_released_ones(stopped):
    assert not stopped.client.publish("starters", dry_run=True).refused
