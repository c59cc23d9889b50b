"""The baseline: a tuned stock Celery app that runs sandboxed skills with one bubblewrap process per task."""

import json
import os
import subprocess
import sys
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from celery import Celery

SKILLS = Path(__file__).parent / "skills"
_CALL = "import json, sys; sys.path.insert(0, '/skill'); import run; print(json.dumps(run.run(**json.load(sys.stdin))))"


def make_app(url: str, **settings: Any) -> Celery:
    app = Celery("stock", broker=url, backend=url, set_as_current=False)
    app.conf.update(task_acks_late=True, worker_send_task_events=True, **settings)

    @app.task(name="add", shared=False)
    def add_numbers(a: int, b: int) -> int:
        return a + b

    @app.task(name="total", shared=False)
    def sum_numbers(numbers: list[int]) -> int:
        return sum(numbers)

    @app.task(name="echo", shared=False)
    def echo_records(records: list[Any]) -> list[Any]:
        return records

    @app.task(name="sleep", shared=False)
    def sleep_for(seconds: float) -> float:
        time.sleep(seconds)
        return seconds

    @app.task(name="sandboxed", shared=False)
    def run_sandboxed(skill: str, job_input: dict[str, Any]) -> Any:
        return json.loads(run_in_bubblewrap(skill, ["-c", _CALL], json.dumps(job_input)))

    @app.task(name="script", shared=False)
    def run_script(skill: str, argv: list[str], stdin: str) -> str:
        return run_in_bubblewrap(skill, argv, stdin)

    return app


def run_in_bubblewrap(skill: str, arguments: Sequence[str], stdin: str) -> str:
    """Run Python in bubblewrap and return its stdout. As in skillq, `site` is off and BLAS has one thread."""
    packages = sysconfig.get_path("purelib")
    mounted_paths = {"/usr", "/lib", "/lib64", sys.base_prefix, packages}
    argv = ["bwrap", "--unshare-all", "--die-with-parent", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/tmp"]
    argv += [word for path in sorted(mounted_paths) for word in ("--ro-bind-try", path, path)]
    argv += ["--ro-bind", str(SKILLS / skill), "/skill", os.path.realpath(sys.executable), "-S", *arguments]
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": packages, "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(
        argv, input=stdin, env=environment, capture_output=True, text=True, check=True, timeout=30
    ).stdout


if url := os.environ.get("STOCK_URL"):  # In a worker.
    app = make_app(url)
    app.conf.worker_proc_alive_timeout = 60  # With thousands of tasks, a child needs longer to start.
    for n in range(int(os.environ.get("STOCK_COPIES", 0))):
        app.task(name=f"copy{n}", shared=False)(run_in_bubblewrap)
