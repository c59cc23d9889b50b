"""Read results ahead. A program that submits many jobs usually asks for their results in the same order."""

import contextlib
import time
import weakref

from skillq.errors import SkillqError
from skillq.results import Result
from skillq.service import ServiceProtocol
from skillq.storage.operations import Operation

_MAX_PREFETCH_COUNT = 256
_PREFETCH_TTL_S = 5


class ResultPrefetcher:
    """One job's node in a list of the submitted jobs, in submission order.

    The job's handle owns the node, and the links are weak, so nothing is read or cached for a job without a handle.
    """

    __slots__ = ("__weakref__", "_cached", "_job_id", "_next", "_prefetch_count", "_was_requested")

    def __init__(self, job_id: str, previous: "ResultPrefetcher | None" = None) -> None:
        self._job_id = job_id
        self._next: weakref.ref[ResultPrefetcher] | None = None
        self._prefetch_count = 0  # How many of the following results to read together with this one.
        self._was_requested = False
        self._cached: tuple[Result, float] | None = None  # A final result, and its expiry on the monotonic clock.
        if previous:
            previous._next = weakref.ref(self)

    def get_result(self, service: ServiceProtocol, timeout_s: float | None) -> Operation[Result]:
        """Return the job's prefetched result, or else wait for it for up to `timeout_s`."""
        if self._prefetch_count and not self._was_requested and not self._cached:
            yield from self._prefetch_results(service)
        cached = self._cached
        self._cached = None
        self._was_requested = True
        if next_node := self._get_next():
            next_node._prefetch_count = max(next_node._prefetch_count, 1)
        if cached:
            result, expires_at = cached
            if time.monotonic() < expires_at:
                return result
        return (yield from service.wait_for_result(self._job_id, timeout_s))

    def _get_next(self) -> "ResultPrefetcher | None":
        return self._next() if self._next else None

    def _prefetch_results(self, service: ServiceProtocol) -> Operation[None]:
        """Cache the final results of this job and the following ones. The next prefetch reads twice as many."""
        nodes = [self]
        while len(nodes) <= self._prefetch_count and (node := nodes[-1]._get_next()):
            if node._was_requested or node._cached:
                break
            nodes.append(node)
        if len(nodes) == 1:
            return
        with contextlib.suppress(SkillqError):  # The ordinary wait meets the same error, and handles it.
            results = yield from service.get_results([node._job_id for node in nodes], 0)
            finished_nodes = []
            for node, result in zip(nodes, results, strict=False):
                if result.final and result.version:  # A missing job has no version, and must raise instead.
                    node._cached = result, time.monotonic() + _PREFETCH_TTL_S
                    finished_nodes.append(node)
            if finished_nodes and (next_node := finished_nodes[-1]._get_next()):
                next_node._prefetch_count = min(2 * len(finished_nodes), _MAX_PREFETCH_COUNT)
