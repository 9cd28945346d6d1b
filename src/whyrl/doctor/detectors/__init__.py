"""The detectors, in two rounds.

The first round asks whether the run has been harmed: did reward or a held-out score fall, has the gradient stopped?
The second looks at what healthy runs also do, such as losing entropy, and weighs it by the answer to the first.
"""

from whyrl.doctor.detectors import agents, outcome, policy, progress, routers, samples, system, teacher, updates
from whyrl.doctor.diagnosis import Finding
from whyrl.doctor.signals import RunSignals

RESULTS = ("reward-collapse", "no-reward-variance", "eval-regression", "reward-hacking")
OUTCOMES = [outcome.reward_collapse, outcome.no_reward_variance, outcome.eval_regression, outcome.reward_hacking]
MECHANISMS = [
    policy.truncation,
    policy.entropy_collapse,
    policy.entropy_explosion,
    policy.length_collapse,
    policy.length_explosion,
    agents.strategy_shift,
    agents.tool_spam,
    agents.format_errors,
    agents.out_of_turns,
    routers.collapse,
    updates.non_finite,
    updates.kl_blowup,
    teacher.divergence,
    teacher.plateau,
    updates.gradient_spike,
    updates.ratio_explosion,
    updates.sampler_mismatch,
]
OTHERS = [
    progress.dead_components,
    progress.noisy_eval,
    progress.loss_near_zero,
    progress.step_count,
    system.crash,
    system.slowdown,
    system.memory_growth,
    samples.repetition,
    samples.duplicates,
    samples.empty_completions_rewarded,
    samples.misgraded,
]


# Comfort that would be false in a broken run.
REASSURANCES = ("productive-sharpening", "slow-start", "isolated-spike")


def detect(chart: RunSignals) -> list[Finding]:
    findings = [finding for detector in OUTCOMES for finding in detector(chart)]
    harm = regression_step(chart, findings)
    if not any(finding.id == "reward-collapse" and finding.severity != "info" for finding in findings):
        findings += progress.no_learning(chart)
    findings += [finding for weighed in MECHANISMS for finding in weighed(chart, harm)]
    findings += [finding for detector in OTHERS for finding in detector(chart)]
    broken = any(finding.severity == "critical" and finding.id != "crash" for finding in findings)
    return [finding for finding in findings if not (broken and finding.id in REASSURANCES)]


def regression_step(chart: RunSignals, findings: list[Finding]) -> int | None:
    """The step from which the run's results have been worse, if they are."""
    return min((f.onset_step for f in findings if f.onset_step is not None and _is_harm(chart, f)), default=None)


def _is_harm(chart: RunSignals, finding: Finding) -> bool:
    if finding.severity == "warning" and finding.id == "eval-regression":
        # A modest fall counts once a second evaluation confirms it, on most of the sets.
        confirmed = [name for name in finding.signals if len(chart[name].between(finding.onset_step or 0)) > 1]
        return 2 * len(confirmed) > len(chart.evals)
    if finding.severity == "warning":
        return finding.id == "reward-collapse"
    return finding.severity == "critical" and finding.id in RESULTS
