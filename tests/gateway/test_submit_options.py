"""Job options reach submit_jobs.lua and the HTTP body without a second list of their names."""

from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest

from skillq import SkillqError
from skillq.gateway.skill_validator import to_json
from skillq.gateway.submit_options import JOB_OPTION_NAMES, SubmitCommand, encode_options


def test_encoded_command_omits_unset_and_local_fields():
    command = SubmitCommand.from_options({"delay": 0, "files": {"a": b"content"}})
    command.job_ids = ["a"]
    assert msgspec.to_builtins(command.drop_local_fields()) == {"priority": 5, "delay_s": 0}


def test_every_option_except_files_is_encoded_for_http():
    options = {
        "priority": 1,
        "delay": timedelta(minutes=1),
        "start_by": datetime(2100, 1, 1, 1, tzinfo=timezone(timedelta(hours=1))),
        "context": {"user": "ann"},
        "webhook": "https://example.com/",
        "files": {"a": b""},
        "idempotency_key": "name-\udcff",
        "content_key": "key",
        "request": "text",
        "rounds": 99,
        "trace": "ABC",
    }
    assert options.keys() == JOB_OPTION_NAMES
    assert encode_options(options) == {
        "priority": 1,
        "delay": 60,
        "start_by": datetime(2100, 1, 1, tzinfo=UTC),
        "context": msgspec.Raw('{"user":"ann"}'),
        "webhook": "https://example.com/",
        "idempotency_key": "name-\\udcff",
        "content_key": "key",
        "request": "text",
        "rounds": 20,
        "trace": "abc",
    }


def test_error_code_of_an_invalid_value_does_not_depend_on_its_text():
    class nested:  # The message quotes this name.
        pass

    with pytest.raises(SkillqError) as raised:
        to_json({"value": nested()}, "input")
    assert raised.value.code == "INVALID_INPUT"
