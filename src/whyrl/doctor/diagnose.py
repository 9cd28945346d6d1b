"""Examine a run: detect, rank the causes, judge, and say what could not be checked.

The findings as a story: what moved first, and what followed.
"""

from dataclasses import replace

import numpy as np

from whyrl.doctor.causes import rules
from whyrl.doctor.causes.evidence import CauseContext
from whyrl.doctor.detectors import detect
from whyrl.doctor.diagnosis import Diagnosis, Finding, SignalSummary, Unchecked
from whyrl.doctor.fixes import with_applicable_fixes
from whyrl.doctor.phrases import moved
from whyrl.doctor.run_records import with_records
from whyrl.doctor.signals import FEWEST_POINTS, LIKELY, RunSignals
from whyrl.doctor.verdict import action_for, judge, last_good_step
from whyrl.runs import Run, Signal

# What each check needs. Any one of the signals will do, and the first is the one to ask for.
NEEDS = {
    "reward-collapse": ["reward"],
    "no-learning": ["reward", "eval", "teacher_kl"],
    "no-reward-variance": ["zero_variance", "reward_std"],
    "dead-reward-component": ["reward/<component>"],
    "reward-hacking": ["eval", "reward/<correctness>"],
    "eval-regression": ["eval"],
    "entropy-collapse": ["entropy"],
    "entropy-explosion": ["entropy"],
    "length-collapse": ["response_length"],
    "length-explosion": ["response_length"],
    "truncation": ["truncated"],
    "kl-blowup": ["kl"],
    "gradient-spike": ["grad_norm"],
    "non-finite": ["grad_norm", "loss"],
    "ratio-explosion": ["clip_fraction", "ratio_max"],
    "sampler-mismatch": ["mismatch"],
    "router-collapse": ["router/entropy", "router/load", "router/dead"],
    "strategy-shift": ["turns"],
    "repetition": ["rollouts"],
    "tool-spam": ["rollouts", "behaviour/repeated"],
    "format-errors": ["rollouts", "behaviour/invalid"],
    "slowdown": ["time/step"],
    "memory-growth": ["memory"],
}
NEED_REWARD = ("no-reward-variance", "dead-reward-component")  # no trouble for a run that has a teacher


def build_timeline(chart: RunSignals, findings: list[Finding]) -> list[str]:
    """A line for the progress made, then one for each serious finding. `findings` are in order of onset."""
    serious = [finding for finding in findings if finding.severity != "info"]
    onsets = [finding.onset_step for finding in serious if finding.onset_step is not None]
    story = _progress(chart, onsets[0] if onsets else None)
    previous = None
    for finding in serious:
        story.append(f"{_when(finding.onset_step, previous)}{finding.evidence}")
        previous = previous if finding.onset_step is None else finding.onset_step
    return story


def _progress(chart: RunSignals, trouble: int | None) -> list[str]:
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


@np.errstate(all="ignore")  # a diverged run logs values near the largest float, and infinity compares as it should
def diagnose_run(run: Run) -> Diagnosis:
    """What broke in this run, when and why. For what was known at an earlier step, pass `run.until(step)`."""
    if run.method in ("sft", "dpo"):
        summary = f"This is the log of {'an SFT' if run.method == 'sft' else 'a DPO'} run; the doctor judges only RL."
        diagnosis = Diagnosis(run.name, run.framework, "not-rl", "none", None, summary, [], _signals(run), [], [])
    else:
        diagnosis = _examine_log(run)
    diagnosis = with_records(diagnosis, run)
    if run.framework != "whyrl" or not any(finding.causes for finding in diagnosis.findings):
        return diagnosis
    return replace(diagnosis, findings=with_applicable_fixes(diagnosis.findings, run.settings))


def _examine_log(run: Run) -> Diagnosis:
    chart = RunSignals(run)
    findings = _with_causes(chart, sorted(detect(chart), key=_order))
    verdict, summary = judge(chart, findings)
    last_good = last_good_step(chart, findings)
    return Diagnosis(
        name=run.name,
        framework=run.framework,
        verdict=verdict,
        action=action_for(verdict, findings, last_good),
        last_good_step=last_good,
        summary=summary,
        story=build_timeline(chart, findings),
        signals=_signals(run),
        findings=findings,
        unchecked=_unchecked(chart, findings),
    )


def _signals(run: Run) -> dict[str, SignalSummary]:
    return {name: _summarise(signal) for name, signal in run.signals.items()}


def _order(finding: Finding) -> tuple[float, int]:
    onset = np.inf if finding.onset_step is None else finding.onset_step
    return onset, ("critical", "warning", "info").index(finding.severity)


def _with_causes(chart: RunSignals, findings: list[Finding]) -> list[Finding]:
    """What does no harm needs no cause, but a noisy eval still has a cure."""
    explained: list[Finding] = []
    for finding in findings:
        harmless = finding.severity == "info" and finding.id != "noisy-eval"
        ranked = [] if harmless else rules.rank(CauseContext(chart, findings, finding), explained)
        explained.append(replace(finding, causes=ranked))
    return explained


def _summarise(signal: Signal) -> SignalSummary:
    finite = signal.values[np.isfinite(signal.values)]
    return SignalSummary(signal.key, len(signal.values), float((finite / len(finite)).sum()) if len(finite) else None)


def _unchecked(chart: RunSignals, findings: list[Finding]) -> list[Unchecked]:
    logged = {name for name in chart.run.signals if len(chart[name]) >= FEWEST_POINTS}
    others = {
        "eval": any(len(scores) >= 2 for scores in chart.evals.values()),
        "reward/<component>": any(name in logged for name in chart.components),
        "reward/<correctness>": chart.correctness in logged,
        "rollouts": chart.run.samples,
    }
    logged.update(name for name, present in others.items() if present)
    settled = {finding.id for finding in findings} | ({*NEED_REWARD} if chart.distils else set())
    needed = NEEDS | ({"out-of-turns": ["out_of_turns"]} if chart.is_agent else {})
    missing = {symptom: needs[0] for symptom, needs in needed.items() if not (symptom in settled or logged & {*needs})}
    return [Unchecked(symptom, f"more steps of {need}" if chart[need] else need) for symptom, need in missing.items()]
