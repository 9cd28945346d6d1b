"""Detect a distillation whose student moves away from its teacher, or has stopped getting closer."""

import numpy as np

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise
from whyrl.doctor.diagnosis import Finding, Severity, describe_change
from whyrl.doctor.signals import CLEAR, RunSignals
from whyrl.formatting import counted, number
from whyrl.stats.series import Series

SHORTEST_PLATEAU = 20  # points
LONG_PLATEAU = 100  # After this many level steps, the student in What Broke & Why lost diversity and got worse.


@detector("kl-blowup", Stage.TEACHER)
def detect_teacher_divergence(signals: RunSignals, regressed_at: int | None) -> Findings:
    rise, persists = find_sustained_rise(signals["teacher_kl"], regressed_at, factor=2, floor=1e-4)
    if rise is None:
        return
    evidence = f"KL to the teacher {describe_change(rise)}: the student is moving away from it."
    severity: Severity = "critical" if persists and (regressed_at is not None or rise.factor >= 3) else "warning"
    trains_on_reward = signals.run.method != "distill"
    if regressed_at is None and trains_on_reward and signals["reward"].between(rise.onset).gain.z >= CLEAR:
        severity, evidence = "info", f"{evidence} Reward rises meanwhile, so it may be outgrowing it."
    yield Finding("kl-blowup", severity, rise.onset, evidence, signals=["teacher_kl"])


@detector("distillation-plateau", Stage.TEACHER)
def detect_distillation_plateau(signals: RunSignals, regressed_at: int | None) -> Findings:
    kl = signals["teacher_kl"]
    if not (level := _find_plateau(kl)) or signals.gained(level.steps[0]):
        return
    onset, steps = int(level.steps[0]), int(level.steps[-1] - level.steps[0]) + 1
    evidence = f"KL to the teacher fell from {number(kl.start)} to {number(level.values.mean())}"
    evidence += f", and has been level for {counted(steps, 'step')}."
    severity: Severity = "warning"
    if regressed_at is not None:
        evidence += " Results have got worse."
    elif signals.distilled_without_gain:
        evidence += " No held-out score has risen."
    else:
        severity = "warning" if steps >= LONG_PLATEAU else "info"
        evidence += " More steps are unlikely to teach the student anything."
    yield Finding("distillation-plateau", severity, onset, evidence, signals=["teacher_kl", *signals.evals][:2])


def _find_plateau(kl: Series) -> Series | None:
    """Return the longest level stretch at the end of the curve, if it follows a fall and is a third or more of it."""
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
