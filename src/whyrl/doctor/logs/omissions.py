"""Count what a run's curves leave out of its log, and decide whether enough remains to judge the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs.raw_log import RawLog
from whyrl.doctor.logs.steps import ROWS_TO_AVERAGE, Steps, repeat_counts
from whyrl.doctor.logs.values import Column, Columns, select_rows
from whyrl.formatting import counted
from whyrl.runs import Signal

MAX_UNREAD_FRACTION = 0.1  # of all training rows
MAX_UNREAD_AT_END = 0.02  # of all training rows, where they are the newest
MIN_UNREAD_ROWS = 3
MAX_STEPS_WITHOUT_REWARD = 0.1  # of all steps, where they are the last


@dataclass
class Omissions:
    """Collects the notes on what one run leaves out, and sets `unread` if that is too much. Rows are in file order."""

    log: RawLog
    notes: list[str] = field(default_factory=list)
    unread: str = ""
    _lost: list[float] = field(default_factory=list)
    _overwritten: int = 0

    def drop_rows_without_step(self, columns: Columns, step_key: str, main_column: Column) -> Columns:
        """Drop the training rows whose step is not a number, since each would overwrite the row before it."""
        bad = np.intersect1d(main_column.rows, self.log.texts.get(step_key, ()))
        if not 0 < len(bad) < len(main_column.rows):
            return columns
        self._lost += bad.tolist()
        example = self.log.text_examples[step_key]
        rows = counted(len(bad), "row")
        self.notes.append(f"Skipped {rows} whose `{step_key}` is not a number, such as {example!r}.")
        return select_rows(columns, ~np.isin(np.arange(self.log.size), bad))

    def count_skipped_cells(self, signals: Mapping[str, Signal], main_key: str, steps: Steps) -> None:
        """Count the values that are text, and the steps at which the main signal was left empty."""
        for key in dict.fromkeys(signal.key for signal in signals.values()):
            if texts := self.log.texts.get(key):
                self.notes.append(f"Skipped {len(texts):,} of the values of `{key}`, which are not numbers.")
        unreadable = np.setdiff1d(self.log.texts.get(main_key, ()), self.log.placeholders.get(main_key, ()))
        self._lost += unreadable.tolist()
        known = next((signal.steps for signal in signals.values() if signal.key == main_key), None)
        empty_cells = np.asarray(self.log.empty_cells.get(main_key, ()), dtype=np.int64)
        if known is not None and (empty := len(np.setdiff1d(steps[empty_cells], known))):
            self.notes.append(f"`{main_key}` is empty at {empty:,} of {empty + len(known):,} steps.")

    def count_repeats(self, key: str, steps: Steps, *, is_averaged: bool) -> None:
        """Note the values that share a step. `steps` holds the step of each value of the main signal."""
        distinct = len(np.unique(steps))
        sizes = repeat_counts(steps)
        if is_averaged:
            self.notes.append(f"Several rows share each step, so {len(steps):,} rows are averaged into {distinct:,}.")
        if replaced := (len(sizes) if is_averaged else len(steps)) - distinct:
            self.notes.append(f"Skipped {counted(replaced, 'value')} of `{key}` whose step repeats in a later row.")
        if not is_averaged:  # a row that is logged twice, or again after a restart, is no loss
            self._overwritten = int(np.sum(sizes[sizes >= ROWS_TO_AVERAGE] - 1))

    def check_reward_reaches_end(self, reward: Signal, steps: Steps) -> None:
        """Flag a reward that stops long before `steps` do, as it seems to when its name or notation changes."""
        last, later = int(reward.steps[-1]), np.unique(steps[steps > reward.steps[-1]])
        if len(later) < MIN_UNREAD_ROWS or len(reward.steps) < 2:
            return
        allowed_gap = max(2 * np.diff(reward.steps).max(), MAX_STEPS_WITHOUT_REWARD * (later[-1] - reward.steps[0]))
        if later[-1] - last > allowed_gap:
            self.unread = f"`{reward.key}` was read up to step {last}, but the log goes on to step {later[-1]}."
            self.notes.insert(0, self.unread)

    def check_unread_fraction(self, read: NDArray[np.int64], *, is_reversed: bool) -> None:
        """Flag a log with too many lost rows. `read` covers every run in the log, as a lost row may belong to any."""
        lost_rows = np.array([*self.log.lost_rows, *self._lost])
        count, total = len(lost_rows) + self._overwritten, len(np.union1d(read, self._lost)) + len(self.log.lost_rows)
        read = np.setdiff1d(read, self._lost)
        is_newest = lost_rows < read.min(initial=self.log.size) if is_reversed else lost_rows > read.max(initial=-1)
        newest = int(is_newest.sum())
        if count >= MIN_UNREAD_ROWS and count > MAX_UNREAD_FRACTION * total:
            self.unread = f"Of about {total:,} training rows, {count:,} were not read."
        elif newest >= MIN_UNREAD_ROWS and newest > MAX_UNREAD_AT_END * total:
            self.unread = f"Of about {total:,} training rows, the newest {newest:,} were not read."
        else:
            return
        self.notes.insert(0, self.unread)
