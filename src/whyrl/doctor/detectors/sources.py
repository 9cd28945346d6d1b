"""Detect one source or eval set that falls while the others rise, which a mean over all of them would hide."""

import numpy as np

from whyrl.doctor.detectors.outcome import SURE_Z, find_eval_fall
from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.diagnosis import Finding, describe_change
from whyrl.doctor.signals import CLEAR, FEWEST_POINTS, RunSignals
from whyrl.formatting import counted
from whyrl.stats.series import Change, Series

LASTING = 8  # A source's reward must stay down for this many of its points, since each rests on a few prompts.
SMALLEST_LOSS = 0.15  # This is a fraction of the level before the fall.


@detector("source-regression", Stage.OUTCOME)
def detect_source_regression(signals: RunSignals, regressed_at: int | None) -> Findings:
    split = {name: signals[name] for name in signals.run.signals if name.startswith("source/") and signals[name]}
    rewards = {name: curve for name, curve in split.items() if name.endswith("/reward") and len(curve) >= FEWEST_POINTS}
    scores = signals.evals | {name: curve for name, curve in split.items() if not name.endswith("/reward")}
    for curves, find_fall in ((rewards, _find_source_fall), (scores, find_eval_fall)):
        falls = {name: fall for name, curve in curves.items() if (fall := find_fall(curve, len(curves)))}
        risen = [name for name, curve in curves.items() if name not in falls and _rose_and_held(curve)]
        if falls and risen:
            parts = [f"{name} {describe_change(fall)}" for name, fall in falls.items()]
            more = f", and {counted(len(falls) - 3, 'more')} fell" if len(falls) > 3 else ""
            best = max(risen, key=lambda name: curves[name].gain.z)
            evidence = f"{'; '.join(parts[:3])}{more}, while {best} {describe_change(curves[best].gain)}."
            onset = min(fall.onset for fall in falls.values())
            yield Finding("source-regression", "warning", onset, evidence, signals=[*falls, best])
            return


def _find_source_fall(curve: Series, sources: int) -> Change | None:
    """Return a lasting drop or a steady decline. Each further source is one more chance of a fluke."""
    needed, gain = SURE_Z + np.log(sources) / SURE_Z, curve.gain
    decline = Change(gain.onset, gain.before, gain.after, -gain.z, gain.points) if gain.after < gain.before else None
    for fall, z in ((curve.fall(), needed), (decline, needed - 1)):
        if fall and fall.z >= z and fall.points >= LASTING and fall.size >= SMALLEST_LOSS * abs(fall.before):
            return fall
    return None


def _rose_and_held(curve: Series) -> bool:
    """Return whether a curve has clearly risen and is still up. If every curve falls, that is a collapse."""
    gain = curve.gain
    latest = curve.values[-1] if curve.known_noise is not None else curve.end
    return gain.z >= CLEAR and latest >= gain.before + gain.size / 2
