"""The HTTP API and the command line keep their names. To accept a change, run with UPDATE_CONTRACTS=1."""

import argparse
import json
import os
from pathlib import Path

import httpx2

from skillq.cli import main


def assert_matches_contract(name, actual):
    path = Path(__file__).with_name(name)
    if os.environ.get("UPDATE_CONTRACTS"):
        path.write_text("".join(f"{line}\n" for line in actual))
    assert actual == path.read_text().splitlines()


def describe_schema(schema, components, ancestors=()):
    """Return `schema` without prose and class names, with its references resolved."""
    if isinstance(schema, list):
        return [describe_schema(item, components, ancestors) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if reference := schema.get("$ref"):
        if reference in ancestors:
            return "recursive"
        return describe_schema(components[reference.rpartition("/")[2]], components, (*ancestors, reference))
    return {
        key: describe_schema(value, components, ancestors)
        for key, value in schema.items()
        if not (key in ("title", "description", "summary") and isinstance(value, str))
    }


def test_http_api_matches_its_contract(http_cluster):
    headers = {"Authorization": f"Bearer {http_cluster.create_token(rights=['admin'])}"}
    document = httpx2.get(f"{http_cluster.http_url}/openapi.json", headers=headers, trust_env=False).json()
    lines = []
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            description = describe_schema(operation, document["components"]["schemas"])
            responses = description.pop("responses")
            description["responses"] = {
                status: body if status.startswith("2") else {} for status, body in responses.items()
            }
            lines.append(f"{method.upper()} {path} {json.dumps(description, sort_keys=True, separators=(',', ':'))}")
    assert_matches_contract("http_contract.txt", sorted(lines))


def describe_command(parser):
    options = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from describe_command(subparser)
        else:
            options.append("|".join(action.option_strings) or str(action.metavar or action.dest).upper())
    yield f"{parser.prog} {' '.join(options)}"


def test_command_line_matches_its_contract():
    lines = []
    for name in main.COMMANDS:
        lines += [line for line in describe_command(main.build_parser(name)) if line.startswith(f"skillq {name} ")]
    assert_matches_contract("cli_contract.txt", sorted(lines))
