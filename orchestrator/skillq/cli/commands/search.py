"""The `search` command: rank the published skills for a natural-language request."""

from skillq.cli import arguments, output
from skillq.cli.arguments import Args, Parser
from skillq.client.sync_client import Client

NO_MATCH_MESSAGE = "No skill matches that request."


def define_search(parser: Parser) -> None:
    arguments.bind_handler(parser, search_skills, examples=["search 'which bills are not in the ledger'"])
    parser.description = f"{parser.description} With SKILLQ_SEARCH_MODEL=default, it also uses semantic search."
    parser.add_argument("words", metavar="REQUEST", nargs="+")
    parser.add_argument("--limit", type=arguments.parse_positive_int, default=20, help="default: 20")
    add_skill_filter_options(parser)


def add_skill_filter_options(parser: Parser) -> None:
    parser.add_argument("--tag", action="append", default=[], help="only skills with one of these tags")
    parser.add_argument("--domain", action="append", default=[], help="only skills in one of these domains")


def search_skills(args: Args) -> None:
    with Client() as client:
        hits = client.search(" ".join(args.words), args.limit, tags=args.tag, domains=args.domain)
    if args.json:
        output.print_json([*hits])
        return
    rows = [(hit.name, hit.domain, f"{hit.score:.2f}", hit.description) for hit in hits]
    output.print_table(["name", "domain", "score", "description"], rows, NO_MATCH_MESSAGE)
    if len(hits.domains) > 1:
        output.print_diagnostic(f"Domains, best first: {', '.join(hits.domains)}")
