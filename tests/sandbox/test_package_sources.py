"""Outages of the package index, and the operator's own packages."""

import functools
import http.server
import json
import site
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.harness import SKILLQ, Process, wait_until, write_files
from tests.sandbox.test_dependencies import REPORT_VERSION, build_wheel


class IndexHandler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.server.failure is None:
            super().do_GET()
        elif self.server.failure != "disconnect":
            self.send_error(self.server.failure)

    def log_message(self, *_):
        pass


@pytest.fixture
def index(cluster, tmp_path):
    """A package index that has `tiny`, and a worker that uses it."""
    name, content = build_wheel("tiny", "1.0")
    directory = write_files(tmp_path / "index", {f"tiny/{name}": content})
    handler = functools.partial(IndexHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.failure = None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        write_files(tmp_path, {"uv.toml": f'cache-dir = "{tmp_path}/uv"'})
        cluster.write_config(f'[dependencies]\ncache = "{tmp_path}/cache"')
        server.worker = cluster.start_worker(
            UV_CONFIG_FILE=tmp_path / "uv.toml", UV_DEFAULT_INDEX=url, UV_HTTP_RETRIES=0, NO_PROXY="127.0.0.1"
        )
        yield server
        server.shutdown()


@pytest.mark.parametrize("failure", [503, 429, "disconnect"])
def test_jobs_succeed_after_index_outage(cluster, index, failure):
    index.failure = failure
    cluster.add_skill("needs-tiny", REPORT_VERSION, dependencies=["tiny"])
    jobs = [cluster.client.submit("needs-tiny") for _ in range(5)]
    wait_until(lambda: "event=install_failed" in index.worker.log)
    assert cluster.client.run(cluster.add_skill("unaffected"), timeout=10).ok
    index.failure = None
    assert [job.result(30).status for job in jobs] == ["success"] * 5


def test_lasting_index_outage_ends_in_retryable_error(cluster, index):
    index.failure = 503
    job = cluster.client.submit(cluster.add_skill("needs-tiny", REPORT_VERSION, dependencies=["tiny"]))
    wait_until(lambda: job.status() == "scheduled")
    cluster.server.client.hset(cluster.get_key(f"job:{job.id}"), "deferrals", 5)  # Skips 30 s of backoff.
    error = job.result(30).error
    assert (error.code, error.retryable) == ("UNAVAILABLE", True)


def test_unknown_package_fails_without_retry(cluster, index):
    result = cluster.client.run(cluster.add_skill("needs-absent", REPORT_VERSION, dependencies=["absent"], retries=5))
    assert result.error.code == "MISSING_DEPENDENCY"
    assert result.attempts == 1


def describe_distribution(name, files, origin=None):
    metadata = {f"{name}-1.0.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n"}
    if origin:
        metadata[f"{name}-1.0.dist-info/direct_url.json"] = json.dumps({"url": origin})
    record = "".join(f"{path},,\n" for path in (*files, *metadata))
    return files | metadata | {f"{name}-1.0.dist-info/RECORD": record}


def test_operator_packages_are_hidden_unless_granted(cluster, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (site_directory,) = tmp_path.glob("venv/lib/*/site-packages")
    secret = "KEY = 'operator-secret'"
    application = {"shop/__init__.py": "", "shop/jobs.py": "", "shop/settings.py": secret, "shop/.env": secret}
    write_files(
        site_directory,
        describe_distribution("shop", application)
        | describe_distribution("billing", {"billing.py": secret}, origin="file:///nowhere/billing")
        | describe_distribution("public", {"public.py": "KEY = 'public'"})
        | {"parent.pth": f"import site; site.addsitedir({site.getsitepackages()[0]!r})", ".env": secret},
    )
    cluster.write_config('modules = ["shop.jobs"]\n[grants.granted]\ndependencies = ["shop"]')
    search = """
        import pathlib, public
        def run():
            root = pathlib.Path(public.__file__).parent
            paths = [path for path in root.rglob("*") if path.is_file()]
            return sorted(str(path.relative_to(root)) for path in paths if b"operator-secret" in path.read_bytes())
    """
    cluster.add_skill("ungranted", search)
    cluster.add_skill("granted", search)
    cluster.add_skill("self-declared", search, dependencies=["shop", "billing"])
    cluster.add_skill("importing", "from shop import settings\ndef run(): return settings.KEY")
    argv = [Path(tmp_path, "venv/bin/python"), *SKILLQ[1:], "worker", "--concurrency", "1"]
    cluster.processes.append(Process(argv, tmp_path / "worker.log", cwd=cluster.directory, env=cluster.environment))
    cluster.processes[-1].wait_for("event=ready")

    assert cluster.client.run("ungranted").data == []
    assert cluster.client.run("self-declared").data == []
    assert cluster.client.run("granted").data == ["shop/.env", "shop/settings.py"]
    assert 'dependencies = ["shop"]` under [grants."importing"]' in cluster.client.run("importing").error.message
