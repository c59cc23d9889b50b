"""A job waits for a failing file store only for a bounded time, and a copied or moved local project has its own files."""

import contextlib
import io
import shutil
import subprocess
import threading
from unittest import mock

import pytest

import skillq
from skillq.files import blob_store
from skillq.local.paths import LocalPaths
from skillq_workers.execution import file_transfer
from tests.harness import SKILLQ, Cluster, build_clean_environment, wait_until, write_files

MB = 1 << 20
FUNCTIONS = """
import skillq
@skillq.skill
def write_file(): open(skillq.current_job().workdir + "/out", "wb").write(b"x" * (2 << 20))
"""


def test_jobs_fail_with_the_cause_when_their_files_cannot_be_stored(tmp_path, redis_server):
    with Cluster(tmp_path, redis_server) as cluster:
        cluster.write_config('[files]\nurl = "store"\nabove_mb = 1', FUNCTIONS)
        cluster.start_worker()
        name = cluster.add_skill("write.file", "def run(): open('out', 'wb').write(bytes(2 << 20))")
        cluster.client.run_operation(blob_store.check_file_store())
        assert [path.name for path in (tmp_path / "store").iterdir()] == [".skillq"]
        shutil.rmtree(tmp_path / "store")
        for job in [cluster.client.submit(skill) for skill in (name, "write_file")]:
            result = job.result(30)
            assert (result.error.code, result.attempts) == ("UNAVAILABLE", 1)
            assert "could not be stored" in result.error.message
        assert "file store" in cluster.run_cli("doctor").stdout
        with pytest.raises(skillq.SkillqError, match="file store"):
            cluster.client.run_operation(blob_store.check_file_store())


def test_upload_that_hangs_is_abandoned(monkeypatch):
    monkeypatch.setattr(file_transfer, "_STALL_TIMEOUT_S", 0.2)
    monkeypatch.setattr(file_transfer, "get_secret_masker", lambda *_: None)
    released = threading.Event()
    worker = mock.Mock(
        **{"must_abort_job.return_value": False, "transport.run.side_effect": lambda _: released.wait(20)}
    )
    with pytest.raises(skillq.SkillqError, match="did not answer"):
        file_transfer.FileTransfer(worker, mock.Mock(), mock.Mock()).put(io.BytesIO(b"x"), 1)
    released.set()


@contextlib.contextmanager
def open_project(directory):
    with contextlib.chdir(directory):
        try:
            with skillq.Client() as client:
                yield client
        finally:
            subprocess.run([*SKILLQ, "down"], env=build_clean_environment(), check=True)


@pytest.mark.parametrize("store_kind", ["default", "without a recorded project", "shared"])
def test_copied_or_moved_project_has_its_own_files(tmp_path, monkeypatch, store_kind):
    for name in ("SKILLQ_URL", "SKILLQ_LOCAL", "SKILLQ_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    url = f'url = "{tmp_path}/shared"' if store_kind == "shared" else ""
    config = f'modules = ["functions"]\n[files]\nabove_mb = 1\n{url}'
    original = write_files(tmp_path / "original", {"skillq.toml": config, "functions.py": FUNCTIONS})

    def count_blobs():
        return len(list(tmp_path.rglob("[0-9a-f]" * 32)))

    with open_project(original) as client:
        job_id = client.run("write_file").job_id
        if store_kind == "without a recorded project":
            command = [
                "redis-cli",
                "-s",
                LocalPaths.for_project(original).redis_socket,
                "HDEL",
                f"{client.redis_config.prefix}filestore",
                "project",
            ]
            assert subprocess.check_output(command) == b"1\n"
    with open_project(shutil.copytree(original, tmp_path / "copy")) as client:
        assert client.job(job_id).read_file("out") == b"x" * 2 * MB
        blob_count = count_blobs()
        subprocess.run([*SKILLQ, "jobs", "purge", "--yes"], env=build_clean_environment(), check=True)
        wait_until(lambda: count_blobs() < blob_count)
    with open_project(original.rename(tmp_path / "moved")) as client:
        assert client.job(job_id).read_file("out") == b"x" * 2 * MB
