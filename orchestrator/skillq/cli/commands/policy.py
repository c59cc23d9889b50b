"""The `policy` command: show and replace the cluster policy, which is the settings that apply to every worker."""

import json
from pathlib import Path

from skillq import policy
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser, SubcommandGroup
from skillq.client.sync_client import Client
from skillq.config import FILE_NAME, Config
from skillq.errors import SkillqError
from skillq.storage.operations import Operation


def define_policy(parser: Parser) -> None:
    group = SubcommandGroup(parser)
    group.add_command(
        "show", show_policy, "Show the approval, retention, recording and canary settings that apply to every worker."
    )
    subparser = group.add_command(
        "apply",
        apply_policy,
        "Replace the cluster policy with that of the configuration file. Settings that skillq.toml lacks are reset.",
    )
    arguments.add_yes_option(subparser)


def show_policy(args: Args) -> None:
    _print_policy(args, _run_as_operator(policy.get_policy()))


def apply_policy(args: Args) -> None:
    if not Path(FILE_NAME).is_file():
        raise SkillqError("INVALID_INPUT", f"There is no {FILE_NAME} in {Path.cwd()}.")
    settings = Config.load(Path.cwd()).get_stated_policy()
    removed_names = sorted(_run_as_operator(policy.get_policy()).settings.keys() - settings.keys())
    if removed_names:
        question = f"Reset these settings, which {FILE_NAME} lacks: {', '.join(removed_names)}?"
        arguments.require_confirmation(args, question)
    _print_policy(args, _run_as_operator(policy.set_policy(settings, "replace")))


def _run_as_operator(operation: Operation[policy.ClusterPolicy]) -> policy.ClusterPolicy:
    with Client() as client:
        if client.redis_config is None:
            raise SkillqError("FORBIDDEN", "The cluster policy takes the Redis URL in SKILLQ_URL, not a token.")
        return client.run_operation(operation)


def _print_policy(args: Args, cluster_policy: policy.ClusterPolicy) -> None:
    settings = cluster_policy.to_dict()
    if args.json:
        output.print_json(settings)
        return
    for section in ("retention", "canary"):
        settings |= {f"{section}.{name}": value for name, value in settings.pop(section).items()}
    output.print_table(["setting", "value"], [(name, json.dumps(value)) for name, value in settings.items()])
