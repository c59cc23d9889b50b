"""Measure search on public sets: python -m benchmarks.retrieval DIRECTORY

DIRECTORY has toole, seal_tools and acebench_zh. Each has tools.jsonl and a split of queries.
"""

import argparse
import itertools
import json
import math
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import skillq
from skillq.catalog.manifest import Manifest
from skillq.search import embeddings
from skillq.search.feedback import LabelledRequest
from skillq.search.index import SearchIndex
from skillq.search.project_index import ProjectSearchIndex
from tests.harness import Cluster, RedisServer, write_skill

SETS = ("toole", "seal_tools", "acebench_zh")


def read_json_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()] if path.exists() else []


def load_manifests(directory: Path) -> list[Manifest]:
    examples = read_json_lines(directory / "examples.jsonl")
    return [
        Manifest(
            name=tool["name"],
            description=tool["description"],
            input=tool.get("parameters", {}),
            examples=[each["query"] for each in examples if tool["name"] in each["gold"]],
            version="1",
            kind="typed",
            digest="",
        )
        for tool in read_json_lines(directory / "tools.jsonl")
    ]


def score_index(index: SearchIndex, cases: list[Any]) -> tuple[float, float]:
    """Return recall@20 in percent and nDCG@5 of `index` on `cases`."""
    recalls, gains = [], []
    for case in cases:
        names, gold = [hit.name for hit in index.search(case["query"], 20)], set(case["gold"])
        recalls.append(len(gold & {*names}) / len(gold))
        ideal = sum(1 / math.log2(rank + 2) for rank in range(min(len(gold), 5)))
        gains.append(sum((name in gold) / math.log2(rank + 2) for rank, name in enumerate(names[:5])) / ideal)
    return 100 * statistics.mean(recalls), statistics.mean(gains)


def score_after_feedback(index: SearchIndex, cases: list[Any]) -> list[float]:
    """Return nDCG@5 on each half of `cases`, with the other half recorded as feedback."""
    queries = [case["query"] for case in cases]
    embedded = dict(zip(queries, index.embedder.embed_texts(queries), strict=True)) if index.embedder else {}
    halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
    feedback_halves = ([LabelledRequest(case["query"], case["gold"]) for case in half] for half in halves)
    return [
        score_index(ProjectSearchIndex(index, feedback, embedded), half)[1]
        for feedback, half in zip(feedback_halves, halves[::-1], strict=True)
    ]


def time_calls(action: Callable[[], Any]) -> float:
    started_at = time.perf_counter()
    action()
    return time.perf_counter() - started_at


def measure_speed(directory: Path, split: str, model: str) -> None:
    """Print search latency over 10,000 skills, made by repeating the tools of all sets under new names."""
    tools = itertools.cycle([skill for name in SETS for skill in load_manifests(directory / name)])
    queries = [case["query"] for name in SETS for case in read_json_lines(directory / name / split)[:100]]
    print("\n| At 10,000 skills | Publish, s | Search, p50 ms | p95 ms | The command, s |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch, RedisServer(Path(scratch, "redis")) as server:
        for number, tool in zip(range(10_000), tools, strict=False):
            name = f"{number}-{re.sub('[^A-Za-z0-9_]', '', tool.name)}"[:100]
            schema = {
                "input": {
                    "properties": {
                        k: {"description": json.dumps(v, ensure_ascii=False)}
                        for k, v in tool.input.get("properties", {}).items()
                    }
                }
            }
            fields = {"description": tool.description, "examples": tool.examples, "domain": f"d{number % 50}"}
            write_skill(Path(scratch, "skills"), name, schema=schema, **fields)
        for label, search_model in (("Lexical", ""), ("Semantic", model)):
            with (
                Cluster(scratch, server) as cluster,
                mock.patch.dict(os.environ, SKILLQ_SEARCH_MODEL=search_model),
                skillq.Client(server.url, prefix=cluster.prefix) as client,
            ):
                publish_s = time_calls(lambda client=client: client.publish(Path(scratch, "skills")))
                assert len(client.skills()) == 10_000, client.publish(Path(scratch, "skills")).refused[:3]
                times = sorted(
                    time_calls(lambda query=query, client=client: client.search(query)) * 1000 for query in queries
                )
                commands = [
                    time_calls(
                        lambda q=q, c=cluster, m=search_model: c.run_cli(
                            "search", q, SKILLQ_SEARCH_MODEL=m
                        ).check_returncode()
                    )
                    for q in queries[:5]
                ]
                figures = (
                    publish_s,
                    times[len(times) // 2],
                    times[len(times) * 95 // 100],
                    statistics.median(commands),
                )
                print(f"| {label} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", default="dev.jsonl")
    parser.add_argument("--model", default="default")
    parser.add_argument("--speed", action="store_true", help="time searches over 10,000 skills instead")
    args = parser.parse_args()
    if args.speed:
        measure_speed(args.directory, args.split, args.model)
        return
    print(f"| recall@20 / nDCG@5 | {' | '.join(SETS)} | toole after learning |\n|---|--:|--:|--:|--:|")
    for label in ("Lexical", "Semantic"):
        embedder = embeddings.load_embedder(args.model) if label == "Semantic" else None
        scores = [
            score_index(
                SearchIndex.from_manifests(load_manifests(args.directory / name), embedder),
                read_json_lines(args.directory / name / args.split),
            )
            for name in SETS
        ]
        toole = args.directory / "toole"
        halves = score_after_feedback(
            SearchIndex.from_manifests(load_manifests(toole), embedder), read_json_lines(toole / args.split)
        )
        cells = [
            *(f"{recall:.1f} / {gain:.3f}" for recall, gain in scores),
            ", ".join(f"{gain:.3f}" for gain in halves),
        ]
        print(f"| {label} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
