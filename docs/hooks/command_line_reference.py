"""Generates the command-line reference from the argument parsers in `skillq.cli`."""

import argparse
import functools
from collections.abc import Iterator

from rendering import join_blocks

from skillq.cli.main import COMMANDS, build_parser

_HELP_WIDTH = 100


def render_page() -> str:
    blocks = ["# Command line", "This page has the `--help` output of every command.", _render_help(build_parser(""))]
    for name in COMMANDS:
        # `build_parser` defines the options of only the command that it is given.
        blocks += _render_command(_get_subparsers(build_parser(name))[name], heading_level=2)
    return join_blocks(blocks)


def _render_command(parser: argparse.ArgumentParser, heading_level: int) -> Iterator[str]:
    """Yield the heading and help text of `parser`, and then those of its subcommands."""
    yield f"{'#' * heading_level} {parser.prog}"
    yield _render_help(parser)
    for subparser in _get_subparsers(parser).values():
        yield from _render_command(subparser, heading_level + 1)


def _render_help(parser: argparse.ArgumentParser) -> str:
    parser.formatter_class = functools.partial(parser.formatter_class, width=_HELP_WIDTH)
    return f"```text\n{parser.format_help()}```"


def _get_subparsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    """Return the parsers of the subcommands of `parser` by name. argparse has no public interface for this."""
    return next((action.choices for action in parser._actions if isinstance(action, argparse._SubParsersAction)), {})
