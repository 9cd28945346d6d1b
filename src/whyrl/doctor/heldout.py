"""How far a held-out score can be trusted."""

import numpy as np

from whyrl.stats.series import Floats, Series

ASSUMED_ITEMS = 200  # of a set whose size is not logged, until its scores show their own scatter
SMALL_SET = 50


def full_marks(scores: Floats) -> float | None:
    """1 for fractions, 100 for percentages, None for any other scale."""
    if scores.min() < 0 or scores.max() > 100:
        return None
    if scores.max() <= 1:
        return 1.0
    return 100.0 if scores.max() > 10 else None


def visible_items(shares: Floats) -> int | None:
    """The size of a small set, where every score is a whole number of items, as 0.233 and 0.267 are of 30."""
    distinct = np.unique(shares[(shares > 0) & (shares < 1)])
    if np.allclose(distinct, distinct.round(2), atol=1e-6):  # that may be mere rounding
        return None
    # One score alone fits many sizes, so it must fit exactly, and the tiniest sets are not believed.
    fewest, tolerance = (5, 5.1e-4) if len(distinct) > 1 else (25, 1e-6)
    sizes = np.arange(fewest, 65)[:, None]
    fits = (np.abs(distinct - (distinct * sizes).round() / sizes) < tolerance).all(axis=1)
    return int(sizes[fits.argmax(), 0]) if fits.any() else None


def with_error(scores: Series, items: int | None) -> Series:
    """The scores with the standard error of one evaluation: from the set's size, their own scatter, or both."""
    values = scores.values
    marks = full_marks(values)
    # The typical move between evaluations is about one error, once they are too many for real moves to be typical.
    scatter = 1.05 * float(np.median(np.abs(np.diff(values)))) if len(values) >= (12 if items else 8) else 0.0
    if marks is None and items and np.abs(values).max() <= 1:  # the mean of scores such as ±1
        variance = max(1 - float(values.mean()) ** 2, 1 / items)
        return Series(scores.steps, values, max(scatter, float(np.sqrt(variance / items))))
    if marks is None:
        guess = float(np.abs(values).max()) * (0.01 if scatter else 0.07)
        return Series(scores.steps, values, max(scatter, guess, 1e-9))
    items = items or visible_items(values / marks)

    def error(size: int) -> float:
        share = np.clip(values.mean() / marks, 1 / (size + 2), 1 - 1 / (size + 2))
        return marks * float(np.sqrt(share * (1 - share) / size))

    # Scatter beyond what even a small set would show is the model swinging, not the measurement.
    scatter = min(scatter, error(min(items or SMALL_SET, SMALL_SET)))
    return Series(scores.steps, values, max(scatter, error(items or ASSUMED_ITEMS * (10 if scatter else 1))))
