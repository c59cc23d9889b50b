"""Versions, canaries and rollbacks."""

import json
import random
from collections import Counter
from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

import skillq
from skillq.analytics.fisher_test import compute_p_value
from skillq.analytics.outcome_stats import OutcomeStats, get_duration_bucket
from skillq.catalog import catalog_queries, manifest_diff
from skillq.catalog.manifest import Manifest
from skillq.config import CanaryConfig
from skillq.jobs import maintenance
from skillq.releases import canary_analysis, rollout
from tests.harness import wait_until, write_skill

SCHEMA_WITH_N = {"input": {"properties": {"n": {"type": "integer", "default": 0}}}}
CODE_THAT_FAILS_30_PERCENT = (
    "import skillq\ndef run(n):\n    if n % 10 < 3: raise skillq.SkillError('BOOM', 'no')\n    return 'bad'"
)
CODE_THAT_RAISES_INVALID_INPUT = "import skillq\ndef run(n):\n    if n: raise skillq.SkillError('INVALID_INPUT')"
ONE_STEP_WORKFLOW = "steps: [{id: a, skill: s, params: {n: '${{ input.n }}'}}]"


def publish_version(cluster, version, code=None, name="s", schema=SCHEMA_WITH_N, canary=None, **fields):
    fields |= {"version": version} if version else {}
    directory = write_skill(
        cluster.directory / "skills", name, code or f"def run(n=0): return {version!r}", schema, **fields
    )
    return cluster.client.publish(directory, canary=canary)


def count_assigned_versions(client, reference, count):
    jobs = [client.submit(reference, {"n": n}, delay=1000) for n in range(count)]
    return Counter(job.info().version for job in jobs)


def list_release_events(cluster, name="s"):
    return [(event.event, event.version) for event in reversed(cluster.client.history(name).events)]


def test_versions_are_pinned_by_callers_and_by_projects(cluster):
    for version in ("1.0.0", "1.2.0", "v2"):
        publish_version(cluster, version)
    assert "other content" in publish_version(cluster, "1.2.0", "def run(n): pass").refused[0].message
    client = cluster.client
    assigned_versions = [
        client.submit(name, delay=99).info().version for name in ("s", "s@1", "s@1.0.0", "s@v2", "s@2", "s@V1")
    ]
    assert assigned_versions == ["v2", "1.2.0", "1.0.0", "v2", "v2", "1.2.0"]

    cluster.add_workflow("w", "steps: [{id: a, skill: s}]")
    assert json.loads(cluster.run_cli("projects", "set", "shop", "--pin", "s@1", "--json").stdout)["pins"] == ["s@1"]
    assert "no version" in cluster.run_cli("projects", "set", "shop", "--pin", "s@7").stderr
    cluster.start_worker()
    with skillq.Client(cluster.start_server(), token=cluster.create_token("shop")) as shop:
        assert [shop.run(name).data for name in ("s", "w", "s@latest", "s@1.0.0")] == ["1.2.0", "1.2.0", "v2", "1.0.0"]
        assert (shop.skill("s").version, client.run("s").data) == ("1.2.0", "v2")
        assert {event.by for event in shop.history("s").events} == {""}
        with pytest.raises(skillq.SkillqError, match="FORBIDDEN"):
            shop.rollback("s")
        client.run_operation(rollout.pin_version("shop", "s@latest"))
        assert shop.run("s").data == "v2"
    with skillq.Client(cluster.http_url, token=cluster.create_token(rights=["admin"])) as admin:
        with pytest.raises(skillq.SkillqError, match="FORBIDDEN"):
            admin.run_operation(admin.service.remove_skill("s"))
        admin.rollback("s")
        assert admin.run("s").data == "1.2.0"


def test_history_has_the_changes_and_run_statistics_of_each_version(cluster):
    cluster.start_worker()
    publish_version(cluster, "1", CODE_THAT_FAILS_30_PERCENT, description="Old | words")
    list(cluster.client.map("s", [*({"n": n} for n in range(10)), {"n": "x"}, {"n": "y"}, {"caller's text": 1}]))
    cluster.client.run("s", {"n": 5}, request="five", rounds=3)
    schema = {"input": {"properties": {"n": {"type": "integer"}, "m": {}}, "required": ["m"]}}
    report = publish_version(cluster, "2", "def run(m, n=0): pass", schema=schema, description="New <b>")
    assert [entry.where for entry in report.skills[0].changes if entry.breaking] == ["input.m"]

    history = cluster.client.history("s")
    runs = history.versions[1].runs
    assert [(entry.version, entry.state) for entry in history.versions] == [("2", "latest"), ("1", "available")]
    assert (runs.calls, runs.success, runs.codes, runs.refused, runs.rounds) == (11, 8, {"BOOM": 3}, 3, 3)
    assert runs.invalid_fields == {"n": 2, "(other field)": 1}
    assert 0 < runs.p50_s <= runs.p99_s < 5
    assert history.events[0].by
    assert "BREAKING input.m" in cluster.run_cli("skills", "history", "s").stdout
    assert cluster.run_cli("skills", "history", "s", "--markdown").returncode == 0
    assert r'"Old \| words" is now "New \<b\>"' in (cluster.directory / "history.md").read_text()
    (cluster.directory / "history.md").write_text("My own notes")
    assert cluster.run_cli("skills", "history", "s", "--markdown").returncode == 2


@pytest.mark.parametrize(
    ("side", "old", "new", "breaking"),
    [
        ("input", {"type": "integer"}, {"type": "number"}, False),
        ("input", {"type": "number"}, {"type": "integer"}, True),
        ("input", {"enum": ["a"]}, {"enum": ["a", "b"]}, False),
        ("input", {"enum": ["a", "b"]}, {"enum": ["a"]}, True),
        ("input", {"maximum": 5}, {"maximum": 4}, True),
        ("input", {"minLength": 2}, {"minLength": 1}, False),
        ("input", {"items": {"properties": {"a": {}, "b": {}}}}, {"items": {"properties": {"a": {}}}}, True),
        ("input", {"properties": {"a": {}}}, {"properties": {"a": {"default": 1}}, "required": ["a"]}, False),
        ("output", {"type": "string"}, {"type": ["string", "null"]}, True),
        ("output", {"properties": {"a": {}}}, {"properties": {"a": {}, "b": {}}, "required": ["b"]}, False),
        ("output", {"required": ["a"]}, {"properties": {"a": {}}}, True),
    ],
)
def test_manifest_diff_distinguishes_breaking_from_compatible_changes(side, old, new, breaking):
    before, after = (
        Manifest(name="s", version="1", kind="typed", digest="", **{side: {"properties": {"x": item}}})
        for item in (old, new)
    )
    changes = manifest_diff.compare_manifests(before, after)
    assert changes
    assert any(item.breaking for item in changes) == breaking


def test_rollback_is_immediate_and_persists_when_the_same_version_is_republished(cluster):
    client = cluster.client
    for version in (None, "1.0", "1.1"):
        publish_version(cluster, version)
    assert count_assigned_versions(client, "s", 1) == {"1.1": 1}
    assert cluster.run_cli("skills", "rollback", "s").stdout == "s is at 1.0. 1.1 is rolled back.\n"
    report = publish_version(cluster, "1.1")
    assert report.skills[0].change == "rolled back"
    assert "--to 1.1" in report.warnings[0].message
    assert [client.submit(name, delay=9).info().version for name in ("s", "s@1", "s@1.1")] == ["1.0", "1.0", "1.1"]
    assert client.rollback("s").version.startswith("0+")
    with pytest.raises(skillq.SkillqError, match="no earlier version"):
        client.rollback("s")
    assert client.rollback("s", to="1.1").version == "1.1"
    assert publish_version(cluster, "1.2").skills[0].change == "updated"


def test_unreferenced_bundles_are_deleted(cluster):
    client = cluster.client
    redis = cluster.server.client
    digests = []
    for number in range(4):
        publish_version(cluster, None, f"def run(n): return {number}")
        digests.append(client.skill("s").digest)
    client.run_operation(rollout.pin_version("shop", f"s@0+{digests[0][:12]}"))
    for version in ("1", "2"):
        publish_version(cluster, version, name="t")
    digests.append(client.skill("t@1").digest)
    client.run_operation(rollout.pin_version("shop", "t@v1"))
    assert [cluster.run_cli("skills", "remove", name).returncode for name in ("t@1", "t@2")] == [1, 1]
    client.run_operation(rollout.pin_version("shop", "t@latest"))
    assert cluster.run_cli("skills", "remove", "t@1").stdout == "Removed t@1.\n"
    assert client.skill("t").version == "2"
    redis.zadd(cluster.get_key("retired"), dict.fromkeys(redis.zrange(cluster.get_key("retired"), 0, -1), 0))
    client.run_operation(maintenance.process_due_timers(lease_s=8))
    assert [redis.exists(cluster.get_key(f"skill:{digest}")) for digest in digests] == [1, 0, 1, 1, 0]
    assert [version.state for version in client.history("s").versions] == ["latest", "available", "gone", "available"]


def test_a_canary_gets_its_share_of_the_unpinned_calls(cluster):
    client = cluster.client
    publish_version(cluster, "1.0")
    assert publish_version(cluster, "1.1", canary=20).skills[0].change == "canary"
    assert publish_version(cluster, "1.1").skills[0].change == "unchanged"
    assert client.skill("s").version == "1.0"
    assert 120 < count_assigned_versions(client, "s", 1000)["1.1"] < 280
    assert count_assigned_versions(client, "s@1", 60) == {"1.0": 60}
    assert "cannot be a canary" in publish_version(cluster, "1.2", domain="other", canary=5).refused[0].message

    assert client.rollback("s").withdrawn == "1.1"
    assert Counter(job.version for job in client.jobs(limit=None)) == {"1.0": 1060}
    publish_version(cluster, "1.3", canary=1)
    assert client.promote("s").version == "1.3"
    assert count_assigned_versions(client, "s", 20) == {"1.3": 20}


def test_promoting_a_named_version_fails_if_another_version_is_the_canary(cluster):
    for version in "123":
        publish_version(cluster, version, canary=None if version == "1" else 10)
    with pytest.raises(skillq.SkillqError, match="2 is not the canary"):
        cluster.client.promote("s@2")
    assert [cluster.client.promote("s@3").version for _ in range(2)] == ["3", "3"]


def test_undeclared_error_code_is_hidden_from_other_projects(shared_cluster, make_token_client):
    code = "import skillq\ndef run(code): raise skillq.SkillError(code, 'no')"
    name = shared_cluster.add_skill("says.code", code, {"input": {}, "errors": {"KNOWN": "Declared"}})
    token_client = make_token_client()
    assert [token_client.run(name, {"code": code}).error.code for code in ("MERGER", "KNOWN")] == ["MERGER", "KNOWN"]
    assert make_token_client().history(name).versions[0].runs.codes == {"OTHER": 1, "KNOWN": 1}
    assert shared_cluster.client.history(name).versions[0].runs.codes == {"MERGER": 1, "KNOWN": 1}


def test_a_bad_canary_is_rolled_back_within_50_calls_even_in_a_burst(cluster):
    cluster.start_worker()
    publish_version(cluster, "1")
    publish_version(cluster, "2", CODE_THAT_FAILS_30_PERCENT, canary=30)
    results = list(cluster.client.map("s", ({"n": n * 7} for n in range(400))))
    assert 0 < sum(result.version == "2" for result in results) <= 50
    assert all(result.data == "1" for result in results if result.version == "1")
    assert list_release_events(cluster)[-1] == ("rolled back", "2")
    assert publish_version(cluster, "2", CODE_THAT_FAILS_30_PERCENT).warnings


def test_an_equal_canary_is_widened_through_workflow_steps_despite_callers_mistakes(cluster):
    cluster.write_config("[canary]\nstages = [60]\nmin_calls = 10\nmin_s = 0\nslowdown = 100")
    cluster.start_worker()
    publish_version(cluster, "1", CODE_THAT_RAISES_INVALID_INPUT)
    cluster.add_workflow("w", ONE_STEP_WORKFLOW)
    publish_version(cluster, "2", CODE_THAT_RAISES_INVALID_INPUT, canary=40)

    def is_promoted():
        list(cluster.client.map("w", [{"n": 0}, {"n": 1}, {"n": "x"}] * 5))
        return cluster.client.skill("s").version == "2"

    wait_until(is_promoted, 60)
    assert list_release_events(cluster) == [("published", "1"), ("canary", "2"), ("widened", "2"), ("promoted", "2")]


def test_canary_that_raises_invalid_input_for_every_call_is_rolled_back(cluster):
    cluster.start_worker()
    publish_version(cluster, "1")
    publish_version(cluster, "2", CODE_THAT_RAISES_INVALID_INPUT, canary=30)
    list(cluster.client.map("s", [{"n": 1}] * 60))
    wait_until(lambda: list_release_events(cluster)[-1] == ("rolled back", "2"))


def test_after_a_rollback_later_steps_and_jobs_that_await_approval_take_the_old_version(cluster):
    client = cluster.client
    cluster.start_worker()
    publish_version(cluster, "1", confirm=True)
    cluster.add_workflow("w", "steps: [{id: ask, approve: Go}, {id: a, skill: s}]")
    publish_version(cluster, "2", canary=99, confirm=True)
    jobs = [client.submit(name) for name in ("s", "w") * 3]
    client.rollback("s")
    for job in jobs:
        while not job.result(0.02).final:
            if job.approvals():
                job.approve()
    assert {job.result().data for job in jobs} == {"1"}


def test_rollback_past_several_versions_withdraws_them_all_and_warns_about_broken_workflows(cluster):
    for version in ("1.0", "1.1"):
        publish_version(cluster, version)
    publish_version(cluster, "1.2", "def run(m): pass", schema={"input": {"properties": {"m": {}}}})
    cluster.add_workflow("w", "steps: [{id: a, skill: s, params: {m: 1}}]")
    (warning,) = cluster.client.rollback("s", to="1.0").warnings
    assert warning.startswith("w")
    assert cluster.client.skill("s@1").version == "1.0"
    assert publish_version(cluster, "1.1").skills[0].change == "rolled back"


@pytest.mark.parametrize("name", ["s", "w"])
def test_an_input_that_only_the_canary_refuses_runs_on_the_old_version_and_counts_against_it(cluster, name):
    cluster.start_worker()
    publish_version(cluster, "1")
    cluster.add_workflow("w", ONE_STEP_WORKFLOW)
    publish_version(cluster, "2", schema={"input": {"properties": {"n": {"maximum": 0}}}}, canary=30)
    assert {result.data for result in cluster.client.map(name, [{"n": 5}] * 60)} == {"1"}
    wait_until(lambda: list_release_events(cluster)[-1] == ("rolled back", "2"))


def test_function_canary_gets_calls_only_while_a_worker_has_it(cluster):
    def write_function_version(version):
        cluster.write_config(
            functions=f"import skillq\n@skillq.skill(version='{version}')\ndef f(n: int = 0): return {version}"
        )

    write_function_version(1)
    cluster.start_worker()
    write_function_version(2)
    assert "canary" in cluster.run_cli("publish", "--canary", "50%").stdout
    assert {result.data for result in cluster.client.map("f", [{}] * 40, timeout=20)} == {1}
    canary_worker = cluster.start_worker()
    assert {result.data for result in cluster.client.map("f", [{}] * 40, timeout=20)} == {1, 2}
    canary_worker.stop()
    assert {result.data for result in cluster.client.map("f", [{}] * 40, timeout=20)} == {1}
    assert cluster.client.rollback("f").withdrawn == "2"
    assert not cluster.client.run_operation(catalog_queries.get_versions("f")).canary


def count_outcome(stats, seconds, error_code):
    """Add one job to `stats`, as job_statistics.lua does. `error_code` is None for a success."""
    stats["error" if error_code else "success"][str(get_duration_bucket(seconds))] += 1
    if error_code:
        stats["code"][error_code] += 1


def simulate_canary(seed, stable_failure_rate, canary_failure_rate, slowdown=1, code="OLD", rules=None):
    """Return the final action and the canary's call count. It is evaluated after each failure and every tenth call."""
    rng = random.Random(seed)
    percent = 10
    canary_calls = 0
    canary_stats = OutcomeStats()
    stable_stats = OutcomeStats()
    while True:
        is_canary = rng.random() * 100 < percent
        has_failed = rng.random() < (canary_failure_rate if is_canary else stable_failure_rate)
        if is_canary:
            canary_calls += 1
        seconds = rng.lognormvariate(-2, 0.5) * (slowdown if is_canary else 1)
        count_outcome(
            canary_stats if is_canary else stable_stats, seconds, (code if is_canary else "OLD") if has_failed else None
        )
        if is_canary and (has_failed or canary_calls % 10 == 0):
            decision = canary_analysis.evaluate_canary(
                rules or CanaryConfig(), percent, canary_stats, stable_stats, {"OLD"}, age_s=1000
            )
            if decision and decision.action != "widen":
                return decision.action, canary_calls
            if decision:
                percent = decision.percent
                canary_stats = OutcomeStats()
                stable_stats = OutcomeStats()


@pytest.mark.parametrize("stable_failure_rate", [0, 0.02])
def test_a_version_that_fails_30_per_cent_is_rolled_back_within_50_calls(stable_failure_rate):
    outcomes = [simulate_canary(seed, stable_failure_rate, 0.3) for seed in range(100)]
    assert {action for action, _ in outcomes} == {"rollback"}
    assert max(calls for _, calls in outcomes) <= 50


@pytest.mark.parametrize("failure_rate", [0, 0.05, 0.25])
def test_an_equal_version_is_promoted_at_least_95_times_in_100(failure_rate):
    assert sum(simulate_canary(seed, failure_rate, failure_rate)[0] == "promote" for seed in range(100)) >= 95


def test_canary_is_rolled_back_for_a_slowdown_or_a_new_error_code():
    assert {simulate_canary(seed, 0, 0, slowdown=3)[0] for seed in range(20)} == {"rollback"}
    assert {simulate_canary(seed, 0.1, 0.1, code="NEW")[0] for seed in range(20)} == {"rollback"}
    assert simulate_canary(0, 0.1, 0.1, code="NEW", rules=CanaryConfig(new_codes=False))[0] == "promote"


@given(st.integers(1, 12), st.integers(1, 12), st.data())
def test_fisher_p_value_equals_the_sum_of_binomial_coefficients(trials, other_trials, data):
    hits = data.draw(st.integers(0, trials))
    other_hits = data.draw(st.integers(0, other_trials))
    total_hits = hits + other_hits
    tail_probability = sum(
        comb(trials, k) * comb(other_trials, total_hits - k) for k in range(hits, total_hits + 1)
    ) / comb(trials + other_trials, total_hits)
    expected = tail_probability if hits / trials > other_hits / other_trials else 1
    assert compute_p_value(hits, trials, other_hits, other_trials) == pytest.approx(expected, rel=1e-4)
