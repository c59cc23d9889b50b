"""Find the input features, and pairs of features, with which a version succeeds significantly more or less often.

The findings are stored as the version's hints. A sample is one run: "1" for success or "0" for failure, a space, and
its features as `input_features` writes them. A set of samples is held as a bit mask of their indexes.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from skillq.analytics.fisher_test import compute_p_value
from skillq.analytics.input_features import FEATURE_SEPARATOR
from skillq.storage.operations import Operation, ScriptCall

_SIGNIFICANCE_LEVEL = 0.005
"""A version is profiled repeatedly, so each profile needs a much lower error rate than the usual 5%."""
_MIN_SAMPLES = 20
_MIN_PERCENTAGE_POINTS = 5
_MAX_FEATURES = 60
_MAX_HINTS = 3
_MIN_Z_SCORE = 3.0
"""A smaller difference cannot be significant, so the exact test is skipped for it."""


class _Comparison(NamedTuple):
    """The samples that have a feature, compared with those that lack it."""

    successes: int
    samples: int
    other_successes: int
    other_samples: int

    @property
    def rate_difference(self) -> float:
        return self.successes / self.samples - self.other_successes / self.other_samples

    @property
    def variance(self) -> float:
        """The pooled variance of `rate_difference`."""
        rate = (self.successes + self.other_successes) / (self.samples + self.other_samples)
        return max(rate * (1 - rate), 1e-9) * (1 / self.samples + 1 / self.other_samples)

    @property
    def z_score(self) -> float:
        return abs(self.rate_difference) / math.sqrt(self.variance)

    def compute_two_sided_p_value(self) -> float:
        if self.z_score <= _MIN_Z_SCORE:
            return 1
        p_higher = compute_p_value(self.successes, self.samples, self.other_successes, self.other_samples)
        p_lower = compute_p_value(self.other_successes, self.other_samples, self.successes, self.samples)
        return 2 * min(p_higher, p_lower)


def profile_next_version() -> Operation[None]:
    """Recompute the hints of one version that has enough new samples, if there is one."""
    if pending := (yield from _pop_profile_samples()):
        digest, samples = pending
        yield from _save_profile_hints(digest, compute_hints(samples))


def compute_hints(samples: Sequence[str]) -> list[str]:
    """Return one sentence for each of the strongest significant effects in `samples`."""
    success_mask = sum(1 << index for index, sample in enumerate(samples) if sample.startswith("1"))
    all_mask = (1 << len(samples)) - 1
    if success_mask in (0, all_mask):
        return []
    feature_masks = _build_feature_masks(samples)

    def compare_samples(feature: str, population_mask: int) -> _Comparison | None:
        with_feature = population_mask & feature_masks[feature]
        without_feature = population_mask & ~feature_masks[feature]
        if min(with_feature.bit_count(), without_feature.bit_count()) < _MIN_SAMPLES:
            return None
        return _Comparison(
            successes=(with_feature & success_mask).bit_count(),
            samples=with_feature.bit_count(),
            other_successes=(without_feature & success_mask).bit_count(),
            other_samples=without_feature.bit_count(),
        )

    # A key is (feature, condition). The condition is a second feature that restricts the population, or "" for none.
    single_effects = {(feature, ""): compare_samples(feature, all_mask) for feature in feature_masks}
    pair_effects = {
        (feature, condition): compare_samples(feature, feature_masks[condition])
        for feature, condition in itertools.permutations(feature_masks, 2)
        if _get_group(feature) != _get_group(condition)
    }
    tested = {key: comparison for key, comparison in (single_effects | pair_effects).items() if comparison}
    significant = {
        key: comparison
        for key, comparison in tested.items()
        if abs(comparison.rate_difference) * 100 >= _MIN_PERCENTAGE_POINTS
        and comparison.compute_two_sided_p_value() * len(tested) < _SIGNIFICANCE_LEVEL  # Bonferroni correction.
    }

    def has_interaction(feature: str, condition: str) -> bool:
        """Return whether `feature` has a clearly larger effect with `condition` than without it."""
        inside = significant[feature, condition]
        outside = compare_samples(feature, all_mask & ~feature_masks[condition])
        if outside is None or abs(inside.rate_difference) <= abs(outside.rate_difference):
            return False
        standard_error = math.sqrt(inside.variance + outside.variance)
        return abs(inside.rate_difference - outside.rate_difference) > _MIN_Z_SCORE * standard_error

    # The strongest effect comes first. Of a feature and its complement, the one that helps comes first.
    ranked_keys = sorted(
        significant, key=lambda key: (-round(significant[key].z_score, 6), -significant[key].rate_difference, key)
    )
    hints_by_groups: dict[frozenset[str], str] = {}
    for feature, condition in ranked_keys:
        groups = frozenset(map(_get_group, filter(None, (feature, condition))))
        is_covered = any(groups <= earlier_groups for earlier_groups in hints_by_groups)
        if not is_covered and (not condition or has_interaction(feature, condition)):
            hints_by_groups[groups] = _format_hint(feature, condition, significant[feature, condition])
    return list(hints_by_groups.values())[:_MAX_HINTS]


def _pop_profile_samples() -> Operation[tuple[str, list[str]] | None]:
    """Remove one version from the profiling queue. Return its digest and its samples, or None if the queue is empty."""
    reply = yield ScriptCall("pop_profile_samples")
    if not reply:
        return None
    digest, sample_lines = reply
    return digest.decode(), sample_lines.decode().split("\n")


def _save_profile_hints(digest: str, hints: list[str]) -> Operation[None]:
    yield ScriptCall("save_profile_hints", [digest, msgspec.json.encode(hints) if hints else ""])


def _build_feature_masks(samples: Sequence[str]) -> dict[str, int]:
    """Return the mask of the samples that have each feature, for the features that split `samples` most evenly."""
    masks: dict[str, int] = defaultdict(int)
    for index, sample in enumerate(samples):
        for feature in sample[2:].split(FEATURE_SEPARATOR):
            masks[feature] |= 1 << index
    ranked_features = sorted(masks, key=lambda feature: (abs(2 * masks[feature].bit_count() - len(samples)), feature))
    return {feature: masks[feature] for feature in ranked_features[:_MAX_FEATURES]}


def _get_group(feature: str) -> str:
    return feature.partition("=")[0]


def _get_phrase(feature: str) -> str:
    return feature.partition("=")[2]


def _format_hint(feature: str, condition: str, comparison: _Comparison) -> str:
    population = f"calls with {_get_phrase(condition)}" if condition else "calls"
    points = abs(comparison.rate_difference) * 100
    direction = "more" if comparison.rate_difference > 0 else "less"
    rate = comparison.successes / comparison.samples
    other_rate = comparison.other_successes / comparison.other_samples
    return (
        f"With {_get_phrase(feature)}, {population} succeed {points:.0f} points {direction} often "
        f"({rate:.0%} against {other_rate:.0%})."
    )
