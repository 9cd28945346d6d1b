"""AUC: of two cases with different outcomes, how often the better one has the higher score. A tie counts half."""

import math
from collections.abc import Sequence

import numpy as np

from whyrl.stats.intervals import Estimate, t_quantile, wilson, z_quantile

Pair = tuple[float, float]  # a score, and the outcome. Outcomes may be graded, not only 0 or 1


def auc(cases: Sequence[Pair]) -> float | None:
    """None if all the outcomes are alike."""
    agreeing, compared = _tally(cases, cases)
    return float(agreeing / compared) if compared else None


def auc_interval(clusters: Sequence[Sequence[Pair]]) -> Estimate:
    """Over all cases, with a 95% interval from leaving out one cluster at a time."""
    clusters = [cluster for cluster in clusters if cluster]
    cases, n = np.array([case for cluster in clusters for case in cluster]), len(clusters)
    against_all = np.array([_tally(cluster, cases) for cluster in clusters]).reshape(-1, 2)
    total = against_all.sum(0)
    if not total[1]:
        return Estimate(math.nan, math.nan, math.nan, 0)
    mean = float(total[0] / total[1])
    rest = total - 2 * against_all + np.array([_tally(cluster, cluster) for cluster in clusters])
    if not rest[:, 1].all():  # one cluster holds every success, or every failure
        return Estimate(mean, 0.0, 1.0, n)
    # The rarer outcome is what the estimate rests on.
    worst, best = cases[:, 1].min(), cases[:, 1].max()
    rarer = min(sum(any(outcome != end for _, outcome in cluster) for cluster in clusters) for end in (worst, best))
    variance = (n - 1) * float(np.var(rest[:, 0] / rest[:, 1])) * (t_quantile(max(1, rarer - 1)) / z_quantile()) ** 2
    # As a proportion of so many trials, so that it stays inside 0 to 1, and has a width where nothing varied.
    trials = mean * (1 - mean) / variance if variance > 1e-12 else rarer
    return Estimate(mean, *wilson(mean * trials, trials), n)


def _tally(some: Sequence[Pair] | np.ndarray, others: Sequence[Pair] | np.ndarray) -> np.ndarray:
    """Of the pairs with one case from each whose outcomes differ: how many the scores order rightly, and how many."""
    gaps = np.reshape(some, (-1, 1, 2)) - np.reshape(others, (1, -1, 2))
    by_score, by_outcome = np.moveaxis(np.sign(gaps.round(9)), -1, 0)
    compared = np.count_nonzero(by_outcome)
    return np.array([(compared + (by_score * by_outcome).sum()) / 2, compared])
