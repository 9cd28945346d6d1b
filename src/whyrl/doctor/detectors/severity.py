"""How much a signal's move matters, given what became of the run's results."""

from collections.abc import Iterator

from whyrl.doctor.diagnosis import Severity
from whyrl.doctor.signals import AFTERMATH, RunSignals
from whyrl.stats.series import SUSTAINED, Change, Series

MOVED = 5.0  # standard errors
LONG_BEFORE = 30  # points


def severity_for(chart: RunSignals, harm: int | None, stands: bool = True) -> Severity:
    """Critical beside harm, if it still stands; of no concern while the run thrives; else worth a look."""
    if harm is not None:
        return "critical" if stands else "warning"
    return "info" if chart.thriving else "warning"


def find_sustained_rise(
    curve: Series, harm: int | None, factor: float, floor: float, settled: int = 1
) -> tuple[Change | None, bool]:
    """A rise by `factor` after `settled` points or more, and whether it still stands."""

    def rise_in(part: Series) -> Change | None:
        if not part or part.values[-SUSTAINED:].max() < factor * max(part.values.min(), floor):
            return None  # most signals, at most steps: no need to search
        rise = part.shift(+1, floor)
        sure = rise and rise.z >= MOVED and rise.factor >= factor and len(part) - rise.points >= settled
        return rise if sure else None

    for part, stands in views(curve, harm):
        if rise := rise_in(part):
            if harm is not None and len(part.between(rise.onset, harm)) > LONG_BEFORE:
                rise = rise_in(part.between(rise.onset)) or rise  # a second rise is the likelier culprit
            return rise, stands
    return None, False


def views(curve: Series, harm: int | None) -> Iterator[tuple[Series, bool]]:
    """The whole curve; then, as a collapse can erase its cause, the curve until just after the harm began."""
    yield curve, True
    if harm is not None:
        count = int(curve.steps.searchsorted(harm)) + AFTERMATH
        yield Series(curve.steps[:count], curve.values[:count]), False
