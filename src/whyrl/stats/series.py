"""Noise, trends and level shifts of a training curve are measured here, with NumPy only and in linear time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SUSTAINED = 3  # the fewest points that make a level rather than a spike


@dataclass(frozen=True)
class Change:
    """A curve moved from one level to another. `z` is the size of the move in standard errors."""

    onset: int  # the step at which it began
    before: float
    after: float
    z: float
    points: int  # how many lie at or after the onset

    @property
    def size(self) -> float:
        return abs(self.after - self.before)

    @property
    def factor(self) -> float:
        """Return the ratio of the larger level to the smaller, for a positive signal."""
        return max(self.before, self.after) / max(min(self.before, self.after), 1e-30)


@dataclass(frozen=True)
class Series:
    steps: NDArray[np.int64]  # [points], increasing
    values: Floats  # [points], finite
    known_noise: float | None = None  # set if the sampling error is known better than the points can show

    def __len__(self) -> int:
        return len(self.values)

    def between(self, first: float = -np.inf, last: float = np.inf) -> Self:
        kept = (self.steps >= first) & (self.steps <= last)
        if kept.all():
            return self  # with all that it has cached
        return type(self)(self.steps[kept], self.values[kept], self.known_noise)

    @cached_property
    def tamed(self) -> Floats:
        return clip_outliers(self.values) if self.known_noise is None else self.values

    @cached_property
    def noise(self) -> float:
        return long_run_noise(self.tamed) if self.known_noise is None else self.known_noise

    @property
    def is_fraction(self) -> bool:
        return bool(np.all((self.values >= 0) & (self.values <= 1)))

    @property
    def start(self) -> float:
        return median(self.values[: max(SUSTAINED, len(self) // 20)])

    @property
    def end(self) -> float:
        return median(self.values[-max(SUSTAINED, len(self) // 10) :])

    @cached_property
    def gain(self) -> Change:
        """Return the rise from start to end, by the best fit among learning curves that rise late or early."""
        count = len(self)
        first = int(self.steps[0]) if count else 0
        if count < 2:
            return Change(first, 0.0, 0.0, 0.0, count)
        time = np.linspace(0, 1, count)
        shapes = np.stack([time**3, time, *(1 - np.exp(-rate * time) for rate in (3, 10, 30, 100))])  # [shapes, points]
        shapes -= shapes.mean(axis=1, keepdims=True)
        norms = np.linalg.norm(shapes, axis=1)
        mean = self.tamed.mean()
        fits = shapes @ (self.tamed - mean) / norms
        # A clear early rise stays the answer even if a long, slow decline fits better.
        best = int(fits.argmax() if fits.max() >= 4 * self.noise else np.abs(fits).argmax())
        fitted = mean + fits[best] / norms[best] * shapes[best]
        # The steepest shapes start at the first point, which alone is no level.
        before, after = fitted[: min(max(count // 12, 1), 10)].mean(), fitted[-1]
        before, after = np.clip([before, after], self.values.min(), self.values.max())
        z = fits[best] / self.noise
        if self.known_noise is None:  # noise measured on few points is itself unsure: map Student's t to z
            dof = 2 * count / 3
            z = np.sign(z) * np.sqrt(dof * np.log1p(z**2 / dof))
        return Change(first, float(before), float(after), float(z), count)

    def fall(self, points: int = SUSTAINED) -> Change | None:
        """Return the clearest drop from the best earlier level that has lasted `points` points and not recovered."""
        values = self.tamed
        split = _clearest_split(values, points)
        if split is None:
            return None
        index, contrast = split
        # A mean of few points can be luck, and of many can hide a recovery: the drop must show in both.
        recent = max(points, (len(values) - index) // 4)
        before, peak = _best_level(values[:index], self.noise)
        after = max(float(values[-recent:].mean()), median(values[-points:]))
        if after >= before:
            return None
        onset = _onset_index(values, peak, before, after)
        earlier = long_run_noise(values[:onset]) if onset >= 10 and self.known_noise is None else 0.0
        # The clearest split may rest on a brief peak that is no level: then the level before it sets the limit.
        contrast = min(contrast, (before - after) * np.sqrt(min(index, len(values) - index)))
        z = float(contrast / max(self.noise, earlier))
        return Change(int(self.steps[onset]), before, after, z, len(values) - onset)

    def shift(self, direction: int, floor: float, points: int = SUSTAINED) -> Change | None:
        """Return a lasting rise (+1) or fall (-1) of a signal that moves by factors. It is cut off at `floor`."""
        logs = -direction * np.log(np.maximum(running_median(self.values, 3), floor))
        found = Series(self.steps, logs).fall(points)
        if found is None:
            return None
        before, after = np.exp(-direction * np.array([found.before, found.after]))
        return Change(found.onset, float(before), float(after), found.z, found.points)


def median(values: Floats) -> float:
    """Return the median without the overhead of `np.median`, which would be much of the cost of a short run."""
    middle = [(len(values) - 1) // 2, len(values) // 2]
    low, high = np.partition(values, middle)[middle]
    return float(low + high) / 2


def running_median(values: Floats, width: int) -> Floats:
    """Return the centred running median. It keeps the first point, as runs move fastest then, but not the last."""
    if len(values) < width:
        return values
    half = width // 2
    padded = np.concatenate([np.full(half, values[0]), values, values[-2 : -2 - half : -1]])
    return np.sort([padded[shift : shift + len(values)] for shift in range(width)], axis=0)[half]


def running_mean(values: Floats, width: int) -> Floats:
    """Return the mean of each full window, which makes `len(values) - width + 1` points."""
    sums = np.concatenate([[0.0], np.cumsum(values)])
    return (sums[width:] - sums[:-width]) / width


def clip_outliers(values: Floats) -> Floats:
    """Pull single outliers in towards their neighbours, so that one of them cannot move a mean."""
    if len(values) < 10:
        return values
    centre = running_median(values, 5)
    residuals = values - centre
    limit = 4 * np.sort(np.abs(residuals))[int(0.9 * (len(values) - 1))]
    return centre + np.clip(residuals, -limit, limit) if limit else values


def long_run_noise(values: Floats) -> float:
    """Return the σ for which a mean of k neighbouring points errs by σ/√k. Differences keep trends out of it.

    Neighbours share data and weights, so their errors are correlated and point-to-point differences understate σ.
    Differences between the means of adjacent blocks do not.
    """
    if len(values) < SUSTAINED:
        return np.inf
    jumps = np.diff(values)
    point_noise = float(np.sqrt(np.sum((jumps - median(jumps)) ** 2) / (2 * (len(jumps) - 1))))
    point_noise = max(point_noise, 1e-9 * float(np.abs(values).max()), 1e-30)
    if len(values) < 12:
        return point_noise
    width = round(np.sqrt(len(values)) / 1.5)
    means = running_mean(values, width)
    gaps = means[width:] - means[:-width]
    block_noise = 1.4826 * median(np.abs(gaps - median(gaps))) * np.sqrt(width / 2)
    # Beyond four times the point noise, it is the curve that moves.
    return float(np.clip(block_noise, point_noise, 4 * point_noise))


def trailing_run_length(excess: Floats) -> int:
    """Return for how many of the last points `excess` has been positive, allowing for brief lapses."""
    if not len(excess):
        return 0
    totals = np.cumsum(excess[::-1])
    count = int(totals.argmax()) + 1
    return count if totals[count - 1] > 0 and totals[min(count, max(SUSTAINED, count // 4)) - 1] > 0 else 0


def _window_widths(count: int, least: int = SUSTAINED) -> list[int]:
    """Return at most eight window widths, from `least` to `count`."""
    return sorted({round(least * (count / least) ** (index / 7)) for index in range(8)}) if count >= least else []


def _clearest_split(values: Floats, points: int) -> tuple[int, float] | None:
    """Return the index after which the curve lies most clearly below a window before it, and that contrast."""
    count = len(values)
    if count <= points:
        return None
    sums = np.concatenate([[0.0], np.cumsum(values - values[0])])
    splits = np.arange(1, count - points + 1)
    after = (sums[-1] - sums[splits]) / (count - splits)
    contrasts = np.zeros(len(splits))
    for width in _window_widths(count) or [count]:
        held = np.minimum(splits, width)
        before = (sums[splits] - sums[splits - held]) / held
        contrasts = np.maximum(contrasts, (before - after) / np.sqrt(1 / held + 1 / (count - splits)))
    best = int(contrasts.argmax())
    return (int(splits[best]), float(contrasts[best])) if contrasts[best] > 0 else None


def _best_level(values: Floats, noise: float) -> tuple[float, int]:
    """Return the highest level that was surely held, and its middle index. A short window must be higher to count."""
    count = len(values)
    candidates = [(float(values.mean()), count // 2, count)]
    if count < 16:  # a run can be thrown off within its first update
        candidates.append((float(values[0]), 0, 1))
    # Of many short stretches some are high by luck, so the longer the history, the longer a level must be held.
    for width in _window_widths(count, least=min(max(SUSTAINED, count // 10), 50)):
        means = running_mean(values, width)
        candidates.append((float(means.max()), int(means.argmax()) + width // 2, width))
    level, middle, _ = max(candidates, key=lambda held: held[0] - 3 * noise / np.sqrt(held[2]))
    return level, middle


def _onset_index(values: Floats, peak: int, before: float, after: float) -> int:
    """Return the index from which the values stay more than a quarter of the way down from `before` to `after`."""
    with np.errstate(over="ignore"):  # a huge value beside a tiny fall is as deep as can be
        depth = (before - values[peak + 1 :]) / (before - after)

    def crossing(fraction: float) -> int:
        # Clipping gives each point one vote, so that a deep dip with a recovery after it does not date the fall.
        return len(values) - 1 - int(np.cumsum(np.clip(depth - fraction, -0.25, 0.25)[::-1]).argmax())

    # A long sag before a cliff is not the cliff: look back only as far as the pace of the fall allows.
    halfway = crossing(0.5)
    return max(crossing(0.25), halfway - 2 * max(crossing(0.75) - halfway, 0) - SUSTAINED)


def deepest_dip(curve: Series) -> int:
    """Return the step at which the smoothed curve lies furthest below its earlier peak."""
    width = min(len(curve), max(3, len(curve) // 40))
    smooth = running_mean(curve.tamed, width)
    return int(curve.steps[(np.maximum.accumulate(smooth) - smooth).argmax() + width - 1])
