"""Input profiling, search feedback, suggestions and tuning experiments."""

import json
import random

import pytest

import skillq
from skillq.analytics import input_profiling
from skillq.analytics.input_features import InputSampler
from skillq.catalog.manifest import Manifest
from skillq.gateway.skill_validator import SkillValidator
from tests.harness import wait_until

FIELDS = {"ocr": {"type": "boolean"}, "kind": {"enum": ["scan", "photo", "text"]}, "pages": {"type": "integer"}}
FIELDS |= {"note": {"type": "string"}, "pin": {"type": "integer", "writeOnly": True}, "fast": {"type": "boolean"}}
VALIDATOR = SkillValidator(Manifest(name="s", version="1", kind="typed", digest="", input={"properties": FIELDS}))


def generate_input(rng):
    job_input = {"ocr": rng.random() < 0.5, "kind": rng.choice(["scan", "photo", "text"]), "fast": rng.random() < 0.3}
    return job_input | {
        "pages": int(rng.expovariate(0.05)),
        "note": "private " * rng.randrange(30),
        "pin": rng.randrange(999),
    }


def simulate_hints(seed, run_count, get_success_probability):
    rng = random.Random(seed)
    sampler = InputSampler()
    inputs = [generate_input(rng) for _ in range(run_count)]
    feature_strings = [sampler.extract_features(VALIDATOR, json.dumps(job_input).encode(), {}) for job_input in inputs]
    assert not any("private" in features or "pin" in features for features in feature_strings)
    return input_profiling.compute_hints(
        [
            f"{rng.random() < get_success_probability(job_input):d} {features}"
            for job_input, features in zip(inputs, feature_strings, strict=True)
        ]
    )


def test_profile_finds_only_the_feature_that_affects_success():
    for seed in range(10):
        (hint,) = simulate_hints(seed, 2000, lambda job_input: 0.75 + 0.12 * job_input["ocr"])
        assert hint.startswith("With `ocr: true`, calls succeed")
        assert "more often" in hint


def test_profile_finds_a_pair_of_features_that_affects_success():
    for seed in range(10):
        hints = simulate_hints(
            seed, 3000, lambda job_input: 0.6 if job_input["kind"] == "scan" and not job_input["ocr"] else 0.9
        )
        assert "`ocr: " in hints[0]
        assert '`kind: "scan"`' in hints[0]


def test_profile_of_random_outcomes_has_no_hints():
    assert [seed for seed in range(100) if simulate_hints(seed, 500, lambda _: 0.8)] == []


def test_hints_reach_the_manifest_that_models_see(cluster):
    code = "import skillq\n@skillq.skill\ndef scan(ocr: bool, n: int):\n    assert ocr or n % 3"
    cluster.write_config(functions=code)
    cluster.start_worker()
    client = cluster.client
    list(client.map("scan", ({"ocr": index % 2 == 0, "n": index} for index in range(500))))
    (hint,) = wait_until(lambda: client.skill("scan").hints)
    assert hint == "With `ocr: true`, calls succeed 33 points more often (100% against 67%)."
    assert hint in client.tools(["scan"]).all[-1].description
    assert client.history("scan").versions[0].hints == [hint]
    prompts = []
    skillq.Agent(lambda messages, _: prompts.append(messages) or {"answer": "no"}, client).ask("scan it")
    assert hint in prompts[0][1]["content"]


def test_recording_can_be_turned_off(cluster):
    cluster.write_config("recording = false")
    cluster.start_worker()
    name = cluster.add_skill("quiet")
    assert cluster.client.run(name).ok
    assert cluster.client.history(name).versions[0].runs.calls == 0


def test_feedback_and_confirmed_requests_affect_only_their_own_project(make_token_client, shared_cluster):
    wrong_skill = shared_cluster.add_skill("taught.tidy", description="Tidy up the quarterly zebra sheet")
    right_skill = shared_cluster.add_skill("taught.dedupe", description="Drop duplicate rows")
    own_client = make_token_client()
    other_client = make_token_client()
    request = "tidy up my zebra sheet"
    job = own_client.submit(wrong_skill, request=request)
    job.result()
    assert own_client.search(request)[0].name == wrong_skill
    assert (
        shared_cluster.run_cli(
            "jobs", "feedback", job.id, "--should-be", right_skill, **own_client.environment
        ).returncode
        == 0
    )
    own_client.confirm(request, wrong_skill)  # This does not replace a person's label.
    own_client.confirm("get rid of the okapi twins", right_skill)
    assert [own_client.search(query)[0].name for query in (request, "okapi")] == [right_skill, right_skill]
    assert other_client.search(request)[0].name == wrong_skill
    assert other_client.search("okapi") == [] == shared_cluster.client.search("okapi")

    (suggestion,) = own_client.suggest()
    assert suggestion.proposal.not_for == [request]
    assert "20 successful runs" in suggestion.obstacle
    assert other_client.suggest() == []
    assert other_client.http.get("/v1/lessons").json() == []
    assert other_client.http.get("/v1/suggestions", params={"project": job.info().project}).status_code == 403
    assert other_client.http.post(f"/v1/jobs/{job.id}/feedback", json={}).status_code == 404
    scores = [
        json.loads(shared_cluster.run_cli("eval", "--json", **client.environment).stdout)["scores"]
        for client in (own_client, other_client)
    ]
    assert scores[0]["first"]["of"] == scores[1]["first"]["of"] + 1
    with pytest.raises(skillq.SkillqError, match="request is required"):
        own_client.submit(wrong_skill).feedback(should_be=right_skill)


@pytest.mark.parametrize(
    ("failures_after", "rounds_after", "expected_outcome"), [(0, 1, "kept"), (1, 1, "undone"), (0, 3, "undone")]
)
def test_tuning_is_kept_only_if_the_next_100_calls_are_no_worse(
    cluster, failures_after, rounds_after, expected_outcome
):
    code = '''
        import skillq
        @skillq.skill
        def norm(strict: bool = False, fail: bool = False):
            """Normalise a ledger."""
            assert not fail
            return strict
    '''
    cluster.write_config(functions=code)
    cluster.start_worker()
    client = cluster.client
    request = "fix the wombat spreadsheet number {}"

    def run_calls(count, rounds, failure_count=0):
        inputs = [{"strict": True, "fail": index < failure_count} for index in range(count)]
        for job in [
            client.submit("norm", job_input, request=request.format(index), rounds=rounds)
            for index, job_input in enumerate(inputs)
        ]:
            job.result()

    run_calls(19, rounds=2)
    (early_suggestion,) = client.suggest()
    assert len(early_suggestion.flags) == 2
    assert not early_suggestion.proposal
    assert "20 successful runs" in cluster.run_cli("skills", "suggest", "norm", "--apply").stderr
    run_calls(81, rounds=2)
    digest = client.skill("norm").digest
    assert "on probation" in cluster.run_cli("skills", "suggest", "norm", "--apply").stdout
    tuned = client.skill("norm")
    assert "wombat" in tuned.description
    assert tuned.examples
    assert tuned.digest == digest
    assert client.search("wombat")[0].name == "norm"
    assert client.run("norm").data is True
    with skillq.Client(cluster.start_server(), token=cluster.create_token()) as other_client:
        assert "wombat" not in repr(other_client.skills())
        assert other_client.run("norm").data is False

    run_calls(99, rounds_after, failures_after)
    experiment = wait_until(lambda: (change := client.suggest("norm")[0].changes[0]).after and change)
    assert (experiment.verdict, experiment.before.calls, experiment.after.calls) == (expected_outcome, 100, 100)
    assert client.run("norm").data is (expected_outcome == "kept")
    cluster.run_cli("skills", "suggest", "norm", "--reset")
    assert client.skill("norm").description == "Normalise a ledger."
