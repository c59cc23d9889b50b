"""The subcommands of `skills` that work on local directories, and need nothing published: `new`, `check` and `test`.

The other subcommands of `skills` import this module too, so the slow loaders are imported inside the functions.
"""

import dataclasses
import os
import re
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from skillq.catalog.diagnostics import Diagnostic, SkillLoadError
from skillq.catalog.manifest import LOCAL_SOURCE, NAME_PATTERN
from skillq.catalog.path_encoding import decode_path, encode_path
from skillq.cli import output
from skillq.cli.arguments import Args, Parser, SubcommandGroup, UsageError
from skillq.cli.commands import init
from skillq.client.sync_client import Client
from skillq.errors import SkillqError, format_suggestion
from skillq.releases import publishing

if TYPE_CHECKING:
    from skillq.loaders.skill_collection import SkillCollection
    from skillq.loaders.skill_directory import LoadedSkill
    from skillq.workflows.validation.static_checks import ValidationReport


@dataclasses.dataclass
class _SampleResult:
    """One line of `skills test`. The field names are the keys of the JSON output."""

    sample: str
    outcome: str
    """passed, failed or recorded."""
    detail: str


def add_subcommands(group: SubcommandGroup) -> None:
    parser = group.add_command(
        "new", create_skill, "Create the files of a new skill.", ["skills new invoice.parse --domain finance"]
    )
    parser.add_argument("name", help="the object and the action, such as data.clean")
    parser.add_argument("--domain", default="default", help="default: default")

    parser = group.add_command(
        "check",
        check_skills,
        "Find mistakes and weak descriptions. Errors give exit code 1, and style findings are warnings.",
        ["skills check"],
    )
    _add_targets_argument(parser)
    parser.add_argument("--strict", action="store_true", help="exit with 1 for warnings too")

    parser = group.add_command(
        "test",
        run_samples,
        "Run each sample in a real sandbox, on a temporary stack. Grants apply, and approvals are automatic.",
        ["skills test text.count --record"],
    )
    _add_targets_argument(parser)
    parser.add_argument("--record", action="store_true", help="write the actual results to the samples")


def create_skill(args: Args) -> None:
    for name in (args.name, args.domain):
        if not re.fullmatch(NAME_PATTERN, name):
            raise UsageError(f"{name!r} cannot be a name. Use letters, digits and the characters ._-")
    directory = next(iter(_get_skill_directories()), Path("skills")) / args.name
    if directory.exists():
        raise SkillqError("CONFLICT", f"{directory} exists already.")
    next_step = f"Edit them, then run: skillq skills check {args.name} && skillq skills test {args.name}"
    variables = {"name": args.name, "domain": args.domain}
    init.copy_template(init.TEMPLATES_DIRECTORY / "skill", directory, args.json, next_step, variables)


def check_skills(args: Args) -> int:
    from skillq.authoring import skill_lint

    collection = _load_targets(args.targets)
    _check_grant_patterns(collection)
    findings: list[tuple[str, Diagnostic]] = [("error", diagnostic) for diagnostic in collection.errors]
    findings += [("warning", diagnostic) for diagnostic in collection.notes]
    for skill in collection.skills:
        if not skill.manifest.flow:
            findings += skill_lint.lint_skill(skill)
    workflow_reports = _lint_workflows(collection)
    for report in workflow_reports.values():
        findings += [("error", diagnostic) for diagnostic in report.errors]
        findings += [("warning", diagnostic) for diagnostic in report.warnings]
    level_counts = Counter(level for level, _ in findings)
    if args.json:
        output.print_json([{"level": level, **dataclasses.asdict(diagnostic)} for level, diagnostic in findings])
    else:
        for name, report in workflow_reports.items():
            _print_data_flows(name, report.flows)
        for level, diagnostic in sorted(findings, key=lambda finding: (finding[1].path, finding[1].line or 0)):
            output.print_text(str(dataclasses.replace(diagnostic, message=f"{level}: {diagnostic.message}")))
        skill_count = output.format_count(len(collection.skills), "skill")
        error_count = output.format_count(level_counts["error"], "error")
        warning_count = output.format_count(level_counts["warning"], "warning")
        output.print_text(f"{skill_count} loaded: {error_count}, {warning_count}.")
    return 1 if level_counts["error"] or (args.strict and findings) else 0


def run_samples(args: Args) -> int:
    from skillq.authoring.temporary_stack import open_private_client

    collection = _load_targets(args.targets)
    with open_private_client(Path.cwd()) as client:
        report = client.run_operation(
            publishing.publish_skills({LOCAL_SOURCE: collection}, take_over=True, replace=True, protect=False)
        )
        results = [_SampleResult(sample=error.path, outcome="failed", detail=error.message) for error in report.refused]
        for skill in collection.skills:
            results += _run_skill_samples(client, skill, args.record)
    if not results:
        message = 'There are no samples. Write samples/NAME.json as {"input": {…}}, then use --record.'
        raise SkillqError("SKILL_NOT_FOUND", message)
    outcome_counts = Counter(result.outcome for result in results)
    if args.json:
        output.print_json(results)
    else:
        for result in results:
            output.print_text(f"{result.outcome:<8} {result.sample}\n{textwrap.indent(result.detail, '    ')}".rstrip())
        output.print_text(", ".join(f"{count} {outcome}" for outcome, count in outcome_counts.items()) + ".")
    return 1 if outcome_counts["failed"] else 0


def _add_targets_argument(parser: Parser) -> None:
    parser.add_argument("targets", metavar="NAME|PATH", nargs="*", help="default: the directories in skillq.toml")


def _check_grant_patterns(collection: "SkillCollection") -> None:
    """Reject the skills of `collection` whose name a grant's pattern narrowly misses, as `skillq publish` would."""
    from skillq.config import Config
    from skillq.loaders.skill_collection import get_starters_directory, load_collection

    config = Config.load(Path.cwd())
    if config.grants:
        known_skills = [*config.load_skills(Path.cwd()).skills, *load_collection([get_starters_directory()]).skills]
        config.check_grant_patterns([collection], [skill.manifest.name for skill in known_skills])


def _lint_workflows(collection: "SkillCollection") -> dict[str, "ValidationReport"]:
    from skillq.authoring.workflow_lint import lint_workflows

    workflows = [skill for skill in collection.skills if skill.manifest.flow]
    return lint_workflows(workflows, collection, Path.cwd()) if workflows else {}


def _print_data_flows(workflow_name: str, lines_by_step: dict[str, list[str]]) -> None:
    """Print where each step's input fields come from."""
    rows = [
        (step_id if index == 0 else "", line)
        for step_id, lines in lines_by_step.items()
        for index, line in enumerate(lines)
    ]
    if rows:
        output.print_text(f"Workflow {workflow_name}")
        output.print_table(["step", "fields ← from"], rows)
        print()


def _run_skill_samples(client: Client, skill: "LoadedSkill", should_record: bool) -> Iterator[_SampleResult]:
    from skillq.authoring import samples

    for path in samples.list_sample_paths(Path(skill.path)):
        sample_name = decode_path(path)
        try:
            sample = samples.read_sample(path)
        except SkillLoadError as error:
            yield _SampleResult(sample=sample_name, outcome="failed", detail=error.diagnostic.message)
            continue
        result = sample.run(client, skill.manifest.name)
        difference = sample.describe_difference(result)
        if not difference:
            yield _SampleResult(sample=sample_name, outcome="passed", detail="")
            continue
        if shapes := sample.compare_types(result):
            difference += f"\n\n{output.format_shapes(shapes)}"
        if should_record and sample.record_result(result, skill.manifest.kind == "script"):
            # A first recording has no earlier expectation to differ from.
            yield _SampleResult(sample=sample_name, outcome="recorded", detail=difference if sample.expected else "")
        else:
            yield _SampleResult(sample=sample_name, outcome="failed", detail=difference)


def _get_skill_directories() -> list[Path]:
    """Return the project's skill directories as relative paths, which keep diagnostics short."""
    from skillq.config import Config

    return [Path(os.path.relpath(directory)) for directory in Config.load(Path.cwd()).get_skill_directories(Path.cwd())]


def _load_targets(targets: list[str]) -> "SkillCollection":
    """Load `targets`, or the whole project if there are none. A target that is not a path is a skill's name."""
    from skillq.loaders.skill_collection import load_collection
    from skillq.loaders.workflow_file import is_yaml

    paths = []
    names = []
    for target in targets:
        path = Path(target)
        if not path.exists():
            names.append(target)
        elif path.is_dir() or is_yaml(target):
            paths.append(path)
        else:
            paths.append(path.parent)  # A file such as SKILL.md stands for its skill.
    if names:
        paths += _find_skill_paths(names)
    collection = load_collection(paths or _get_skill_directories())
    if not collection.skills and not collection.errors:
        message = "There is no SKILL.md or workflow here. Name a directory, or run `skillq skills new NAME`."
        raise SkillqError("SKILL_NOT_FOUND", message)
    return collection


def _find_skill_paths(names: list[str]) -> list[Path]:
    """Return the path of each of the project's skills `names`. One that fails to load is named by its directory."""
    from skillq.loaders.skill_collection import load_collection

    project = load_collection(_get_skill_directories())
    paths_by_name = {skill.manifest.name: Path(skill.path) for skill in project.skills}
    paths_by_name |= {Path(error.path).parent.name: Path(encode_path(error.path)).parent for error in project.errors}
    for name in names:
        if name not in paths_by_name:
            hint = format_suggestion(name, paths_by_name) or " If it is a function, test it with pytest."
            raise SkillqError("SKILL_NOT_FOUND", f'"{name}" is neither a path nor a skill of this project.{hint}')
    return [paths_by_name[name] for name in names]
