"""Redis, S3, the API and two workers, each in its own network namespace and with no shared directory."""

import contextlib
import hashlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import s3fs

import skillq
from skillq.auth import tokens
from skillq.storage.operations import RedisCommand
from tests.harness import SKILLQ, Process, build_clean_environment, wait_until, write_files, write_skill
from tests.harness.network import Host, wrap_in_private_network

MEGABYTES = int(os.environ.get("LARGE_FILE_MB", 160))
FLIP = """
def run(source, target):
    with open(source, "rb") as old, open(target, "wb") as new:
        while chunk := old.read(1 << 20):
            new.write(chunk[::-1])
    return {"source": target}
"""
THERE_AND_BACK = """
workflow: there_and_back
steps:
  - {id: there, skill: flip.left, params: {source: in.bin, target: flipped.bin}}
  - {id: back, skill: flip.right, params: {source: "${{ steps.there.data.source }}", target: out.bin}}
"""


@pytest.mark.timeout(300)
def test_large_file_passes_through_hosts_that_share_only_redis_and_s3(tmp_path):
    code = f"from tests.files.test_separate_hosts import *; run_scenario(Path({str(tmp_path)!r}))"
    subprocess.run(wrap_in_private_network([sys.executable, "-c", code]), cwd=Path(__file__).parents[2], check=True)


def read_peak_memory_mb(pid):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def run_scenario(directory):
    hosts = {name: Host(number) for number, name in enumerate(("redis", "s3", "api", "left", "right"))}
    redis_url = f"redis://{hosts['redis'].address}:6379"
    s3_url = f"http://{hosts['s3'].address}:8333"
    os.environ.update(NO_PROXY="*", no_proxy="*", AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test-secret")
    os.environ.update(AWS_ENDPOINT_URL=s3_url, AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1")
    environment = build_clean_environment(SKILLQ_URL=redis_url)
    with contextlib.ExitStack() as stack:
        for host in hosts.values():
            stack.callback(host.close)

        def start_process(name, *argv):
            """Run `argv` on the host `name`, whose own directory is mounted over `directory`."""
            host_directory = write_files(
                directory / name,
                {"skillq.toml": f'[files]\nurl = "s3://jobs/files"\n[worker]\nscratch = "{directory}"'},
            )
            mount_command = [
                "unshare",
                "--mount",
                "sh",
                "-c",
                f'mount --bind {host_directory} {directory} && cd {directory} && exec "$@"',
                "-",
            ]
            process = Process([*hosts[name].enter, *mount_command, *argv], directory / f"{name}.log", env=environment)
            stack.callback(process.kill if name == "s3" else process.stop)
            return process

        def has_bucket():
            with contextlib.suppress(OSError, FileExistsError):
                bucket.mkdir("jobs")
                bucket.pipe_file("jobs/probe", b"x")
            return bucket.exists("jobs/probe")

        options = ["-dir=.", f"-ip={hosts['s3'].address}", "-master.volumeSizeLimitMB=512", "-volume.max=100"]
        # SeaweedFS leaves sockets in /tmp that would break another user's run, so it gets a private /tmp.
        weed = 'exec 3<"$(command -v weed)" && mount --bind . /tmp && cd /tmp && exec /proc/self/fd/3 "$@"'
        s3 = start_process("s3", "sh", "-c", weed, "-", "server", "-s3", "-master.raftHashicorp", *options)
        start_process("redis", "redis-server", "--protected-mode", "no", "--appendonly", "yes").wait_for(
            "Ready to accept"
        )
        api = start_process("api", *SKILLQ, "serve", "--address", hosts["api"].address)
        s3.wait_for("Start Seaweed S3 API Server")
        bucket = s3fs.S3FileSystem(use_listings_cache=False)
        wait_until(has_bucket, 60, lambda: s3.log, interval_s=0.2)
        workers = [
            start_process(side, *SKILLQ, "worker", "--domain", side, "--concurrency", 1) for side in ("left", "right")
        ]
        for process, ready_text in ((api, "skillq is at"), *((worker, "event=ready") for worker in workers)):
            process.wait_for(ready_text)
        assert (
            len({os.readlink(f"/proc/{process.pid}/ns/net") for process in (s3, api, *workers, psutil.Process())}) == 5
        )

        operator = stack.enter_context(skillq.Client(redis_url))
        token, _ = operator.run_operation(tokens.create_token("shop", rights=["publish"]))
        client = stack.enter_context(skillq.Client(f"http://{hosts['api'].address}:8700", token=token))
        for side in ("left", "right"):
            limits = {"disk_mb": max(2 * MEGABYTES + 10, 600), "memory_mb": 64, "timeout_s": 200}
            write_skill(directory / "skills", f"flip.{side}", FLIP, domain=side, limits=limits)
        assert not client.publish(write_files(directory / "skills", {"w.yaml": THERE_AND_BACK})).refused

        def run_round_trip(megabytes):
            with (directory / "in.bin").open("wb") as file:
                file.writelines(os.urandom(1 << 20) for _ in range(megabytes))
            result = client.run("there_and_back", files={"in.bin": directory / "in.bin"}, timeout=250)
            assert result.ok, result
            (saved,) = client.job(result.job_id).save_files(directory / "out")
            for path in (saved, directory / "in.bin"):
                with path.open("rb") as file:
                    assert hashlib.file_digest(file, "sha256").hexdigest() == result.files[0].sha256
            return [read_peak_memory_mb(pid) for pid in (os.getpid(), api.pid, *(worker.pid for worker in workers))]

        growth_mb = [
            round(after - before) for before, after in zip(run_round_trip(40), run_round_trip(MEGABYTES), strict=True)
        ]
        print(f"From 40 to {MEGABYTES} MB, the peaks of client, API and workers grew by {growth_mb} MB")
        assert max(growth_mb) < 50
        assert len(bucket.ls("jobs/files")) == 7
        assert int(operator.run_operation(read_memory_info()).partition(b"used_memory_peak:")[2].split()[0]) < 20 << 20


def read_memory_info():
    return (yield RedisCommand(["INFO", "memory"]))
