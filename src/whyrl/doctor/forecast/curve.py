"""Predict a reward curve's mean over the last tenth of the steps up to a later step, with an 80% interval.

The curve is summarised by its present level, the error of that level, and the gain that its slope and its spread
suggest. Four weights turn these into an interval. benchmarks/forecast.py fits them to public runs. Where the curve has
a clear trend, the interval also reaches from the present level to where that trend leads.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from whyrl.doctor.forecast.trend import Trend, last_agreeing, recent_trend
from whyrl.doctor.signals import max_score
from whyrl.stats.series import Floats

TARGET_SHARE = 0.1
LEVEL_SHARE = 0.4  # the level is a mean over at most this share of the curve
TREND_SHARE = 0.5  # the median is this far along the way to where a clear trend leads
SLOPE_SHARE = 0.25  # a point's weight in the slope falls by a factor of e over this share of the curve
TYPICAL_POINTS, MATURITY = 25, 0.3  # a curve of fewer points has more of its change ahead, by this power


class Weights(NamedTuple):
    gain: float  # how much of the suggested gain the median takes
    error: float  # the interval's half-width, in standard errors, if no gain is suggested
    above: float  # how far the interval reaches above the median, as a multiple of the suggested gain
    below: float


FITTED = Weights(gain=0.12, error=2.28, above=0.7, below=0.3)


@dataclass(frozen=True)
class CurveSummary:
    """What a forecast knows of a curve. Levels, errors and gains are in the curve's own unit.

    Each number may also be an array, with an entry for each of many curves.
    """

    level: float
    noise: float  # the standard deviation of one recent point around the trend
    error: float  # of the level as an estimate of the later mean, if the curve stayed flat
    gain: float
    trend: Trend
    spread: float  # the standard deviation of the whole curve
    reach: float  # how many times longer the curve will be, in the middle of the steps that are predicted
    points_ahead: float  # how many points of the last tenth are still to come
    points_known: int  # how many of its points are already logged
    sum_known: float
    bounds: tuple[float, float]

    def complete(self, predictions: Floats) -> Floats:
        """Turn predictions for the points ahead into ones for the whole last tenth."""
        ahead = np.clip(predictions, *self.bounds) * self.points_ahead
        return (ahead + self.sum_known) / (self.points_ahead + self.points_known)


def summarize(steps: Floats, values: Floats, step: float) -> CurveSummary:
    """Summarise a curve of finite values that ends before `step`."""
    count, span = len(values), steps[-1] - steps[0]
    start = max(steps[-1], (1 - TARGET_SHARE) * step)
    reach = ((start + step) / 2 - steps[0]) / span
    points_ahead = max(1.0, (step - start) * (count - 1) / span)
    noise = float(np.sqrt(np.mean(np.diff(values[-max(4, count // 2) - 1 :]) ** 2) / 2))
    window = _level_window(values, noise)
    spread = float(values.std())
    trend = recent_trend(steps, values, (start + step) / 2 - steps[-1])
    mean, known = float(values[-window:].mean()), values[steps > (1 - TARGET_SHARE) * step]
    # Only `trend` carries a fall forward: in real runs, a reward that dips comes back about as often as not.
    rise = max(0.0, _recent_slope((steps - steps[0]) / span, values))
    return CurveSummary(
        level=mean + trend.significance * (trend.level - mean),  # a mean lags behind a trend
        noise=noise,
        error=noise * float(np.sqrt(1 / window + 1 / points_ahead)),
        gain=float((rise + 2 * spread * (count / TYPICAL_POINTS) ** -MATURITY) * (np.sqrt(reach) - 1)),
        trend=trend,
        spread=spread,
        reach=float(reach),
        points_ahead=float(points_ahead),
        points_known=len(known),
        sum_known=float(known.sum()),
        bounds=(0.0 if values.min() >= 0 else -np.inf, max_score(values) or np.inf),
    )


def predict(curve: CurveSummary, weights: Weights = FITTED) -> Floats:
    """Return the interval's lower end, the median, and the upper end."""
    level, trend, error = curve.level, curve.trend, weights.error * curve.error
    gain = curve.gain * (1 - trend.weight * (trend.change < 0))
    centre, room = level + weights.gain * gain, trend.weight * trend.change
    low = np.minimum(centre - np.hypot(error, weights.below * gain), level + np.minimum(room, 0) - trend.weight * error)
    high = np.maximum(
        centre + np.hypot(error, weights.above * gain), level + np.maximum(room, 0) + trend.weight * error
    )
    along_trend = TREND_SHARE * (np.clip(level + trend.change, *curve.bounds) - level)
    median = level + (1 - trend.weight) * weights.gain * curve.gain + trend.weight * along_trend
    return curve.complete(np.array([low, np.clip(median, low, high), high]))


def _level_window(values: Floats, noise: float) -> int:
    """Return the most final points whose mean agrees with that of every shorter window, so that a cliff is followed."""
    widths = np.unique(np.geomspace(3, max(3, LEVEL_SHARE * len(values)), 8).round().astype(int))
    means = np.array([values[-width:].mean() for width in widths])
    return int(widths[last_agreeing(means, noise / np.sqrt(widths))])


def _recent_slope(positions: Floats, values: Floats) -> float:
    """Return the slope of a line that fits the recent points best. `positions` go from 0 to 1."""
    weights = np.exp((positions - 1) / SLOPE_SHARE)
    centred = positions - np.average(positions, weights=weights)
    return float((weights * centred) @ (values - values[-1]) / (weights @ centred**2))
