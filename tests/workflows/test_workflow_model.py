"""Random workflows, run by real workers and by the plain interpreter below."""

import itertools
import json
import random
import time
from collections import Counter

import hypothesis
from hypothesis import strategies as st

from tests.conftest import FUNCTIONS
from tests.harness import write_files

ALWAYS = 10**9


class WorkflowGenerator:
    """Generates random workflows whose outcome does not depend on timing.

    Of the branches that cancel each other (`is_racing`) only one can fail, and none depends on its execution count.
    """

    def __init__(self, rng, name, directory, seconds=0):
        self.rng = rng
        self.name = name
        self.directory = directory
        self.seconds = seconds
        self.workflows = {}
        self._numbers = itertools.count()
        self.root_name = self.generate_workflow(2, may_fail=True, is_racing=False)

    def generate_workflow(self, depth, may_fail, is_racing):
        name = f"{self.name}-{next(self._numbers)}"
        schema = {"properties": {"n": {"type": "integer", "default": 0, "x-inherit": True}}}
        self.workflows[name] = {
            "workflow": name,
            "input": schema,
            "steps": self.generate_block(depth, may_fail, is_racing),
        }
        return name

    def generate_block(self, depth, may_fail, is_racing):
        rng = self.rng
        steps = [self.generate_step(depth, may_fail, is_racing) for _ in range(rng.randint(1, 4))]
        for index, step in enumerate(steps):
            if may_fail and rng.random() < 0.4:
                fallback = {"fallback_to": rng.choice(steps[: index + 1])["id"], "max_retries": rng.randint(0, 2)}
                step["on_failure"] = step.get("on_failure", {}) | rng.choice([fallback, fallback, {"continue": True}])
        if len(steps) > 1 and rng.random() < 0.5:
            position = rng.randrange(len(steps))
            targets = {
                "then": steps[position]["id"],
                "else": rng.choice([*(later["id"] for later in steps[position:]), "end"]),
            }
            steps.insert(
                position, {"id": f"s{next(self._numbers)}", "if": f"input.n % 3 != {rng.randrange(3)}", **targets}
            )
        return steps

    def generate_step(self, depth, may_fail, is_racing):
        rng, step = self.rng, {"id": f"s{next(self._numbers)}"}
        kind = rng.choice(["skill", "skill", "for_each", *(["parallel", "steps", "workflow"] if depth else ())])
        if rng.random() < 0.15:
            step["if"] = f"input.n % 2 != {rng.randrange(2)}"
        if kind == "steps":
            return step | {"steps": self.generate_block(depth - 1, may_fail, is_racing)}
        if kind == "workflow":
            return step | {"skill": self.generate_workflow(depth - 1, may_fail, is_racing)}
        collects = kind != "skill" and rng.random() < 0.4
        step |= {"collect_failures": True} if collects else {}
        if kind == "parallel":
            branches = [
                self.generate_step(depth - 1, collects or (may_fail and n == 0), True) for n in range(rng.randint(1, 3))
            ]
            return step | {"parallel": branches}
        params = {"trace": f"{self.directory}/{self.name}-{step['id']}", "seconds": self.seconds}
        fails = (may_fail or collects) and rng.random() < 0.3
        if kind == "for_each":
            step |= {"for_each": list(range(rng.randint(0, 4))), "max_parallel": rng.randint(1, 3)}
            params |= {"n": "${{ item }}"} | ({"fail": "${{ item == 1 ? 'BOOM' : '' }}"} if fails else {})
        elif fails:
            params |= {"fail": "BOOM", "times": ALWAYS if is_racing else rng.choice([1, 1, 2, ALWAYS])}
        if fails and rng.random() < 0.3:
            step["on_failure"] = {"use": "work", "params": {"n": 100}}
        return step | {"skill": "work", "params": params}


class ReferenceFailureError(Exception):
    pass


class ReferenceInterpreter:
    def __init__(self, generator):
        self.workflows = generator.workflows
        self.execution_counts = Counter()
        self.min_successes, self.max_successes = Counter(), Counter()
        """How often each step's skill succeeds. What a failure cancels may or may not have."""

    def run(self, name, workflow_input):
        return self.run_block(
            self.workflows[name]["steps"], {"n": 0} | workflow_input, Counter(), {"n": 0} | workflow_input
        )

    def run_block(self, steps, workflow_input, fallback_counts, previous):
        """Return the last data that one of `steps` produced."""
        ids, position, last_data, data_before = [step["id"] for step in steps], 0, None, {}
        while position < len(steps):
            step, data_before[position] = steps[position], last_data
            is_true = "if" not in step or eval(step["if"].replace("input.n", str(workflow_input["n"])))
            if "then" in step:
                position = [*ids, "end"].index(step["then"] if is_true else step["else"])
                continue
            policy = step.get("on_failure", {})
            try:
                data = (
                    self.run_step(step, workflow_input, fallback_counts, previous if last_data is None else last_data)
                    if is_true
                    else None
                )
                last_data = last_data if data is None else data
            except ReferenceFailureError:
                if fallback_counts[step["id"]] < policy.get("max_retries", 0):
                    fallback_counts[step["id"]] += 1
                    position = ids.index(policy["fallback_to"])
                    last_data = data_before[min(index for index in data_before if index >= position)]
                    data_before = {index: value for index, value in data_before.items() if index < position}
                    continue
                if not policy.get("continue"):
                    raise
            position += 1
        return last_data

    def run_step(self, step, workflow_input, fallback_counts, previous):
        inherited = {"n": previous["n"]} if isinstance(previous, dict) and "n" in previous else {}
        if "steps" in step:
            return self.run_block(step["steps"], workflow_input, fallback_counts, previous)
        if "parallel" in step:
            parts = [
                lambda branch=branch: self.run_block([branch], workflow_input, fallback_counts, previous)
                for branch in step["parallel"]
            ]
            return dict(
                zip([branch["id"] for branch in step["parallel"]], self.run_concurrently(step, parts), strict=True)
            )
        if step["skill"] != "work":
            return self.run(step["skill"], inherited)
        if "for_each" in step:
            fails = "fail" in step["params"]
            return self.run_concurrently(
                step, [lambda n=n: self.run_work(step, n, fails and n == 1) for n in step["for_each"]]
            )
        self.execution_counts[step["id"]] += 1
        return self.run_work(
            step, inherited.get("n", 0), self.execution_counts[step["id"]] <= step["params"].get("times", 0)
        )

    def run_concurrently(self, step, parts):
        results, failure, min_successes = [], None, self.min_successes.copy()
        for part in parts:
            try:
                results.append(part())
            except ReferenceFailureError as error:
                results.append(None)
                failure = error
        if failure and not step.get("collect_failures"):
            self.min_successes = min_successes
            raise failure
        return results

    def run_work(self, step, n, fails):
        if fails and "use" not in step.get("on_failure", {}):
            raise ReferenceFailureError(step["id"])
        self.min_successes[step["id"]] += 1
        self.max_successes[step["id"]] += 1
        return {"n": 101 if fails else n + 1}


def publish_workflows(cluster, generators):
    files = {
        f"{name}.yaml": json.dumps(definition)
        for generator in generators
        for name, definition in generator.workflows.items()
    }
    report = cluster.client.publish(write_files(cluster.directory / generators[0].name, files), take_over=True)
    assert not report.refused


def assert_matches_reference(generator, n, result, jobs):
    reference = ReferenceInterpreter(generator)
    try:
        expected = ("success", reference.run(generator.root_name, {"n": n}))
    except ReferenceFailureError as error:
        expected = ("BOOM", error.args[0])
    innermost = result.error and result.error.to_dict()
    while innermost and "step" in innermost["details"]["error"].get("details", ()):
        innermost = innermost["details"]["error"]
    actual = (innermost["code"], innermost["details"]["step"]) if innermost else (result.status, result.data)
    assert actual == expected, generator.workflows

    descendants = [job for job in jobs if job.root_id == result.job_id]
    assert {job.status for job in descendants} <= {"success", "error", "cancelled"}
    commits = Counter(job.step for job in descendants if job.skill == "work" and job.status == "success")
    assert reference.min_successes <= commits <= reference.max_successes, generator.workflows
    return result.status


def test_random_workflows_match_the_reference_interpreter(cluster, tmp_path):
    cluster.start_worker()
    numbers = itertools.count()

    @hypothesis.settings(max_examples=60, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(st.randoms(), st.integers(0, 5))
    def check_random_workflow(rng, n):
        publish_workflows(cluster, [generator := WorkflowGenerator(rng, f"w{next(numbers)}", tmp_path)])
        result = cluster.client.run(generator.root_name, {"n": n}, timeout=30)
        assert_matches_reference(generator, n, result, cluster.client.jobs(limit=500))

    check_random_workflow()


def test_random_workflows_match_the_reference_when_workers_are_killed(cluster, tmp_path):
    cluster.write_config("[worker]\nlease_s = 1", FUNCTIONS)
    workers, rng, client = [cluster.start_worker(slots=4) for _ in range(2)], random.Random(5), cluster.client
    generators = [WorkflowGenerator(random.Random(seed), f"w{seed}", tmp_path, seconds=0.01) for seed in range(200)]
    publish_workflows(cluster, generators)
    jobs = []
    for wave in range(5):
        jobs += [client.submit(generator.root_name, {"n": 1}) for generator in generators[wave * 40 :][:40]]
        time.sleep(rng.uniform(0.02, 0.2))
        workers.pop(rng.randrange(2)).kill()
        workers.append(cluster.start_worker(slots=4))
    results, all_jobs = [job.result(timeout=60) for job in jobs], client.jobs(limit=None)
    status_counts = Counter(
        assert_matches_reference(generator, 1, result, all_jobs)
        for generator, result in zip(generators, results, strict=True)
    )
    assert min(status_counts["success"], status_counts["error"]) > 20
    assert any(job.attempts > 1 for job in all_jobs)
