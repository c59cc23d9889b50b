"""Decode the counter hashes that job_statistics.lua keeps for each version, canary and domain.

A field of such a hash is "GROUP:MEMBER", such as "success:37" or "code:TIMEOUT", and its value is a count.
"""

import math
from collections import Counter
from collections.abc import Sequence

from skillq.storage.operations import decode_hash_reply

_BUCKETS_PER_DOUBLING = 4


class OutcomeStats:
    """The counters of one hash. The methods on durations do not apply to a domain's hash, which has other buckets."""

    def __init__(self, hash_reply: Sequence[bytes] = (), field_prefix: str = "") -> None:
        """Read the fields of `hash_reply` that start with `field_prefix`, which is "new " or "old " for a canary."""
        self.groups: dict[str, Counter[str]] = {}
        for field, count in decode_hash_reply(hash_reply).items():
            if field.startswith(field_prefix):
                group, _, member = field.removeprefix(field_prefix).partition(":")
                self[group][member] = int(count)

    def __getitem__(self, group: str) -> Counter[str]:
        """Return the counts of `group` by member.

        `success`, `error` and `cancelled` count jobs by duration bucket. `refused` counts invalid inputs, `field` the
        fields that were invalid, `code` error codes, and `rounds` the rounds that a model took to select the skill.
        """
        return self.groups.setdefault(group, Counter())

    @property
    def call_count(self) -> int:
        """The number of jobs that succeeded or failed."""
        return self["success"].total() + self["error"].total()

    def get_duration_histogram(self) -> Counter[int]:
        """Return the number of jobs in each duration bucket. Bucket 0, of jobs that never ran, is omitted."""
        counts = self["success"] + self["error"]
        return Counter({int(bucket): count for bucket, count in counts.items() if bucket != "0"})

    def estimate_percentile_s(self, percent: float) -> float | None:
        """Return the middle of the bucket that holds the percentile, which is accurate to 9%. None if no job ran."""
        histogram = self.get_duration_histogram()
        remaining_count = histogram.total() * percent / 100
        for bucket in sorted(histogram):
            remaining_count -= histogram[bucket]
            if remaining_count <= 0:
                seconds = 2 ** ((bucket - 0.5) / _BUCKETS_PER_DOUBLING) / 1e6
                return float(f"{seconds:.3g}")
        return None

    def count_slower_than(self, seconds: float) -> int:
        threshold_bucket = get_duration_bucket(seconds)
        return sum(count for bucket, count in self.get_duration_histogram().items() if bucket > threshold_bucket)


def get_duration_bucket(seconds: float) -> int:
    """Return the logarithmic bucket of a duration, as `count_outcome` in job_statistics.lua computes it."""
    if seconds <= 0:
        return 0
    return max(math.ceil(_BUCKETS_PER_DOUBLING * math.log2(seconds * 1e6)), 1)
