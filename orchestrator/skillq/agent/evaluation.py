"""Score how often requests lead to the expected skill and input, for `skillq eval`. No skill is run."""

import concurrent.futures
import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from skillq import json_decoding
from skillq.agent.agent import Agent
from skillq.catalog.manifest import Example, Manifest, fold_name
from skillq.errors import SkillqError, format_suggestion
from skillq.gateway.skill_validator import SkillValidator, to_json
from skillq.results import Record
from skillq.search import embeddings
from skillq.search.feedback import LabelledRequest
from skillq.search.index import SearchIndex
from skillq.settings import Settings

TOP_HIT_SCORE = "first"
"""The name of the score for the top search hits. It is informational, and the threshold does not apply to it."""
_FOLD_COUNT = 5
_NO_SKILL = "(none)"
_CONCURRENT_MODEL_CALLS = 4


@dataclass
class EvaluationCase:
    query: str
    skills: list[str]
    """The skills that should be selected. Empty if none should be."""
    input: dict[str, Any] | None = None
    """The input that should be generated. None if the input is not scored."""
    fold: int = 0
    """The cross-validation fold. The queries of a fold are removed from the index while that fold is scored."""


class Score(Record):
    right: int = 0
    """The number of correct cases."""
    of: int = 0
    """The number of scored cases."""


class Miss(Record):
    query: str
    expected: Any
    got: Any


class Evaluation(Record):
    with_model: bool
    scores: dict[str, Score]
    confused: list[tuple[str, str, int]]
    """The most frequent confusions, each as (expected skill, selected skill, count)."""
    misses: list[Miss]
    unscored: int
    """The number of cases that expect no skill, if there is no model to score them with."""


@dataclass
class _ModelOutcome:
    selected_names: list[str]
    inputs: tuple[Any, Any] | None = None
    """The expected input and the generated input, both after validation. None if the input is not scored."""


def build_example_cases(skills: Sequence[Manifest]) -> list[EvaluationCase]:
    """Return one case for each example of `skills` that has a query."""
    return [
        EvaluationCase(
            query=_get_query(example),
            skills=[skill.name],
            input=None if isinstance(example, str) else example.input,
            fold=index % _FOLD_COUNT,
        )
        for skill in skills
        for index, example in enumerate(skill.examples)
        if _get_query(example)
    ]


def build_feedback_cases(labels: Sequence[LabelledRequest], skills: Sequence[Manifest]) -> list[EvaluationCase]:
    """Return one case for each of `labels` that a person gave, and whose correct skills are all among `skills`."""
    names = {skill.name for skill in skills}
    return [
        EvaluationCase(query=label.request, skills=label.skills)
        for label in labels
        if label.by_person and label.skills and names.issuperset(label.skills)
    ]


def parse_cases(text: str, path: Path, skills: Sequence[Manifest]) -> list[EvaluationCase]:
    """Parse `text`, which is JSON Lines or one JSON array, into cases for `skills`. `path` is for error messages."""
    skills_by_name = {fold_name(alias): skill for skill in skills for alias in skill.aliases}
    skills_by_name |= {fold_name(skill.name): skill for skill in skills}
    cases = []
    for location, case_json in _split_cases(text, path):
        try:
            cases.append(_parse_case(case_json, skills_by_name))
        except (ValueError, SkillqError) as error:
            message = error.message if isinstance(error, SkillqError) else error
            raise SkillqError("INVALID_INPUT", f"{location}: {message}") from None
    if not cases:
        raise SkillqError("INVALID_INPUT", f"{path} contains no cases.")
    return cases


def evaluate_cases(agent: Agent, skills: Sequence[Manifest], cases: Sequence[EvaluationCase]) -> Evaluation:
    """Score `cases` against an index of `skills`. If `agent` has no model, only the search is scored."""
    has_model = agent.planner is not None
    search_model = Settings.load().search_model
    embedder = embeddings.load_embedder(search_model) if search_model else None
    accumulator = _ScoreAccumulator()
    for fold in sorted({case.fold for case in cases}):
        fold_cases = [case for case in cases if case.fold == fold and (has_model or case.skills)]
        held_out_queries = {_normalize_query(case.query) for case in fold_cases}
        skills_by_name = {skill.name: _remove_examples(skill, held_out_queries) for skill in skills}
        index = SearchIndex.from_manifests([*skills_by_name.values()], embedder)
        find_candidates = functools.partial(_find_candidates, agent, index, skills_by_name)
        candidate_lists = [find_candidates(case.query) for case in fold_cases]
        with concurrent.futures.ThreadPoolExecutor(_CONCURRENT_MODEL_CALLS) as executor:
            outcomes = executor.map(functools.partial(_run_case, agent, find_candidates), fold_cases, candidate_lists)
            for case, candidates, outcome in zip(fold_cases, candidate_lists, outcomes, strict=True):
                accumulator.add_case(case, [skill.name for skill in candidates], outcome)
    return Evaluation(
        with_model=has_model,
        scores=accumulator.scores,
        confused=[(*names, count) for names, count in accumulator.confusions.most_common(10)],
        misses=accumulator.misses,
        unscored=0 if has_model else sum(not case.skills for case in cases),
    )


class _ScoreAccumulator:
    def __init__(self) -> None:
        self.scores: dict[str, Score] = {}
        self.confusions: Counter[tuple[str, str]] = Counter()
        self.misses: list[Miss] = []

    def add_case(self, case: EvaluationCase, candidate_names: list[str], outcome: _ModelOutcome | None) -> None:
        """Score one case. Without an `outcome`, the top candidates stand in for the model's selection."""
        actual_names = outcome.selected_names if outcome else candidate_names[: len(case.skills)]
        expected = set(case.skills)
        actual = set(actual_names)
        if expected:
            search_miss = None if outcome else Miss(query=case.query, expected=case.skills, got=candidate_names[:3])
            self._add_score("among the candidates", expected.issubset(candidate_names), search_miss)
        if outcome:
            selection_miss = Miss(query=case.query, expected=case.skills, got=actual_names)
            self._add_score("selection" if expected else "no skill fits", expected == actual, selection_miss)
        else:
            self._add_score(TOP_HIT_SCORE, expected == actual, None)
        if outcome and outcome.inputs:
            expected_input, actual_input = outcome.inputs
            input_miss = Miss(query=case.query, expected=expected_input, got=actual_input)
            self._add_score("input", expected_input == actual_input, input_miss)
        if expected != actual:
            self.confusions[min(expected - actual, default=_NO_SKILL), min(actual - expected, default=_NO_SKILL)] += 1

    def _add_score(self, name: str, is_correct: bool, miss: Miss | None) -> None:
        score = self.scores.setdefault(name, Score())
        score.of += 1
        if is_correct:
            score.right += 1
        elif miss:
            self.misses.append(miss)


def _split_cases(text: str, path: Path) -> list[tuple[str, str]]:
    """Return the location and the JSON text of each case in `text`."""
    if not text.lstrip().startswith("["):
        return [(f"{path}:{number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    try:
        items = json_decoding.decode(text.encode())
    except ValueError as error:
        raise SkillqError("INVALID_INPUT", f"{path}: {error}") from None
    return [(f"{path}, case {number}", msgspec.json.encode(item).decode()) for number, item in enumerate(items, 1)]


def _parse_case(case_json: str, skills_by_name: dict[str, Manifest]) -> EvaluationCase:
    """Raise ValueError or SkillqError if the case is invalid. The keys of `skills_by_name` are folded."""
    fields = {key.lower(): value for key, value in msgspec.json.decode(case_json, type=dict[str, Any]).items()}
    if not isinstance(fields.get("query"), str) or "skill" not in fields:
        raise ValueError('a case needs "query" and "skill", which is null if no skill should be selected')
    names = msgspec.convert(fields["skill"] or [], str | list[str])
    expected_skills = []
    for name in [names] if isinstance(names, str) else names:
        if fold_name(name) not in skills_by_name:
            suggestion = format_suggestion(name, [skill.name for skill in skills_by_name.values()])
            raise ValueError(f'no skill that is being scored is named "{name}".{suggestion}')
        expected_skills.append(skills_by_name[fold_name(name)])
    expected_input = msgspec.convert(fields.get("input"), dict[str, Any] | None)
    if expected_input is not None and expected_skills:
        _validate_input(expected_skills[0], expected_input)
    return EvaluationCase(query=fields["query"], skills=[skill.name for skill in expected_skills], input=expected_input)


def _find_candidates(
    agent: Agent, index: SearchIndex, skills_by_name: dict[str, Manifest], query: str
) -> list[Manifest]:
    names = [hit.name for hit in index.search(query, agent.candidates)]
    if agent.planner and len(skills_by_name) <= agent.candidates:  # The agent shows a small catalog in full.
        names += skills_by_name
    return [skills_by_name[name] for name in dict.fromkeys(names)]


def _run_case(
    agent: Agent, find_candidates: Callable[[str], list[Manifest]], case: EvaluationCase, candidates: list[Manifest]
) -> _ModelOutcome | None:
    """Ask the model for the skills and the input of `case`. Return None if `agent` has no model.

    An invalid reply counts as a wrong answer. An error that is not the model's fault, such as a rate limit, is raised.
    """
    planner = agent.planner
    if planner is None:
        return None
    prompt_context = {"request": case.query}
    outcome = _ModelOutcome(selected_names=["(no usable reply)"])
    try:
        selection = planner.select_skills(prompt_context, candidates)
        if selection.search and not (selection.skills or selection.answer or selection.question):
            candidates = find_candidates(selection.search)
            selection = planner.select_skills(prompt_context, candidates)
        outcome.selected_names = list(dict.fromkeys(skill.name for skill in selection.skills))
        if case.input is not None and outcome.selected_names == case.skills[:1]:
            selected = selection.skills[0]
            manifest = next(candidate for candidate in candidates if candidate.name == selected.name)
            expected_input = _validate_input(manifest, case.input)
            outcome.inputs = (expected_input, None)  # This remains if the model's next reply is invalid.
            instructions = agent.client.instructions(manifest.name)
            generated = planner.generate_input(prompt_context, manifest, instructions, selected.task)
            outcome.inputs = (expected_input, generated.question or _validate_input(manifest, generated.input))
    except SkillqError as error:
        if error.code != "INVALID_OUTPUT":
            raise
    return outcome


def _validate_input(skill: Manifest, job_input: Any) -> Any:
    """Return `job_input` as `skill` would receive it, with defaults and type conversions applied."""
    return msgspec.json.decode(SkillValidator(skill).validate_input(to_json(job_input, "input")))


def _remove_examples(skill: Manifest, queries: set[str]) -> Manifest:
    """Return `skill` without its examples for the normalized `queries`, so that no index or prompt contains them."""
    examples = [example for example in skill.examples if _normalize_query(_get_query(example)) not in queries]
    return msgspec.structs.replace(skill, examples=examples)


def _get_query(example: str | Example) -> str:
    return example if isinstance(example, str) else example.query


def _normalize_query(query: str) -> str:
    return "".join(filter(str.isalnum, query.casefold()))
