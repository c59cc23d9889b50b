"""Submit the jobs, watch their outcomes, and classify each one."""

import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from pathlib import Path

from benchmarks.chaos.systems import Outcome, SkillqSystem, System


@dataclass(slots=True)
class Entry:
    kind: str
    label: str
    job_id: str
    accepted_at: float
    cancelled: bool = False
    first_seen: Outcome | None = None
    seen_at: float = 0


class JobAccounting:
    def __init__(self, system: System, jobs: int, seconds: float, seed: int, plain: bool) -> None:
        """With `plain`, submit only the kinds of job that Celery supports too."""
        self._system, self._jobs, self._seconds = system, jobs, seconds
        self._random = random.Random(seed)
        # Kind: (jobs per second, seconds per job). All other jobs are "quick".
        self._mix = {"slow": (2.0, 0.5)} | (
            {} if plain else {"boxed": (10, 0.02), "once": (0.3, 0.3), "limited": (2, 0.05)}
        )
        self._plain = plain
        self._entries: list[Entry] = []
        self._unseen: deque[Entry] = deque()
        self.refused = 0
        self.submitting = True

    def submit_all(self) -> None:
        started_at = time.monotonic()
        kinds = [*self._mix, "quick"]
        weights = [rate for rate, _ in self._mix.values()]
        weights.append(max(self._jobs / self._seconds - sum(weights), 1))
        try:
            while len(self._entries) < self._jobs:
                time.sleep(max(started_at + len(self._entries) / self._jobs * self._seconds - time.monotonic(), 0))
                (kind,) = self._random.choices(kinds, weights)
                self._submit_job(kind, f"job-{len(self._entries)}-{self.refused}")
        finally:
            self.submitting = False

    def _submit_job(self, kind: str, label: str) -> None:
        job_id = self._system.submit_job(kind, label, self._mix.get(kind, (0, 0))[1])
        if job_id is None:
            self.refused += 1
            time.sleep(0.05)
            return
        entry = Entry(kind, label, job_id, time.time())
        if isinstance(self._system, SkillqSystem) and not self._plain and self._random.random() < 0.01:
            entry.cancelled = True
            self._system.cancel_job(job_id)
        self._entries.append(entry)
        self._unseen.append(entry)

    def watch_outcomes(self, timeout_s: float) -> None:
        """Record each job's outcome as a caller first sees it, until `timeout_s` after the last submit."""
        deadline = 0.0
        while self.submitting or (self._unseen and time.monotonic() < deadline):
            if self.submitting or not deadline:
                deadline = time.monotonic() + timeout_s
            for _ in range(len(self._unseen)):
                entry = self._unseen.popleft()
                entry.first_seen, entry.seen_at = self._system.get_outcome(entry.job_id), time.time()
                if entry.first_seen is None:
                    self._unseen.append(entry)
            time.sleep(0.2)

    def classify_jobs(self, trace: Path, write_loss_intervals: list[tuple[float, float]]) -> Counter[str]:
        """Count the jobs by category. Categories in capitals violate a guarantee."""
        marks = defaultdict(list)
        for line in trace.read_text().splitlines():
            label, mark = line.split()
            marks[label].append(mark)

        def may_be_lost(at: float) -> bool:
            return any(start <= at <= end for start, end in write_loss_intervals)

        def classify_job(entry: Entry) -> str:
            stored = self._system.get_outcome(entry.job_id)
            if entry.kind == "once" and len(marks[entry.label]) > 1:
                return "NEVER-TWICE JOB RAN TWICE"
            if stored is None:
                return "NO OUTCOME"
            if stored[0] == "missing":
                return "submit lost by Redis" if may_be_lost(entry.accepted_at) else "LOST"
            if entry.first_seen not in (stored, None):
                return "commit lost by Redis" if may_be_lost(entry.seen_at) else "OUTCOME CHANGED"
            if stored[0] == "success" and (entry.kind == "boxed" or stored[1] in marks[entry.label]):
                return "succeeded, after more than one start" if marks[entry.label][1:] else "succeeded"
            if stored == ("error", "WORKER_LOST") or (stored[0] == "cancelled" and entry.cancelled):
                return f"ended {stored[1]}".lower()
            return f"WRONG OUTCOME {stored}"

        return Counter(map(classify_job, self._entries))
