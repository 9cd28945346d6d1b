"""What the audit's terminal view and its page both say.

The audit's charts, as coordinates. They need no script, so its own page is small.
"""

from dataclasses import dataclass

from whyrl.doctor.audit.analysis import Audit, Behaviour, Measure, Tool
from whyrl.doctor.audit.episodes import SOLVED, UNSCORED
from whyrl.doctor.audit.statistics import direction
from whyrl.doctor.report import summary as words
from whyrl.formatting import counted
from whyrl.stats.intervals import Estimate

MAX_NAMED = 6


FAILURE_COLOURS = ("run-1", "run-3", "run-4", "run-0", "run-6", "run-5", "critical", "run-7")


def extent(audit: Audit) -> str:
    steps = [words.steps(audit.stretches[0][0], audit.stretches[-1][1])] if audit.stretches else []
    return ", ".join([*steps, f"{counted(audit.episodes, 'episode')} in {counted(audit.groups, 'group')}"])


def summary(audit: Audit) -> str:
    sentences = [_success(audit.success)]
    for trend, heading in (("rose", "More"), ("fell", "Less")):
        if names := [each.name for each in audit.behaviours if each.trend == trend]:
            sentences.append(
                f"{heading} than early on: {', '.join(names[:MAX_NAMED])}{', ...' * bool(names[MAX_NAMED:])}."
            )
    if audit.late_steps and audit.behaviours and len(sentences) == 1:
        sentences.append("No behaviour has changed beyond noise.")
    if (worst := next((each for each in audit.failures if each.name != UNSCORED), None)) and worst.latest:
        sentences.append(f"Commonest failure{' of late' * bool(worst.late)}: {worst.name}.")
    return " ".join(sentences)


def _success(success: Measure | None) -> str:
    if success is None:
        return "No episode was scored."
    if success.overall.mean in (0, 1):
        return f"{'Every scored' if success.overall.mean else 'No'} episode succeeded."
    if success.change is None:
        return f"Success is {mean(success.overall)} ({interval(success.overall)})."
    if success.trend == "unresolved":
        return f"Success went from {mean(success.early)} to {mean(success.late)}, which could be noise."
    return f"Success {success.trend} from {mean(success.early)} to {mean(success.late)}."


def windows(audit: Audit) -> str:
    if not (audit.early_steps and audit.late_steps):
        return ""
    return f"Early is {words.steps(*audit.early_steps)}, late {words.steps(*audit.late_steps)}."


def figure(value: float, sign: str = "") -> str:
    """Two decimals, which is as fine as an interval here gets; fewer for a large count."""
    if abs(value) >= 1e5:
        return f"{value:{sign}.2g}"
    return f"{value:{sign},.{2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0}f}"


def mean(estimate: Estimate | None) -> str:
    return figure(estimate.mean) if estimate else "-"


def interval(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None or estimate.n < 2:
        return "too few" if estimate else "-"
    return f"{figure(estimate.low, sign)} to {figure(estimate.high, sign)}"


def pay(behaviour: Behaviour) -> str:
    if not behaviour.paid:
        return ""
    return "yes" if behaviour.weight is None else f"{behaviour.weight:+.2g}"


def advantage(behaviour: Behaviour) -> str:
    """Empty unless its interval leaves out zero."""
    return figure(behaviour.advantage.mean, "+") if behaviour.advantage and direction(behaviour.advantage) else ""


def errors(tool: Tool) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in tool.errors.items())


def top(measure: Measure) -> float:
    """Of its chart, which starts from zero, so that a rare thing's wobble does not look like a trend."""
    return max([0.25, *(each.mean for each in measure.curve if each)])


@dataclass(frozen=True)
class Polyline:
    """SVG points in a box of 100 by 100."""

    line: str
    band: str  # the 95% intervals
    low: float  # the value at the bottom
    high: float


@dataclass(frozen=True)
class Band:
    name: str
    colour: str
    shares: list[float]  # one for each stretch


def course(measure: Measure) -> Polyline:
    known = [(100 * index / (len(measure.curve) - 1), each) for index, each in enumerate(measure.curve) if each]
    low, high = min([0, *(each.mean for _, each in known)]), top(measure)
    high = 1 if 0.5 < high < 1 else high

    def points(pairs: list[tuple[float, float]]) -> str:
        return " ".join(f"{x:.1f},{100 * (high - min(high, max(low, y))) / (high - low):.1f}" for x, y in pairs)

    band = [(x, each.high) for x, each in known] + [(x, each.low) for x, each in reversed(known)]
    return Polyline(points([(x, each.mean) for x, each in known]), points(band), low, high)


def colours(audit: Audit) -> dict[str, str]:
    """Of each outcome, as the name of a CSS variable."""
    failures = {each.name: FAILURE_COLOURS[n % len(FAILURE_COLOURS)] for n, each in enumerate(audit.failures)}
    return failures | {SOLVED: "good", UNSCORED: "quiet"}


def outcome_bands(audit: Audit) -> list[Band]:
    """The scored episodes' outcomes, which add up to 1 in each stretch."""
    if not audit.success:
        return []
    named = [(SOLVED, audit.success), *((each.name, each) for each in audit.failures if each.name != UNSCORED)]
    colour = colours(audit)
    return [Band(name, colour[name], [each.mean if each else 0 for each in measure.curve]) for name, measure in named]
