"""Diagnose a run: detect its symptoms, rank their causes, judge it, and say what could not be checked."""

from dataclasses import replace

import numpy as np

from whyrl.doctor.causes.evidence import CauseContext
from whyrl.doctor.causes.ranking import rank_causes
from whyrl.doctor.detectors import detect, list_unchecked
from whyrl.doctor.detectors.registry import rules_for, symptoms_in
from whyrl.doctor.diagnosis import Category, Diagnosis, Finding, SignalSummary, describe_change
from whyrl.doctor.run_records import revise_with_run_status
from whyrl.doctor.signals import LIKELY, RunSignals
from whyrl.doctor.verdict import choose_action, judge_run, last_good_step
from whyrl.runs import Run, Signal


@np.errstate(all="ignore")  # A diverged run logs values near the largest float, and infinity compares as it should.
def diagnose_run(run: Run) -> Diagnosis:
    """Return what broke in a run, when and why. For what was known at an earlier step, pass `run.until(step)`."""
    summaries = {name: _summarize(signal) for name, signal in run.signals.items()}
    if run.method in ("sft", "dpo"):
        summary = f"This is the log of {'an SFT' if run.method == 'sft' else 'a DPO'} run; the doctor judges only RL."
        not_rl = Diagnosis(run.name, run.framework, "not-rl", "none", None, summary, [], summaries, [], [])
        return _keep_applicable_fixes(revise_with_run_status(not_rl, run), run)

    signals = RunSignals(run)
    findings = sorted(detect(signals), key=_onset_then_severity)
    findings = _add_causes(signals, findings)
    verdict, summary = judge_run(signals, findings)
    last_good = last_good_step(signals, findings)
    diagnosis = Diagnosis(
        name=run.name,
        framework=run.framework,
        verdict=verdict,
        action=choose_action(verdict, findings, last_good),
        last_good_step=last_good,
        summary=summary,
        story=_build_timeline(signals, findings),
        signals=summaries,
        findings=findings,
        unchecked=list_unchecked(signals, findings),
    )
    return _keep_applicable_fixes(revise_with_run_status(diagnosis, run), run)


def _onset_then_severity(finding: Finding) -> tuple[float, int]:
    onset = np.inf if finding.onset_step is None else finding.onset_step
    return onset, ("critical", "warning", "info").index(finding.severity)


def _add_causes(signals: RunSignals, findings: list[Finding]) -> list[Finding]:
    """Rank the causes of each finding in turn. A harmless one needs none, but a noisy eval still has a fix."""
    explained: list[Finding] = []
    for finding in findings:
        if finding.severity != "info" or finding.id == "noisy-eval":
            earlier = [] if finding.id in symptoms_in(Category.SYSTEM) else explained
            causes = rank_causes(CauseContext(signals, findings, finding), rules_for(finding.id), earlier)
            finding = replace(finding, causes=causes)
        explained.append(finding)
    return explained


def _build_timeline(signals: RunSignals, findings: list[Finding]) -> list[str]:
    """Return a line for the progress made, then one for each serious finding in order of onset."""
    serious = [finding for finding in findings if finding.severity != "info"]
    lines = _describe_progress(signals, before=serious[0].onset_step if serious else None)
    previous = None
    for finding in serious:
        step = finding.onset_step
        when = "" if step is None else "With it: " if step == previous else f"Step {step}: "
        lines.append(when + finding.evidence)
        previous = step
    return lines


def _describe_progress(signals: RunSignals, before: int | None) -> list[str]:
    if not signals.steps:
        return []
    last = max((step for step in signals.steps if before is None or step < before), default=signals.steps[0])
    gains = {name: signals[name].between(last=last).gain for name in [signals.target, *list(signals.evals)[:3]]}
    better = {name: gain for name, gain in gains.items() if (-gain.z if name == "teacher_kl" else gain.z) >= LIKELY}
    changes = "; ".join(f"{name} {describe_change(gain)}" for name, gain in better.items())
    return [f"Steps {signals.steps[0]} to {last}: {changes}."] if changes else []


def _keep_applicable_fixes(diagnosis: Diagnosis, run: Run) -> Diagnosis:
    """Leave out the fixes that do not apply to the recipe of a whyrl run."""
    if run.framework != "whyrl" or not any(finding.causes for finding in diagnosis.findings):
        return diagnosis
    from whyrl.doctor.fixes import with_applicable_fixes  # It loads the recipe schema, which is slow to import.

    return replace(diagnosis, findings=with_applicable_fixes(diagnosis.findings, run.settings))


def _summarize(signal: Signal) -> SignalSummary:
    finite = signal.values[np.isfinite(signal.values)]
    return SignalSummary(signal.key, len(signal.values), float((finite / len(finite)).sum()) if len(finite) else None)
