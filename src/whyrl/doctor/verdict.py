"""From findings to the verdict, what to do, and the step to go back to."""

from whyrl.doctor import catalogue
from whyrl.doctor.detectors import OUTCOMES, regression_step
from whyrl.doctor.detectors.progress import is_stalled
from whyrl.doctor.diagnosis import Action, Finding, Tag, Verdict
from whyrl.doctor.phrases import moved
from whyrl.doctor.signals import FEWEST_POINTS, RunSignals
from whyrl.formatting import counted


def judge(chart: RunSignals, findings: list[Finding]) -> tuple[Verdict, str]:
    """The verdict, and the reason for it in a sentence."""
    critical = [finding for finding in findings if finding.severity == "critical"]
    warnings = [finding for finding in findings if finding.severity == "warning"]
    if critical:
        worst = min(critical, key=lambda f: (f.id != "crash", f.id != "reward-collapse", f.id not in OUTCOMES))
        return "broken", _headline(worst)
    if chart.run.unread:
        return "inconclusive", f"Too much of the log could not be read to judge the run. {chart.run.unread}"
    stall = next((finding for finding in warnings if finding.id == "no-learning"), None)
    if stall and is_stalled(chart):
        return "stalled", _headline(stall)
    if warnings:
        return "at-risk", _headline(warnings[0])
    gain = chart.progress
    if gain and (chart.learned or (chart.gained() and gain.change.points >= 20)):
        hedge = "It learned" if chart.learned else "It probably learned, though the gain is small against the noise"
        return "healthy", f"{hedge}: {gain.signal} {moved(gain.change)}."
    if gain and chart.at_ceiling and not (chart["unscored"].values[-1:] >= 0.5).any():  # full marks of a few say little
        return "healthy", f"It earns {chart.earnings}, which leaves little to learn."
    return "inconclusive", _why_unsure(chart)


def _headline(finding: Finding) -> str:
    if finding.id == "crash":
        return finding.evidence
    since = "" if finding.onset_step is None else f" (from step {finding.onset_step})"
    title = "Rewards are missing" if finding.tag is Tag.REWARDS_MISSING else catalogue.entry(finding.id).title
    return f"{title}{since}. {finding.evidence}"


def _why_unsure(chart: RunSignals) -> str:
    points = len(chart[chart.target])
    if points >= FEWEST_POINTS:
        return f"Nothing is wrong so far, but {counted(points, 'logged step')} show no gain beyond noise yet."
    if points:
        return f"With {counted(points, 'logged step')}, there is too little to tell a trend from noise."
    if chart.evals:
        return "The log holds no training reward, and its held-out scores show no gain beyond their error."
    return "The log holds no reward, held-out score or teacher KL over steps, so nothing shows whether the run learns."


def last_good_step(chart: RunSignals, findings: list[Finding]) -> int | None:
    """The last step before the trouble of a broken run began; None if it was there from the start."""
    critical = [f for f in findings if f.severity == "critical" and f.id != "crash" and f.onset_step is not None]
    if not critical:
        return next((f.onset_step for f in findings if f.id == "crash" and f.severity == "critical"), None)
    onset = regression_step(chart, critical)
    if onset is None:
        onset = min(finding.onset_step or 0 for finding in critical)
    trained = chart[chart.target].steps.tolist() or chart.steps
    if trained and any(_from_the_start(chart, finding, trained) for finding in critical):
        return None
    # Go back before the first sign too, unless the run went on gaining after it. A warning that has stood since the
    # first step is no sign of this trouble.
    signs = [_earliest(chart, f) for f in findings if f.severity != "info" and f.onset_step is not None]
    signs = [step for step in signs if trained and step > trained[0]] + [_earliest(chart, f) for f in critical]
    first = min((step for step in signs if step < onset and not chart.gained(step, onset - 1)), default=onset)
    return max((step for step in trained if step < first), default=None)


def _from_the_start(chart: RunSignals, finding: Finding, trained: list[int]) -> bool:
    """Ties in a run that never learned are as good as there from the start, if only a few steps come before them."""
    grace = 5 if finding.id == "no-reward-variance" and not chart.learned else 1
    return (finding.onset_step or 0) <= trained[:grace][-1] and finding.id in ("no-reward-variance", "truncation")


def _earliest(chart: RunSignals, finding: Finding) -> int:
    """The first step at which the finding may have held. A score can have fallen at any time since the one before."""
    onset = finding.onset_step or 0
    scored = chart[finding.signals[0]].between(last=onset - 1) if finding.id == "eval-regression" else None
    return int(scored.steps[-1]) + 1 if scored and scored.steps[-1] > 0 else onset


def action_for(verdict: Verdict, findings: list[Finding], last_good: int | None) -> Action:
    if verdict != "broken":
        actions: dict[Verdict, Action] = {
            "healthy": "continue",
            "at-risk": "watch",
            "stalled": "change-settings",
            "inconclusive": "log-more",
            "not-rl": "none",
        }
        return actions[verdict]
    if {finding.id for finding in findings if finding.severity == "critical"} == {"crash"}:
        return "change-settings"
    return "stop" if last_good is None else "rollback"
