"""What skillq.toml states explicitly, and which skills a `confirm` grant applies to."""

import pytest

from skillq.config import Config
from skillq.errors import SkillqError
from skillq.loaders.skill_collection import load_collection


def load_config(directory, text):
    (directory / "skillq.toml").write_text(text)
    return Config.load(directory)


def test_missing_file_states_no_policy(tmp_path):
    assert Config.load(tmp_path).get_stated_policy() == {}


def test_stated_policy_has_only_written_settings_including_default_values(tmp_path):
    config = load_config(
        tmp_path,
        """
        recording = true
        retention = { success_s = 86400, unserved_s = "60" }
        canary = { min_calls = 5 }
        grants = { pay = { confirm = true }, "mail.*" = { confirm = false }, fetch = { network = ["example.com"] } }
        """,
    )
    assert config.get_stated_policy() == {
        "recording": True,
        "success_s": 86400,
        "unserved_s": 60,
        "canary.min_calls": 5,
        "confirm:pay": True,
        "confirm:mail.*": False,
    }
    assert config.retention.failure_s == 7 * 86400


@pytest.mark.parametrize(
    ("pattern", "skill", "expected"),
    [
        ("send_payment", "send-payment", True),
        ("SendPayment", "send.payment", True),
        ("send payment", "sendpayment", True),
        ("Pay_*", "pay.out", True),
        ("*-Send", "message.send", True),
        ("Pay[12]", "pay1", True),
        ("pay.*", "payroll", False),
        ("*.send", "resend", False),
        ("pay", "pay.out", False),
    ],
)
def test_confirm_pattern_ignores_case_and_separators_but_permissions_do_not(tmp_path, pattern, skill, expected):
    grant = load_config(tmp_path, f'[grants."{pattern}"]\nconfirm = true\nsecrets = ["KEY"]').get_grant(skill)
    assert grant.confirm is expected
    assert grant.secrets == []


def test_confirm_under_a_config_table_is_refused_unless_the_grant_states_it(tmp_path):
    (tmp_path / "skillq.toml").write_text("[config.pay]\nconfirm = true\n")
    with pytest.raises(SkillqError, match="requires no approval"):
        Config.load(tmp_path)
    (tmp_path / "skillq.toml").write_text("[config.pay]\nconfirm = true\n[grants.pay]\nconfirm = false\n")
    assert Config.load(tmp_path).get_skill_config("pay") == {"confirm": True}


def test_workflow_key_with_a_full_width_colon_is_reported(tmp_path):
    (tmp_path / "w.yaml").write_text("workflow：w\nsteps: [{id: a, approve: Go}]\n", "utf-8")
    (diagnostic,) = load_collection([tmp_path]).errors
    assert diagnostic.path.endswith("w.yaml")


def test_limits_under_a_config_table_are_rejected_unless_they_are_the_skills_own_setting(tmp_path):
    with pytest.raises(SkillqError, match="limits nothing"):
        load_config(tmp_path, '[config."pay.*"]\nlimits = { timeout_s = 1 }')
    config = load_config(tmp_path, "[config.pay]\nlimits = { daily = 100 }")
    assert config.get_skill_config("pay") == {"limits": {"daily": 100}}
