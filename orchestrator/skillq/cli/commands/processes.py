"""The commands that start and stop processes: `worker` and `flower`, which run Celery, and `up` and `down`."""

import argparse
import os
import re
import secrets
import sys
from pathlib import Path
from typing import NoReturn

from skillq.catalog.manifest import NAME_PATTERN
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser, UsageError
from skillq.config import Config
from skillq.errors import SkillqError
from skillq.local import http_listener
from skillq.local.paths import LocalPaths
from skillq.local.stack import LocalStack
from skillq.settings import Settings
from skillq.storage import health
from skillq.storage.redis_config import RedisConfig
from skillq.storage.sync_transport import RedisTransport


def define_worker(parser: Parser) -> None:
    examples = ["worker --domain data --domain text --concurrency 4"]
    arguments.bind_handler(parser, start_worker, examples=examples, has_json_option=False)
    parser.add_argument(
        "--domain", action="append", default=[], help="a domain to consume (default: all, including new ones)"
    )
    slots = parser.add_mutually_exclusive_group()
    slots.add_argument(
        "--concurrency",
        type=arguments.parse_positive_int,
        metavar="N",
        help="the number of slots (default: one per CPU)",
    )
    slots.add_argument(
        "--autoscale", type=_parse_slot_range, metavar="MIN,MAX", help="vary the number of slots with the backlog"
    )
    parser.add_argument("--name", help="the worker's name in Celery and Flower")
    parser.add_argument("--verbose", action="store_true", help="log every job, not only those that fail")


def define_flower(parser: Parser) -> None:
    arguments.bind_handler(parser, start_flower, examples=["flower --port 5555"], has_json_option=False)
    parser.description = f"{parser.description} The login is FLOWER_BASIC_AUTH (user:password), or a generated one."
    parser.add_argument("--port", type=arguments.parse_positive_int, default=5555, help="default: 5555")
    parser.add_argument("--address", default="127.0.0.1", help="default: 127.0.0.1")


def define_up(parser: Parser) -> None:
    arguments.bind_handler(parser, start_local_stack)
    parser.add_argument(
        "--port",
        type=arguments.parse_positive_int,
        help=f"the HTTP port (default: {http_listener.DEFAULT_PORT}, or any free port if that is in use)",
    )


def define_down(parser: Parser) -> None:
    arguments.bind_handler(parser, stop_local_stack)


def start_worker(args: Args) -> NoReturn:
    domains = [name.strip().lower() for value in args.domain for name in value.split(",")]
    for domain in domains:
        if not re.fullmatch(NAME_PATTERN, domain):
            raise UsageError(f"--domain {domain!r} cannot name a domain. Use letters, digits and the characters ._-")
    if sys.platform != "linux":
        raise SkillqError("SANDBOX_UNAVAILABLE", "Workers need Linux. Run them with `docker compose up`.")
    # These two calls report configuration errors before Celery starts. The second also starts the local stack.
    Config.load(Path.cwd())
    resolve_redis_config()

    name = args.name or f"{'-'.join(domains) or 'all'}-{os.getpid()}"
    celery_argv = ["worker", "--hostname", name if "@" in name else f"{name}@%h"]
    if domains:
        celery_argv += ["--queues", ",".join(f"skillq.{domain}" for domain in domains)]
    if slot_count := args.autoscale[0] if args.autoscale else args.concurrency:
        celery_argv += ["--concurrency", str(slot_count)]
    variables = {
        "SKILLQ_LOG": "DEBUG" if args.verbose else "INFO",
        "SKILLQ_AUTOSCALE": ",".join(map(str, args.autoscale or ())),
    }
    _exec_celery(celery_argv, variables)


def start_flower(args: Args) -> NoReturn:
    # An unreachable Redis and a port that is in use are reported here, before Flower starts.
    RedisTransport(resolve_redis_config()).run(health.get_redis_info())
    http_listener.create_listener(args.address, args.port).close()
    if login := os.environ.get("FLOWER_BASIC_AUTH"):
        login_hint = "the login in FLOWER_BASIC_AUTH"
    else:
        login = f"skillq:{secrets.token_urlsafe(12)}"
        login_hint = f"login {login}"
    output.print_diagnostic(f"Flower is at http://{args.address}:{args.port} with {login_hint}")
    _exec_celery(["flower", f"--address={args.address}", f"--port={args.port}"], {"FLOWER_BASIC_AUTH": login})


def start_local_stack(args: Args) -> None:
    settings = Settings.load()
    if settings.url:
        raise UsageError("`up` is for the local stack, but SKILLQ_URL is set. For that Redis, run `skillq worker`")
    stack = LocalStack.for_working_directory(settings)
    stack.ensure_current(keep_running=True)
    redis_url = stack.paths.redis_url
    http_url = None
    token = None
    try:
        http_listener.require_server_extra()
    except SkillqError as error:
        output.print_diagnostic(error.message)
    else:
        http_url = stack.start_http_server(args.port)
        token = http_listener.get_local_token(stack.paths, stack.endpoint)
    if args.json:
        output.print_json({"url": redis_url, "log": str(stack.paths.log_file), "http": http_url, "token": token})
        return
    output.print_text(f"The local stack is up until `skillq down`. From other directories, use SKILLQ_URL={redis_url}")
    if http_url:
        output.print_text(f"For apps and agents: SKILLQ_URL={http_url} SKILLQ_TOKEN={token}")
        output.print_text(f"The console: {http_url}/#token={token}")


def stop_local_stack(args: Args) -> None:
    was_running = LocalStack(LocalPaths.for_project(Path.cwd()), Settings.load().prefix).stop()
    if args.json:
        output.print_json({"stopped": was_running})
    elif was_running:
        output.print_text("Stopped. Queued jobs resume at the next start.")
    else:
        output.print_text("No local stack runs here.")


def resolve_redis_config() -> RedisConfig:
    """Return the Redis of SKILLQ_URL. If that is unset, start the local stack and keep it running."""
    settings = Settings.load()
    if settings.is_remote:
        raise SkillqError("FORBIDDEN", "Only the operator can do this, with the Redis URL in SKILLQ_URL.")
    if settings.url:
        return RedisConfig.from_url(settings.url, settings.prefix)
    stack = LocalStack.for_working_directory(settings)
    stack.ensure_current(keep_running=True)
    return stack.endpoint


def _parse_slot_range(text: str) -> list[int]:
    """Return [minimum, maximum]. Celery's own option takes MAX,MIN, so either order is accepted."""
    parts = text.split(",")
    if len(parts) != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers, such as 1,8")
    return sorted(arguments.parse_positive_int(part.strip()) for part in parts)


def _exec_celery(argv: list[str], variables: dict[str, str]) -> NoReturn:
    """Replace this process with Celery. Secrets go in the environment `variables`, which `ps` does not show."""
    os.execve(sys.executable, [sys.executable, "-P", "-m", "skillq_workers", *argv], os.environ | variables)
