"""The `jobs` command, with its subcommands that read and control jobs. `job_traces` and `schedules` add the others."""

from typing import Any

import msgspec

from skillq.cli import arguments, job_progress, output
from skillq.cli.arguments import Args, Parser, SubcommandGroup, UsageError
from skillq.cli.commands import job_traces, run, schedules
from skillq.client.sync_client import Client, Job
from skillq.errors import SkillqError
from skillq.jobs import control
from skillq.results import FINAL_STATUSES, OPEN_STATUSES

_FILTER_NAMES = ("status", "skill", "domain", "code", "parent", "project", "since", "until")
_CANCEL_OUTCOMES = {1: "cancelled", 0: "had already ended", -1: "not found"}
_MAX_INPUT_CHARS = 2000


def define_jobs(parser: Parser) -> None:
    group = SubcommandGroup(parser)
    subparser = group.add_command(
        "list",
        list_jobs,
        "List jobs, latest change first.",
        ["jobs list --status error --skill data.profile --since 2h"],
    )
    _add_filter_options(subparser)
    subparser.add_argument("--limit", type=arguments.parse_positive_int, default=50, help="default: 50")

    subparser = group.add_command("show", show_job, "Show a job's status, input and result.")
    subparser.add_argument("id")
    arguments.add_output_directory_option(subparser)

    subparser = group.add_command("follow", follow_job, "Wait for a job, showing its progress.")
    subparser.add_argument("id")
    arguments.add_output_directory_option(subparser)
    arguments.add_timeout_option(subparser)

    subparser = group.add_command(
        "cancel",
        cancel_jobs,
        "Cancel jobs, by id or by filter.",
        ["jobs cancel ID", "jobs cancel --status queued --skill x"],
    )
    _add_selection_options(subparser)
    arguments.add_yes_option(subparser)

    subparser = group.add_command(
        "retry",
        retry_jobs,
        "Run failed jobs again, by id or by filter. Each retry is a new job, and a workflow resumes where it failed.",
        ["jobs retry ID", "jobs retry --code TIMEOUT"],
    )
    _add_selection_options(subparser)

    subparser = group.add_command(
        "approve", approve_job, "Approve a waiting job. For a workflow, approve the step that has waited longest."
    )
    _add_decision_options(subparser)

    subparser = group.add_command("reject", reject_job, "End a waiting job without running it.")
    _add_decision_options(subparser)
    subparser.add_argument("--reason", default="", help="included in the job's error message")

    subparser = group.add_command(
        "purge",
        purge_jobs,
        "Delete finished jobs now, with their results and idempotency keys.",
        ["jobs purge --status success --older-than 1h --yes"],
    )
    subparser.add_argument("--status", choices=FINAL_STATUSES, help="default: all three")
    subparser.add_argument(
        "--older-than", type=arguments.parse_seconds, default=0, metavar="DURATION", help="the time since they finished"
    )
    arguments.add_yes_option(subparser)

    job_traces.add_subcommands(group)
    schedules.add_subcommands(group)


def list_jobs(args: Args) -> None:
    with Client() as client:
        jobs = client.jobs(limit=args.limit + 1, **_get_filters(args))  # One more reveals whether the list is complete.
    is_truncated = len(jobs) > args.limit
    jobs = jobs[: args.limit]
    if args.json:
        output.print_json(jobs)
    else:
        rows = [(job.job_id, job.skill, job.status, job.attempts, job.changed_at, job.code) for job in jobs]
        output.print_table(["id", "skill", "status", "attempts", "changed", "code"], rows, "No jobs match.")
    if is_truncated:
        output.print_diagnostic(f"These are the latest {args.limit}. --limit shows more.")


def show_job(args: Args) -> None:
    with Client() as client:
        job = client.job(args.id)
        inspection = job.inspect()
        result = inspection.result
        if args.json:
            fields = {
                "input": inspection.input,
                "context": inspection.context,
                "steps": job.steps(),
                "approvals": job.approvals(),
            }
            output.print_json(inspection.info.to_dict() | result.to_dict() | fields)
        else:
            fields = {
                "input": msgspec.json.encode(inspection.input).decode()[:_MAX_INPUT_CHARS],
                "context": inspection.context,
                "progress": result.progress and result.progress.to_dict(),
                "usage": result.usage,
            }
            output.print_fields(msgspec.structs.asdict(inspection.info) | fields)
            if steps := job.steps():
                print()
                output.print_table(["step", "job"], [(job_progress.format_step(step), step.job_id) for step in steps])
            if result.final:
                print()
                output.print_result(result, as_json=False)
            elif reason := job_progress.describe_wait_reason(client, job):
                output.print_diagnostic(reason)
        run.save_or_list_output_files(job, result, args)


def follow_job(args: Args) -> int:
    with Client() as client:
        job = client.job(args.id)
        result = job_progress.wait_with_progress(client, job, args.timeout)
        run.save_or_list_output_files(job, result, args)
    return output.print_result(result, args.json)


def cancel_jobs(args: Args) -> int:
    """Exit with 1 if a job that was given by id had already ended or does not exist."""
    with Client() as client:
        job_ids = [client.job(job_id).id for job_id in args.ids]
        if _selects_by_filter(args):
            job_ids = _list_open_job_ids(client, _get_filters(args))
            if job_ids:
                arguments.require_confirmation(args, f"Cancel {output.format_count(len(job_ids), 'job')}?")
        replies = client.run_operation(client.service.decide_jobs("cancel", job_ids, None, ""))
    outcomes = [
        {"job_id": job_id, "outcome": _CANCEL_OUTCOMES[reply]} for job_id, reply in zip(job_ids, replies, strict=True)
    ]
    _print_outcomes(args, outcomes)
    return 1 if args.ids and min(replies) < 1 else 0


def retry_jobs(args: Args) -> int:
    retries_by_id: dict[str, Job | SkillqError] = {}
    with Client() as client:
        if _selects_by_filter(args):
            retries_by_id.update(client.retry_failed(**_get_filters(args)))
        for job_id in args.ids:
            try:
                retries_by_id[job_id] = client.job(job_id).retry()
            except SkillqError as error:
                retries_by_id[job_id] = error
    outcomes: list[dict[str, Any]] = []
    for job_id, retry in retries_by_id.items():
        if isinstance(retry, SkillqError):
            outcomes.append({"retry_of": job_id, "job_id": None, "error": str(retry)})
        else:
            outcomes.append({"retry_of": job_id, "job_id": retry.id, "error": None})
    _print_outcomes(args, outcomes)
    return 1 if any(outcome["error"] for outcome in outcomes) else 0


def approve_job(args: Args) -> None:
    with Client() as client:
        client.job(args.id).approve(args.by)
    _print_outcomes(args, [{"job_id": args.id, "outcome": "approved"}])


def reject_job(args: Args) -> None:
    with Client() as client:
        client.job(args.id).reject(args.reason, args.by)
    _print_outcomes(args, [{"job_id": args.id, "outcome": "rejected"}])


def purge_jobs(args: Args) -> None:
    arguments.require_confirmation(args, "Permanently delete these finished jobs?")
    statuses = [args.status] if args.status else FINAL_STATUSES
    with Client() as client:
        deleted_count = client.run_operation(control.purge_jobs(statuses, args.older_than))
    if args.json:
        output.print_json({"deleted": deleted_count})
    else:
        output.print_text(f"Deleted {output.format_count(deleted_count, 'job')}.")


def _add_filter_options(parser: Parser) -> None:
    parser.add_argument("--status", help=", ".join(OPEN_STATUSES + FINAL_STATUSES))
    parser.add_argument("--skill", metavar="NAME")
    parser.add_argument("--domain")
    parser.add_argument("--code", help="an error code, such as TIMEOUT")
    parser.add_argument("--parent", metavar="ID", help="the steps or calls of this job")
    parser.add_argument("--project")
    parser.add_argument(
        "--since", type=arguments.parse_duration_or_time, metavar="WHEN", help="changed since: 2h, 2030-01-31T09:00"
    )
    parser.add_argument("--until", type=arguments.parse_duration_or_time, metavar="WHEN", help="changed before")


def _add_selection_options(parser: Parser) -> None:
    parser.add_argument("ids", metavar="ID", nargs="*")
    _add_filter_options(parser)
    parser.add_argument("--all", action="store_true", help="every job to which the command can apply")


def _add_decision_options(parser: Parser) -> None:
    parser.add_argument("id")
    parser.add_argument("--by", help="who decides (default: your login name)")


def _get_filters(args: Args) -> Any:
    """Return the filter options that were given, as keyword arguments for `Client.jobs`."""
    return {name: getattr(args, name) for name in _FILTER_NAMES if getattr(args, name) is not None}


def _selects_by_filter(args: Args) -> bool:
    """Return True for filters or `--all`, and False for ids. Raise UsageError for both or neither."""
    has_filter = args.all or bool(_get_filters(args))
    if has_filter == bool(args.ids):
        raise UsageError("give either ids, or filters such as --skill, or --all")
    return has_filter


def _list_open_job_ids(client: Client, filters: Any) -> list[str]:
    statuses = [filters["status"]] if "status" in filters else OPEN_STATUSES
    jobs = [job for status in statuses for job in client.jobs(limit=None, **filters | {"status": status})]
    # A job that changes its status between two queries is listed twice.
    return list(dict.fromkeys(job.job_id for job in jobs if job.status in OPEN_STATUSES))


def _print_outcomes(args: Args, outcomes: list[dict[str, Any]]) -> None:
    if args.json:
        output.print_json(outcomes)
    else:
        header = [name.replace("_", " ") for name in outcomes[0]] if outcomes else []
        output.print_table(header, [list(outcome.values()) for outcome in outcomes], "No jobs match.")
