import json
import subprocess
import sys
from pathlib import Path

import pytest

FAULTS = {
    "kill_worker",
    "freeze_worker",
    "stop_worker",
    "restart_redis",
    "drop_connections",
    "crash_redis",
    "fail_over",
    "fill_redis",
    "partition_network",
    "corrupt_messages",
    "kill_client",
    "skew_clock",
    "submit_worker_killer",
}


def run_benchmark(*arguments):
    completed = subprocess.run(
        [sys.executable, "-m", *arguments], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    )
    assert completed.returncode == 0, completed.stdout
    return json.loads(completed.stdout)


@pytest.mark.timeout(300)
def test_every_job_has_exactly_one_outcome_through_a_minute_of_chaos():
    report = run_benchmark("benchmarks.chaos", "--jobs", "10000", "--seconds", "55")
    assert report["accepted"] == 10000 and report["jobs"]["succeeded"] > 9000 and report["left behind"] == []
    assert set(report["faults"]) >= FAULTS


@pytest.mark.parametrize(
    "arguments", [[], ["--sandboxed", "--jobs", "3000"]], ids=["100,000 functions", "3,000 sandboxes"]
)
def test_memory_stays_flat(arguments):
    early, late = run_benchmark("benchmarks.memory", *arguments)
    assert late["worker_mb"] - early["worker_mb"] < 4 and late["client_mb"] - early["client_mb"] < 3
    assert late["worker_fds"] <= early["worker_fds"] + 3 and late["worker_pss_mb"] < 150
