"""Detect trouble with the job: a crash, slower steps and growing memory."""

import re

import numpy as np

from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise
from whyrl.doctor.diagnosis import Finding, Severity, describe_change
from whyrl.doctor.signals import RunSignals
from whyrl.formatting import number, quote
from whyrl.stats.series import median

SAVING = re.compile(r"sav(?:e|ing)|checkpoint|space left|quota", re.IGNORECASE)
PHASES = {"time/sample": "sampling", "time/update": "updating", "time/sync": "syncing weights"}
SLOW_SYNC_SECONDS = 2.0


@detector("crash", Stage.SYSTEM)
def detect_crash(signals: RunSignals, regressed_at: int | None) -> Findings:
    if (end := signals.run.crash) is None:
        return
    planned = signals.setting("train.steps")
    severity: Severity = "critical"
    when = "before its first step" if end.step is None else f"after step {end.step}"
    if "KeyboardInterrupt" in end.error:
        severity, evidence = "info", f"The run was interrupted {when}."
    elif planned and end.step is not None and end.step >= planned:
        severity = "warning" if SAVING.search(end.error + end.traceback) else "info"
        evidence = "The run raised an error after its last step: check that the model was saved."
    else:
        evidence = f"The run died {when}."
        if signals.run.restarts and signals.steps and signals.steps[-1] > (end.step or 0):
            evidence += " The log's later steps are from before a restart."
    yield Finding("crash", severity, end.step, evidence, examples=[quote(end.error)])


@detector("slowdown", Stage.SYSTEM, needs=["time/step"])
def detect_slowdown(signals: RunSignals, regressed_at: int | None) -> Findings:
    times = signals["time/step"]
    rise, _ = find_sustained_rise(times, None, factor=1.5, floor=1e-3, settled=5)
    phases = {name: signals[name] for name in PHASES if signals[name]}
    if rise is None or rise.points < 10:
        if times and "time/sync" in phases and phases["time/sync"].end >= max(SLOW_SYNC_SECONDS, times.end / 4):
            split = ", ".join(f"{number(curve.end)} s {PHASES[name]}" for name, curve in phases.items())
            evidence = f"A quarter of a step or more goes on the weight sync: of {number(times.end)} s, {split}."
            yield Finding("slowdown", "info", None, evidence, signals=["time/sync", "time/step"])
        return
    growth = _length_growth(signals, rise.onset)
    evidence = f"Step time {describe_change(rise)} s"
    evidence += f", as completions grew {growth:.1f} times longer." if growth and growth >= 1.2 else "."
    earlier = {name: curve.between(last=rise.onset - 1) for name, curve in phases.items()}
    added = {name: phases[name].end - median(curve.values) for name, curve in earlier.items() if curve}
    if added and added[slowest := max(added, key=added.__getitem__)] >= rise.size / 2:
        evidence += f" Most of that, {number(added[slowest])} s, is spent {PHASES[slowest]}."
    severity: Severity = "warning" if rise.factor >= 2 * max(growth or 2.5, 1) and rise.size >= 1 else "info"
    yield Finding("slowdown", severity, rise.onset, evidence, signals=["time/step", "response_length"])


@detector("memory-growth", Stage.SYSTEM, needs=["memory"])
def detect_memory_growth(signals: RunSignals, regressed_at: int | None) -> Findings:
    memory = signals["memory"]
    if len(memory) < 30:
        return
    # A peak settles once the longest batch has been seen. A leak adds about as much in every fifth of the run.
    levels = np.array([np.median(part) for part in np.array_split(memory.values, 5)[1:]])
    added = np.diff(levels)
    if levels[0] <= 0 or added.min() < added.max() / 3 or levels[-1] < 1.15 * levels[0]:
        return
    onset = int(memory.steps[len(memory) // 5])
    unexplained = levels[-1] / levels[0] >= 1.3 * max(1.0, _length_growth(signals, onset) or 1.3)
    evidence = f"Memory grew steadily from {number(levels[0])} to {number(memory.values[-1])} GB, and has not settled."
    yield Finding("memory-growth", "warning" if unexplained else "info", onset, evidence, signals=["memory"])


def _length_growth(signals: RunSignals, step: int) -> float | None:
    """Return the factor by which completions grew since `step`, which explains some extra time and memory."""
    lengths = signals["response_length"]
    earlier = lengths.between(last=step)
    return lengths.end / max(min(earlier.end, earlier.start), 1) if earlier else None
