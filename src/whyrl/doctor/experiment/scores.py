"""An arm is judged by held-out scores: item by item in whyrl's own runs, and by a logged mean in other trainers'."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol, Self

from whyrl.stats.intervals import ALPHA, filled, mean_interval, pass_at_k, z_quantile
from whyrl.stats.paired import Scores, compare


@dataclass(frozen=True)
class Difference:
    delta: float
    low: float
    high: float

    @property
    def z(self) -> float:
        """Return the difference in standard errors, if the interval is an uncorrected 95% one."""
        return 2 * z_quantile() * self.delta / max(self.high - self.low, 1e-12)


class HeldOutScore(Protocol):
    @property
    def mean(self) -> float: ...

    def minus(self, other: Self, comparisons: int = 1) -> Difference:
        """Return this score less the other, with a 95% interval that is one of `comparisons`."""


@dataclass(frozen=True)
class ItemScores:
    seeds: Sequence[Scores]

    @property
    def mean(self) -> float:
        return fmean(mean_interval([*seed.values()]).mean for seed in self.seeds)

    def minus(self, other: Self, comparisons: int = 1) -> Difference:
        change = compare(other.seeds, self.seeds, comparisons=comparisons)
        return Difference(change.delta, *change.ci)

    @property
    def tries(self) -> int:
        """Return the largest k for which pass@k can be estimated, or 0 unless every score is pass or fail."""
        items = [item for seed in self.seeds for item in seed.values()]
        return min(map(len, items)) if all(score in (0, 1, None) for item in items for score in item) else 0

    def pass_at(self, k: int) -> "ItemScores":
        """Return each item's pass@k as its score. An unscored sample counts as a failure."""
        return ItemScores(
            [
                {id: [pass_at_k(len(item), int(sum(filled(item, 0))), k)] for id, item in seed.items()}
                for seed in self.seeds
            ]
        )


@dataclass(frozen=True)
class LoggedScore:
    """The mean over a fixed set of items, for each seed. Without the items' scores, the interval is approximate."""

    seeds: Sequence[float]
    variance: float  # of one sample's score
    items: int
    samples: int  # per item

    @property
    def mean(self) -> float:
        return fmean(self.seeds)

    def minus(self, other: Self, comparisons: int = 1) -> Difference:
        delta = self.mean - other.mean
        # Sampling noise shrinks with the samples of an item. How unevenly the items gain does not, and is taken to be
        # as large as when each pass-or-fail item either flips or stays.
        sampling = sum(each.variance / (each.samples * len(each.seeds)) for each in (self, other))
        uneven = abs(delta) * max(0.0, 2 * math.sqrt(max(self.variance, other.variance)) - abs(delta))
        between_seeds = sum(_variance_of_mean(each.seeds) for each in (self, other))
        error = math.sqrt(max((sampling + uneven) / self.items, between_seeds, 1 / self.items**2))
        margin = z_quantile(ALPHA / comparisons) * error
        return Difference(delta, delta - margin, delta + margin)


def has_fallen(scores: Mapping[int, HeldOutScore]) -> bool:
    """Return whether the last of these scores, which are by step, is clearly below the best."""
    best = max(scores.values(), key=lambda score: score.mean)
    return scores[max(scores)].minus(best, len(scores)).high < 0


def _variance_of_mean(values: Sequence[float]) -> float:
    return sum((value - fmean(values)) ** 2 for value in values) / max(1, len(values) * (len(values) - 1))
