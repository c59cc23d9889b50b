"""The subcommands of `jobs` for cron schedules: `schedule`, `schedules` and `unschedule`."""

from skillq.cli import arguments, output
from skillq.cli.arguments import Args, SubcommandGroup
from skillq.client.sync_client import Client
from skillq.errors import SkillqError, format_suggestion
from skillq.results import Schedule


def add_subcommands(group: SubcommandGroup) -> None:
    parser = group.add_command(
        "schedule",
        set_schedule,
        "Submit a job on a cron schedule.",
        ["jobs schedule report.generate --cron '0 9 * * mon-fri' --timezone Europe/Paris"],
    )
    arguments.add_skill_and_input_options(parser)
    parser.add_argument(
        "--cron", required=True, help="minute hour day month weekday; with six fields, seconds come first"
    )
    parser.add_argument("--timezone", default="UTC", help="default: UTC")
    parser.add_argument("--name", help="replaces the schedule of that name (default: the skill's name)")
    arguments.add_priority_and_context_options(parser)

    group.add_command("schedules", list_schedules, "List schedules, next firing first.")

    parser = group.add_command("unschedule", delete_schedule, "Remove a schedule.")
    parser.add_argument("name")


def set_schedule(args: Args) -> None:
    job_input = arguments.build_job_input(args)
    context = arguments.parse_json_option(args.context, "--context")
    with Client() as client:
        name = args.name or client.skill(args.skill).name
        if not args.name:
            _check_default_name_is_free(client, name, args.cron)
        schedule = client.schedule(
            name, args.skill, job_input, cron=args.cron, timezone=args.timezone, priority=args.priority, context=context
        )
    if args.json:
        output.print_json(schedule)
    else:
        _print_schedule_table([schedule])


def list_schedules(args: Args) -> None:
    with Client() as client:
        schedules = client.schedules()
    if args.json:
        output.print_json(schedules)
    else:
        _print_schedule_table(schedules)


def delete_schedule(args: Args) -> None:
    with Client() as client:
        if not client.unschedule(args.name):
            suggestion = format_suggestion(args.name, [schedule.name for schedule in client.schedules()])
            raise SkillqError("JOB_NOT_FOUND", f'No schedule is named "{args.name}".{suggestion}')
    if args.json:
        output.print_json({"removed": args.name})
    else:
        output.print_text(f"Removed {args.name}.")


def _check_default_name_is_free(client: Client, name: str, cron: str) -> None:
    """Without `--name`, a second schedule of a skill must not silently replace one that has another `cron`."""
    existing = next((schedule for schedule in client.schedules() if schedule.name == name), None)
    if existing and existing.cron != cron:
        message = f'The schedule "{name}" runs at "{existing.cron}". Give --name {name} to replace it, or another name.'
        raise SkillqError("CONFLICT", message)


def _print_schedule_table(schedules: list[Schedule]) -> None:
    header = ["name", "skill", "cron", "time zone", "next (your time)", "last"]
    rows = [
        (schedule.name, schedule.skill, schedule.cron, schedule.timezone, schedule.next_at, schedule.last)
        for schedule in schedules
    ]
    output.print_table(header, rows, "There are no schedules.")
