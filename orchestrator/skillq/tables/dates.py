"""Parse a date, with an optional time, for a given order of day, month and year."""

import functools
import re
from datetime import date, datetime, time, timedelta
from typing import Literal

from skillq.tables.amounts import normalize_text

DateOrder = Literal["dmy", "mdy", "ymd"]

_MAX_DATE_LENGTH = 60
_CENTURY_PIVOT = 69  # As in POSIX, 68 is 2068 and 69 is 1969.
# English, German, French, Spanish, Italian, Dutch and Portuguese.
_MONTH_NAMES = [
    "january januar jänner janvier enero gennaio januari janeiro",
    "february februar février fevrier febrero febbraio februari fevereiro",
    "march märz maerz mrz mars marzo maart mrt março",
    "april avril abril aprile",
    "may mai mayo maggio mei maio maj",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août aout agosto augustus",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre decembre diciembre dicembre dezembro",
]
_MONTH_NUMBERS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, len(name))
    if name[:length] != "jui"  # Both juin and juillet.
}
_ISO_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d:\d\d)?", re.ASCII)
_TIME = re.compile(
    r"(?:(?<=\d)T|,? +(?:at +|- +)?|(?<=日))(上午|下午)? ?(\d\d?):(\d\d)(?::(\d\d)(\.\d+)?)?"
    r" ?([AaPp]\.?[Mm]\.?)? ?(Z|[A-Z]{3,4}|(?:UTC|GMT)?[-+]\d\d?(?::?\d\d)?)?$",
    re.ASCII,
)
_SPELLED_TIME = re.compile(r"(?<=\d)[h时時点](\d\d)(?:分(?:(\d\d)秒)?)?$")  # 10h30, 10时30分
_IGNORED_WORDS = re.compile(
    r"^((mon|tue|wed|thu|fri|sat|sun)[a-z]*|mo|di|mi|do|fr|sa|so|[a-z]+tag|mittwoch)\.?,? +"
    r"|(?<=\d)(st|nd|rd|th|er)\b|\b(de|of)\b| *(星期|周)[一二三四五六日天]$"
)
_DATE_PARTS = re.compile(
    r"([0-9]{1,4}|[^\W\d]{3,})[-/., ]*(?<![0-9](?=[0-9]))([0-9]{1,2}|[^\W\d]{3,})[-/., ]*(?<![0-9](?=[0-9]))"
    r"([0-9]{1,4})\.?"
)
_CHINESE_DATE = re.compile(r"([0-9]{4}|[0-9]{2}) ?年 ?([0-9]{1,2}) ?月 ?([0-9]{1,2}) ?[日号]?")
_COMPACT_DATE = re.compile(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:[ T]?(\d\d):?(\d\d):?(\d\d))?", re.ASCII)
_DAY_AND_MONTH = re.compile(r"\d\d?/\d\d?|\d\d?\.\d\d?\.|\d\d?月\d\d?日|\d\d?[- ]([^\W\d]+)|([^\W\d]+) \d\d?")
_SHORT_NUMERIC_DATE = re.compile(r"\d\d?([-/.])\d\d?[-/.]\d\d", re.ASCII)


def parse_date(text: str, order: DateOrder) -> date | str | None:
    """Return a date, a timestamp as text that starts with an ISO date, or None.

    A timestamp keeps its time zone as written, and is unchanged if it is already ISO 8601. `order` applies only to
    numeric dates that do not start with a four-digit year. Those with dots are never read month first.
    """
    if len(text) > _MAX_DATE_LENGTH:
        return None
    if ":" not in text and "h" not in text and text.isascii():
        return _parse_day(text, order)
    try:
        if _ISO_TIMESTAMP.fullmatch(text):
            datetime.fromisoformat(text)
            return text
        text = _SPELLED_TIME.sub(_respell_time, normalize_text(text)).removesuffix(" Uhr")
        time_match = _TIME.search(text)
        if time_match is None:
            return _parse_day(text, order)
        day = _parse_day(text[: time_match.start()], order)
        return day and f"{day} {_format_time(time_match)}"
    except ValueError:
        return None


def parse_compact_date(text: str) -> str | None:
    """Return the ISO form of 20300105 or 20300105091011, or None. Such text may as well be an id."""
    match = _COMPACT_DATE.fullmatch(text)
    if match is None:
        return None
    try:
        day = date(*map(int, match.groups()[:3]))
        return f"{day} {time.fromisoformat(''.join(match.groups()[3:]))}" if match[4] else str(day)
    except ValueError:
        return None


def is_day_and_month(text: str) -> bool:
    """Return whether `text` is a date without a year, as card statements print it."""
    match = _DAY_AND_MONTH.fullmatch(text.lower())
    return match is not None and (match[1] or match[2] or "may") in _MONTH_NUMBERS


def is_month_end(text: str) -> bool:
    """Return whether `text` is the last day of a month, read day first or month first."""
    return any(day == date.max or (day + timedelta(days=1)).day == 1 for day in _list_possible_days(text))


def is_month_start(text: str) -> bool:
    """Return whether `text` is the first day of a month, read both day first and month first."""
    days = _list_possible_days(text)
    return bool(days) and all(day.day == 1 for day in days)


def has_two_digit_year(text: str) -> bool:
    return _SHORT_NUMERIC_DATE.fullmatch(text.partition(" ")[0]) is not None


def resembles_code(text: str) -> bool:
    """Return whether a date could as well be a sort code, such as 20-11-45, or a version, such as 1.2.10."""
    match = _SHORT_NUMERIC_DATE.fullmatch(text)
    return match is not None and (match[1] == "-" or (match[1] == "." and len(text) < len("05.01.30")))


def _list_possible_days(text: str) -> list[date]:
    values = [parse_date(text, "dmy"), parse_date(text, "mdy"), parse_compact_date(text)]
    return [date.fromisoformat(str(value)[:10]) for value in values if value]


def _format_time(match: re.Match[str]) -> str:
    chinese_period, hour_text, minute, second, fraction, period, zone = match.groups("")
    hour = int(hour_text)
    if (period or chinese_period) and hour <= 12:
        is_afternoon = chinese_period == "下午" or period.lower().startswith("p")
        hour = hour % 12 + (12 if is_afternoon else 0)
    return f"{time(hour, int(minute), int(second or 0))}{fraction} {zone}".rstrip()


def _respell_time(match: re.Match[str]) -> str:
    return "".join(f":{part}" for part in match.groups() if part)


@functools.lru_cache(maxsize=4096)
def _parse_day(text: str, order: DateOrder) -> date | None:
    text = _IGNORED_WORDS.sub("", text.lower()).strip()
    if match := _CHINESE_DATE.fullmatch(text):
        return _make_date(*match.groups())
    match = _DATE_PARTS.fullmatch(text)
    if match is None:
        return None
    first, second, third = match.groups()
    if first.isdigit() and second.isdigit() and ("," in text or len({*text.rstrip(".")} & {*"-/."}) != 1):
        return None  # "1 234.50" and "1,23,45" are not dates.
    if not first.isdigit():
        return _make_date(third, first, second)
    if len(first) == 4 or (order == "ymd" and len(third) <= 2 and second.isdigit()):
        return _make_date(first, second, third)
    if order == "mdy" and second.isdigit() and "." not in text:
        return _make_date(third, first, second)
    return _make_date(third, second, first)


def _make_date(year: str, month: str, day: str) -> date | None:
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    try:
        century = 0 if len(year) == 4 else 2000 if int(year) < _CENTURY_PIVOT else 1900
        return date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
    except ValueError:
        return None
