"""The commands that submit one job: `run` and `script`, which wait for it, and `submit`, which does not."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec

from skillq.cli import arguments, job_progress, output
from skillq.cli.arguments import Args, Parser
from skillq.client.sync_client import Client, Job
from skillq.errors import SkillqError
from skillq.gateway import script_requests
from skillq.results import Result

_Submitter = Callable[[Client], Job]
_MAX_LISTED_FILES = 5


def define_run(parser: Parser) -> None:
    examples = ["run data.profile --file sales.csv", "run python.run -p 'code=6 * 7'", "run ad-hoc.yaml"]
    arguments.bind_handler(parser, run_skill, examples=examples)
    arguments.add_skill_and_input_options(parser)
    arguments.add_file_option(parser)
    arguments.add_output_directory_option(parser)
    arguments.add_timeout_option(parser)
    arguments.add_job_options(parser)


def define_script(parser: Parser) -> None:
    example = "script my-skill scripts/report.py --file a.csv --out results -- a.csv --top 5"
    arguments.bind_handler(parser, run_script, examples=[example])
    parser.usage = "%(prog)s NAME SCRIPT [options] [-- ARG...]"
    parser.add_argument("skill", metavar="NAME")
    parser.add_argument("script", metavar="SCRIPT", help="the script's path in the skill")
    parser.add_argument("--stdin", metavar="FILE|-", help="the script's standard input (default: empty)")
    arguments.add_file_option(parser)
    arguments.add_output_directory_option(parser)
    arguments.add_timeout_option(parser)
    arguments.add_job_options(parser)


def define_submit(parser: Parser) -> None:
    example = "submit data.profile --file sales.csv --delay 5m --idempotency-key june"
    arguments.bind_handler(parser, submit_job, examples=[example])
    arguments.add_skill_and_input_options(parser)
    arguments.add_file_option(parser)
    arguments.add_job_options(parser)


def run_skill(args: Args) -> int:
    result = _submit_and_wait(args, _build_submitter(args))
    exit_code = output.print_result(result, args.json)
    if result.error:
        _suggest_unsent_files(args, str(result.error))
    return exit_code


def run_script(args: Args) -> int:
    stdin = b""
    if args.stdin is not None:
        stdin = sys.stdin.buffer.read() if args.stdin == "-" else Path(args.stdin).read_bytes()
    options = arguments.build_job_options(args)
    argv = [arguments.map_path_to_job_file(argument, args.file) for argument in args.script_args]

    def submit_script(client: Client) -> Job:
        script_requests.check_script_request(client.skill(args.skill), (), requires_script=True)
        return client.submit(args.skill, script_requests.build_script_input(args.script, argv, stdin), **options)

    result = _submit_and_wait(args, submit_script)
    if args.json:
        return output.print_result(result, as_json=True)
    output.print_streams(result)
    if result.ok:
        return 0
    return output.print_result(msgspec.structs.replace(result, stdout="", stderr=""), as_json=False)


def submit_job(args: Args) -> None:
    submitter = _build_submitter(args)
    with Client() as client:
        job = submitter(client)
        if args.json:
            output.print_json(job.result(timeout=0))
        else:
            output.print_text(job.id)


def save_or_list_output_files(job: Job, result: Result, args: Args) -> None:
    """Save the output files of `job` in `--out`. Without that option, print their names and how to save them."""
    if not result.files:
        return
    if args.out:
        for path in job.save_files(args.out):
            output.print_diagnostic(f"Saved {path}")
    elif not args.json:
        names = [file.name for file in result.files[:_MAX_LISTED_FILES]]
        if len(result.files) > _MAX_LISTED_FILES:
            names.append("…")
        output.print_diagnostic(f"Made {', '.join(names)}. `skillq jobs show {job.id} --out DIR` saves files.")


def _build_submitter(args: Args) -> _Submitter:
    """Read the input and the options now, so that a mistake in them is reported before a client is created.

    If NAME is a YAML file, it is submitted as an ad-hoc workflow.
    """
    job_input = arguments.build_job_input(args)
    options = arguments.build_job_options(args)
    path = Path(args.skill)
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        definition = arguments.read_text_file(path, str(path))
        return lambda client: client.submit_workflow(definition, job_input, **options)
    return lambda client: client.submit(args.skill, job_input, **options)


def _submit_and_wait(args: Args, submitter: _Submitter) -> Result:
    """Submit a job and wait for it. A rejected submission becomes a failed result, and Ctrl-C cancels the job."""
    try:
        client = Client()
        job = submitter(client)
    except SkillqError as error:
        return Result.from_exception(args.skill, error)
    with client:
        try:
            result = job_progress.wait_with_progress(client, job, args.timeout)
        except KeyboardInterrupt:
            if not args.idempotency_key and job.cancel():  # Another caller may share a job that has a key.
                output.print_diagnostic(f"Cancelled job {job.id}.")
            raise
        save_or_list_output_files(job, result, args)
        return result


def _suggest_unsent_files(args: Args, error_text: str) -> None:
    """Suggest `--file` for each `-p` value that is a local file, was not sent, and is named in `error_text`."""
    for param in args.param:
        value = param.partition("=")[2]
        if Path(value).name in error_text and os.path.isfile(value) and Path(value) not in args.file:
            message = f"A skill sees only the files that are sent. To send that one, add --file {shlex.quote(value)}"
            output.print_diagnostic(message)
