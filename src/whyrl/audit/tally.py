"""Means over episodes, with intervals clustered by group, from sums that take no memory to keep."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from whyrl.stats.intervals import ALPHA, Estimate, t_quantile, wilson, z_quantile


@dataclass(slots=True)
class Tally:
    """With n values in a group that add up to y: the sums over groups of 1, n, n², y, y² and yn."""

    groups: int = 0
    n: int = 0
    nn: int = 0
    y: float = 0.0
    yy: float = 0.0
    yn: float = 0.0
    low: float = math.inf  # of any one value
    high: float = -math.inf

    def add(self, group: Sequence[float]) -> None:
        if group:
            n, y = len(group), sum(group)
            self.absorb(Tally(1, n, n * n, y, y * y, y * n, min(group), max(group)))

    def absorb(self, other: "Tally") -> None:
        self.groups += other.groups
        self.n += other.n
        self.nn += other.nn
        self.y += other.y
        self.yy += other.yy
        self.yn += other.yn
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    def among(self, everyone: "Tally") -> "Tally":
        """With zeros for the groups of `everyone` that were never added here."""
        return replace(self, groups=everyone.groups, n=everyone.n, nn=everyone.nn, low=min(self.low, 0))

    @property
    def is_share(self) -> bool:
        return self.low >= 0 and self.high <= 1

    def estimate(self, is_share: bool, alpha: float = ALPHA) -> Estimate | None:
        """Its `n` counts groups. A group's episodes share a problem, so they are never taken as independent."""
        if not self.n:
            return None
        mean, groups = self.y / self.n, self.groups
        if groups == 1:
            return Estimate(mean, *((0.0, 1.0) if is_share else (-math.inf, math.inf)), 1)
        scatter = max(0.0, self.yy - 2 * mean * self.yn + mean**2 * self.nn)
        variance, t = scatter / self.n**2 * groups / (groups - 1), t_quantile(groups - 1, alpha)
        if not is_share:
            # A few groups that happen to tie do not show that the next one would.
            half_width = t * math.sqrt(variance + (mean / groups) ** 2)
            return Estimate(mean, mean - half_width, mean + half_width, groups)
        # Korn and Graubard's effective sample size. One more group, wholly the other way, is imagined as above.
        effective = (mean * (1 - mean) + 1 / groups) / (variance + 1 / groups**2)
        size = min(effective, self.n) * (z_quantile() / t) ** 2
        return Estimate(mean, *wilson(mean * size, size), groups)


def total(tallies: Iterable[Tally]) -> Tally:
    summed = Tally()
    for tally in tallies:
        summed.absorb(tally)
    return summed


def difference(before: Estimate, after: Estimate) -> Estimate:
    """Of two independent estimates, by Newcombe's method, which keeps each interval's lopsidedness."""
    delta = after.mean - before.mean
    down = math.hypot(after.mean - after.low, before.high - before.mean)
    up = math.hypot(after.high - after.mean, before.mean - before.low)
    return Estimate(delta, delta - down, delta + up, min(before.n, after.n))


def direction(change: Estimate | None) -> int:
    """1 or -1 if the interval leaves out zero, else 0."""
    return 0 if change is None else (change.low > 0) - (change.high < 0)
