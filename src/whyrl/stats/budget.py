"""What a claim costs in items and seeds, by the normal approximation: 95% confidence, 80% power."""

import math
from statistics import NormalDist

from whyrl.stats.intervals import z_quantile

Z_POWER = NormalDist().inv_cdf(0.8)


def half_width(items: int) -> float:
    """Of the interval around an accuracy of one half, where it is widest."""
    return z_quantile() * math.sqrt(0.25 / items)


def seeds_needed(delta: float, sigma: float) -> int:
    """Seeds an arm to detect a gain of `delta`, when one configuration's score varies by `sigma` from seed to seed."""
    return max(1, math.ceil(2 * ((z_quantile() + Z_POWER) * sigma / delta) ** 2))
