"""Check that memory does not grow with the job count: python -m benchmarks.memory [--jobs N] [--sandboxed]"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import workloads
from tests.harness import Cluster, RedisServer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--sandboxed", action="store_true")
    args = parser.parse_args()
    skill, job_input = (
        ("bench.light", {"table": workloads.SMALL}) if args.sandboxed else ("bench.add", {"a": 1, "b": 2})
    )
    readings = []
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer(directory) as server,
        Cluster(directory, server) as cluster,
    ):
        cluster.write_config(functions=Path(__file__).parent / "functions.py")
        cluster.client.publish(workloads.SKILLS)
        worker = cluster.start_worker()
        for done, count in ((args.jobs // 10, args.jobs // 10), (args.jobs, args.jobs - args.jobs // 10)):
            assert all(result.ok for result in cluster.client.map(skill, (job_input for _ in range(count))))
            time.sleep(1)  # Both readings are of an idle worker, with its next children ready.
            megabytes = {
                "worker_mb": worker.memory_mb("private"),  # Unlike PSS, other programs do not move it.
                "worker_pss_mb": worker.memory_mb(),
                "client_mb": psutil.Process().memory_info().rss / 2**20,
                "redis_mb": server.client.info()["used_memory"] / 2**20,
            }
            rounded = {name: round(size, 1) for name, size in megabytes.items()}
            readings.append({"jobs": done, "worker_fds": worker.list_process_tree()[0].num_fds(), **rounded})
    print(json.dumps(readings))


main()
