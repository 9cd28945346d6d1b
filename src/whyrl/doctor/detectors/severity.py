"""Find sustained rises in a signal, and rate them by what happened to the run's results."""

from collections.abc import Iterator

from whyrl.doctor.diagnosis import Severity
from whyrl.doctor.signals import POINTS_AFTER_REGRESSION, RunSignals
from whyrl.stats.series import SUSTAINED, Change, Series

RISE_Z = 5.0  # A sustained rise must be this many standard errors.
LONG_BEFORE = 30  # A rise more than this many points before a regression may not be its cause.


def severity_for(signals: RunSignals, regressed_at: int | None, persists: bool = True) -> Severity:
    """Rate a change: critical if it persists and results got worse, info if the run improves, else a warning."""
    if regressed_at is not None:
        return "critical" if persists else "warning"
    return "info" if signals.still_improving else "warning"


def find_sustained_rise(
    curve: Series, regressed_at: int | None, factor: float, floor: float, settled: int = 1
) -> tuple[Change | None, bool]:
    """Return a rise by `factor` that follows at least `settled` points, and whether it persists to the end."""

    def rise_in(part: Series) -> Change | None:
        if not part or part.values[-SUSTAINED:].max() < factor * max(part.values.min(), floor):
            return None  # This is the usual case, which needs no search.
        rise = part.shift(+1, floor)
        sure = rise and rise.z >= RISE_Z and rise.factor >= factor and len(part) - rise.points >= settled
        return rise if sure else None

    for part, persists in candidate_windows(curve, regressed_at):
        if rise := rise_in(part):
            if regressed_at is not None and len(part.between(rise.onset, regressed_at)) > LONG_BEFORE:
                rise = rise_in(part.between(rise.onset)) or rise  # a second rise is the likelier culprit
            return rise, persists
    return None, False


def candidate_windows(curve: Series, regressed_at: int | None) -> Iterator[tuple[Series, bool]]:
    """Yield the whole curve with True, then its part up to the regression, since a collapse can erase its cause."""
    yield curve, True
    if regressed_at is not None:
        count = int(curve.steps.searchsorted(regressed_at)) + POINTS_AFTER_REGRESSION
        yield Series(curve.steps[:count], curve.values[:count]), False
