"""The commands of the built-in agent: `ask`, `eval` and `preferences`."""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillq.agent.agent import MAX_CANDIDATES, Agent, Answer
from skillq.agent.memory import Preferences
from skillq.catalog.manifest import Manifest, fold_name
from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser, SubcommandGroup
from skillq.cli.commands import search
from skillq.client.sync_client import Client
from skillq.errors import SkillqError
from skillq.results import JobInfo

if TYPE_CHECKING:  # It imports numpy, which `ask` with an HTTP URL does not need.
    from skillq.agent.evaluation import Evaluation

_MAX_PRINTED_MISSES = 20


def define_ask(parser: Parser) -> None:
    example = "ask 'Which invoices were not paid?' --file ledger.csv --file bank.csv --out results"
    arguments.bind_handler(parser, ask_agent, examples=[example])
    parser.add_argument("words", metavar="REQUEST", nargs="+")
    _add_agent_options(parser)
    arguments.add_file_option(parser)
    arguments.add_output_directory_option(parser)
    parser.add_argument(
        "--rounds", type=arguments.parse_positive_int, default=5, help="the maximum number of rounds (default: 5)"
    )
    parser.add_argument("--conversation", metavar="ID", help="continue this conversation, or start one with this id")
    parser.add_argument("--user", help="store and apply this user's preferences")
    arguments.add_context_option(parser)


def define_eval(parser: Parser) -> None:
    arguments.bind_handler(parser, evaluate_agent, examples=["eval", "eval cases.jsonl --threshold 90"])
    parser.add_argument(
        "cases", type=Path, nargs="?", help='lines of {"query", "skill", "input"} (default: examples and feedback)'
    )
    parser.add_argument(
        "--threshold",
        type=_parse_threshold,
        default=95,
        metavar="PERCENT",
        help="exit with 1 if a score is lower (default: 95)",
    )
    _add_agent_options(parser)


def define_preferences(parser: Parser) -> None:
    group = SubcommandGroup(parser)
    subparser = group.add_command("list", list_preferences, "List the preferences that `ask --user` has stored.")
    subparser.add_argument("user")
    subparser = group.add_command(
        "delete",
        delete_preference,
        "Delete one preference or all of them, and list the rest.",
        ["preferences delete 42 1", "preferences delete 42 all"],
    )
    subparser.add_argument("user")
    subparser.add_argument("number", metavar="NUMBER|all", type=_parse_preference_number)


def ask_agent(args: Args) -> int:
    """On a terminal, the user answers the agent's questions and approval requests interactively."""
    is_interactive = sys.stdin.isatty() and not args.json
    options = {
        "user": args.user,
        "files": arguments.collect_input_files(args),
        "context": arguments.parse_json_option(args.context, "--context"),
    }
    with Client() as client:
        approver = _prompt_for_approval if is_interactive else None
        agent = _create_agent(args, client, max_rounds=args.rounds, approve=approver)
        answer = agent.ask(" ".join(args.words), conversation=args.conversation, **options)
        while is_interactive and answer.status == "question" and (reply := _prompt_user(f"{answer.text}\n> ")):
            answer = agent.ask(reply, conversation=answer.conversation, **options)
        if args.json:
            output.print_json(answer)
        else:
            _print_answer(client, answer)
        if args.out:
            for job in answer.jobs:
                for path in client.job(job.job_id).save_files(args.out):
                    output.print_diagnostic(f"Saved {path}")
    return 0 if answer.status in ("answered", "no_model") else 1


def evaluate_agent(args: Args) -> int:
    from skillq.agent import evaluation

    with Client() as client:
        skills = _filter_skills(client.skills(), args.tag, args.domain)
        if args.cases:
            cases = evaluation.parse_cases(arguments.read_text_file(args.cases, str(args.cases)), args.cases, skills)
        else:
            labels = client.run_operation(client.service.analytics.list_labels())
            cases = evaluation.build_example_cases(skills) + evaluation.build_feedback_cases(labels, skills)
        report = evaluation.evaluate_cases(_create_agent(args, client), skills, cases)
    scores = [score for name, score in report.scores.items() if name != evaluation.TOP_HIT_SCORE]
    if not scores:
        message = "There is nothing to score. Give the skills `examples`, or name a file of cases."
        raise SkillqError("INVALID_INPUT", message)
    has_passed = all(100 * score.right >= args.threshold * score.of - 1e-9 for score in scores)
    if args.json:
        output.print_json(report.to_dict() | {"passed": has_passed})
    else:
        _print_evaluation(report)
        output.print_text(f"{'It reaches' if has_passed else 'It is below'} the threshold of {args.threshold:g}%.")
    return 0 if has_passed else 1


def list_preferences(args: Args) -> None:
    with Client() as client:
        preferences = Preferences(client, args.user).list()
    if args.json:
        output.print_json(preferences)
    else:
        output.print_table(["number", "preference"], list(enumerate(preferences, 1)), "This user has no preferences.")


def delete_preference(args: Args) -> None:
    with Client() as client:
        Preferences(client, args.user).delete(args.number)
    list_preferences(args)


def _add_agent_options(parser: Parser) -> None:
    parser.add_argument("--model", help="openai:NAME or anthropic:NAME (default: SKILLQ_MODEL)")
    parser.add_argument(
        "--candidates",
        type=arguments.parse_positive_int,
        default=MAX_CANDIDATES,
        metavar="N",
        help=f"the number of skills that the model chooses from (default and maximum: {MAX_CANDIDATES})",
    )
    parser.add_argument("--timezone", help="the user's time zone (default: this machine's)")
    search.add_skill_filter_options(parser)


def _parse_threshold(text: str) -> float:
    """Parse a percentage. A number below 1 without a percent sign is a fraction, so 0.9 means 90%."""
    error = argparse.ArgumentTypeError(f"{text!r} is not a percentage from 0 to 100")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        raise error from None
    if not 0 <= number <= 100:
        raise error
    return number * 100 if number < 1 and "%" not in text else number


def _parse_preference_number(text: str) -> int | None:
    return None if text == "all" else arguments.parse_positive_int(text)


def _create_agent(args: Args, client: Client, **options: Any) -> Agent:
    return Agent(
        model=args.model,
        client=client,
        tags=args.tag,
        domains=args.domain,
        candidates=args.candidates,
        timezone=args.timezone,
        **options,
    )


def _filter_skills(skills: list[Manifest], tags: list[str], domains: list[str]) -> list[Manifest]:
    if tags:
        folded_tags = {*map(fold_name, tags)}
        skills = [skill for skill in skills if not folded_tags.isdisjoint(map(fold_name, skill.tags))]
    if domains:
        skills = [skill for skill in skills if skill.domain in map(str.lower, domains)]
    return skills


def _print_answer(client: Client, answer: Answer) -> None:
    if answer.status == "no_model":
        rows = [(name, client.skill(name).description) for name in answer.candidates]
        output.print_table(["candidate", "description"], rows, search.NO_MATCH_MESSAGE)
        output.print_diagnostic(f"\n{answer.text}")
        return
    if answer.error:
        output.print_diagnostic(f"{answer.error.code}: {answer.text}")
    else:
        output.print_text(answer.text)
    for job in answer.jobs:
        output.print_diagnostic(f"  {job.job_id}  {job.skill}  {job.status}")
    if answer.jobs:
        output.print_diagnostic(f"To see the trace: skillq jobs trace {answer.trace}")
    for approval in answer.approvals:
        output.print_diagnostic(f"To approve it: skillq jobs approve {approval.job_id}")
    if answer.status != "answered" and (answer.jobs or answer.status != "error"):
        output.print_diagnostic(f"To continue, ask with the same options and --conversation {answer.conversation}")


def _print_evaluation(report: "Evaluation") -> None:
    rows = [(name, score.right, score.of, f"{score.right / score.of:.1%}") for name, score in report.scores.items()]
    output.print_table(["score", "right", "of", "share"], rows)
    if report.confused:
        print()
        output.print_table(["expected", "confused with", "times"], report.confused)
    if misses := report.misses[:_MAX_PRINTED_MISSES]:
        print()
        miss_rows = [(json.dumps(miss.expected), json.dumps(miss.got), miss.query) for miss in misses]
        output.print_table(["expected", "got", "request"], miss_rows)
    if not report.with_model:
        message = "\nNo model is configured, so only search was scored."
        if report.unscored:
            message += f" Skipped {output.format_count(report.unscored, 'case')} with no expected skill."
        output.print_text(message)


def _prompt_user(prompt: str) -> str:
    print(output.escape_control_characters(prompt), end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip()


def _prompt_for_approval(job: JobInfo, job_input: Any) -> bool:
    question = job.question or f"Run {job.skill} with {json.dumps(job_input, ensure_ascii=False)}?"
    return _prompt_user(f"{question} [y/N] ").lower() in ("y", "yes")
