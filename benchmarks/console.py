"""Time every request that the console's pages make, on a large cluster: python -m benchmarks.console

Finished jobs are copies of real ones, made inside Redis, with their skill, domain, project, code and times changed, and
entered in the same lists. The open jobs, the workflows and the jobs that rare filters find are real, and the oldest.
"""

import argparse
import json
import statistics
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx2

import skillq
from skillq.monitoring.overview import MAX_METRIC_SAMPLES
from tests.harness import Cluster, RedisServer, wait_until, write_skill

TARGET_MS, DOMAINS, PAGE = 200, 50, 50
SAMPLES = Path(__file__).parents[1] / "skills/monthly_reconcile/samples/files"
VERBS = ("count", "clean", "translate", "summarize", "export", "merge", "validate", "resize", "classify", "archive")
NOUNS = ("invoices", "orders", "images", "tickets", "contracts", "tables", "emails", "payments", "reports")
CODE = "import skillq\ndef run(fail=''):\n    if fail: raise skillq.SkillError(fail, 'No.')\n    return {'ok': True}"

# ARGV: the prefix, the first and last number, how many skills have jobs, the domains, then a job for each status.
COPY = """
local prefix, call, clock = ARGV[1], redis.call, redis.call('TIME')
local models, codes = {success = ARGV[6], error = ARGV[7], cancelled = ARGV[8]}, {'TIMEOUT', 'SKILL_ERROR', 'EMPTY'}
math.randomseed(ARGV[2])
for n = tonumber(ARGV[2]), tonumber(ARGV[3]) do
  local id, draw = string.format('%08x-0000-4000-8000-%012x', n * 2654435761 % 2 ^ 32, n), math.random()
  local status = draw < 0.9 and 'success' or draw < 0.98 and 'error' or 'cancelled'
  local number, project = math.floor(math.random() ^ 3 * ARGV[4]), math.floor(math.random() ^ 2 * 20)
  local job, skill, list = prefix .. 'job:' .. id, 'skill' .. number, prefix .. 'jobs:' .. status
  local at = string.format('%d', clock[1] * 1e6 + clock[2] + n - ARGV[2])
  call('COPY', prefix .. 'job:' .. models[status], job)
  call('COPY', prefix .. 'data:' .. models[status], prefix .. 'data:' .. id)
  call('HSET', job, 'skill', skill, 'domain', 'domain' .. number % ARGV[5], 'project', 'project' .. project,
    'created', at, 'changed', at)
  if status == 'error' then call('HSET', job, 'code', codes[math.random(#codes)]) end
  for _, key in ipairs({list, list .. '@project' .. project, list .. '/' .. skill}) do call('ZADD', key, at, id) end
end
"""


def publish_skills(cluster: Cluster, skills: int) -> None:
    for n in range(skills):
        description = f"{VERBS[n % len(VERBS)]} the {NOUNS[n % len(NOUNS)]} of team {n}"
        write_skill(
            cluster.directory / "many", f"skill{n}", CODE, description=description, domain=f"domain{n % DOMAINS}"
        )
    assert not cluster.client.publish(cluster.directory / "many").refused
    cluster.client.publish("starters")
    cluster.add_skill("rare", CODE, domain="rare")
    cluster.add_skill("item", CODE, domain="data")
    cluster.add_skill("unserved", CODE, domain="unserved")
    cluster.add_skill("confirmed", CODE, domain="rare", confirm=True)
    cluster.add_workflow("wide", "steps: [{id: each, for_each: input.items, skill: item}]")


def run_real_jobs(cluster: Cluster) -> dict[str, str]:
    client, files = cluster.client, {path.name: path.read_bytes() for path in SAMPLES.iterdir()}
    cluster.start_worker(*(word for name in ("rare", "data", "web") for word in ("--domain", name)))
    waiting_job, cancelled = client.submit("monthly_reconcile", {"min_rate": 1}, files=files), client.submit("unserved")
    cancelled.cancel()
    ids = {
        "success": client.run("rare").job_id,
        "error": client.run("rare", {"fail": "RARE"}).job_id,
        "cancelled": cancelled.id,
        "workflow": client.run("monthly_reconcile", files=files).job_id,
        "wide": client.run("wide", {"items": [0] * 1000}).job_id,
        "asking": waiting_job.id,
    }
    ids["replay"] = client.job(ids["success"]).replay().after.job_id
    wait_until(waiting_job.approvals, 60)
    with skillq.Client(cluster.http_url, token=cluster.create_token("rare")) as rare:
        rare.run("rare")
    for _ in range(5000):
        ids["queued"] = client.submit("unserved").id
    for _ in range(1000):
        ids["confirm"] = client.submit("confirmed").id
    return ids


def copy_jobs(cluster: Cluster, ids: dict[str, str], jobs: int, skills: int) -> datetime:
    """Create `jobs` copies of finished jobs, and return their median creation time."""
    copy, times = cluster.server.client.register_script(COPY), []
    models = (ids["success"], ids["error"], ids["cancelled"])
    for first in range(0, jobs, 5000):
        copy(args=[cluster.get_key(""), first, min(first + 5000, jobs) - 1, min(skills, 500), DOMAINS, *models])
        times.append(datetime.now(UTC))
    return times[len(times) // 2]


def fill_charts(cluster: Cluster) -> None:
    """Store half an hour of metric samples in the format that workers write."""
    now_us, redis = int(time.time() * 1e6), cluster.server.client
    pulses = [
        json.dumps(
            [now_us - (MAX_METRIC_SAMPLES - n) * 5_000_000, {f"domain{d}": [d, 90 * n, n] for d in range(DOMAINS)}]
        )
        for n in range(MAX_METRIC_SAMPLES)
    ]
    redis.pipeline().delete(cluster.get_key("pulse")).rpush(cluster.get_key("pulse"), *pulses).execute()


def list_page_requests(ids: dict[str, str], halfway: datetime, skills: int) -> dict[str, list[str]]:
    def list_job_paths(name: str, *parts: str) -> list[str]:
        return [f"jobs?parent={ids[name]}&limit=25", *(f"jobs/{ids[name]}/{part}" for part in ("inspection", *parts))]

    def list_search_paths(*queries: str) -> list[str]:
        return [f"jobs?limit={PAGE}&{query}" for query in queries]

    middle, description = f"{halfway:%Y-%m-%dT%H:%M:%S}Z", ("", "/history", "/instructions", "/control", "/graph")
    return {
        "Navigation": ["me", "overview?pulses=1"],
        "Overview": ["overview?pulses=120", f"overview?pulses={MAX_METRIC_SAMPLES}", "jobs?status=error&limit=6"],
        "Catalog": [f"catalog?limit=48&{query}" for query in ("", f"offset={skills - 48}", "domain=domain7")],
        "Catalog, searched": [f"catalog?limit=48&q={q}" for q in ("merge+invoices", "skill", "clean&domain=domain1")],
        "A skill": [*(f"skills/monthly_reconcile{part}" for part in description), "suggestions?skill=rare"],
        "Jobs": list_search_paths("", "status=error", "status=queued", f"since={middle}", f"until={middle}"),
        "Jobs, common filters": list_search_paths("skill=skill0", "domain=domain3", "code=TIMEOUT", "project=project5"),
        "Jobs, a rare skill or project": list_search_paths(
            "skill=rare", "project=rare", "skill=skill400&project=project19"
        ),
        "Jobs, a rare code": list_search_paths("code=RARE"),
        "Jobs, a rare domain": list_search_paths("domain=rare&status=success", "domain=nowhere"),
        "Jobs, the operator's": list_search_paths("project=operator&status=success"),
        "A job": [
            *list_job_paths("error"),
            *list_job_paths("queued", "obstacles"),
            *list_job_paths("replay", "comparison"),
        ],
        "A workflow's job": [
            *list_job_paths("workflow", "steps", "graph"),
            *list_job_paths("asking", "steps", "approvals"),
        ],
        "A trace": [f"traces/{ids['workflow']}"],
        "A workflow of 1,000 jobs": list_job_paths("wide", "steps", "graph"),
        "Its trace": [f"traces/{ids['wide']}"],
        "Approvals": ["approvals?limit=20", f"jobs/{ids['confirm']}/inspection"],
    }


def time_request(http: httpx2.Client, path: str) -> list[float]:
    """Return the milliseconds of each request for `path`. Job lists are followed until a page is full."""
    times: list[float] = []
    more, job_count = "", 0
    while True:
        started_at = time.perf_counter()
        response = http.get(path + more)
        times.append((time.perf_counter() - started_at) * 1000)
        body: Any = response.raise_for_status().json()
        if not path.startswith(f"jobs?limit={PAGE}") or not body["cursor"]:
            return times
        if (job_count := job_count + len(body["jobs"])) >= PAGE:
            return times
        more = f"&cursor={body['cursor']}"


def measure_page(http: httpx2.Client, paths: list[str], rounds: int) -> tuple[float, float, str]:
    """Return the slowest path's median ms, the maximum ms, and a summary of the longest paginated search."""
    runs = [[time_request(http, path) for _ in range(rounds)] for path in paths]
    by_path = [[each for run in of_path for each in run] for of_path in runs]
    longest = max((sorted(of_path, key=sum)[rounds // 2] for of_path in runs), key=sum)
    search_summary = f"{sum(longest) / 1000:.1f} s, in {len(longest)} requests" if len(longest) > 1 else ""
    return max(map(statistics.median, by_path)), max(map(max, by_path)), search_summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=1_000_000)
    parser.add_argument("--skills", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5, help="for each request")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as directory,
        RedisServer(Path(directory, "redis"), appendonly="no") as server,
        Cluster(Path(directory, "project"), server) as cluster,
    ):
        cluster.write_config()
        publish_skills(cluster, args.skills)
        cluster.start_server()
        ids, started_at = run_real_jobs(cluster), time.monotonic()
        halfway = copy_jobs(cluster, ids, args.jobs, args.skills)
        fill_charts(cluster)
        headers = {"Authorization": f"Bearer {cluster.create_token(rights=['admin'])}"}
        with httpx2.Client(base_url=f"{cluster.http_url}/v1/", headers=headers, trust_env=False, timeout=60) as http:
            stored = http.get("overview?pulses=1").json()
            print(f"{sum(stored['jobs'].values()):,} jobs in {stored['redis_bytes'] / 2**20:,.0f} MB,", end=" ")
            print(f"copied in {time.monotonic() - started_at:.0f} s.")
            listing, search = (time_request(http, path)[0] for path in ("catalog", "catalog?q=first"))
            print(f"A server's first look at the catalog takes {listing:.0f} ms, and its first search {search:.0f} ms.")
            print("\n| Page | Median, ms | Slowest, ms | A whole search |\n|---|--:|--:|--:|")
            slow = []
            for name, paths in list_page_requests(ids, halfway, args.skills).items():
                median, slowest_ms, search_summary = measure_page(http, paths, args.rounds)
                print(f"| {name} | {median:.0f} | {slowest_ms:.0f} | {search_summary} |", flush=True)
                slow += [name] * (slowest_ms >= TARGET_MS)
    raise SystemExit(f"Over {TARGET_MS} ms: {'; '.join(slow)}" if slow else 0)


if __name__ == "__main__":
    main()
