"""Is B better than A? Items are paired, an item's samples are one cluster, and seeds are a second source of noise.

What a claim costs in items and seeds, by the normal approximation: 95% confidence, 80% power.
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

Scores = Mapping[str, Samples]  # one seed's: item id -> the scores of its samples
Scored = Mapping[str, Sequence[float]]  # the same, with no sample unscored
Verdict = Literal["better", "worse", "unresolved"]

SMALLEST_GAP = 0.01  # of the scores' range: planning for less gives sizes that nobody can afford
LOPSIDED = 1.5  # one arm's samples over the other's


def half_width(items: int) -> float:
    """Of the interval around an accuracy of one half, where it is widest."""
    return z_quantile() * math.sqrt(0.25 / items)


def seeds_needed(delta: float, sigma: float) -> int:
    """Seeds an arm to detect a gain of `delta`, when one configuration's score varies by `sigma` from seed to seed."""
    return max(1, math.ceil(2 * ((z_quantile() + Z_POWER) * sigma / delta) ** 2))


@dataclass(frozen=True)
class Plan:
    """The size of experiment that would detect a true gap of `delta` four times in five."""

    delta: float
    items: int
    seeds: int  # an arm


@dataclass(frozen=True)
class Comparison:
    n: int  # paired items
    delta: float  # B minus A
    ci: tuple[float, float]
    verdict: Verdict
    means: tuple[float, float]  # A's and B's
    seeds: tuple[int, int]
    confidence: float  # of `ci`: 0.95, or more when it is one of several comparisons
    to_settle: Plan | None  # when unresolved, unless the interval already rules out any gap worth having
    scale: tuple[float, float] = (0.0, 1.0)  # the range of the scores; they are proportions only if it is 0 to 1
    unscored: tuple[float, float] = (0.0, 0.0)  # the fraction of A's samples, and of B's
    confounds: list[str] = field(default_factory=list)  # why a difference is no evidence that either model is better

    def confounded(self, reasons: Sequence[str]) -> "Comparison":
        """Withhold the verdict, if there is any reason to."""
        if not reasons:
            return self
        confounds = list(dict.fromkeys([*self.confounds, *reasons]))
        return replace(self, verdict="unresolved", to_settle=None, confounds=confounds)


@dataclass(frozen=True)
class SeedNoise:
    """What one arm's seeds add to the variance of its mean."""

    variance: float
    shared: float  # the part that the items' variance holds too: each seed's luck on each item
    seeds: int


def compare(a: Sequence[Scores], b: Sequence[Scores], *, comparisons: int = 1) -> Comparison:
    """Compare two arms, each with one `Scores` a seed. An arm with one seed is taken as one fixed model.

    Every seed must hold the same ids. `comparisons` is the number of sets or checkpoints looked at, which share the 5%
    of false verdicts. An unscored sample counts as the lowest score in the means. The interval allows for any score
    that it could have had, except that an item with no score in either arm is taken not to have changed.
    """
    items = _paired_items(a, b)
    scale = lowest, highest = score_range(seed[item] for seed in (*a, *b) for item in items)
    unknown = {item for item in items if any(score is not None for seed in (*a, *b) for score in seed[item])}

    def assuming(*values: float) -> Comparison:
        arms = (
            [
                {item: filled(list(seed[item]) or [None], value if item in unknown else lowest) for item in items}
                for seed in arm
            ]
            for arm, value in zip((a, b), values, strict=True)
        )
        return _compare_scored(next(arms), next(arms), items, ALPHA / comparisons)

    unscored = _unscored(a), _unscored(b)
    plain = replace(assuming(lowest, lowest), scale=scale, unscored=unscored)
    if not any(unscored):
        return plain
    bounds = [*plain.ci, *assuming(highest, lowest).ci, *assuming(lowest, highest).ci]
    widened = replace(plain, ci=(min(bounds), max(bounds)))
    if plain.verdict == "unresolved" or not min(bounds) <= 0 <= max(bounds):
        return widened
    reason = (
        f"The grader left {unscored[0]:.1%} and {unscored[1]:.1%} of the two models' samples unscored, "
        "and those could account for the difference. Make it score them."
    )
    return widened.confounded([reason])


def _unscored(arm: Sequence[Scores]) -> float:
    return float(
        np.mean([score is None for seed in arm for samples in seed.values() for score in list(samples) or [None]])
    )


def _compare_scored(a: Sequence[Scored], b: Sequence[Scored], items: list[str], alpha: float) -> Comparison:
    means_a, means_b = _item_means(a, items), _item_means(b, items)
    differences = (means_b.mean(axis=0) - means_a.mean(axis=0)).round(12)
    delta = float(differences.mean().round(12))
    samples = [seed[item] for seed in (*a, *b) for item in items]
    levels = {score for cluster in samples for score in cluster}
    span = max(1, max(levels)) - min(0, min(levels))

    # The least by which one item's mean can move, if scores are pass or fail.
    grain = len(items) * 2 / sum(map(len, samples)) if levels <= {0, 1} else 0.0
    item_variance = max(_item_variance(differences, grain, span), _lopsided_variance(a, b, items))
    noise = [_seed_noise(means) for means in (means_a, means_b) if len(means) > 1]
    half_width = _half_width(item_variance, len(items), noise, alpha)
    low, high = _widen(delta - half_width, delta + half_width, differences, alpha, pass_fail=grain > 0)
    if span == 1 or len(items) == 1:
        low, high = max(low, -span), min(high, span)

    verdict: Verdict = "better" if low > 0 else "worse" if high < 0 else "unresolved"
    gap = max(abs(delta), SMALLEST_GAP * span)
    is_open = verdict == "unresolved" and max(-low, high) > SMALLEST_GAP * span
    return Comparison(
        n=len(items),
        delta=delta,
        ci=(float(low), float(high)),
        verdict=verdict,
        means=(float(means_a.mean()), float(means_b.mean())),
        seeds=(len(a), len(b)),
        confidence=1 - alpha,
        to_settle=_plan(gap, differences, item_variance, noise, alpha) if is_open else None,
    )


def compare_sets(
    a: Mapping[str, Sequence[Scores]], b: Mapping[str, Sequence[Scores]], *, comparisons: int = 1
) -> tuple[Comparison, dict[str, Comparison]]:
    """All the sets' items as one, and each set by its name. With several sets, each of those counts as a comparison."""
    comparisons *= looks(len(a))
    sets = {name: compare(a[name], b[name], comparisons=comparisons) for name in a}
    pooled = compare(_pooled(a), _pooled(b), comparisons=comparisons) if len(sets) > 1 else next(iter(sets.values()))
    return pooled, sets


def looks(sets: int) -> int:
    """How many comparisons a look at these sets makes: each of them, and their pool."""
    return sets + (sets > 1)


def _pooled(arm: Mapping[str, Sequence[Scores]]) -> list[Scores]:
    return [
        {f"{name}/{item}": samples for name, scores in zip(arm, seed, strict=True) for item, samples in scores.items()}
        for seed in zip(*arm.values(), strict=True)
    ]


def _paired_items(a: Sequence[Scores], b: Sequence[Scores]) -> list[str]:
    ids = set(a[0])
    for seed in (*a, *b):
        if odd := ids ^ set(seed):
            raise InputError(f"{len(odd)} items, such as `{min(odd)}`, are not in every arm. Score the same items.")
    if not ids or 1 in (_unscored(a), _unscored(b)):
        raise InputError("No item has a score in both arms. Find out why the grader left them unscored.")
    return sorted(ids)


def _item_means(arm: Sequence[Scored], items: list[str]) -> np.ndarray:
    """[seeds, items]"""
    return np.array([[math.fsum(seed[item]) / len(seed[item]) for item in items] for seed in arm])


def _item_variance(differences: np.ndarray, grain: float, span: float) -> float:
    n = len(differences)
    if n == 1:
        return span**2
    if np.ptp(differences) > 0:
        return variance_of_mean(differences)
    # Every item moved alike, or none did. That is not certainty: imagine two exceptions.
    return 2 * ((grain or abs(differences[0]) or span) / n) ** 2


def _lopsided_variance(a: Sequence[Scored], b: Sequence[Scored], items: list[str]) -> float:
    """A floor for arms with unlike numbers of samples: the variance if each item's samples were dealt out at random.

    One sample an item can miss every rare success that sixteen find. The differences then look small and steady.
    """
    clusters = [[[score for seed in arm for score in seed[item]] for item in items] for arm in (a, b)]
    per_seed = [sum(map(len, arm)) / len(seeds) for arm, seeds in zip(clusters, (a, b), strict=True)]
    if max(per_seed) < LOPSIDED * min(per_seed):
        return 0.0
    variances = [np.var(x + y, ddof=1) * (1 / len(x) + 1 / len(y)) for x, y in zip(*clusters, strict=True)]
    return float(np.sum(variances)) / len(items) ** 2


def _seed_noise(means: np.ndarray) -> SeedNoise:
    """A two-way analysis of variance of `means`, [seeds, items]."""
    seeds, n = means.shape
    luck = means - means.mean(axis=0) - means.mean(axis=1, keepdims=True) + means.mean()
    residual = (luck**2).sum() / ((seeds - 1) * max(1, n - 1))
    return SeedNoise(float(means.mean(axis=1).var(ddof=1)) / seeds, float(residual) / (seeds * n), seeds)


def _half_width(item_variance: float, n: int, noise: list[SeedNoise], alpha: float) -> float:
    """Items and seeds each get their own t quantile, so that many items cannot make up for few seeds."""
    squared = t_quantile(n - 1, alpha) ** 2 * item_variance
    if seed_variance := sum(arm.variance for arm in noise):
        freedom = 1 / sum((arm.variance / seed_variance) ** 2 / (arm.seeds - 1) for arm in noise)  # Welch's
        counted_twice = z_quantile(alpha) ** 2 * sum(arm.shared for arm in noise)
        squared += max(0.0, t_quantile(freedom, alpha) ** 2 * seed_variance - counted_twice)
    return math.sqrt(squared)


def _widen(low: float, high: float, differences: np.ndarray, alpha: float, *, pass_fail: bool) -> tuple[float, float]:
    """Two limits of a small sample that no variance shows."""
    if np.count_nonzero(differences) < _fewest_changes(alpha):
        low, high = min(low, 0.0), max(high, 0.0)
    if pass_fail:
        # About 3 items in n could flip outright without one being drawn. This moves no end across zero.
        delta, unseen = differences.mean(), 1 - alpha ** (1 / len(differences))
        low = min(low, delta - unseen) if low <= 0 else low
        high = max(high, delta + unseen) if high >= 0 else high
    return low, high


def _fewest_changes(alpha: float) -> int:
    """With fewer, even changes that all go one way are as likely as a run of heads. Six, at 95%."""
    return math.ceil(math.log2(2 / alpha))


def _plan(gap: float, differences: np.ndarray, item_variance: float, noise: list[SeedNoise], alpha: float) -> Plan:
    n, seeds = len(differences), max((arm.seeds for arm in noise), default=1)
    allowed = (gap / (z_quantile(alpha) + Z_POWER)) ** 2
    # Items and seeds get half of the allowed variance each, and one that needs less leaves the rest to the other.
    for_items = allowed - min(sum(arm.variance for arm in noise), allowed / 2)
    for_seeds = allowed - min(item_variance, allowed / 2)
    # A gap cannot be had without changing that share of the items, however few have changed so far.
    changed = max(np.count_nonzero(differences) / n, min(gap, 1.0))
    items = max(n, math.ceil(n * item_variance / for_items), math.ceil(_fewest_changes(alpha) / changed))
    if not noise:
        return Plan(gap, max(items, n + 1), 1)
    # The second term pays for the t quantile of a few seeds.
    seed_spread = sum(arm.variance * arm.seeds for arm in noise)
    enough = math.ceil(seed_spread / for_seeds + z_quantile(alpha) ** 2 / (2 * len(noise)))
    return Plan(gap, items, max(enough, seeds + (items == n)))
