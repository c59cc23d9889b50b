"""Installation of a skill's dependencies, by uv, from a directory of packages that these tests build."""

import io
import tarfile
import zipfile

import pytest

from skillq.loaders.skill_collection import load_collection
from tests.harness import wait_until, write_skill

# The fork server is PID 1, so IN_SERVER tells whether the module was preloaded.
MODULE = "import os\nVERSION, IN_SERVER = {!r}, os.getpid() == 1\n"
REPORT_VERSION = "import tiny\ndef run(): return [tiny.VERSION, tiny.IN_SERVER]"


def build_wheel(name, version):
    content = io.BytesIO()
    info_directory = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{name}.py", MODULE.format(version))
        archive.writestr(f"{info_directory}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        archive.writestr(f"{info_directory}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info_directory}/RECORD", "")
    return f"{name}-{version}-py3-none-any.whl", content.getvalue()


@pytest.fixture
def start_worker(cluster, tmp_path):
    (index := tmp_path / "index").mkdir()
    for name, content in (build_wheel("tiny", "1.0"), build_wheel("tiny", "2.0")):
        (index / name).write_bytes(content)
    name, content = build_wheel("built", "1.0")
    backend = f"import time\ndef build_wheel(directory, *_, **__):\n time.sleep(1); open({str(tmp_path / 'ran')!r}, 'w'); open(directory + '/{name}', 'wb').write({content!r}); return {name!r}"
    project = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n[project]\nname = "built"\nversion = "1.0"'
    with tarfile.open(index / "built-1.0.tar.gz", "w:gz") as archive:
        for name, text in {"backend.py": backend, "pyproject.toml": project}.items():
            entry = tarfile.TarInfo(f"built-1.0/{name}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    (tmp_path / "uv.toml").write_text(f'no-index = true\nfind-links = ["{index}"]\ncache-dir = "{tmp_path}/uv"')

    def start_worker(toml=""):
        cluster.write_config(f'[dependencies]\ncache = "{tmp_path}/cache"\n{toml}')
        return cluster.start_worker(UV_CONFIG_FILE=tmp_path / "uv.toml", UV_OFFLINE=1)

    return start_worker


def test_every_declaration_format_is_installed_once_and_in_advance(cluster, start_worker):
    script = "import tiny\nprint(tiny.VERSION)"
    inline_metadata = '# /// script\n# dependencies = ["tiny<2"]\n# ///\n'
    cluster.add_skill("front-matter", REPORT_VERSION, dependencies=["tiny<2"])
    cluster.add_skill(
        "listed",
        None,
        files={
            "a.py": script,
            "a.sh": "python3 a.py",
            "requirements.txt": b"\xef\xbb\xbf# pinned\r\ntiny  # any\r\n-e .\r\n",
        },
    )
    cluster.add_skill(
        "inline", None, files={"old.py": inline_metadata + script, "new.py": inline_metadata.replace("<2", "") + script}
    )
    workers = [start_worker(), start_worker()]
    wait_until(lambda: "".join(worker.log for worker in workers).count("event=installed") == 2)
    assert cluster.client.run("front-matter").data == ["1.0", False]
    calls = [("listed", "a.py"), ("listed", "a.sh"), ("inline", "old.py"), ("inline", "new.py")]
    assert [cluster.client.run_script(*call).stdout for call in calls] == ["2.0\n", "2.0\n", "1.0\n", "2.0\n"]
    assert "".join(worker.log for worker in workers).count("event=installed") == 2
    assert cluster.client.run(cluster.add_skill("undeclared", REPORT_VERSION)).error.code == "MISSING_DEPENDENCY"


def test_granted_dependencies_are_preloaded_and_override_declared_ones(cluster, start_worker):
    start_worker('[grants."s*"]\ndependencies = ["tiny==1.0"]')
    assert cluster.client.run(cluster.add_skill("silent", REPORT_VERSION)).data == ["1.0", True]
    assert cluster.client.run(cluster.add_skill("stubborn", REPORT_VERSION, dependencies=["tiny>=2"])).data == [
        "1.0",
        True,
    ]


def test_source_is_built_only_if_the_operator_allows_it_and_outside_the_time_limit(cluster, start_worker, tmp_path):
    def add_skill():
        return cluster.add_skill(
            "s", "import built\ndef run(): return built.VERSION", dependencies=["built"], limits={"timeout_s": 0.5}
        )

    worker = start_worker()
    error = cluster.client.run(add_skill()).error
    assert error.code == "MISSING_DEPENDENCY"
    assert "Cannot install built" in error.message
    assert not (tmp_path / "ran").exists()
    worker.stop()
    job = cluster.client.submit("s")
    start_worker('allow_source = ["built"]')
    assert job.result().data == "1.0"


def test_script_without_third_party_imports_runs_despite_unknown_dependency(cluster, start_worker):
    start_worker()
    cluster.add_skill("s", None, files={"a.py": "import json\nprint(1)"}, dependencies=["another-skill"])
    assert cluster.client.run_script("s", "a.py").stdout == "1\n"


@pytest.mark.parametrize(
    "requirement",
    ["a @ https://example.com/a.whl", "./a", "--index-url=x", "git+https://example.com/a", "a-1-py3-none-any.whl"],
)
def test_only_names_and_versions_are_accepted(tmp_path, requirement):
    assert (
        "is not a package name"
        in load_collection([write_skill(tmp_path, "s", dependencies=[requirement])]).errors[0].message
    )


def test_fork_servers_stay_within_warm_mb(cluster):
    cluster.write_config("[worker]\nwarm_mb = 45")
    worker = cluster.start_worker(slots=1)
    for module in ("yaml", "rich", "psutil", "click", "yaml"):
        assert cluster.client.run(cluster.add_skill(module, f"import {module}\ndef run(): ...")).ok
        servers = [process.children()[0] for process in worker.list_process_tree() if process.name() == "bwrap"]
        assert servers
        assert sum(server.memory_info().rss for server in servers) < 45 << 20
