"""The audit's terminal view and its HTML page share this wording. The page's charts are SVG, so it needs no script."""

from dataclasses import dataclass

from whyrl.doctor.audit.analysis import Audit, BehaviourMeasure, Measure, ToolUse
from whyrl.doctor.audit.episodes import SOLVED, UNSCORED
from whyrl.doctor.audit.statistics import direction
from whyrl.doctor.mining.results import TOTAL, LearnedPattern
from whyrl.formatting import counted, figure, interval, step_range
from whyrl.stats.intervals import Estimate

WITH_SUCCESS = "The log cannot tell whether this is a skill or a hole in the grader, so read the examples."
MAX_NAMED = 6  # behaviours in the summary
FAILURE_COLOURS = ("run-1", "run-3", "run-4", "run-0", "run-6", "run-5", "critical", "run-7")


def describe_extent(audit: Audit) -> str:
    steps = [step_range(audit.stretches[0][0], audit.stretches[-1][1])] if audit.stretches else []
    return ", ".join([*steps, f"{counted(audit.episodes, 'episode')} in {counted(audit.groups, 'group')}"])


def summarize(audit: Audit) -> str:
    """Summarize the success rate, the behaviours that changed, the most common failure, and what is learned."""
    reward = next((each for each in audit.measures if each.name == "reward"), None)
    sentences = [_describe_reward(reward) if reward else _describe_success(audit.success)]
    for trend, heading in (("rose", "More"), ("fell", "Less")):
        if names := [each.name for each in audit.behaviours if each.trend == trend]:
            listed = ", ".join(names[:MAX_NAMED]) + ", ..." * bool(names[MAX_NAMED:])
            sentences.append(f"{heading} than early on: {listed}.")
    if audit.late_steps and audit.behaviours and len(sentences) == 1:
        sentences.append("No behaviour has changed beyond noise.")
    if (worst := next((each for each in audit.failures if each.name != UNSCORED), None)) and worst.latest:
        sentences.append(f"Most common failure{' late in training' * bool(worst.late)}: {worst.name}.")
    return " ".join(filter(None, [*sentences, _describe_learned(audit)]))


def _describe_learned(audit: Audit) -> str:
    if audit.learned:
        return f"The model follows the reward on {counted(len(audit.learned), 'pattern')}, apart from correctness."
    if audit.with_success:
        return f"{counted(len(audit.with_success), 'pattern')} grew along with success, and none apart from it."
    return "No unintended pattern was found." if audit.mined_groups else ""


def describe_with_success(pattern: LearnedPattern) -> str:
    more = "more of it" if pattern.unit else "it"
    trend = f"It {pattern.describe_trend()}, from step {pattern.onset_step}."
    return f"Within a group, success is {100 * pattern.effect:.0f} points higher with {more}. {trend}"


def describe_effect(pattern: LearnedPattern) -> str:
    """Describe what the component does to the pattern, without naming the pattern."""
    by = "the total reward" if pattern.component == TOTAL else pattern.component
    sizes = f"{pattern.effect:+.2g}, advantage {pattern.advantage:+.2g}"
    trend = f"It {pattern.describe_trend()}, from step {pattern.onset_step}."
    return f"{pattern.direction.capitalize()} by {by} ({sizes}). {trend}"


def pattern_polyline(pattern: LearnedPattern) -> "Polyline":
    high, last = max(0.25, *pattern.curve), len(pattern.curve) - 1
    points = (f"{100 * index / last:.1f},{100 * (1 - value / high):.1f}" for index, value in enumerate(pattern.curve))
    return Polyline(" ".join(points), "", 0, high)


def _describe_reward(reward: Measure) -> str:
    change = f"went from {format_mean(reward.early)} to {format_mean(reward.late)}"
    level = f"is {format_mean(reward.overall)}"
    return f"The log has no correctness score. The reward {change if reward.change else level}."


def _describe_success(success: Measure | None) -> str:
    if success is None:
        return "No episode was scored."
    if success.overall.mean in (0, 1):
        return f"{'Every scored' if success.overall.mean else 'No'} episode succeeded."
    if success.change is None:
        return f"Success is {format_mean(success.overall)} ({format_interval(success.overall)})."
    if success.trend == "unresolved":
        return f"Success went from {format_mean(success.early)} to {format_mean(success.late)}, which could be noise."
    return f"Success {success.trend} from {format_mean(success.early)} to {format_mean(success.late)}."


def describe_windows(audit: Audit) -> str:
    if not (audit.early_steps and audit.late_steps):
        return ""
    return f"Early is {step_range(*audit.early_steps)}, late {step_range(*audit.late_steps)}."


def format_mean(estimate: Estimate | None) -> str:
    return figure(estimate.mean) if estimate else "-"


def format_interval(estimate: Estimate | None, sign: str = "") -> str:
    """Format an estimate's interval, or say that it rests on too few groups."""
    if estimate is None or estimate.n < 2:
        return "too few" if estimate else "-"
    return interval(estimate.low, estimate.high, sign)


def format_weight(behaviour: BehaviourMeasure) -> str:
    """Return the behaviour's reward weight, "yes" if the weight is unknown, or "" if it is not rewarded."""
    if not behaviour.paid:
        return ""
    return "yes" if behaviour.weight is None else f"{behaviour.weight:+.2g}"


def format_advantage(behaviour: BehaviourMeasure) -> str:
    """Format the behaviour's advantage, or return "" if its interval includes zero."""
    return figure(behaviour.advantage.mean, "+") if behaviour.advantage and direction(behaviour.advantage) else ""


def format_errors(tool: ToolUse) -> str:
    return ", ".join(f"{count:,} {kind}" for kind, count in tool.errors.items())


def chart_top(measure: Measure) -> float:
    """Return the top of the measure's chart. The axis starts at zero, so that a rare event's noise is not a trend."""
    return max([0.25, *(each.mean for each in measure.curve if each)])


@dataclass(frozen=True)
class Polyline:
    """A curve, as SVG points in a box of 100 by 100."""

    line: str
    band: str  # the 95% intervals
    low: float  # the value at the bottom
    high: float


@dataclass(frozen=True)
class Band:
    name: str
    colour: str
    fractions: list[float]  # one for each range of steps


def build_polyline(measure: Measure) -> Polyline:
    known = [(100 * index / (len(measure.curve) - 1), each) for index, each in enumerate(measure.curve) if each]
    low, high = min([0, *(each.mean for _, each in known)]), chart_top(measure)
    high = 1 if 0.5 < high < 1 else high

    def points(pairs: list[tuple[float, float]]) -> str:
        return " ".join(f"{x:.1f},{100 * (high - min(high, max(low, y))) / (high - low):.1f}" for x, y in pairs)

    band = [(x, each.high) for x, each in known] + [(x, each.low) for x, each in reversed(known)]
    return Polyline(points([(x, each.mean) for x, each in known]), points(band), low, high)


def outcome_colours(audit: Audit) -> dict[str, str]:
    """Return the colour of each outcome, as the name of a CSS variable."""
    failures = {each.name: FAILURE_COLOURS[n % len(FAILURE_COLOURS)] for n, each in enumerate(audit.failures)}
    return failures | {SOLVED: "good", UNSCORED: "quiet"}


def outcome_bands(audit: Audit) -> list[Band]:
    """Return a band for each outcome of the scored episodes. Their fractions add up to 1 in each range of steps."""
    if not audit.success:
        return []
    named = [(SOLVED, audit.success), *((each.name, each) for each in audit.failures if each.name != UNSCORED)]
    colour = outcome_colours(audit)
    return [Band(name, colour[name], [each.mean if each else 0 for each in measure.curve]) for name, measure in named]
