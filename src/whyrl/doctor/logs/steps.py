"""The step of each row, and one value a step from rows that repeat it."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs.column import Column
from whyrl.doctor.logs.key_heuristics import step_rank, words

Steps = NDArray[np.int64]
Values = NDArray[np.float64]

MAX_STEP = 2**53
# Fewer rows a step than this are a line logged twice; this many are samples or mini-batches.
ROWS_TO_AVERAGE = 3


def counter_of(columns: Mapping[str, Column], anchor: Column) -> str | None:
    """The key that best counts the steps of `anchor`, the log's main column."""
    ranks = {}
    for key, column in columns.items():
        if (rank := step_rank(key)) is None:
            continue
        values = column.values[np.isin(column.rows, anchor.rows) & np.isfinite(column.values)]
        if len(values) < len(anchor.rows) / 2 or np.any(values % 1):
            continue
        moves = np.diff(values)
        if len(values) > 2 and not moves.any() and not key.lower().endswith("step"):
            continue  # a setting, such as the size of a batch
        if "epoch" in words(key) and np.mean(moves == 0 if len(moves) else 0) > 0.5:
            continue
        # Such as the steps that an episode took. A log that is newest first goes back throughout.
        is_erratic = len(moves) > 4 and np.mean(moves < 0) > 0.25 and np.sum(moves < 0) <= 3 * np.sum(moves > 0)
        is_stuck = len(values) > 2 and not moves.any()
        ranks[key] = (is_erratic, is_stuck, rank)
    best = min(ranks, key=ranks.__getitem__, default=None)
    if (
        best
        and ranks[best][0]
        and len(np.unique(columns[best].values)) < len(anchor.rows) / 2 < len(columns[best].rows)
    ):
        return best if _is_shuffled(columns[best].values) else None
    return best


def _is_shuffled(values: NDArray[np.float64]) -> bool:
    """Whether every value comes equally often, as the steps of several runs do in a table sorted otherwise."""
    counts = np.unique(values, return_counts=True)[1]
    return bool(np.mean(counts == np.median(counts)) > 0.8)


def steps_of_rows(columns: Mapping[str, Column], counter: str | None, anchor: Column, size: int) -> Steps:
    """[size]. A row that has no step takes that of the row before it."""
    steps = np.full(size, np.nan)
    if counter is None:
        steps[anchor.rows] = np.arange(1, len(anchor.rows) + 1)
    else:
        # Some frameworks give each kind of row its own counter: rollout/step, train/step, eval/step.
        for key in columns:
            if step_rank(key) and words(key)[-1:] == words(counter)[-1:] and words(key)[0] in ("eval", "train"):
                steps[columns[key].rows] = columns[key].values
        steps[columns[counter].rows] = _across_epochs(columns, counter)
    known = np.abs(steps) < MAX_STEP
    latest = np.maximum.accumulate(np.where(known, np.arange(size), -1))
    return np.where(latest >= 0, steps[latest], 0).astype(np.int64)


def _across_epochs(columns: Mapping[str, Column], counter: str) -> NDArray[np.float64]:
    """A counter that starts again with each epoch, made to run on."""
    column = columns[counter]
    epochs = next((other for key, other in columns.items() if words(key)[-1:] == ("epoch",) and key != counter), None)
    drops = np.flatnonzero(np.diff(column.values) < 0)
    if epochs is None or not len(drops):
        return column.values
    epoch = epochs.values[np.maximum(np.searchsorted(epochs.rows, column.rows, side="right") - 1, 0)]
    drops = drops[epoch[drops + 1] - epoch[drops] == 1]
    offsets = np.zeros(len(epoch))
    offsets[drops + 1] = column.values[drops] + (column.values[drops + 1] == 0)
    return column.values + np.cumsum(offsets)


def is_averaged(steps: Steps) -> bool:
    """A lone step that comes again and again is rather a run that keeps dying there."""
    sizes = visit_sizes(steps)
    return len(sizes) > 1 and bool(np.median(sizes) >= ROWS_TO_AVERAGE)


def by_step(steps: Steps, values: Values, *, average: bool = False, largest: bool = False) -> tuple[Steps, Values]:
    """One value a step, in order. Where the log comes back to a step, the later value wins."""
    if average:
        starts = _visits(steps)
        if largest:
            values = np.maximum.reduceat(values, starts)
        else:
            values = np.add.reduceat(values, starts) / np.diff(starts, append=len(steps))
        steps = steps[starts]
    unique, latest = np.unique(steps[::-1], return_index=True)
    return unique, values[::-1][latest]


def restarts(steps: Steps) -> list[int]:
    """The steps to which the log goes back. None in a table that is merely not in order."""
    back = np.flatnonzero(np.diff(steps) < 0) + 1
    if len(back) > max(len(steps) / 4, 2) or len(np.unique(steps)) == len(steps):
        return []
    return sorted(set(steps[back].tolist()))


def visit_sizes(steps: Steps) -> NDArray[np.intp]:
    """The number of rows in each stretch with one step."""
    return np.diff(_visits(steps), append=len(steps))


def _visits(steps: Steps) -> NDArray[np.intp]:
    """Where each stretch of rows with one step starts."""
    return np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
