"""What going on with a run costs: the time that is left, and the compute that gives no gradient."""

import numpy as np

from whyrl.doctor.signals import RunSignals
from whyrl.stats.series import Series

FEWEST_RECENT = 10  # "recent" is the last tenth of the points, and at least this many


def seconds_for(signals: RunSignals, steps: int) -> float | None:
    """Return how long so many steps take at the recent pace, or None if the log does not time its steps."""
    times = _recent(signals["time/step"]).values
    if not len(times := np.sort(times[times > 0])):
        pace = signals.run.activity.step_seconds
        return pace and pace * steps
    # The slowest step is often a restart or a stall, which will not recur at that rate.
    return float(np.minimum(times, times[-2:][0]).mean()) * steps


def zero_variance_share(signals: RunSignals) -> float | None:
    """Return the recent share of groups whose rewards are all equal, with each step weighted by its duration.

    A log with only the rewards' standard deviation shows the steps in which every group was such, so it gives a
    lower bound. A bound of 0 says nothing, and None is returned for it.
    """
    source = signals.zero_variance_source
    if source not in ("zero_variance", "reward_std"):
        return None
    shares, times = _recent(signals.zero_variance_fraction), signals["time/step"]
    weights = np.interp(shares.steps, times.steps, times.values) if times and times.values.min() > 0 else None
    share = float(np.average(shares.values, weights=weights))
    return share if 0 < share <= 1 or (share == 0 and source == "zero_variance") else None


def _recent(curve: Series) -> Series:
    count = max(FEWEST_RECENT, len(curve) // 10)
    return Series(curve.steps[-count:], curve.values[-count:])
