"""Parse the values in a log: numbers in any locale's notation, and dates and times.

What a number such as `1,250` means can only be decided once the whole log is read, which `NotationTracker` does.
"""

import re
from array import array
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs.keys import split_words, step_rank
from whyrl.files.numbers import to_number

DAY = 86_400
MAX_TIME_LENGTH = 60
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
TIME = re.compile(
    r"(?<![\d:+])(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d{1,9})?))?(?:\s?([ap])\.?m\b\.?)?"
    r"(?: ?(?:UTC|GMT)?([-+]\d\d):?(\d\d))?",
    re.IGNORECASE,
)
NUMERIC_DATE = re.compile(r"(?<![\d.])(\d{1,4})([-/.]) ?(\d{1,2})\2 ?(\d{1,4})(?!\d)")
NAMED_MONTH = re.compile(rf"(?<![a-z])({'|'.join(MONTHS)})[a-z]{{0,6}}", re.IGNORECASE)
NAMED_DATE = re.compile(rf"\d\W{{1,2}}{NAMED_MONTH.pattern}\W|{NAMED_MONTH.pattern}\W{{1,2}}\d", re.IGNORECASE)
COMPACT_TIME = re.compile(r"(20\d\d-?\d\d-?\d\d)[-_T ](\d\d)[-.]?(\d\d)[-.]?(\d\d)")  # as in the names of files

MAX_NUMBER_LENGTH = 40
SCALES = {"k": 1e3, "K": 1e3, "M": 1e6}
COUNTER_SCALES = SCALES | {"m": 1e6, "b": 1e9, "B": 1e9, "G": 1e9}  # elsewhere `5m` may be minutes, and `5B` bytes
SUFFIXED = re.compile(r"([-+]?\d+)(?:[.,](\d+))? ?([A-Za-z])")
COMMA_AND_THREE = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
POINT_AND_THREE = re.compile(r"[1-9]\d{0,2}\.\d{3}")
DECIMAL_COMMA = re.compile(r"[^,]*\d,\d+(?:[eE][-+]?\d+)? ?%?")
OF_TOTAL = re.compile(r"(\d[^/]*?) ?(?:/| of ) ?\d[\d.,' ]*[A-Za-z]?")


@dataclass(frozen=True)
class Column:
    """The numbers under one key of a log, with the row that each came from."""

    rows: NDArray[np.int64]  # [points], increasing
    values: NDArray[np.float64]  # [points]

    def where(self, keep: NDArray[np.bool_]) -> "Column":
        return Column(self.rows[keep], self.values[keep])

    def reordered(self, positions: NDArray[np.int64]) -> "Column":
        """Return the column after each row `n` of the log has moved to `positions[n]`."""
        order = np.argsort(positions[self.rows], kind="stable")
        return Column(positions[self.rows][order], self.values[order])


Columns = dict[str, Column]


def select_rows(columns: Columns, keep: NDArray[np.bool_]) -> Columns:
    """Keep the rows of the log that the mask `keep` selects, and drop the columns that this leaves empty."""
    return {key: kept for key, column in columns.items() if len((kept := column.where(keep[column.rows])).rows)}


def looks_like_time(text: str) -> bool:
    patterns = (TIME, NUMERIC_DATE, COMPACT_TIME, NAMED_DATE)
    return len(text) < MAX_TIME_LENGTH and any(pattern.search(text) for pattern in patterns)


def parse_dates(texts: Sequence[str]) -> list[NDArray[np.float64]]:
    """Return the texts as Unix times, once for each way to read them all: 01/02/2026 has the day first or second."""
    with suppress(ValueError, OverflowError):
        return [np.array([_parse_iso(text) for text in texts])]
    readings = []
    for day_first in (True, False):
        with suppress(ValueError, OverflowError):
            readings.append(np.array([_parse_date(text, day_first) for text in texts]))
    return readings


def parse_times_of_day(texts: Sequence[str]) -> NDArray[np.float64] | None:
    """Return the seconds since midnight, if every text gives a time."""
    matches = [match for text in texts if (match := TIME.search(text))]
    return np.array([_seconds_since_midnight(match) for match in matches]) if len(matches) == len(texts) else None


def _parse_iso(text: str) -> float:
    compact = COMPACT_TIME.fullmatch(text)
    moment = datetime.fromisoformat("{}T{}{}{}".format(*compact.groups()) if compact else text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _parse_date(text: str, day_first: bool) -> float:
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
    return midnight + (_seconds_since_midnight(time) if time else 0)


def _seconds_since_midnight(time: re.Match[str]) -> float:
    hours = int(time[1]) % 12 + 12 * (time[4].lower() == "p") if time[4] else int(time[1])
    offset = 3600 * int(time[5]) + 60 * int(time[5][0] + time[6]) if time[5] else 0
    return 3600 * hours + 60 * int(time[2]) + float((time[3] or "0").replace(",", ".")) - offset


class NumberStyle(Enum):
    DECIMAL_COMMA = auto()  # 0,5
    GROUPING_COMMA = auto()  # 1,234.5, or a counter's 1,234
    AMBIGUOUS_COMMA = auto()  # 1,234
    DECIMAL_POINT = auto()  # a counter's 0.000 or 1000.000
    AMBIGUOUS_POINT = auto()  # a counter's 1.000
    ROUNDED = auto()  # 1.2k


class FormattedNumber(float):
    """A number that remembers how it was written. If it has two readings, its value is the smaller one."""

    style: NumberStyle
    precision: float  # what its last digit is worth


def is_counter(key: str) -> bool:
    """Return whether the key counts steps in whole numbers. An epoch may be fractional, so it does not qualify."""
    return step_rank(key) is not None and "epoch" not in split_words(key)


def parse_number(key: str, text: str) -> float | None:
    """Return the number that is written under `key`, or None."""
    if not 0 < len(text := text.strip()) < MAX_NUMBER_LENGTH:
        return None
    if step_rank(key):
        text = (match[1] if (match := OF_TOTAL.fullmatch(text)) else text).lstrip("#").replace("_", "")
    is_count = is_counter(key)
    if text[-1:].isalpha() and (match := SUFFIXED.fullmatch(text)):
        if not (scale := (COUNTER_SCALES if is_count else SCALES).get(match[3])):
            return None
        precision = scale / 10 ** len(match[2] or "")
        return _formatted(round(int(match[1] + (match[2] or "")) * precision, 6), NumberStyle.ROUNDED, precision)
    if "," in text and COMMA_AND_THREE.fullmatch(text):
        if is_count:
            return _formatted(float(text.replace(",", "")), NumberStyle.GROUPING_COMMA)
        return _formatted(float(text.replace(",", ".")), NumberStyle.AMBIGUOUS_COMMA)
    if (number := to_number(text)) is None:
        return None
    if "," in text:
        style = NumberStyle.DECIMAL_COMMA if DECIMAL_COMMA.fullmatch(text) else NumberStyle.GROUPING_COMMA
        return _formatted(number, style)
    if is_count and text[-4:-3] == "." and text.count(".") == 1:
        style = NumberStyle.AMBIGUOUS_POINT if POINT_AND_THREE.fullmatch(text) else NumberStyle.DECIMAL_POINT
        return _formatted(number, style)
    return number


def _formatted(value: float, style: NumberStyle, precision: float = 0.0) -> FormattedNumber:
    number = FormattedNumber(value)
    number.style, number.precision = style, precision
    return number


@dataclass
class ResolvedColumns:
    """A log's columns after the meaning of their commas and points has been decided."""

    columns: Columns
    assumptions: dict[str, str] = field(default_factory=dict)  # by key, a note on the reading that was chosen
    ambiguous: dict[str, str] = field(default_factory=dict)  # by key, a value of a column that was left out


@dataclass
class NotationTracker:
    """Records the style in which each number was written, to resolve values such as `1,250` at the end."""

    _rows: dict[str, dict[NumberStyle, "array[int]"]] = field(default_factory=lambda: defaultdict(dict))
    _precision: dict[str, float] = field(default_factory=dict)

    def record(self, key: str, row: int, number: FormattedNumber) -> None:
        self._rows[key].setdefault(number.style, array("q")).append(row)
        if number.precision:
            self._precision[key] = min(number.precision, self._precision.get(key, np.inf))

    def resolve(self, columns: Columns) -> ResolvedColumns:
        """Decide what ambiguous numbers mean, from their own column first and then from the other columns."""
        resolved = ResolvedColumns(dict(columns))
        if not self._rows:
            return resolved
        marks = {key: self._decimal_mark(key, column) for key, column in columns.items()}
        log_mark = next((mark for mark in ",." if mark in marks.values()), "")
        for key, column in columns.items():
            styles, mark = self._rows.get(key, {}), marks[key] or log_mark
            if NumberStyle.AMBIGUOUS_COMMA in styles:
                is_ambiguous = self._has_style(key, column, NumberStyle.AMBIGUOUS_COMMA)
                if not mark:
                    del resolved.columns[key]
                    resolved.ambiguous[key] = f"{column.values[is_ambiguous][0]:.3f}".replace(".", ",")
                elif mark == ".":
                    resolved.columns[key] = _times_thousand(column, is_ambiguous)
            elif NumberStyle.AMBIGUOUS_POINT in styles:
                is_ambiguous = self._has_style(key, column, NumberStyle.AMBIGUOUS_POINT)
                if mark == ",":
                    resolved.columns[key] = _times_thousand(column, is_ambiguous)
                elif not mark:
                    first = column.values[is_ambiguous][0]
                    resolved.assumptions[key] = (
                        f"`{key}` {first:.3f} may be {first:.0f} or {first * 1000:.0f}, and is read as {first:.0f}. "
                        "If its points group thousands, remove them."
                    )
            elif NumberStyle.ROUNDED in styles and is_counter(key) and (exact := self._undo_rounding(key, column)):
                resolved.columns[key] = exact
                resolved.assumptions[key] = f"`{key}` is rounded, so its rows are spaced as evenly as its first ones."
            elif log_mark == "," and not styles and _has_grouping_points(column.values):
                resolved.columns[key] = _times_thousand(column, column.values < 100)
        return resolved

    def _has_style(self, key: str, column: Column, *styles: NumberStyle) -> NDArray[np.bool_]:
        rows = [row for style in styles for row in self._rows.get(key, {}).get(style, ())]
        return np.isin(column.rows, rows)

    def _decimal_mark(self, key: str, column: Column) -> str:
        """Return the decimal mark that this column alone proves, or an empty string."""
        styles = self._rows.get(key, {})
        if NumberStyle.DECIMAL_COMMA in styles:
            return ","
        if NumberStyle.GROUPING_COMMA in styles or NumberStyle.DECIMAL_POINT in styles:
            return "."
        unambiguous = column.values[~self._has_style(key, column, *styles) & np.isfinite(column.values)]
        if NumberStyle.AMBIGUOUS_POINT in styles:  # 950 stands beside 1.000, or 1.050 is no whole number
            return "," if len(unambiguous) or np.any(column.values % 1 > 0) else ""
        is_fractional = np.any(unambiguous % 1) and not _has_grouping_points(unambiguous)
        has_hundreds = NumberStyle.AMBIGUOUS_COMMA in styles and np.any(np.abs(unambiguous) >= 100)
        return "." if is_fractional or has_hundreds else ""

    def _undo_rounding(self, key: str, column: Column) -> Column | None:
        """Restore steps such as 980, 990, 1.0k, 1.0k to 980 to 1010, if even spacing fits every row."""
        moves, rounded = np.diff(column.values), self._has_style(key, column, NumberStyle.ROUNDED)
        if not np.any((moves == 0) & rounded[1:]):
            return None
        exact = np.flatnonzero(~rounded)
        if len(exact) < 2 or not (interval := moves[exact[0]]):
            return None
        even = column.values[exact[0]] + interval * (np.arange(len(column.rows)) - exact[0])
        # A fixed number of significant digits makes the last digit worth more as the steps grow.
        tolerance = np.where(rounded, np.maximum(self._precision[key], column.values / 10), 0.5)
        return Column(column.rows, even) if np.all(np.abs(even - column.values) < tolerance) else None


def _times_thousand(column: Column, where: NDArray[np.bool_]) -> Column:
    return Column(column.rows, np.where(where, np.round(column.values * 1000), column.values))


def _has_grouping_points(values: NDArray[np.float64]) -> bool:
    """Return whether the values are like 950, 1.024, 980: hundreds beside small numbers with three decimals."""
    small, large = values[values < 100], values[values >= 100]
    are_hundreds = len(large) > 0 and np.all(large < 1000) and not np.any(large % 1)
    return bool(are_hundreds and np.all(small >= 1) and np.any(small % 1) and np.array_equal(small, small.round(3)))
