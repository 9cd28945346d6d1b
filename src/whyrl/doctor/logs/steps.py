"""Find the step of each row, put the rows in the order in which they were logged, and reduce them to one per step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs.keys import counts_steps_of_samples, split_words, step_rank
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.values import DAY, TIME, Column, Columns, parse_dates, parse_times_of_day
from whyrl.errors import InputError

Steps = NDArray[np.int64]
Values = NDArray[np.float64]

MAX_STEP = 2**53
# Fewer rows per step than this are a line logged twice; this many are samples or minibatches.
ROWS_TO_AVERAGE = 3

CLOCK_WORDS = frozenset({"time", "timestamp", "ts", "date", "datetime", "created", "wall", "walltime", "unix", "t"})
# These only grow, although one such as `time` may also be how long a step took.
GROWING_WORDS = CLOCK_WORDS | {"elapsed", "runtime", "epoch", "index", "idx", "row", "id", "unnamed", "column"}
COUNTDOWN_WORDS = frozenset({"eta", "remaining", "left", "step", "per"})
FIRST_UNIX_TIME = 1e9  # in 2001
SPREADSHEET_DAYS = (40_000, 60_000)  # from 2009 to 2064
MIN_FALLING_ROWS = 5  # a shorter column may fall throughout by chance


def find_step_key(columns: Columns, main_column: Column, mapping: Mapping[str, str], is_dump: bool) -> str | None:
    """Return the key that the user mapped to `step`, or else the one that best counts the main column's steps."""
    if named := next((key for key, target in mapping.items() if target == "step" and key in columns), None):
        return named
    ranks = {}
    for key, column in columns.items():
        if key in mapping or (rank := step_rank(key)) is None or (is_dump and not counts_steps_of_samples(key)):
            continue
        values = column.values[np.isin(column.rows, main_column.rows) & np.isfinite(column.values)]
        if len(values) < len(main_column.rows) / 2 or np.any(values % 1):
            continue
        deltas = np.diff(values)
        if len(values) > 2 and not deltas.any() and not key.lower().endswith("step"):
            continue  # a setting, such as the size of a batch
        if "epoch" in split_words(key) and np.mean(deltas == 0 if len(deltas) else 0) > 0.5:
            continue
        # The steps that an episode took go up and down. A log that is newest first goes down throughout.
        is_erratic = len(deltas) > 4 and np.mean(deltas < 0) > 0.25 and np.sum(deltas < 0) <= 3 * np.sum(deltas > 0)
        is_stuck = len(values) > 2 and not deltas.any()
        ranks[key] = (is_erratic, is_stuck, rank)
    best = min(ranks, key=ranks.__getitem__, default=None)
    if best and ranks[best][0]:  # even the best key is erratic
        values = columns[best].values
        if len(np.unique(values)) < len(main_column.rows) / 2 < len(values) and not _is_shuffled(values):
            return None
    return best


def _is_shuffled(values: NDArray[np.float64]) -> bool:
    """Return whether all values are about equally frequent, as the steps of several runs are in a re-sorted table."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(np.mean(counts == np.median(counts)) > 0.8)


def assign_steps(columns: Columns, step_key: str | None, main_column: Column, size: int) -> Steps:
    """Return the step of each of the log's `size` rows. A row without a step takes that of the row before it."""
    steps = np.full(size, np.nan)
    if step_key is None:
        steps[main_column.rows] = np.arange(1, len(main_column.rows) + 1)
    else:
        # Some frameworks give each kind of row its own counter: rollout/step, train/step, eval/step.
        for key in columns:
            words = split_words(key)
            if step_rank(key) and words[-1:] == split_words(step_key)[-1:] and words[0] in ("eval", "train"):
                steps[columns[key].rows] = columns[key].values
        steps[columns[step_key].rows] = _accumulate_across_epochs(columns, step_key)
    known = np.abs(steps) < MAX_STEP
    latest = np.maximum.accumulate(np.where(known, np.arange(size), -1))
    return np.where(latest >= 0, steps[latest], 0).astype(np.int64)


def _accumulate_across_epochs(columns: Columns, step_key: str) -> NDArray[np.float64]:
    """Return the counter's values, made cumulative if it starts again with each epoch."""
    column = columns[step_key]
    epochs = next(_epoch_columns(columns, step_key), None)
    drops = np.flatnonzero(np.diff(column.values) < 0)
    if epochs is None or not len(drops):
        return column.values
    epoch = epochs.values[np.maximum(np.searchsorted(epochs.rows, column.rows, side="right") - 1, 0)]
    drops = drops[epoch[drops + 1] - epoch[drops] == 1]
    offsets = np.zeros(len(epoch))
    offsets[drops + 1] = column.values[drops] + (column.values[drops + 1] == 0)
    return column.values + np.cumsum(offsets)


def _epoch_columns(columns: Columns, step_key: str) -> Iterator[Column]:
    return (column for key, column in columns.items() if split_words(key)[-1:] == ("epoch",) and key != step_key)


def is_averaged(steps: Steps) -> bool:
    """Return whether most steps have several rows to average. One repeated step is a run that keeps dying there."""
    sizes = repeat_counts(steps)
    return len(sizes) > 1 and bool(np.median(sizes) >= ROWS_TO_AVERAGE)


def reduce_by_step(steps: Steps, values: Values, average: bool = False, largest: bool = False) -> tuple[Steps, Values]:
    """Return sorted steps with one value each. Where the log returns to a step, the later value wins."""
    if average:
        starts = _repeat_starts(steps)
        if largest:
            values = np.maximum.reduceat(values, starts)
        else:
            values = np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))
        steps = steps[starts]
    unique, latest = np.unique(steps[::-1], return_index=True)
    return unique, values[::-1][latest]


def find_restarts(steps: Steps) -> list[int]:
    """Return the steps to which the log goes back. A table that is merely out of order has none."""
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(back) > max(len(steps) / 4, 2) or len(np.unique(steps)) == len(steps):
        return []
    return sorted(set(steps[back].tolist()))


def repeat_counts(steps: Steps) -> NDArray[np.intp]:
    """Return the length of each sequence of consecutive rows with the same step."""
    return np.diff(_repeat_starts(steps), append=len(steps))


def _repeat_starts(steps: Steps) -> NDArray[np.intp]:
    """Return where each sequence of consecutive rows with the same step starts."""
    return np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))


@dataclass(frozen=True)
class RowOrder:
    positions: NDArray[np.int64] | None = None  # [rows], where each row belongs; None if all are in order
    note: str = ""


def find_row_order(log: RawLog, columns: Columns, step_key: str | None, main_column: Column) -> RowOrder:
    """Find the order in which the rows were logged: by step, or else by time. A file may be sorted any way."""
    if step_key is not None:
        deltas = np.diff(columns[step_key].values[np.isin(columns[step_key].rows, main_column.rows)])
        backward, forward = np.sum(deltas < 0), np.sum(deltas > 0)
        if backward > 3 * forward:
            return _reverse_order(log, step_key)
        if backward <= max(len(deltas) / 4, 2) or backward < forward / 2 or _counts_within_epochs(columns, step_key):
            return RowOrder()
        steps = assign_steps(columns, step_key, main_column, log.size).astype(float)
        dated = next(_date_columns(log, columns, main_column), None)
        tiebreak = _forward_fill(dated[1], log.size) if dated else np.zeros(log.size)
        return _sorted_order(step_key, steps, tiebreak)
    for key, times in _date_columns(log, columns, main_column):
        return _order_by_date(log, key, times)
    for key, times in _time_of_day_columns(log, main_column):
        return _order_by_time_of_day(log, key, times)
    for key, column in columns.items():
        if _has_word(key, GROWING_WORDS) and _falls_throughout(key, column.values):
            return _reverse_order(log, key)
    if key := next((key for key in log.texts if _is_time_key(log, key, main_column)), ""):
        return RowOrder(note=f"The times in `{key}` cannot be read, so the first row is taken to be the oldest.")
    return RowOrder()


def _is_time_key(log: RawLog, key: str, main_column: Column) -> bool:
    return _has_word(key, CLOCK_WORDS - {"time", "t"}) and len(log.texts[key]) >= len(main_column.rows) / 2


def _counts_within_epochs(columns: Columns, step_key: str) -> bool:
    epochs = (column.values for column in _epoch_columns(columns, step_key))
    return any(values[-1] > values[0] and np.all(np.diff(values) >= 0) for values in epochs)


def _has_word(key: str, wanted: frozenset[str]) -> bool:
    return not wanted.isdisjoint(split_words(key)) and COUNTDOWN_WORDS.isdisjoint(split_words(key))


def _falls_throughout(key: str, values: Values) -> bool:
    """Return whether a cumulative count runs backwards: unlike a step's duration, it falls to near zero."""
    deltas = np.diff(values)
    falls = np.all(deltas <= 0) if "epoch" in split_words(key) else np.all(deltas < 0)
    return bool(len(values) >= MIN_FALLING_ROWS and falls and 0 <= values[-1] < values[0] / 3)


def _reverse_order(log: RawLog, key: str) -> RowOrder:
    return RowOrder(np.arange(log.size)[::-1], f"By `{key}`, the rows are newest first, so they are read backwards.")


def _text_time_columns(log: RawLog, main_column: Column) -> Iterator[tuple[str, NDArray[np.int64], list[str]]]:
    """Yield each text column of times. A date and a time of day in two columns come first, joined into one."""
    found = {}
    for key, texts in log.times.items():
        rows = [row for row in main_column.rows.tolist() if row in texts]
        if len(rows) > len(main_column.rows) / 2 and COUNTDOWN_WORDS.isdisjoint(split_words(key)):
            found[key] = {row: texts[row] for row in rows}
    dates = [key for key, texts in found.items() if not TIME.search(next(iter(texts.values())))]
    times = [key for key in found if key not in dates]
    if dates and times and found[dates[0]].keys() == found[times[0]].keys():
        both = {row: f"{date} {found[times[0]][row]}" for row, date in found[dates[0]].items()}
        found = {f"{dates[0]}` and `{times[0]}": both} | found
    for key, texts in found.items():
        if len(set(texts.values())) > 1:
            yield key, np.array(list(texts), dtype=np.int64), list(texts.values())


def _date_columns(log: RawLog, columns: Columns, main_column: Column) -> Iterator[tuple[str, Column]]:
    for key, rows, texts in _text_time_columns(log, main_column):
        if readings := parse_dates(texts):
            yield key, Column(rows, _pick_date_reading(readings, texts, f"{log.path}: the dates in `{key}`"))
    for key, column in columns.items():
        values = column.values
        are_days = np.all((SPREADSHEET_DAYS[0] < values) & (values < SPREADSHEET_DAYS[1])) and np.ptp(values) < 400
        is_date = _has_word(key, CLOCK_WORDS) and (np.all(values > FIRST_UNIX_TIME) or are_days)
        if is_date and len(values) > len(main_column.rows) / 2 and np.ptp(values) > 0:
            yield key, column.where(np.isin(column.rows, main_column.rows) | (len(values) < len(main_column.rows)))


def _pick_date_reading(readings: list[Values], texts: list[str], subject: str) -> Values:
    """Where the day may come first or second, return the reading under which the file is in order."""
    in_order = [times for times in readings if np.all(np.diff(times) >= 0) or np.all(np.diff(times) <= 0)] or readings
    first, last = (np.argsort(times, kind="stable") for times in (in_order[0], in_order[-1]))
    if not np.array_equal(first, last):
        example = texts[first[first != last][0]]
        raise InputError(
            f"{subject}, such as {example!r}, may have the day or the month first, and the order of the rows depends "
            "on which. Write them as 2026-03-01, or add a column of steps."
        )
    return in_order[0]


def _order_by_date(log: RawLog, key: str, times: Column) -> RowOrder:
    deltas = np.diff(times.values)
    backward = np.flatnonzero(deltas < 0)
    # A single return to a time within the log is the end of daylight saving time.
    is_clock_change = len(backward) == 1 and times.values[backward[0] + 1] > times.values[0] and deltas.min() >= -3600
    if not len(backward) or is_clock_change:
        return RowOrder()
    if np.all(deltas <= 0):
        return _reverse_order(log, key)
    tiebreak = np.arange(log.size) * (-1 if len(backward) > np.sum(deltas > 0) else 1)
    return _sorted_order(key, _forward_fill(times, log.size), tiebreak)


def _sorted_order(key: str, values: Values, tiebreak: NDArray[Any]) -> RowOrder:
    positions = np.argsort(np.lexsort((tiebreak, values)))
    return RowOrder(positions, f"The rows are not in order, so they are sorted by `{key}`.")


def _time_of_day_columns(log: RawLog, main_column: Column) -> Iterator[tuple[str, Column]]:
    for key, rows, texts in _text_time_columns(log, main_column):
        if (seconds := parse_times_of_day(texts)) is not None:
            yield key, Column(rows, seconds)


def _order_by_time_of_day(log: RawLog, key: str, times: Column) -> RowOrder:
    """Order rows by times without a date, taking each interval to be the shorter way round the clock."""
    deltas = (np.diff(times.values) + DAY / 2) % DAY - DAY / 2
    backward, forward = np.sum(deltas < 0), np.sum(deltas > 0)
    if backward > 9 * forward:
        return _reverse_order(log, key)
    # Times below an hour are more likely the durations of the steps.
    if 9 * backward < forward or not backward or times.values.max() < 3600 or "duration" in key.lower():
        return RowOrder()
    if np.ptp(times.values) < DAY / 2 and len(np.unique(times.values)) == len(times.values):
        return _order_by_date(log, key, times)
    return RowOrder(note=f"`{key}` is not in order and gives no date, so the rows are read in file order.")


def _forward_fill(times: Column, size: int) -> Values:
    """Return a time for each of the `size` rows. A row without one takes that of the row before it."""
    return times.values[np.maximum(np.searchsorted(times.rows, np.arange(size), side="right") - 1, 0)]
