"""Episodes are compared only within a stratum: those of one group that are equally correct."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from whyrl.stats.series import Floats

TINY = 1e-9


@dataclass(frozen=True)
class Strata:
    labels: NDArray[np.intp]  # [episodes]
    sizes: NDArray[np.intp]  # [strata]

    @classmethod
    def of(cls, keys: NDArray, included: NDArray[np.bool_]) -> "Strata":
        """Build strata from whole numbers. An episode that is not `included` stands alone, and has no weight."""
        apart = np.where(included, keys, -1 - np.arange(len(keys)))
        _, labels, sizes = np.unique(apart, return_inverse=True, return_counts=True)
        return cls(labels, sizes)

    def sums(self, values: Floats) -> Floats:
        return np.bincount(self.labels, values, len(self.sizes)).astype(float)

    def centre(self, values: Floats) -> Floats:
        """Subtract each stratum's mean. A missing value belongs to an episode that stands alone."""
        values = np.nan_to_num(values)
        centred = values - (self.sums(values) / self.sizes)[self.labels]
        return np.where(np.abs(centred) > TINY * np.abs(values), centred, 0.0)

    def z(self, x: Floats, y: Floats) -> float:
        """Return how far the centred `x` and `y` go together, in standard deviations of shuffling each stratum."""
        variance = (self.sums(x * x) * self.sums(y * y) / np.maximum(1, self.sizes - 1)).sum()
        return float(x @ y / np.sqrt(variance)) if variance > 0 else 0.0


def correlation(x: Floats, y: Floats) -> float:
    """Return the correlation of two centred series, or 0 if either is constant."""
    scale = np.linalg.norm(x) * np.linalg.norm(y)
    return float(x @ y / scale) if scale else 0.0


def unexplained(values: Floats, controls: list[Floats]) -> Floats:
    """Return what is left of the values, in one column or several, after a least-squares fit of the controls."""
    if not (scaled := [each / norm for each in controls if (norm := np.linalg.norm(each))]):
        return values
    design = np.column_stack(scaled)
    return values - design @ (np.linalg.pinv(design.T @ design, TINY, hermitian=True) @ (design.T @ values))
