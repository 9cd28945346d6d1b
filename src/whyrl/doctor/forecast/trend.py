"""Find the straight line that a curve has followed of late, how clear it is, and how fast it is flattening."""

from typing import NamedTuple

import numpy as np

from whyrl.stats.intervals import t_quantile
from whyrl.stats.series import Floats

SHORTEST = 5  # points in a line
LEAST_NOISE = 0.005  # as a share of the curve's range, so that a curve without noise gets a long line too
AGREEMENT = 3.0  # a window is too long once its estimate is this many standard errors from a shorter one's
P_VALUES = 3e-3, 6e-7  # a slope starts to count at the first, and counts in full at the second: 3 and 5 sigma
SMOOTH = 2.0, 5.0  # the same for a rise, as a multiple of the scatter around its line
FARTHEST = 4  # a trend goes on for at most this many times as long as it has lasted
JUMP_POINTS, JUMP_SIZE = 3, 4.0  # a jump is among this many last points, and this many times the usual change
FEWEST_CHANGES = 10  # that show what is usual


class Trend(NamedTuple):
    level: float  # the curve's value at the last step, without its noise
    change: float  # how far the curve moves if it goes on as it has
    significance: float  # from 0, for a slope that noise explains, to 1
    weight: float  # from 0 to 1, how much of the change the interval makes room for


class Line(NamedTuple):
    end: float
    slope: float
    end_error: float  # both standard errors are for a noise of 1
    slope_error: float
    scatter: float  # the standard deviation of the points around the line


def recent_trend(steps: Floats, values: Floats, ahead: float) -> Trend:
    """Fit a line to the most final points that one line describes, and continue it for `ahead` steps."""
    noise = float(np.diff(values[-max(SHORTEST, len(values) // 2) - 1 :]).std() / np.sqrt(2))
    noise = max(noise, LEAST_NOISE * float(np.ptp(values)))
    widths = np.unique(np.geomspace(SHORTEST, len(values), 12).round().astype(int))
    lines = [_fit(steps[-width:], values[-width:]) for width in widths]
    ends, slopes, end_errors, slope_errors, _ = np.array(lines).T
    chosen = min(last_agreeing(ends, noise * end_errors), last_agreeing(slopes, noise * slope_errors))
    line, width = lines[chosen], int(widths[chosen])
    level = float(ends[max(0, chosen - 2)])  # the longest line is the one that misses a bend the most
    length = float(steps[-1] - steps[-width])
    if abs(line.slope) * length <= 1e-9 * np.ptp(values):
        return Trend(level, 0.0, 0.0, 0.0)
    steepness = abs(line.slope) / line.scatter if line.scatter else np.inf
    significance = float(np.interp(steepness / line.slope_error, [t_quantile(width - 2, p) for p in P_VALUES], (0, 1)))
    # In real runs a noisy rise seldom keeps its pace, and the usual interval already has room above.
    smoothness = float(np.interp(steepness * length, SMOOTH, (0, 1))) if line.slope > 0 else 1.0
    ahead, decay = min(ahead, FARTHEST * length), _decay(steps[-2 * width :], values[-2 * width :], line.slope)
    change = line.slope * (-float(np.expm1(-decay * ahead)) / decay if decay else ahead)
    return Trend(level, change, significance, significance * smoothness)


def has_just_jumped(values: Floats) -> bool:
    """Return whether one of the last few values is far further from those before it than has been usual."""
    count, earlier = JUMP_POINTS, values[:-JUMP_POINTS]
    if len(earlier) - count < FEWEST_CHANGES:
        return False
    usual = np.abs(earlier[count:] - earlier[:-count])[-max(FEWEST_CHANGES, len(values) // 2) :]
    jump = np.abs(values[-count:] - np.median(earlier[-count:])).max()
    return bool(jump > max(JUMP_SIZE * np.sqrt(np.mean(usual**2)), usual.max(), 0.1 * np.ptp(values)))


def last_agreeing(estimates: Floats, errors: Floats) -> int:
    """Return the index of the longest window whose estimate agrees with that of every shorter one."""
    lowest = np.maximum.accumulate(estimates - AGREEMENT * errors)
    highest = np.minimum.accumulate(estimates + AGREEMENT * errors)
    return int(np.cumprod((lowest <= estimates) & (estimates <= highest)).sum()) - 1


def _fit(steps: Floats, values: Floats) -> Line:
    centred, deviations = steps - steps.mean(), values - values.mean()
    size = np.linalg.norm(centred)
    slope = centred @ deviations / size**2
    scatter = np.linalg.norm(deviations - slope * centred) / np.sqrt(len(steps) - 2)
    end_error = np.sqrt(1 / len(steps) + (centred[-1] / size) ** 2)
    return Line(*map(float, (values.mean() + slope * centred[-1], slope, end_error, 1 / size, scatter)))


def _decay(steps: Floats, values: Floats, direction: float) -> float:
    """Return the rate at which the slope shrinks from the first half to the second, beyond what noise explains."""
    half = len(steps) // 2
    early, late = _fit(steps[:half], values[:half]), _fit(steps[half:], values[half:])
    before = np.sign(direction) * early.slope - early.slope_error * early.scatter
    after = abs(late.slope) + late.slope_error * late.scatter
    return float(np.log(before / after) / (steps[half:].mean() - steps[:half].mean())) if before > after > 0 else 0.0
