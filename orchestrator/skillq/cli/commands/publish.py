"""The `publish` command: load skills from a source, publish them and print the report."""

import argparse
import contextlib
from collections import Counter
from pathlib import Path

from skillq.catalog.manifest import FUNCTIONS_SOURCE
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser, UsageError
from skillq.client.sync_client import Client
from skillq.config import Config
from skillq.errors import SkillqError
from skillq.loaders.skill_collection import SkillCollection
from skillq.loaders.sources import load_source
from skillq.releases.publishing import PublishedSkill, PublishReport
from skillq.settings import Settings


def define_publish(parser: Parser) -> None:
    examples = [
        "publish",
        "publish skills --prune",
        "publish skills/data.clean --canary 10",
        "publish starters",
        "publish https://example.com/a.git#v2 --namespace a",
    ]
    arguments.bind_handler(parser, publish_skills, examples=examples)
    parser.add_argument(
        "source",
        metavar="PATH",
        nargs="?",
        help="a path, a git URL, or `starters` for skillq's own skills (default: those in skillq.toml)",
    )
    parser.add_argument("--job", metavar="ID", help="publish the ad-hoc workflow that this job ran successfully")
    parser.add_argument("--namespace", metavar="NAME", help="publish each skill as NAME.its-name")
    parser.add_argument("--dry-run", action="store_true", help="report what would change, and change nothing")
    parser.add_argument(
        "--canary",
        metavar="PERCENT",
        type=_parse_canary_percent,
        help="give new versions only this share of the calls at first",
    )
    parser.add_argument("--prune", action="store_true", help="remove skills that this source no longer contains")
    parser.add_argument("--take-over", action="store_true", help="take over names that another source published")


def publish_skills(args: Args) -> int:
    if args.job and (args.source or args.namespace or args.dry_run or args.prune or args.canary):
        raise UsageError("--job cannot be combined with PATH, --namespace, --dry-run, --prune or --canary")
    config = Config.load(Path.cwd())
    collections = {} if args.job else _load_collections(args, config)
    with Client() as client:
        if config.grants:
            config.check_grant_patterns(collections.values(), [skill.name for skill in client.skills()])
        if args.job:
            report = client.job(args.job).publish()
        else:
            report = client.run_operation(
                client.service.publish_skills(
                    collections, dry_run=args.dry_run, prune=args.prune, take_over=args.take_over, canary=args.canary
                )
            )
    lacks_canary = bool(args.canary) and not any(skill.change == "canary" for skill in report.skills)
    is_local_mode = not Settings.load().url
    if args.json:
        output.print_json(report)
    else:
        _print_report(report, args, explain_missing_canary=lacks_canary and not is_local_mode)
    if lacks_canary and is_local_mode:
        message = "No canary began: local mode gives the files on disk every call at once. Set SKILLQ_URL to try one."
        output.print_diagnostic(message)
        return 1
    return 1 if report.refused else 0


def _parse_canary_percent(text: str) -> float:
    with contextlib.suppress(ValueError):
        percent = float(text.strip().removesuffix("%"))
        if 0 < percent < 100:
            return percent
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage above 0 and below 100")


def _load_collections(args: Args, config: Config) -> dict[str, SkillCollection]:
    """Load PATH, or else the project's skill directories, keyed by source. A project also includes its functions."""
    project_directory = Path.cwd()
    skill_directories = config.get_skill_directories(project_directory)
    project_paths = [project_directory, *(directory.resolve() for directory in skill_directories)]
    is_project = not args.source or Path(args.source).resolve() in project_paths
    collections = {}
    for location in [args.source] if args.source else map(str, skill_directories):
        # One of a project's directories may be empty, provided that the project has a skill somewhere.
        collection, source = load_source(location, args.namespace, allow_empty=is_project)
        collections[source] = collection
    searched_locations = list(collections)
    if config.modules and is_project:
        from skillq.loaders.function_modules import load_functions

        functions = collections.setdefault(FUNCTIONS_SOURCE, SkillCollection())
        load_functions(config.modules, project_directory, functions)
        functions.resolve_duplicate_names()
        searched_locations += config.modules
    if not collections:
        raise UsageError("there is no `skills` directory here. Name a directory, or run `skillq init`")
    if not any(collection.skills or collection.errors for collection in collections.values()):
        message = f"There is no SKILL.md, workflow or @skill in {', '.join(searched_locations)}."
        raise SkillqError("SKILL_NOT_FOUND", message)
    return collections


def _print_report(report: PublishReport, args: Args, explain_missing_canary: bool) -> None:
    rows: list[tuple[object, ...]] = [
        (skill.change, skill.name, skill.version, skill.domain, _format_capabilities(skill))
        for skill in report.skills
        if skill.change != "unchanged"
    ]
    rows += [("removed", name, "", "", []) for name in report.removed]
    if rows:
        output.print_table(["change", "name", "version", "domain", "appears to use"], rows)
    for skill in report.skills:
        for change in skill.changes:
            if change.breaking:
                output.print_diagnostic(f"breaking: {skill.name}: {change.where}: {change.what}")
    for diagnostic in report.warnings:
        output.print_diagnostic(f"warning: {diagnostic}")
    for diagnostic in report.refused:
        output.print_diagnostic(f"refused: {diagnostic}")
    if explain_missing_canary:
        output.print_diagnostic("No canary began. That takes a new version of a published skill.")
    if args.prune and report.refused and not report.removed:
        output.print_diagnostic("Nothing was pruned, because something was refused.")

    counts = Counter[str](skill.change for skill in report.skills)
    counts["removed"] = len(report.removed)
    counts["refused"] = len(report.refused)
    summary = ", ".join(f"{count:,} {outcome}" for outcome, count in counts.items() if count) or "No skills"
    dry_run_note = " This was a dry run: nothing was published." if args.dry_run else ""
    output.print_text(f"{summary}.{dry_run_note}")


def _format_capabilities(skill: PublishedSkill) -> list[str]:
    return [f"{name} (not declared)" if name in skill.undeclared else name for name in skill.appears_to]
