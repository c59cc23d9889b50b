"""Flag the skills that a project's models have trouble selecting, and propose manifest overrides that would help."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec

from skillq.analytics.tuning import COMPARED_CALL_COUNT, LoggedCall, TuningStatus, compute_call_statistics
from skillq.catalog.manifest import Manifest
from skillq.catalog.overrides import ManifestOverrides, TuningExperiment
from skillq.results import Record
from skillq.schema.introspection import SchemaIndex
from skillq.search import tokenization
from skillq.search.feedback import LabelledRequest
from skillq.storage.keys import JOB_DATA_PREFIX, JOB_PREFIX
from skillq.storage.operations import HashRead, Operation

MIN_SUCCESSES = 20
"""The number of successful calls that must support a proposal."""
_MIN_REQUESTS_TO_FLAG = 5
_MIN_TERM_OVERLAP = 0.25
"""A request is dissimilar to a skill if the skill's text contains less than this share of its terms."""
_DISSIMILAR_SHARE_TO_FLAG = 0.3
_MEAN_ROUNDS_TO_FLAG = 1.5
_MIN_WORD_SHARE = 0.3
"""A word is proposed for the description if this share of the poorly matched requests contains it."""
_MIN_DEFAULT_SHARE = 0.8
"""A value is proposed as a default if this share of the successful calls uses it."""
_MAX_EXAMPLES = 3
_MAX_NOT_FOR = 5
_MAX_WORDS = 6
_MAX_REQUEST_CHARS = 300


class Suggestion(Record):
    """The problems found with one skill in one project, and the proposed change."""

    skill: str
    flags: list[str]
    """One sentence for each finding."""
    proposal: ManifestOverrides
    obstacle: str
    """The reason why the proposal cannot be applied yet. Empty if it can."""
    changes: list[TuningExperiment]
    """The changes that were applied earlier, with their outcomes, oldest first."""


def build_suggestion(skill: Manifest, status: TuningStatus, labels: Sequence[LabelledRequest]) -> Operation[Suggestion]:
    """Analyze a project's calls in `status` and its feedback in `labels`. `skill` includes the project's overrides."""
    wrong_requests = [label.request[:_MAX_REQUEST_CHARS] for label in labels if skill.name in label.wrong]
    successes = [call for call in status.calls if call.ok and call.request[:_MAX_REQUEST_CHARS] not in wrong_requests]
    skill_terms = set(tokenization.weigh_skill_terms(skill))
    mean_rounds = compute_call_statistics(status.calls).rounds or 0
    flags, poorly_matched_requests = _find_poorly_matched_requests(successes, skill_terms, mean_rounds)

    proposal = ManifestOverrides()
    has_enough_requests = len(poorly_matched_requests) >= MIN_SUCCESSES
    if has_enough_requests:
        examples = _select_representative_requests(poorly_matched_requests)
        proposal.examples = [example for example in examples if example not in skill.examples]
        proposal.description = _describe_missing_words(poorly_matched_requests, skill_terms)
    if not_for := [request for request in wrong_requests if request not in skill.not_for][:_MAX_NOT_FOR]:
        flags.append(f"Feedback says that it was the wrong skill for {len(not_for)} of its requests.")
        proposal.not_for = not_for
    proposal.defaults, default_flags = yield from _propose_defaults(skill, successes[-COMPARED_CALL_COUNT:])
    if any(change.verdict == "undone" and change.edits == proposal for change in status.tuning.changes):
        proposal = ManifestOverrides()

    needs_more_requests = bool(flags) and not has_enough_requests
    if status.tuning.active_experiment:
        blocker = "Its last change is still on probation."
    elif not proposal and not needs_more_requests:
        blocker = "There is nothing new to propose."
    elif not proposal or len(successes) < MIN_SUCCESSES:
        blocker = f"A change needs {MIN_SUCCESSES} successful runs behind it."
    elif len(status.calls) < COMPARED_CALL_COUNT:
        blocker = f"The report needs {COMPARED_CALL_COUNT} calls to compare with, and there are {len(status.calls)}."
    else:
        blocker = ""
    return Suggestion(
        skill=skill.name,
        flags=flags + default_flags,
        proposal=proposal,
        obstacle=blocker,
        changes=status.tuning.changes,
    )


def _find_poorly_matched_requests(
    successes: Sequence[LoggedCall], skill_terms: set[int], mean_rounds: float
) -> tuple[list[str], list[str]]:
    """Return flags for dissimilar requests and for slow selection, and the requests that caused those flags."""
    calls = [call for call in successes if call.request]
    if len(calls) < _MIN_REQUESTS_TO_FLAG:
        return [], []
    flags = []
    flagged_calls: set[LoggedCall] = set()
    dissimilar_calls = [call for call in calls if _is_dissimilar(call.request, skill_terms)]
    if len(dissimilar_calls) >= _DISSIMILAR_SHARE_TO_FLAG * len(calls):
        flags.append(f"{len(dissimilar_calls)} of {len(calls)} real requests are far from its description.")
        flagged_calls.update(dissimilar_calls)
    if mean_rounds >= _MEAN_ROUNDS_TO_FLAG:
        flags.append(f"Models take {mean_rounds:.1f} rounds to choose it.")
        flagged_calls.update(call for call in calls if call.rounds > 1)
    return flags, [call.request for call in calls if call in flagged_calls]


def _is_dissimilar(request: str, skill_terms: set[int]) -> bool:
    request_terms = tokenization.count_terms(request).keys()
    return len(request_terms & skill_terms) < _MIN_TERM_OVERLAP * len(request_terms)


def _select_representative_requests(requests: list[str]) -> list[str]:
    """Greedily select the few of `requests` that together cover the most frequent terms of all of them."""
    terms_by_text = {request[:_MAX_REQUEST_CHARS]: tokenization.count_terms(request).keys() for request in requests}
    uncovered_counts = Counter(term for request in requests for term in terms_by_text[request[:_MAX_REQUEST_CHARS]])

    def score_coverage(text: str) -> float:
        terms = terms_by_text[text]
        return float(sum(uncovered_counts[term] for term in terms) / (len(terms) + 1) ** 0.5)

    selected: list[str] = []
    while terms_by_text and len(selected) < _MAX_EXAMPLES:
        best_text = max(terms_by_text, key=score_coverage)
        for term in terms_by_text.pop(best_text):
            uncovered_counts[term] = 0
        selected.append(best_text)
    return selected


def _describe_missing_words(requests: list[str], skill_terms: set[int]) -> str:
    """Return a sentence with the words that are common in `requests` and absent from `skill_terms`, or ""."""
    request_counts = Counter(word for request in requests for word in dict.fromkeys(tokenization.split_words(request)))
    missing_words = [
        word
        for word, request_count in request_counts.most_common()
        if request_count >= _MIN_WORD_SHARE * len(requests)
        and word.isalpha()
        and not skill_terms.issuperset(tokenization.count_terms(word))
    ]
    return f"Also for requests about: {', '.join(missing_words[:_MAX_WORDS])}." if missing_words else ""


def _propose_defaults(skill: Manifest, calls: Sequence[LoggedCall]) -> Operation[tuple[dict[str, Any], list[str]]]:
    """Return new defaults for the fields that nearly all `calls` set to one value, and a flag for each.

    Only booleans, numbers and enum values qualify, so that a default never holds a caller's text or an address.
    """
    schema = SchemaIndex(skill.input).root
    declared_fields = skill.input.get("properties", ())
    field_names = [name for name in schema.defaults if name in declared_fields and not schema.fields[name].write_only]
    if not field_names or len(calls) < MIN_SUCCESSES:
        return {}, []
    inputs = []
    for call in calls:
        if (yield HashRead(JOB_PREFIX + call.job_id, "digest")) == skill.digest.encode():
            input_json = yield HashRead(JOB_DATA_PREFIX + call.job_id, "input")
            inputs.append(msgspec.json.decode(input_json or "{}"))

    defaults = {}
    flags = []
    for name in field_names:
        values = [job_input.get(name) for job_input in inputs]
        eligible_values = [
            value
            for value in values
            if type(value) in (bool, int, float) or (type(value) is str and value in schema.fields[name].options)
        ]
        for value, count in Counter(eligible_values).most_common(1):
            if value != schema.defaults[name] and count >= max(MIN_SUCCESSES, _MIN_DEFAULT_SHARE * len(inputs)):
                defaults[name] = value
                value_json = msgspec.json.encode(value).decode()
                flags.append(f"{count} of {len(inputs)} successful calls set `{name}` to {value_json}.")
    return defaults, flags
