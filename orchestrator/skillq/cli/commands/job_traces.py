"""The subcommands of `jobs` that analyze a past job: `trace`, `replay`, `sample` and `feedback`."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillq.catalog.manifest import NAME_PATTERN
from skillq.cli import arguments, job_progress, output
from skillq.cli.arguments import Args, SubcommandGroup, UsageError
from skillq.client.sync_client import Client
from skillq.errors import SkillqError

if TYPE_CHECKING:
    from skillq.analytics.traces import Trace, TraceEvent

_MAX_VALUE_CHARS = 60


def add_subcommands(group: SubcommandGroup) -> None:
    parser = group.add_command(
        "trace",
        show_trace,
        "Show the timeline of a request, with all of its jobs.",
        ["jobs trace ID", "jobs trace ID --step", "jobs trace ID --json > trace.json"],
    )
    parser.add_argument("id", help="the id of any job of the request, or of an agent's trace")
    parser.add_argument("--step", action="store_true", help="show one frame at a time, interactively")
    parser.add_argument("--frame", type=arguments.parse_positive_int, metavar="N", help="show one frame in full")

    parser = group.add_command(
        "replay",
        replay_job,
        "Run a job's input again on any version, and show the differences. The exit code is 1 if there are any.",
        ["jobs replay ID --version 1.2.0"],
    )
    parser.add_argument("id")
    parser.add_argument("--version", default="", help="default: the latest")
    arguments.add_timeout_option(parser)
    arguments.add_yes_option(parser)

    parser = group.add_command(
        "sample",
        write_sample,
        "Save a job as a sample of its skill, with its files and its result.",
        ["jobs sample ID --name empty-rows"],
    )
    parser.add_argument("id")
    parser.add_argument("--name", help="default: the start of the job's id")
    parser.add_argument("--to", type=Path, metavar="DIR", help="the skill's directory (default: found in the project)")

    parser = group.add_command(
        "feedback",
        record_feedback,
        "Record whether a job ran the right skill. That improves search, and adds a case for `eval`.",
        ["jobs feedback ID --should-be data.clean", "jobs feedback ID --right"],
    )
    parser.add_argument("id")
    label = parser.add_mutually_exclusive_group(required=True)
    label.add_argument("--should-be", metavar="NAME", help="the skill that would have been right")
    label.add_argument("--wrong", action="store_true", help="the skill was wrong, and the right one is unknown")
    label.add_argument("--right", action="store_true", help="the skill was right")
    parser.add_argument("--request", help="the user's request that led to the job, if it was submitted without one")
    parser.add_argument("--note", default="", help="a comment to store with the feedback")


def show_trace(args: Args) -> None:
    with Client() as client:
        trace = client.trace(args.id)
    if args.frame and args.frame > len(trace.frames):
        raise UsageError(
            f"--frame is {args.frame}, but this trace has {output.format_count(len(trace.frames), 'frame')}"
        )
    if args.json:
        output.print_json(trace.frames[args.frame - 1] if args.frame else trace)
    elif args.step:
        _browse_frames(trace, args.frame or 1)
    elif args.frame:
        _print_frame(trace, args.frame)
    else:
        rows = [
            (number, _format_offset(trace, event), _format_actor(event), event.kind, event.summary)
            for number, event in enumerate(trace.frames, 1)
        ]
        output.print_table(["#", "time", "who", "what", ""], rows)
        if trace.jobs_left_out:
            job_count = output.format_count(trace.jobs_left_out, "job")
            output.print_diagnostic(f"{job_count} left out: past the limit of a trace, or no longer stored.")


def replay_job(args: Args) -> int:
    with Client() as client:
        analytics = client.service.analytics
        try:
            replay_id = client.run_operation(analytics.replay_job(args.id, args.version, confirmed=args.yes))
        except SkillqError as error:
            if not error.details.get("needs_confirmation"):
                raise
            arguments.require_confirmation(args, f"{error.message} Replay it?")
            replay_id = client.run_operation(analytics.replay_job(args.id, args.version, confirmed=True))
        job_progress.wait_with_progress(client, client.job(replay_id), args.timeout)
        replay = client.run_operation(analytics.compare_replay(replay_id))
    before = replay.before
    after = replay.after
    if args.json:
        output.print_json(replay)
    elif not after.final:
        output.print_result(after, as_json=False)
    elif not replay.differences:
        output.print_text(f"{after.skill} {after.version} gives the same result as {before.version} did.")
    else:
        rows = [
            (difference.path, _abbreviate_value(difference.before), _abbreviate_value(difference.after))
            for difference in replay.differences
        ]
        output.print_table(["differs at", f"was, on {before.version}", f"is, on {after.version}"], rows)
        if replay.shapes:
            output.print_text(f"\n{output.format_shapes(replay.shapes)}")
    return 0 if after.final and not replay.differences else 1


def write_sample(args: Args) -> None:
    from skillq.authoring import samples

    with Client() as client:
        job = client.job(args.id)
        skill_name = job.info().skill
        sample_name = args.name or job.id[:8]
        if not re.fullmatch(NAME_PATTERN, sample_name):
            raise UsageError(f"--name takes letters, digits and the characters ._-, got {sample_name!r}")
        skill_directory = args.to or _find_skill_directory(skill_name)
        is_script = client.skill(skill_name).kind == "script"
        path = samples.write_job_sample(job, skill_directory / "samples", sample_name, is_script)
    if args.json:
        output.print_json({"sample": str(path)})
    else:
        output.print_text(f"Wrote {path}")
    if "***" in path.read_text("utf-8"):
        output.print_diagnostic("Secret values are masked in it. Replace them with test values.")


def record_feedback(args: Args) -> None:
    with Client() as client:
        job = client.job(args.id)
        label = job.feedback(right=args.right, should_be=args.should_be, note=args.note, request=args.request)
    if args.json:
        output.print_json(label)
    else:
        output.print_fields({"request": label.request, "right": label.skills, "wrong": label.wrong})


def _find_skill_directory(skill_name: str) -> Path:
    from skillq.config import Config
    from skillq.loaders.skill_collection import load_collection

    for skill in load_collection(Config.load(Path.cwd()).get_skill_directories(Path())).skills:
        if skill.manifest.name == skill_name:
            path = Path(skill.path)
            if path.is_dir():
                return path
            if path.stem == "workflow":  # A workflow file of any other name shares its directory with other skills.
                return path.parent
    raise UsageError(f"{skill_name} has no directory of its own among this project's skills. Name one with --to")


def _browse_frames(trace: "Trace", number: int) -> None:
    """Print one frame at a time, starting at `number`, and read the next position from stdin."""
    while number <= len(trace.frames):
        _print_frame(trace, number)
        output.print_diagnostic("Enter: next · b: back · a number: go there · q: quit")
        line = sys.stdin.readline()
        command = line.strip().lower()
        if not line or command == "q":
            return
        if command.isdecimal():
            number = min(max(int(command[:9]), 1), len(trace.frames))
        elif command == "b":
            number = max(number - 1, 1)
        else:
            number += 1


def _print_frame(trace: "Trace", number: int) -> None:
    event = trace.frames[number - 1]
    heading = f"── {number}/{len(trace.frames)}  {_format_offset(trace, event)}  {_format_actor(event)}  {event.kind}"
    output.print_text(f"{heading}\n{event.summary}")
    if event.job_id:
        output.print_text(f"job: {event.job_id}")
    for name, value in event.details.items():
        text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
        output.print_text(f"{name}: {text.rstrip()}")
    error = event.details.get("error")
    is_invalid_output = isinstance(error, dict) and error.get("code") == "INVALID_OUTPUT"
    if is_invalid_output and (shapes := event.details["error"].get("details", {}).get("shapes")):
        output.print_text(output.format_shapes(shapes))
    print()


def _format_offset(trace: "Trace", event: "TraceEvent") -> str:
    return f"+{(event.at - trace.frames[0].at).total_seconds():.3f}s"


def _format_actor(event: "TraceEvent") -> str:
    """Name the step, the skill or the agent that caused `event`, indented by its depth."""
    name = f"{event.step}: {event.skill}" if event.step else event.skill or "agent"
    return f"{'· ' * event.depth}{name}"


def _abbreviate_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MAX_VALUE_CHARS else f"{text[: _MAX_VALUE_CHARS - 1]}…"
