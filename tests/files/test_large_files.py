"""Files that go through the file store, and scratch space on disk."""

import asyncio
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import skillq
from skillq.files import file_content
from skillq_workers.execution.secret_masking import SecretMasker
from tests.conftest import FUNCTIONS, finish_jobs_and_find_leaked_keys
from tests.harness import Cluster, wait_until

MB = 1 << 20
DOUBLE = "def run(name): open('twice', 'wb').write(open(name, 'rb').read() * 2)"


@pytest.fixture(scope="module")
def store_cluster(tmp_path_factory, redis_server):
    with Cluster(tmp_path_factory.mktemp("stored"), redis_server) as cluster:
        settings = '[files]\nurl = "large files"\nabove_mb = 1\n[worker]\nscratch = "scratch"\n'
        cluster.write_config(settings + '[grants.tells]\nsecrets = ["WORD"]', FUNCTIONS)
        cluster.start_worker(WORD="open-sesame")
        cluster.start_server()
        yield cluster
        cluster.run_cli("jobs", "purge", "--yes")
        for upload in redis_server.client.keys(cluster.get_key("upload:*")):
            redis_server.client.delete(upload)
        make_blob_checks_due(cluster)
        wait_until(lambda: not list_blobs(cluster) and not redis_server.client.exists(cluster.get_key("blobs")))
    assert finish_jobs_and_find_leaked_keys(cluster) == []
    assert list((cluster.directory / "scratch").iterdir()) == []


def list_blobs(cluster):
    return {path.name for path in (cluster.directory / "large files").glob("[0-9a-f]*")}


def make_blob_checks_due(cluster):
    redis = cluster.server.client
    key = cluster.get_key("blobs")
    for url in redis.zrange(key, 0, -1):
        redis.zadd(key, {url: 0}, xx=True)


def run_with_disk_scratch(cluster, name, body, **limits):
    code = "import os, time\ndef run():\n" + "".join(f"    {line}\n" for line in body.splitlines())
    return cluster.client.run(cluster.add_skill(name, code, limits={"disk_mb": 513} | limits), timeout=60)


@pytest.mark.parametrize("transport", ["redis", "http", "async http"])
def test_large_input_and_output_files_are_stored_outside_redis(store_cluster, tmp_path, transport):
    (tmp_path / "big").write_bytes(content := os.urandom(9 * MB))
    name = store_cluster.add_skill("double", DOUBLE)
    old_blobs = list_blobs(store_cluster)
    client_options = (
        {"url": store_cluster.url, "prefix": store_cluster.prefix}
        if transport == "redis"
        else {"url": store_cluster.http_url, "token": store_cluster.create_token()}
    )
    request = {"skill": name, "input": {"name": "big"}, "files": {"big": tmp_path / "big", "small": b"x"}}

    async def run_async():
        async with skillq.AsyncClient(**client_options) as client:
            await client.job((await client.run(**request, idempotency_key=transport)).job_id).save_files(
                tmp_path / "out"
            )

    with skillq.Client(**client_options) as client:
        if transport == "async http":
            asyncio.run(run_async())
        result = client.run(**request, idempotency_key=transport)
        job = client.job(result.job_id)
        assert [(file.name, file.size) for file in result.files] == [("twice", 18 * MB)]
        if transport != "async http":
            job.save_files(tmp_path / "out")
        job.save_files(tmp_path / "given", given=True)
        assert (tmp_path / "out/twice").read_bytes() == content * 2 == job.read_file("twice")
        assert (tmp_path / "given/big").read_bytes() == content
    assert len(list_blobs(store_cluster) - old_blobs) >= 2
    assert store_cluster.server.client.memory_usage(store_cluster.get_key(f"data:{job.id}")) < 5000


def test_blob_is_deleted_when_no_job_references_it(store_cluster):
    client = store_cluster.client
    redis = store_cluster.server.client
    old_blobs = list_blobs(store_cluster)
    store_cluster.add_workflow(
        "fails", "steps: [{id: a, skill: shout_file, params: {name: a}}, {id: b, skill: wrong_type}]"
    )
    first = client.submit("fails", files={"a": "a" * 2 * MB})
    assert first.result().error.code == "INVALID_OUTPUT"
    second = first.retry()
    second.result()
    job_blobs = list_blobs(store_cluster) - old_blobs
    for job, expected_blobs in ((first, job_blobs), (second, set())):
        for key in redis.keys(store_cluster.get_key(f"*{job.id}")):
            redis.delete(key)  # As its expiry would.
        make_blob_checks_due(store_cluster)
        wait_until(
            lambda expected_blobs=expected_blobs: (
                not redis.zcount(store_cluster.get_key("blobs"), 0, 0)
                and list_blobs(store_cluster) & job_blobs == expected_blobs
            )
        )
    assert len(job_blobs) == 2


def test_error_names_unmounted_store_or_missing_blob(store_cluster):
    store_directory = store_cluster.directory / "large files"
    large_files = {"a": bytes(2 * MB)}
    old_blobs = list_blobs(store_cluster)
    job = store_cluster.client.submit("shout_file", {"name": "a"}, files=large_files, delay=0.5)
    (store_directory / (list_blobs(store_cluster) - old_blobs).pop()).unlink()
    assert "does not have this file" in job.result().error.message
    (store_directory / ".skillq").rename(store_directory / ".moved")
    rejected = store_cluster.client.run("shout_file", {"name": "a"}, files=large_files)
    assert "is not at" in store_cluster.start_command("worker").wait_for("skillq: ").log
    (store_directory / ".moved").rename(store_directory / ".skillq")
    assert rejected.job_id is None
    assert "Mount it" in rejected.error.message


def test_job_waits_while_store_is_unavailable(store_cluster):
    store_directory = store_cluster.directory / "large files"
    client = store_cluster.client
    old_blobs = list_blobs(store_cluster)
    job = client.submit("shout_file", {"name": "a"}, files={"a": "a" * 2 * MB}, delay=0.3)
    store_directory.rename(moved_directory := store_cluster.directory / "away")
    store_cluster.processes[0].wait_for("is not here")
    assert not job.result(0).final
    moved_directory.rename(store_directory)
    assert job.result(20).ok
    assert job.info().attempts == 1
    assert len(list_blobs(store_cluster) - old_blobs) == 2


def test_worker_without_scratch_space_does_not_start(cluster):
    cluster.write_config('[worker]\nscratch = "/proc/none"')
    assert "Set `scratch`" in cluster.start_command("worker").wait_for("skillq: ").log
    assert "Set `scratch`" in cluster.run_cli("doctor").stdout


def test_too_large_error_without_store_names_the_files_setting(cluster, tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(129 * MB)
    rejected = cluster.client.run(cluster.add_skill("s"), files={"a": tmp_path / "sparse"})
    assert rejected.error.code == "TOO_LARGE"
    assert "[files]" in rejected.error.message


def test_scratch_space_is_on_disk_private_and_fresh(store_cluster):
    body = """
seen = os.listdir(".") + os.listdir("/tmp")
open("/tmp/left", "w").close()
try: others = os.listdir("/disk")
except OSError: others = []
return [seen, others, os.statvfs(".").f_blocks * os.statvfs(".").f_frsize]"""
    filesystem = os.statvfs(store_cluster.directory)
    for _ in range(2):
        assert run_with_disk_scratch(store_cluster, "looks", body).data == [
            [],
            [],
            filesystem.f_blocks * filesystem.f_frsize,
        ]
    assert list((store_cluster.directory / "scratch").rglob("left")) == []


@pytest.mark.parametrize(
    "evasion",
    [
        "pass",
        "os.unlink(name)",
        "os.unlink(name); socket.send_fds(ends[0], [b'.'], [os.dup(held[-1].fileno())]); os.close(held[-1].fileno() + 1)",
    ],
)
def test_disk_quota_counts_deleted_open_files(store_cluster, evasion):
    body = f"""
import socket
held, ends = [], socket.socketpair()
for name in ("a", "/tmp/b"):
    held.append(open(name, "wb"))
    {evasion}
    os.writev(held[-1].fileno(), [bytes(1 << 20)] * 350)
    held.pop().close() if {"socket" in evasion} else None
time.sleep(20)"""
    result = run_with_disk_scratch(store_cluster, f"fills{len(evasion)}", body)
    assert result.error.code == "DISK_LIMIT", result.stderr


def test_sparse_file_is_not_copied_past_the_quota(store_cluster):
    result = run_with_disk_scratch(store_cluster, "sparse", "for name in 'ab': open(name, 'w').truncate(514 << 20)")
    assert result.error.code == "OUTPUT_LIMIT"


def test_secrets_are_masked_in_stored_files(store_cluster):
    code = "import os\ndef run(): open('told', 'w').write('x' * (2 << 20) + os.environ['WORD'])"
    result = store_cluster.client.run(store_cluster.add_skill("tells", code))
    assert store_cluster.client.job(result.job_id).read_file("told").endswith(b"x" + b"*" * 11)


@given(st.lists(st.integers(0, 40), max_size=6))
def test_secret_is_masked_across_any_chunks(offsets):
    os.environ["SKILLQ_TEST_WORD"] = "open-sesame"
    content = b"say open-sesame twice: open-sesame, now"
    secrets = SecretMasker(["SKILLQ_TEST_WORD"])
    offsets = sorted(offsets)
    del os.environ["SKILLQ_TEST_WORD"]
    chunks = [content[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
    assert b"".join(secrets.mask_chunks(chunks)) == content.replace(b"open-sesame", b"*" * 11)


def test_content_that_imitates_a_blob_reference_is_returned_unchanged(store_cluster):
    forged = file_content.pack_content(file_content.Blob(str(Path(__file__)), 5, "0" * 64))
    result = store_cluster.client.run(store_cluster.add_skill("double", DOUBLE), {"name": "a"}, files={"a": forged})
    assert store_cluster.client.job(result.job_id).read_file("twice") == forged * 2
