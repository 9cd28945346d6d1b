"""`outlook_of` joins the forecast of a run's reward with the time that is left and the compute that is wasted."""

from dataclasses import dataclass

import numpy as np

from whyrl.doctor.signals import RunSignals
from whyrl.formatting import duration, number
from whyrl.runs import Run
from whyrl.stats.series import Series

FEWEST_POINTS = 10
FARTHEST = 10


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

    def describe(self) -> list[str]:
        """Return the sentences that the terminal and the page show."""
        sentences = [self.reason]
        if ahead := self.forecast:
            sentences = [
                f"By step {ahead.step}, expect a mean {ahead.signal} of {number(ahead.median)} "
                f"(80% interval: {number(ahead.low)} to {number(ahead.high)})."
            ]
        if self.seconds_left is not None:
            sentences.append(f"At the recent pace, the remaining steps take about {duration(self.seconds_left)}.")
        if self.zero_variance is not None:
            sentences.append(f"About {self.zero_variance:.0%} of the compute goes to zero-variance groups.")
        return sentences


def outlook_of(run: Run, step: int | None) -> Outlook:
    """Return the run's outlook at `step`, or at its last planned step if that is None."""
    signals, last = RunSignals(run), run.last_step or 0
    step = run.activity.planned_steps if step is None else step
    reward, times, tied = signals["reward"], signals["time/step"], signals["zero_variance"]
    wasted = float(_recent(tied).mean()) if tied else None
    if step is None:
        return Outlook(
            None, "There is no forecast, because the log does not say how many steps are planned.", None, wasted
        )
    if step <= last:
        return Outlook(None, f"There is no forecast, because the run has already reached step {step}.", None, wasted)
    if step > FARTHEST * last:
        return Outlook(None, f"There is no forecast, because step {step} is too far ahead.", None, wasted)
    seconds = float(_recent(times).mean()) * (step - last) if times else None
    if len(reward) < FEWEST_POINTS:
        return Outlook(None, "There is no forecast, because the log has too few rewards.", seconds, wasted)
    level, spread = float(_recent(reward).mean()), float(reward.values.std())
    return Outlook(Forecast("reward", step, level - spread, level, level + spread), "", seconds, wasted)


def _recent(curve: Series) -> np.ndarray:
    return curve.values[-max(5, len(curve) // 10) :]
