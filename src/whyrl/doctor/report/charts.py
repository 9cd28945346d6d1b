"""The HTML page's charts and heat maps are computed here.

The script is given only numbers. Titles and legends are HTML, so no text from a log reaches Plotly.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.forecast import Forecast
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import SMOOTH_FROM, Floats, keep_extremes, smooth, smoothing_radius, suits_log_scale
from whyrl.doctor.signals import RunSignals
from whyrl.formatting import sort_by_severity
from whyrl.runs import Run, Signal
from whyrl.runs.signals import LAYER
from whyrl.stats.intervals import wilson

MAX_POINTS = 4000  # per curve; more than a screen has pixels, and few enough to zoom smoothly
NEAR_ONSET = 100  # steps on each side of an onset that are never thinned
MAX_COLUMNS = 250  # 48 layers and seven metrics then take half a megabyte, however long the run


@dataclass(frozen=True)
class Chart:
    signal: str
    severity: str  # of the most severe finding whose main signal this is; empty if there is none
    caption: str
    log_scale: bool
    curves: list[dict[str, Any]]


def build_charts(runs: list[Run], diagnoses: list[Diagnosis], forecasts: Sequence[Forecast | None] = ()) -> list[Chart]:
    """Return a chart per signal, with a curve for each run that logged it."""
    findings = [finding for diagnosis in diagnoses for finding in diagnosis.findings]
    by_severity = sort_by_severity(summary.serious(findings))
    charts_ = []
    for name in summary.signals_to_show(runs, findings):
        run_indices = [index for index, run in enumerate(runs) if name in run.signals]
        curves = [_build_curve(index, name, runs[index], diagnoses[index]) for index in run_indices]
        for curve in curves:
            forecast = forecasts[curve["run"]] if forecasts else None
            curve["forecast"] = _forecast_box(forecast) if forecast and forecast.signal == name else None
        values = np.concatenate([signal.values for index in run_indices for signal in _branches(name, runs[index])])
        severity = next((finding.severity for finding in by_severity if name in finding.signals[:1]), "")
        caption = _build_caption(name, [runs[index] for index in run_indices], curves)
        charts_.append(Chart(name, severity, caption, suits_log_scale(name, values), curves))
    return charts_


def _build_caption(name: str, runs: list[Run], curves: list[dict[str, Any]]) -> str:
    units = dict.fromkeys(run.signals[name].unit for run in runs)
    parts = [summary.describe_signal(name), *(f"in this log: {unit}" for unit in units if unit)]
    if any("interval" in curve for curve in curves):
        parts.append("bars are 95% Wilson intervals")
    if any(len(run.signals[name].values) > MAX_POINTS for run in runs):
        parts.append("thinned to its extremes, except near an onset")
    return "; ".join(filter(None, parts))


def _build_curve(index: int, name: str, run: Run, diagnosis: Diagnosis) -> dict[str, Any]:
    """Return one run's curve as JSON for charts.js, with its onsets and either error bars or a smoothed line."""
    signal = run.signals[name]
    kept = keep_extremes(signal.values, MAX_POINTS)
    for finding in summary.serious(diagnosis.findings):  # where a reader zooms in, every point is kept
        if finding.onset_step is not None:
            kept = np.union1d(kept, np.flatnonzero(np.abs(signal.steps - finding.onset_step) <= NEAR_ONSET))
    steps, values = signal.steps[kept], signal.values[kept]
    curve = {
        "run": index,
        "steps": steps.tolist(),
        "values": _to_json_values(values),
        "onsets": _find_onsets(name, diagnosis),
        "abandoned": [_thin_curve(branch) for branch in _branches(name, run)[1:]],
    }
    items = run.eval_items.get(name)
    if items and np.all((values >= 0) & (values <= 1)) and not _has_negative_rewards(run):
        curve["interval"] = [list(map(float, wilson(round(score * items), items))) for score in values]
    elif len(signal.values) >= SMOOTH_FROM:
        centres, levels = smooth(name, signal)
        window = 2 * smoothing_radius(len(signal.steps)) * float(np.median(np.diff(signal.steps)))  # in steps
        curve["smooth"] = {"steps": centres.tolist(), "values": _to_json_values(levels), "window": window}
    return curve


def _forecast_box(forecast: Forecast) -> dict[str, Any]:
    """Return a forecast with the steps that it is about, which are the last tenth of those up to its own."""
    levels = _to_json_values(np.array([forecast.low, forecast.median, forecast.high]), digits=3)
    return {
        "first": 0.9 * forecast.step,
        "last": forecast.step,
        **dict(zip(("low", "median", "high"), levels, strict=True)),
    }


def _has_negative_rewards(run: Run) -> bool:
    """Return whether a mean between 0 and 1 may come from scores such as ±1, and so is not a pass rate."""
    correctness = RunSignals(run).correctness
    curve = run.signals.get(correctness or "reward")
    name = (correctness or "").removeprefix("reward/")
    scores = (sample.components.get(name, sample.reward) for sample in run.samples)
    return bool(curve and (curve.values < 0).any()) or any(score is not None and score < 0 for score in scores)


def _branches(name: str, run: Run) -> list[Signal]:
    """Return the signal, and then each branch that a rollback abandoned, from its last point before the fork."""
    paths = [run.signals[name]]
    for number, abandoned in run.abandoned.items():
        if signal := abandoned.signals.get(name):
            fork = run.interventions[number - 1].back_to or 0
            start = max(0, int(np.searchsorted(signal.steps, fork, side="right")) - 1)
            if signal.steps[-1] > fork:
                paths.append(replace(signal, steps=signal.steps[start:], values=signal.values[start:]))
    return paths


def _thin_curve(signal: Signal) -> dict[str, Any]:
    kept = keep_extremes(signal.values, MAX_POINTS)
    return {"steps": signal.steps[kept].tolist(), "values": _to_json_values(signal.values[kept])}


def _find_onsets(name: str, diagnosis: Diagnosis) -> list[dict[str, Any]]:
    """Return the onsets of the findings whose main signal this is, or else of the first that involves it."""
    dated = [
        each for each in summary.serious(diagnosis.findings) if name in each.signals and each.onset_step is not None
    ]
    main = [each for each in dated if each.signals[0] == name]
    return [{"step": each.onset_step, "severity": each.severity} for each in main or dated[:1]]


def _to_json_values(values: Floats, digits: int = 6) -> list[float | None]:
    """Round to `digits`, which keeps the page small, but never past the units. What is not finite becomes None."""
    return [
        None
        if not abs(value) < 1e300
        else round(value, 0)
        if abs(value) >= 10**digits
        else float(f"{value:.{digits}g}")
        for value in values.tolist()
    ]


@dataclass(frozen=True)
class HeatMap:
    grids: dict[str, dict[str, Any]]  # by metric, for the page's script
    layers: int
    steps_per_column: int


def build_heat_map(run: Run) -> HeatMap | None:
    """Return a mixture of experts' router signals as grids of layers by steps, or None if the run has none."""
    by_metric: dict[str, dict[int, Signal]] = defaultdict(dict)
    for name, signal in run.signals.items():
        if layer := LAYER.fullmatch(name):
            by_metric[layer["signal"]][int(layer["index"])] = signal
    if not by_metric:
        return None
    names = sorted(by_metric, key=lambda name: name not in summary.READING_ORDER)
    longest = max(len(signal.steps) for layers in by_metric.values() for signal in layers.values())
    grids = {name: _build_grid(by_metric[name]) for name in names}
    return HeatMap(grids, max(map(len, by_metric.values())), math.ceil(longest / MAX_COLUMNS))


def _build_grid(layers: dict[int, Signal]) -> dict[str, Any]:
    steps = np.unique(np.concatenate([signal.steps for signal in layers.values()]))
    starts = np.array([part[0] for part in np.array_split(steps, min(len(steps), MAX_COLUMNS))])
    return {
        "layers": sorted(layers),
        "edges": [*(starts - 0.5).tolist(), float(steps[-1]) + 0.5],  # one more than there are columns
        "values": [_column_means(layers[index], starts) for index in sorted(layers)],
    }


def _column_means(signal: Signal, starts: NDArray[np.int64]) -> list[float | None]:
    """Return each column's mean, or None where the layer logged nothing, or a value that is not finite."""
    column = np.searchsorted(starts, signal.steps, side="right") - 1
    with np.errstate(all="ignore"):
        means = np.bincount(column, signal.values, len(starts)) / np.bincount(column, minlength=len(starts))
    return _to_json_values(means, digits=4)
