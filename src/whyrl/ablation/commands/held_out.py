"""Another trainer's held-out scores are read from its log, with whatever the log says about their noise."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from whyrl.doctor.experiment.scores import LoggedScore
from whyrl.doctor.logs import read
from whyrl.doctor.signals import ASSUMED_ITEMS, RunSignals
from whyrl.errors import InputError
from whyrl.runs import Run

# The doctor has no use for these keys of TRL, so a second reading maps them to signals.
SCORE, SPREAD, SECONDS, RATE = "eval/own_score", "eval/own_std", "eval/own_seconds", "eval/own_rate"
WINDOWS = 6  # A log without evaluations is summarised by its training score in this many windows.


@dataclass(frozen=True)
class HeldOut:
    scores: dict[int, LoggedScore]
    key: str = ""  # as the log spells it
    is_size_known: bool = True


def read_one_run(path: Path, mapping: dict[str, str] | None = None) -> Run:
    runs = [run for run in read(path, mapping) if run.signals]
    if len(runs) != 1:
        names = ", ".join(run.name for run in runs[:5])
        raise InputError(
            f"{path} holds {len(runs)} runs{f' ({names})' if runs else ''}. Give the log or the folder of one."
        )
    return runs[0]


def read_held_out(path: Path, run: Run, samples: int) -> HeldOut:
    """Return the scores of the first eval set. Of TRL's several rewards, only the one for correctness is taken."""
    plain, keys = RunSignals(run), {re.sub(r"[_/]", " ", key): key for key in run.unmapped}
    own = re.sub(r"[_/]", " ", f"eval rewards {(plain.correctness or '').removeprefix('reward/')}")
    own_score = keys.get(f"{own} mean", keys.get(own))
    wanted = {
        SCORE: own_score,
        SPREAD: keys.get(f"{own} std" if own_score else "eval reward std"),
        SECONDS: keys.get("eval runtime"),
        RATE: keys.get("eval samples per second"),
    }
    mapping = {key: signal for signal, key in wanted.items() if key}
    extra = RunSignals(read_one_run(path, mapping)) if mapping else plain
    signals, name = (extra, SCORE) if own_score else (plain, next(iter(plain.evals), ""))
    if not (curve := signals[name]):
        return HeldOut({})
    timed = round(extra[SECONDS].values[-1] * extra[RATE].values[-1]) if extra[SECONDS] and extra[RATE] else 0
    items = run.eval_items.get(name) or timed
    # Without a logged spread, the variance is the largest that scores in this range can have.
    low, high = min(0.0, curve.values.min()), max(1.0, curve.values.max())
    means = dict(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))
    variances = {step: float((mean - low) * (high - mean)) for step, mean in means.items()}
    variances |= zip(extra[SPREAD].steps.tolist(), (extra[SPREAD].values ** 2).tolist(), strict=True)
    scores = {step: LoggedScore([means[step]], variances[step], items or ASSUMED_ITEMS, samples) for step in means}
    return HeldOut(scores, signals.run.signals[name].key, bool(items))


def training_scores(run: Run) -> dict[int, LoggedScore]:
    """Return the training score in windows. It serves only to see how a run failed, and never judges an arm."""
    signals = RunSignals(run)
    curve = signals[signals.correctness or "reward"]
    if len(curve) < 2 * WINDOWS:
        return {}
    windows = zip(np.array_split(curve.steps, WINDOWS), np.array_split(curve.values, WINDOWS), strict=True)
    return {
        int(steps[-1]): LoggedScore([float(values.mean())], curve.noise**2, len(values), 1) for steps, values in windows
    }
