"""The `map` command: run one job for each line of a JSON Lines file, and print the results in the same order."""

import codecs
import contextlib
import os
import select
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from skillq import json_decoding
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser
from skillq.client import input_batching
from skillq.client.sync_client import Client
from skillq.errors import SkillqError

_READ_TIMEOUT_S = 0.02
_READ_SIZE = 1 << 16


def define_map(parser: Parser) -> None:
    examples = ["map text.count inputs.jsonl > results.jsonl"]
    arguments.bind_handler(parser, map_lines, examples=examples, has_json_option=False)
    parser.add_argument("skill", metavar="NAME")
    parser.add_argument(
        "path", metavar="FILE", nargs="?", default="-", help="one JSON object per line (default: stdin)"
    )
    parser.add_argument("--json", action="store_true", help="no effect: results are always JSON Lines, in input order")
    arguments.add_job_options(parser, is_single_job=False)


def map_lines(args: Args) -> int:
    options: Any = arguments.build_job_options(args)
    result_count = 0
    failure_count = 0
    with Client() as client, open(sys.stdin.fileno() if args.path == "-" else args.path, "rb") as input_file:
        client.skill(args.skill)  # An unknown name becomes one error here, and not one for each line.
        with _open_progress_bar(args.skill, input_file) as update_progress:
            for result in client.map(args.skill, _iter_inputs(input_file), **options):
                output.print_text(msgspec.json.encode(result).decode())
                result_count += 1
                if not result.ok:
                    failure_count += 1
                update_progress(result_count, failure_count)
    line_count = output.format_count(result_count, "line")
    output.print_diagnostic(f"{line_count}: {result_count - failure_count:,} succeeded, {failure_count:,} failed.")
    return 1 if failure_count else 0


def _iter_inputs(input_file: IO[bytes]) -> Iterator[Any]:
    """Yield the value of each non-blank line, or a SkillqError for an invalid one, so that results stay aligned."""
    is_first_value = True
    line_number = 0
    for raw_line in _iter_lines(input_file.fileno()):
        if raw_line is None:
            sys.stdout.flush()  # The writer of the pipe may be waiting for a result before it sends more.
            yield input_batching.INPUT_NOT_READY
            continue
        line_number += 1
        line = raw_line.removeprefix(codecs.BOM_UTF8).strip()
        if not line:
            continue
        if is_first_value and (problem := _find_format_problem(line)):
            raise SkillqError("INVALID_INPUT", f"The file must have one JSON object on each line, but {problem}.")
        is_first_value = False
        try:
            yield json_decoding.decode_exact(line)
        except ValueError as error:
            reason = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            yield SkillqError("INVALID_INPUT", f"Line {line_number} cannot be read: {reason}.")


def _iter_lines(fd: int) -> Iterator[bytes | None]:
    """Yield each line of `fd` as it arrives, and None each time a pipe has no data for `_READ_TIMEOUT_S`."""
    buffer = bytearray()
    while True:
        while os.name == "posix" and not select.select([fd], [], [], _READ_TIMEOUT_S)[0]:
            yield None
        chunk = os.read(fd, _READ_SIZE)
        if not chunk:
            yield bytes(buffer)
            return
        buffer += chunk
        if b"\n" in chunk:
            *lines, buffer = buffer.split(b"\n")
            yield from map(bytes, lines)


def _find_format_problem(first_line: bytes) -> str | None:
    """Return why `first_line` shows that the whole file is not JSON Lines, or None."""
    if b"\0" in first_line:
        return "it is not UTF-8. Save it as UTF-8"
    if first_line.startswith(b"["):
        return "it holds an array. `jq -c '.[]'` converts one"
    if b"}\r{" in first_line:
        return "its lines end in a bare carriage return"
    if first_line == b"{":
        return "its objects span lines. `jq -c .` joins them"
    return None


@contextlib.contextmanager
def _open_progress_bar(skill_name: str, input_file: IO[bytes]) -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar if stderr is a terminal. Yield a function that takes the counts of results and failures."""
    if not sys.stderr.isatty():
        yield lambda result_count, failure_count: None
        return
    from rich import console, progress

    total = None
    if input_file.seekable():
        start = input_file.tell()
        total = sum(1 for line in input_file if line.strip())
        os.lseek(input_file.fileno(), start, os.SEEK_SET)  # `_iter_lines` reads the descriptor, not the file object.
    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        task_id = bar.add_task(skill_name, total=total)

        def update_progress(result_count: int, failure_count: int) -> None:
            bar.update(task_id, completed=result_count, description=f"{skill_name}, {failure_count:,} failed")

        yield update_progress
