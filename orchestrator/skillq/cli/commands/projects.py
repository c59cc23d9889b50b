"""The `tokens` and `projects` commands: manage tokens and project settings, and show the audit log and usage."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import msgspec

from skillq.auth import audit_log, projects, tokens
from skillq.auth.principal import OPERATOR, Permission, Principal
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser, SubcommandGroup, UsageError
from skillq.client.sync_client import Client
from skillq.releases import rollout
from skillq.results import Record

_PERMISSION_HELP = {
    "approve": "may approve and reject its project's jobs. Never give this to an agent",
    "publish": "may publish skills under names that no other source has",
    "admin": "has both of those permissions, and may read and control the jobs of every project",
    "monitor": "without other permissions, may read /metrics and nothing else",
}
_INTERNAL_TOKEN_FIELDS = ("sha256", "rate_jobs", "rate_s")
_MAX_USAGE_DAYS = 400


def define_tokens(parser: Parser) -> None:
    group = SubcommandGroup(parser)
    subparser = group.add_command(
        "create",
        create_token,
        "Create a token. It is printed only once.",
        ["tokens create shop --allow 'orders.*' --rate 20/s --expires 90d"],
    )
    subparser.add_argument("project")
    subparser.add_argument("--name", default="", help="a label that says what it is for")
    subparser.add_argument(
        "--allow", metavar="GLOB", action="append", default=[], help="skills that it may use (default: all)"
    )
    subparser.add_argument("--domain", action="append", default=[], help="domains that it may use (default: all)")
    subparser.add_argument(
        "--rate", metavar="N/s", help="its rate limit in jobs, across all servers: 20/s, 500/min (default: no limit)"
    )
    subparser.add_argument(
        "--max-open",
        metavar="N",
        type=arguments.parse_positive_int,
        help="its limit of unfinished jobs (default: none)",
    )
    subparser.add_argument(
        "--expires", metavar="WHEN", type=arguments.parse_duration_or_time, help="90d, 2030-01-31 (default: never)"
    )
    for permission, help_text in _PERMISSION_HELP.items():
        subparser.add_argument(f"--{permission}", action="store_true", help=help_text)

    subparser = group.add_command("list", list_tokens, "List tokens.")
    subparser.add_argument("project", nargs="?")

    subparser = group.add_command("revoke", revoke_token, "Revoke a token. Its jobs continue, and its schedules stop.")
    subparser.add_argument("id", metavar="ID|TOKEN")


def define_projects(parser: Parser) -> None:
    group = SubcommandGroup(parser)
    subparser = group.add_command(
        "set",
        update_project,
        "Change a project's settings, and show them.",
        ["projects set shop --webhook-host hooks.example.com", f"projects set {OPERATOR.project} --adhoc on"],
    )
    subparser.add_argument("project", help=f"callers with the Redis URL are the project `{OPERATOR.project}`")
    subparser.add_argument("--adhoc", choices=["on", "off"], help="whether it may run unpublished workflows")
    subparser.add_argument(
        "--webhook-host", metavar="HOST", action="append", help="replace the allowed webhook hosts; '' allows none"
    )
    subparser.add_argument(
        "--pin", metavar="NAME@VERSION", action="append", default=[], help="set its default version; @latest unpins"
    )
    subparser.add_argument("--new-secret", action="store_true", help="sign its webhooks with a new secret")

    subparser = group.add_command(
        "audit",
        show_audit_log,
        "Show calls, refusals, decisions and publishes, latest first.",
        ["projects audit shop --kind refusal"],
    )
    subparser.add_argument("project", nargs="?")
    subparser.add_argument("--kind", choices=get_args(audit_log.AuditKind))
    subparser.add_argument("--limit", type=arguments.parse_positive_int, default=50, help="default: 50")
    subparser.add_argument(
        "--until", type=arguments.parse_duration_or_time, metavar="WHEN", help="only earlier entries"
    )

    subparser = group.add_command(
        "usage", show_usage, "Show how many jobs finished each day, and how long they ran.", ["projects usage --days 7"]
    )
    subparser.add_argument("project", nargs="?")
    subparser.add_argument("--days", type=arguments.parse_positive_int, default=30, help="default: 30")


def create_token(args: Args) -> None:
    # An empty list allows everything, so an empty value, such as an unset shell variable, must not produce one.
    if not all(_split_values([value]) for value in (*args.allow, *args.domain)):
        raise UsageError("--allow and --domain need a value")
    operation = tokens.create_token(
        args.project,
        name=args.name,
        allow=_split_values(args.allow),
        domains=_split_values(args.domain),
        rights=[permission for permission in get_args(Permission) if getattr(args, permission)],
        rate=args.rate,
        max_open=args.max_open,
        expires=args.expires,
    )
    with Client() as client:
        secret, principal = client.run_operation(operation)
    if args.json:
        output.print_json({"token": secret} | _get_public_fields(principal))
    else:
        output.print_text(secret)
        output.print_diagnostic(
            f"That is token {principal.id} of the project {principal.project}. It cannot be shown again."
        )


def list_tokens(args: Args) -> None:
    with Client() as client:
        principals = client.run_operation(tokens.list_tokens())
    if args.project:
        principals = [principal for principal in principals if principal.project == args.project.lower()]
    if args.json:
        output.print_json([_get_public_fields(principal) for principal in principals])
        return
    header = ["id", "project", "name", "state", "expires", "rate", "max open", "rights", "domains", "allow"]
    rows = [
        (
            token.id,
            token.project,
            token.name,
            _get_token_state(token),
            token.expires_at,
            token.rate,
            token.max_open,
            token.rights,
            token.domains,
            token.allow,
        )
        for token in principals
    ]
    output.print_table(header, rows, "There are no tokens. `skillq tokens create PROJECT` creates one.")


def revoke_token(args: Args) -> None:
    with Client() as client:
        principal = client.run_operation(tokens.revoke_token(args.id))
    if args.json:
        output.print_json(_get_public_fields(principal))
    else:
        output.print_text(f"Revoked token {principal.id} of the project {principal.project}.")


def update_project(args: Args) -> None:
    allows_adhoc = None if args.adhoc is None else args.adhoc == "on"
    webhook_hosts = None if args.webhook_host is None else _split_values(args.webhook_host)
    with Client() as client:
        for reference in args.pin:
            if not reference.partition("@")[2]:
                raise UsageError(f"--pin takes a version, as in {reference}@1, or {reference}@latest for none")
            project_name = projects.normalize_project_name(args.project)
            for warning in client.run_operation(rollout.pin_version(project_name, reference)):
                output.print_diagnostic(f"warning: {warning}")
        project = client.run_operation(
            projects.update_project(args.project, allows_adhoc, webhook_hosts, args.new_secret)
        )
    if args.json:
        output.print_json(project)
    else:
        output.print_fields(project.to_dict() | {"adhoc": "on" if project.adhoc else "off"})


def show_audit_log(args: Args) -> None:
    until = datetime.now(UTC) - args.until if isinstance(args.until, timedelta) else args.until
    with Client() as client:
        entries = client.run_operation(client.service.list_audit_entries(args.project, args.kind, args.limit, until))
    _print_records(args, entries, ["at", "project", "token", "kind", "skill", "job_id", "jobs", "code", "by", "detail"])


def show_usage(args: Args) -> None:
    with Client() as client:
        usage = client.run_operation(client.service.get_usage(args.project, min(args.days, _MAX_USAGE_DAYS)))
    _print_records(args, usage, audit_log.DailyUsage.__struct_fields__)


def _print_records(args: Args, records: Sequence[Record], field_names: Sequence[str]) -> None:
    if args.json:
        output.print_json(records)
    else:
        rows = [[record[name] for name in field_names] for record in records]
        output.print_table(field_names, rows, "Nothing has been recorded.")


def _split_values(option_values: list[str]) -> list[str]:
    """Split the values of a repeated option at commas and spaces."""
    return [item for value in option_values for item in value.replace(",", " ").split()]


def _get_token_state(token: Principal) -> str:
    if token.revoked_at:
        return "revoked"
    if token.expires_at and token.expires_at < datetime.now(UTC):
        return "expired"
    return "valid"


def _get_public_fields(token: Principal) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(token).items() if name not in _INTERNAL_TOKEN_FIELDS}
