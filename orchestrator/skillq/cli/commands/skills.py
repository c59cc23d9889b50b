"""The `skills` command, with `list`, `show`, `read` and `remove`. The `skill_*` modules add the rest."""

import sys
from typing import Any

import msgspec

from skillq.catalog.manifest import fold_name
from skillq.cli import output
from skillq.cli.arguments import Args, Parser, SubcommandGroup
from skillq.cli.commands import skill_authoring, skill_releases
from skillq.client.sync_client import Client
from skillq.text import decode_utf8
from skillq.workflows.visualization import render_mermaid

# The manifest fields that `list --json` and `show` print.
_LISTED_FIELDS = ("name", "version", "kind", "domain", "description", "tags", "aliases")
_SHOWN_FIELDS = (
    *("kind", "domain", "tags", "aliases", "retries", "at_most_once", "concurrency", "rate", "confirm"),
    *("dependencies", "network", "secrets", "calls", "scripts", "appears_to", "source"),
)


def define_skills(parser: Parser) -> None:
    group = SubcommandGroup(parser)
    subparser = group.add_command("list", list_skills, "List the published skills.", ["skills list --domain data"])
    subparser.add_argument("--domain", help="only skills in this domain")
    subparser.add_argument("--tag", help="only skills with this tag")

    subparser = group.add_command(
        "show",
        show_skill,
        "Show a skill's description, settings, input and output, and a workflow's graph.",
        ["skills show data.profile"],
    )
    subparser.add_argument("skill", metavar="NAME")

    subparser = group.add_command(
        "read",
        read_skill_file,
        "Print a skill's instructions, or one of its files.",
        ["skills read my-skill", "skills read my-skill references/api.md"],
    )
    subparser.add_argument("skill", metavar="NAME")
    subparser.add_argument("path", metavar="PATH", nargs="?", help="one of its files (default: its instructions)")

    skill_authoring.add_subcommands(group)
    skill_releases.add_subcommands(group)

    subparser = group.add_command(
        "remove",
        remove_skill,
        "Remove a skill, or one version, from the catalog. Jobs that were already accepted still run.",
        ["skills remove data.clean", "skills remove data.clean@1.0.0"],
    )
    subparser.add_argument("skill", metavar="NAME")


def list_skills(args: Args) -> None:
    with Client() as client:
        skills = client.skills()
    if args.domain:
        skills = [skill for skill in skills if skill.domain == args.domain.lower()]
    if args.tag:
        skills = [skill for skill in skills if fold_name(args.tag) in map(fold_name, skill.tags)]
    if args.json:
        output.print_json([{name: getattr(skill, name) for name in _LISTED_FIELDS} for skill in skills])
        return
    header = ["name", "version", "kind", "domain", "description"]
    rows = [(skill.name, skill.version, skill.kind, skill.domain, skill.description) for skill in skills]
    output.print_table(header, rows, "No skills match. `skillq publish` adds some.")


def show_skill(args: Args) -> None:
    with Client() as client:
        skill = client.skill(args.skill)
    diagram = render_mermaid(skill.flow) if skill.flow else None
    if args.json:
        output.print_json(msgspec.to_builtins(skill) | ({"mermaid": diagram} if diagram else {}))
        return
    output.print_text(f"{skill.icon} {skill.name} {skill.version}".strip() + f"\n\n{skill.description}\n")
    fields = {name.replace("_", " "): getattr(skill, name) or None for name in _SHOWN_FIELDS}
    output.print_fields(fields | {"limits": skill.limits.get_overrides()})
    for title, schema in (("input", skill.input), ("output", skill.output)):
        if rows := _build_property_rows(schema):
            print()
            output.print_table([title, "type", "default", "description"], rows)
    if skill.errors:
        print()
        output.print_table(["error", "meaning"], list(skill.errors.items()))
    for hint in skill.hints:
        output.print_text(f"\n{hint}")
    if diagram:
        output.print_text(f"\n```mermaid\n{diagram}\n```")


def read_skill_file(args: Args) -> None:
    """The content is escaped for a terminal, and copied unchanged to a pipe or a file."""
    with Client() as client:
        content = client.read_resource(args.skill, args.path) if args.path else client.instructions(args.skill).encode()
        if args.json:
            output.print_json({"text": decode_utf8(content), "resources": client.resources(args.skill)})
        elif sys.stdout.isatty():
            output.print_text(decode_utf8(content).removesuffix("\n"))
        else:
            sys.stdout.buffer.write(content)


def remove_skill(args: Args) -> None:
    with Client() as client:
        reference = client.run_operation(client.service.remove_skill(args.skill))
    if args.json:
        output.print_json({"removed": reference})
    else:
        output.print_text(f"Removed {reference}.")


def _build_property_rows(schema: dict[str, Any]) -> list[tuple[str, str, Any, str]]:
    """Return the name, type, default and description of each top-level property of `schema`."""
    rows = []
    for name, subschema in schema.get("properties", {}).items():
        keywords = subschema if isinstance(subschema, dict) else {}  # A schema can also be a boolean.
        default = "required" if name in schema.get("required", ()) else keywords.get("default")
        rows.append((name, _format_type(keywords), default, keywords.get("description", "")))
    return rows


def _format_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if schema.get("enum"):
        return "|".join(map(str, schema["enum"]))
    if schema.get("anyOf"):
        return "|".join(map(_format_type, schema["anyOf"]))
    if types := schema.get("type"):
        return "|".join(types) if isinstance(types, list) else str(types)
    return str(schema.get("$ref", "any")).rpartition("/")[2]
