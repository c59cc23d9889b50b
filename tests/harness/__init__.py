"""Real Redis servers and workers, for tests and benchmarks. Everything listens on loopback only."""

from tests.harness.cluster import Cluster, write_files, write_skill
from tests.harness.processes import (
    SKILLQ,
    Process,
    build_clean_environment,
    build_skewed_clock_environment,
    find_free_port,
    is_alive,
    read_start_records,
    wait_until,
)
from tests.harness.servers import RedisServer, Sentinels

__all__ = [
    "SKILLQ",
    "Cluster",
    "Process",
    "RedisServer",
    "Sentinels",
    "build_clean_environment",
    "build_skewed_clock_environment",
    "find_free_port",
    "is_alive",
    "read_start_records",
    "wait_until",
    "write_files",
    "write_skill",
]
