import os
import socket
import time

import psutil
import pytest

from tests.harness import is_alive, wait_until, write_skill

HOLD_MEMORY = "import time; held = b'x' * (60 << 20); time.sleep(5)"
LIMIT_VIOLATIONS = {
    "sleep": ("time.sleep(9)", {"timeout_s": 0.3}, "TIMEOUT"),
    "ignored signals": (
        "import signal\nsignal.signal(15, signal.SIG_IGN)\nos.kill(os.getpid(), 19)",
        {"timeout_s": 0.3},
        "TIMEOUT",
    ),
    "closed streams": ("os.closerange(0, 9)\ntime.sleep(9)", {"timeout_s": 0.3}, "TIMEOUT"),
    "busy loop": ("while True: pass", {"cpu_s": 0.3}, "CPU_LIMIT"),
    "busy loop in short children": (
        "while True: subprocess.run([sys.executable, '-c', 'sum(range(10**6))'])",
        {"cpu_s": 0.5},
        "CPU_LIMIT",
    ),
    "one allocation": ("return len(b'x' * (200 << 20))", {"memory_mb": 64}, "MEMORY_LIMIT"),
    "huge allocation": ("bytearray(1 << 40)", {"memory_mb": 64}, "MEMORY_LIMIT"),
    "children, each below the limit": (
        f"[p.wait() for p in [subprocess.Popen([sys.executable, '-c', {HOLD_MEMORY!r}]) for _ in range(4)]]",
        {"memory_mb": 128},
        "MEMORY_LIMIT",
    ),
    "numpy": ("import numpy\nreturn float(numpy.ones(40_000_000).sum())", {"memory_mb": 128}, "MEMORY_LIMIT"),
    "forks": ("for _ in range(100): os.fork() or time.sleep(9)", {"processes": 8}, "PROCESS_LIMIT"),
    "forks, error suppressed": (
        "try:\n  for _ in range(100): os.fork() or time.sleep(9)\nexcept OSError:\n  return 'fine'",
        {"processes": 8},
        "PROCESS_LIMIT",
    ),
    "threads": (
        "import threading\nfor _ in range(100): threading.Thread(target=time.sleep, args=[9]).start()",
        {"processes": 8},
        "PROCESS_LIMIT",
    ),
    "large file": ("open('f', 'wb').write(bytes(3 << 20))", {"disk_mb": 2}, "DISK_LIMIT"),
    "tmp and shm together": (
        "for d in ('/tmp', '/dev/shm'): open(d + '/f', 'wb').write(bytes(3 << 19))",
        {"disk_mb": 2},
        "DISK_LIMIT",
    ),
    "full disk, error suppressed": ("os.system('head -c 3000000 /dev/zero > f')", {"disk_mb": 2}, "DISK_LIMIT"),
    "inodes": ("for n in range(30000): open(f'/tmp/{n}', 'w').close()", {}, "DISK_LIMIT"),
    "sparse file": ("open('f', 'wb').truncate(1 << 40)", {}, "DISK_LIMIT"),
    "stdout": ("while True: print('x' * 999)", {"output_mb": 1}, "OUTPUT_LIMIT"),
    "stderr of a child": ("os.system('yes >&2')", {"output_mb": 1}, "OUTPUT_LIMIT"),
    "return value": ("return 'x' * (2 << 20)", {"output_mb": 1}, "OUTPUT_LIMIT"),
    "many files": ("for n in range(1001): open(str(n), 'w').close()", {}, "OUTPUT_LIMIT"),
    "hard links": (
        "open('f', 'wb').write(bytes(9 << 20))\nfor n in range(20): os.link('f', str(n))",
        {},
        "OUTPUT_LIMIT",
    ),
}


@pytest.mark.parametrize(("body", "limits", "code"), LIMIT_VIOLATIONS.values(), ids=LIMIT_VIOLATIONS)
def test_exceeded_limit_fails_job_with_its_error_code(run_in_sandbox, body, limits, code):
    result = run_in_sandbox(body, limits)
    assert (result.status, result.error and result.error.code) == ("error", code), result
    assert result.error.retryable == (code == "TIMEOUT")


def test_late_kill_request_does_not_affect_next_execution(shared_cluster):
    code = "import os\ndef run(flood): os.write(1, bytes(2000 * flood)); return 1"
    results = shared_cluster.client.map(
        shared_cluster.add_skill("output-flood", code, limits={"output_mb": 0.001}), [{"flood": 1}, {"flood": 0}] * 500
    )
    assert [result.data or result.error.code for result in results] == ["OUTPUT_LIMIT", 1] * 500


def test_limit_violation_names_limit_and_keeps_stdout(run_in_sandbox):
    result = run_in_sandbox("print('so far')\ntime.sleep(9)", {"timeout_s": 0.3})
    assert result.error.message.endswith("ran for more than 0.3 s.")
    assert result.stdout == "so far\n"


def test_shared_memory_is_counted_once(run_in_sandbox):
    body = """held = b'x' * (80 << 20)
for _ in range(3): os.fork() or (time.sleep(0.3), os._exit(0))
for _ in range(200): subprocess.run(['true'])
return len(held)"""
    assert run_in_sandbox(body, {"memory_mb": 128}).data == 80 << 20


def test_input_files_count_against_the_disk(run_in_sandbox):
    assert run_in_sandbox("pass", {"disk_mb": 1}, files={"big": bytes(2 << 20)}).error.code == "DISK_LIMIT"


def test_connection_to_host_loopback_is_denied(run_in_sandbox):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = run_in_sandbox(f"import urllib.request\nurllib.request.urlopen('http://127.0.0.1:{port}', timeout=2)")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert result.error.code == "NETWORK_DENIED"


def test_connection_to_host_abstract_socket_fails(run_in_sandbox):
    name = f"\0skillq-test-{os.getpid()}"
    with socket.create_server(name, family=socket.AF_UNIX):
        assert run_in_sandbox(f"import socket\nreturn socket.socket(socket.AF_UNIX).connect_ex({name!r})").data != 0


def test_host_files_and_environment_are_absent(run_in_sandbox, shared_cluster):
    paths = [
        str(shared_cluster.directory),
        __file__,
        "/etc/shadow",
        "/proc/1",
        "/proc/sys/kernel",
        "/sys",
        "/var/lib",
        "/var/log",
        "/run",
        os.path.expanduser("~/.bashrc"),
    ]
    result = run_in_sandbox(f"return [[p for p in {paths!r} if os.path.exists(p)], dict(os.environ), os.getuid()]")
    visible_paths, environment, uid = result.data
    assert visible_paths == []
    assert uid != 0
    assert "do-not-leak" not in str(environment)
    assert not any(name.startswith("SKILLQ") for name in environment)


def test_job_process_has_only_standard_streams_and_channel_open(run_in_sandbox):
    assert run_in_sandbox("return [fd for fd in range(200) if os.path.exists(fd)]").data == [0, 1, 2, 3]


@pytest.mark.parametrize("path", ["/skill/run.py", "/skill/new", "/usr/new", "/etc/passwd", "/new"])
def test_writing_outside_the_working_directory_is_denied(run_in_sandbox, path):
    assert run_in_sandbox(f"open({path!r}, 'w')").error.code == "ACCESS_DENIED"


def test_privileged_system_calls_fail(run_in_sandbox):
    body = """import ctypes, fcntl, resource
libc = ctypes.CDLL(None)
def fails(act):
    try: return act() == -1
    except (OSError, ValueError): return True
return [fails(act) for act in (
    lambda: libc.umount2(b'/job', 2), lambda: libc.unshare(0x10000000), lambda: libc.unshare(0x40000000),
    lambda: libc.ptrace(16, 1, 0, 0), lambda: libc.shmget(1, 4096, 0o1600), lambda: os.memfd_create('m'),
    lambda: os.chroot('/tmp'), lambda: resource.prlimit(1, resource.RLIMIT_NOFILE, (1, 1)),
    lambda: os.setpriority(os.PRIO_PROCESS, 1, 19), lambda: fcntl.lockf(open(os.__file__), fcntl.LOCK_EX),
    lambda: resource.setrlimit(resource.RLIMIT_NPROC, (9999, 9999)))]"""
    assert run_in_sandbox(body).data == [True] * 11


def test_signals_from_job_do_not_terminate_init_process(run_in_sandbox):
    assert run_in_sandbox("for n in (2, 9, 15, 19): os.kill(1, n)\ntime.sleep(0.05)\nreturn 1").data == 1


def test_no_state_persists_between_executions(shared_cluster):
    code = """
        import json, os, random
        import numpy.random
        def run():
            seen = [hasattr(json, "mark"), "MARK" in os.environ, *(os.listdir(d) for d in (".", "/tmp", "/dev/shm"))]
            json.mark = os.environ["MARK"] = "x"
            for directory in ("/tmp", "/dev/shm", "."):
                open(directory + "/mark", "w").close()
            return {"seen": seen, "draws": [random.random(), numpy.random.random()]}
    """
    results = [result.data for result in shared_cluster.client.map(shared_cluster.add_skill("marker", code), [{}] * 6)]
    assert [data["seen"] for data in results] == [[False, False, [], [], []]] * 6
    assert len({draw for data in results for draw in data["draws"]}) == 12


def list_sleep_processes(worker):
    return [process for process in worker.list_process_tree() if is_sleep_process(process)]


def is_sleep_process(process):
    try:
        return process.cmdline() == ["sleep", "77"]
    except psutil.NoSuchProcess:
        return False


def test_background_processes_are_killed_when_job_ends(run_in_sandbox, shared_cluster):
    assert run_in_sandbox("os.system('setsid sleep 77 &')\ntime.sleep(0.1)").ok
    assert list_sleep_processes(shared_cluster.main_worker) == []


def test_cancel_kills_whole_process_tree(shared_cluster):
    job = shared_cluster.client.submit(
        shared_cluster.add_skill("tree", "import os\ndef run(): os.system('setsid sleep 77 & sleep 77')")
    )
    wait_until(lambda: len(list_sleep_processes(shared_cluster.main_worker)) == 2)
    assert job.cancel()
    wait_until(lambda: not list_sleep_processes(shared_cluster.main_worker), 1)


def test_new_and_changed_files_are_returned(run_in_sandbox, client, tmp_path):
    body = "open('in/b', 'a').write('!')\nos.mkdir('é')\nsys.kept = open('é/c', 'w')\nsys.kept.write(open('a').read())"
    result = run_in_sandbox(body, files={"a": b"one", "in/b": "two"})
    assert [(file.name, file.size) for file in result.files] == [("in/b", 4), ("é/c", 3)]
    assert result.files[1]["sha256"] == "7692c3ad3540bb803c020b3aee66cd8887123234ea0c6e7143c0add73ff431ed"
    assert client.job(result.job_id).read_file("in/b") == b"two!"
    client.job(result.job_id).save_files(tmp_path)
    assert (tmp_path / "é/c").read_text() == "one"


def test_links_and_pipes_are_not_followed(run_in_sandbox, client):
    body = """os.symlink('/etc/hostname', 'file'); os.symlink('/etc', 'directory'); os.mkfifo('pipe')
os.mkdir('shut'); open('shut/f', 'w').write('x'); os.chmod('shut/f', 0); os.chmod('shut', 0)
open(b'\\xff', 'w').close()"""
    assert [file.name for file in run_in_sandbox(body).files] == ["shut/f", "\\xff"]


@pytest.mark.parametrize(
    ("body", "code", "message_fragment"),
    [
        ("1 / 0", "SKILL_ERROR", "ZeroDivisionError: division by zero"),
        ("raise skillq.SkillError('EMPTY', 'No text')", "EMPTY", "No text"),
        ("raise skillq.SkillError('free text!', 'x')", "SKILL_ERROR", "free text!: x"),
        ("sys.exit(3)", "SKILL_ERROR", "SystemExit: 3"),
        ("os._exit(3)", "SKILL_ERROR", "exited with code 3"),
        ("import ctypes; ctypes.string_at(0)", "SKILL_ERROR", "signal 11"),
        ("input()", "SKILL_ERROR", "EOFError"),
        ("return {1, 2}", "INVALID_OUTPUT", "type set is not JSON"),
        ("return float('nan')", "INVALID_OUTPUT", "NaN"),
        ("return '\\ud800'", "INVALID_OUTPUT", "not valid Unicode"),
        ("return json.loads('[' * 100 + ']' * 100)", "INVALID_OUTPUT", "64 levels"),
        ('os.write(3, b\'D1,"status":"x"\\n\'); os._exit(0)', "INVALID_OUTPUT", "cannot be read"),
        ("os.write(3, b'E[]\\n'); os._exit(0)", "INVALID_OUTPUT", "something other"),
        ("return {'status': 'fail', 'code': 'NO_ROWS', 'message': 'none'}", "NO_ROWS", "none"),
        ("return {'status': 'error', 'error': {'code': 'BAD', 'message': 'm'}}", "BAD", "m"),
        ("return {'status': 'timeout', 'error': 'slow'}", "TIMEOUT", "slow"),
    ],
    ids=lambda value: value[:30],
)
def test_failure_is_reported_with_code_and_message(run_in_sandbox, body, code, message_fragment):
    error = run_in_sandbox(body).error
    assert error.code == code
    assert message_fragment in error.message


def test_traceback_has_only_frames_of_the_skill(run_in_sandbox):
    assert run_in_sandbox("1 / 0").error.details["traceback"] == ["/skill/run.py:4 in run"]


def test_status_envelope_is_unwrapped_unless_schema_declares_status(run_in_sandbox):
    assert run_in_sandbox("return {'status': 'success', 'data': [1]}").data == [1]
    assert run_in_sandbox("return {'status': 'error', 'rows': 1}").data == {"status": "error", "rows": 1}
    schema = {"output": {"properties": {"status": {}, "code": {}}}}
    assert run_in_sandbox("return {'status': 'error', 'code': 5}", schema=schema).data == {"status": "error", "code": 5}


def test_output_that_violates_schema_is_invalid_output(run_in_sandbox):
    error = run_in_sandbox("return {'n': 'x'}", schema={"output": {"properties": {"n": {"type": "integer"}}}}).error
    assert (error.code, error.details["problems"][0]["path"]) == ("INVALID_OUTPUT", "n")


def test_common_values_can_be_returned(run_in_sandbox):
    body = "import datetime, decimal, uuid\nreturn [decimal.Decimal('1.10'), datetime.date(2030, 1, 2), uuid.UUID(int=1), 10**30]"
    assert run_in_sandbox(body).data == ["1.10", "2030-01-02", "00000000-0000-0000-0000-000000000001", 10**30]


def test_async_run_can_import_sibling_module_and_read_current_job(shared_cluster):
    code = "import skillq, helper\nasync def run(): return [helper.X, skillq.current_job().context, skillq.current_job().config]"
    shared_cluster.add_skill("probe.folder", code, files={"helper.py": "X = 1"})
    assert shared_cluster.client.run("probe.folder", context={"user": "42"}).data == [
        1,
        {"user": "42"},
        {"colour": "red"},
    ]


def test_multiprocessing_works(run_in_sandbox):
    assert run_in_sandbox(
        "import multiprocessing\nwith multiprocessing.Pool(2) as pool: return pool.map(abs, [-1, -2])"
    ).data == [1, 2]


def test_skill_can_pass_descriptors_while_many_sandboxes_are_idle(cluster):
    code = "import socket\ndef run(): return socket.send_fds((ends := socket.socketpair())[0], [b'.'], [1])"
    for index in range(120):
        write_skill(cluster.directory / "skills", f"s{index}", code)
    cluster.client.publish(cluster.directory / "skills")
    cluster.start_worker(slots=1)
    assert [cluster.client.run(f"s{index}").data for index in range(120)] == [1] * 120


def test_a_killed_fork_server_is_replaced(cluster, request):
    cluster.add_skill("wait", "import time\ndef run(seconds=0): time.sleep(seconds)")
    worker = cluster.start_worker(slots=1)

    def kill_server():
        bwrap = next(process for process in worker.list_process_tree() if process.name() == "bwrap")
        bwrap.suspend()  # On a busy machine, it outlives the server for a while.
        request.addfinalizer(lambda: is_alive(bwrap) and bwrap.resume())
        bwrap.children()[0].kill()

    assert cluster.client.run("wait").ok
    kill_server()
    time.sleep(0.2)
    result = cluster.client.run("wait")
    assert (result.status, result.attempts) == ("success", 1)
    job = cluster.client.submit("wait", {"seconds": 1})
    wait_until(lambda: job.status() == "running")
    time.sleep(0.2)
    kill_server()
    assert (job.result().status, job.result().attempts) == ("success", 2)


def test_job_fails_without_running_when_bubblewrap_is_missing(cluster, tmp_path):
    cluster.add_skill("touch", f"def run(): open({str(tmp_path / 'ran')!r}, 'w')")
    cluster.write_config("[retention]\nunserved_s = 1")
    cluster.start_worker(PATH="/nowhere")
    error = cluster.client.run("touch").error
    assert error.code == "SANDBOX_UNAVAILABLE"
    assert "apt install bubblewrap" in error.message
    assert not (tmp_path / "ran").exists()


def test_limits_above_the_ceiling_need_a_grant(cluster):
    cluster.write_config("[ceiling]\ntimeout_s = 0.3\n[grants.granted]\nlimits = {timeout_s = 5}")
    for name in ("ungranted", "granted"):
        cluster.add_skill(name, "import time\ndef run(): time.sleep(0.6)", limits={"timeout_s": 5})
    cluster.start_worker()
    assert cluster.client.run("ungranted").error.details == {"timeout_s": 0.3}
    assert cluster.client.run("granted").ok
