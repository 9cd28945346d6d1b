"""What the page's script draws. It is all numbers: titles and legends are HTML, so no log text reaches Plotly.

A mixture of experts' router signals, as grids of layers by steps.

Several runs side by side: how their settings differ, and where each stood at the same step.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from whyrl.doctor.diagnosis import Diagnosis
from whyrl.doctor.report import summary
from whyrl.doctor.report.curves import SMOOTH_FROM, Floats, keep_extremes, level, smooth, suits_log_scale
from whyrl.doctor.signals import RunSignals as DoctorChart
from whyrl.runs import Run, Signal
from whyrl.runs.signals import LAYER

MAX_POINTS = 4000  # a curve; more than a screen has pixels, and few enough to zoom smoothly
NEAR_ONSET = 100  # steps

MAX_COLUMNS = 250  # 48 layers and seven metrics then take half a megabyte, however long the run

NOT_LOGGED = "not logged"


@dataclass(frozen=True)
class Chart:
    signal: str
    severity: str  # of the gravest finding that points here; empty if none does
    caption: str
    log_scale: bool
    curves: list[dict[str, Any]]


def charts(runs: list[Run], diagnoses: list[Diagnosis]) -> list[Chart]:
    findings = [finding for diagnosis in diagnoses for finding in diagnosis.findings]
    gravest_first = summary.sort_by_severity(summary.serious(findings))
    made = []
    for name in summary.signals_to_show(runs, findings):
        having = [index for index, run in enumerate(runs) if name in run.signals]
        curves = [_curve(index, name, runs[index], diagnoses[index]) for index in having]
        values = np.concatenate([signal.values for index in having for signal in _paths(name, runs[index])])
        severity = next((finding.severity for finding in gravest_first if name in finding.signals[:1]), "")
        caption = _caption(name, [runs[index] for index in having], curves)
        made.append(Chart(name, severity, caption, suits_log_scale(name, values), curves))
    return made


def _caption(name: str, runs: list[Run], curves: list[dict[str, Any]]) -> str:
    parts = [summary.meaning(name), *dict.fromkeys(run.signals[name].unit for run in runs)]
    if any("interval" in curve for curve in curves):
        parts.append("bars are 95% Wilson intervals")
    if any(len(run.signals[name].values) > MAX_POINTS for run in runs):
        parts.append("thinned to its extremes, except near an onset")
    return "; ".join(filter(None, parts))


def _curve(index: int, name: str, run: Run, diagnosis: Diagnosis) -> dict[str, Any]:
    signal = run.signals[name]
    kept = keep_extremes(signal.values, MAX_POINTS)
    for finding in summary.serious(diagnosis.findings):  # where a reader zooms in, every point is kept
        if finding.onset_step is not None:
            kept = np.union1d(kept, np.flatnonzero(np.abs(signal.steps - finding.onset_step) <= NEAR_ONSET))
    steps, values = signal.steps[kept], signal.values[kept]
    curve = {
        "run": index,
        "steps": steps.tolist(),
        "values": _listed(values),
        "onsets": _onsets(name, diagnosis),
        "abandoned": [_thinned(stretch) for stretch in _paths(name, run)[1:]],
    }
    items = run.eval_items.get(name)
    if items and np.all((values >= 0) & (values <= 1)) and not _has_negative_rewards(run):
        curve["interval"] = _intervals(values, items)
    elif len(signal.values) >= SMOOTH_FROM:
        centres, levels = smooth(name, signal)
        curve["smooth"] = {"steps": centres.tolist(), "values": _listed(levels)}
    return curve


def _has_negative_rewards(run: Run) -> bool:
    """Whether a mean between 0 and 1 may come from scores such as ±1, and so be no pass rate."""
    correctness = DoctorChart(run).correctness
    curve = run.signals.get(correctness or "reward")
    name = (correctness or "").removeprefix("reward/")
    scores = (sample.components.get(name, sample.reward) for sample in run.samples)
    return bool(curve and (curve.values < 0).any()) or any(score is not None and score < 0 for score in scores)


def _paths(name: str, run: Run) -> list[Signal]:
    """The signal, then each abandoned stretch of it, from its last point before the fork."""
    paths = [run.signals[name]]
    for number, abandoned in run.abandoned.items():
        if signal := abandoned.signals.get(name):
            fork = run.interventions[number - 1].back_to or 0
            start = max(0, int(np.searchsorted(signal.steps, fork, side="right")) - 1)
            if signal.steps[-1] > fork:
                paths.append(replace(signal, steps=signal.steps[start:], values=signal.values[start:]))
    return paths


def _thinned(signal: Signal) -> dict[str, Any]:
    kept = keep_extremes(signal.values, MAX_POINTS)
    return {"steps": signal.steps[kept].tolist(), "values": _listed(signal.values[kept])}


def _onsets(name: str, diagnosis: Diagnosis) -> list[dict[str, Any]]:
    """Of the findings that this signal tells of. If it tells of none, of the first that it bears on."""
    dated = [
        each for each in summary.serious(diagnosis.findings) if name in each.signals and each.onset_step is not None
    ]
    telling = [each for each in dated if each.signals[0] == name]
    return [{"step": each.onset_step, "severity": each.severity} for each in telling or dated[:1]]


def _intervals(scores: Floats, items: int) -> list[list[float]]:
    from whyrl.stats.intervals import wilson

    return [list(map(float, wilson(round(score * items), items))) for score in scores]


def _listed(values: Floats) -> list[float | None]:
    """To six digits, which keeps the page small; null where a value is not finite."""
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]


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
    names = sorted(by_metric, key=lambda name: name not in summary.READING_ORDER)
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


@dataclass(frozen=True)
class Matched:
    signal: str
    first: int  # the steps over which each level is taken
    last: int
    levels: list[float | None]  # a run


def differences(runs: list[Run]) -> dict[str, list[str]]:
    """Each setting that not all runs share, with every run's value. A log with no settings at all makes none differ."""
    keys = sorted({key for run in runs for key in run.settings})
    known = [run.settings for run in runs if run.settings]
    return {
        key: [str(run.settings.get(key, NOT_LOGGED)) for run in runs]
        for key in keys
        if any(settings.get(key) != known[0].get(key) for settings in known)
    }


def at_matched_steps(runs: list[Run]) -> list[Matched]:
    """Each shared signal's level over the last twentieth of the steps that every run with it has reached."""
    rows = []
    for name in summary.signals_to_show(runs, []):
        signals = [run.signals.get(name) for run in runs]
        logged = [signal.steps for signal in signals if signal]
        start, last = int(max(steps[0] for steps in logged)), int(min(steps[-1] for steps in logged))
        if len(logged) < 2 or start > last:
            continue
        first = last - (last - start) // 20
        rows.append(Matched(name, first, last, [_level_between(name, each, first, last) for each in signals]))
    return rows


def _level_between(name: str, signal: Signal | None, first: int, last: int) -> float | None:
    if signal is None:
        return None
    window = signal.values[(signal.steps >= first) & (signal.steps <= last)]
    return level(name, window) if len(window) else None
