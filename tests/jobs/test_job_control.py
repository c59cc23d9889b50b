"""Retries, cancellation, approval, delays, priorities, limits and batching, with real workers."""

import concurrent.futures
import itertools
import signal
import time
from datetime import UTC, datetime, timedelta

import psutil
import pytest

from skillq import SkillqError
from skillq.gateway.cron import compute_next_firing
from tests.conftest import FUNCTIONS
from tests.harness import is_alive, read_start_records, wait_until


@pytest.fixture
def trace(tmp_path):
    return str(tmp_path / "trace")


def test_only_retryable_failures_are_retried_with_exponential_backoff(client, trace):
    result = client.run("flaky", {"failures": 2, "trace": trace})
    assert (result.data, result.attempts) == (3, 3)
    first, second, third = (at for *_, at in read_start_records(trace))
    assert second - first >= 0.2
    assert third - second >= 0.4
    exhausted, permanent = (
        client.run("flaky", {"failures": 9}),
        client.run("flaky", {"failures": 9, "retryable": False}),
    )
    assert [(result.error.code, result.attempts) for result in (exhausted, permanent)] == [("BUSY", 3), ("BUSY", 1)]


def test_retry_delays_have_jitter(shared_cluster):
    shared_cluster.add_skill(
        "busy", "import skillq\ndef run(): raise skillq.SkillError('A', '', True)", retries=1, retry_delay_s=1000
    )
    jobs = [shared_cluster.client.submit("busy") for _ in range(10)]
    wait_until(lambda: all(job.status() == "scheduled" for job in jobs))
    delays = [(info.due_at - info.changed_at).total_seconds() for info in (job.info() for job in jobs)]
    assert 999 < min(delays) < max(delays) - 20 < 1500


def test_follow_yields_each_progress_report(shared_cluster):
    shared_cluster.add_skill(
        "steps.folder",
        "import skillq, time\ndef run(count):\n for n in range(count): skillq.progress(n, count, f'step {n}'); time.sleep(0.5)",
    )
    for skill in ("steps", "steps.folder"):
        results = list(shared_cluster.client.submit(skill, {"count": 3}).follow())
        assert [result.progress.message for result in results if result.progress] == ["step 0", "step 1", "step 2"]
        assert results[-1].ok


def test_failed_jobs_are_listed_and_retried_in_bulk(cluster, tmp_path):
    client, fix_marker = cluster.client, tmp_path / "fixed"
    cluster.start_worker()
    job_input = {"failures": 9, "retryable": False, "unless": str(fix_marker)}
    early = client.run("flaky", job_input, context={"user": "1"}, files={"a": b"1"})
    middle = datetime.now(UTC)
    late = [result.job_id for result in client.map("flaky", [job_input] * 1200)]
    other = client.run("nap.brief", {"seconds": 9})

    def list_job_ids(**job_filter):
        return {job.job_id for job in client.jobs(limit=None, **job_filter)}

    assert list_job_ids(status="error", skill="flaky", until=middle) == {early.job_id}
    assert list_job_ids(code="busy", since=middle, domain="default") == set(late)
    assert list_job_ids(code="TIMEOUT", since=timedelta(hours=1)) == {other.job_id}
    assert list_job_ids(domain="red") == set()
    fix_marker.touch()
    retried = client.retry_failed(code="BUSY")
    assert retried.keys() == {early.job_id, *late}
    assert all(job.result().ok for job in retried.values())
    new = retried[early.job_id]
    assert (new.info().retry_of, client.job(early.job_id).info().retried_as) == (early.job_id, new.id)
    assert cluster.server.client.hmget(cluster.get_key(f"data:{new.id}"), "context", "in:a") == ['{"user":"1"}', "1"]
    assert client.job(early.job_id).result() == early
    assert client.retry_failed(code="BUSY") == {}
    assert client.job(early.job_id).retry().id == new.id
    with pytest.raises(SkillqError, match="CONFLICT"):
        new.retry()


def test_cancel_works_in_every_state_with_no_worker(cluster, trace):
    client = cluster.client
    worker = cluster.start_worker()
    jobs = [client.submit("nap", {"seconds": 99})]
    wait_until(lambda: jobs[0].status() == "running")
    worker.kill()
    job_input = {"trace": trace}
    jobs += [
        client.submit("nap", job_input),
        client.submit("nap", job_input, delay=0.5),
        client.submit("nap.confirmed", job_input),
    ]
    assert [job.status() for job in jobs] == ["running", "queued", "scheduled", "waiting"]
    assert [job.cancel() for job in jobs * 2] == [True] * 4 + [False] * 4
    cluster.start_worker()
    assert client.run("nap", delay=0.5).ok
    assert read_start_records(trace) == []
    assert {(job.result().status, job.result().error.code) for job in jobs} == {("cancelled", "CANCELLED")}


def test_cancel_kills_the_process_tree_of_a_function_within_a_second(client, tmp_path):
    job = client.submit("spawn", {"pids": str(tmp_path / "pids")})
    wait_until((tmp_path / "pids").exists)
    processes = [psutil.Process(int(pid)) for pid in (tmp_path / "pids").read_text().split()]
    job.cancel()
    wait_until(lambda: not any(map(is_alive, processes)), 1)


def test_idempotency_key_returns_one_job_and_rejects_a_different_request(client, trace):
    def submit(_):
        return client.run("nap", {"seconds": 0.1, "trace": trace}, idempotency_key=trace).job_id

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        (job_id,) = set(threads.map(submit, range(16)))
    assert len(read_start_records(trace)) == 1
    assert client.submit("NAP", {"trace": trace, "seconds": "0.1"}, idempotency_key=trace, priority=0).id == job_id
    job_input = {"seconds": 0.1, "trace": trace}
    for skill, changed, options in [
        ("nap", {"seconds": 1}, {}),
        ("nap.other", {}, {}),
        ("nap", {}, {"files": {"a": b""}}),
        ("nap", {}, {"context": {"user": "2"}}),
    ]:
        assert client.run(skill, job_input | changed, idempotency_key=trace, **options).error.code == "CONFLICT"


def test_delayed_job_does_not_start_before_its_delay(client, trace):
    soon = datetime.now(UTC) + timedelta(seconds=0.6)
    jobs = [client.submit("nap", {"trace": trace}, delay=delay) for delay in (0.6, timedelta(seconds=0.6), soon)]
    assert all(job.status() == "scheduled" for job in jobs)
    assert all(job.result().ok for job in jobs)
    assert min(at for *_, at in read_start_records(trace)) >= soon.timestamp()


def test_a_job_that_misses_its_deadline_expires(cluster, trace):
    client = cluster.client
    cluster.start_worker(slots=1)
    started = client.submit("nap", {"seconds": 1.5}, start_by=0.7)
    late = [client.submit(skill, {"trace": trace}, start_by=0.3) for skill in ("nap", "nap.confirmed")]
    assert [job.result().error.code for job in late] == ["EXPIRED"] * 2
    assert started.status() == "running"
    assert started.result().ok
    assert read_start_records(trace) == []


def test_jobs_start_in_priority_order_across_domains(cluster, trace):
    assert cluster.run_cli("publish").returncode == 0
    submissions = list(zip([9, 5, 0, 5, 3, 0, 7], itertools.cycle(["nap.red", "nap.blue"])))
    jobs = [cluster.client.submit(skill, {"trace": trace}, priority=priority) for priority, skill in submissions]
    cluster.start_worker(slots=1)
    assert all(job.result().ok for job in jobs)
    assert [[job.id for job in jobs].index(job_id) for job_id, *_ in read_start_records(trace)] == [2, 5, 4, 1, 3, 6, 0]


def test_a_job_that_needs_approval_waits_for_it(client):
    first, second = client.submit("nap.confirmed"), client.submit("nap.confirmed")
    assert first.result(timeout=0.3).status == "waiting"
    first.approve(by="ops")
    second.reject("too risky", by="ops")
    assert first.result().ok
    assert first.info().decided_by == "ops"
    assert (second.result().error.code, second.result().error.message) == (
        "REJECTED",
        "ops rejected the job: too risky",
    )
    with pytest.raises(SkillqError, match="CONFLICT"):
        second.approve()


def test_confirm_grant_makes_a_job_wait_for_approval(cluster):
    cluster.write_config("[grants.nap]\nconfirm = true", FUNCTIONS)
    cluster.start_worker()
    job = cluster.client.submit("nap")
    wait_until(lambda: job.status() == "waiting")
    job.approve()
    assert job.result().data["attempt"] == 1


def test_a_schedule_fires_once_however_many_workers_run(cluster):
    client = cluster.client
    for _ in range(3):
        cluster.start_worker(slots=1)
    for _ in range(4):
        client.schedule("tick", "nap", {"tag": 1}, cron="* * * * * *", timezone="asia/tokyo")
        time.sleep(1)
    (schedule,) = client.schedules()
    assert client.unschedule("tick")
    assert client.schedules() == []
    seconds = [int(job.created_at.timestamp()) for job in client.jobs() if job.schedule == "tick"]
    assert len(seconds) == len(set(seconds)) >= 3
    assert schedule.timezone == "Asia/Tokyo"
    assert client.job(schedule.last).result().data["tag"] == 1


def test_missed_firings_create_one_job(cluster):
    cluster.add_skill("s")
    cluster.client.schedule("often", "s", cron="0 0 1 1 *")
    cluster.server.client.zadd(cluster.get_key("schedules:next"), {"often": 1_000_000})
    cluster.start_worker()
    wait_until(lambda: cluster.client.schedules()[0].next_at > datetime.now(UTC))
    assert len(cluster.client.jobs()) == 1


@pytest.mark.parametrize(
    ("cron", "after", "firings"),
    [
        ("30 2 * * *", "2030-03-30T12:00Z", ["2030-03-31T01:00Z", "2030-04-01T00:30Z"]),  # 02:30 does not exist
        ("30 2 * * *", "2030-10-26T12:00Z", ["2030-10-27T00:30Z", "2030-10-28T01:30Z"]),  # 02:30 comes twice
        ("@daily", "2030-01-01T12:00Z", ["2030-01-01T23:00Z", "2030-01-02T23:00Z"]),
    ],
)
def test_a_daily_schedule_fires_once_when_the_clocks_change(cron, after, firings):
    at = datetime.fromisoformat(after).timestamp()
    for expected in firings:
        at = compute_next_firing(cron, "Europe/Paris", at)
        assert at == datetime.fromisoformat(expected).timestamp()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cron": "daily"}, "cron"),
        ({"cron": "0 0 30 2 *"}, "cron"),
        ({"timezone": "Europe/Pariss"}, "Europe/Paris"),
        ({"input": {"x": 1}}, "unknown field"),
    ],
)
def test_invalid_schedule_is_rejected(client, options, message):
    with pytest.raises(SkillqError, match=message):
        client.schedule("bad", "nap", **{"cron": "* * * * *"} | options)
    assert client.schedules() == []


def test_concurrency_and_rate_limits_apply_across_workers_and_delay_no_other_skill(cluster, trace):
    client = cluster.client
    for _ in range(2):
        cluster.start_worker()
    serial_jobs = [client.submit("nap.alone", {"seconds": 0.3, "trace": trace}) for _ in range(8)]
    rate_limited_jobs = [client.submit("nap.paced") for _ in range(14)]
    assert client.run("add", {"a": 1}).ok
    assert serial_jobs[-1].status() == rate_limited_jobs[-1].status() == "queued"
    start_times = []
    while not rate_limited_jobs[-1].result(timeout=0.05).final:
        start_times += cluster.server.client.lrange(cluster.get_key("starts:nap.paced"), 0, -1)
    assert all(job.result().ok for job in serial_jobs + rate_limited_jobs)
    assert all(b[3] - a[3] >= 0.3 for a, b in itertools.pairwise(read_start_records(trace)))
    times = sorted(map(int, set(start_times)))
    assert len(times) >= 10
    assert all(sixth - first >= 1e6 for first, sixth in zip(times, times[5:], strict=False))


def test_short_jobs_overtake_a_backlog_of_slow_jobs_without_starving_it(cluster):
    client = cluster.client
    cluster.start_worker(slots=1)
    slow = [client.submit("nap", {"seconds": 0.4}) for _ in range(40)]
    assert client.run("add", {"a": 1}).ok
    assert slow[5].status() == "queued"
    for _ in client.map("add", itertools.repeat({"a": 1})):
        if slow[3].status() == "success":
            break


def test_short_job_runs_while_every_slot_has_a_slow_job(cluster):
    client = cluster.client
    cluster.start_worker(slots=2)
    assert all(result.ok for result in client.map("add", [{"a": 1}] * 200))
    assert client.run("nap", {"seconds": 0.4}).ok
    slow = [client.submit("nap", {"seconds": 60}) for _ in range(3)]
    wait_until(lambda: [job.status() for job in slow].count("running") == 2)
    assert client.run("add", {"a": 1}, timeout=20).ok
    assert sorted(job.status() for job in slow) == ["queued", "running", "running"]
    assert all(job.cancel() for job in slow)


def test_blocked_batch_is_requeued_for_idle_workers(cluster, trace, tmp_path):
    client = cluster.client
    for _ in range(3):
        cluster.start_worker(slots=1)
    assert all(result.ok for result in client.map("nap", [{}] * 2000))  # Now it is batched.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        results = thread.submit(list, client.map("nap", [{"trace": trace, "until": str(tmp_path / "go")}] * 9))
        wait_until(lambda: len({pid for _, _, pid, _ in read_start_records(trace)}) == 3)
        (tmp_path / "go").touch()
    assert [result.attempts for result in results.result()] == [1] * 9


@pytest.mark.parametrize(("mode", "code", "attempts"), [("crash", "WORKER_LOST", 3), ("hang", "TIMEOUT", 1)])
def test_crash_or_timeout_in_a_batch_does_not_affect_its_other_jobs(cluster, trace, mode, code, attempts):
    cluster.start_worker(slots=1)
    assert all(result.ok for result in cluster.client.map("moody", [{}] * 500))
    results = list(cluster.client.map("moody", [{"mood": mode if n == 20 else "", "trace": trace} for n in range(60)]))
    failed = results.pop(20)
    assert (failed.error.code, failed.attempts) == (code, attempts)
    assert {(result.status, result.attempts) for result in results} == {("success", 1)}
    assert len(read_start_records(trace)) == 59 + attempts


def test_sigterm_drains_and_then_requeues_unfinished_jobs(cluster, tmp_path, trace):
    client, release_file = cluster.client, tmp_path / "go"
    cluster.write_config("[worker]\ndrain_s = 2", FUNCTIONS)
    cluster.add_skill("long", "import time\ndef run(): time.sleep(99)")
    worker = cluster.start_worker(slots=4)
    long = [client.submit("nap", {"until": str(release_file), "trace": trace}), client.submit("long")]
    at_most_once_job, short = (
        client.submit("nap.once", {"seconds": 99, "trace": trace}),
        client.submit("nap", {"until": f"{release_file}.soon", "trace": trace}),
    )
    wait_until(lambda: len(read_start_records(trace)) == 3)
    worker.send(signal.SIGTERM)
    worker.wait_for("event=draining")
    later = client.submit("nap")
    (tmp_path / "go.soon").touch()
    assert worker.popen.wait(20) == 0
    assert short.result().ok
    assert at_most_once_job.result().error.code == "WORKER_LOST"
    assert [(job.status(), job.info().attempts) for job in (*long, later)] == [("queued", 0)] * 3
    release_file.touch()
    long[1].cancel()
    cluster.start_worker()
    assert long[0].result().data["attempt"] == 1


def test_every_key_of_a_finished_job_expires_after_its_retention(cluster):
    client, redis = cluster.client, cluster.server.client
    cluster.write_config("[retention]\nsuccess_s = 1\nfailure_s = 2", FUNCTIONS)
    cluster.start_worker()
    old = client.skill(cluster.add_skill("edited", "def run(): open('out', 'w')")).digest
    job_ids = [client.run("edited", files={"a": b""}, idempotency_key="k").job_id, client.run("wrong_type").job_id]
    cluster.add_skill("edited", "def run(): pass")  # This one is kept as the rollback target.
    cluster.add_skill("edited")

    def list_remaining_keys():
        return [key for word in (*job_ids, old, ":key:", ":jobs:") for key in redis.keys(f"{cluster.prefix}*{word}*")]

    assert len(list_remaining_keys()) == 11
    wait_until(lambda: not list_remaining_keys(), 8, list_remaining_keys)
    assert client.run("edited", idempotency_key="k").job_id not in job_ids


def test_newer_data_format_is_rejected_by_clients_and_workers(cluster):
    cluster.add_skill("s")
    assert cluster.server.client.set(cluster.get_key("format"), 2, get=True) == "1"
    error = cluster.client.run("s").error
    assert error.code == "CONFLICT"
    assert error.message.endswith("reads up to format 1. Upgrade skillq.")
    worker = cluster.start_command("worker")
    assert worker.popen.wait(20) == 1
    assert "Upgrade skillq" in worker.log
    assert "Traceback" not in worker.log
    assert cluster.server.client.set(cluster.get_key("format"), 1, get=True) == "2"


def test_worker_with_old_code_does_not_remove_the_confirm_setting_of_a_function(cluster):
    code = "import skillq\n@skillq.skill({})\ndef charge(): ..."
    cluster.write_config(functions=code.format("confirm=True, at_most_once=True"))
    cluster.run_cli("publish")
    cluster.write_config(functions=code.format(""))
    assert "keeps a guard" in cluster.start_worker().log
    assert cluster.client.submit("charge").status() == "waiting"
    assert "1 updated" in cluster.run_cli("publish").stdout
    assert cluster.client.run("charge").ok


def test_bulk_retry_skips_at_most_once_jobs_that_started(cluster, trace):
    cluster.start_worker(slots=1)
    started, unstarted = (cluster.client.submit("nap.once", {"seconds": 99, "trace": trace}) for _ in range(2))
    wait_until(lambda: read_start_records(trace))
    assert unstarted.cancel()
    assert started.cancel()
    retried = cluster.client.retry_failed(status="cancelled")
    assert retried[started.id].code == "CONFLICT"
    assert retried[unstarted.id].info().retry_of == unstarted.id
    assert started.retry().info().retry_of == started.id


def test_short_jobs_overtake_a_backlog_of_at_most_once_jobs(cluster):
    cluster.start_worker(slots=1)
    jobs = [cluster.client.submit("nap.once") for _ in range(10)]
    assert cluster.client.run("add", {"a": 1}).ok
    assert jobs[4].status() == "queued"


def test_requeued_jobs_keep_their_deadline_and_order(cluster, trace):
    client = cluster.client
    cluster.start_worker(slots=1)
    assert all(result.ok for result in client.map("nap", [{}] * 500))
    results = list(client.map("nap", [{}] * 7 + [{"seconds": 1}] + [{}] * 5, start_by=0.5))
    assert [result.error and result.error.code for result in results[7:]] == [None] + ["EXPIRED"] * 5
    assert all(result.ok for result in client.map("nap", [{}] * 500))
    results = list(client.map("nap", [{"trace": trace, "seconds": 0.1 * (n == 7)} for n in range(14)]))
    assert [job_id for job_id, *_ in read_start_records(trace)] == [result.job_id for result in results]
