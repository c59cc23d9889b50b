"""Changes of version report what they break, and disclose nothing of other projects."""

import json

import skillq
from tests.harness import wait_until, write_skill


def publish_incompatible_versions(cluster):
    cluster.add_skill("report", "def run(a): return a", version="1.0.0")
    cluster.add_skill("report", "def run(b): return b", version="2.0.0", aliases=["summary"])


def test_rollback_warns_about_each_schedule_that_it_breaks(cluster):
    publish_incompatible_versions(cluster)
    for name, reference in (("by-name", "report"), ("by-alias", "summary"), ("pinned", "report@2.0.0")):
        cluster.client.schedule(name, reference, {"b": "1"}, cron="@yearly")
    warnings = cluster.client.rollback("report").warnings
    failing = sorted(warning.split('"')[1] for warning in warnings if "will fail" in warning)
    assert failing == ["by-alias", "by-name"]


def test_project_pin_warns_about_only_that_projects_broken_schedules(cluster):
    publish_incompatible_versions(cluster)
    cluster.client.schedule("daily", "report", {"b": "1"}, cron="@yearly")
    assert cluster.run_cli("projects", "set", "shop", "--pin", "report@1").stderr == ""
    assert (
        'The schedule "daily" will fail' in cluster.run_cli("projects", "set", "operator", "--pin", "report@1").stderr
    )
    assert cluster.run_cli("projects", "set", "operator", "--pin", "report@latest").stderr == ""


def read_latest_details(cluster, name):
    """Return the detail of the latest release event, as the operator and as another project see it."""
    with skillq.Client(cluster.start_server(), token=cluster.create_token("shop")) as project_client:
        return cluster.client.history(name).events[0].detail, project_client.history(name).events[0].detail


def test_error_code_that_rolled_back_a_canary_is_hidden_from_other_projects(cluster):
    cluster.write_config("[canary]\nsuccess_drop = 0.99")  # With half failing, only the new code counts.
    cluster.start_worker()
    cluster.add_skill("check", "def run(n): return n", version="1")
    failing_code = "import skillq\ndef run(n):\n    if n % 2: raise skillq.SkillError('MERGER', 'no')"
    cluster.client.publish(write_skill(cluster.directory / "skills", "check", failing_code, version="2"), canary=30)
    list(cluster.client.map("check", ({"n": number} for number in range(150))))
    wait_until(lambda: cluster.client.history("check").events[0].event == "rolled back")
    operator_detail, project_detail = read_latest_details(cluster, "check")
    assert operator_detail.endswith("failed with the new code MERGER.")
    assert project_detail.endswith("failed with a new code.")


def test_error_code_in_an_entry_of_an_earlier_release_is_hidden_from_other_projects(cluster):
    cluster.add_skill("check", version="1")
    stored_detail = "3 of 9 calls failed with the new code MERGER."
    entry = {"us": "1", "event": "rolled back", "version": "1", "by": "skillq", "detail": stored_detail, "changes": []}
    cluster.server.client.lpush(cluster.get_key("history:check"), json.dumps(entry))
    assert read_latest_details(cluster, "check") == (stored_detail, "3 of 9 calls failed with a new code.")
