"""Clues in the log of a distillation."""

import numpy as np

from whyrl.doctor.chart import CLEAR, FEWEST_POINTS
from whyrl.doctor.clues import Case
from whyrl.doctor.detectors.teacher import taught_nothing
from whyrl.doctor.wording import moved, number

AGREES = 0.05  # nats a token, under which a student already is as its teacher


def absent(case: Case) -> str | None:
    return None if case.chart.distils else "there is no teacher"


def present(case: Case) -> str | None:
    return "a teacher judges every token" if case.chart.distils else None


def vetted(case: Case) -> str | None:
    run = case.chart.run
    return "whyrl compared the vocabularies" if run.framework == "whyrl" and run.settings.get("teacher.name") else None


def swings(case: Case) -> str | None:
    """Up and down, time and again: each third of the run covers the same wide range."""
    kl = case.chart["teacher_kl"].values
    if len(kl) < 3 * FEWEST_POINTS:
        return None
    lows, highs = np.array([np.quantile(third, [0.1, 0.9]) for third in np.array_split(kl, 3)]).T
    if highs.min() >= max(2 * lows.max(), AGREES):
        return f"teacher KL swings between {number(lows.mean())} and {number(highs.mean())} without settling"
    return None


def flat_and_far(case: Case) -> str | None:
    kl = case.chart["teacher_kl"]
    if kl and abs(kl.gain.z) < 2 and kl.start >= AGREES and not swings(case):
        return f"teacher KL is flat from the first step, at {number(kl.values.mean())}"
    return None


def agrees_at_once(case: Case) -> str | None:
    kl = case.chart["teacher_kl"]
    if kl and abs(kl.start) < AGREES:
        return f"the student began within {number(abs(kl.start))} nats a token of its teacher"
    return None


def neared_in_vain(case: Case) -> str | None:
    """A score that rose and then fell points to the plateau instead."""
    chart = case.chart
    peaked = any(scores.values.max() - scores.values[0] >= 4 * scores.noise for scores in chart.evals.values())
    if taught_nothing(chart) and not peaked:
        return f"teacher KL {moved(chart['teacher_kl'].gain)}, and no held-out score ever rose"
    return None


def has_fallen(case: Case) -> str | None:
    return "teacher KL has fallen" if case.chart["teacher_kl"].gain.z <= -CLEAR else None


def levelled_first(case: Case) -> str | None:
    level = next((finding.onset_step for finding in case.findings if finding.id == "distillation-plateau"), None)
    if level is not None and level < (case.finding.onset_step or 0):
        return f"teacher KL had been level since step {level}"
    return None
