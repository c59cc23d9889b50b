"""The Lua scripts against a model, through any order of events."""

import itertools
import tempfile
from collections import Counter
from dataclasses import dataclass

import hypothesis
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from skillq.catalog.manifest import Manifest
from skillq.jobs import control, leases, maintenance
from skillq.loaders.skill_collection import SkillCollection
from skillq.loaders.skill_directory import LoadedSkill
from skillq.releases import publishing
from skillq.results import FINAL_STATUSES
from tests.conftest import finish_jobs_and_find_leaked_keys
from tests.harness import Cluster, RedisServer

POLICIES = {
    "plain": {},
    "retried": {"retries": 1, "retry_delay_s": 500},
    "once": {"at_most_once": True},
    "alone": {"concurrency": 1},
    "confirmed": {"confirm": True},
}
DIGESTS = {name: f"{number}" * 32 for number, name in enumerate(POLICIES)}
RESULT_KINDS = ["success", "error", "retryable", "crashed", "interrupted", "unstarted"]
ANY_INDEX = st.integers(0, 999)


@dataclass
class ModelJob:
    skill: str
    priority: int
    status: str
    delayed: bool
    deadline: bool
    attempts: int = 0
    lost: int = 0
    failures: int = 0
    token: str | None = None
    code: str | None = None
    data: str | None = None

    def finish_with(self, code, data=None):
        self.status = {None: "success", "CANCELLED": "cancelled"}.get(code, "error")
        self.code, self.data = code, data

    def lose_attempt(self):
        self.lost += 1
        self.status = "queued"
        if self.skill == "once" or self.lost == 3:
            self.finish_with("WORKER_LOST")


class JobStateMachine(RuleBasedStateMachine):
    server = None
    case_counts = Counter()

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.cluster = Cluster(self.directory.name, self.server)
        self.client, self.redis, self.key = self.cluster.client, self.server.client, self.cluster.get_key
        manifests = [
            Manifest(name=name, version="1", kind="function", digest=DIGESTS[name], **POLICIES[name])
            for name in POLICIES
        ]
        self.client.run_operation(
            publishing.publish_skills({"test": SkillCollection([LoadedSkill(entry, "") for entry in manifests])})
        )
        self.redis.hset(self.key("pace"), DIGESTS["plain"], 1e-5)
        self.jobs, self.claims, self.active_tokens = {}, {}, set()
        self.tokens = (f"t{number}" for number in itertools.count())

    def pick_item(self, items, number):
        return list(items)[-1 - number % len(items)]

    @rule(
        skill=st.sampled_from([*POLICIES]),
        priority=st.sampled_from([0, 5]),
        timing=st.sampled_from(["", "", "delay", "deadline"]),
        count=st.integers(1, 3),
    )
    def submit(self, skill, priority, timing, count):
        options = {"delay": 500} if timing == "delay" else {"start_by": 500} if timing else {}
        status = "waiting" if skill == "confirmed" else "scheduled" if timing == "delay" else "queued"
        for _ in range(count):
            job = self.client.submit(skill, priority=priority, **options)
            self.jobs[job.id] = ModelJob(skill, priority, status, timing == "delay", timing == "deadline")

    @rule(missing_skill=st.sampled_from(["", "", "plain"]), slow=st.booleans())
    def claim_jobs(self, missing_skill, slow):
        token = next(self.tokens)
        functions = [digest for name, digest in DIGESTS.items() if name != missing_skill]
        attempts, wait_s = [], 0
        while not attempts and wait_s == 0:
            operation = leases.claim_jobs(
                leases.ClaimRequest(token, token, 500, "default", " ".join(functions), prefer_slow=slow)
            )
            attempts, wait_s = self.client.run_operation(operation)
        is_limit_reached = any(
            self.jobs[job_id].skill == "alone" for token in self.active_tokens for job_id in self.claims[token]
        )
        claimable = {
            job_id: job
            for job_id, job in self.jobs.items()
            if job.status == "queued" and job.skill != missing_skill and not (is_limit_reached and job.skill == "alone")
        }
        assert bool(attempts) == bool(claimable)
        for attempt in attempts:
            job = claimable[attempt.job_id]
            assert job.priority == min(entry.priority for entry in claimable.values())
            assert len(attempts) == 1 or (job.attempts == 0 and job.skill not in ("once", "alone"))
            job.status, job.token, job.attempts = "running", token, job.attempts + 1
            assert attempt.number == job.attempts
        if attempts:
            self.claims[token] = [attempt.job_id for attempt in attempts]
            self.active_tokens.add(token)
            self.case_counts["batch"] += len(attempts) > 1

    @precondition(lambda self: self.claims)
    @rule(
        index=st.integers(0, 2),
        kind=st.sampled_from(RESULT_KINDS),
        runtime_s=st.sampled_from([1e-5, 1e-5, 9]),
        release=st.sampled_from([True, True, False]),
    )
    def commit_attempt(self, index, kind, runtime_s, release):
        token = self.pick_item(self.claims, index)
        job = self.jobs[job_id := self.claims[token][0]]
        outcome = f'{{"data":"{token}"}}' if kind == "success" else '{"error":{"code":"E"}}'
        rejected_count, *_ = self.client.run_operation(
            leases.commit_attempts(
                token, [leases.AttemptResult(job_id, kind, outcome.encode(), "E", runtime_s)], release=release
            )
        )
        assert rejected_count == (job.status != "running" or job.token != token)
        self.case_counts["refused"] += rejected_count
        if rejected_count:
            pass
        elif kind == "crashed" or (kind == "interrupted" and job.skill == "once"):
            job.lose_attempt()
        elif kind in ("interrupted", "unstarted"):
            job.status, job.attempts = "queued", job.attempts - 1
            job.deadline &= kind == "unstarted"
        elif kind == "retryable" and job.skill == "retried" and not job.failures:
            job.status, job.failures = "scheduled", 1
        else:
            job.finish_with(*(None, token) if kind == "success" else "E")
        if release:
            self.revoke_lease(token)

    def revoke_lease(self, token):
        self.active_tokens.discard(token)
        for job in self.jobs.values():
            if job.status == "running" and job.token == token:
                job.lose_attempt()

    def expire_members(self, key, members):
        """Make `members` of the sorted set `key` due, and run a sweep."""
        self.redis.hset(self.key("watch"), mapping={"swept": self.redis.time()[0] * 10**6, "grace": 0})
        for member in members:
            self.redis.zadd(self.key(key), {member: 0}, xx=True)
        self.client.run_operation(maintenance.process_due_timers(lease_s=500))

    @precondition(lambda self: self.active_tokens)
    @rule(times=st.integers(1, 3))
    def kill_workers(self, times):
        for time in range(times):
            if time:
                self.claim_jobs("", False)
            self.expire_members("leases", self.active_tokens)
            for token in list(self.active_tokens):
                self.revoke_lease(token)

    @rule()
    def end_delays(self):
        self.expire_members("due", self.jobs)
        for job in self.jobs.values():
            job.status = "queued" if job.status == "scheduled" else job.status

    @precondition(lambda self: self.jobs)
    @rule(index=ANY_INDEX)
    def pass_deadline(self, index):
        job = self.jobs[job_id := self.pick_item(self.jobs, index)]
        self.expire_members("deadlines", [job_id])
        if job.deadline and not job.attempts and job.status not in FINAL_STATUSES:
            job.finish_with("EXPIRED")

    @precondition(lambda self: self.jobs)
    @rule(index=ANY_INDEX, decision=st.sampled_from(["cancel", "approve", "reject"]))
    def apply_decision(self, index, decision):
        job = self.jobs[job_id := self.pick_item(self.jobs, index)]
        applies = job.status == "waiting" or (decision == "cancel" and job.status not in FINAL_STATUSES)
        assert self.client.run_operation(control.apply_decisions(decision, [job_id], control.DecisionActor("ops"))) == [
            applies
        ]
        if applies and decision == "approve":
            job.status = "scheduled" if job.delayed else "queued"
        elif applies:
            job.finish_with("CANCELLED" if decision == "cancel" else "REJECTED")

    @rule(index=ANY_INDEX, corruption=st.sampled_from(["lose", "double", "garble"]))
    def corrupt_message(self, index, corruption):
        if lists := sorted(self.redis.keys(self.key("skillq.*")) + self.redis.keys(self.key("held:*"))):
            queue = self.pick_item(lists, index)
            message = self.pick_item(self.redis.lrange(queue, 0, -1), index)
            if corruption == "lose":
                self.redis.lrem(queue, 1, message)
            else:
                self.redis.rpush(queue, message if corruption == "double" else "?")

    @invariant()
    def check_redis_matches_model(self):
        listed = {job.job_id: (job.status, job.attempts, job.code) for job in self.client.jobs(limit=None)}
        assert listed == {job_id: (job.status, job.attempts, job.code) for job_id, job in self.jobs.items()}
        unfinished = Counter(DIGESTS[job.skill] for job in self.jobs.values() if job.status not in FINAL_STATUSES)
        assert self.redis.hgetall(self.key("open")) == {digest: str(count) for digest, count in unfinished.items()}

    @invariant()
    def check_renewal_lists_lost_jobs(self):
        lost = {(token, "") for token in self.claims.keys() - self.active_tokens}
        lost |= {
            (token, job_id)
            for token in self.active_tokens
            for job_id in self.claims[token]
            if (self.jobs[job_id].status, self.jobs[job_id].token) != ("running", token)
        }
        assert set(self.client.run_operation(leases.renew_leases(self.claims, lease_s=500))) == lost

    def teardown(self):
        self.directory.cleanup()
        for job_id, job in self.jobs.items():
            assert self.client.job(job_id).result(timeout=0).data == job.data
            self.case_counts[job.code] += 1
            self.case_counts["third loss"] += job.lost == 3
        assert finish_jobs_and_find_leaked_keys(self.cluster) == []


def test_transitions_follow_the_model(tmp_path):
    with RedisServer(tmp_path) as JobStateMachine.server:
        run_state_machine_as_test(
            JobStateMachine, settings=hypothesis.settings(max_examples=150, stateful_step_count=50)
        )
    cases = ("batch", "refused", "third loss", "EXPIRED", "REJECTED", "CANCELLED", "E")
    assert [case for case in cases if not JobStateMachine.case_counts[case]] == []
