"""Dates and times as people and satellites write them into names."""

import calendar
import re
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

COUNTER_LIMIT = 100_000
"""A time below this is taken for a counter, such as a heart's phase."""
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_YEAR = r"(?:1[89]|2[0-2])\d\d"
_ZONE = r"(?:Z|[+-]\d\d:\d\d|\+\d{4})?"
_MINUTES = r"[-:_h]?\d\d(?:[-:_m]?\d\d(?:\.\d+)?)?"
_DAY = rf"{_YEAR}(?:[-_.]\d\d?[-_.]\d\d?|\d{{4}})"
_NAMED_DAY = rf"\d\d?[-_ ]?(?i:{'|'.join(_MONTHS)})[-_ ]?{_YEAR}"
_CLOCK = rf"(?:T?\d\d(?:{_MINUTES})?{_ZONE}|(?:[-_ ]\d\d(?:{_MINUTES})?{_ZONE})??)"
_DAY_OF_YEAR = rf"A?{_YEAR}[-_.]?\d{{3}}(?:T\d{{6}})?"
DATE = rf"(?<!\d)(?:{_DAY}{_CLOCK}|{_NAMED_DAY}|{_DAY_OF_YEAR}|{_YEAR}(?:[-_.]?\d\d)?)(?!\d)"
"""A regular expression for all the spellings. It has no group."""
_UNIX_DIGITS = {9: 1, 10: 1, 12: 1000, 13: 1000}
"""By a timestamp's number of digits, what to divide it by to get seconds."""


def parse_times(texts: Collection[str]) -> dict[str, int]:
    """Return the Unix seconds of some dates, which are in UTC unless they say otherwise.

    Small numbers that are not all years are counters, and keep their values. If a text cannot be
    read, a `ValueError` is raised with that text as its argument.
    """
    dates = {text: _seconds(text) for text in texts}
    if None not in dates.values():
        return {text: seconds for text, seconds in dates.items() if seconds is not None}
    if all(text.isdecimal() for text in texts):
        if all(int(text) < COUNTER_LIMIT for text in texts):
            return {text: int(text) for text in texts}
        if all(len(text) in _UNIX_DIGITS for text in texts):
            return {text: int(text) // _UNIX_DIGITS[len(text)] for text in texts}
    raise ValueError(next(text for text, seconds in dates.items() if seconds is None))


def _seconds(text: str) -> int | None:
    try:
        return calendar.timegm(_parsed(text).utctimetuple()) if re.fullmatch(DATE, text) else None
    except ValueError:
        return None


def _parsed(text: str) -> datetime:
    if re.fullmatch(_NAMED_DAY, text):
        day, month, year = re.findall(r"\d+|[a-z]+", text.lower())
        return datetime(int(year), _MONTHS.index(month) + 1, int(day), tzinfo=UTC)
    if whole_day := re.fullmatch(rf"({_DAY})(.*?)({_ZONE})", text):
        day, clock, zone = whole_day.groups()
        day = "".join(number.zfill(2) for number in re.findall(r"\d+", day))
        clock = re.sub(r"\.\d+|\D", "", clock) or "00"
        return datetime.fromisoformat(f"{day}T{clock}{zone or 'Z'}")
    day, _, clock = text.partition("T")
    digits = re.sub(r"\D", "", day)
    year, rest = int(digits[:4]), digits[4:]
    if len(rest) < 3:
        return datetime(year, int(rest or 1), 1, tzinfo=UTC)
    if not 1 <= int(rest) <= 365 + calendar.isleap(year):
        raise ValueError(text)
    new_year = datetime.fromisoformat(f"{year}0101T{clock or '00'}Z")
    return new_year + timedelta(int(rest) - 1)
