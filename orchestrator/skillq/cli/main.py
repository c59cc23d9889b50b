"""The entry point: the table of commands, argument parsing, and the conversion of exceptions to exit codes."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple, NoReturn, cast

from skillq.cli import commands, output
from skillq.cli.arguments import Args, Parser, UsageError
from skillq.errors import SkillqError, format_suggestion


class Command(NamedTuple):
    summary: str
    """The line in `skillq --help`."""
    define_options: Callable[[Parser], None]
    """Adds the options and the handler to the command's parser. It is a lambda, which defers the module's import."""


COMMANDS = {
    "init": Command("create a project with a first skill and a skillq.toml", lambda p: commands.init.define_init(p)),
    "run": Command("run a skill or a workflow and wait for its result", lambda p: commands.run.define_run(p)),
    "script": Command("run one of a skill's scripts", lambda p: commands.run.define_script(p)),
    "submit": Command("queue a job and print its id", lambda p: commands.run.define_submit(p)),
    "map": Command("run a skill on each line of a JSON Lines file", lambda p: commands.map_inputs.define_map(p)),
    "watch": Command("submit a job for each new file in a directory", lambda p: commands.watch.define_watch(p)),
    "search": Command("find the skills that match a request", lambda p: commands.search.define_search(p)),
    "ask": Command("have a model carry out a request with skills", lambda p: commands.agent.define_ask(p)),
    "eval": Command("score how often requests lead to the right skill", lambda p: commands.agent.define_eval(p)),
    "preferences": Command(
        "list and delete the user preferences that `ask` has stored", lambda p: commands.agent.define_preferences(p)
    ),
    "jobs": Command(
        "list, show, trace, replay, cancel, retry, approve and schedule jobs", lambda p: commands.jobs.define_jobs(p)
    ),
    "skills": Command(
        "list, show, create, test, roll back and tune skills", lambda p: commands.skills.define_skills(p)
    ),
    "publish": Command(
        "publish the skills in a directory, a zip file or a git repository",
        lambda p: commands.publish.define_publish(p),
    ),
    "tokens": Command("create, list and revoke the tokens of projects", lambda p: commands.projects.define_tokens(p)),
    "projects": Command(
        "configure a project, and show its audit log and usage", lambda p: commands.projects.define_projects(p)
    ),
    "serve": Command("start the HTTP API, the console and the MCP endpoint", lambda p: commands.serve.define_serve(p)),
    "mcp": Command("run an MCP server on stdin and stdout", lambda p: commands.serve.define_mcp(p)),
    "worker": Command("start a Celery worker", lambda p: commands.processes.define_worker(p)),
    "status": Command("show each domain's backlog, throughput and workers", lambda p: commands.status.define_status(p)),
    "health": Command(
        "exit with 1 if a worker has stopped consuming, or jobs cannot run", lambda p: commands.status.define_health(p)
    ),
    "policy": Command(
        "show and replace the settings that apply to every worker", lambda p: commands.policy.define_policy(p)
    ),
    "flower": Command("start Flower, to monitor jobs in a browser", lambda p: commands.processes.define_flower(p)),
    "up": Command("start the local stack, and keep it running", lambda p: commands.processes.define_up(p)),
    "down": Command("stop the local stack", lambda p: commands.processes.define_down(p)),
    "doctor": Command("check the installation, and suggest fixes", lambda p: commands.doctor.define_doctor(p)),
}
"""The top-level commands, by name, in the order of `skillq --help`."""

_CLIENT_ONLY_COMMANDS = ("run", "script", "submit", "map", "jobs", "search", "status", "health")
"""These export no telemetry and need no cleanup at exit, so `main` skips work to make them faster."""
_EPILOG = """\
environment:
  SKILLQ_URL         the URL of the cluster's Redis or `skillq serve`. If unset, a local stack starts on first use
  SKILLQ_TOKEN       a project's token, for an http or https URL
  SKILLQ_MODEL       for `ask` and `eval`: openai:NAME or anthropic:NAME
  SKILLQ_PREFIX      the prefix of every Redis key (default: skillq)
  SKILLQ_LOCAL       0 disables the local stack
  SKILLQ_LOG_FORMAT  json, for `worker` and `serve`

exit codes: 0 success, 1 failure, 2 usage error
"""


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command in `argv`, which defaults to the process's arguments, and exit with its code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON output must be UTF-8 in every locale.
    if argv is None:
        _restart_in_utf8_mode_if_needed()
    argv = list(sys.argv[1:] if argv is None else argv)
    is_client_only = bool(argv) and argv[0] in _CLIENT_ONLY_COMMANDS
    if is_client_only:  # redis-py would import this for metrics, which these commands never enable.
        sys.modules.setdefault("opentelemetry.metrics", cast(ModuleType, None))
    # Parsing imports the command's modules. That takes most of a short command's time, and creates no garbage.
    gc.disable()
    args = parse_arguments(argv)
    gc.freeze()
    gc.enable()
    exit_code = _run_handler(args)
    if is_client_only and exit_code == 0:
        os._exit(0)  # The output is flushed, and a normal interpreter shutdown can take longer than the job did.
    sys.exit(exit_code)


def parse_arguments(argv: list[str]) -> Args:
    """Parse `argv`, or exit with a usage error. In the result, `command` is the handler and `parser` is its parser."""
    if argv[:1] == ["--json"] and len(argv) > 1:
        argv = [*argv[1:], "--json"]
    script_args = []
    if argv[:1] == ["script"] and "--" in argv:  # argparse would drop a second `--`, which belongs to the script.
        separator_index = argv.index("--")
        script_args = argv[separator_index + 1 :]
        argv = argv[:separator_index]
    command_name = argv[0] if argv else ""
    parser = build_parser(command_name)
    if command_name and not command_name.startswith("-") and command_name not in COMMANDS:
        escaped_name = output.escape_control_characters(command_name)
        parser.error(f'there is no command "{escaped_name}".{format_suggestion(command_name, COMMANDS)}')
    args = parser.parse_args(argv or ["--help"])
    args.script_args = script_args
    return args


def build_parser(command_name: str) -> Parser:
    """Return the top-level parser. It lists all `COMMANDS`, but imports and defines only `command_name`."""
    parser = argparse.ArgumentParser(
        prog="skillq",
        description="Run the skills of LLM agents as jobs.",
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        command_parser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            formatter_class=parser.formatter_class,
        )
        if name == command_name:
            command.define_options(command_parser)
    return parser


def _restart_in_utf8_mode_if_needed() -> None:
    """Replace this process with one in Python's UTF-8 mode, if the locale is ASCII and an argument is not.

    Decoding the arguments here would not be enough, because Python could then not encode them as file paths.
    """
    if sys.getfilesystemencoding() == "ascii" and not all(argument.isascii() for argument in sys.argv[1:]):
        os.execv(sys.executable, [sys.executable, "-X", "utf8", "-P", "-m", "skillq", *sys.argv[1:]])


def _run_handler(args: Args) -> int:
    """Call the command's handler, report any expected exception, and return the exit code."""
    as_json = getattr(args, "json", False)
    parser: Parser = args.parser
    try:
        exit_code = args.command(args) or 0
        sys.stdout.flush()
    except UsageError as error:
        parser.error(output.escape_control_characters(str(error)))
    except SkillqError as error:
        output.print_error(error, as_json)
    except BrokenPipeError:
        # Without this, Python reports a second BrokenPipeError when it flushes stdout at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        output.print_error(SkillqError("INVALID_INPUT", f"{error.filename or 'A file'}: {error.strerror}."), as_json)
    except KeyboardInterrupt:
        return 130
    else:
        return exit_code
    return 1


class _VersionAction(argparse.Action):
    """Like argparse's `version` action, but it imports the slow `importlib.metadata` only when the option is used."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("skillq", version("skillq"))
        parser.exit()
