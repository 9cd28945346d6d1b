"""Tell whether a pattern has grown more or less common, and from which step. A group counts as one draw."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from whyrl.stats.series import Floats

MIN_Z = 3.0
MIN_WINDOW = 6  # groups
# These fractions of the groups count as early and late. A quick change needs a narrow window, and a noisy one a wide.
WINDOWS = ((0.25, 0.2), (0.1, 0.2), (0.04, 0.2), (0.4, 0.4))
ONSET_FRACTION = 0.1  # The onset is the step at which the trend has covered this much of its change.
CURVE_POINTS = 16


@dataclass(frozen=True)
class PatternTrend:
    early: float
    late: float
    onset: int
    curve: tuple[float, ...]


def find_trend(
    values: Floats, groups: NDArray, steps: NDArray, sign: int, since: int | None = None
) -> PatternTrend | None:
    """Return the trend if the values have clearly moved in the direction of `sign`, from the step `since` on."""
    known = np.isfinite(values)
    _, firsts, labels, sizes = np.unique(groups[known], return_index=True, return_inverse=True, return_counts=True)
    means, steps = np.bincount(labels, values[known]) / sizes, steps[known][firsts]
    if len(means) < 2 * MIN_WINDOW:
        return None
    start = int(np.searchsorted(steps, steps[0] if since is None else since))
    for fractions in WINDOWS:
        size, late_size = (max(MIN_WINDOW, round(fraction * len(means))) for fraction in fractions)
        first, late = max(0, start - size), means[-late_size:]
        if first + size + late_size <= len(means) and _has_moved(means[first : first + size], late, sign):
            break
    else:
        return None
    early = means[first : first + size].mean()
    if not start:  # A narrower window shows better where a quick change began.
        early = sign * min(sign * early, sign * means[: max(MIN_WINDOW, size // 4)].mean())
    smooth = isotonic_regression(means[first:], increasing=sign > 0).x
    moved = sign * (smooth - early) >= ONSET_FRACTION * abs(late.mean() - early)
    onset = int(steps[max(start, first + int(moved.argmax()))])
    curve = tuple(float(part.mean()) for part in np.array_split(means, min(CURVE_POINTS, len(means))))
    return PatternTrend(float(early), float(late.mean()), onset, curve)


def _has_moved(early: Floats, late: Floats, sign: int) -> bool:
    change = sign * (late.mean() - early.mean())
    # A small window may hold no variation by chance, so its variance is at least half of that of both together.
    least = np.concatenate([early, late]).var(ddof=1) / 2
    error = np.sqrt(sum(max(each.var(ddof=1), least if len(each) < 30 else 0) / len(each) for each in (early, late)))
    return bool(change > MIN_Z * error and change >= max(0.02, 0.08 * abs(early.mean())))
