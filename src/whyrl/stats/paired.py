"""Two arms are compared item by item. An item's samples are one cluster, and seeds are a second source of noise.

Experiment sizes are planned by the normal approximation, for 95% confidence and 80% power.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist
from typing import Literal

import numpy as np

from whyrl.errors import InputError
from whyrl.stats.intervals import ALPHA, Samples, filled, score_range, t_quantile, variance_of_mean, z_quantile

Z_POWER = NormalDist().inv_cdf(0.8)

Scores = Mapping[str, Samples]  # for one seed: item id -> the scores of its samples
Scored = Mapping[str, Sequence[float]]  # the same, with no sample unscored
Verdict = Literal["better", "worse", "unresolved"]

MIN_GAP = 0.01  # as a fraction of the scores' range. Planning for less gives sizes that nobody can afford
UNBALANCED_RATIO = 1.5  # arms are unbalanced if one has this many times the other's samples


@dataclass(frozen=True)
class ExperimentPlan:
    """An experiment of this size would detect a true gap of `delta` four times in five."""

    delta: float
    items: int
    seeds: int  # per arm


@dataclass(frozen=True)
class Comparison:
    n: int  # paired items
    delta: float  # B minus A
    ci: tuple[float, float]
    verdict: Verdict
    means: tuple[float, float]  # A's and B's
    seeds: tuple[int, int]
    confidence: float  # of `ci`: 0.95, or more when it is one of several comparisons
    to_settle: ExperimentPlan | None  # when unresolved, unless the interval already rules out any gap worth having
    scale: tuple[float, float] = (0.0, 1.0)  # the range of the scores; they are proportions only if it is 0 to 1
    unscored: tuple[float, float] = (0.0, 0.0)  # the fraction of A's samples, and of B's
    confounds: list[str] = field(default_factory=list)  # why a difference is no evidence that either model is better

    def with_confounds(self, reasons: Sequence[str]) -> "Comparison":
        """Withhold the verdict, if there is any reason to."""
        if not reasons:
            return self
        confounds = list(dict.fromkeys([*self.confounds, *reasons]))
        return replace(self, verdict="unresolved", to_settle=None, confounds=confounds)


@dataclass(frozen=True)
class SeedNoise:
    """One arm's seeds add this much to the variance of its mean."""

    variance: float
    shared: float  # the part that the items' variance holds too: each seed's noise on each item
    seeds: int


def compare(a: Sequence[Scores], b: Sequence[Scores], *, comparisons: int = 1) -> Comparison:
    """Compare two arms, each with one `Scores` per seed. An arm with one seed is taken as one fixed model.

    Every seed must hold the same ids. `comparisons` is the number of sets or checkpoints looked at, which share the 5%
    of false verdicts. An unscored sample counts as the lowest score in the means. The interval allows for any score
    that it could have had, except that an item with no score in either arm is taken not to have changed.
    """
    items = _paired_items(a, b)
    scale = lowest, highest = score_range(seed[item] for seed in (*a, *b) for item in items)
    ever_scored = {item for item in items if any(score is not None for seed in (*a, *b) for score in seed[item])}

    def fill(arm: Sequence[Scores], value: float) -> list[Scored]:
        values = {item: value if item in ever_scored else lowest for item in items}
        return [{item: filled(list(seed[item]) or [None], values[item]) for item in items} for seed in arm]

    def compare_assuming(in_a: float, in_b: float) -> Comparison:
        return _compare_scored(fill(a, in_a), fill(b, in_b), items, ALPHA / comparisons)

    unscored = _unscored_fraction(a), _unscored_fraction(b)
    base = replace(compare_assuming(lowest, lowest), scale=scale, unscored=unscored)
    if not any(unscored):
        return base
    bounds = [*base.ci, *compare_assuming(highest, lowest).ci, *compare_assuming(lowest, highest).ci]
    widened = replace(base, ci=(min(bounds), max(bounds)))
    if base.verdict == "unresolved" or not min(bounds) <= 0 <= max(bounds):
        return widened
    reason = (
        f"The grader left {unscored[0]:.1%} and {unscored[1]:.1%} of the two models' samples unscored, "
        "and those could account for the difference. Make it score them."
    )
    return widened.with_confounds([reason])


def compare_sets(
    a: Mapping[str, Sequence[Scores]], b: Mapping[str, Sequence[Scores]], *, comparisons: int = 1
) -> tuple[Comparison, dict[str, Comparison]]:
    """Compare all the sets' items as one pool, and each set by its name. Each of these counts as a comparison."""
    comparisons *= num_comparisons(len(a))
    sets = {name: compare(a[name], b[name], comparisons=comparisons) for name in a}
    pooled = compare(_pooled(a), _pooled(b), comparisons=comparisons) if len(sets) > 1 else next(iter(sets.values()))
    return pooled, sets


def num_comparisons(sets: int) -> int:
    """Return the number of comparisons that these sets take: one each and, if there are several, one for their pool."""
    return sets + (sets > 1)


def half_width(items: int) -> float:
    """Return the half-width of the interval around an accuracy of one half, where it is widest."""
    return z_quantile() * math.sqrt(0.25 / items)


def seeds_needed(delta: float, sigma: float) -> int:
    """Return the seeds per arm that detect a gain of `delta`, if scores vary by `sigma` from seed to seed."""
    return max(1, math.ceil(2 * ((z_quantile() + Z_POWER) * sigma / delta) ** 2))


def _unscored_fraction(arm: Sequence[Scores]) -> float:
    missing = [score is None for seed in arm for samples in seed.values() for score in list(samples) or [None]]
    return float(np.mean(missing))


def _compare_scored(a: Sequence[Scored], b: Sequence[Scored], items: list[str], alpha: float) -> Comparison:
    means_a, means_b = _item_means(a, items), _item_means(b, items)
    differences = (means_b.mean(axis=0) - means_a.mean(axis=0)).round(12)
    delta = float(differences.mean().round(12))
    samples = [seed[item] for seed in (*a, *b) for item in items]
    levels = {score for cluster in samples for score in cluster}
    span = max(1, max(levels)) - min(0, min(levels))

    # This is the least by which one item's mean can move, if scores are pass or fail.
    resolution = len(items) * 2 / sum(map(len, samples)) if levels <= {0, 1} else 0.0
    item_variance = max(_item_variance(differences, resolution, span), _unbalanced_variance(a, b, items))
    noise = [_seed_noise(means) for means in (means_a, means_b) if len(means) > 1]
    margin = _half_width(item_variance, len(items), noise, alpha)
    low, high = _widen_small_sample(delta - margin, delta + margin, differences, alpha, pass_fail=resolution > 0)
    if span == 1 or len(items) == 1:
        low, high = max(low, -span), min(high, span)

    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "unresolved"
    gap = max(abs(delta), MIN_GAP * span)
    is_open = verdict == "unresolved" and max(-low, high) > MIN_GAP * span
    return Comparison(
        n=len(items),
        delta=delta,
        ci=(float(low), float(high)),
        verdict=verdict,
        means=(float(means_a.mean()), float(means_b.mean())),
        seeds=(len(a), len(b)),
        confidence=1 - alpha,
        to_settle=_plan_experiment(gap, differences, item_variance, noise, alpha) if is_open else None,
    )


def _pooled(arm: Mapping[str, Sequence[Scores]]) -> list[Scores]:
    return [
        {f"{name}/{item}": samples for name, scores in zip(arm, seed, strict=True) for item, samples in scores.items()}
        for seed in zip(*arm.values(), strict=True)
    ]


def _paired_items(a: Sequence[Scores], b: Sequence[Scores]) -> list[str]:
    ids = set(a[0])
    for seed in (*a, *b):
        if extra := ids ^ set(seed):
            raise InputError(f"{len(extra)} items, such as `{min(extra)}`, are not in every arm. Score the same items.")
    if not ids or 1 in (_unscored_fraction(a), _unscored_fraction(b)):
        raise InputError("No item has a score in both arms. Find out why the grader left them unscored.")
    return sorted(ids)


def _item_means(arm: Sequence[Scored], items: list[str]) -> np.ndarray:
    """Return each item's mean score, with the shape [seeds, items]."""
    return np.array([[math.fsum(seed[item]) / len(seed[item]) for item in items] for seed in arm])


def _item_variance(differences: np.ndarray, resolution: float, span: float) -> float:
    n = len(differences)
    if n == 1:
        return span**2
    if np.ptp(differences) > 0:
        return variance_of_mean(differences)
    # Every item moved alike, or none did. That is not certainty: assume two exceptions.
    return 2 * ((resolution or abs(differences[0]) or span) / n) ** 2


def _unbalanced_variance(a: Sequence[Scored], b: Sequence[Scored], items: list[str]) -> float:
    """Return a floor for arms with unequal sample counts: the variance if each item's samples were split at random.

    One sample per item can miss every rare success that sixteen find. The differences then look small and steady.
    """
    clusters = [[[score for seed in arm for score in seed[item]] for item in items] for arm in (a, b)]
    per_seed = [sum(map(len, arm)) / len(seeds) for arm, seeds in zip(clusters, (a, b), strict=True)]
    if max(per_seed) < UNBALANCED_RATIO * min(per_seed):
        return 0.0
    variances = [np.var(x + y, ddof=1) * (1 / len(x) + 1 / len(y)) for x, y in zip(*clusters, strict=True)]
    return float(np.sum(variances)) / len(items) ** 2


def _seed_noise(means: np.ndarray) -> SeedNoise:
    """Run a two-way analysis of variance on `means`, whose shape is [seeds, items]."""
    seeds, n = means.shape
    residuals = means - means.mean(axis=0) - means.mean(axis=1, keepdims=True) + means.mean()
    residual = (residuals**2).sum() / ((seeds - 1) * max(1, n - 1))
    return SeedNoise(float(means.mean(axis=1).var(ddof=1)) / seeds, float(residual) / (seeds * n), seeds)


def _half_width(item_variance: float, n: int, noise: list[SeedNoise], alpha: float) -> float:
    """Return the half-width. Items and seeds each get their own t quantile, so many items cannot offset few seeds."""
    squared = t_quantile(n - 1, alpha) ** 2 * item_variance
    if seed_variance := sum(arm.variance for arm in noise):
        dof = 1 / sum((arm.variance / seed_variance) ** 2 / (arm.seeds - 1) for arm in noise)  # Welch's approximation
        counted_twice = z_quantile(alpha) ** 2 * sum(arm.shared for arm in noise)
        squared += max(0.0, t_quantile(dof, alpha) ** 2 * seed_variance - counted_twice)
    return math.sqrt(squared)


def _widen_small_sample(
    low: float, high: float, differences: np.ndarray, alpha: float, *, pass_fail: bool
) -> tuple[float, float]:
    """Widen the interval for two limits of a small sample that no variance shows."""
    if np.count_nonzero(differences) < _min_changed_items(alpha):
        low, high = min(low, 0.0), max(high, 0.0)
    if pass_fail:
        # About 3 items in n could flip outright without one being drawn. This moves no end across zero.
        delta, unseen = differences.mean(), 1 - alpha ** (1 / len(differences))
        low = min(low, delta - unseen) if low <= 0 else low
        high = max(high, delta + unseen) if high >= 0 else high
    return low, high


def _min_changed_items(alpha: float) -> int:
    """Return the fewest changed items that can be significant in a sign test. At 95%, that is six."""
    return math.ceil(math.log2(2 / alpha))


def _plan_experiment(
    gap: float, differences: np.ndarray, item_variance: float, noise: list[SeedNoise], alpha: float
) -> ExperimentPlan:
    n, seeds = len(differences), max((arm.seeds for arm in noise), default=1)
    allowed = (gap / (z_quantile(alpha) + Z_POWER)) ** 2
    # Items and seeds get half of the allowed variance each, and one that needs less leaves the rest to the other.
    for_items = allowed - min(sum(arm.variance for arm in noise), allowed / 2)
    for_seeds = allowed - min(item_variance, allowed / 2)
    # A gap cannot be had without changing that fraction of the items, however few have changed so far.
    changed = max(np.count_nonzero(differences) / n, min(gap, 1.0))
    items = max(n, math.ceil(n * item_variance / for_items), math.ceil(_min_changed_items(alpha) / changed))
    if not noise:
        return ExperimentPlan(gap, max(items, n + 1), 1)
    # The second term allows for the t quantile of a few seeds.
    seed_spread = sum(arm.variance * arm.seeds for arm in noise)
    enough = math.ceil(seed_spread / for_seeds + z_quantile(alpha) ** 2 / (2 * len(noise)))
    return ExperimentPlan(gap, items, max(enough, seeds + (items == n)))
