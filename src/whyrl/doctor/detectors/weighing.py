"""How much a signal's move matters, given what became of the run's results."""

from whyrl.doctor.chart import Chart
from whyrl.doctor.diagnosis import Severity
from whyrl.stats.series import Change, Series

MOVED = 5.0  # standard errors
AFTERMATH = 5  # points after the harm began in which its cause should still show


def weigh(chart: Chart, harm: int | None, stands: bool = True) -> Severity:
    """Critical beside harm, if it still stands; of no concern while the run thrives; else worth a look."""
    if harm is not None:
        return "critical" if stands else "warning"
    return "info" if chart.thriving else "warning"


def excursion(curve: Series, harm: int | None, factor: float, floor: float) -> tuple[Change | None, bool]:
    """A rise by `factor`, and whether it stands. A collapse can erase its cause, so look at the time of it too."""
    for stands, part in [(True, curve), *([(False, around(curve, harm))] if harm is not None else [])]:
        rise = part.shift(+1, floor)
        if rise and rise.z >= MOVED and rise.factor >= factor:
            return rise, stands
    return None, False


def around(curve: Series, harm: int) -> Series:
    """The curve up to just after the harm began."""
    count = int(curve.steps.searchsorted(harm)) + AFTERMATH
    return Series(curve.steps[:count], curve.values[:count])
