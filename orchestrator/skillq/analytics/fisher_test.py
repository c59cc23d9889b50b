"""Fisher's exact test, which decides whether two observed rates differ by more than chance."""

import math


def compute_p_value(hits: int, trials: int, other_hits: int, other_trials: int) -> float:
    """Return the one-sided p-value: the probability of at least `hits` in `trials` if both groups had the same rate.

    Return 1 if the first group's observed rate is not the higher one.
    """
    if hits * other_trials <= other_hits * trials:
        return 1.0
    total_trials = trials + other_trials
    total_hits = hits + other_hits
    total_misses = total_trials - total_hits
    # Sum the hypergeometric tail. Each probability follows from the one before.
    probability = math.exp(
        _log_binomial(total_hits, hits)
        + _log_binomial(total_misses, trials - hits)
        - _log_binomial(total_trials, trials)
    )
    tail = 0.0
    for k in range(hits, min(trials, total_hits) + 1):
        tail += probability
        probability *= (total_hits - k) * (trials - k) / ((k + 1) * (total_misses - trials + k + 1))
        if probability < tail * 1e-6:
            break
    return min(tail, 1.0)


def _log_binomial(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
