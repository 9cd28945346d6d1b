"""Distillation: whether the student nears its teacher, and when it has got all that it will."""

import numpy as np

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise
from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.doctor.phrases import moved
from whyrl.doctor.signals import CLEAR, RunSignals
from whyrl.formatting import counted, number
from whyrl.stats.series import Series

SHORTEST_PLATEAU = 20  # points
LONG_PLATEAU = 100  # steps, after which the book's student grew narrower and worse


@detector("kl-blowup", Stage.TEACHER)
def divergence(chart: RunSignals, harm: int | None) -> Findings:
    rise, stands = find_sustained_rise(chart["teacher_kl"], harm, factor=2, floor=1e-4)
    if rise is None:
        return
    evidence = f"KL to the teacher {moved(rise)}: the student is moving away from it."
    severity: Severity = "critical" if stands and (harm is not None or rise.factor >= 3) else "warning"
    if harm is None and chart.run.method != "distill" and chart["reward"].between(rise.onset).gain.z >= CLEAR:
        severity, evidence = "info", f"{evidence} Reward rises meanwhile, so it may be outgrowing it."
    yield Finding("kl-blowup", severity, rise.onset, evidence, signals=["teacher_kl"])


@detector("distillation-plateau", Stage.TEACHER)
def plateau(chart: RunSignals, harm: int | None) -> Findings:
    kl = chart["teacher_kl"]
    if not (level := _level_stretch(kl)) or chart.gained(level.steps[0]):
        return
    onset, steps = int(level.steps[0]), int(level.steps[-1] - level.steps[0]) + 1
    evidence = f"KL to the teacher fell from {number(kl.start)} to {number(level.values.mean())}"
    evidence += f", and has been level for {counted(steps, 'step')}."
    severity: Severity = "warning"
    if harm is not None:
        evidence += " Results have got worse."
    elif chart.taught_nothing:
        evidence += " No held-out score has risen."
    else:
        severity = "warning" if steps >= LONG_PLATEAU else "info"
        evidence += " More steps are unlikely to teach the student anything."
    yield Finding("distillation-plateau", severity, onset, evidence, signals=["teacher_kl", *chart.evals][:2])


def _level_stretch(kl: Series) -> Series | None:
    """The longest end of the curve, a third or more, that comes after a fall and neither falls nor rises."""
    if len(kl) <= SHORTEST_PLATEAU or kl.gain.z > -CLEAR:
        return None
    latest = min(2 * len(kl) // 3, len(kl) - SHORTEST_PLATEAU)
    for first in np.unique(np.linspace(1, latest, 12).astype(int)):
        stretch = kl.between(int(kl.steps[first]))
        trend, level = stretch.gain, stretch.values.mean()
        is_level = trend.size <= 0.1 * abs(level) or (abs(trend.z) < 2 and trend.size <= 0.3 * abs(level))
        if is_level and level <= 0.8 * kl.start:
            return stretch
    return None
