"""`outlook_of` joins the forecast of a run's reward with its costs, and decides when to abstain."""

import math
from dataclasses import dataclass

import numpy as np

from whyrl.doctor.forecast.costs import seconds_for, zero_variance_share
from whyrl.doctor.forecast.curve import predict, summarize
from whyrl.doctor.forecast.trend import has_just_jumped
from whyrl.doctor.logs.steps import MAX_STEP
from whyrl.doctor.signals import FEWEST_POINTS, RunSignals
from whyrl.formatting import counted, duration, number
from whyrl.runs import Run

FARTHEST = 10  # a forecast reaches at most this many times as far as the logged curve is long
LARGEST = 1e100  # `RunSignals` clips values to this size


@dataclass(frozen=True)
class Forecast:
    """`low` and `high` bound an 80% interval for the signal's mean over the last tenth of the steps up to `step`."""

    signal: str
    step: int
    low: float
    median: float
    high: float


@dataclass(frozen=True)
class Outlook:
    forecast: Forecast | None = None
    reason: str = ""  # why there is no forecast, as a sentence
    seconds_left: float | None = None  # until the step that was asked for
    zero_variance: float | None = None  # the fraction of recent compute that went to zero-variance groups
    is_lower_bound: bool = False  # whether the true fraction may be higher
    ceiling: float | None = None  # the highest reward that the forecast assumes, if its interval ends there

    def describe(self) -> list[str]:
        """Return the sentences that the terminal and the page show."""
        sentences = [_describe_forecast(self.forecast) if self.forecast else self.reason]
        if self.ceiling is not None:
            sentences.append(f"This assumes that the reward cannot pass {number(self.ceiling)}.")
        if self.seconds_left is not None:
            sentences.append(f"At the recent pace, the remaining steps take about {duration(self.seconds_left)}.")
        if self.zero_variance is not None:
            share = _describe_share(self.zero_variance, self.is_lower_bound)
            sentences.append(f"{share} of the recent compute went to zero-variance groups.")
        known = {
            "the time that is left": self.seconds_left,
            "the share of zero-variance groups": self.zero_variance,
        }
        if self.forecast and (missing := [name for name, value in known.items() if value is None]):
            sentences.append(f"The log does not show {' or '.join(missing)}.")
        return sentences


def outlook_of(run: Run, step: int | None) -> Outlook:
    """Return the run's outlook at `step`, or at its last planned step if that is None."""
    signals, last = RunSignals(run), run.last_step or 0
    name = "reward" if "reward" in run.signals else signals.correctness or "reward"
    share = zero_variance_share(signals)
    is_bound = share is not None and signals.zero_variance_source != "zero_variance"
    if step is None and run.activity.status == "finished":
        return Outlook(None, "There is no forecast, because the run has finished.", None, share, is_bound)
    step = _planned_steps(run) if step is None else step
    seconds = seconds_for(signals, step - last) if step is not None and last < step <= MAX_STEP else None
    if step is None:
        reason = "the log does not say how many steps are planned. Name a step with --forecast"
    elif not (reason := _reason_to_abstain(signals, name, step)):
        curve = signals[name]
        summary = summarize(curve.steps.astype(float), curve.values, step)
        low, median, high = map(float, predict(summary))
        ceiling = summary.bounds[1] if math.isclose(high, summary.bounds[1]) else None
        return Outlook(Forecast(name, step, low, median, high), "", seconds, share, is_bound, ceiling)
    return Outlook(None, f"There is no forecast, because {reason}.", seconds, share, is_bound)


def _planned_steps(run: Run) -> int | None:
    """Return the planned steps. A run that was cut at an earlier step has them only among its settings."""
    stated = run.settings.get("train.steps")
    return run.activity.planned_steps or (stated if isinstance(stated, int) and stated > (run.last_step or 0) else None)


def _reason_to_abstain(signals: RunSignals, name: str, step: int) -> str:
    """Return why the curve cannot tell where it will be at `step`, or "" if it can."""
    run, curve = signals.run, signals[name]
    if name not in run.signals:
        return "the log has no training reward"
    if step <= (run.last_step or 0):
        return f"the run has already reached step {step}. Add --until to forecast from an earlier step"
    if run.unread:
        return "too much of the log could not be read"
    if not np.all(np.abs(run.signals[name].values[-3:]) < LARGEST) or np.any(np.abs(curve.values) >= LARGEST):
        return "the reward has been NaN, infinite or too large to be real"
    if len(curve) < FEWEST_POINTS:
        return f"the log has {counted(len(curve), 'reward')}, and a forecast needs {FEWEST_POINTS}"
    if np.ptp(curve.values) <= 1e-9 * np.abs(curve.values).max():
        return f"the reward has been {number(curve.values[-1])} throughout, which does not show how it would move"
    first, last = int(curve.steps[0]), int(curve.steps[-1])
    if step > (farthest := min(first - 1 + FARTHEST * (last - first + 1), MAX_STEP)):
        return f"the rewards up to step {last} say too little of any step after {farthest}"
    if has_just_jumped(curve.values):
        return "the reward has just jumped, and it takes a few more steps to see whether that lasts"
    return ""


def _describe_share(share: float, is_lower_bound: bool) -> str:
    """Word a fraction so that rounding turns neither a little into none, nor nearly all into all."""
    if share == 1:
        return "All"
    if share > 0.99:
        return "More than 99%"
    if share >= 0.01:
        return f"{'At least' if is_lower_bound else 'About'} {share:.0%}"
    if is_lower_bound:
        return "At least a little"
    return "Less than 1%" if share else "None"


def _describe_forecast(forecast: Forecast) -> str:
    """Give the interval with enough digits to tell its ends apart."""
    values = forecast.median, forecast.low, forecast.high
    size, width = max(map(abs, values)), forecast.high - forecast.low
    digits = min(10, math.ceil(math.log10(size / width)) + 1) if width > 0 else 0
    median, low, high = (f"{value:.{digits}g}" if digits > 3 else number(value) for value in values)
    return f"By step {forecast.step}, expect a mean {forecast.signal} of {median} (80% interval: {low} to {high})."
