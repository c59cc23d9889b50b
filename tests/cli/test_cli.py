"""The command line: output formats, exit codes and error messages."""

import json
import os
import pty
import signal
import subprocess

import pytest

from tests.harness import SKILLQ, find_free_port, wait_until, write_files, write_skill


def test_run_prints_only_data_by_default_and_the_whole_result_with_json(shared_cluster):
    assert shared_cluster.run_cli("run", "add", "-p", "a=2", "-p", "b=3").stdout == "5\n"
    write_files(shared_cluster.directory, {"in.json": b'\xef\xbb\xbf{"a": 2, "b": 9}\r\n'})
    completed = shared_cluster.run_cli("run", "add", "--input", "@in.json", "-p", "b=1", "--json")
    assert (completed.returncode, json.loads(completed.stdout)["data"], completed.stderr) == (0, 3, "")


def test_run_maps_a_path_parameter_to_its_sent_file_and_suggests_sending_an_unsent_one(shared_cluster, tmp_path):
    name = shared_cluster.add_skill("reads.file", "def run(file): return open(file).read()")
    path = tmp_path / "a b.txt"
    path.write_text("hi")
    assert shared_cluster.run_cli("run", name, "-p", f"file={path}", "--file", path).stdout.strip(' "\n') == "hi"
    assert f"add --file '{path}'" in shared_cluster.run_cli("run", name, "-p", f"file={path}").stderr


def test_run_sends_and_saves_files(shared_cluster, tmp_path):
    write_files(tmp_path, {"in/a b.txt": "x", "c.txt": "y"})
    code = "code=open('o', 'w').write(open('in/a b.txt').read() + open('c.txt').read())"
    completed = shared_cluster.run_cli(
        "run",
        "python.run",
        "-p",
        code,
        "--file",
        tmp_path / "in",
        "--file",
        tmp_path / "c.txt",
        "--out",
        tmp_path / "out",
    )
    assert completed.returncode == 0
    assert (tmp_path / "out/o").read_text() == "xy"


def test_non_ascii_arguments_and_file_names_are_utf8_in_an_ascii_locale(shared_cluster, tmp_path):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    write_files(tmp_path, {"in/输入.csv": "x"})
    name = shared_cluster.add_skill(
        "lists.files", "import glob\ndef run(): return glob.glob('**/*.csv', recursive=True)"
    )
    for path, expected_name in ((tmp_path / "in/输入.csv", "输入.csv"), (tmp_path / "in", "in/输入.csv")):
        completed = shared_cluster.run_cli("run", name, "--file", path, **ascii_locale)
        assert json.loads(completed.stdout) == [expected_name]
    assert json.loads(shared_cluster.run_cli("run", "echo", "-p", "value=é中", **ascii_locale).stdout) == "é中"


@pytest.mark.parametrize(
    ("argv", "exit_code", "expected_message"),
    [
        (["run", "ehco"], 1, 'SKILL_NOT_FOUND: No skill is named "ehco". Did you mean "echo"?'),
        (["run", "add", "-p", "a=x", "-p", "c=1"], 1, "Invalid input for add:\n  c: unknown field"),
        (["run", "add", "--input", "{"], 1, "INVALID_INPUT: --input cannot be read"),
        (["run", "add", "--input", "@missing"], 1, "missing: No such file"),
        (["run", "echo", "--file", "missing"], 1, "Cannot read missing"),
        (["run", "nap", "-p", "seconds=1", "--timeout", "0.1"], 1, "skillq jobs follow"),
        (["run", "add", "-p", "a"], 2, "KEY=VALUE"),
        (["submit", "add", "--delay", "soon"], 2, "not a duration"),
        (["jobs", "show", "0"], 1, "JOB_NOT_FOUND"),
        (["jobs", "list", "--status", "done"], 1, "not a status"),
        (["jobs", "cancel"], 2, "either ids"),
        (["jobs", "purge"], 2, "--yes"),
        (["publish", "missing"], 1, "or file missing"),
        (["worker", "--domain", "a b"], 2, "cannot name a domain"),
        (["up"], 2, "SKILLQ_URL is set"),
        (["job"], 2, 'Did you mean "jobs"'),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_invalid_command_prints_a_message_and_exits_with_its_code(shared_cluster, argv, exit_code, expected_message):
    completed = shared_cluster.run_cli(*argv)
    assert (completed.returncode, completed.stdout) == (exit_code, "")
    assert expected_message in completed.stderr
    assert "Traceback" not in completed.stderr


@pytest.mark.parametrize("argv", [["run", "a"], ["submit", "a"], ["jobs", "list"], ["skills", "list"]])
def test_error_is_printed_as_json_with_the_json_option(shared_cluster, argv):
    completed = shared_cluster.run_cli(*argv, "--json", SKILLQ_URL=f"redis://127.0.0.1:{find_free_port()}")
    assert (completed.returncode, json.loads(completed.stdout)["error"]["code"]) == (1, "UNAVAILABLE")


def test_run_escapes_control_characters_in_skill_output(shared_cluster):
    completed = shared_cluster.run_cli("run", "python.run", "-p", r"code=print('\x1b[2J'); '\x9b'")
    assert (completed.stderr, json.loads(completed.stdout)) == ("\\u001b[2J\n", {"result": "\x9b"})
    assert completed.stdout.isascii()


def test_ctrl_c_cancels_the_job(shared_cluster):
    process = shared_cluster.start_command("run", "nap.other", "-p", "seconds=99")
    (job,) = wait_until(lambda: shared_cluster.client.jobs(status="running", skill="nap.other"))
    process.send(signal.SIGINT)
    assert process.popen.wait(9) == 130
    assert shared_cluster.client.job(job.job_id).status() == "cancelled"


def test_run_prints_the_fix_when_no_worker_serves_the_domain(cluster):
    cluster.start_command("run", cluster.add_skill("s", domain="red")).wait_for("skillq worker --domain red")


def test_map_continues_after_an_invalid_line(shared_cluster):
    completed = shared_cluster.run_cli("map", "add", stdin='\ufeff{"a": 1}\r\n\r\n  \n{"a": \n{"a": "x"}\n{"a": 4}')
    results = [json.loads(line) for line in completed.stdout.splitlines()]
    assert [result["data"] for result in results] == [2, None, None, 5]
    assert "Line 4" in results[1]["error"]["message"]
    assert (completed.returncode, completed.stderr) == (1, "4 lines: 2 succeeded, 2 failed.\n")
    assert "holds an array" in shared_cluster.run_cli("map", "add", stdin='[\n{"a": 1}\n]').stderr


def test_map_prints_each_result_before_the_next_line_arrives(shared_cluster):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*SKILLQ, "map", "add"], env=shared_cluster.environment, bufsize=0, **pipes) as process:
        for number in range(3):
            process.stdin.write(b'{"a": %d}\n' % number)
            assert json.loads(process.stdout.readline())["data"] == number + 1


def test_map_shows_a_progress_bar_on_a_terminal(shared_cluster, tmp_path):
    write_files(tmp_path, {"in": '{"a": 1}\n' * 30})
    pty_master, pty_slave = pty.openpty()
    argv = [*SKILLQ, "map", "add", tmp_path / "in"]
    stdout = subprocess.check_output(argv, env=shared_cluster.environment | {"TERM": "xterm"}, stderr=pty_slave)
    assert len(stdout.splitlines()) == 30
    assert b"30/30" in os.read(pty_master, 1 << 16)
    os.close(pty_master)
    os.close(pty_slave)


def test_jobs_subcommands_decide_cancel_retry_purge_and_schedule_jobs(cluster):
    def run_json_command(*argv):
        return json.loads(cluster.run_cli(*argv, "--json").stdout)

    cluster.start_worker()
    waiting_ids = [cluster.run_cli("submit", "nap.confirmed", "-p", "tag=7").stdout.strip() for _ in range(4)]
    assert waiting_ids[0] in cluster.run_cli("jobs", "list", "--status", "waiting").stdout
    run_json_command("jobs", "approve", waiting_ids[0])
    assert run_json_command("jobs", "follow", waiting_ids[0])["data"]["tag"] == "7"
    run_json_command("jobs", "reject", waiting_ids[1], "--by", "ops")
    details = run_json_command("jobs", "show", waiting_ids[1])
    assert (details["input"], details["decided_by"], details["error"]["code"]) == ({"tag": "7"}, "ops", "REJECTED")
    assert "REJECTED: ops rejected" in cluster.run_cli("jobs", "show", waiting_ids[1]).stderr
    assert {
        outcome["job_id"] for outcome in run_json_command("jobs", "cancel", "--skill", "nap.confirmed", "--yes")
    } == set(waiting_ids[2:])
    failed_id = run_json_command("run", "wrong_type")["job_id"]
    (retried,) = run_json_command("jobs", "retry", "--since", "1h")
    assert retried["retry_of"] == failed_id
    assert run_json_command("jobs", "follow", retried["job_id"])["status"] == "error"
    assert run_json_command("jobs", "purge", "--yes") == {"deleted": 6}
    assert run_json_command("jobs", "list") == []

    assert run_json_command("jobs", "schedule", "add", "-p", "a=1", "--cron", "0 0 1 1 *")["name"] == "add"
    assert (
        run_json_command("jobs", "schedule", "add", "-p", "a=1", "--cron", "0 0 2 1 *")["error"]["code"] == "CONFLICT"
    )
    assert "0 0 1 1 *" in cluster.run_cli("jobs", "schedules").stdout
    assert run_json_command("jobs", "unschedule", "add") == {"removed": "add"}
    assert run_json_command("jobs", "schedules") == []


def test_publish_with_an_invalid_skill_publishes_the_others_and_exits_1(cluster):
    write_skill(cluster.directory / "skills", "sound", tags=["Good"])
    write_skill(cluster.directory / "skills", "broken", "def run(")
    completed = cluster.run_cli("publish", "skills")
    assert completed.returncode == 1
    assert "refused: skills/broken/run.py:1" in completed.stderr
    assert [
        skill["name"] for skill in json.loads(cluster.run_cli("skills", "list", "--tag", "good", "--json").stdout)
    ] == ["sound"]
    assert "a      integer  required" in cluster.run_cli("skills", "show", "add").stdout
    assert cluster.run_cli("skills", "remove", "sound").returncode == 0
    assert cluster.client.run("sound").error.code == "SKILL_NOT_FOUND"


def test_doctor_reports_missing_workers_and_programs_with_their_fixes(cluster):
    cluster.add_skill("s", domain="red")
    healthy = cluster.run_cli("doctor")
    assert healthy.returncode == 0
    assert "fix: skillq worker --domain red" in healthy.stdout
    assert "ok       sandbox" in healthy.stdout
    without_programs = cluster.run_cli("doctor", SKILLQ_URL="", PATH="/nowhere")
    assert without_programs.returncode == 1
    assert "apt install redis-server" in without_programs.stdout
    assert "apt install bubblewrap" in without_programs.stdout
