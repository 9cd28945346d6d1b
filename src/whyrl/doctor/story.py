"""The findings as a story: what moved first, and what followed."""

from whyrl.doctor.chart import LIKELY, Chart
from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.wording import moved


def tell(chart: Chart, findings: list[Finding]) -> list[str]:
    """A line for the progress made, then one for each serious finding. `findings` are in order of onset."""
    serious = [finding for finding in findings if finding.severity != "info"]
    onsets = [finding.onset_step for finding in serious if finding.onset_step is not None]
    story = _progress(chart, onsets[0] if onsets else None)
    previous = None
    for finding in serious:
        story.append(f"{_when(finding.onset_step, previous)}{finding.evidence}")
        previous = previous if finding.onset_step is None else finding.onset_step
    return story


def _progress(chart: Chart, trouble: int | None) -> list[str]:
    if not chart.steps:
        return []
    last = max((step for step in chart.steps if trouble is None or step < trouble), default=chart.steps[0])
    gains = {name: chart[name].between(last=last).gain for name in [chart.target, *list(chart.evals)[:3]]}
    better = {name: gain for name, gain in gains.items() if (-gain.z if name == "teacher_kl" else gain.z) >= LIKELY}
    told = "; ".join(f"{name} {moved(gain)}" for name, gain in better.items())
    return [f"Steps {chart.steps[0]} to {last}: {told}."] if told else []


def _when(step: int | None, previous: int | None) -> str:
    if step is None:
        return ""
    return "With it: " if step == previous else f"Step {step}: "
