"""The chaos jobs. Each execution appends a line to the trace file and returns a unique result."""

import os
import time

import psutil

import skillq


def record_execution(label: str, seconds: float = 0) -> str:
    mark = os.urandom(8).hex()
    with open(os.environ["CHAOS_TRACE"], "a") as trace:
        trace.write(f"{label} {mark}\n")
    time.sleep(seconds)
    return mark


skillq.skill(name="quick")(record_execution)
skillq.skill(name="slow")(record_execution)
skillq.skill(name="once", at_most_once=True)(record_execution)
skillq.skill(name="limited", concurrency=1)(record_execution)


@skillq.skill(name="poison")
def kill_worker(label: str) -> None:
    next(process for process in psutil.Process().parents() if "worker" in process.cmdline()).kill()
    time.sleep(9)


if url := os.environ.get("STOCK_URL"):
    from benchmarks.chaos.systems import create_celery_app

    app = create_celery_app(url, float(os.environ["STOCK_VISIBILITY_S"]))
    app.task(name="work")(record_execution)
