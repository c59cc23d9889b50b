"""The `status` command, which shows each domain's load, and the `health` command, which is for probes and alerts."""

import os
import socket

from skillq.catalog import catalog_queries
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser
from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.monitoring import overview, worker_status
from skillq.monitoring.overview import Overview
from skillq.monitoring.stalls import Stall
from skillq.monitoring.worker_status import WorkerReport
from skillq.storage.sync_transport import RedisTransport

_SAMPLE_COUNT = 13  # Metric samples are 5 seconds apart, so these span the last minute.


def define_status(parser: Parser) -> None:
    arguments.bind_handler(parser, show_status)


def define_health(parser: Parser) -> None:
    arguments.bind_handler(parser, check_health, examples=["health", "health --domain data", "health --worker data-1"])
    parser.description = (
        f"{parser.description} By default it checks the workers on this host, and the jobs of their domains."
    )
    target = parser.add_mutually_exclusive_group()
    target.add_argument("--worker", metavar="NAME", help="check the worker that was started with `--name NAME`")
    target.add_argument("--domain", help="check that at least one worker is consuming this domain")
    parser.add_argument("--live", action="store_true", help="check only that workers consume, for a liveness probe")


def show_status(args: Args) -> None:
    cluster = read_overview(starts_stack=True)
    if args.json:
        output.print_json(cluster)
        return
    header = ["domain", "queued", "oldest", "running", "workers", "slots", "done/s", "failed/s"]
    rows = [
        (
            domain.name,
            domain.depth,
            f"{domain.oldest_s:.0f} s" if domain.depth else "",
            domain.running,
            domain.workers,
            domain.slots,
            domain.success_per_s,
            domain.error_per_s,
        )
        for domain in cluster.domains
    ]
    output.print_table(header, rows, "Nothing is published yet.")
    for domain in cluster.domains:
        if domain.is_unserved:
            message = f'"{domain.name}" has jobs and no worker. To fix it: skillq worker --domain {domain.name}'
            output.print_diagnostic(message)
    for stall in cluster.list_all_stalls():
        if stall.reason != "no_worker":  # That was reported above.
            output.print_diagnostic(_describe_stall(stall))


def check_health(args: Args) -> int:
    """Exit with 1 for a problem of the checked workers or their domains. Other stalls are only warnings."""
    cluster = read_overview(starts_stack=False)
    if args.domain:
        domains = {args.domain.lower()}
        is_served = any(domain.name in domains and domain.workers for domain in cluster.domains)
        problems = [] if is_served else [f'No worker is consuming the domain "{args.domain}".']
        workers = [worker for worker in cluster.workers if not domains.isdisjoint(worker.domains)]
    else:
        workers = _find_workers(args.worker)
        domains = {domain for worker in workers for domain in worker.domains}
        problems = [f"{worker.name}: {worker.problem}" for worker in workers if worker.problem]
        if not workers:
            problems.append(f"There is no worker {f'named {args.worker}' if args.worker else 'on this host'}.")

    warnings: list[str] = []
    if not args.live:
        for worker in workers:
            if worker.sandbox_problem:
                is_problem = not args.domain and _has_sandboxed_skills(worker.domains)
                (problems if is_problem else warnings).append(f"{worker.name}: {worker.sandbox_problem}")
        for stall in cluster.list_all_stalls():
            is_problem = not stall.is_warning and stall.domain in ("", *domains)
            (problems if is_problem else warnings).append(_describe_stall(stall))

    if args.json:
        output.print_json({"healthy": not problems, "problems": problems, "warnings": warnings})
    else:
        output.print_text("\n".join([*problems, *(f"Warning: {warning}" for warning in warnings)]) or "Healthy.")
    return 1 if problems else 0


def read_overview(*, starts_stack: bool) -> Overview:
    """Return the cluster's overview. In local mode, `starts_stack` says whether to start a stopped stack."""
    with Client() as client:
        if client.redis_config is None:
            from skillq.api.analytics_endpoints import GET_OVERVIEW, OverviewParams  # Only a token needs these.
            from skillq.http_client.endpoint_calls import call_endpoint

            return client.run_operation(call_endpoint(GET_OVERVIEW, query=OverviewParams(pulses=_SAMPLE_COUNT)))
        run_operation = client.run_operation if starts_stack else RedisTransport(client.redis_config).run
        cluster, _ = run_operation(overview.get_overview(_SAMPLE_COUNT, detailed=True))
        return cluster


def _describe_stall(stall: Stall) -> str:
    return f"{stall.format_problem()} To fix it: {stall.fix}"


def _find_workers(name: str | None) -> list[WorkerReport]:
    """Return the worker called `name`, or else those on this host, including any that have stopped reporting."""
    hostname = socket.gethostname()

    def is_selected(worker: WorkerReport) -> bool:
        is_local = worker.host == hostname
        if is_local and worker.problem == worker_status.NOT_REPORTING and not os.path.exists(f"/proc/{worker.pid}"):
            return False  # Its process has exited, and another worker may have replaced it.
        return name in (worker.name, worker.name.partition("@")[0]) if name else is_local

    return list(filter(is_selected, _connect_as_operator().run(worker_status.list_worker_reports())))


def _has_sandboxed_skills(domains: list[str]) -> bool:
    manifests = _connect_as_operator().run(catalog_queries.list_manifests())
    return any(manifest.domain in domains and manifest.kind in ("typed", "script") for manifest in manifests)


def _connect_as_operator() -> RedisTransport:
    redis_config = Client().redis_config
    if redis_config is None:
        raise SkillqError("FORBIDDEN", "Checking workers takes the Redis URL. With a token, use --domain.")
    return RedisTransport(redis_config)
