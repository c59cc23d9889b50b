"""Memory outside the resident set, system interfaces, and the advice that errors give."""

import os
import sys
import tempfile

import pytest

from tests.harness import Cluster, container_profile

MAP_AND_RELEASE = """import mmap
region = mmap.mmap(-1, 512 << 20)
for offset in range(0, len(region), 8 << 20):
    region[offset : offset + (8 << 20)] = bytes(8 << 20)
    region.madvise(mmap.MADV_DONTNEED, offset, 8 << 20)"""
HIDDEN_MEMORY = {
    "released shared mapping": MAP_AND_RELEASE,
    "shared mapping filled by exited children": """import mmap
region = mmap.mmap(-1, 256 << 20)
for offset in range(0, len(region), 8 << 20):
    if os.fork() == 0:
        region[offset : offset + (8 << 20)] = bytes(8 << 20)
        os._exit(0)
    os.wait()""",
    "many small shared mappings": """import mmap
regions = [mmap.mmap(-1, 1 << 20) for _ in range(256)]
for region in regions:
    region.write(bytes(1 << 20))
    region.madvise(mmap.MADV_DONTNEED)""",
    "partly unmapped shared mappings": """import ctypes, mmap
regions = []
for _ in range(16):
    regions.append(region := mmap.mmap(-1, 16 << 20))
    for _ in range(16): region.write(bytes(1 << 20))
    time.sleep(0.05)
    address = ctypes.addressof(ctypes.c_char.from_buffer(region))
    ctypes.CDLL(None).munmap(ctypes.c_void_p(address + 4096), len(region) - 4096)""",
    "socket buffers": """import socket
for _ in range(3):
    if os.fork() == 0: break
pairs = [socket.socketpair() for _ in range(100)]
for pair in pairs:
    for end in pair: end.send(bytes(1 << 20), socket.MSG_DONTWAIT)
time.sleep(1)""",
}


@pytest.mark.parametrize("body", HIDDEN_MEMORY.values(), ids=HIDDEN_MEMORY)
def test_memory_outside_resident_set_counts_against_limit(run_in_sandbox, body):
    result = run_in_sandbox(f"{body}\ntime.sleep(0.1)", {"memory_mb": 96})
    assert (result.error and result.error.code) == "MEMORY_LIMIT", result


def test_sparse_shared_mapping_counts_only_what_was_written(run_in_sandbox):
    body = "import mmap\nregion = mmap.mmap(-1, 1 << 30)\nregion.write(bytes(8 << 20))\ntime.sleep(0.1)"
    assert run_in_sandbox(body, {"memory_mb": 96}).ok


def test_available_memory_is_the_memory_limit(run_in_sandbox):
    assert run_in_sandbox("import psutil\nreturn psutil.virtual_memory().total", {"memory_mb": 96}).data == 96 << 20


def test_joblib_starts_only_as_many_workers_as_fit_the_limits(run_in_sandbox):
    assert run_in_sandbox("import joblib\nreturn joblib.cpu_count()", {"memory_mb": 256}).data == 1


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("[open(os.devnull) for _ in range(600)]", "512 open files"),
        ("os.memfd_create('name')", "/dev/shm"),
        ("import psutil; psutil.net_if_addrs()", "only Unix, IPv4 and IPv6 sockets"),
        ("open('/sys/kernel')", "no /sys"),
    ],
)
def test_unavailable_system_interface_is_explained(run_in_sandbox, body, advice):
    assert advice in run_in_sandbox(body).error.message


def test_process_limit_error_names_the_setting(run_in_sandbox):
    body = "import threading\nfor _ in range(20): threading.Thread(target=time.sleep, args=[1]).start()"
    error = run_in_sandbox(body, {"processes": 2}).error
    assert error.code == "PROCESS_LIMIT"
    assert "`processes` under `limits`" in error.message


@pytest.mark.parametrize("statement", ["import core", "from core.util import X", "import util", "import Core"])
def test_missing_module_of_the_bundle_is_not_advised_as_dependency(shared_cluster, statement):
    files = {"scripts/main.py": statement, "lib/core/__init__.py": "", "lib/core/util.py": "X = 1"}
    error = shared_cluster.client.run_script(
        shared_cluster.add_skill("own-package", None, files=files), "main.py"
    ).error
    assert "lib/core" in error.message
    assert "dependencies" not in error.message


def test_process_substitution_fails_the_job_when_proc_is_masked(redis_server):
    scripts = {
        "substitution.sh": "cat <(echo text) 2>/dev/null; echo done",
        "redirection.sh": "while read -r line; do echo $line; done < <(echo text); echo done",
        "output.sh": "echo text | tee >(cat) >/dev/null; echo done",
        "streams.sh": "cat /dev/stdin > /dev/stdout; echo error > /dev/fd/2",
        "memory.py": "import os, psutil\nprint(os.path.exists('/proc/self'), psutil.virtual_memory().total >> 20)",
    }
    with tempfile.TemporaryDirectory() as home, Cluster(home, redis_server) as cluster:
        if os.geteuid() == 0:
            os.chown(home, container_profile.USER, container_profile.USER)
        cluster.add_skill("masked", None, files=scripts)
        cluster.start_worker(before=[sys.executable, container_profile.__file__, "--"], HOME=home)
        results = {name: cluster.client.run_script("masked", name, stdin="text\n") for name in scripts}

    has_proc = os.geteuid() != 0  # Only root can mask /proc.
    assert results.pop("memory.py").stdout == f"{has_proc} 512\n"
    streams = results.pop("streams.sh")
    assert (streams.stdout, streams.stderr) == ("text\n", "error\n")
    for result in results.values():
        if has_proc:
            assert "text" in result.stdout
        else:
            assert "process substitution" in result.error.message


# For each script: its source, and its stdout when it is run directly with "text\n" on stdin.
REDIRECTED_STREAM_SCRIPTS = {
    "pipe.sh": ("printf '1\\n2\\n' | wc -l /dev/stdin", "2 /dev/stdin\n"),
    "interpreter.sh": ("echo 5 | python3 -c \"print(open('/dev/fd/0').read())\"", "5\n\n"),
    "capture.sh": ("x=$(echo a > /dev/stdout); echo got=$x", "got=a\n"),
    "stderr.sh": ("echo b > /dev/stderr; x=$({ echo a > /dev/stderr; } 2>&1); echo got=$x", "got=a\n"),
    "status.sh": ("echo a | stat -L -c %F /dev/stdin", "fifo\n"),
    "relative.sh": ("cat /dev/stdin; cd /dev; echo a | cat stdin", "text\na\n"),
    "link.sh": ("cat /dev/stdin; ln -s /dev/stdin /tmp/link; echo a | cat /tmp/link", "text\na\n"),
}
INHERITED_STREAM_SCRIPTS = {
    "first_in_pipeline.sh": ("cat /dev/stdin | tr a-z A-Z", "TEXT\n"),
    "warning.sh": ("ls missing 2>/dev/null; x=$(echo b > /dev/stderr; echo a); echo $x | tee /dev/stderr", "a\n"),
    "top_level.py": ("open('/dev/stdout', 'w').write(open('/dev/stdin').read())", "text\n"),
}


def test_stream_paths_give_the_direct_result_or_fail_the_job_when_proc_is_masked(redis_server):
    scripts = REDIRECTED_STREAM_SCRIPTS | INHERITED_STREAM_SCRIPTS
    with tempfile.TemporaryDirectory() as home, Cluster(home, redis_server) as cluster:
        if os.geteuid() == 0:
            os.chown(home, container_profile.USER, container_profile.USER)
        cluster.add_skill("streams", None, files={name: source for name, (source, _) in scripts.items()})
        cluster.add_skill("computed", None, files={"main.sh": "directory=/dev; echo a | cat $directory/stdin"})
        cluster.start_worker(before=[sys.executable, container_profile.__file__, "--"], HOME=home)
        results = {name: cluster.client.run_script("streams", name, stdin="text\n") for name in scripts}
        results["computed"] = cluster.client.run_script("computed", "main.sh", stdin="text\n")

    has_proc = os.geteuid() != 0  # Only root can mask /proc.
    expected_stdout = {name: stdout for name, (_, stdout) in scripts.items()} | {"computed": "a\n"}
    for name, result in results.items():
        if has_proc or name in INHERITED_STREAM_SCRIPTS:
            assert (result.error, result.stdout) == (None, expected_stdout[name]), name
        else:
            assert (result.error and result.error.code) == "SANDBOX_UNAVAILABLE", name
            assert "/dev/stdin" in result.error.message
