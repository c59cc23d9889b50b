"""Find the jobs that would wait indefinitely. `health`, `doctor`, `status` and the metrics all report these stalls."""

from collections import Counter
from collections.abc import Mapping, Sequence

from skillq.jobs.blockers import Blocker, BlockerReason, decode_blocker
from skillq.monitoring.worker_status import WorkerReport
from skillq.results import Record
from skillq.storage.operations import Operation, ScriptCall

_WARNING_REASONS = ("version_at_risk", "approval", "long_wait")


class Stall(Record):
    """One cause that keeps jobs from proceeding."""

    reason: BlockerReason
    domain: str
    """Empty if the cause concerns the whole cluster."""
    job_count: int
    problem: str
    fix: str

    @property
    def is_warning(self) -> bool:
        """Whether the jobs may still proceed with no change to the cluster."""
        return self.reason in _WARNING_REASONS

    def format_problem(self) -> str:
        return f"{self.problem} Jobs affected: {self.job_count:,}."


def find_stalls(
    workers: Sequence[WorkerReport],
    open_counts: Mapping[str, int],
    long_wait_counts: Mapping[str, int],
    *,
    detailed: bool,
) -> Operation[list[Stall]]:
    """Return one stall for each cause.

    `open_counts` has the number of queued and running jobs of each domain. `long_wait_counts` has the queue depth of
    each domain whose oldest job has waited too long. Without `detailed`, the messages name no skill, schedule or
    worker, so that any token may read them.
    """
    blockers = [decode_blocker(blocker_json) for blocker_json in (yield ScriptCall("find_stalls"))]
    for worker in workers:
        for domain, message in worker.setbacks.items():
            detail = f"{worker.name}: {message}"
            blockers.append(Blocker("worker_error", domain, detail=detail, job_count=open_counts.get(domain, 0)))
    explained_domains = {blocker.domain for blocker in blockers if blocker.reason not in _WARNING_REASONS}
    for domain in long_wait_counts.keys() - explained_domains:
        blockers.append(Blocker("long_wait", domain, job_count=long_wait_counts[domain]))

    job_counts = Counter[tuple[BlockerReason, str, str, str]]()
    for blocker in blockers:
        explanation = (blocker if detailed else Blocker(blocker.reason, blocker.domain)).build_explanation()
        job_counts[blocker.reason, blocker.domain, explanation.problem, explanation.fix] += blocker.job_count
    return [
        Stall(reason=reason, domain=domain, job_count=job_count, problem=problem, fix=fix)
        for (reason, domain, problem, fix), job_count in sorted(job_counts.items())
    ]
