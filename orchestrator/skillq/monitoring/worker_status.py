"""The status reports that workers write to Redis about once a second."""

from collections.abc import Mapping

import msgspec

from skillq.results import Record
from skillq.storage.operations import Argument, Operation, ScriptCall

NOT_REPORTING = "It has stopped reporting."
"""The `problem` that `list_worker_reports` gives to an expired report."""


class RunningJob(Record):
    job_id: str
    skill: str


class WorkerReport(Record):
    name: str
    host: str
    domains: list[str]
    slots: int
    pid: int = 0
    running: dict[str, int] = {}
    """The number of running jobs, by domain."""
    jobs: list[RunningJob] = []
    """The first few running jobs."""
    problem: str = ""
    """The reason why the worker has stopped consuming. Empty if it is healthy."""
    sandbox_problem: str = ""
    """The reason why the worker cannot create a sandbox, and so claims no sandboxed jobs."""
    setbacks: dict[str, str] = {}
    """By domain, the recent error that kept the worker from starting or finishing a job."""


def list_worker_reports() -> Operation[list[WorkerReport]]:
    """Return each worker's latest report.

    The list includes workers that crashed, froze or lost their connection in the last hour. Their `problem` is
    `NOT_REPORTING`.
    """
    now_us, report_jsons = yield ScriptCall("list_workers")
    reports = []
    for report_json in report_jsons:
        fields = msgspec.json.decode(report_json)
        if fields["until_us"] <= int(now_us):
            fields["problem"] = NOT_REPORTING
        reports.append(msgspec.convert(fields, WorkerReport))
    return reports


def report_worker_status(
    report: WorkerReport, valid_for_s: float, counter_increments: Mapping[tuple[str, str], int]
) -> Operation[int]:
    """Store `report`, which expires after `valid_for_s` seconds. 0 deletes the worker's report.

    `counter_increments` are added to the domains' counters, and are keyed by (domain, field). Return the number of
    queued jobs in the worker's domains that no concurrency or rate limit delays.
    """
    arguments: list[Argument] = [report.name, valid_for_s, msgspec.json.encode(report), " ".join(report.domains)]
    for (domain, field), amount in counter_increments.items():
        arguments += [domain, field, amount]
    startable_count: int = yield ScriptCall("report_worker_status", arguments)
    return startable_count
