import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

SKILLQ = [sys.executable, "-P", "-m", "skillq"]


def wait_until(condition, timeout=20, description=None, interval_s=0.02):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, (
            f"waited {timeout} s for {description() if callable(description) else description or condition}"
        )
        time.sleep(interval_s)
    return value


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def build_clean_environment(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("SKILLQ_", "CELERY_", "FLOWER_"))}
    return kept | {name: str(value) for name, value in variables.items()}


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Process:
    """A child process whose output goes to the file `log`."""

    def __init__(self, argv, log, **options):
        self.log_path = Path(log)
        with self.log_path.open("ab") as output:
            self.popen = subprocess.Popen(
                [*map(str, argv)], stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
            )
        self.pid = self.popen.pid
        self._handle = psutil.Process(self.pid)
        self._descendants = set()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def running(self):
        return self.popen.poll() is None

    def list_process_tree(self):
        """Return the process and its running descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._descendants.update(self._handle.children(recursive=True))
        self._descendants = set(filter(is_alive, self._descendants))
        return [self._handle, *self._descendants] if self.running else list(self._descendants)

    def memory_mb(self, measure="pss"):
        """Return the PSS of the process tree in MB; only anonymous memory if `measure` is "private"."""
        total = 0
        for process in self.list_process_tree():
            with contextlib.suppress(OSError, IndexError):  # It has just ended.
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += 1024 * int(rollup.partition("Pss:" if measure == "pss" else "Pss_Anon:")[2].split()[0])
        return total / 2**20

    def wait_for(self, text, timeout=60):
        wait_until(lambda: text in self.log or not self.running, timeout, lambda: f"{text!r} in:\n{self.log}")
        assert text in self.log, self.log
        return self

    def send(self, number):
        self.list_process_tree()
        self.popen.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self.popen.wait()

    def stop(self, signal_number=signal.SIGTERM, timeout=40):
        """Stop the process with `signal_number`, and assert that no descendant survives."""
        self.send(signal.SIGCONT)
        self.send(signal_number)
        try:
            self.popen.wait(timeout)
        finally:
            self.kill()
        wait_until(lambda: not self.list_process_tree(), 10, lambda: f"the end of {self.list_process_tree()}")


def read_start_records(trace):
    """Return (job id, attempt, pid, time) for each execution that tests/functions.py wrote to `trace`."""
    lines = Path(trace).read_text().splitlines() if Path(trace).exists() else []
    return [(job_id, int(attempt), int(pid), float(at)) for job_id, attempt, pid, at in map(str.split, lines)]


def build_skewed_clock_environment(offset):
    """Return environment variables that shift a process's wall clock by `offset`, such as "+1h"."""
    library = subprocess.check_output(["faketime", "-m", "-f", offset, "printenv", "LD_PRELOAD"], text=True).strip()
    return {
        "LD_PRELOAD": library,
        "FAKETIME": offset,
        "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        "PYTHONPATH": Path(__file__).parent / "skewed",
    }
