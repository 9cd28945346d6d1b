"""Numbers with decimal commas, grouped digits or suffixes. What `1,250` means is settled once the whole log is read."""

import re
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs.column import Column
from whyrl.doctor.logs.key_heuristics import step_rank, words
from whyrl.files.numbers import to_number

MAX_LENGTH = 40
SCALES = {"k": 1e3, "K": 1e3, "M": 1e6}
COUNTER_SCALES = SCALES | {"m": 1e6, "b": 1e9, "B": 1e9, "G": 1e9}  # elsewhere `5m` may be minutes, and `5B` bytes
SUFFIXED = re.compile(r"([-+]?\d+)(?:[.,](\d+))? ?([A-Za-z])")
COMMA_AND_THREE = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
POINT_AND_THREE = re.compile(r"[1-9]\d{0,2}\.\d{3}")
DECIMAL_COMMA = re.compile(r"[^,]*\d,\d+(?:[eE][-+]?\d+)? ?%?")
OF_TOTAL = re.compile(r"(\d[^/]*?) ?(?:/| of ) ?\d[\d.,' ]*[A-Za-z]?")


class Style(Enum):
    DECIMAL_COMMA = auto()  # 0,5
    GROUPING_COMMA = auto()  # 1,234.5, or a counter's 1,234
    EITHER_COMMA = auto()  # 1,234
    DECIMAL_POINT = auto()  # a counter's 0.000 or 1000.000
    EITHER_POINT = auto()  # a counter's 1.000
    ROUNDED = auto()  # 1.2k


class Written(float):
    """A number whose spelling matters. Where it has two readings, this is the smaller one."""

    style: Style
    precision: float  # what its last digit is worth


def is_counter(key: str) -> bool:
    """Whether the key holds whole numbers only. An epoch may be fractional."""
    return step_rank(key) is not None and "epoch" not in words(key)


def parse_number(key: str, text: str) -> float | None:
    """Return the number that is written under `key`, or None."""
    if not 0 < len(text := text.strip()) < MAX_LENGTH:
        return None
    if step_rank(key):
        text = (match[1] if (match := OF_TOTAL.fullmatch(text)) else text).lstrip("#").replace("_", "")
    counts = is_counter(key)
    if text[-1:].isalpha() and (match := SUFFIXED.fullmatch(text)):
        if not (scale := (COUNTER_SCALES if counts else SCALES).get(match[3])):
            return None
        precision = scale / 10 ** len(match[2] or "")
        return _written(round(int(match[1] + (match[2] or "")) * precision, 6), Style.ROUNDED, precision)
    if "," in text and COMMA_AND_THREE.fullmatch(text):
        if counts:
            return _written(float(text.replace(",", "")), Style.GROUPING_COMMA)
        return _written(float(text.replace(",", ".")), Style.EITHER_COMMA)
    if (number := to_number(text)) is None:
        return None
    if "," in text:
        return _written(number, Style.DECIMAL_COMMA if DECIMAL_COMMA.fullmatch(text) else Style.GROUPING_COMMA)
    if counts and text[-4:-3] == "." and text.count(".") == 1:
        return _written(number, Style.EITHER_POINT if POINT_AND_THREE.fullmatch(text) else Style.DECIMAL_POINT)
    return number


def _written(value: float, style: Style, precision: float = 0.0) -> Written:
    number = Written(value)
    number.style, number.precision = style, precision
    return number


@dataclass
class Settled:
    columns: dict[str, Column]
    assumed: dict[str, str] = field(default_factory=dict)  # by key, a note on the reading that was chosen
    ambiguous: dict[str, str] = field(default_factory=dict)  # by key, a value of a column that was left out


@dataclass
class Notation:
    """The rows in which each key was written in each style."""

    _rows: dict[str, dict[Style, "array[int]"]] = field(default_factory=lambda: defaultdict(dict))
    _precision: dict[str, float] = field(default_factory=dict)

    def see(self, key: str, row: int, number: Written) -> None:
        self._rows[key].setdefault(number.style, array("q")).append(row)
        if number.precision:
            self._precision[key] = min(number.precision, self._precision.get(key, np.inf))

    def settle(self, columns: dict[str, Column]) -> Settled:
        """A column's own numbers decide first, and then those of the other columns."""
        settled = Settled(dict(columns))
        if not self._rows:
            return settled
        marks = {key: self._decimal_mark(key, column) for key, column in columns.items()}
        usual = next((mark for mark in ",." if mark in marks.values()), "")
        for key, column in columns.items():
            styles, mark = self._rows.get(key, {}), marks[key] or usual
            if Style.EITHER_COMMA in styles:
                doubtful = self._where(key, column, Style.EITHER_COMMA)
                if not mark:
                    settled.ambiguous[key] = f"{settled.columns.pop(key).values[doubtful][0]:.3f}".replace(".", ",")
                elif mark == ".":
                    settled.columns[key] = _thousands(column, doubtful)
            elif Style.EITHER_POINT in styles:
                doubtful = self._where(key, column, Style.EITHER_POINT)
                if mark == ",":
                    settled.columns[key] = _thousands(column, doubtful)
                elif not mark:
                    first = column.values[doubtful][0]
                    settled.assumed[key] = (
                        f"`{key}` {first:.3f} may be {first:.0f} or {first * 1000:.0f}, and is read as {first:.0f}. "
                        "If its points group thousands, remove them."
                    )
            elif Style.ROUNDED in styles and is_counter(key) and (exact := self._unrounded(key, column)):
                settled.columns[key] = exact
                settled.assumed[key] = f"`{key}` is rounded, so its rows are spaced as evenly as its first ones."
            elif usual == "," and not styles and _has_grouping_points(column.values):
                settled.columns[key] = _thousands(column, column.values < 100)
        return settled

    def _where(self, key: str, column: Column, *styles: Style) -> NDArray[np.bool_]:
        rows = [row for style in styles for row in self._rows.get(key, {}).get(style, ())]
        return np.isin(column.rows, rows)

    def _decimal_mark(self, key: str, column: Column) -> str:
        """The mark that this column alone proves, or an empty string."""
        styles = self._rows.get(key, {})
        if Style.DECIMAL_COMMA in styles:
            return ","
        if Style.GROUPING_COMMA in styles or Style.DECIMAL_POINT in styles:
            return "."
        sure = column.values[~self._where(key, column, *styles) & np.isfinite(column.values)]
        if Style.EITHER_POINT in styles:  # 950 stands beside 1.000, or 1.050 is no whole number
            return "," if len(sure) or np.any(column.values % 1 > 0) else ""
        is_fractional = np.any(sure % 1) and not _has_grouping_points(sure)
        return "." if is_fractional or (Style.EITHER_COMMA in styles and np.any(np.abs(sure) >= 100)) else ""

    def _unrounded(self, key: str, column: Column) -> Column | None:
        """Steps 980, 990, 1.0k, 1.0k are 980 to 1010, if even spacing agrees with every row."""
        moves, rounded = np.diff(column.values), self._where(key, column, Style.ROUNDED)
        if not np.any((moves == 0) & rounded[1:]):
            return None
        exact = np.flatnonzero(~rounded)
        if len(exact) < 2 or not (interval := moves[exact[0]]):
            return None
        even = column.values[exact[0]] + interval * (np.arange(len(column.rows)) - exact[0])
        # A fixed number of significant digits makes the last digit worth more as the steps grow.
        room = np.where(rounded, np.maximum(self._precision[key], column.values / 10), 0.5)
        return Column(column.rows, even) if np.all(np.abs(even - column.values) < room) else None


def _thousands(column: Column, where: NDArray[np.bool_]) -> Column:
    return Column(column.rows, np.where(where, np.round(column.values * 1000), column.values))


def _has_grouping_points(values: NDArray[np.float64]) -> bool:
    """Whether the values are like 950, 1.024, 980: whole hundreds beside small numbers with three decimals."""
    small, large = values[values < 100], values[values >= 100]
    are_hundreds = len(large) > 0 and np.all(large < 1000) and not np.any(large % 1)
    return bool(are_hundreds and np.all(small >= 1) and np.any(small % 1) and np.array_equal(small, small.round(3)))
