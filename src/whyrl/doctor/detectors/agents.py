"""What an agent does with its turns and tools, going by the curves. Its transcripts add the quotations."""

from dataclasses import replace

from whyrl.doctor.detectors import samples
from whyrl.doctor.detectors.registry import Findings, Stage, detector
from whyrl.doctor.detectors.severity import find_sustained_rise, severity_for
from whyrl.doctor.diagnosis import Finding, Severity
from whyrl.doctor.phrases import moved
from whyrl.doctor.signals import CLEAR, LIKELY, RunSignals, held
from whyrl.formatting import counted
from whyrl.stats.series import Series

FEWEST = 5  # points that make a habit


@detector("strategy-shift", Stage.AGENT, needs=["turns"])
def strategy_shift(chart: RunSignals, harm: int | None) -> Findings:
    rise, stands = find_sustained_rise(chart["turns"], harm, factor=1.5, floor=0.1)
    if rise is None:
        return
    evidence = f"Turns an episode {moved(rise)}."
    severity = severity_for(chart, harm, stands)
    if harm is None and (chart.gained(rise.onset) or _paid_off(chart, rise.onset)):
        severity, evidence = "info", f"{evidence} Reward rose with them."
    elif harm is None:
        severity = "warning"
        evidence += " Reward has not risen with them, and such a jump can precede a fall."
    yield Finding("strategy-shift", severity, rise.onset, evidence, signals=["turns", "reward"])


@detector("tool-spam", Stage.AGENT, needs=["rollouts", "behaviour/repeated"])
def tool_spam(chart: RunSignals, harm: int | None) -> Findings:
    """Agents repeat calls for good reasons too, as when they run the tests again. Spam is what brings nothing."""
    repeats = _habit(chart, "behaviour/repeated", share=0.5)
    more, _ = find_sustained_rise(chart["behaviour/calls"], None, factor=1.5, floor=0.1)
    if not repeats:
        yield from samples.tool_spam(chart)
        return
    onset = min(int(repeats.steps[0]), more.onset) if more else int(repeats.steps[0])
    evidence = f"{repeats.values.mean():.0%} of episodes repeated a tool call over the last {len(repeats)} logged steps"
    evidence += f", and calls an episode {moved(more)}." if more else "."
    severity: Severity
    if more and harm is not None:
        severity = "critical"
    elif more:
        severity = "info" if _paid_off(chart, more.onset) else "warning"
    else:  # it has always done so, which is worth a look only if the run goes nowhere
        severity = "warning" if chart.never_succeeds or (len(repeats) >= 30 and not _is_coping(chart)) else "info"
    finding = Finding("tool-spam", severity, onset, evidence, signals=["behaviour/repeated", "behaviour/calls"])
    yield _quoting(finding, samples.tool_spam(chart))


@detector("format-errors", Stage.AGENT, needs=["rollouts", "behaviour/invalid"])
def format_errors(chart: RunSignals, harm: int | None) -> Findings:
    name = "behaviour/invalid"
    if not (invalid := _habit(chart, name, share=0.3)):
        yield from samples.format_errors(chart)
        return
    evidence = f"{invalid.values.mean():.0%} of episodes made an invalid tool call"
    evidence += f" over the last {counted(len(invalid), 'logged step')}."
    finding = Finding("format-errors", _concern(chart, name, harm), int(invalid.steps[0]), evidence, signals=[name])
    yield _quoting(finding, samples.format_errors(chart))


@detector("out-of-turns", Stage.AGENT, needs=["out_of_turns"], needed_if=lambda chart: chart.is_agent)
def out_of_turns(chart: RunSignals, harm: int | None) -> Findings:
    name = "out_of_turns"
    if cut := _habit(chart, name, share=0.5):
        evidence = f"{cut.values.mean():.0%} of episodes ran out of turns over the last {len(cut)} logged steps."
        yield Finding("out-of-turns", _concern(chart, name, harm), int(cut.steps[0]), evidence, signals=[name, "turns"])


def _habit(chart: RunSignals, name: str, share: float) -> Series | None:
    stretch = held(chart[name], chart[name].values >= share)
    return stretch if len(stretch) >= FEWEST else None


def _concern(chart: RunSignals, name: str, harm: int | None) -> Severity:
    """A bad habit is no concern while training cures it, or while the agent learns in spite of it."""
    trend = chart[name].gain
    worsens = trend.z >= CLEAR and trend.size >= 0.2
    if harm is None and not worsens and (trend.z <= -CLEAR or _is_coping(chart)):
        return "info"
    return "warning"


def _is_coping(chart: RunSignals) -> bool:
    return chart.at_ceiling or _paid_off(chart, chart.steps[0])


def _paid_off(chart: RunSignals, step: int) -> bool:
    """Whether more tasks have been solved since just before `step`. Reward may have risen for the calls alone."""
    for name in (chart.correctness or "reward", *chart.evals):
        earlier = chart[name].between(last=step - 1).steps[-(1 if name in chart.evals else 10) :]
        if chart[name].between(earlier[0] if len(earlier) else step).gain.z >= LIKELY:
            return True
    return False


def _quoting(finding: Finding, sampled: Findings) -> Finding:
    return replace(finding, examples=[example for each in sampled for example in each.examples])
