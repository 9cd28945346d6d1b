"""Predict a reward curve's mean over the last tenth of the steps up to a later step, with an 80% interval.

The curve is summarised by its present level, the error of that level, and the gain that its slope and its spread
suggest. Four weights turn these into an interval. benchmarks/forecast.py fits them to public runs.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whyrl.doctor.signals import max_score
from whyrl.stats.series import Floats

TARGET_SHARE = 0.1
LEVEL_SHARE = 0.4  # the level is a mean over at most this share of the curve
LEVEL_ERRORS = 3.0  # a window is too long once its mean is this many standard errors from a shorter one's
SLOPE_SHARE = 0.25  # a point's weight in the slope falls by a factor of e over this share of the curve
TYPICAL_POINTS, MATURITY = 25, 0.3  # a curve of fewer points has more of its change ahead, by this power


class Weights(NamedTuple):
    gain: float  # how much of the suggested gain the median takes
    error: float  # the interval's half-width, in standard errors, if no gain is suggested
    above: float  # how far the interval reaches above the median, as a multiple of the suggested gain
    below: float


FITTED = Weights(gain=0.16, error=2.33, above=0.74, below=0.35)


@dataclass(frozen=True)
class CurveSummary:
    """What a forecast knows of a curve. Levels, errors and gains are in the curve's own unit."""

    level: float
    noise: float  # the standard deviation of one recent point around the trend
    error: float  # of the level as an estimate of the later mean, if the curve stayed flat
    gain: float
    spread: float  # the standard deviation of the whole curve
    reach: float  # how many times longer the curve will be, in the middle of the steps that are predicted
    points_ahead: float  # how many points of the last tenth are still to come
    known: Floats  # its points that are already logged
    bounds: tuple[float, float]

    def complete(self, predictions: Floats) -> Floats:
        """Turn predictions for the points ahead into ones for the whole last tenth."""
        ahead = np.clip(predictions, *self.bounds) * self.points_ahead
        return (ahead + self.known.sum()) / (self.points_ahead + len(self.known))


def summarize(steps: Floats, values: Floats, step: float) -> CurveSummary:
    """Summarise a curve of finite values that ends before `step`."""
    count, span = len(values), steps[-1] - steps[0]
    start = max(steps[-1], (1 - TARGET_SHARE) * step)
    reach = ((start + step) / 2 - steps[0]) / span
    points_ahead = max(1.0, (step - start) * (count - 1) / span)
    noise = float(np.sqrt(np.mean(np.diff(values[-max(4, count // 2) - 1 :]) ** 2) / 2))
    window = _level_window(values, noise)
    spread = float(values.std())
    # A fall is not carried forward: in real runs, a falling reward comes back about as often as it falls further.
    rise = max(0.0, _recent_slope((steps - steps[0]) / span, values))
    return CurveSummary(
        level=float(values[-window:].mean()),
        noise=noise,
        error=noise * float(np.sqrt(1 / window + 1 / points_ahead)),
        gain=float((rise + 2 * spread * (count / TYPICAL_POINTS) ** -MATURITY) * (np.sqrt(reach) - 1)),
        spread=spread,
        reach=float(reach),
        points_ahead=float(points_ahead),
        known=values[steps > (1 - TARGET_SHARE) * step],
        bounds=(0.0 if values.min() >= 0 else -np.inf, max_score(values) or np.inf),
    )


def predict(curve: CurveSummary, weights: Weights = FITTED) -> Floats:
    """Return the interval's lower end, the median, and the upper end."""
    median, error = curve.level + weights.gain * curve.gain, weights.error * curve.error
    below, above = np.hypot(error, weights.below * curve.gain), np.hypot(error, weights.above * curve.gain)
    return curve.complete(np.array([median - below, median, median + above]))


def _level_window(values: Floats, noise: float) -> int:
    """Return the most final points whose mean agrees with that of every shorter window, so that a cliff is followed."""
    widths = np.unique(np.geomspace(3, max(3, LEVEL_SHARE * len(values)), 8).round().astype(int))
    means = np.array([values[-width:].mean() for width in widths])
    margins = LEVEL_ERRORS * noise / np.sqrt(widths)
    agrees = (np.maximum.accumulate(means - margins) <= means) & (means <= np.minimum.accumulate(means + margins))
    return int(widths[np.cumprod(agrees).sum() - 1])


def _recent_slope(positions: Floats, values: Floats) -> float:
    """Return the slope of a line that fits the recent points best. `positions` go from 0 to 1."""
    weights = np.exp((positions - 1) / SLOPE_SHARE)
    centred = positions - np.average(positions, weights=weights)
    return float((weights * centred) @ (values - values[-1]) / (weights @ centred**2))
