"""CEL's timestamps and durations. They count nanoseconds, which `datetime` cannot."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from fractions import Fraction
from functools import lru_cache
from zoneinfo import ZoneInfo

from skillq.expressions.errors import ExpressionError

SECOND = 10**9
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TIMESTAMP_RANGE = range(-62_135_596_800 * SECOND, 253_402_300_800 * SECOND)
_MAX_DURATION = 315_576_000_001 * SECOND - 1
_NANOSECONDS_BY_UNIT = {"h": 3600 * SECOND, "m": 60 * SECOND, "s": SECOND, "ms": 10**6, "ns": 1}
_NANOSECONDS_BY_UNIT |= dict.fromkeys(("us", "\u00b5s", "\u03bcs"), 1000)
_DURATION_PART = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(h|ms|m|s|[u\u00b5\u03bc]s|ns)"
_UTC_OFFSET = re.compile(r"([+-]?)([01]?[0-9]|2[0-3]):([0-5][0-9])")
_SUB_MICROSECOND_DIGITS = re.compile(r"[.,][0-9]{6}([0-9]{1,3})")


@dataclass(slots=True, order=True)
class Duration:
    nanoseconds: int

    def __post_init__(self) -> None:
        if abs(self.nanoseconds) > _MAX_DURATION:
            raise ExpressionError("a duration must not exceed 10,000 years")

    @staticmethod
    @lru_cache(maxsize=64)
    def from_string(text: str) -> "Duration":
        if len(text) > 100 or not re.fullmatch(f"[+-]?(0|({_DURATION_PART})+)", text):
            raise ExpressionError(f"{text!r:.60} is not a duration such as '36h' or '1m30s'")
        parts = re.findall(_DURATION_PART, text)
        total = sum(int(Fraction(amount) * _NANOSECONDS_BY_UNIT[unit]) for amount, unit in parts)
        return Duration(-total if text[0] == "-" else total)

    def count_units(self, unit: str) -> int:
        """Return the number of whole units, truncated towards zero."""
        count = abs(self.nanoseconds) // _NANOSECONDS_BY_UNIT[unit]
        return -count if self.nanoseconds < 0 else count

    def __str__(self) -> str:
        seconds, fraction = divmod(abs(self.nanoseconds), SECOND)
        return f"{'-' if self.nanoseconds < 0 else ''}{seconds}{_format_fraction(fraction)}s"


@dataclass(slots=True, order=True)
class Timestamp:
    nanoseconds: int
    """Since the Unix epoch."""

    def __post_init__(self) -> None:
        if self.nanoseconds not in _TIMESTAMP_RANGE:
            raise ExpressionError("a timestamp must be in the years 1 to 9999")

    @classmethod
    def from_datetime(cls, moment: datetime, extra_nanoseconds: int = 0) -> "Timestamp":
        """A naive `moment` is in UTC."""
        elapsed = (moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH
        return cls((elapsed.days * 86_400 + elapsed.seconds) * SECOND + elapsed.microseconds * 1000 + extra_nanoseconds)

    @classmethod
    def from_seconds(cls, seconds: float) -> "Timestamp":
        return cls.from_datetime(datetime.fromtimestamp(seconds, UTC))

    @classmethod
    def from_string(cls, text: str) -> "Timestamp":
        digits = _SUB_MICROSECOND_DIGITS.search(text)
        return cls.from_datetime(datetime.fromisoformat(text), int(digits[1].ljust(3, "0")) if digits else 0)

    def to_datetime(self, zone: str | None = None) -> datetime:
        """`zone` is a name such as `Europe/Paris`, or an offset such as `+02:00`."""
        moment = _EPOCH + timedelta(microseconds=self.nanoseconds // 1000)
        return moment if zone is None else moment.astimezone(_parse_zone(zone))

    def __str__(self) -> str:
        return f"{self.to_datetime().isoformat()[:19]}{_format_fraction(self.nanoseconds % SECOND)}Z"


def _format_fraction(nanoseconds: int) -> str:
    return f".{nanoseconds:09}".rstrip("0") if nanoseconds else ""


def _parse_zone(zone: str) -> tzinfo:
    if match := _UTC_OFFSET.fullmatch(zone):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3]))
        return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(zone)
    except (LookupError, ValueError, OSError):
        raise ExpressionError(f"{zone!r:.60} is not a time zone such as 'Europe/Paris' or '+02:00'") from None
