"""Private network namespaces. Nothing here touches the machine's own network."""

import os
import subprocess
import sys
from pathlib import Path

from tests.harness.processes import wait_until

LOCAL_ADDRESS = "10.77.0.1"


def wrap_in_private_network(argv):
    """Return a command line that runs `argv` in a new network namespace."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    return ["unshare", *user, "--net", "--", "sh", "-c", 'ip link set lo up && exec "$@"', "-", *map(str, argv)]


class Host:
    """A network namespace connected to the current one by a veth pair, and routed through it to other hosts."""

    def __init__(self, number=0):
        links = subprocess.check_output(["ip", "-o", "link", "show", "up"], text=True).splitlines()
        assert all(" lo:" in link or " near" in link for link in links), "run this through wrap_in_private_network"
        near, self.address = f"10.77.{number}.1", f"10.77.{number}.2"
        self._holder = subprocess.Popen(["unshare", "--net", sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{self._holder.pid}/ns/net").readlink() != own)
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--"]
        self._run_ip([], f"link add name near{number} type veth peer name far netns {self._holder.pid}")
        for where, name, address in (([], f"near{number}", near), (self.enter, "far", self.address)):
            self._run_ip(where, f"address add {address}/24 dev {name}")
            self._run_ip(where, f"link set {name} up")
        self._run_ip(self.enter, "link set lo up")
        self._run_ip(self.enter, f"route add 10.77.0.0/16 via {near}")
        Path(f"/proc/sys/net/ipv4/conf/near{number}/forwarding").write_text("1")

    def disconnect(self):
        """Drop all packets without notifying either side."""
        self._run_ip([], f"route add blackhole {self.address}/32")

    def reconnect(self):
        self._run_ip([], f"route delete blackhole {self.address}/32")

    def close(self):
        self._holder.communicate(b"\n")

    def _run_ip(self, where, words):
        subprocess.run([*where, "ip", *words.split()], check=True)
