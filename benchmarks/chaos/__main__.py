"""Run the chaos test in a private network namespace, print its counts as JSON, and exit 1 on a violation."""

import argparse
import concurrent.futures
import json
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.chaos import faults
from benchmarks.chaos.job_accounting import JobAccounting
from benchmarks.chaos.systems import CelerySystem, SkillqSystem
from skillq.jobs import job_queries
from skillq.results import OPEN_STATUSES
from tests.harness import Cluster, RedisServer, Sentinels, wait_until
from tests.harness.network import LOCAL_ADDRESS, Host, wrap_in_private_network


def run_chaos(args: argparse.Namespace, directory: Path) -> dict[str, Any]:
    mounts, remote_host = Path("/proc/self/mounts").read_text(), Host()
    kills_only = args.kills or args.stock
    if kills_only:
        server: Any = RedisServer(directory / "redis", bind=f"127.0.0.1 {LOCAL_ADDRESS}", protected_mode="no")
    else:
        server = Sentinels(directory / "redis", LOCAL_ADDRESS)
    with server, Cluster(directory, server, server.url.replace("127.0.0.1", LOCAL_ADDRESS)) as cluster:
        (scratch := directory / "tmp").mkdir()
        cluster.environment["TMPDIR"] = str(scratch)
        system = CelerySystem(cluster, args.stock) if args.stock else SkillqSystem(cluster, args.lease)
        accounting = JobAccounting(system, args.jobs, args.seconds, args.seed, plain=kills_only)
        fault_injector = faults.FaultInjector(system, remote_host, args.seed, args.lease)
        try:
            with concurrent.futures.ThreadPoolExecutor() as threads:
                tasks = [threads.submit(accounting.submit_all), threads.submit(accounting.watch_outcomes, args.timeout)]
                names = faults.KILLS if kills_only else faults.ALL_FAULTS
                list(fault_injector.inject_round(names))
                while accounting.submitting:
                    any(not accounting.submitting for _ in fault_injector.inject_round(names))
                for task in tasks:
                    task.result()
            leaks: list[str] = []
            if not args.stock:

                def is_quiet() -> bool:
                    counts = cluster.client.run_operation(job_queries.count_jobs())
                    return not any(counts[status] for status in OPEN_STATUSES) and not server.client.exists(
                        cluster.get_key("leases")
                    )

                wait_until(is_quiet, args.timeout)
                leaks += cluster.find_leaked_keys()
            counts = accounting.classify_jobs(directory / "trace", fault_injector.write_loss_intervals)
        finally:
            fault_injector.close()
    remote_host.close()
    # Closing the cluster has checked that no worker left a process.
    if not args.stock:
        leaks += [f"file {path.name}" for path in scratch.iterdir()]
        logs = "".join(log.read_text() for log in directory.glob("worker-*.log"))
        leaks += sorted(set(re.findall("Unrecoverable error.*|event=(?:slot|tick)_failed", logs)))
    leaks += sorted(set(Path("/proc/self/mounts").read_text().splitlines()) - set(mounts.splitlines()))
    return {
        "accepted": counts.total(),
        "refused": accounting.refused,
        "jobs": counts,
        "left behind": leaks,
        "faults": fault_injector.counts,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=240, help="over which they are submitted")
    parser.add_argument("--seed", type=int, default=1, help="picks the faults and their order; timing is the machine's")
    parser.add_argument("--lease", type=float, default=3, help="skillq's lease; freezes and partitions outlast it")
    parser.add_argument("--timeout", type=float, default=120, help="seconds to wait for the last outcomes")
    parser.add_argument("--kills", action="store_true", help="only the faults that stock Celery is put through")
    parser.add_argument("--stock", type=float, metavar="S", help="run stock Celery, with this visibility timeout")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        argv = wrap_in_private_network([sys.executable, "-m", "benchmarks.chaos", "--inside", *sys.argv[1:]])
        os.execvp(argv[0], argv)
    with tempfile.TemporaryDirectory() as directory:
        report = run_chaos(args, Path(directory))
    print(json.dumps(report, indent=2))
    sys.exit(bool(report["left behind"]) or any(category[0].isupper() for category in report["jobs"]))


main()
