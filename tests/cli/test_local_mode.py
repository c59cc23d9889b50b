"""Without SKILLQ_URL, a local stack starts on first use, follows edits, and stops when it is idle."""

import concurrent.futures
import shutil
import subprocess

import psutil
import pytest

import skillq
from skillq.local.paths import LocalPaths
from tests.harness import SKILLQ, build_clean_environment, is_alive, wait_until, write_files, write_skill


@pytest.fixture
def project_directory(tmp_path, monkeypatch):
    project_directory = tmp_path / ("a long name, with spaces & 'marks' é " * 4) / ("x" * 100)
    project_directory.mkdir(parents=True)
    monkeypatch.chdir(project_directory)
    for name in ("SKILLQ_URL", "SKILLQ_LOCAL", "SKILLQ_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    yield project_directory
    run_cli("down")
    wait_until(lambda: not list_stack_processes(project_directory))
    assert not LocalPaths.for_project(project_directory).socket_directory.exists()


def run_cli(*arguments, **variables):
    return subprocess.run(
        [*SKILLQ, *arguments], env=build_clean_environment(**variables), capture_output=True, text=True
    )


def list_stack_processes(project_directory):
    """Return the processes whose working directory is in `project_directory`, except this one."""
    processes = [
        process
        for process in psutil.process_iter(["cwd"])
        if (process.info["cwd"] or "").startswith(str(project_directory))
    ]
    return [process for process in processes if process != psutil.Process() and is_alive(process)]


def test_concurrent_first_commands_start_one_private_stack(project_directory):
    assert run_cli("init").returncode == 0
    with concurrent.futures.ThreadPoolExecutor() as threads:
        runs = list(threads.map(lambda n: run_cli("run", "text.count", "-p", f"text={'a ' * n}"), range(1, 5)))
    assert [f'"words": {n}' in run.stdout for n, run in enumerate(runs, 1)] == [True] * 4
    assert sum("a local stack now runs" in run.stderr for run in runs) == 1
    (redis,) = [process for process in list_stack_processes(project_directory) if process.name() == "redis-server"]
    assert redis.net_connections("inet") == []
    assert (
        (project_directory / ".skillq").stat().st_mode & 0o077
        == LocalPaths.for_project(project_directory).socket_directory.stat().st_mode & 0o077
        == 0
    )


def test_local_mode_reports_unsupported_canary_and_enclosing_project(project_directory):
    write_files(project_directory.parent, {"skillq.toml": ""})
    write_skill(project_directory / "skills", "s")
    output = run_cli("publish", "--canary", "10")
    assert output.returncode == 1
    assert "No canary began" in output.stderr
    assert f"project in {project_directory.parent}." in output.stderr


def test_next_job_runs_edited_code(project_directory, capsys):
    function = "import skillq, helper\n@skillq.skill\ndef f(): return helper.VALUE"
    write_files(project_directory, {"skillq.toml": 'modules = ["mine"]', "mine.py": function, "helper.py": "VALUE = 1"})
    with skillq.Client() as client:
        for value in range(3):
            write_skill("skills", "s", f"def run(): return {value}", version="1")
            assert client.run("s").data == value
        assert client.run("f").data == 1
        write_files(project_directory, {"helper.py": "VALUE = 22"})
        assert client.run("f").data == 22
        write_skill("skills", "s", "def run(")
        write_files(project_directory, {"helper.py": "VALUE ="})
        assert [client.run(name).error.code for name in "sf"] == ["SKILL_NOT_FOUND"] * 2
        output = capsys.readouterr().err
        assert "run.py:1" in output
        assert "helper.py" in output
        write_files(project_directory, {"skillq.toml": "modules = ["})
        assert "skillq.toml" in client.run("f").error.message
        write_files(project_directory, {"skillq.toml": 'modules = ["mine"]', "helper.py": "VALUE = 333"})
        assert client.run("f").data == 333


def test_jobs_of_an_edited_function_are_not_left_waiting(project_directory):
    code = "import skillq\n@skillq.skill\ndef f({}): return 1"
    write_files(project_directory, {"skillq.toml": 'modules = ["mine"]', "mine.py": code.format("")})
    with skillq.Client() as client:
        job = client.submit("f", delay=3)
        write_files(project_directory, {"mine.py": code.format("n: int = 0")})
        assert job.result(30).data == 1
        job = client.submit("f", {"n": 1}, delay=3)
        write_files(project_directory, {"mine.py": code.format("")})
        assert job.result(30).error.code == "VERSION_UNAVAILABLE"


def test_jobs_outlive_the_stack(project_directory):
    write_skill("skills", "s", "import time\ndef run(): time.sleep(1)")
    with skillq.Client() as client:
        job = client.submit("s")
        wait_until(lambda: job.status() == "running")
        assert "Stopped" in run_cli("down").stdout
        wait_until(lambda: not list_stack_processes(project_directory), 2)
        assert (job.result().status, job.result().attempts) == ("success", 1)
        next(
            process for process in list_stack_processes(project_directory) if "skillq.local" in process.cmdline()
        ).kill()
        assert client.run("s").ok
        assert job.result().ok


def test_idle_stack_stops_only_after_its_jobs_finish(project_directory):
    write_files(project_directory, {"skillq.toml": "[local]\nidle_s = 0.5"})
    write_skill("skills", "s", "def run(): ...")
    job_id = run_cli("submit", "s", "--delay", "3s").stdout.strip()
    wait_until(lambda: not list_stack_processes(project_directory))
    assert '"status": "success"' in run_cli("jobs", "show", job_id, "--json").stdout


def test_removing_state_directory_starts_an_empty_stack(project_directory):
    write_skill("skills", "s")
    assert run_cli("run", "s").returncode == 0
    shutil.rmtree(project_directory / ".skillq")
    assert run_cli("jobs", "list", "--json").stdout == "[]\n"


def test_error_names_forbidden_local_mode_or_missing_redis(project_directory):
    assert "SKILLQ_LOCAL forbids" in run_cli("run", "s", SKILLQ_LOCAL=0).stderr
    assert not (project_directory / ".skillq").exists()
    assert "apt install redis-server" in run_cli("run", "s", PATH="/nowhere").stderr
