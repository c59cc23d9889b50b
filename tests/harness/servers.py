import shutil
import signal
from pathlib import Path

import redis

from tests.harness.processes import Process, find_free_port, wait_until

RECOMMENDED_SETTINGS = {"appendonly": "yes", "appendfsync": "everysec", "maxmemory-policy": "noeviction", "save": '""'}


class RedisServer:
    """A Redis process with skillq's recommended settings, overridden by `settings`."""

    def __init__(self, directory, *lines, sentinel=False, client=None, **settings):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        settings = {name.replace("_", "-"): value for name, value in settings.items()}
        settings = {"port": self.port, "bind": "127.0.0.1"} | ({} if sentinel else RECOMMENDED_SETTINGS) | settings
        text = "\n".join([*(f"{name} {value}" for name, value in settings.items()), *lines])
        (self.directory / "redis.conf").write_text(text + "\n")
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        assert program, "redis-server is missing: run scripts/test, which installs it"
        self._argv = [program, self.directory / "redis.conf", *(["--sentinel"] if sentinel else [])]
        self.client = redis.Redis("127.0.0.1", self.port, decode_responses=True, protocol=2, retry=None, **client or {})
        self.start()

    def start(self):
        self.process = Process(self._argv, self.directory / "redis.log", cwd=self.directory)
        wait_until(self._is_responding, 60, lambda: f"Redis:\n{self.process.log}")

    def _is_responding(self):
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False

    def stop(self, signal_number=signal.SIGTERM):
        self.process.stop(signal_number)
        self.client.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGKILL)


class Sentinels:
    """A master, a replica and one Sentinel. `client` is connected to the current master."""

    def __init__(self, directory, host="127.0.0.1", min_replicas=1):
        options = {"bind": f"127.0.0.1 {host}" if host != "127.0.0.1" else host, "protected_mode": "no"}
        replication = options | {"repl_diskless_sync_delay": 0, "replica_announce_ip": host}
        replication["min_replicas_to_write"] = min_replicas
        first = RedisServer(Path(directory, "first"), **replication)
        self.servers = [first, RedisServer(Path(directory, "second"), replicaof=f"{host} {first.port}", **replication)]
        wait_until(lambda: self.servers[1].client.info()["master_link_status"] == "up")
        rules = [
            f"monitor main {host} {first.port} 1",
            "down-after-milliseconds main 2000",
            "failover-timeout main 2000",
        ]
        self.sentinel = RedisServer(
            Path(directory, "sentinel"), *(f"sentinel {rule}" for rule in rules), sentinel=True, **options
        )
        self.url = f"redis+sentinel://{host}:{self.sentinel.port}/main/0"
        self._host = host
        self.wait_until_ready()

    @property
    def master(self):
        port = self.sentinel.client.sentinel_master("main")["port"]
        return next(server for server in self.servers if server.port == port)

    @property
    def client(self):
        return self.master.client

    def wait_until_ready(self):
        """Wait until a failover could succeed."""

        def is_ready():
            replicas = self.sentinel.client.sentinel_slaves("main")
            known = [(each["flags"], each["master-link-status"]) for each in replicas] == [("slave", "ok")]
            calm = self.sentinel.client.sentinel_master("main")["flags"] == "master"
            synced = all(each.client.info()["aof_rewrite_in_progress"] == 0 for each in self.servers)
            return known and calm and synced and self.client.info().get("slave0", {}).get("state") == "online"

        wait_until(is_ready, 60, interval_s=0.1)

    def fail_over(self):
        """Kill the master, and bring it back as the replica."""
        old = self.master
        old.stop(signal.SIGKILL)
        wait_until(lambda: self.master is not old, 60)
        with (old.directory / "redis.conf").open("a") as settings:
            settings.write(f"replicaof {self._host} {self.master.port}\n")
        old.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for server in (self.sentinel, *self.servers):
            server.stop(signal.SIGKILL)
