"""Dates and times of day, as loggers and spreadsheets write them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
from numpy.typing import NDArray

DAY = 86_400
MAX_LENGTH = 60
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
TIME = re.compile(
    r"(?<![\d:+])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d{1,9})?))?(?:\s?([ap])\.?m\b\.?)?"
    r"(?: ?(?:UTC|GMT)?([-+]\d\d):?(\d\d))?",
    re.IGNORECASE,
)
NUMERIC_DATE = re.compile(r"(?<![\d.])(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})(?!\d)")
NAMED_MONTH = re.compile(rf"(?<![a-z])({'|'.join(MONTHS)})[a-z]{{0,6}}", re.IGNORECASE)
NAMED_DATE = re.compile(rf"\d\W{{1,2}}{NAMED_MONTH.pattern}\W|{NAMED_MONTH.pattern}\W{{1,2}}\d", re.IGNORECASE)
COMPACT = re.compile(r"(20\d\d-?\d\d-?\d\d)[-_T ](\d\d)[-.]?(\d\d)[-.]?(\d\d)")  # as in the names of files


def looks_like_time(text: str) -> bool:
    return len(text) < MAX_LENGTH and any(pattern.search(text) for pattern in (TIME, NUMERIC_DATE, COMPACT, NAMED_DATE))


def readings(texts: Sequence[str]) -> list[NDArray[np.float64]]:
    """Return the texts as seconds, once for each way to read them all: 01/02/2026 has the day first or second."""
    ways: list[Callable[[str], float]] = [_iso, lambda text: _dated(text, True), lambda text: _dated(text, False)]
    found = []
    for way in ways:
        with suppress(ValueError, OverflowError):
            found.append(np.array([way(text) for text in texts]))
        if found and way is _iso:
            break
    return found


def times_of_day(texts: Sequence[str]) -> NDArray[np.float64] | None:
    """Return the seconds since midnight, if every text gives a time."""
    matches = [match for text in texts if (match := TIME.search(text))]
    return np.array([_seconds(match) for match in matches]) if len(matches) == len(texts) else None


def _iso(text: str) -> float:
    moment = datetime.fromisoformat("{}T{}{}{}".format(*match.groups()) if (match := COMPACT.fullmatch(text)) else text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _dated(text: str, day_first: bool) -> float:
    time = TIME.search(text)
    rest = text[: time.start()] + " " + text[time.end() :] if time else text
    if name := NAMED_MONTH.search(rest):
        numbers = sorted(re.findall(r"\d+", rest), key=lambda digits: len(digits) > 2)
        day, year, *_ = *map(int, numbers), 2000  # syslog gives no year
        month = MONTHS.index(name[1].lower()) + 1
    elif date := NUMERIC_DATE.search(rest):
        first, second, third = int(date[1]), int(date[3]), int(date[4])
        if len(date[1]) == 4:
            year, month, day = first, second, third
        else:
            year, (day, month) = third, (first, second) if day_first or date[2] == "." else (second, first)
    else:
        raise ValueError(f"no date in {text!r}")
    midnight = datetime(year + 2000 * (year < 100), month, day, tzinfo=UTC).timestamp()
    return midnight + (_seconds(time) if time else 0)


def _seconds(time: re.Match[str]) -> float:
    hours = int(time[1]) % 12 + 12 * (time[4].lower() == "p") if time[4] else int(time[1])
    offset = 3600 * int(time[5]) + 60 * int(time[5][0] + time[6]) if time[5] else 0
    return 3600 * hours + 60 * int(time[2]) + float((time[3] or "0").replace(",", ".")) - offset
