"""Write snapshot.json.xz: what release 21edb0a stores in Redis and in a file store, and what it reads back.

    git worktree add ../released 21edb0a
    python -m venv ../released/.venv
    ../released/.venv/bin/pip install -c ../released/constraints.txt -e '../released[all]' pytest psutil
    ../released/.venv/bin/python tests/upgrade/generate_snapshot.py ../released

The release is driven through its CLI and its documented API. Its own test harness starts the processes.
"""

import json
import lzma
import re
import socket
import sys
import tempfile
import time
from pathlib import Path

import redis

import skillq

FUNCTIONS = """
import os
import time
from pathlib import Path

import pydantic
import skillq

@skillq.skill(name="math.add", domain="functions")
def add(a: int, b: int = 1) -> dict:
    '''Add two numbers.'''
    time.sleep(600 if a < 0 and skillq.current_job().attempt == 1 else 0)
    return {"sum": a + b}

@skillq.skill(name="card.charge", domain="functions", at_most_once=True)
def charge(seconds: int) -> dict:
    '''Charge a card.'''
    time.sleep(seconds)
    return {"charged": True}

@skillq.skill(name="card.refund", domain="functions", confirm=True)
def refund(amount: str) -> dict:
    '''Refund an amount.'''
    return {"refunded": amount}

class Order(pydantic.BaseModel):
    items: list[str]
    password: pydantic.SecretStr

@skillq.skill(name="order.check", domain="functions")
async def check(order: Order) -> dict:
    '''Check an order.'''
    return {"items": order.items, "length": len(order.password.get_secret_value())}

@skillq.skill(name="service.call", domain="functions")
def call(token: str = "") -> dict:
    '''Fail unless the service is available.'''
    if not os.environ.get("SERVICE_AVAILABLE"):
        raise skillq.SkillError("SERVICE_DOWN", "The service is down.")
    return {"length": len(token), "files": sorted(os.listdir())}
"""
CONFIG = """
[worker]
lease_s = 3
[retention]
success_s = 200000
failure_s = 900000
[files]
url = "store"
above_mb = 1
"""
UPPERCASE = """
import os, time
from pathlib import Path
import skillq
def run(hang=False):
    time.sleep(600 if hang and skillq.current_job().attempt == 1 else 0)
    names = sorted(os.listdir())
    for name in names:
        Path("upper-" + name).write_bytes(Path(name).read_bytes().upper())
    return {"names": names}
"""
LOGIN_SCHEMA = {
    "input": {"type": "object", "properties": {"password": {"type": "string", "writeOnly": True}}},
    "output": {"type": "object", "properties": {"token": {"type": "string", "writeOnly": True}}},
}
REVIEW = """
steps:
  - {id: first, skill: files.uppercase}
  - {id: sums, for_each: "${{ [1, 2, 3] }}", skill: math.add, params: {a: "${{ item }}"}}
  - {id: review, approve: "Continue?"}
  - {id: second, skill: files.uppercase, files: "${{ steps.first.files }}"}
output: {names: "${{ steps.second.data.names }}", sums: "${{ steps.sums.data.map(each, each.sum) }}"}
"""
RESUMABLE = """
steps:
  - {id: first, skill: files.uppercase}
  - {id: login, skill: account.login, params: {password: "${{ input.password }}"}, files: []}
  - {id: call, skill: service.call, params: {token: "${{ steps.login.data.token }}"}}
input: {type: object, properties: {password: {type: string, writeOnly: true}}}
"""
FILES = {"small.txt": b"small\xff", "large.txt": b"large " * 200_000}
PASSWORD = "planted-password"


def run_cli(cluster, *words):
    process = cluster.cli(*words)
    assert process.returncode == 0, process.stderr
    return process.stdout


def publish_skills(cluster):
    run_cli(cluster, "publish", "starters")
    cluster.add_skill("files.uppercase", UPPERCASE, limits={"timeout_s": 900})
    cluster.add_skill("account.login", "def run(password): return {'token': password + '-token'}", LOGIN_SCHEMA)
    cluster.add_skill("text.echo", None, files={"scripts/echo.py": "import sys; print(sys.argv[1], input())"})
    for version in ("1.0.0", "2.0.0"):
        cluster.add_skill("app.version", f"def run(): return {{'version': '{version}'}}", version=version)
    directory = harness.write_skill(
        cluster.folder / "skills", "app.version", "def run(): return {'version': '2.1.0'}", version="2.1.0"
    )
    run_cli(cluster, "publish", directory, "--canary", "10")
    cluster.add_workflow("review", REVIEW)
    cluster.add_workflow("resumable", RESUMABLE)


def create_tokens(cluster):
    arguments = {
        "shop": ["shop", "--approve", "--rate", "500/s", "--expires", "90d"],
        "limited": ["shop", "--allow", "math.*"],
        "admin": ["staff", "--admin"],
        "revoked": ["former"],
    }
    records = {
        name: json.loads(run_cli(cluster, "tokens", "create", *words, "--json")) for name, words in arguments.items()
    }
    run_cli(cluster, "tokens", "revoke", records["revoked"]["id"])
    run_cli(cluster, "projects", "set", "shop", "--pin", "app.version@1")
    return {name: record["token"] for name, record in records.items()}


def submit_jobs(cluster, shop, worker):
    """Return the id of each job by a name that starts with its status. Kill `worker`."""
    client = cluster.client
    order = {"order": {"items": ["tea"], "password": PASSWORD}}
    jobs = {
        "success function": shop.submit("math.add", {"a": 1}, idempotency_key="first", request="add one"),
        "success files": client.submit("files.uppercase", files=FILES, context={"user": "ann"}),
        "success secret": client.submit("account.login", {"password": PASSWORD}),
        "success model": client.submit("order.check", order),
        "success canary": client.submit("app.version@2.1.0"),
        "success script": client.job(client.run_script("text.echo", "scripts/echo.py", ["a"], stdin="b").job_id),
        "error function": client.submit("service.call"),
        "error workflow": client.submit("resumable", {"password": PASSWORD}, files=FILES),
    }
    for job in jobs.values():
        job.result(60)
    jobs["cancelled function"] = client.submit("math.add", {"a": 2}, delay=3600)
    jobs["cancelled function"].cancel("Not needed.")
    jobs["waiting workflow"] = shop.submit("review", files=FILES)
    jobs["waiting function"] = shop.submit("card.refund", {"amount": "1.10"})
    harness.wait_until(jobs["waiting workflow"].approvals)
    jobs["running function"] = client.submit("math.add", {"a": -5})
    jobs["running files"] = client.submit("files.uppercase", {"hang": True}, files=FILES)
    jobs["running charge"] = client.submit("card.charge", {"seconds": 600})
    harness.wait_until(lambda: all(job.status() == name.split()[0] for name, job in jobs.items()))
    time.sleep(1)  # Let the at_most_once function start.
    worker.stop(9)
    script_id = client.run_script("text.echo", "scripts/echo.py", ["c"], stdin="d", timeout=0.2).job_id
    jobs |= {
        "queued function": shop.submit("math.add", {"a": 3}, idempotency_key="second", priority=1),
        "queued model": client.submit("order.check", order),
        "queued charge": client.submit("card.charge", {"seconds": 0}),
        "queued files": client.submit("files.uppercase", files=FILES),
        "queued secret": client.submit("account.login", {"password": PASSWORD}),
        "queued script": client.job(script_id),
        "queued pinned": shop.submit("app.version"),
        "queued workflow": client.submit("resumable", {"password": PASSWORD}, files=FILES),
        "scheduled soon": client.submit("math.add", {"a": 4}, delay=8),
        "scheduled later": client.submit("math.add", {"a": 5}, delay=86400),
    }
    shop.schedule("frequent", "math.add", {"a": 6}, cron="*/2 * * * * *")
    client.schedule("yearly", "math.add", {"b": 2, "a": 7}, cron="0 9 1 7 *", timezone="Europe/Paris")
    return {name: job.id for name, job in jobs.items()}


def read_views(cluster):
    """Return what the release shows of each job and of the catalog."""
    client = cluster.client
    jobs = [client.job(info.job_id) for info in client.jobs(limit=None)]
    commands = [
        "tokens list",
        "projects set shop",
        "projects audit shop",
        "skills history app.version",
        "jobs schedules",
    ]
    return {
        "inspections": {job.id: job.inspect().to_dict() for job in jobs},
        "frames": {job.id: [frame.kind for frame in job.trace().frames] for job in jobs},
        "versions": {skill.name: skill.version for skill in client.skills()},
        "commands": {command: json.loads(run_cli(cluster, *command.split(), "--json")) for command in commands},
    }


def read_keys(url):
    """Return each key's type, time to live and value. Unlike DUMP's format, this suits every Redis version."""
    connection = redis.Redis.from_url(url, protocol=2)
    readers = {
        b"string": connection.get,
        b"hash": lambda key: list(connection.hgetall(key).items()),
        b"list": lambda key: connection.lrange(key, 0, -1),
        b"set": lambda key: sorted(connection.smembers(key)),
        b"zset": lambda key: [
            (member, f"{score:.17g}") for member, score in connection.zrange(key, 0, -1, withscores=True)
        ],
        b"stream": lambda key: [(entry_id, list(fields.items())) for entry_id, fields in connection.xrange(key)],
    }
    types = {key: connection.type(key) for key in sorted(connection.scan_iter())}
    return [(key, kind, connection.pttl(key), readers[kind](key)) for key, kind in types.items() if kind in readers]


def read_samples(checkout):
    """Return the starters' samples with the content of their files, except for those that name a URL."""
    samples = {}
    for path in sorted(checkout.glob("skills/*/samples/*.json")):
        sample = json.loads(path.read_text("utf-8"))
        sample["files"] = {Path(name).name: (path.parent / name).read_bytes() for name in sample.get("files", [])}
        if "url" not in sample["input"]:
            samples[f"{path.parents[1].name}/{path.stem}"] = sample
    return samples


def write_snapshot(checkout, directory):
    with (
        harness.RedisServer(directory / "redis") as server,
        harness.Cluster(directory / "project", server, prefix="released") as cluster,
    ):
        cluster.configure(CONFIG, functions=FUNCTIONS)
        worker = cluster.worker(slots=4)
        publish_skills(cluster)
        tokens = create_tokens(cluster)
        with skillq.Client(cluster.serve(), token=tokens["shop"]) as shop:
            job_ids = submit_jobs(cluster, shop, worker)
        snapshot = {"time": int(time.time()), "job_ids": job_ids, "tokens": tokens, "views": read_views(cluster)}
        snapshot["keys"] = read_keys(server.url)
    paths = [cluster.folder / "functions.py", cluster.folder / "skillq.toml", *(cluster.folder / "store").iterdir()]
    snapshot["files"] = {str(path.relative_to(cluster.folder)): path.read_bytes() for path in paths}
    snapshot["samples"] = read_samples(checkout)
    text = json.dumps(snapshot, default=lambda value: value.decode("latin-1"))
    text = text.replace(str(cluster.folder), "<PROJECT>").replace(str(checkout), "/checkout")
    text = re.sub(rf"\b{re.escape(socket.gethostname())}\b", "released-host", text)
    Path(__file__).with_name("snapshot.json.xz").write_bytes(lzma.compress(text.encode()))


if __name__ == "__main__":
    checkout = Path(sys.argv[1]).resolve()
    assert Path(skillq.__file__).is_relative_to(checkout), "Run this with the checkout's own Python."
    sys.path.insert(0, str(checkout))
    from tests import harness

    with tempfile.TemporaryDirectory() as directory:
        write_snapshot(checkout, Path(directory))
