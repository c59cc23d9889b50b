"""The `doctor` command: check Redis, the workers, the sandbox and the project, and suggest a fix for each failure."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from skillq.catalog import catalog_queries
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser
from skillq.cli.commands import status
from skillq.client.sync_client import Client
from skillq.config import Config
from skillq.errors import SkillqError
from skillq.files import blob_store
from skillq.jobs import blockers
from skillq.monitoring import overview
from skillq.settings import Settings
from skillq.storage import health
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport
from skillq_sandbox.models import SandboxUnavailableError

CheckStatus = Literal["ok", "warning", "failed"]


class CheckResult(NamedTuple):
    """One line of the report. The field names are the keys of the JSON output."""

    name: str
    status: CheckStatus
    found: str
    """What the check observed."""
    fix: str = ""


def define_doctor(parser: Parser) -> None:
    arguments.bind_handler(parser, run_checks)


def run_checks(args: Args) -> int:
    settings = Settings.load()
    if settings.is_remote:
        checks = [*_check_http_server(), *_check_project()]
    else:
        redis_checks = _check_cluster(settings) if settings.url else _check_local_mode(settings)
        checks = [*redis_checks, _check_sandbox(settings), *_check_project()]
    if args.json:
        output.print_json([check._asdict() for check in checks])
    else:
        for check in checks:
            output.print_text(f"{check.status:<8} {check.name}: {check.found}")
            if check.fix:
                output.print_text(f"         fix: {check.fix}")
    return 1 if any(check.status == "failed" for check in checks) else 0


def _check_http_server() -> Iterator[CheckResult]:
    try:
        with Client() as client:
            yield CheckResult("server", "ok", f"the token may use {output.format_count(len(client.skills()), 'skill')}")
        yield from _check_workers_and_stalls(status.read_overview(starts_stack=False))
    except SkillqError as error:
        yield CheckResult("server", "failed", error.message, "correct SKILLQ_URL and SKILLQ_TOKEN")


def _check_local_mode(settings: Settings) -> Iterator[CheckResult]:
    if not settings.allow_local or sys.platform != "linux":
        problem = "SKILLQ_URL is not set, and local mode is off here."
        yield CheckResult("redis", "failed", problem, "export SKILLQ_URL=redis://HOST")
        return
    from skillq.local import processes

    if redis_path := processes.find_redis():
        yield CheckResult("redis", "ok", f"local mode will use {redis_path}")
    else:
        yield CheckResult("redis", "failed", "redis-server is not installed.", _format_install_command("redis-server"))


def _check_cluster(settings: Settings) -> Iterator[CheckResult]:
    try:
        transport = RedisTransport(RedisConfig.from_url(settings.url or "", settings.prefix))
        redis_info = transport.run(health.check_redis())
        skills = transport.run(catalog_queries.list_manifests())
        version_blockers = transport.run(blockers.explain_version_blockers([skill.digest for skill in skills]))
        cluster, _ = transport.run(overview.get_overview(1, detailed=True))
        file_store_checks = _check_file_store(transport)
        transport.close()
    except SkillqError as error:
        fix = "start Redis, or correct SKILLQ_URL" if error.retryable else ""
        yield CheckResult("redis", "failed", error.message, fix)
        return
    yield CheckResult("redis", "ok", f"{redis_info['redis_version']} at {transport.config.display_url}")
    if redis_info["aof_enabled"] != "1":
        yield CheckResult("redis", "warning", "a restart would lose jobs.", "set `appendonly yes` in redis.conf")
    if redis_info["maxmemory"] == "0":
        yield CheckResult("redis", "warning", "it has no memory limit.", "set `maxmemory` in redis.conf")
    elif int(redis_info["used_memory"]) > 0.8 * int(redis_info["maxmemory"]):
        yield CheckResult("redis", "failed", "it is nearly full, so submissions are refused.", health.FREE_MEMORY_HINT)
    yield from file_store_checks
    if not skills:
        yield CheckResult("catalog", "warning", "nothing is published.", "skillq publish")
    elif not version_blockers:
        yield CheckResult("workers", "ok", f"they serve all {output.format_count(len(skills), 'published skill')}")
    stall_problems = {stall.problem for stall in cluster.list_all_stalls()}
    for blocker in version_blockers:
        if blocker.problem not in stall_problems:  # A blocker that already affects jobs is reported as a stall.
            yield CheckResult("workers", "warning", blocker.problem, blocker.fix)
    yield from _check_workers_and_stalls(cluster)


def _check_file_store(transport: RedisTransport) -> list[CheckResult]:
    try:
        transport.run(blob_store.check_file_store())
    except SkillqError as error:
        return [CheckResult("files", "failed", error.message, "free space in the file store, or correct [files] url")]
    return []


def _check_workers_and_stalls(cluster: overview.Overview) -> Iterator[CheckResult]:
    for worker in cluster.workers:
        for problem in (worker.problem, worker.sandbox_problem):
            if problem:
                yield CheckResult("workers", "warning", f"{worker.name}: {problem}")
    for stall in cluster.list_all_stalls():
        yield CheckResult("jobs", "warning" if stall.is_warning else "failed", stall.format_problem(), stall.fix)


def _check_sandbox(settings: Settings) -> CheckResult:
    # With SKILLQ_URL, this machine may be only a client, which needs no sandbox.
    failure_status: CheckStatus = "warning" if settings.url else "failed"
    if sys.platform != "linux":
        return CheckResult("sandbox", failure_status, "workers need Linux.", "docker compose up")
    if not shutil.which("bwrap"):
        return CheckResult(
            "sandbox", failure_status, "bubblewrap is not installed.", _format_install_command("bubblewrap")
        )
    from skillq_sandbox import self_test

    try:
        self_test.run_self_test()
    except SandboxUnavailableError as error:
        return CheckResult("sandbox", failure_status, error.problem, error.fix)
    return CheckResult("sandbox", "ok", "ran a confined program")


def _check_project() -> Iterator[CheckResult]:
    """Check skillq.toml, the scratch directory and the skills of the working directory."""
    project_directory = Path.cwd()
    try:
        config = Config.load(project_directory)
    except SkillqError as error:
        yield CheckResult("skillq.toml", "failed", error.message)
        return
    if sys.platform == "linux":
        try:
            config.create_scratch_directory().close()
        except SkillqError as error:
            yield CheckResult("scratch", "warning", error.message)  # A client needs no scratch directory.
    collection = config.load_skills(project_directory)
    collection.resolve_duplicate_names()
    for diagnostic in collection.errors:
        yield CheckResult("skills", "failed", str(diagnostic))
    yield CheckResult("skills", "ok", f"{len(collection.skills):,} load from this directory")


def _format_install_command(package: str) -> str:
    if shutil.which("apt-get") or not shutil.which("micromamba"):
        return f"sudo apt install {package}"
    return f"micromamba install -c conda-forge {package}"
