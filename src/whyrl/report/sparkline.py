"""A signal as one line of characters. All lines of a run share one step axis, so their onsets line up."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from whyrl.report.curves import Floats, level, suits_log_scale
from whyrl.runs import Signal

BLOCKS = "▁▂▃▄▅▆▇█"
ASCII_BLOCKS = "_.-=+*#@"
NON_FINITE = "!"


@dataclass(frozen=True)
class Axis:
    first: int
    last: int
    width: int  # in characters

    def column(self, steps: ArrayLike) -> NDArray[np.int64]:
        """The first column that shows each step; a short run gives a step several."""
        share = (np.asarray(steps, dtype=np.float64) - self.first) / (self.last - self.first + 1)
        return np.clip(share * self.width, 0, self.width).astype(np.int64)


def sparkline(name: str, signal: Signal, axis: Axis, *, ascii_only: bool = False) -> str:
    levels = _levels(name, signal, axis)
    drawn = np.isfinite(levels)
    heights = np.zeros(axis.width)
    if drawn.any():
        heights[drawn] = _heights(name, levels[drawn])
    blocks = ASCII_BLOCKS if ascii_only else BLOCKS
    marks = np.array(list(blocks))[(heights * (len(blocks) - 1)).round().astype(np.int64)]
    marks[np.isnan(levels)] = " "
    marks[np.isinf(levels)] = NON_FINITE
    return "".join(marks)


def _levels(name: str, signal: Signal, axis: Axis) -> Floats:
    """[width]: NaN outside the signal's steps, and infinite where any value is not finite, so that one NaN shows."""
    levels = np.full(axis.width, np.nan)
    used, starts = np.unique(np.minimum(axis.column(signal.steps), axis.width - 1), return_index=True)
    end = max(used[-1] + 1, axis.column(int(signal.steps[-1]) + 1))
    for column, values in zip(used, np.split(signal.values, starts[1:]), strict=True):
        levels[column:end] = level(name, values) if np.isfinite(values).all() else np.inf
    return levels


def _heights(name: str, levels: Floats) -> Floats:
    """From 0 to 1. A constant lies on the floor if it is 0, and half-way up if not."""
    if suits_log_scale(name, levels):
        floor = levels[levels > 0].min()
        levels = np.log(np.maximum(levels, floor)) - np.log(floor)
    scaled = levels / (np.abs(levels).max() or 1.0)  # the range of huge values could overflow
    if not scaled.any():
        return scaled
    # A score's zero is arbitrary. For the rest, a wobble of a few percent should not look like a collapse.
    least_range = 1e-9 if name.partition("/")[0] in ("reward", "eval") else 0.3
    return np.clip(0.5 + (scaled - (scaled.min() + scaled.max()) / 2) / max(np.ptp(scaled), least_range), 0, 1)
