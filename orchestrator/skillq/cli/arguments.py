"""Helpers that define commands, the options that several commands share, and the parsing of their values."""

import argparse
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillq.errors import SkillqError

if TYPE_CHECKING:
    from skillq.gateway.submit_options import JobOptions

Parser = argparse.ArgumentParser
Args = argparse.Namespace
CommandHandler = Callable[[Args], int | None]
"""Runs a command, and returns its exit code. None means 0."""

_SECONDS_BY_UNIT = {"ms": 0.001, "s": 1, "": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class UsageError(Exception):
    """The command line is invalid. The command prints its usage and exits with 2."""


def bind_handler(
    parser: Parser, handler: CommandHandler, *, examples: Sequence[str] = (), has_json_option: bool = True
) -> None:
    """Make `handler` run the command of `parser`. `examples` are command lines for its help, without `skillq`."""
    parser.set_defaults(command=handler, parser=parser)
    if examples:
        parser.epilog = "examples:\n" + "\n".join(f"  skillq {example}" for example in examples)
    if has_json_option:
        parser.add_argument("--json", action="store_true", help="print JSON")


class SubcommandGroup:
    """The subcommands of one command, such as `list` and `show` of `jobs`."""

    def __init__(self, parser: Parser) -> None:
        self._formatter_class = parser.formatter_class
        self._subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(self, name: str, handler: CommandHandler, description: str, examples: Sequence[str] = ()) -> Parser:
        """Add the subcommand `name`, and return its parser. The first sentence of `description` is its summary."""
        summary = description[0].lower() + description[1:].partition(".")[0]
        parser = self._subparsers.add_parser(
            name, help=summary, description=description, formatter_class=self._formatter_class
        )
        bind_handler(parser, handler, examples=examples)
        return parser


def parse_duration(text: str) -> timedelta:
    """Parse a number with an optional unit. The default unit is seconds."""
    match = re.fullmatch(r"(\d{1,8}(?:\.\d+)?) *([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SECONDS_BY_UNIT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30s, 5m, 2h or 7d")
    return timedelta(seconds=float(match[1]) * _SECONDS_BY_UNIT[match[2]])


def parse_seconds(text: str) -> float:
    return parse_duration(text).total_seconds()


def parse_duration_or_time(text: str) -> timedelta | datetime:
    """Parse a duration or an ISO 8601 time. A time without an offset is in the local time zone."""
    try:
        return parse_duration(text)
    except argparse.ArgumentTypeError:
        try:
            return datetime.fromisoformat(text.strip().upper()).astimezone()
        except (ValueError, OverflowError):
            message = f"{text!r} is not a duration such as 2h, or a time such as 2030-01-31T09:00"
            raise argparse.ArgumentTypeError(message) from None


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def add_skill_and_input_options(parser: Parser) -> None:
    parser.add_argument("skill", metavar="NAME", help="a name or an alias; NAME@VERSION pins a version")
    add_input_options(parser)


def add_input_options(parser: Parser) -> None:
    """Add the options that `build_job_input` reads."""
    parser.add_argument(
        "-p", "--param", metavar="KEY=VALUE", action="append", default=[], help="one field of the input"
    )
    parser.add_argument("--input", metavar="JSON|@FILE", help="the whole input; @- reads stdin")


def add_file_option(parser: Parser) -> None:
    """Add the option that `collect_input_files` reads."""
    parser.add_argument(
        "--file", metavar="PATH", type=Path, action="append", default=[], help="a file or directory to send"
    )


def add_output_directory_option(parser: Parser) -> None:
    parser.add_argument("--out", metavar="DIR", type=Path, help="save the output files in this directory")


def add_timeout_option(parser: Parser) -> None:
    parser.add_argument(
        "--timeout", type=parse_seconds, metavar="DURATION", help="stop waiting after this long; the job continues"
    )


def add_context_option(parser: Parser) -> None:
    parser.add_argument("--context", metavar="JSON|@FILE", help="the value of current_job().context in the skill")


def add_priority_and_context_options(parser: Parser) -> None:
    parser.add_argument(
        "--priority", type=int, choices=range(10), metavar="0-9", default=5, help="0 runs first (default: 5)"
    )
    add_context_option(parser)


def add_job_options(parser: Parser, is_single_job: bool = True) -> None:
    """Add the options that `build_job_options` reads. With `is_single_job`, the parser must also have `--file`."""
    add_priority_and_context_options(parser)
    parser.add_argument(
        "--delay", type=parse_duration_or_time, metavar="WHEN", help="start no sooner: 30s, 2h, 2030-01-31T09:00"
    )
    parser.add_argument("--start-by", type=parse_duration_or_time, metavar="WHEN", help="expire unless started by then")
    if is_single_job:
        parser.add_argument("--request", metavar="TEXT", help="the user's request that led to this call, for tuning")
        parser.add_argument("--idempotency-key", metavar="KEY", help="the same key and input return the same job")


def add_yes_option(parser: Parser) -> None:
    """Add the option that `require_confirmation` reads."""
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask for confirmation")


def read_text_file(path: Path, label: str) -> str:
    """Read `path`, or stdin for `-`, as UTF-8 with an optional byte order mark. `label` names it in an error."""
    content = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
    try:
        return content.decode("utf-8-sig")
    except UnicodeError:
        raise SkillqError("INVALID_INPUT", f"{label} is not UTF-8. Save it as UTF-8.") from None


def parse_json_option(text: str | None, option: str, exact_numbers: bool = False) -> Any:
    """Decode `text`, the value of `option`, as JSON or as @FILE. With `exact_numbers`, no number is rounded."""
    from skillq import json_decoding

    if text is None:
        return None
    decode = json_decoding.decode_exact if exact_numbers else json_decoding.decode
    try:
        if text.startswith("@"):
            option = f"{option} {text}"
            text = read_text_file(Path(text[1:]), option)
        return decode(text.encode())
    except ValueError as error:
        code = "TOO_LARGE" if isinstance(error, json_decoding.NestingTooDeepError) else "INVALID_INPUT"
        hint = f" To read that file, write @{text}." if text.endswith(".json") else ""
        raise SkillqError(code, f"{option} cannot be read: {error}.{hint}") from None


def map_path_to_job_file(value: str, sent_paths: Iterable[Path]) -> str:
    """If `value` is one of `sent_paths`, return that file's name in the job's directory. Otherwise return `value`."""
    for path in sent_paths:
        if value and path == Path(value):
            return path.absolute().name
    return value


def build_job_input(args: Args) -> Any:
    """Merge `--input` and the `-p` fields. Those stay strings, which the gateway converts to the schema's types."""
    fields: dict[str, str] = {}
    for param in args.param:
        key, separator, value = param.partition("=")
        if not separator or not key:
            raise UsageError(f"-p takes KEY=VALUE, not {param!r}")
        if key in fields:
            raise UsageError(f'-p {key} is given twice. For a list, write -p \'{key}=["a", "b"]\'')
        fields[key] = map_path_to_job_file(value, getattr(args, "file", ()))
    job_input = parse_json_option(args.input, "--input", exact_numbers=True)
    if job_input is None or isinstance(job_input, dict):
        return (job_input or {}) | fields
    return job_input


def collect_input_files(args: Args) -> dict[str, Path]:
    """Return the `--file` paths by their names in the job. A directory adds its files, except `.env` and caches."""
    from skillq.catalog.bundle import IGNORED_NAMES

    ignored_names = IGNORED_NAMES | {".env"}
    paths_by_name: dict[str, Path] = {}
    for root in args.file:
        root_name = root.resolve().name if root.name == ".." else root.absolute().name
        paths = [path for path in sorted(root.rglob("*")) if path.is_file()] if root.is_dir() else [root]
        for path in paths:
            relative_path = path.relative_to(root)
            if not ignored_names.isdisjoint(relative_path.parts):
                continue
            name = Path(root_name, relative_path).as_posix()
            # In an ASCII locale, a UTF-8 name arrives as surrogates. Invalid bytes stay, so that the name is rejected.
            name = name.encode(errors="surrogateescape").decode(errors="surrogateescape")
            if paths_by_name.setdefault(name, path) != path:
                raise UsageError(f"{paths_by_name[name]} and {path} would both be called {name}")
    return paths_by_name


def build_job_options(args: Args) -> "JobOptions":
    """Return the keyword arguments for `Client.submit` or `Client.map`, from the options of `add_job_options`."""
    options: JobOptions = {
        "priority": args.priority,
        "context": parse_json_option(args.context, "--context"),
        "delay": args.delay,
        "start_by": args.start_by,
    }
    if "idempotency_key" in args:
        options |= {
            "idempotency_key": args.idempotency_key,
            "files": collect_input_files(args),
            "request": args.request,
        }
    return options


def require_confirmation(args: Args, question: str) -> None:
    """Return if `--yes` was given or the user answers yes to `question`. Without a terminal, require `--yes`."""
    if args.yes:
        return
    if not sys.stdin.isatty():
        raise UsageError(f"{question} Add --yes to confirm")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise SkillqError("CANCELLED", "Nothing was changed.")
