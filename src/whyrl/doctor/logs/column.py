"""The numbers under one key of a log."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Column:
    rows: NDArray[np.int64]  # [points], increasing
    values: NDArray[np.float64]  # [points]

    def where(self, keep: NDArray[np.bool_]) -> "Column":
        return Column(self.rows[keep], self.values[keep])

    def moved(self, places: NDArray[np.int64]) -> "Column":
        """The column after each row `n` of the log has moved to `places[n]`."""
        order = np.argsort(places[self.rows], kind="stable")
        return Column(places[self.rows][order], self.values[order])
