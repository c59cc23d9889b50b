"""The `init` command, and the copying of templates, which `skills new` also uses."""

from collections.abc import Mapping
from pathlib import Path
from string import Template
from typing import NamedTuple

from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser

TEMPLATES_DIRECTORY = Path(__file__).parents[1] / "templates"


class _StarterTemplate(NamedTuple):
    target_path: str
    """Relative to the project. Empty if the starter is a whole project, with its own skillq.toml."""
    first_command: str


_SAMPLE_FILES = "skills/monthly_reconcile/samples/files"
_STARTER_TEMPLATES = {
    "monthly_reconcile": _StarterTemplate(
        "skills/monthly_reconcile",
        f"run monthly_reconcile --file {_SAMPLE_FILES}/ledger.csv --file {_SAMPLE_FILES}/bank.csv --out results",
    ),
    "supplier_intake": _StarterTemplate("", "watch inbox --run supplier_intake"),
}


def define_init(parser: Parser) -> None:
    examples = ["init", "init my-skills", "init intake --template supplier_intake"]
    arguments.bind_handler(parser, init_project, examples=examples)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--template", choices=_STARTER_TEMPLATES, help="start from one of the starter workflows")
    mode.add_argument("--compose", action="store_true", help="write docker-compose.yml, with workers for each domain")
    parser.add_argument(
        "directory", metavar="FOLDER", type=Path, nargs="?", default=Path(), help="default: the working directory"
    )


def init_project(args: Args) -> None:
    directory = args.directory
    if args.compose:
        from skillq.cli.commands import init_compose

        init_compose.write_compose_files(directory, args.json)
        return
    if args.template:
        from skillq.loaders.skill_collection import get_starters_directory

        target_path, first_command = _STARTER_TEMPLATES[args.template]
        source_directory = get_starters_directory() / args.template
        if not target_path and (directory / "skillq.toml").exists():
            output.print_diagnostic(
                'skillq.toml is kept as it is. This template needs "suppliers" among its `modules`.'
            )
    else:
        source_directory = TEMPLATES_DIRECTORY / "project"
        target_path = ""
        first_command = "run text.count -p text='to be or not to be'"
    location = "" if directory == Path() else f" in {directory}"
    copy_template(source_directory, directory / target_path, args.json, f"Try it{location}: skillq {first_command}")


def copy_template(
    source_directory: Path, target_directory: Path, as_json: bool, next_step: str, variables: Mapping[str, str] = {}
) -> None:
    """Copy the files of `source_directory` without overwriting any, then print their paths and `next_step`.

    The suffix `.in` is removed from file names, and `$name` in the contents is replaced from `variables`.
    """
    written_paths = []
    kept_paths = []
    for source in sorted(source_directory.rglob("*")):
        if not source.is_file() or "__pycache__" in source.parts:
            continue
        target = target_directory / source.relative_to(source_directory).with_name(source.name.removesuffix(".in"))
        if target.exists():
            kept_paths.append(str(target))
            continue
        content = source.read_bytes()
        if variables:
            content = Template(content.decode()).safe_substitute(variables).encode()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)
        written_paths.append(str(target))
    output.print_written_files(written_paths, kept_paths, as_json, next_step)
