"""The `watch` command: poll a directory, and submit a job for each new file."""

import sys
import time
from pathlib import Path

from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser, UsageError
from skillq.client.directory_watcher import DirectoryWatcher, FileSubmission
from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.gateway.submit_options import JobOptions

_MIN_POLL_INTERVAL_S = 0.25
_MAX_POLL_INTERVAL_S = 5
_MAX_CPU_SHARE = 0.1
"""A large directory is polled less often, so that scanning uses about this share of one core."""


def define_watch(parser: Parser) -> None:
    arguments.bind_handler(parser, watch_directory, examples=["watch inbox --glob '*.pdf' --run supplier_intake"])
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument(
        "--run", metavar="NAME", required=True, help="the skill or workflow. Its input has the file's name as `file`"
    )
    parser.add_argument("--glob", default="*", help="case-insensitive; **/ includes subdirectories (default: *)")
    parser.add_argument(
        "--settle",
        type=arguments.parse_seconds,
        default=2,
        metavar="DURATION",
        help="how long a file must be unchanged before it is submitted (default: 2s)",
    )
    parser.add_argument("--once", action="store_true", help="submit the existing files, and exit")
    arguments.add_input_options(parser)
    arguments.add_priority_and_context_options(parser)


def watch_directory(args: Args) -> int:
    """Run until interrupted. With `--once`, return 1 if a file was rejected."""
    if not args.directory.is_dir():
        raise SkillqError("INVALID_INPUT", f"There is no directory {args.directory}.")
    if not args.glob or Path(args.glob).is_absolute() or ".." in Path(args.glob).parts:
        raise UsageError(f"--glob takes a pattern within the directory, such as '*.pdf', got {args.glob!r}")
    options: JobOptions = {"priority": args.priority, "context": arguments.parse_json_option(args.context, "--context")}
    has_rejection = False
    reported_error_code = ""
    with Client() as client:
        skill_name = client.skill(args.run).name
        job_input = arguments.build_job_input(args)
        watcher = DirectoryWatcher(client, args.directory, args.glob, args.run, job_input, options, args.settle)
        if not args.once:
            output.print_diagnostic(f"Watching {args.directory / args.glob} for {skill_name}.")
        while True:
            cpu_time_before = time.process_time()
            try:
                for submission in watcher.scan_directory():
                    has_rejection |= submission.error is not None
                    _print_submission(submission, args.json)
                reported_error_code = ""
            except SkillqError as error:
                if args.once:
                    raise
                if error.code != reported_error_code:  # A lasting outage is reported once.
                    output.print_diagnostic(f"{error} Still watching.")
                reported_error_code = error.code
            except ValueError as error:
                raise UsageError(f"--glob: {error}") from None
            if args.once and watcher.is_idle:
                return 1 if has_rejection else 0
            interval_s = (time.process_time() - cpu_time_before) / _MAX_CPU_SHARE
            time.sleep(min(max(interval_s, _MIN_POLL_INTERVAL_S), _MAX_POLL_INTERVAL_S))


def _print_submission(submission: FileSubmission, as_json: bool) -> None:
    if as_json:
        error = submission.error and {"code": submission.error.code, "message": submission.error.message}
        fields = {"file": str(submission.path), "job_id": submission.job_id, "new": submission.is_new, "error": error}
        output.print_json(fields, indent=None)
    elif submission.error:
        output.print_diagnostic(f"{submission.path}: {submission.error}")
    elif submission.is_new:
        output.print_text(f"{submission.job_id}  {submission.path}")
    else:
        output.print_diagnostic(f"{submission.path} was submitted before, as job {submission.job_id}.")
    sys.stdout.flush()
