"""Signals are thinned and smoothed here for drawing. Each function's cost is linear in the number of points."""

import math

import numpy as np
from numpy.typing import NDArray

from whyrl.runs import Signal

Floats = NDArray[np.float64]

# Signals that range over orders of magnitude, where one spike would flatten everything else.
HEAVY_TAILED = {"kl", "teacher_kl", "drift/kl", "grad_norm", "mismatch", "ratio_max", "time/step", "time/sample"}
SMOOTH_FROM = 50  # points; fewer are easy to read as they are, and smoothing would blur their onsets
SMOOTH_POINTS = 400


def keep_extremes(values: Floats, limit: int) -> NDArray[np.int64]:
    """Return about `limit` indices: both ends, and each bucket's lowest, highest and first non-finite value."""
    if len(values) <= limit:
        return np.arange(len(values))
    finite = np.isfinite(values)
    lows, highs = np.where(finite, values, np.inf), np.where(finite, values, -np.inf)
    kept = {0, len(values) - 1}
    for bucket in np.array_split(np.arange(len(values)), limit // 2):
        kept.update((bucket[lows[bucket].argmin()], bucket[highs[bucket].argmax()]))
        kept.update(bucket[~finite[bucket]][:1])
    return np.array(sorted(kept))


def typical_value(name: str, values: Floats) -> float:
    """Return the mean of `values`, or the median for a heavy-tailed signal. It is NaN if most are not finite."""
    finite = values[np.isfinite(values)]
    if not len(finite) or 2 * len(finite) < len(values):
        return float("nan")
    with np.errstate(over="ignore"):
        return float(np.median(finite) if name in HEAVY_TAILED else finite.mean())


def ends(name: str, signal: Signal) -> tuple[float, float]:
    """Return the signal's typical value over the first and over the last twentieth of its points."""
    count = max(1, len(signal.values) // 20)
    return typical_value(name, signal.values[:count]), typical_value(name, signal.values[-count:])


def smoothing_radius(points: int) -> int:
    """Return how many points on each side of a point its smoothed value covers."""
    return max(2, min(points // 30, math.isqrt(points)), points // (2 * SMOOTH_POINTS))


def smooth(name: str, signal: Signal) -> tuple[NDArray[np.int64], Floats]:
    """Return the steps and values of a moving window that widens with the run. It is centred, so it lags no onset."""
    points = len(signal.values)
    radius = smoothing_radius(points)
    centres = np.unique(np.linspace(0, points - 1, SMOOTH_POINTS).round().astype(np.int64))
    windows = (signal.values[max(0, centre - radius) : centre + radius + 1] for centre in centres)
    return signal.steps[centres], np.array([typical_value(name, window) for window in windows])


def suits_log_scale(name: str, values: Floats) -> bool:
    finite = values[np.isfinite(values)]
    positive = finite[finite > 0]
    if name not in HEAVY_TAILED or not len(positive) or len(positive) < 0.8 * len(finite):
        return False
    return bool(positive.max() / 30 > np.quantile(positive, 0.25))
