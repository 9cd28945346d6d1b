"""What the page's script draws. It is all numbers: titles and legends are HTML, so no log text reaches Plotly."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from whyrl.doctor.chart import Chart as DoctorChart
from whyrl.doctor.diagnosis import Diagnosis
from whyrl.report import words
from whyrl.report.curves import SMOOTH_FROM, Floats, keep_extremes, smooth, suits_log_scale
from whyrl.runs import Run, Signal

MAX_POINTS = 4000  # a curve; more than a screen has pixels, and few enough to zoom smoothly
NEAR_ONSET = 100  # steps


@dataclass(frozen=True)
class Chart:
    signal: str
    severity: str  # of the gravest finding that points here; empty if none does
    caption: str
    log_scale: bool
    curves: list[dict[str, Any]]


def charts(runs: list[Run], diagnoses: list[Diagnosis]) -> list[Chart]:
    findings = [finding for diagnosis in diagnoses for finding in diagnosis.findings]
    gravest_first = words.gravest_first(words.serious(findings))
    made = []
    for name in words.signals_to_show(runs, findings):
        having = [index for index, run in enumerate(runs) if name in run.signals]
        curves = [_curve(index, name, runs[index], diagnoses[index]) for index in having]
        values = np.concatenate([signal.values for index in having for signal in _paths(name, runs[index])])
        severity = next((finding.severity for finding in gravest_first if name in finding.signals[:1]), "")
        caption = _caption(name, [runs[index] for index in having], curves)
        made.append(Chart(name, severity, caption, suits_log_scale(name, values), curves))
    return made


def _caption(name: str, runs: list[Run], curves: list[dict[str, Any]]) -> str:
    parts = [words.meaning(name), *dict.fromkeys(run.signals[name].unit for run in runs)]
    if any("interval" in curve for curve in curves):
        parts.append("bars are 95% Wilson intervals")
    if any(len(run.signals[name].values) > MAX_POINTS for run in runs):
        parts.append("thinned to its extremes, except near an onset")
    return "; ".join(filter(None, parts))


def _curve(index: int, name: str, run: Run, diagnosis: Diagnosis) -> dict[str, Any]:
    signal = run.signals[name]
    kept = keep_extremes(signal.values, MAX_POINTS)
    for finding in words.serious(diagnosis.findings):  # where a reader zooms in, every point is kept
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
    dated = [each for each in words.serious(diagnosis.findings) if name in each.signals and each.onset_step is not None]
    telling = [each for each in dated if each.signals[0] == name]
    return [{"step": each.onset_step, "severity": each.severity} for each in telling or dated[:1]]


def _intervals(scores: Floats, items: int) -> list[list[float]]:
    from whyrl.stats.intervals import wilson

    return [list(map(float, wilson(round(score * items), items))) for score in scores]


def _listed(values: Floats) -> list[float | None]:
    """To six digits, which keeps the page small; null where a value is not finite."""
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]
