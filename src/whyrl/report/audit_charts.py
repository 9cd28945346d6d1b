"""The audit's charts, as coordinates. They need no script, so its own page is small."""

from dataclasses import dataclass

from whyrl.audit.analysis import Audit, Measure
from whyrl.audit.episodes import SOLVED, UNSCORED
from whyrl.report import audit_words

FAILURE_COLOURS = ("run-1", "run-3", "run-4", "run-0", "run-6", "run-5", "critical", "run-7")


@dataclass(frozen=True)
class Course:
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


def course(measure: Measure) -> Course:
    known = [(100 * index / (len(measure.curve) - 1), each) for index, each in enumerate(measure.curve) if each]
    low, high = min([0, *(each.mean for _, each in known)]), audit_words.top(measure)
    high = 1 if 0.5 < high < 1 else high

    def points(pairs: list[tuple[float, float]]) -> str:
        return " ".join(f"{x:.1f},{100 * (high - min(high, max(low, y))) / (high - low):.1f}" for x, y in pairs)

    band = [(x, each.high) for x, each in known] + [(x, each.low) for x, each in reversed(known)]
    return Course(points([(x, each.mean) for x, each in known]), points(band), low, high)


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
