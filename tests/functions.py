"""The `@skill` functions that the tests' workers load."""

import asyncio
import datetime
import decimal
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path
from typing import Any

import psutil
import pydantic

import skillq


def record_start(path):
    """Append a start record to `path`, so that tests can count executions."""
    if path:
        job = skillq.current_job()
        with open(path, "a") as file:
            file.write(f"{job.id} {job.attempt} {os.getpid()} {time.time()}\n")


def sleep_for(seconds: float = 0, trace: str = "", until: str = "", tag: Any = None) -> dict:
    record_start(trace)
    time.sleep(seconds)
    while until and not os.path.exists(until):
        time.sleep(0.02)
    return {"attempt": skillq.current_job().attempt, "tag": tag}


for options in (
    {"name": "nap", "timeout_s": 100},
    {"name": "nap.other"},
    {"name": "nap.brief", "timeout_s": 0.3},
    {"name": "nap.once", "at_most_once": True},
    {"name": "nap.alone", "concurrency": 1},
    {"name": "nap.paced", "rate": "5/s"},
    {"name": "nap.confirmed", "confirm": True},
    {"name": "nap.red", "domain": "red"},
    {"name": "nap.blue", "domain": "blue"},
):
    skillq.skill(**options)(sleep_for)


@skillq.skill(name="add", aliases=["Add Up"])
def add_numbers(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@skillq.skill(name="echo")
def echo_value(value: Any = None) -> Any:
    return value


@skillq.skill
async def loop_id() -> int:
    await asyncio.sleep(0)
    return id(asyncio.get_running_loop())


class Line(pydantic.BaseModel):
    price: decimal.Decimal
    quantity: int = 1

    @pydantic.field_validator("quantity")
    @classmethod
    def not_thirteen(cls, quantity):
        assert quantity != 13, "unlucky"
        return quantity


class Invoice(pydantic.BaseModel):
    id: uuid.UUID
    due: datetime.date
    total: decimal.Decimal


@skillq.skill(name="invoice")
def create_invoice(lines: list[Line], sent: datetime.date) -> Invoice:
    total = sum(line.price * line.quantity for line in lines)
    return Invoice(id=uuid.UUID(int=1), due=sent + datetime.timedelta(30), total=total)


@skillq.skill(name="probe")
def describe_job() -> dict:
    job = skillq.current_job()
    return {"id": job.id, "attempt": job.attempt, "context": job.context, "config": job.config}


@skillq.skill
def wrong_type() -> int:
    return "seven"


@skillq.skill
def shout_file(name: str) -> None:
    Path("loud.txt").write_text(Path(name).read_text().upper())


@skillq.skill(name="flaky", retries=2, retry_delay_s=0.2)
def fail_first_attempts(failures: int, retryable: bool = True, trace: str = "", unless: str = "") -> int:
    record_start(trace)
    if skillq.current_job().attempt <= failures and not (unless and os.path.exists(unless)):
        raise skillq.SkillError("BUSY", "Try later.", retryable=retryable)
    return skillq.current_job().attempt


@skillq.skill(name="steps")
def report_steps(count: int) -> None:
    for step in range(count):
        skillq.progress(step, count, f"step {step}")
        time.sleep(0.5)


@skillq.skill(name="spawn")
def spawn_daemon(pids: str) -> None:
    """Starts a daemon that would outlive a careless kill."""
    subprocess.run(["sh", "-c", f"setsid sleep 100 & echo $! {os.getpid()} > {pids}.tmp; mv {pids}.tmp {pids}"])
    time.sleep(100)


@skillq.skill(name="moody", timeout_s=1)
def fail_by_mode(mood: str = "", trace: str = "") -> str:
    """Fast enough to be batched, unless `mood` makes it crash or hang."""
    record_start(trace)
    if mood == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if mood == "hang":
        time.sleep(100)
    return mood


@skillq.skill
def kill_worker() -> None:
    time.sleep(0.3)
    next(process for process in psutil.Process().parents() if "worker" in process.cmdline()).kill()
    time.sleep(100)


def increment_or_fail(n: int = 0, fail: str = "", times: int = 10**9, trace: str = "", seconds: float = 0) -> dict:
    """Counts up. With `fail`, it raises that code for the first `times` jobs that share its trace."""
    record_start(trace)
    time.sleep(seconds)
    jobs = list(dict.fromkeys(line.split()[0] for line in Path(trace).read_text().splitlines())) if trace else []
    if fail and (not trace or jobs.index(skillq.current_job().id) < times):
        raise skillq.SkillError(fail, f"It failed on {n}.")
    return {"n": n + 1}


for options in ({"name": "work"}, {"name": "work.once", "at_most_once": True}, {"name": "work.asks", "confirm": True}):
    skillq.skill(**options)(increment_or_fail)


@skillq.skill(name="relay", calls=["relay", "work", "work.asks", "nap", "probe"])
def relay_call(name: str, given: Any = None, crash_unless: str = "") -> Any:
    data = skillq.call(name, given)
    if crash_unless and not os.path.exists(crash_unless):
        Path(crash_unless).touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return data


@skillq.skill(name="relay.red", domain="red", calls=["work"])
def relay_red(seconds: float) -> Any:
    time.sleep(seconds)
    return skillq.call("work")


@skillq.skill(calls=["nap.red"])
def relay_later(seconds: float) -> Any:
    time.sleep(seconds)
    return skillq.call("nap.red")
