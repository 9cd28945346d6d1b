"""Put a log's rows in the order in which they happened, if the file has them newest first or sorted otherwise."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs import clock
from whyrl.doctor.logs.column import Column
from whyrl.doctor.logs.key_heuristics import words
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.steps import steps_of_rows
from whyrl.errors import InputError

Values = NDArray[np.float64]

CLOCK_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "created", "wall", "walltime", "unix", "t"})
# These only grow, although one such as `time` may also be how long a step took.
GROWING_WORDS = CLOCK_WORDS | {"elapsed", "runtime", "epoch", "index", "idx", "row", "id", "unnamed", "column"}
COUNTDOWN_WORDS = frozenset({"eta", "remaining", "left", "step", "per"})
FIRST_UNIX_TIME = 1e9  # in 2001
SPREADSHEET_DAYS = (40_000, 60_000)  # from 2009 to 2064
FEWEST_ROWS = 5  # from which a column that falls throughout is no accident


@dataclass(frozen=True)
class Order:
    places: NDArray[np.int64] | None = None  # [rows], where each row belongs; None if it is there already
    note: str = ""


def order_of(log: RawLog, columns: Mapping[str, Column], counter: str | None, anchor: Column) -> Order:
    """The steps tell the order. Where there are none, or they are shuffled and repeat, the times do."""
    if counter is not None:
        moves = np.diff(columns[counter].values[np.isin(columns[counter].rows, anchor.rows)])
        back, forth = np.sum(moves < 0), np.sum(moves > 0)
        if back > 3 * forth:
            return _reversed(log, counter)
        if back <= max(len(moves) / 4, 2) or back < forth / 2 or _counts_within_epochs(columns, counter):
            return Order()
        at = steps_of_rows(columns, counter, anchor, log.size).astype(float)
        dated = next(_dates(log, columns, anchor), None)
        ties = _of_every_row(dated[1], log.size) if dated else np.zeros(log.size)
        return Order(
            np.argsort(np.lexsort((ties, at))), f"The rows are not in order, so they are sorted by `{counter}`."
        )
    for key, times in _dates(log, columns, anchor):
        return _by_date(log, key, times)
    for key, times in _times_of_day(log, anchor):
        return _by_time_of_day(log, key, times)
    for key, column in columns.items():
        if _is_named(key, GROWING_WORDS) and _falls_throughout(key, column.values):
            return _reversed(log, key)
    if key := next((key for key in log.texts if _is_clock(log, key, anchor)), ""):
        return Order(note=f"The times in `{key}` cannot be read, so the first row is taken to be the oldest.")
    return Order()


def _is_clock(log: RawLog, key: str, anchor: Column) -> bool:
    return _is_named(key, CLOCK_WORDS - {"time", "t"}) and len(log.texts[key]) >= len(anchor.rows) / 2


def _counts_within_epochs(columns: Mapping[str, Column], counter: str) -> bool:
    epochs = (column.values for key, column in columns.items() if words(key)[-1:] == ("epoch",) and key != counter)
    return any(values[-1] > values[0] and np.all(np.diff(values) >= 0) for values in epochs)


def _is_named(key: str, wanted: frozenset[str]) -> bool:
    return not wanted.isdisjoint(words(key)) and COUNTDOWN_WORDS.isdisjoint(words(key))


def _falls_throughout(key: str, values: Values) -> bool:
    """A count from the start falls to a small part of its first value, which the time of one step does not."""
    moves = np.diff(values)
    falls = np.all(moves <= 0) if "epoch" in words(key) else np.all(moves < 0)
    return bool(len(values) >= FEWEST_ROWS and falls and 0 <= values[-1] < values[0] / 3)


def _reversed(log: RawLog, key: str) -> Order:
    return Order(np.arange(log.size)[::-1], f"Going by `{key}`, the rows are newest first, so they are read backwards.")


def _written_times(log: RawLog, anchor: Column) -> Iterator[tuple[str, NDArray[np.int64], list[str]]]:
    """Each column of times beside the anchor. A date and a time of day in two columns come first, as one."""
    found = {}
    for key, texts in log.times.items():
        rows = [row for row in anchor.rows.tolist() if row in texts]
        if len(rows) > len(anchor.rows) / 2 and COUNTDOWN_WORDS.isdisjoint(words(key)):
            found[key] = {row: texts[row] for row in rows}
    dates = [key for key, texts in found.items() if not clock.TIME.search(next(iter(texts.values())))]
    times = [key for key in found if key not in dates]
    if dates and times and found[dates[0]].keys() == found[times[0]].keys():
        both = {row: f"{date} {found[times[0]][row]}" for row, date in found[dates[0]].items()}
        found = {f"{dates[0]}` and `{times[0]}": both} | found
    for key, texts in found.items():
        if len(set(texts.values())) > 1:
            yield key, np.array(list(texts), dtype=np.int64), list(texts.values())


def _dates(log: RawLog, columns: Mapping[str, Column], anchor: Column) -> Iterator[tuple[str, Column]]:
    for key, rows, texts in _written_times(log, anchor):
        if readings := clock.readings(texts):
            yield key, Column(rows, _one_reading(readings, texts, f"{log.path}: the dates in `{key}`"))
    for key, column in columns.items():
        values = column.values
        are_days = np.all((SPREADSHEET_DAYS[0] < values) & (values < SPREADSHEET_DAYS[1])) and np.ptp(values) < 400
        is_date = _is_named(key, CLOCK_WORDS) and (np.all(values > FIRST_UNIX_TIME) or are_days)
        if is_date and len(values) > len(anchor.rows) / 2 and np.ptp(values) > 0:
            yield key, column.where(np.isin(column.rows, anchor.rows) | (len(values) < len(anchor.rows)))


def _one_reading(readings: list[Values], texts: list[str], subject: str) -> Values:
    """Where the day may come first or second, take the reading under which the file is in order."""
    in_order = [times for times in readings if np.all(np.diff(times) >= 0) or np.all(np.diff(times) <= 0)] or readings
    first, last = (np.argsort(times, kind="stable") for times in (in_order[0], in_order[-1]))
    if not np.array_equal(first, last):
        example = texts[first[first != last][0]]
        raise InputError(
            f"{subject}, such as {example!r}, may have the day or the month first, and the order of the rows depends "
            "on which. Write them as 2026-03-01, or add a column of steps."
        )
    return in_order[0]


def _by_date(log: RawLog, key: str, times: Column) -> Order:
    moves = np.diff(times.values)
    back = np.flatnonzero(moves < 0)
    # A single return to a time within the log is the end of daylight saving time.
    if not len(back) or (len(back) == 1 and times.values[back[0] + 1] > times.values[0] and -moves[back[0]] <= 3600):
        return Order()
    if np.all(moves <= 0):
        return _reversed(log, key)
    ties = np.arange(log.size) * (-1 if len(back) > np.sum(moves > 0) else 1)
    places = np.argsort(np.lexsort((ties, _of_every_row(times, log.size))))
    return Order(places, f"The rows are not in order, so they are sorted by `{key}`.")


def _times_of_day(log: RawLog, anchor: Column) -> Iterator[tuple[str, Column]]:
    for key, rows, texts in _written_times(log, anchor):
        if (seconds := clock.times_of_day(texts)) is not None:
            yield key, Column(rows, seconds)


def _by_time_of_day(log: RawLog, key: str, times: Column) -> Order:
    """With no date, each move is taken to be the shorter way round the clock."""
    moves = (np.diff(times.values) + clock.DAY / 2) % clock.DAY - clock.DAY / 2
    back, forth = np.sum(moves < 0), np.sum(moves > 0)
    if back > 9 * forth:
        return _reversed(log, key)
    # Below an hour these are rather the times that the steps took.
    if 9 * back < forth or not back or times.values.max() < 3600 or "duration" in key.lower():
        return Order()
    if np.ptp(times.values) < clock.DAY / 2 and len(np.unique(times.values)) == len(times.values):
        return _by_date(log, key, times)
    return Order(note=f"`{key}` is not in order and gives no date, so the rows are read as they stand.")


def _of_every_row(times: Column, size: int) -> Values:
    """A row that has no time takes that of the row before it."""
    return times.values[np.maximum(np.searchsorted(times.rows, np.arange(size), side="right") - 1, 0)]
