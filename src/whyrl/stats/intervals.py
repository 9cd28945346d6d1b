"""This estimates mean scores, pass@k and AUC. The item is the unit: its samples are a cluster, not independent."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

ALPHA = 0.05

Samples = Sequence[float | None]  # the scores of one item; None is unscored
Pair = tuple[float, float]  # a score and the true outcome, which need not be 0 or 1


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float
    n: int  # items


def mean_interval(clusters: Sequence[Samples]) -> Estimate:
    """Return the mean over items of each item's mean, with a 95% interval. Items without samples are left out.

    An unscored sample counts as the lowest score in the mean, and the interval allows for its having had the highest.
    """
    if all(score is None for cluster in clusters for score in cluster):
        return Estimate(math.nan, math.nan, math.nan, 0)
    scale = score_range(clusters)
    worst, best = (_scored_interval([filled(cluster, end) for cluster in clusters], scale == (0, 1)) for end in scale)
    return Estimate(worst.mean, worst.low, max(worst.high, best.high), worst.n)


def _scored_interval(clusters: Sequence[Sequence[float]], is_proportion: bool) -> Estimate:
    means = np.array([math.fsum(cluster) / len(cluster) for cluster in clusters if len(cluster)])
    n = len(means)
    mean = float(means.mean())
    if is_proportion:
        return Estimate(mean, *_proportion_interval(mean, _effective_size(means)), n)
    half_width = t_quantile(n - 1) * math.sqrt(variance_of_mean(means)) if n > 1 else math.inf
    return Estimate(mean, mean - half_width, mean + half_width, n)


def variance_of_mean(values: np.ndarray) -> float:
    """Return the variance of the mean, raised where most values are equal: a few exceptions say little about their
    rate.

    Up to two more exceptions are assumed, each as large as the largest seen. If no values are equal, none is.
    """
    n = len(values)
    levels, counts = np.unique(values.round(12), return_counts=True)
    tied = (counts.max() - 1) / (n - 1)
    largest = np.abs(values - levels[counts.argmax()]).max()
    return float(values.var(ddof=1) / n + 2 * tied * (largest / n) ** 2)


def _effective_size(means: np.ndarray) -> float:
    """Return how many pass-or-fail items would be as precise as these. It is never fewer than there are."""
    n, mean = len(means), means.mean()
    if n == 1:
        return 1.0
    variance = n * means.var(ddof=1) * (t_quantile(n - 1) / z_quantile()) ** 2
    # Where items are mostly all-or-nothing, one that goes wholly the other way may just not have been drawn.
    unseen = max(np.isin(means, (0, 1)).mean(), 1 / n)
    return n * max(1.0, float((n * mean * (1 - mean) + unseen) / (variance + unseen)))


def _proportion_interval(mean: float, n: float) -> tuple[float, float]:
    """Return Wilson's interval, with a Poisson bound within 3 counts of an edge, where it covers as little as 84%."""
    from scipy.special import gammaincinv

    low, high = wilson(mean * n, n)
    if 0 < (successes := mean * n) < 3.5:
        low = min(low, float(gammaincinv(successes, ALPHA)) / n)
    if 0 < (failures := (1 - mean) * n) < 3.5:
        high = max(high, 1 - float(gammaincinv(failures, ALPHA)) / n)
    return max(low, 0.0), min(high, 1.0)


def z_quantile(alpha: float = ALPHA) -> float:
    """Return the number of standard errors from the mean to each end of a two-sided interval."""
    return -NormalDist().inv_cdf(alpha / 2)


def t_quantile(dof: float, alpha: float = ALPHA) -> float:
    """Return the equivalent of `z_quantile` for a standard error that is estimated with `dof` degrees of freedom."""
    from scipy.special import stdtrit

    return -float(stdtrit(dof, alpha / 2)) if dof > 0 else math.inf


def wilson(successes: float, n: float) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a proportion."""
    if n == 0:
        return 0.0, 1.0
    z = z_quantile()
    centre = (successes + z**2 / 2) / (n + z**2)
    half_width = z * math.sqrt(successes * (1 - successes / n) + z**2 / 4) / (n + z**2)
    return (centre - half_width if successes > 0 else 0.0), (centre + half_width if successes < n else 1.0)


def score_range(clusters: Iterable[Samples]) -> tuple[float, float]:
    """Return the lowest and the highest score that a sample can be taken to have. The range covers at least 0 to 1."""
    scores = {0.0, 1.0, *(score for cluster in clusters for score in cluster if score is not None)}
    return min(scores), max(scores)


def filled(samples: Samples, value: float) -> list[float]:
    return [value if score is None else score for score in samples]


def pass_at_k(n: int, c: int, k: int) -> float:
    """Estimate, without bias, the probability that one of `k` samples is right, given `c` right among `n`."""
    if not (0 <= c <= n and 1 <= k <= n):
        raise ValueError(f"pass@{k} cannot be estimated from {c} right among {n} samples")
    return 1 - math.comb(n - c, k) / math.comb(n, k)


def tries_up_to(samples: int) -> list[int]:
    """Return the values of k at which pass@k is reported: the powers of two, and the number of samples."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def auc(cases: Sequence[Pair]) -> float | None:
    """Return how often the case with the better outcome has the higher score, or None if all outcomes are equal.

    Equal scores count half.
    """
    concordant, compared = _count_concordant(cases, cases)
    return float(concordant / compared) if compared else None


def auc_interval(clusters: Sequence[Sequence[Pair]]) -> Estimate:
    """Return the AUC over all cases, with a 95% jackknife interval that leaves out one cluster at a time."""
    clusters = [cluster for cluster in clusters if cluster]
    cases, n = np.array([case for cluster in clusters for case in cluster]), len(clusters)
    against_all = np.array([_count_concordant(cluster, cases) for cluster in clusters]).reshape(-1, 2)
    total = against_all.sum(0)
    if not total[1]:
        return Estimate(math.nan, math.nan, math.nan, 0)
    mean = float(total[0] / total[1])
    rest = total - 2 * against_all + np.array([_count_concordant(cluster, cluster) for cluster in clusters])
    if not rest[:, 1].all():  # one cluster holds every success, or every failure
        return Estimate(mean, 0.0, 1.0, n)
    # The precision depends on how many clusters have the rarer outcome.
    worst, best = cases[:, 1].min(), cases[:, 1].max()
    rarer = min(sum(any(outcome != end for _, outcome in cluster) for cluster in clusters) for end in (worst, best))
    variance = (n - 1) * float(np.var(rest[:, 0] / rest[:, 1])) * (t_quantile(max(1, rarer - 1)) / z_quantile()) ** 2
    # Treat the AUC as a proportion, so that the interval stays within 0 to 1 and has a width even if nothing varied.
    trials = mean * (1 - mean) / variance if variance > 1e-12 else rarer
    return Estimate(mean, *wilson(mean * trials, trials), n)


def _count_concordant(some: Sequence[Pair] | np.ndarray, others: Sequence[Pair] | np.ndarray) -> np.ndarray:
    """Among pairs of one case from each whose outcomes differ, return the number ordered correctly, and the total."""
    gaps = np.reshape(some, (-1, 1, 2)) - np.reshape(others, (1, -1, 2))
    by_score, by_outcome = np.moveaxis(np.sign(gaps.round(9)), -1, 0)
    compared = np.count_nonzero(by_outcome)
    return np.array([(compared + (by_score * by_outcome).sum()) / 2, compared])
