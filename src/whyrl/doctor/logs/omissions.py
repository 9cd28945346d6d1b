"""Count what a run's curves leave out of its log, and decide whether enough remains to judge the run."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.logs import steps
from whyrl.doctor.logs.column import Column
from whyrl.doctor.logs.raw_log import RawLog
from whyrl.runs import Signal

MAX_UNREAD = 0.1  # of all training rows
MAX_UNREAD_END = 0.02  # of all training rows, where they are the newest
FEWEST_UNREAD = 3
MAX_STEPS_WITHOUT_REWARD = 0.1  # of all steps, where they are the last


@dataclass
class Omissions:
    """Gathers the notes of one run. Rows are numbered as in the file."""

    log: RawLog
    notes: list[str] = field(default_factory=list)
    unread: str = ""
    _lost: list[float] = field(default_factory=list)
    _overwritten: int = 0

    def without_bad_steps(self, columns: dict[str, Column], counter: str, anchor: Column) -> dict[str, Column]:
        """A training row whose step is no number would take the place of the row before it."""
        bad = np.intersect1d(anchor.rows, self.log.texts.get(counter, ()))
        if not 0 < len(bad) < len(anchor.rows):
            return columns
        self._lost += bad.tolist()
        example = self.log.examples[counter]
        self.notes.append(f"Skipped {counted(len(bad), 'row')} whose `{counter}` is no number, such as {example!r}.")
        kept = {key: column.where(~np.isin(column.rows, bad)) for key, column in columns.items()}
        return {key: column for key, column in kept.items() if len(column.rows)}

    def count_cells(self, signals: Mapping[str, Signal], anchor_key: str, at: steps.Steps) -> None:
        """Count the values that are text, and the steps at which the main signal was left empty."""
        for key in dict.fromkeys(signal.key for signal in signals.values()):
            if texts := self.log.texts.get(key):
                self.notes.append(f"Skipped {len(texts):,} of the values of `{key}`, which are not numbers.")
        self._lost += np.setdiff1d(
            self.log.texts.get(anchor_key, ()), self.log.placeholders.get(anchor_key, ())
        ).tolist()
        known = next((signal.steps for signal in signals.values() if signal.key == anchor_key), None)
        gaps = np.asarray(self.log.gaps.get(anchor_key, ()), dtype=np.int64)
        if known is not None and (empty := len(np.setdiff1d(at[gaps], known))):
            self.notes.append(f"`{anchor_key}` is empty at {empty:,} of {empty + len(known):,} steps.")

    def count_repeats(self, key: str, at: steps.Steps, *, is_averaged: bool) -> None:
        """`at` holds the step of each value of the main signal."""
        distinct = len(np.unique(at))
        sizes = steps.visit_sizes(at)
        if is_averaged:
            self.notes.append(f"Several rows share each step, so {len(at):,} rows are averaged into {distinct:,}.")
        if replaced := (len(sizes) if is_averaged else len(at)) - distinct:
            self.notes.append(f"Skipped {counted(replaced, 'value')} of `{key}` whose step comes again in a later row.")
        if not is_averaged:  # a row that is logged twice, or again after a restart, is no loss
            self._overwritten = int(np.sum(sizes[sizes >= steps.ROWS_TO_AVERAGE] - 1))

    def check_end(self, reward: Signal, at: steps.Steps) -> None:
        """`at` holds the step of every row. A reward that changes its name or its spelling seems to stop."""
        last, later = int(reward.steps[-1]), np.unique(at[at > reward.steps[-1]])
        if len(later) < FEWEST_UNREAD or len(reward.steps) < 2:
            return
        usual = max(2 * np.diff(reward.steps).max(), MAX_STEPS_WITHOUT_REWARD * (later[-1] - reward.steps[0]))
        if later[-1] - last > usual:
            self.unread = f"`{reward.key}` was read up to step {last}, but the log goes on to step {later[-1]}."
            self.notes.insert(0, self.unread)

    def check_count(self, read: NDArray[np.int64], *, is_reversed: bool) -> None:
        """`read` holds the training rows of every run in the log, since a row that was lost may belong to any."""
        lost = np.array([*self.log.lost, *self._lost])
        count, total = len(lost) + self._overwritten, len(np.union1d(read, self._lost)) + len(self.log.lost)
        read = np.setdiff1d(read, self._lost)
        newest = int(np.sum(lost < read.min(initial=self.log.size) if is_reversed else lost > read.max(initial=-1)))
        if count >= FEWEST_UNREAD and count > MAX_UNREAD * total:
            self.unread = f"Of about {total:,} training rows, {count:,} were not read."
        elif newest >= FEWEST_UNREAD and newest > MAX_UNREAD_END * total:
            self.unread = f"Of about {total:,} training rows, the newest {newest:,} were not read."
        else:
            return
        self.notes.insert(0, self.unread)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
