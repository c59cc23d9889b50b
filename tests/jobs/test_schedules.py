"""Schedules across clock changes, token limits and changes to their skills."""

import random
import time
from datetime import UTC, datetime, timedelta
from importlib import resources
from zoneinfo import ZoneInfo

import pytest

import skillq
from skillq.gateway.cron import compute_next_firing
from tests.harness import wait_until, write_skill

ECHO = "def run(**fields): return list(fields)"


def find_offset_changes(timezone, year):
    """Return the start of each UTC day of `year` in which the offset of `timezone` changes."""
    zone = ZoneInfo(timezone)
    days = [datetime(year, 1, 1, tzinfo=UTC) + timedelta(days=index) for index in range(366)]
    offsets = [day.astimezone(zone).utcoffset() for day in days]
    return [days[index] for index in range(365) if offsets[index] != offsets[index + 1]]


def test_next_firing_is_later_than_its_argument_in_every_zone():
    generator = random.Random(1)
    checked_count = 0
    for timezone in resources.files("tzdata").joinpath("zones").read_text().split():
        for day in find_offset_changes(timezone, 2030):
            for half_hour in range(48):
                after_s = day.timestamp() + half_hour * 1800 + generator.randrange(600)
                local = datetime.fromtimestamp(after_s + 900, ZoneInfo(timezone))
                cron = generator.choice([f"{local.minute} {local.hour} * * *"] * 3 + ["*/20 * * * *", "45 0-4 * * *"])
                for is_new in (False, True):
                    assert compute_next_firing(cron, timezone, after_s, is_new=is_new) > after_s, (timezone, cron)
                checked_count += 1
    assert checked_count > 10_000


def test_daily_schedule_fires_once_in_the_repeated_hour():
    second_pass_s = datetime.fromisoformat("2030-11-03T01:10-05:00").timestamp()
    tomorrow_s = datetime.fromisoformat("2030-11-04T01:30-05:00").timestamp()
    arguments = ("30 1 * * *", "America/New_York")
    assert compute_next_firing(*arguments, second_pass_s) == tomorrow_s
    first_s = compute_next_firing(*arguments, second_pass_s, is_new=True)
    assert first_s == second_pass_s + 20 * 60
    assert compute_next_firing(*arguments, first_s) == tomorrow_s


@pytest.mark.parametrize("start", ["2027-03-26T12:00Z", "2027-10-29T12:00Z"])
@pytest.mark.parametrize("timezone", ["Europe/Dublin", "Europe/London"])
def test_daily_schedule_with_seconds_fires_once_a_day_across_clock_changes(start, timezone):
    after_s = datetime.fromisoformat(start).timestamp()
    for _ in range(4):
        expected_s = compute_next_firing("45 1 * * *", timezone, after_s) + 10
        after_s = compute_next_firing("10 45 1 * * *", timezone, after_s)
        assert after_s == expected_s


@pytest.mark.parametrize(("after_s", "expected_s"), [(600, 620), (619.5, 620), (620, 640), (640, 660)])
def test_schedule_with_seconds_fires_within_the_current_minute(after_s, expected_s):
    assert compute_next_firing("*/20 * * * * *", "UTC", after_s) == expected_s


@pytest.mark.parametrize("now", ["2030-11-03T01:20:30-04:00", "2030-11-03T01:00:30-05:00"])
def test_new_minutely_schedule_with_seconds_starts_at_once_in_the_repeated_hour(now):
    now_s = datetime.fromisoformat(now).timestamp()
    assert compute_next_firing("10 * * * * *", "America/New_York", now_s, is_new=True) == now_s + 40


def make_due(cluster):
    key = cluster.get_key("schedules:next")
    names = cluster.server.client.zrange(key, 0, -1)
    cluster.server.client.zadd(key, dict.fromkeys(names, (int(time.time()) - 5) * 1_000_000))


@pytest.mark.parametrize("limits", [{"rate": "20/s"}, {"max_open": 25}])
def test_simultaneous_firings_over_a_token_limit_are_delayed_and_keep_key_order(cluster, limits):
    cluster.add_skill("keys", ECHO)
    with skillq.Client(cluster.start_server(), token=cluster.create_token(**limits)) as client:
        for index in range(60):
            client.schedule(f"s{index}", "keys", {"z": index, "a": 1}, cron="@yearly")
        make_due(cluster)
        cluster.start_worker()
        wait_until(lambda: len(client.jobs(status="success", limit=None)) == 60, 40)
        jobs = client.jobs(limit=None)
        assert len({job.schedule for job in jobs}) == len(jobs) == 60
        assert client.job(jobs[0].job_id).result().data == ["z", "a"]
    if "rate" in limits:
        assert (jobs[0].changed_at - min(job.created_at for job in jobs)).total_seconds() >= 1.9


def test_schedule_faster_than_the_rate_keeps_one_delayed_job(cluster):
    with skillq.Client(cluster.start_server(), token=cluster.create_token(rate="1/h")) as client:
        cluster.start_worker()
        client.schedule("often", "add", {"a": 1}, cron="* * * * * *")
        wait_until(lambda: client.schedules()[0].next_at > datetime.now(UTC) + timedelta(minutes=30))
        assert sorted(job.status for job in client.jobs()) == ["scheduled", "success"]


def test_changing_the_input_keeps_a_due_firing(cluster):
    cluster.add_skill("keys", ECHO)
    cluster.client.schedule("yearly", "keys", {"a": 1}, cron="@yearly")
    make_due(cluster)
    assert cluster.client.schedule("yearly", "keys", {"b": 1}, cron="@yearly").next_at < datetime.now(UTC)


def test_publish_and_remove_refuse_to_break_a_schedule(cluster):
    client, directory = cluster.client, cluster.directory / "skills"
    cluster.add_skill("greet", "def run(name: str): return name", version="1.0.0", aliases=["hello"])
    client.schedule("morning", "hello", {"name": "x"}, cron="@yearly")

    renamed_field = {"code": "def run(person: str): return person", "version": "2.0.0", "aliases": ["hello"]}
    (diagnostic,) = client.publish(write_skill(directory, "greet", **renamed_field)).refused
    assert 'would break the schedule "morning"' in diagnostic.message
    (diagnostic,) = client.publish(write_skill(directory, "greet", "def run(name: str): pass", version="2.0.0")).refused
    assert 'lacks the alias "hello"' in diagnostic.message
    assert "morning" in cluster.run_cli("skills", "remove", "greet").stderr
    assert client.skill("greet").version == "1.0.0"

    client.schedule("morning", "greet@1", {"name": "x"}, cron="@yearly")
    assert not client.publish(write_skill(directory, "greet", **renamed_field)).refused


def test_schedules_work_without_system_time_zones(cluster):
    cluster.start_worker(PYTHONTZPATH="")
    arguments = ["--cron", "* * * * * *", "--timezone", "europe/paris"]
    assert cluster.run_cli("jobs", "schedule", "add", "-p", "a=1", *arguments, PYTHONTZPATH="").returncode == 0
    wait_until(lambda: cluster.client.jobs(status="success"))
    cluster.client.unschedule("add")
