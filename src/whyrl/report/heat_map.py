"""A mixture of experts' router signals, as grids of layers by steps."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyrl.report import words
from whyrl.runs import Run, Signal
from whyrl.runs.signals import LAYER

MAX_COLUMNS = 250  # 48 layers and seven metrics then take half a megabyte, however long the run


@dataclass(frozen=True)
class HeatMap:
    grids: dict[str, dict[str, Any]]  # by metric, for the page's script
    layers: int
    steps_a_column: int


def heat_map(run: Run) -> HeatMap | None:
    by_metric: dict[str, dict[int, Signal]] = defaultdict(dict)
    for name, signal in run.signals.items():
        if layer := LAYER.fullmatch(name):
            by_metric[layer["signal"]][int(layer["index"])] = signal
    if not by_metric:
        return None
    names = sorted(by_metric, key=lambda name: name not in words.READING_ORDER)
    longest = max(len(signal.steps) for layers in by_metric.values() for signal in layers.values())
    grids = {name: _grid(by_metric[name]) for name in names}
    return HeatMap(grids, max(map(len, by_metric.values())), math.ceil(longest / MAX_COLUMNS))


def _grid(layers: dict[int, Signal]) -> dict[str, Any]:
    steps = np.unique(np.concatenate([signal.steps for signal in layers.values()]))
    starts = np.array([part[0] for part in np.array_split(steps, min(len(steps), MAX_COLUMNS))])
    return {
        "layers": sorted(layers),
        "edges": [*(starts - 0.5).tolist(), float(steps[-1]) + 0.5],  # one more than there are columns
        "values": [_row(layers[index], starts) for index in sorted(layers)],
    }


def _row(signal: Signal, starts: NDArray[np.int64]) -> list[float | None]:
    """Each column's mean; null where the layer logged nothing, or something that is not finite."""
    column = np.searchsorted(starts, signal.steps, side="right") - 1
    with np.errstate(all="ignore"):
        means = np.bincount(column, signal.values, len(starts)) / np.bincount(column, minlength=len(starts))
    return [float(f"{mean:.4g}") if abs(mean) < 1e300 else None for mean in means.tolist()]
