"""An event has the same fields in the text format and in the JSON format."""

import json
import logging

from skillq.log_formatting import JsonFormatter, log_event, log_exception


def test_text_line_quotes_free_text_and_rounds_durations(caplog):
    log_event("error", level=logging.WARNING, job="a%s", runtime_s=1.23456, for_s=30.0, message="x code=FORGED\n")
    assert caplog.messages == ["event=error job=a%s runtime_s=1.235 for_s=30 message='x code=FORGED\\n'"]


def test_json_line_keeps_field_types_and_has_the_traceback(caplog):
    try:
        raise ValueError("cause")
    except ValueError:
        log_exception("tick_failed", slots=2, message="x code=FORGED")
    entry = json.loads(JsonFormatter().format(caplog.records[0]))
    assert list(entry) == ["time", "level", "logger", "event", "slots", "message", "traceback"]
    assert (entry["level"], entry["event"], entry["slots"]) == ("error", "tick_failed", 2)
    assert "ValueError: cause" in entry["traceback"]
