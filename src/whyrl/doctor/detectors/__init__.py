"""The detectors, in two rounds.

The first round asks whether the run has been harmed: did reward or a held-out score fall, has the gradient stopped?
The second looks at what healthy runs also do, such as losing entropy, and weighs it by the answer to the first.
"""

from whyrl.doctor.chart import Chart
from whyrl.doctor.detectors import outcome, policy, progress, samples, system, updates
from whyrl.doctor.diagnosis import Finding

OUTCOMES = [outcome.reward_collapse, outcome.no_reward_variance, outcome.eval_regression, outcome.reward_hacking]
MECHANISMS = [
    policy.truncation,
    policy.entropy_collapse,
    policy.entropy_explosion,
    policy.length_collapse,
    policy.length_explosion,
    policy.strategy_shift,
    policy.router_collapse,
    updates.non_finite,
    updates.kl_blowup,
    updates.gradient_spike,
    updates.ratio_explosion,
    updates.sampler_mismatch,
]
OTHERS = [
    progress.no_learning,
    progress.dead_components,
    progress.noisy_eval,
    progress.loss_near_zero,
    progress.step_count,
    system.crash,
    system.slowdown,
    system.memory_growth,
    samples.repetition,
    samples.duplicates,
    samples.tool_spam,
    samples.format_errors,
    samples.paid_for_nothing,
    samples.misgraded,
]


def detect(chart: Chart) -> list[Finding]:
    findings = [finding for detector in OUTCOMES for finding in detector(chart)]
    harm = harm_onset(findings)
    findings += [finding for weighed in MECHANISMS for finding in weighed(chart, harm)]
    return findings + [finding for detector in OTHERS for finding in detector(chart)]


def harm_onset(findings: list[Finding]) -> int | None:
    """The step from which the run's results have been worse, if they are."""
    falls = [f for f in findings if f.id in ("reward-collapse", "eval-regression") and f.severity != "info"]
    dead = [f for f in findings if f.id in ("no-reward-variance", "reward-hacking") and f.severity == "critical"]
    return min((finding.onset_step for finding in falls + dead if finding.onset_step is not None), default=None)
