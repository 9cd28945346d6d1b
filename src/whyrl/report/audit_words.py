"""What the audit's terminal view and its page both say."""

from whyrl.audit.analysis import Audit, Behaviour, Measure, Tool
from whyrl.audit.episodes import UNSCORED
from whyrl.audit.tally import direction
from whyrl.doctor.wording import counted
from whyrl.report import words
from whyrl.stats.intervals import Estimate

MAX_NAMED = 6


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
