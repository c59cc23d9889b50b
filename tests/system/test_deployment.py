"""No Docker engine is needed: the compose file is resolved, and its commands run under its seccomp profile."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import yaml

import skillq
from skillq.loaders.skill_collection import load_collection
from tests.harness import SKILLQ, Process, build_clean_environment, container_profile, find_free_port, write_skill

ROOT = Path(__file__).parents[2]
LEDGER = ROOT / "skills/monthly_reconcile/samples/files/ledger.csv"
PROFILE = ROOT / "docker/seccomp.json"


@pytest.fixture(scope="module")
def services():
    environment = build_clean_environment(REDIS_PASSWORD="secret", FLOWER_BASIC_AUTH="a:b")
    return yaml.safe_load(subprocess.check_output(["docker-compose", "config"], cwd=ROOT, env=environment))["services"]


@pytest.fixture
def home():
    """A folder that the ordinary user owns."""
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:
            os.chown(directory, container_profile.USER, container_profile.USER)
        yield Path(directory)


def wrap_in_container_profile(argv, profile=PROFILE):
    return [sys.executable, container_profile.__file__, *(["--seccomp", profile] if profile else []), "--", *argv]


def test_the_compose_file_is_locked_down(services):
    for name, service in services.items():
        assert service["cap_drop"] == ["ALL"] and not {"privileged", "cap_add", "container_name"} & service.keys()
        assert ("ports" in service) == (name in ("flower", "serve"))
    assert all("127.0.0.1" in str(services[name]["ports"]) for name in ("flower", "serve"))
    assert "\nUSER skillq\n" in (ROOT / "Dockerfile").read_text()
    workers = [service for name, service in services.items() if name.startswith("worker-")]
    assert all("./docker/seccomp.json" in str(each["security_opt"]) for each in workers)
    domains = {skill.manifest.domain for skill in load_collection([ROOT / "skills"]).skills}
    assert {each["command"][2] for each in workers} == domains | {"default"}


def test_the_services_commands_work_as_an_ordinary_user_under_the_profile(services, home):
    redis_port, flower_port = find_free_port(), find_free_port()
    shutil.copytree(ROOT / "skills", home / "skills")
    write_skill(home / "skills", "scripts", None, files={"a.sh": "echo sh", "a.js": "console.log('js')"}, domain="code")
    roomy = "import os\ndef run():\n    open('f', 'wb').write(bytes(20 << 20))\n    os.mkdir('/tmp/shut', 0)"
    write_skill(home / "skills", "roomy", roomy, domain="code", limits={"disk_mb": 1000})
    url = services["publish"]["environment"]["SKILLQ_URL"].replace("redis:6379", f"127.0.0.1:{redis_port}")
    with contextlib.ExitStack() as stack:

        def start(name, *more):
            service = services[name]
            argv = [*([] if name == "redis" else SKILLQ), *service["command"], *more]
            environment = build_clean_environment(**service["environment"] | {"SKILLQ_URL": url, "HOME": home})
            environment["SKILLQ_FILES_URL"] = str(home / "files")
            process = Process(wrap_in_container_profile(argv), home / f"{name}.log", cwd=home, env=environment)
            stack.callback(process.stop)
            return process

        start("redis", "--port", redis_port, "--bind", "127.0.0.1").wait_for("Ready to accept")
        assert start("publish").popen.wait(60) == 0
        workers = [start(name).wait_for('"event": "ready"') for name in ("worker-code", "worker-data")]
        start("flower", "--address", "127.0.0.1", "--port", flower_port).wait_for("Connected to")
        start("serve", "--address", "127.0.0.1", "--port", find_free_port()).wait_for("skillq is at")
        assert all(each.uids().real != 0 for worker in workers for each in worker.list_process_tree())

        client = stack.enter_context(skillq.Client(url))
        assert client.run("roomy").files[0].size == 20 << 20
        assert client.run("data.profile", files={"a.csv": LEDGER}).data["rows"] == 21
        assert [client.run_script("scripts", name).stdout for name in ("a.sh", "a.js")] == ["sh\n", "js\n"]
        shut = (
            "import os; os.mkdir('d'); open('d/f', 'w').close(); os.chmod('d/f', 0); os.chmod('d', 0); os.chmod('.', 0)"
        )
        assert [file.name for file in client.run("python.run", {"code": shut}).files] == ["d/f"]
        for code, expected in {
            f"open({str(home / 'redis.log')!r})": "SKILL_ERROR",
            "open('/skill/run.py', 'w')": "ACCESS_DENIED",
            f"import socket; socket.create_connection(('127.0.0.1', {redis_port}))": "NETWORK_DENIED",
            "import os, time\nfor _ in range(50): os.fork() or time.sleep(9)": "PROCESS_LIMIT",
            "b'x' * (1100 << 20)": "MEMORY_LIMIT",
        }.items():
            assert client.run("python.run", {"code": code}).error.code == expected
        assert skillq.Client(url.replace(":secret@", "")).run("python.run").error.code == "UNAUTHORIZED"
        with pytest.raises(urllib.error.HTTPError, match="401") as refused:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{flower_port}")
        refused.value.close()


def test_init_writes_a_worker_service_for_each_domain(cluster):
    cluster.add_skill("local", domain="Legal.EU")
    cluster.client.publish(write_skill(cluster.directory / "elsewhere", "published", domain="billing"))
    assert cluster.run_cli("init", "--compose").returncode == 0
    written = subprocess.check_output(
        ["docker-compose", "config"], cwd=cluster.directory, env=build_clean_environment()
    )
    services = yaml.safe_load(written)["services"]
    domains = {each["command"][2] for name, each in services.items() if name.startswith("worker-")}
    assert domains == {"default", "legal.eu", "billing", "red", "blue"}  # The last two are those of functions.
    assert not any("build" in each for each in services.values())
    assert (cluster.directory / "docker/seccomp.json").read_bytes() == PROFILE.read_bytes()
    assert (cluster.directory / ".env").stat().st_mode & 0o077 == 0
    (cluster.directory / "docker-compose.yml").write_text("services: {worker-default: {}, worker-billing: {}}")
    assert "worker-legal.eu:" in cluster.run_cli("init", "--compose").stdout


def test_without_namespaces_doctor_gives_the_fix(home):
    profile = json.loads(PROFILE.read_text())
    for rule in profile["syscalls"]:
        rule["names"] = [name for name in rule["names"] if name != "mount"]
    (home / "profile.json").write_text(json.dumps(profile))
    argv = wrap_in_container_profile([*SKILLQ, "doctor"], home / "profile.json")
    done = subprocess.run(argv, cwd=home, env=build_clean_environment(), capture_output=True, text=True)
    assert done.returncode == 1 and "fix: Allow user namespaces" in done.stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_runs_skills_outside_the_checkout(tmp_path, way):
    source, project, pip = tmp_path / "source", tmp_path / "project", [sys.executable, "-m", "pip", "--quiet"]
    listed = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard", "-z"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    if way == "git":
        for words in ("init -q", "add .", "-c user.name=test -c user.email=test@example.com commit -qm test"):
            subprocess.run(["git", *words.split()], cwd=source, check=True)
        package = f"git+file://{source}"
    else:
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    install = [
        "--python",
        tmp_path / "venv/bin/python",
        "install",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        package,
    ]
    subprocess.run([*pip, *install], check=True)
    shutil.rmtree(source)
    project.mkdir()

    def run(*words):
        argv = [tmp_path / "venv/bin/skillq", *words]
        return subprocess.check_output(argv, cwd=project, env=build_clean_environment(), text=True)

    try:
        run("init")
        assert json.loads(run("run", "text.count", "-p", "text=a b"))["words"] == 2
        assert json.loads(run("run", "data.profile", "--file", LEDGER))["rows"] == 21
    finally:
        run("down")


def test_the_demo_runs():
    shown = subprocess.check_output([ROOT / "scripts/demo"], text=True)
    assert "18 matched, 1 different" in shown and '"EXAMPLE RENT": 9600.0' in shown
