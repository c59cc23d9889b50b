"""The subcommands of `skills` for published versions: `history`, `rollback`, `promote` and `suggest`."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from skillq.cli import output
from skillq.cli.arguments import Args, SubcommandGroup, UsageError
from skillq.client.sync_client import Client

if TYPE_CHECKING:
    from skillq.analytics.suggestions import Suggestion
    from skillq.catalog.overrides import CallStatistics, ManifestOverrides
    from skillq.releases.history import History, ReleaseEvent, RunStatistics
    from skillq.releases.rollout import Release

_GENERATED_FILE_MARKER = "<!-- Written by `skillq skills history --markdown`. -->"
_STATISTICS_HEADER = ["calls", "success", "refused", "p50", "p95", "p99", "rounds", "errors"]


class _HistoryTable(NamedTuple):
    title: str
    header: list[str]
    rows: Sequence[Sequence[Any]]


def add_subcommands(group: SubcommandGroup) -> None:
    parser = group.add_command(
        "history",
        show_history,
        "Show a skill's release events, and the run statistics of each version.",
        ["skills history data.clean", "skills history data.clean --markdown"],
    )
    parser.add_argument("skill", metavar="NAME")
    parser.add_argument(
        "--markdown",
        metavar="FILE",
        nargs="?",
        const=Path("history.md"),
        type=Path,
        help="write it to a Markdown file (default: history.md)",
    )

    parser = group.add_command(
        "rollback",
        roll_back_skill,
        "Withdraw a skill's canary, or else its latest version, immediately.",
        ["skills rollback data.clean", "skills rollback data.clean --to 1.2.0"],
    )
    parser.add_argument("skill", metavar="NAME")
    parser.add_argument("--to", metavar="VERSION", help="default: the previous version")
    parser.add_argument("--reason", default="", help="recorded in the history")

    parser = group.add_command(
        "promote",
        promote_canary,
        "Make a canary the latest version. With NAME@VERSION, the canary must be that version.",
    )
    parser.add_argument("skill", metavar="NAME")

    parser = group.add_command(
        "suggest",
        suggest_changes,
        "Flag skills that models have trouble choosing, and propose changes. Code is never changed.",
        ["skills suggest", "skills suggest data.clean --apply"],
    )
    parser.add_argument("skill", metavar="NAME", nargs="?")
    parser.add_argument("--project", help="the project whose calls are analyzed (default: your own)")
    action = parser.add_mutually_exclusive_group()
    action.add_argument(
        "--apply", action="store_true", help="apply the proposal, and keep it if the next 100 calls are no worse"
    )
    action.add_argument("--reset", action="store_true", help="undo every change that was applied")


def show_history(args: Args) -> None:
    with Client() as client:
        history = client.history(args.skill)
    if path := args.markdown:
        if path.exists() and not path.read_bytes().startswith(_GENERATED_FILE_MARKER.encode()):
            raise UsageError(f"{path} exists, and this command did not write it. Name another file after --markdown")
        path.write_text("\n".join(_format_markdown_lines(history)), "utf-8")
        output.print_diagnostic(f"Wrote {path}")
    if args.json:
        output.print_json(history)
    elif not args.markdown:
        for index, table in enumerate(_build_history_tables(history)):
            if index > 0:
                print()
            output.print_text(table.title)
            output.print_table(table.header, table.rows)


def roll_back_skill(args: Args) -> None:
    with Client() as client:
        _print_release(args, client.rollback(args.skill, args.to, args.reason))


def promote_canary(args: Args) -> None:
    with Client() as client:
        _print_release(args, client.promote(args.skill))


def suggest_changes(args: Args) -> None:
    is_change = args.apply or args.reset
    if is_change and not args.skill:
        raise UsageError("--apply and --reset need the NAME of a skill")
    with Client() as client:
        analytics = client.service.analytics
        if is_change:
            suggestions = [client.run_operation(analytics.tune_skill(args.skill, args.project, args.reset))]
        else:
            suggestions = client.run_operation(analytics.list_suggestions(args.skill, args.project))
    if args.json:
        output.print_json(suggestions)
    elif not suggestions:
        output.print_diagnostic("There is nothing to suggest. Suggestions need calls with a request, as `ask` makes.")
    else:
        for suggestion in suggestions:
            output.print_text(_format_suggestion_block(suggestion))


def _print_release(args: Args, release: "Release") -> None:
    if args.json:
        output.print_json(release)
        return
    withdrawal = f" {release.withdrawn} is rolled back." if release.withdrawn else ""
    output.print_text(f"{release.name} is at {release.version}.{withdrawal}")
    for warning in release.warnings:
        output.print_diagnostic(f"warning: {warning}")


def _build_history_tables(history: "History") -> Iterator[_HistoryTable]:
    versions = history.versions
    version_rows = [(version.version, version.state, *_format_statistics(version.runs)) for version in versions]
    yield _HistoryTable("Versions", ["version", "state", *_STATISTICS_HEADER], version_rows)
    if canary := history.canary:
        title = f"Canary {canary.version}, at {canary.percent:g}% since {canary.since.astimezone():%Y-%m-%d %H:%M}"
        canary_rows = [("new", *_format_statistics(canary.new)), ("old", *_format_statistics(canary.old))]
        yield _HistoryTable(title, ["version", *_STATISTICS_HEADER], canary_rows)
    field_rows = [
        (version.version, field, count) for version in versions for field, count in version.runs.invalid_fields.items()
    ]
    if field_rows:
        yield _HistoryTable("Fields that fail validation", ["version", "field", "times"], field_rows)
    if hint_rows := [(version.version, hint) for version in versions for hint in version.hints]:
        yield _HistoryTable("Hints", ["version", "hint"], hint_rows)
    event_rows = [row for event in history.events for row in _build_event_rows(event)]
    yield _HistoryTable("Changes", ["when", "what", "version", "by", "detail"], event_rows)


def _build_event_rows(event: "ReleaseEvent") -> list[Sequence[Any]]:
    """Return one row for the event's detail and for each of its changes. Only the first row has the other columns."""
    details = [event.detail] if event.detail else []
    details += [f"{'BREAKING ' if change.breaking else ''}{change.where}: {change.what}" for change in event.changes]
    first_detail, *other_details = details or [""]
    first_row = (event.at, event.event, event.version, event.by, first_detail)
    return [first_row, *(("", "", "", "", detail) for detail in other_details)]


def _format_statistics(runs: "RunStatistics") -> list[Any]:
    """Return the cells for `_STATISTICS_HEADER`."""
    finished_count = runs.success + runs.error
    return [
        f"{runs.calls:,}",
        f"{runs.success / finished_count:.1%}" if finished_count else "",
        runs.refused,
        *map(_format_duration, (runs.p50_s, runs.p95_s, runs.p99_s)),
        runs.rounds,
        [f"{code} {count:,}" for code, count in runs.codes.items()],
    ]


def _format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1000:.3g} ms" if seconds < 1 else f"{seconds:g} s"


def _format_markdown_lines(history: "History") -> Iterator[str]:
    yield f"{_GENERATED_FILE_MARKER}\n\n# History of `{history.name}`\n"
    for table in _build_history_tables(history):
        yield f"## {table.title}\n"
        yield _format_markdown_row([name.capitalize() for name in table.header])
        yield "|" + "---|" * len(table.header)
        yield from map(_format_markdown_row, table.rows)
        yield ""


def _format_markdown_row(cells: Sequence[Any]) -> str:
    escaped_cells = (re.sub(r"[\\`*_|<>\[\]&~]", r"\\\g<0>", output.format_cell(cell)) for cell in cells)
    return f"| {' | '.join(escaped_cells)} |"


def _format_suggestion_block(suggestion: "Suggestion") -> str:
    lines = [*suggestion.flags, *(f"Proposed {line}" for line in _describe_overrides(suggestion.proposal))]
    lines.append(suggestion.obstacle or f"To try it: skillq skills suggest {suggestion.skill} --apply")
    for change in suggestion.changes:
        after = f"; after: {_describe_calls(change.after)}" if change.after else ""
        lines.append(f"{change.at:%Y-%m-%d}, {change.verdict}. Before: {_describe_calls(change.before)}{after}.")
        lines += [f"  {line}" for line in _describe_overrides(change.edits)]
    # A request can contain line breaks, which would break the indentation.
    return "\n  ".join([suggestion.skill, *(" ".join(line.splitlines()) for line in lines)])


def _describe_overrides(overrides: "ManifestOverrides") -> list[str]:
    lines = [f"addition to the description: {overrides.description}"] if overrides.description else []
    lines += [f"example: {example}" for example in overrides.examples]
    lines += [f"not_for: {request}" for request in overrides.not_for]
    lines += [f"default: {output.format_cell({name: value})}" for name, value in overrides.defaults.items()]
    return lines


def _describe_calls(statistics: "CallStatistics") -> str:
    rounds = f", in {statistics.rounds:.2f} rounds" if statistics.rounds else ""
    return f"{statistics.successes} of {statistics.calls} succeeded{rounds}"
