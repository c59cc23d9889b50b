"""Computes the firing times of cron expressions, and normalizes time zone names."""

import functools
from datetime import UTC, datetime
from importlib import resources
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from skillq.errors import SkillqError, format_suggestion

_FIELD_COUNT_WITH_SECONDS = 6
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def compute_next_firing(cron: str, timezone: str, after_s: float, *, is_new: bool = False) -> int:
    """Return the first time after `after_s` that matches `cron` in `timezone`, in seconds since the epoch.

    A fixed time of day that occurs twice, when daylight saving time ends, fires at its first occurrence only.
    With `is_new`, the schedule did not exist at the first occurrence, so it fires at the second.
    """
    fields = _SHORTHANDS.get(cron.strip().lower(), cron).split()
    try:
        # CronSim recognizes a fixed time of day only in five fields, so the field for seconds is applied here.
        seconds = [0]
        start_s = after_s
        if len(fields) == _FIELD_COUNT_WITH_SECONDS:
            seconds = sorted(CronSim(f"{fields.pop(0)} * * * * *", datetime.fromtimestamp(0, UTC)).seconds)
            start_s -= 60  # The current minute may have a firing left.
        # For a fixed time of day, CronSim always yields the first occurrence, even if that has passed.
        for minute in CronSim(" ".join(fields), datetime.fromtimestamp(start_s, ZoneInfo(timezone))):
            minute_s = int(minute.timestamp())
            if is_new and minute_s <= start_s:
                minute_s = int(minute.replace(fold=1).timestamp())
            if minute_s + seconds[-1] > after_s:
                return next(minute_s + second for second in seconds if minute_s + second > after_s)
        reason = "No date matches it"
    except (CronSimError, ValueError) as error:
        reason = str(error)
    message = f'"{cron}" is not a usable cron expression. {reason}. An example: "0 9 * * mon-fri".'
    raise SkillqError("INVALID_INPUT", message)


def normalize_timezone(timezone: str) -> str:
    """Return the IANA spelling of `timezone`, which may differ in case or have spaces for underscores."""
    names = _load_timezone_names()
    if name := names.get(timezone.strip().lower().replace(" ", "_")):
        return name
    hint = format_suggestion(timezone, names.values())
    raise SkillqError("INVALID_INPUT", f'"{timezone:.200}" is not a time zone.{hint}')


@functools.cache
def _load_timezone_names() -> dict[str, str]:
    """Read tzdata's list, which is the same on every host. `zoneinfo.available_timezones` opens each zone file."""
    return {name.lower(): name for name in resources.files("tzdata").joinpath("zones").read_text("ascii").split()}
